"""What the learning rate has bought in a run, and what it has cost.

A rate k times as high takes the run k times as far, and makes the loss that is due to the noise of
the steps k times as large. So near the best rate the `fall` of the loss and its `noise` are alike.
Far above it the network is damaged instead, which the weights and the units show.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from cockpit.diagnosis.progress import held_out_losses, mean_fits, progress
from cockpit.diagnosis.run import Curve, Floats, Run, curve, median, once_per_run
from cockpit.log.values import is_numbers

# Stretches of the way.
_EARLY, _MIDDLE, _LATE, _SETTLED = (0.1, 0.25), (0.3, 0.55), (0.7, 1.0), (0.25, 0.95)
_FIRST_STEPS, _USUAL_MOMENTUM = 10, 0.9
_WITHOUT_MOMENTUM = {"RMSprop", "Adagrad", "Adadelta", "Adafactor", "ASGD"}
# The noise over the fall. It was 0.3 or so at the best rates of `benchmarks/advice.py --half tune`.
_LOW, _LOW_IF_SHORT, _HIGH = 0.13, 0.2, 2.0
_RAISES = ((0.005, 30), (0.03, 10))
# Below the first alpha, steps fall short. Above the second, a longer one may diverge.
_SHORT_STEPS, _LONG_STEPS = -0.2, 0.2
FAR_SHORT = -0.6
_LEAST_FALL, _SLIGHT_NOISE, _MUCH_NOISE = 0.005, 0.01, 0.15
# Of the loss of a constant guess.
_LEARNED, UNTRAINED = 0.02, 0.85
_UNMOVED, _GROWTH, _GAIN = 1.2, 10, 4
_DIED, _JUMP = 0.6, 1.7


class Pace(NamedTuple):
    """What is not known is NaN.

    Attributes:
        fall: −d log L / d log(way) in the later part, where the way is the sum of the rates so far.
        error: Its standard error.
        long_fall: The same from early on, in which a slow swing of the loss counts for less.
        held_out_fall: As `fall`, for the held-out loss.
        noise: The loss that the jitter of the weights can account for, over the loss.
        alpha: The median of `alphas`.
        growth: The typical factor by which a layer's weights have grown.
        gain: The typical factor by which a layer enlarges a random input, at the end.
        died: The largest rise in the share of a layer's units that are dead or saturated.
        jump: The second-highest early loss, over that of an untrained model on a hard batch.
        decay: The late rate over the highest.
    """

    fall: float
    error: float
    long_fall: float
    held_out_fall: float
    noise: float
    alpha: float
    growth: float
    gain: float
    died: float
    jump: float
    decay: float

    @property
    def balance(self) -> float:
        """The noise over the fall. What the held-out loss does not share is no progress."""
        if self.fall > self.error:
            fall = float(np.fmin(self.fall, self.held_out_fall))
        else:  # It is taken on the same rows each time, and so shows a fall that batches hide.
            fall = float(np.minimum(self.held_out_fall, self.fall + 2 * self.error))
        return self.noise / fall if fall > _LEAST_FALL else math.inf

    @property
    def is_noisy(self) -> bool:
        """A decay takes the noise out at the end, and so may start from a noisy rate."""
        enough = max(_MUCH_NOISE, _HIGH * (min(self.fall, self.long_fall) + self.error))
        return self.decay > 0.9 and self.noise > enough and math.isfinite(self.fall)


@once_per_run
def pace(run: Run) -> Pace:
    """The run must have a loss."""
    rates, losses = _rates(run), _sound_losses(run)
    return Pace(
        *_fall(run, losses, _MIDDLE, 3),
        _fall(run, losses, _EARLY, 3)[0],
        _fall(run, held_out_losses(run), _MIDDLE, 1)[0],
        _noise(run),
        median(alphas(run).values),
        *_growth(run),
        _died(run),
        _jump(run, losses),
        median(rates[-max(len(rates) // 10, 1) :]) / float(rates.max()),
    )


def alphas(run: Run) -> Curve:
    """None unless there are several past the first steps, in which the optimizer's state fills."""
    found = run.series("alpha").finite()
    later = found.steps >= _FIRST_STEPS
    return found.where(later & (later.sum() >= 3))


