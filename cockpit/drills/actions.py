"""The twelve actions: check a request, and work out what a fix does to the recipe."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from cockpit.drills.recipe import (
    OPTIMIZERS,
    SETTINGS,
    DrillError,
    Number,
    Recipe,
    Statement,
    choice,
    only_fields,
    quoted,
)
from cockpit.drills.script import LONGEST_REPLACEMENT, NotARepair, repaired, script_lines

# Each with its flag in `episode_state`.
INSPECTIONS = {
    "inspect_gradients": "gradients_inspected",
    "inspect_data_batch": "data_inspected",
    "inspect_model_modes": "model_modes_inspected",
    "inspect_code": "code_inspected",
}
# Each with the statement that it adds, and the one after which that goes.
CALLBACKS = {
    "gradient_clipping": (Statement.CLIP, Statement.BACKWARD),
    "early_stopping": (Statement.STOP_EARLY, Statement.VALIDATE),
}
# By action, its fields and their defaults. None marks a field that must be given.
FIELDS: dict[str, dict[str, Any]] = {
    **{inspection: {} for inspection in INSPECTIONS},
    "modify_config": {"target": None, "value": None},
    "patch_data_loader": {},
    "fix_model_mode": {},
    "fix_code": {"line": None, "replacement": None},
    "add_callback": {"value": "gradient_clipping"},
    "replace_optimizer": {"value": "adam"},
    "restart_run": {},
    "mark_diagnosed": {"diagnosis": None},
}


def complete(request: Mapping[str, Any]) -> dict[str, Any]:
    """The request with its defaults. A field that is null counts as left out."""
    given = {name: value for name, value in request.items() if value is not None}
    kind = choice(given.pop("action_type", None), "action_type", FIELDS)
    only_fields(given, FIELDS[kind], kind)
    fields = {**FIELDS[kind], **given}
    if missing := [name for name, value in fields.items() if value is None]:
        raise DrillError(f"{kind} needs {' and '.join(missing)}")
    return {"action_type": kind, **fields}


@dataclass(frozen=True)
class Fix:
    """The recipe after a fix, what it touched (None if it was refused), and a sentence on that."""

    recipe: Recipe
    subject: str | None
    message: str


def apply_fix(recipe: Recipe, action: Mapping[str, Any]) -> Fix:
    kind = action["action_type"]
    if kind == "modify_config":
        target = action["target"]
        config = recipe.config.changed(target, action["value"])
        message = f"Set {target} to {getattr(config, target)}."
        return Fix(replace(recipe, config=config), target, message)
    if kind == "patch_data_loader":
        message = "Rebuilt the validation set from examples that are not trained on."
        return Fix(replace(recipe, leaked_share=0.0), kind, message)
    if kind == "fix_model_mode":
        message = (
            "Every layer now starts in training mode, and follows the mode that the loop sets."
        )
        return Fix(replace(recipe, norm_frozen=False), kind, message)
    if kind == "replace_optimizer":
        name = choice(action["value"], "value", OPTIMIZERS)
        message = f"Switched to {OPTIMIZERS[name][0]}, at the same learning rate."
        return Fix(replace(recipe, optimizer=name), kind, message)
    if kind == "add_callback":
        return _add_callback(recipe, choice(action["value"], "value", CALLBACKS))
    return _fix_code(recipe, action["line"], action["replacement"])


def _add_callback(recipe: Recipe, name: str) -> Fix:
    added, after = CALLBACKS[name]
    if added in recipe.loop:
        return Fix(recipe, name, f"The loop has {name.replace('_', ' ')} already.")
    loop = recipe.loop.swapped(after, after, added)
    return Fix(replace(recipe, loop=loop), name, f"Added {name.replace('_', ' ')} to the loop.")


def _fix_code(recipe: Recipe, line: Any, replacement: Any) -> Fix:
    number = Number(1, len(script_lines(recipe)), whole=True).checked(line, "line")
    if not isinstance(replacement, str) or len(replacement) > LONGEST_REPLACEMENT:
        raise DrillError(
            f"replacement must be text of at most {LONGEST_REPLACEMENT} characters; "
            f"got {quoted(replacement)}"
        )
    try:
        fixed = repaired(recipe, number, replacement)
    except NotARepair as reason:
        return Fix(recipe, None, f"Line {number} stays as it was: {reason}.")
    # A setting is the same subject, whichever action changes it.
    settings = [name for name in SETTINGS if vars(fixed.config)[name] != vars(recipe.config)[name]]
    return Fix(fixed, settings[0] if settings else "fix_code", f"Replaced line {number}.")
