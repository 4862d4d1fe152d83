"""How far training has come: from its start, and from a constant guess."""

import math
import re
from typing import NamedTuple

import numpy as np

from cockpit.diagnosis.run import HELD_OUT_METRIC, Curve, Floats, Run, curve, median, once_per_run

# A sound run may stand still for a hundred steps.
PLATEAU = 120
# Below it, the gradient has nothing left to offer.
LEAST_LEVERAGE = 0.03
_ROWS_COMPARED = 96
_SMALL_UPDATE = 1e-3


class Progress(NamedTuple):
    """What is not known is NaN.

    Attributes:
        span: The number of steps that the losses cover.
        first: The first loss.
        start: The typical loss of the first steps.
        late: That of the last quarter.
        to_baseline: The late loss over that of a constant guess, both less the loss's floor.
        fall: The share by which it fell between the last two quarters, or 0 within the noise.
    """

    span: float
    first: float
    start: float
    late: float
    to_baseline: float
    fall: float

    @property
    def remaining(self) -> float:
        """The share of the loss that is left."""
        return self.late / self.start if self.start > 0 else math.nan

    def is_stalled(self, share: float) -> bool:
        """Whether the model does no better than `share` of a constant guess, or of its start."""
        return (self.remaining if math.isnan(self.to_baseline) else self.to_baseline) >= share