def room_to_raise(run: Run) -> float:
    """The factor that a run calls for whose steps do far less harm than good, or else 1."""
    own, state = pace(run), progress(run)
    # Once the training data is learned, a faster fall of its loss is of no use.
    if own.alpha > _LONG_STEPS or state.to_baseline < _LEARNED or damage(run):
        return 1
    if _spikes(run, "optimizer"):
        return 1
    limit = _LOW_IF_SHORT if own.alpha < _SHORT_STEPS or own.growth < _UNMOVED else _LOW
    factors = [factor for below, factor in (*_RAISES, (limit, 3)) if own.balance < below]
    # A fall may be too slow to show. Then the steps are far too short, or nothing is learned yet.
    is_untrained = state.to_baseline > UNTRAINED and not own.growth > _UNMOVED
    is_slow = (own.alpha < FAR_SHORT or is_untrained) and own.noise < _SLIGHT_NOISE
    factors += [3, 10] if is_slow and not own.held_out_fall < 0 else []
    room = headroom(run)
    return max((factor for factor in factors if factor == 3 or not factor > room), default=1)


def headroom(run: Run) -> float:
    """The stability limit over the highest rate (Cohen et al., 2022), or NaN.

    A network grows as sharp as its rate allows, so the flattest point of the run counts.
    """
    rates, stability = run.rates, run.series("stability").finite()
    if not rates.values.max(initial=0) > 0:
        return math.nan
    if len(stability.steps):
        shares = stability.values / np.interp(stability.steps, *rates)
    elif _is_sgd(run):
        shares = run.series("max_ev").values / (2 + 2 * momentum(run))
    else:
        return math.nan
    shares = shares[np.isfinite(shares) & (shares > 0)]
    return float(1 / shares.min() / rates.values.max()) if len(shares) else math.nan


def damage(run: Run) -> list[str]:
    """What steps that were far too long have left behind, in words."""
    own = pace(run)
    # Weights may grow and units specialise in a run that is calm, and still learns well.
    learns = own.fall > 3 * own.error and not progress(run).to_baseline > UNTRAINED
    is_calm = learns and own.balance < _LOW
    has_jumped = own.jump > _JUMP and (own.growth > 2 or own.noise > _MUCH_NOISE)
    has_died = own.died > _DIED and not is_calm
    has_grown = (own.growth > _GROWTH or min(own.growth, own.gain) > _GAIN) and not is_calm
    signs = {
        f"the loss rose to {own.jump:.2g} times that of the untrained model": has_jumped,
        f"{own.died:.0%} of a layer's units died or saturated": has_died,
        f"the weights grew to {own.growth:.3g} times their size": has_grown,
    }
    return [sign for sign, is_seen in signs.items() if is_seen]


def _sound_losses(run: Run) -> Curve:
    """A spike that the data caused is none of the rate's doing."""
    return run.losses.where(~np.isin(run.losses.steps, _spikes(run, "data")))


def _spikes(run: Run, cause: str) -> list[int]:
    spikes = (event for event in run.log.events if event["event"] == "spike")
    return [spike["step"] for spike in spikes if spike["data"].get("cause") == cause]


def _rates(run: Run) -> Floats:
    """At the steps of the losses. Without an optimizer they are taken to be constant."""
    steps, rates = run.losses.steps, run.rates
    return np.interp(steps, *rates) if rates.values.max(initial=0) > 0 else np.ones(len(steps))


@once_per_run
def _way(run: Run) -> Floats:
    """The share of it that is done. Steps from before the log began count too."""
    way = np.cumsum(_rates(run) * np.diff(run.losses.steps, prepend=-1))
    return way / way[-1]


def within(run: Run, points: Curve, stretch: tuple[float, float] = _SETTLED) -> Curve:
    way = np.interp(points.steps, run.losses.steps, _way(run), left=0)
    return points.where((stretch[0] <= way) & (way <= stretch[1]))


def _fall(run: Run, losses: Curve, since: tuple[float, float], fewest: int) -> tuple[float, float]:
    parts = [within(run, losses, stretch).values for stretch in (since, _LATE)]
    if not all(len(part) >= fewest and part.min() >= 0 < part.mean() for part in parts):
        return math.nan, math.nan
    # Differences of neighbours leave the trend out.
    variance = sum(np.sum(np.diff(p / p.mean()) ** 2) / 2 / len(p) ** 2 for p in parts)
    length = math.log(sum(_LATE) / sum(since))
    return math.log(parts[0].mean() / parts[1].mean()) / length, math.sqrt(variance) / length


def _noise(run: Run) -> float:
    """In equilibrium, SGD's loss lies η tr C / 4(1 − β) above the minimum, whatever the curvature.

    C is the covariance of the batch's gradient g. In terms of the update u that is
    ‖g‖‖u‖ √((1 + β) / (1 − β)) / 4, which also serves where the optimizer scales each element.
    It is an upper bound, since flat directions take long to reach their equilibrium.
    """
    products = within(run, _products(run))
    if len(products.steps) < 3:
        return math.nan
    reach = max(5, len(run.losses.steps) / 40)
    levels = [run.losses.between(step - reach, step + reach) for step in products.steps]
    shares = [
        p / level.mean() for p, level in zip(products.values, levels, strict=True) if len(level)
    ]
    beta = momentum(run)
    return median(shares) * math.sqrt((1 + beta) / (1 - beta)) / 4


