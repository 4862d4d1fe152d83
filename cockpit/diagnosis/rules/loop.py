"""The order of zero_grad, backward and step, and what the optimizer holds."""

import math

import numpy as np

from cockpit.diagnosis.finding import Finding
from cockpit.diagnosis.progress import at_low_rate, is_warming_up, progress, stepped
from cockpit.diagnosis.rules.wording import Dated, finding, layers_of
from cockpit.diagnosis.run import Run, median
from cockpit.text import listed

_LOST, _LOST_IF_STALLED = 0.8, 0.6
_ROUND_TO_NEAREST = ("SGD", "Adam", "AdamW", "RMSprop")


def zero_grad_missing(run: Run) -> Finding | None:
    updates = run.seen("update")
    steps = [step for step, update in updates if update["survived"]]
    if len(again := [step for step, update in updates if update.get("reapplied")]) >= 3:
        message = "The optimizer steps twice on one gradient, with no backward pass in between."
        fix = "Call optimizer.step(), or scaler.step(optimizer), once for each gradient."
        return finding("zero_grad_missing", "error", again[0], None, message, fix)
    if len(steps) < 2 and not (steps and run.first_nan <= steps[0] + 2):
        return None
    message = (
        "The gradient that the optimizer applied is still there when the next backward pass "
        "begins, so the gradients of all steps add up."
    )
    seen, looks = Dated(len(steps), steps), Dated(len(updates), dict(updates))
    evidence = {"seen": seen, "looks": looks, "keys": ["update_size"]}
    return finding("zero_grad_missing", "error", steps[0], None, message, **evidence)


def gradients_discarded(run: Run) -> Finding | None:
    return _cleared_unused(run) or _never_computed(run)


def _never_computed(run: Run) -> Finding | None:
    """A classifier's further passes are its micro-batches. Others may be for targets or rivals."""
    seen, fits = run.before_nan("unused_calls"), dict(run.seen("fit"))
    lost = [
        (step, count)
        for step, count in seen
        if fits.get(step, {}).get("kind") == "classes"
        and (count >= 3 or abs(fits[step].get("weight", 1) * (count + 1) - 1) < 0.01)
    ]
    if len(lost) < max(3, 0.8 * len(run.seen("inputs"))):
        return None
    message = (
        f"Of {lost[0][1] + 1} batches that go through the model before an update, only the last "
        "reaches a backward pass. The others are discarded."
    )
    fix = "Call backward() for each batch, inside the loop, and only step() after the last."
    return finding("gradients_discarded", "error", lost[0][0], None, message, fix)


def _cleared_unused(run: Run) -> Finding | None:
    updates = run.before_nan("update")
    # A step with a rate of zero looks like none, unless the optimizer is known.
    steps = stepped(run)
    lost = [(step, update) for step, update in updates if update["discarded"] and step in steps]
    # Gradient surgery copies each gradient before it clears it, and puts together another.
    is_assembled = any(seen["cosine"] < 0.9 for _, seen in run.before_nan("applied"))
    if len(lost) < 3 or len(lost) < 0.1 * len(updates) or is_assembled:
        return None
    last, update = lost[-1]
    if update["stepped_without_gradient"]:
        message = "The gradient is cleared between the backward pass and the optimizer's step."
    else:
        message = (
            f"Of {update['passes']} backward passes before an update, the gradient of "
            f"{update['discarded']} is cleared unused."
        )
    counts = {key: Dated(update[key], [last]) for key in ("passes", "discarded")}
    evidence = {**counts, "keys": ["update_size"]}
    return finding("gradients_discarded", "error", lost[0][0], None, message, **evidence)


