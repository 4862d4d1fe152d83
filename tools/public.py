"""The public names of the package, read from its source without importing it."""

from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import Any

import griffe

ROOT = Path(__file__).parents[1]
# None stands for a module's `__all__`.
MODULES: dict[str, tuple[str, ...] | None] = {
    "cockpit": None,
    "cockpit.schedules": ("linear", "logarithmic"),
    "cockpit.quantities": None,
    "cockpit.engines.layers": ("register_rule",),
    "cockpit.tracking.events": ("Events",),
    "cockpit.diagnosis": None,
    "cockpit.diagnosis.report": ("as_text",),
    "cockpit.diagnosis.sizes": ("tensor_sizes",),
    "cockpit.advice": None,
    "cockpit.checks.preflight": None,
    "cockpit.probes": None,
    "cockpit.log": None,
    "cockpit.instruments": None,
    "cockpit.dashboard": None,
    "cockpit.drills": None,
    "cockpit.sinks": None,
    "cockpit.integrations.lightning": ("CockpitCallback",),
    "cockpit.integrations.transformers": ("CockpitCallback",),
    "cockpit.runners.scheduled_runner": ("ScheduleCockpitRunner",),
    "cockpit.runners.problems": ("Data", "Problem", "register_problem"),
    "cockpit.runners.sweep": ("sweep",),
    "cockpit.comparison": None,
    "cockpit.data": None,
}
_SPECIAL = ("__call__", "__getitem__")


@cache
def package() -> Any:
    return griffe.load("cockpit", search_paths=[ROOT], resolve_aliases=True, resolve_external=False)


def module(path: str) -> Any:
    return package()[path.partition(".")[2]] if "." in path else package()


def public(path: str) -> dict[str, Any]:
    found = module(path)
    names = MODULES[path] or sorted(map(str, found.exports), key=str.casefold)
    return {name: getattr(found[name], "final_target", found[name]) for name in names}


def members(owner: Any, inherited: bool) -> Iterator[Any]:
    """A class's public methods, properties and attributes."""
    for name, member in (owner.all_members if inherited else owner.members).items():
        if not name.startswith("_") or name in _SPECIAL:
            yield getattr(member, "final_target", member)


def parameters(callable_: Any, typed: bool) -> list[str]:
    """Of a function, or of a class's constructor."""
    kinds, texts, starred = griffe.ParameterKind, [], False
    given = [p for p in callable_.parameters if p.name not in ("self", "cls")]
    positional = sum(p.kind is kinds.positional_only for p in given)
    for place, parameter in enumerate(given, 1):
        if parameter.kind is kinds.keyword_only and not starred:
            texts.append("*")
        starred |= parameter.kind in (kinds.keyword_only, kinds.var_positional)
        stars = {kinds.var_positional: "*", kinds.var_keyword: "**"}.get(parameter.kind, "")
        annotation = f": {parameter.annotation}" if typed and parameter.annotation else ""
        has_default = parameter.default is not None and not stars
        default = (
            f"{' = ' if annotation else '='}{_value(parameter.default)}" if has_default else ""
        )
        texts.append(f"{stars}{parameter.name}{annotation}{default}")
        if place == positional:
            texts.append("/")
    return texts


def _value(default: Any) -> str:
    """A named constant says less than its value."""
    if isinstance(default, griffe.ExprName) and default.canonical_path.startswith("cockpit."):
        named = module(default.canonical_path)
        if named.is_attribute:
            return str(named.value)
    return str(default)
