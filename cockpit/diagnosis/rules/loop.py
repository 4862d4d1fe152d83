"""The order of zero_grad, backward and step, and what the optimizer holds."""

import math

import numpy as np

from cockpit.diagnosis.finding import Finding
from cockpit.diagnosis.progress import is_warming_up, progress
from cockpit.diagnosis.rules.wording import finding, layers_of
from cockpit.diagnosis.run import Run, median
from cockpit.text import listed

_LOST, _LOST_IF_STALLED = 0.8, 0.6


def zero_grad_missing(run: Run) -> Finding | None:
    updates = run.seen("update")
    steps = [step for step, update in updates if update["survived"]]
    if len(steps) < 2 and not (steps and run.first_nan <= steps[0] + 2):
        return None
    message = (
        "The gradient that the optimizer applied is still there when the next backward pass "
        "begins, so the gradients of all steps add up."
    )
    evidence = {"seen": len(steps), "looks": len(updates), "keys": ["update_size"]}
    return finding("zero_grad_missing", "error", steps[0], None, message, **evidence)


def gradients_discarded(run: Run) -> Finding | None:
    updates = run.before_nan("update")
    # A step with a rate of zero looks like none, unless the optimizer is known.
    lost = [
        (step, update)
        for step, update in updates
        if update["discarded"] and (update["optimizer_steps"] or update["moved"])
    ]
    if len(lost) < 3 or len(lost) < 0.1 * len(updates):
        return None
    update = lost[-1][1]
    if update["stepped_without_gradient"]:
        message = "The gradient is cleared between the backward pass and the optimizer's step."
    else:
        message = (
            f"Of {update['passes']} backward passes before an update, the gradient of "
            f"{update['discarded']} is cleared unused."
        )
    evidence = {
        "passes": update["passes"],
        "discarded": update["discarded"],
        "keys": ["update_size"],
    }
    return finding("gradients_discarded", "error", lost[0][0], None, message, **evidence)


def not_updating(run: Run) -> Finding | None:
    still, updates = dict(run.before_nan("still")), dict(run.before_nan("update"))
    looks = run.by_tensor("gradient_norms", slice(-60, None))
    stuck = []
    for look in reversed(looks):
        moved = look.step in still and len(still[look.step]) < len(look.values)
        if moved or not np.nansum(look.values) > 0 or updates.get(look.step, {}).get("moved"):
            break
        stuck.append(look.step)
    followed = [updates[step] for step in stuck if step in updates]
    if len(followed) < 4:
        return None
    from_the_start, span = len(stuck) == len(looks), stuck[0] - stuck[-1] + 1
    stepped = any(update["optimizer_steps"] for update in followed)
    if stepped and from_the_start and len(run.rates.values) and not run.rates.values.any():
        reason, severity = "the learning rate is 0", "warning"
    elif stepped or not (from_the_start or followed[0]["optimizer_steps"] == 0):
        return None
    elif any(update["discarded"] for update in followed) and span >= 10:
        reason, severity = "they are cleared, and no optimizer has applied them", "error"
    elif span >= 20:
        # A long accumulation looks the same until its end.
        reason, severity = "they pile up, and no optimizer has applied them", "warning"
    else:
        return None
    message = f"No weight has moved in {span} steps, though gradients flow: {reason}."
    return finding("not_updating", severity, stuck[-1], None, message, steps=span, keys=["d2init"])


def not_in_optimizer(run: Run) -> Finding | None:
    looks = run.by_tensor("gradient_norms", slice(-4, None))
    stills = [set(names) for _, names in run.before_nan("still")[-20:]]
    if len(looks) < 4 or len(stills) < 6:
        return None
    table, norms = looks[-1].table, [look.by_name() for look in looks]
    rows = zip(table["names"], table["optimized"], table["registered"], strict=True)
    # Another optimizer may hold them, so they must also have stood still.
    lacking = {
        name: registered
        for name, optimized, registered in rows
        if (optimized is False or (optimized is None and not registered))
        and all(name in still for still in stills)
        and any(look.get(name, 0) > 0 for look in norms)
    }
    applied = any(u["moved"] or u["optimizer_steps"] for _, u in run.before_nan("update"))
    if not lacking or not applied:
        return None
    layers = layers_of(lacking)
    message = (
        f"The optimizer lacks the weights of {listed(layers)}: they get gradients, and never move."
    )
    if not all(lacking.values()):
        message += " The model has not registered them, so model.parameters() leaves them out."
    elif not any(table["optimized"]):
        message += " It holds none of this model's weights."
    depths = dict(zip(table["names"], table["depths"], strict=True))
    held = [depths[n] for n, held in zip(table["names"], table["optimized"], strict=True) if held]
    deepest_held = max((depth for depth in held if depth is not None), default=math.inf)
    is_backbone = all(lacking[name] and (depths[name] or 0) > deepest_held for name in lacking)
    step = next(step for step, seen in run.seen("tensors") if layers[0] in layers_of(seen["names"]))
    severity = "warning" if is_backbone else "error"
    return finding("not_in_optimizer", severity, step, layers[0], message, tensors=list(lacking))


def updates_lost(run: Run) -> Finding | None:
    rates = dict(zip(*(column.tolist() for column in run.rates), strict=True))
    peak, updates = max(rates.values(), default=0), dict(run.seen("update"))
    shares, dtypes = {}, set()
    for look in run.by_tensor("unchanged_shares", slice(None, 60)):
        narrow = np.array(["16" in dtype or "float8" in dtype for dtype in look.table["dtypes"]])
        counted = narrow & look.matrices & np.isfinite(look.values) if len(narrow) else narrow
        update = updates.get(look.step, {})
        stepped = update.get("moved") or update.get("optimizer_steps")
        # A rate that has decayed, or is yet to warm up, is meant to do little.
        if stepped and counted.any() and rates.get(look.step, peak) >= peak / 2:
            sizes = np.array([float(np.prod(shape, dtype=float)) for shape in look.table["shapes"]])
            shares[look.step] = (look.values * sizes)[counted].sum() / sizes[counted].sum()
            dtypes |= set(np.array(look.table["dtypes"])[counted].tolist())
    share = median(list(shares.values()))
    state = progress(run)
    stalled = state.span >= 100 and state.is_stalled(0.8)
    if (
        len(shares) < 5
        or not share >= (_LOST_IF_STALLED if stalled else _LOST)
        or is_warming_up(run)
    ):
        return None
    message = (
        f"{share:.0%} of the weights that have a gradient do not change in a step: the updates are "
        f"smaller than the spacing of {listed(sorted(dtypes))}."
    )
    evidence = {"unchanged_share": share, "dtype": listed(sorted(dtypes)), "keys": ["update_ratio"]}
    return finding("updates_lost", "warning", min(shares), None, message, **evidence)
