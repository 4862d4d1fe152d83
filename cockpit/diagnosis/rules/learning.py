"""What the curves of the losses say."""

import numpy as np

from cockpit.diagnosis.finding import Finding
from cockpit.diagnosis.progress import (
    PLATEAU,
    alignment,
    held_out_key,
    held_out_losses,
    is_creeping,
    is_warming_up,
    late_steps,
    mean_fits,
    progress,
    trend,
)
from cockpit.diagnosis.rules.wording import Dated, finding
from cockpit.diagnosis.run import Run, median

_AT_BASELINE = 0.94
# Of the best held-out loss, and of the loss before training. A converged run creeps up a little.
_RISE, _RISE_OF_START, _SOLVED = 0.12, 0.035, 0.12


def overfitting(run: Run) -> Finding | None:
    if (key := held_out_key(run)) is None:
        return None
    (steps, values), training = held_out_losses(run), run.losses
    if len(values) < 5 or len(training.steps) < 4:
        return None
    width = max(2, len(values) // 6)
    means = np.convolve(values, np.ones(width) / width, "valid")
    lowest = int(means.argmin())
    best = lowest + int(values[lowest : lowest + width].argmin())
    if len(values) - best <= 3:
        return None
    low, late = float(means[lowest]), median(values[-max(3, width) :])
    noise = median(np.abs(np.diff(values[best:], 2))) / 2
    # The training loss may be a sum, or have other terms.
    fits = mean_fits(run)
    untrained = min(fits[0][1]["loss"], training.values[0]) if fits else training.values[0]
    start = min(max(values[0], untrained), 20 * values[0])
    rise = late - low
    if not (low > 0 and rise > max(_RISE * low, _RISE_OF_START * start, 3.5 * noise / width**0.5)):
        return None
    if late < min(_SOLVED * start, 2.5 * low):
        return None
    reach = (steps[-1] - steps[best]) / 5
    then = median(training.between(steps[best] - reach, steps[best] + reach))
    now = median(training.between(steps[-1] - 2 * reach, steps[-1]))
    if not (now < then - 0.1 * abs(then) and values[-3:].min() > low):
        return None
    return finding(
        "overfitting",
        "warning",
        steps[best],
        None,
        f"Since step {steps[best]:.0f}, {key} rose from {values[best]:.3g} to {late:.3g}, while "
        f"the training loss fell from {then:.3g} to {now:.3g}.",
        best_step=int(steps[best]),
        best_held_out_loss=values[best],
        held_out_loss=Dated(late, steps[-max(3, width) :]),
        training_loss=Dated(now, [at for at in training.steps if 0 <= steps[-1] - at <= 2 * reach]),
        keys=[key, "mini_batch_loss"],
    )


def _held_out_improves(run: Run) -> bool | None:
    """It is measured on the same rows each time, so it shows a trend that batches hide."""
    values = held_out_losses(run).values
    return None if len(values) < 3 else bool(values[-1] < 0.997 * values[(len(values) - 1) // 2])


def no_better_than_baseline(run: Run) -> Finding | None:
    state = progress(run)
    if state.span < PLATEAU or not state.to_baseline >= _AT_BASELINE:
        return None
    improves = _held_out_improves(run)
    if improves or state.fall > 0.025 or is_warming_up(run) or is_creeping(run):
        return None
    # A slow start looks like the memorising of random labels, until held-out data tells them apart.
    on_its_way = state.to_baseline > 1.05 and alignment(run, run.losses.steps[-1] / 4) > 0.05
    sinks = on_its_way or max(trend(run), state.fall) > 0.002
    fit = run.before_nan("fit")[-1][1]
    kind, loss = fit["kind"], "loss above its floor" if fit.get("floor") else "loss"
    guess = "the frequencies of the labels" if kind in ("classes", "binary") else "the mean target"
    return finding(
        "no_better_than_baseline",
        "info" if sinks and improves is None else "warning",
        run.losses.steps[-1],
        None,
        f"After {state.span:.0f} steps the {loss} is {state.to_baseline:.2f} times that of "
        f"guessing {guess}, and {'falls only slowly' if sinks else 'no longer falls'}.",
        loss_over_baseline=Dated(state.to_baseline, late_steps(run)),
        loss=Dated(state.late, late_steps(run)),
        keys=["mini_batch_loss"],
    )
