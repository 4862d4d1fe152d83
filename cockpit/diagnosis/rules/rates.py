"""A learning rate that is too high or too low."""

import math

import numpy as np

from cockpit.diagnosis.finding import Finding
from cockpit.diagnosis.pace import FAR_SHORT, alphas, damage, pace, room_to_raise
from cockpit.diagnosis.progress import (
    LEAST_LEVERAGE,
    PLATEAU,
    Progress,
    alignment,
    at_low_rate,
    growth_of_the_task,
    has_a_negative_rate,
    has_one_target,
    is_creeping,
    is_warming_up,
    leverage,
    mean_fits,
    moving_target,
    progress,
    update_ratios,
)
from cockpit.diagnosis.rules.wording import Dated, finding
from cockpit.diagnosis.run import Curve, Run, curve, median

_LARGE_UPDATE, _HUGE_UPDATE = 0.05, 0.25
_LONG_ENOUGH = 200
# After a jump by this factor, the loss must come back below this share of a constant guess's.
_FORGIVEN = ((1.3, 0.7), (5, 0.5), (50, 0.2))


def _until(points: Curve, last: float, most: int = 0) -> Dated:
    """The median of the finite values up to the step `last`, or of the `most` latest of them."""
    steps, values = points.where(points.steps <= last).finite()
    return Dated(median(values[-most:]), steps[-most:])


def _highest(points: Curve) -> Dated:
    steps, values = points
    return Dated(values.max(), [steps[values.argmax()]]) if len(steps) else Dated(math.nan, ())


def _untrained_loss(run: Run, state: Progress) -> float:
    """The first loss, or that of a constant guess if the model began better than that."""
    fits = [fit for _, fit in mean_fits(run)[:8]]
    if not fits or not fits[0]["loss"] > 0:
        return state.first
    baseline = median([fit["baseline"] for fit in fits])
    return max(state.first, baseline * state.first / fits[0]["loss"])