@once_per_run
def progress(run: Run) -> Progress:
    steps, values = run.losses
    if not len(steps):
        return Progress(0, math.nan, math.nan, math.nan, math.nan, 0)
    span = steps[-1] - steps[0] + 1
    half, late_start = steps[0] + span * 0.5, steps[0] + span * 0.75
    third, fourth = run.losses.between(half, late_start), run.losses.between(late_start, math.inf)
    start = median(values[: int(np.clip(len(values) // 8, 1, 9))])
    late = median(fourth if len(fourth) else values[-1:])
    return Progress(
        float(span), float(values[0]), start, late, _to_baseline(run, fourth), _fall(third, fourth)
    )


def late_steps(run: Run) -> Floats:
    """Those of `Progress.late`."""
    steps = run.losses.steps
    return steps[steps >= min(steps[0] + progress(run).span * 0.75, steps[-1])]


@once_per_run
def held_out_key(run: Run) -> str | None:
    """The metric that is a held-out loss."""
    names = {name for row in run.log.metrics.values() for name in row}
    losses = [n for n in names if HELD_OUT_METRIC.fullmatch(n) and re.search("loss", n, re.I)]
    return min(losses, key=lambda name: ("test" in name.lower(), len(name), name), default=None)


def held_out_losses(run: Run) -> Curve:
    """Until the first NaN."""
    losses = run.series(key).finite() if (key := held_out_key(run)) else curve({})
    return losses.where(losses.steps < run.first_nan)


def has_one_target(run: Run) -> bool:
    """As a generator has, whose loss says more of its opponent than of itself."""
    labels = [seen for _, seen in run.seen("labels")[-24:]]
    targets = [seen for _, seen in run.seen("targets")[-24:]]
    if labels:
        return len({label for seen in labels for label in seen["commonest"]}) == 1
    return len({seen[end] for seen in targets for end in ("min", "max")}) == 1


def _task_sizes(run: Run) -> tuple[list[float], list[float]]:
    """At each inspection, the mean square of the targets, and the number of rows."""
    squares = [seen["rms"] ** 2 for _, seen in run.before_nan("targets")]
    calls = dict(run.before_nan("calls"))
    sizes = [calls.get(step, 1) * (seen["rows"] or 1) for step, seen in run.before_nan("inputs")]
    return squares, sizes


def growth_of_the_task(run: Run) -> float:
    """The factor by which the loss would have risen with no fault of the optimizer's.

    In reinforcement learning the targets grow as the agent improves, and so do the episodes that a
    loss sums over.
    """
    factors = (median(v[-3:]) / first for v in _task_sizes(run) if (first := median(v[:3])) > 0)
    # Batches differ by less than that. What grows has gone on growing since the last inspections.
    return math.prod(2 * factor for factor in factors if factor > 1.5)


def _is_a_discriminator(run: Run) -> bool:
    """It has a call and a loss for either kind, or exactly as many of each in every batch."""
    if run.usually("calls") and run.seen("loss_functions"):
        return median([count for _, count in run.seen("loss_functions")]) >= 2
    counts = [list(seen["commonest"].values()) for _, seen in run.seen("labels")]
    return len(counts) >= 12 and all(len(pair) == 2 and pair[0] == pair[1] for pair in counts)


def moving_target(run: Run) -> str | None:
    """Why the loss says nothing of the optimizer, as in a GAN or in reinforcement learning."""
    if run.losses.values.min(initial=0) < 0:
        return "the loss goes below zero, so it has no scale"
    if has_one_target(run):
        return "all targets are the same, as a generator's are"
    if _is_a_discriminator(run):
        return "it sets two kinds of examples against each other, as a discriminator's does"
    for sizes in (sizes for sizes in _task_sizes(run) if len(sizes) >= 12):
        # Small batches differ widely, so all of the latest must lie beyond all of the early ones.
        early, late = sizes[: len(sizes) // 2], sizes[-3:]
        if min(late) > 1.2 * max(early) or 1.2 * max(late) < min(early):
            return "the targets or the batches change in size as the run goes on"
    return None


def mean_fits(run: Run) -> list[tuple[int, dict[str, float]]]:
    """Losses, baselines and floors as weighted means, whatever the reduction or the loss scale."""
    keys = ("loss", "baseline", "floor")
    return [
        (step, {k: fit.get(k, 0) / fit.get("weight", 1) for k in keys} | {"rows": fit["rows"]})
        for step, fit in run.before_nan("fit")
    ]


def _to_baseline(run: Run, late: Floats) -> float:
    """On the last three inspections, and on more where the batches are small."""
    loss = baseline = floor = rows = 0.0
    steps: list[int] = []
    for step, fit in reversed(mean_fits(run)):
        if len(steps) >= 3 and rows >= _ROWS_COMPARED:
            break
        loss += fit["loss"] * float(fit["rows"])
        baseline += fit["baseline"] * float(fit["rows"])
        floor += fit["floor"] * float(fit["rows"])
        rows += fit["rows"]
        steps.append(step)
    if not (baseline > 1.001 * floor >= 0 and loss >= 0) or has_one_target(run):
        return math.nan
    # Those inspections lie some way back, so the losses of all steps say what has happened since.
    reach = max(4, (run.losses.steps[-1] - run.losses.steps[0]) / 20)
    then = np.concatenate([run.losses.between(step - reach, step + reach) for step in steps])
    if len(then) and len(late) and then.mean() > 0:
        loss *= float(late.mean() / then.mean())
    return (loss - floor) / (baseline - floor)


def alignment(run: Run, since: float = -math.inf) -> float:
    """Gradients of different batches agree as long as there is something left to learn."""
    return median([cosine for step, cosine in run.before_nan("alignment") if step > since])


def stepped(run: Run) -> set[int]:
    """The inspected steps that an optimizer took."""
    return {step for step, seen in run.seen("update") if seen["moved"] or seen["optimizer_steps"]}


def at_low_rate(run: Run) -> set[float]:
    """The steps whose rate has decayed, or is yet to warm up, and so is meant to do little."""
    return set(run.rates.steps[run.rates.values < run.rates.values.max(initial=0) / 2].tolist())


def update_ratios(run: Run, inspections: slice) -> dict[int, float]:
    """The typical one of the weight matrices, for each step that the optimizer took."""
    steps = stepped(run)
    found = (i for i in run.by_tensor("update_ratios", inspections) if i.step in steps)
    return {i.step: median(i.values[i.matrices] if i.matrices.any() else i.values) for i in found}


def leverage(run: Run, loss: float) -> float:
    """The share of the loss that the gradient promises for a move as long as the weights."""
    gradients = run.by_tensor("gradient_norms", slice(-5, None))
    weights = run.by_tensor("weight_norms", slice(-5, None))
    pairs = zip(gradients, weights, strict=False)
    products = [np.nansum(g.values * w.values) for g, w in pairs if g.table is w.table]
    return median(products) / loss if loss > 0 else math.nan


def trend(run: Run) -> float:
    """The share by which the loss fell within the last three quarters, or 0 within the noise."""
    span = progress(run).span
    first, middle, last = (run.losses.steps[-1] - span * share for share in (0.75, 0.375, 0))
    return _fall(run.losses.between(first, middle), run.losses.between(middle, last), 2)


def is_creeping(run: Run) -> bool:
    """Small steps in a steady direction: the run is slow, and not stuck."""
    state, ratio = progress(run), median(list(update_ratios(run, slice(-5, None)).values()))
    steady = trend(run) > 0 or alignment(run, run.losses.steps[-1] - 0.75 * state.span) > 0.05
    return ratio < _SMALL_UPDATE and steady and leverage(run, state.late) > LEAST_LEVERAGE


def _fall(earlier: Floats, later: Floats, errors: float = 3) -> float:
    if min(len(earlier), len(later)) < 3:
        return 0.0
    noise = math.sqrt(earlier.var(ddof=1) / len(earlier) + later.var(ddof=1) / len(later))
    drop = earlier.mean() - later.mean()
    return float(drop / abs(earlier.mean())) if drop > errors * noise else 0.0


def has_a_negative_rate(run: Run) -> bool:
    """Beyond rounding, and after a positive one: who ascends on purpose does so from the start."""
    rates = run.rates.values
    return len(rates) > 1 and bool(rates.min() < -1e-2 * rates.max() < 0)


def is_warming_up(run: Run) -> bool:
    """Whether the learning rate has been rising up to the last step."""
    rates = run.rates.values
    return len(rates) > 1 and bool(rates[-1] >= rates.max() > 1.1 * rates[len(rates) // 2 - 1])