def not_updating(run: Run) -> Finding | None:
    still, updates = dict(run.before_nan("still")), dict(run.before_nan("update"))
    inspections = run.by_tensor("gradient_norms", slice(-60, None))
    stuck = []
    for step, _, norms in reversed(inspections):
        moved = step in still and len(still[step]) < len(norms)
        if moved or not np.nansum(norms) > 0 or updates.get(step, {}).get("moved"):
            break
        stuck.append(step)
    followed = [updates[step] for step in stuck if step in updates]
    if len(followed) < 4:
        return None
    from_the_start, span = len(stuck) == len(inspections), stuck[0] - stuck[-1] + 1
    has_stepped = any(update["optimizer_steps"] for update in followed)
    if has_stepped and from_the_start and len(run.rates.values) and not run.rates.values.any():
        reason, severity = "the learning rate is 0", "warning"
    elif has_stepped or not (from_the_start or followed[0]["optimizer_steps"] == 0):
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
    inspections = run.by_tensor("gradient_norms", slice(-4, None))
    stills = [set(names) for _, names in run.before_nan("still")[-20:]]
    if len(inspections) < 4 or len(stills) < 6:
        return None
    table, norms = inspections[-1].table, [inspection.by_name() for inspection in inspections]
    rows = zip(table["names"], table["optimized"], table["registered"], strict=True)
    # Another optimizer may hold them, so they must also have stood still.
    lacking = {
        name: registered
        for name, optimized, registered in rows
        if (optimized is False or (optimized is None and not registered))
        and all(name in still for still in stills)
        and any(by_name.get(name, 0) > 0 for by_name in norms)
    }
    if not lacking or not any(step < run.first_nan for step in stepped(run)):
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
    steps, shares, dtypes = stepped(run) - at_low_rate(run), {}, set()
    for inspection in run.by_tensor("unchanged_shares", slice(None, 60)):
        step, table, unchanged = inspection
        narrow = np.array([*map(_is_narrow, table["dtypes"])], bool)
        counted = narrow & inspection.matrices & np.isfinite(unchanged)
        if step in steps and counted.any():
            sizes = np.array([float(np.prod(shape, dtype=float)) for shape in table["shapes"]])
            shares[step] = (unchanged * sizes)[counted].sum() / sizes[counted].sum()
            dtypes |= set(np.array(table["dtypes"])[counted].tolist())
    share = median(list(shares.values()))
    state = progress(run)
    least = _LOST_IF_STALLED if state.span >= 100 and state.is_stalled(0.8) else _LOST
    if len(shares) < 5 or is_warming_up(run):
        return None
    if not share >= least:
        return _tensors_that_never_move(run, set(shares))
    message = (
        f"{share:.0%} of the weights that have a gradient do not change in a step: the updates are "
        f"smaller than the spacing of {listed(sorted(dtypes))}."
    )
    typical, dtype = Dated(share, shares), listed(sorted(dtypes))
    evidence = {"unchanged_share": typical, "dtype": dtype, "keys": ["update_ratio"]}
    return finding("updates_lost", "warning", min(shares), None, message, **evidence)


def _tensors_that_never_move(run: Run, steps: set[int]) -> Finding | None:
    """Values near 1, such as a normalisation's gains, lie furthest apart."""
    inspections = [i for i in run.by_tensor("unchanged_shares", slice(60)) if i.step in steps]
    table, shares = inspections[-1].table, [inspection.by_name() for inspection in inspections]
    stills = [set(names) for _, names in run.before_nan("still")]
    # Another optimizer may round at random, or carry what was lost over to later steps.
    rounds = all(seen["kind"] in _ROUND_TO_NEAREST for _, seen in run.seen("optimizer"))
    stuck = {
        name: dtype
        for name, dtype, held in zip(
            table["names"], table["dtypes"], table["optimized"], strict=True
        )
        if _is_narrow(dtype)
        and held is not False
        and (rounds or all(name in still for still in stills))
        and median([by_name.get(name, math.nan) for by_name in shares]) >= 0.99
    }
    if not stuck or progress(run).span < 20:
        return None
    name, dtype = next(iter(stuck.items()))
    message = (
        f"{listed(stuck)} hardly ever change, though they have gradients: an update is below "
        f"the spacing of {dtype} there, and is lost to rounding."
    )
    evidence = {"tensors": list(stuck), "dtype": dtype, "keys": ["update_ratio"]}
    return finding("updates_lost", "warning", min(steps), name, message, **evidence)


def _is_narrow(dtype: str) -> bool:
    return "16" in dtype or "float8" in dtype