def _is_ruined(run: Run, state: Progress, growth: float, second: float, ratio: float) -> bool:
    """The higher the loss has jumped, the better the model must be by now to be let off.

    `growth` and `second` are the two highest losses over the untrained one. One outlier among the
    targets makes one high loss, so that counts only with a huge update.
    """
    huge = ratio >= _HUGE_UPDATE
    # The batches of a regression differ by that much anyway.
    late = run.losses.values[len(run.losses.values) // 2 :]
    scatter = median(abs(late / state.late - 1)) if run.seen("targets") else 0
    if state.late < 1.5 * state.first and growth < min(1 + 8 * scatter, 10):
        return False
    if second >= 3 and (state.late > 3 * state.first or not ratio < 0.02) and state.is_stalled(0.6):
        return True
    if huge and any(growth >= jump and state.is_stalled(left) for jump, left in _FORGIVEN):
        return True
    if growth < 1.2 or not state.is_stalled(0.75):
        return False
    # It had learned, and a jump has undone that.
    before = run.losses.values[: run.losses.values.argmax() + 1]
    best = min(map(median, np.array_split(before, max(1, min(20, len(before) // 10)))))
    return (
        state.late > 1.5 * best and (ratio >= _LARGE_UPDATE or second >= 1.2) and len(before) >= 20
    )


def lr_too_high(run: Run) -> Finding | None:
    state, (steps, losses) = progress(run), run.losses
    level, diverged = _untrained_loss(run, state), math.isfinite(run.first_nan)
    if not len(losses) or not level > 0 or has_a_negative_rate(run):
        return None
    has_baseline = not math.isnan(state.to_baseline)
    if not has_baseline:
        # One lucky batch must not set the level, and an explosion must not either.
        # Nor does a model that starts at its optimum explode by leaving it a little.
        level = max(level, min(state.start, 10 * level), 0.01)
    second, growth = np.sort(np.append(losses, 0))[-2:] / level
    task = growth_of_the_task(run)
    lately = median(losses[-3:]) / level / task
    largest_update = _highest(curve(update_ratios(run, slice(None, 60))).finite())
    ratio = largest_update.value
    last_ratio = update_ratios(run, slice(-1, None)).get(int(steps[-1]), 0)
    overshot = losses[-2:].max() > 10 * level or last_ratio > 100
    exploded = lately > 100 or (diverged and overshot)
    # A policy's loss has no scale: it takes either sign, or drifts with its critic in small steps.
    is_adrift = not has_baseline and (losses.min() < 0 or ratio < _LARGE_UPDATE)
    if is_adrift:
        exploded, ruined = lately > 1e4 or (diverged and overshot), False
    elif has_one_target(run):
        ruined = False
    elif has_baseline:
        ruined = _is_ruined(run, state, growth / task, second / task, ratio)
    else:
        never_back = (
            second >= 10 * task and state.late > 0.8 * level * task and ratio >= _LARGE_UPDATE
        )
        ruined = state.late > 5 * level * task or never_back
    if not (exploded or (ruined and state.span >= 20)):
        return None
    step = steps[np.argmax(losses >= level * min(growth, 3) * 0.999)]
    peak = steps[losses.argmax()]
    outcome = f"is about {median(losses[-3:]):.3g} at step {steps[-1]:.0f}"
    outcome = f"then to NaN at step {run.first_nan:.0f}" if diverged else outcome
    message = (
        f"The loss rose from {state.first:.3g} to {growth * level:.3g} at step {peak:.0f}, "
        f"and {outcome}."
    )
    if growth <= 1:
        message = (
            f"The loss went from {state.first:.3g} straight to NaN at step {run.first_nan:.0f}."
        )
    if ratio >= _HUGE_UPDATE:
        (when,) = largest_update.steps
        message += f" Step {when:.0f} alone changed the weights by {ratio:.2g} times their size."
    return finding(
        "lr_too_high",
        "error" if exploded else "warning",
        step,
        None,
        message,
        first_loss=Dated(state.first, steps[:1]),
        highest_loss=Dated(growth * level, [peak]),
        learning_rate=_until(run.rates, step, 1),
        update_ratio=largest_update,
        alpha=_until(run.series("alpha"), step),
        sharpness=_until(run.series("max_ev"), step, 3),
        keys=["mini_batch_loss", "alpha", "max_ev", "grad_norm"],
    )


def lr_too_low(run: Run) -> Finding | None:
    if progress(run).span < 18 or is_warming_up(run):
        return None
    found = _stalled_by_small_steps(run) or _slowed_by_short_steps(run)
    # Steps are small beside weights that have blown up, too.
    return None if found is None or damage(run) else found


def _slowed_by_short_steps(run: Run) -> Finding | None:
    """A remark, since the rate may be meant for a longer run, or to stay near given weights."""
    if progress(run).span < _LONG_ENOUGH or not median(alphas(run).values) < FAR_SHORT:
        return None
    if room_to_raise(run) < 10 or moving_target(run):
        return None
    own, state = pace(run), progress(run)
    return finding(
        "lr_too_low",
        "info",
        run.losses.steps[0],
        None,
        f"The loss went from {state.start:.3g} to {state.late:.3g} in {state.span:.0f} steps, and "
        f"a higher rate would take it further. Alpha is {own.alpha:.2f}: the steps end far before "
        "the lowest point along them.",
        f"Multiply the learning rate by {room_to_raise(run):.0f}, or train for longer.",
        learning_rate=_highest(run.rates),
        alpha=Dated(own.alpha, alphas(run).steps),
        keys=["mini_batch_loss", "alpha", "update_ratio"],
    )


def _stalled_by_small_steps(run: Run) -> Finding | None:
    state = progress(run)
    if not state.is_stalled(0.85):
        return None
    ratios = update_ratios(run, slice(-60, None))
    low = at_low_rate(run)
    at_peak = {step: ratio for step, ratio in ratios.items() if step not in low} or ratios
    ratio = median(list(at_peak.values()))
    could_learn = alignment(run) > 0.2 if math.isnan(state.to_baseline) else True
    # The longer nothing has happened, the less tiny the steps need to be.
    tiny = ratio < min(1.5e-6 * state.span, 1.5e-4)
    slow = state.span >= PLATEAU and state.is_stalled(0.94) and is_creeping(run)
    if not ((tiny or slow) and state.remaining > 0.7 and could_learn):
        return None
    if len(ratios) < 5 or not leverage(run, state.late) > LEAST_LEVERAGE:
        return None
    return finding(
        "lr_too_low",
        "warning" if tiny else "info",
        run.losses.steps[0],
        None,
        f"The loss went from {state.start:.3g} to {state.late:.3g} in {state.span:.0f} steps. "
        f"Gradients flow, but a step changes the weights by only {ratio:.1g} of their size.",
        update_ratio=Dated(ratio, at_peak),
        learning_rate=_highest(run.rates),
        alpha=_until(run.series("alpha"), math.inf),
        keys=["mini_batch_loss", "alpha", "update_ratio"],
    )
