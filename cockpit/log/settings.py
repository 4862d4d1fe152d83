"""What a run was, from its `settings` records or else from what diagnosis observed."""

import math
from collections import Counter
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from cockpit.log.columns import Table, parameter_count
from cockpit.log.values import is_numbers
from cockpit.log.vitals import rate_key

if TYPE_CHECKING:
    from cockpit.log.contents import Log

# A setting, the observation that shows it, and that one's field.
_OBSERVED = (
    ("batch_size", "inputs", "rows"),
    ("accumulation", "update", "passes"),
    ("clipping", "clipping", "max_norm"),
    ("ranks", "replicas", "world_size"),
)


def settings_by_step(log: "Log", recorded: Table) -> Table:
    """Each value where it is new."""
    observed = sorted(dict(log.observations).items())
    rows = dict(recorded) or _of_an_older_log(log, observed)
    # Only diagnosis searches for schedulers, and finds them some steps late.
    for step, schedulers in _sightings(observed, "schedule", "schedulers"):
        if kinds := [s["kind"] for s in _listed(schedulers) if type(s) is dict and "kind" in s]:
            rows[step] = rows.get(step, {}) | {"schedulers": sorted(map(str, kinds))}
    changes: Table = {}
    known: dict[str, str] = {}
    for step, row in sorted(rows.items()):
        # By their text, since NaN differs from itself.
        if new := {key: value for key, value in row.items() if known.get(key) != repr(value)}:
            changes[step] = new
            known |= {key: repr(value) for key, value in new.items()}
    return changes


def _of_an_older_log(log: "Log", observed: list[tuple[int, dict[str, Any]]]) -> Table:
    found: dict[str, Any] = {}
    vitals, groups = log.vitals, list[dict[str, Any]]()
    while (rates := vitals.get(rate_key(len(groups)))) and rates.steps:
        groups.append({"lr": max(rates.values)})
    kinds = dict.fromkeys(str(kind) for _, kind in _sightings(observed, "optimizer", "kind"))
    if kinds or groups:
        # Such a log does not say whose groups they are.
        found["optimizers"] = [
            ({"kind": " and ".join(kinds)} if kinds else {}) | {"groups": groups}
        ]
    for name, key, field in _OBSERVED:
        numbers = [n for _, n in _sightings(observed, key, field) if type(n) in (int, float)]
        if numbers:
            found[name] = Counter(numbers).most_common(1)[0][0]
    for _, dtypes in _sightings(observed, "tensors", "dtypes"):
        found["weights_dtype"] = " and ".join(sorted(set(map(str, _listed(dtypes)))))
    for _, shapes in _sightings(observed, "tensors", "shapes"):
        found["trainable"] = sum(map(math.prod, filter(is_numbers, _listed(shapes))))
    if "trainable" not in found and (parameters := log.meta.get("parameters")):
        found["tracked"] = parameter_count(parameters)
    starts = [*log.steps, *(s for series in vitals.values() for s in series.steps[:1])]
    return {min(starts, default=0): found}


def _sightings(
    observed: list[tuple[int, dict[str, Any]]], key: str, field: str
) -> Iterator[tuple[int, Any]]:
    for step, row in observed:
        if type(seen := row.get(key)) is dict and seen.get(field) is not None:
            yield step, seen[field]


def _listed(value: Any) -> list[Any]:
    return value if type(value) is list else []