@once_per_run
def _sizes(run: Run) -> dict[int, tuple[Floats, Floats]]:
    """By step, ‖g‖ and ‖u‖ of each tensor: from the inspections, and from the tracked steps."""
    keys = "gradient_norms", "update_ratios", "weight_norms"
    gradients, ratios, weights = ({i.step: i.values for i in run.by_tensor(key)} for key in keys)
    found = {
        step: (gradients[step], ratios[step] * weights[step])
        for step in gradients.keys() & ratios.keys() & weights.keys()
    }
    for step, row in run.log.steps.items():
        pair: tuple[Any, Any] = row.get("grad_norm"), row.get("update_size")
        if all(map(is_numbers, pair)) and len(pair[0]) == len(pair[1]) and step < run.first_nan:
            found.setdefault(step, (np.array(pair[0], dtype=float), np.array(pair[1], dtype=float)))
    return found


def _products(run: Run) -> Curve:
    products = curve({step: float(np.nansum(g * u)) for step, (g, u) in _sizes(run).items()})
    return products.where(products.values > 0)


def momentum(run: Run) -> float:
    """That of the settings. An older log shows it in steps that are longer than η‖g‖."""
    try:
        groups = [g for optimizer in run.log.settings["optimizers"] for g in optimizer["groups"]]
        largest = max(groups, key=lambda group: group["parameters"])
        beta = largest["momentum"] if "momentum" in largest else largest["betas"][0]
        if 0 <= beta < 1:
            return float(beta)
    except (LookupError, TypeError, ValueError):
        pass
    kinds = _kinds(run)
    if kinds and kinds <= _WITHOUT_MOMENTUM:
        return 0.0
    return 0.0 if kinds <= {"SGD"} and _step_over_sgds(run) < 1.1 else _USUAL_MOMENTUM


def _kinds(run: Run) -> set[str]:
    return {seen["kind"] for _, seen in run.seen("optimizer")}


def _is_sgd(run: Run) -> bool:
    return _kinds(run) == {"SGD"} or (not _kinds(run) and abs(_step_over_sgds(run) - 1) < 0.1)


def _step_over_sgds(run: Run) -> float:
    """The typical ‖u‖ / η‖g‖."""
    sizes = _sizes(run)
    if not (sizes and len(run.rates.steps)):
        return math.nan
    lengths = [np.sqrt(np.nansum(u**2) / np.nansum(g**2)) for g, u in sizes.values()]
    return median(lengths / np.interp(list(sizes), *run.rates))


def _growth(run: Run) -> tuple[float, float]:
    """A matrix that starts at zero has no factor, and a lone one grows as its task demands."""
    inspections = run.by_tensor("weight_norms")
    if len(inspections) < 2:
        return math.nan, math.nan
    first, last = inspections[0].by_name(), inspections[-1]
    table: dict[str, list[Any]] = last.table
    layers = [
        (norm / first[name], norm / math.sqrt(max(shape[0], 1)))
        for name, shape, is_layer, norm in zip(
            table["names"], table["shapes"], table["in_layer"], last.values, strict=True
        )
        if is_layer and shape and first.get(name, 0) > 0
    ]
    if len(layers) < 2:
        return math.nan, math.nan
    return median([growth for growth, _ in layers]), median([gain for _, gain in layers])


def _jump(run: Run, losses: Curve) -> float:
    """One high loss may be an outlier's. A constant guess shows how much the batches differ."""
    early = np.sort(within(run, losses, (0, _SETTLED[0])).values)
    first, fits = run.losses.values[0], [fit for _, fit in mean_fits(run)]
    if len(early) < 2 or not (fits and first > 0 and fits[0]["loss"] > 0):
        return math.nan
    hardest = max(fit["baseline"] for fit in fits) / fits[0]["loss"]
    return float(early[-2] / first / max(hardest, 1))


def _died(run: Run) -> float:
    seen = [units for _, units in run.before_nan("units")]
    if not seen:
        return math.nan
    first, last = (
        {layer: own.get("dead", own.get("saturated")) for layer, own in units.items()}
        for units in (seen[0], seen[-1])
    )
    return max((last[layer] - first[layer] for layer in last.keys() & first), default=math.nan)
