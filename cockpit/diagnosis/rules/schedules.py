"""The learning rate follows one schedule, at the right pace, also across a resume."""

import math
from itertools import pairwise
from typing import Any

import numpy as np

from cockpit.diagnosis.finding import Finding
from cockpit.diagnosis.progress import (
    PLATEAU,
    has_a_negative_rate,
    held_out_losses,
    is_warming_up,
    late_steps,
    leverage,
    progress,
)
from cockpit.diagnosis.rules.wording import Dated, finding
from cockpit.diagnosis.run import Run, median, once_per_run

_COLLAPSED = 0.02
# Nobody means to warm up for so many epochs, one stair in each.
_MOST_STAIRS, _SHORTEST_STAIR = 30, 8


def scheduler_misconfigured(run: Run) -> Finding | None:
    rules = (
        _below_zero,
        _restarted,
        _jump_at_a_resume,
        _of_another_optimizer,
        _at_odds,
        _overridden,
        _warm_up_in_stairs,
        _overrun,
        _too_fast,
        _cut_while_improving,
        _collapsed,
        _unfinished,
    )
    return next(filter(None, (rule(run) for rule in rules)), None)


def _finding(step: float, message: str, fix: str | None = None, **evidence: Any) -> Finding:
    keys = ["learning_rate", "mini_batch_loss"]
    return finding(
        "scheduler_misconfigured", "warning", step, None, message, fix, keys=keys, **evidence
    )


@once_per_run
def records_of(run: Run) -> list[tuple[int, dict[str, Any]]]:
    """With the schedulers of the run's own optimizers only."""
    return [
        (step, seen | {"schedulers": [s for s in seen["schedulers"] if s["optimizer"] is not None]})
        for step, seen in run.seen("schedule")
    ]


def _positions(seen: dict[str, Any]) -> list[int]:
    return [scheduler["position"] for scheduler in seen["schedulers"]]


def _below_zero(run: Run) -> Finding | None:
    if not has_a_negative_rate(run):
        return None
    steps, rates = run.rates.where(run.rates.values < 0)
    message = (
        f"The learning rate falls below zero, down to {rates.min():.3g}, so the loss is raised."
    )
    return _finding(steps[0], message, "Give the decay the run's true length, and end it at 0.")


def _resumes(run: Run) -> list[int]:
    """Cockpit's own, and those at which only the optimizer loaded a checkpoint."""
    return sorted({step for key in ("resumed", "reloaded") for step, _ in run.seen(key)})


def _restarted(run: Run) -> Finding | None:
    rates, records = run.rates, records_of(run)
    for step in _resumes(run):
        before, after = rates.between(-math.inf, step - 1), rates.between(step, math.inf)
        if min(len(before), len(after)) < 3:
            continue
        then = [_positions(seen) for at, seen in records if at < step and seen["schedulers"]]
        now = [_positions(seen) for at, seen in records if at >= step and seen["schedulers"]]
        if then and now:
            # The scheduler from before may still be alive.
            has_restarted = min(now[0]) < min(min(then[-1]), 3)
        else:
            count = min(len(before), len(after), 10)
            has_restarted = np.allclose(after[:count], before[:count], rtol=1e-3, atol=0)
        # The optimizer's checkpoint holds the rate until the scheduler's next step.
        first = after[np.append(0, np.flatnonzero(np.diff(after)) + 1)[:2]]
        new = first[abs(first - before[-1]).argmax()]
        if (
            has_restarted
            and len(np.unique(before)) > 1
            and not math.isclose(new, before[-1], rel_tol=0.1)
        ):
            message = (
                "The learning-rate schedule starts over where the run resumed: the rate goes from "
                f"{before[-1]:.3g} to {new:.3g}."
            )
            return _finding(step, message, "Save the scheduler's state_dict(), and load it too.")
    return None


def _jump_at_a_resume(run: Run) -> Finding | None:
    """A schedule that has moved at every step, and by little, leaps."""
    for step, _ in run.seen("resumed"):
        before, after = run.rates.between(step - 12, step - 1), run.rates.between(step, step + 2)
        if len(before) < 12 or len(after) < 3 or not np.diff(before).all():
            continue
        usual = abs(np.diff(run.rates.between(-math.inf, step - 1))).max()
        leap, late = abs(after - before[-1]).max(), abs(np.diff(before)).max()
        # A warm restart has leapt before, or its scheduler says so.
        kinds = "".join(s["kind"] for _, seen in records_of(run)[-1:] for s in seen["schedulers"])
        if leap > max(10 * late, 1.5 * usual, 0.25 * before[-1]) and "Restart" not in kinds:
            message = (
                "The learning rate leaves its schedule where the run resumed: it jumps from "
                f"{before[-1]:.3g} to {after[abs(after - before[-1]).argmax()]:.3g}."
            )
            fix = "Build the scheduler as before, then load its state_dict() and the optimizer's."
            return _finding(step, message, fix)
    return None


def _of_another_optimizer(run: Run) -> Finding | None:
    strays = [
        (at, s)
        for at, seen in run.seen("schedule")
        for s in seen["schedulers"]
        if s["optimizer"] is None
    ]
    if (
        len({step for step, _ in strays}) < len(strays)
        or len({s["position"] for _, s in strays}) < 2
    ):
        return None
    step, scheduler = strays[0]
    message = (
        f"The scheduler, a {scheduler['kind']}, is stepped, but holds an earlier optimizer of the "
        "same weights. The one that trains never gets its rates."
    )
    return _finding(step, message, "Build the scheduler after the optimizer that it is to drive.")


def _overridden(run: Run) -> Finding | None:
    # A warm-up by hand may come before the scheduler's turn.
    records = [(step, seen) for step, seen in records_of(run) if not seen.get("final")][-4:]
    if len(records) < 4 or progress(run).span < 50 or is_warming_up(run):
        return None
    schedulers = [seen["schedulers"] for _, seen in records]
    if not all(each and all(s["overridden"] for s in each) for each in schedulers):
        return None
    if _positions(records[0][1]) == _positions(records[-1][1]):
        return None
    message = (
        f"The learning rate is not the one that its scheduler, a {schedulers[-1][0]['kind']}, has "
        "computed: other code overwrites it."
    )
    return _finding(records[0][0], message, "Set the rate either by hand or by a scheduler.")


def _at_odds(run: Run) -> Finding | None:
    together = []
    for (_, then), (step, now) in pairwise(records_of(run)):
        pairs = zip(then["schedulers"], now["schedulers"], strict=False)
        moving = [b for a, b in pairs if b["position"] > a["position"]]
        for absolute in (scheduler for scheduler in moving if scheduler["absolute"]):
            rivals = (
                s for s in moving if s is not absolute and s["optimizer"] == absolute["optimizer"]
            )
            together += [(step, absolute["kind"], rival["kind"]) for rival in rivals]
    if len({step for step, *_ in together}) < 2:
        return None
    step, absolute, rival = together[0]
    message = (
        f"Two schedulers set the learning rate at once: {absolute} computes it afresh at each of "
        f"its steps, and so overwrites what {rival} does."
    )
    return _finding(step, message, "Join them with SequentialLR, or step only one at a time.")


def _warm_up_in_stairs(run: Run) -> Finding | None:
    (steps, rates), records = run.rates, records_of(run)
    rises = np.flatnonzero(np.diff(rates) > 0) + 1
    if not records or len(rises) < 2 or (np.diff(rates) < 0).any():
        return None
    last, seen = records[-1]
    # Under accumulation, a loop may count a step for each micro-batch.
    first = max((step for step, _ in run.seen("resumed")), default=steps[0])
    updates_a_step = min(1, seen["updates"] / max(last - first, 1))
    stair, rise = np.diff(steps[rises]).min() * updates_a_step, rates[-1] - rates[rises[-1] - 1]
    stairs = (seen["peak"] - rates[0]) / rise
    if stair < _SHORTEST_STAIR or stairs < _MOST_STAIRS or rates[-1] > 0.5 * seen["peak"]:
        return None
    message = (
        f"The warm-up advances only once in {stair:.0f} steps, as if its schedule counted steps "
        f"and were stepped per epoch. It has reached {rates[-1]:.2g} of {seen['peak']:.2g}, and "
        f"needs {stairs:.0f} such stairs."
    )
    fix = 'Call scheduler.step() after each update; in Lightning, return "interval": "step".'
    return _finding(steps[rises[0]], message, fix, stair=stair, peak=seen["peak"])


def _overrun(run: Run) -> Finding | None:
    steps, rates = run.rates
    for step, seen in records_of(run):
        for scheduler in seen["schedulers"]:
            position, length = scheduler["position"], scheduler["length"]
            if length and position > 1.25 * length + 1:
                pace = position / max(seen["updates"], 1)
                message = (
                    f"The learning-rate schedule has run past its end: {scheduler['kind']} was "
                    f"given {length} steps and has taken {position}"
                )
                is_fast = pace > 1.5 and not run.seen("resumed")
                message += f", {pace:.0f} for each update." if is_fast else "."
                return _finding(step, message, position=position, length=length)
    alive = np.flatnonzero(rates > 0)
    if len(alive) and len(rates) - alive[-1] > max(20, len(rates) / 4):
        message = (
            f"The schedule has taken the learning rate to 0, and it has stayed there for "
            f"{steps[-1] - steps[alive[-1]]:.0f} steps, which teach nothing."
        )
        return _finding(steps[alive[-1] + 1], message)
    return None


def _too_fast(run: Run) -> Finding | None:
    """One of unknown length is stepped several times for each update, and is over early."""
    (steps, rates), records = run.rates, records_of(run)
    if not records or len(rates) < 40 or run.seen("resumed"):
        return None
    seen, is_low = records[-1][1], rates < _COLLAPSED * np.maximum.accumulate(rates)
    hasty = [s for s in seen["schedulers"] if s["position"] > 1.5 * seen["updates"] > 0]
    if not hasty or "Cyclic" in hasty[0]["kind"]:
        return None
    climb, changes = rates[is_low.argmax() :], np.flatnonzero(np.diff(rates))
    # By degrees, as a cosine does, and unlike a restart.
    if is_low.any() and climb.max() > 0.3 * rates.max() > 1.5 * np.diff(climb).max(initial=0):
        end, after = steps[is_low.argmax()], "rises again"
    elif len(changes) >= 10 and changes[-1] < 0.6 * len(rates) and rates[-1] < 0.3 * rates.max():
        end, after = steps[changes[-1] + 1], "has stayed there"
    else:
        return None
    pace = hasty[0]["position"] / seen["updates"]
    message = (
        f"The schedule is stepped {pace:.0f} times per update, and has run past its end: the rate "
        f"was down at step {end:.0f}, and {after}."
    )
    return _finding(end, message, pace=pace)


def _cut_while_improving(run: Run) -> Finding | None:
    (steps, rates), held_out = run.rates, held_out_losses(run)
    schedulers = [s for _, seen in records_of(run)[-1:] for s in seen["schedulers"]]
    # One that is stepped more often goes by another curve.
    kinds = [s["kind"] for s in schedulers if s["position"] <= len(held_out.steps) + 1]
    cuts = steps[1:][np.diff(rates) < 0][:2]
    if kinds != ["ReduceLROnPlateau"] or len(cuts) < 2:
        return None
    losses = held_out.between(-math.inf, cuts[1])
    if len(losses) < 4 or not (losses[1:] < 0.995 * losses[:-1]).all():
        return None
    message = (
        f"ReduceLROnPlateau cut the rate at steps {cuts[0]:.0f} and {cuts[1]:.0f}, though the "
        f"held-out loss was still falling at every evaluation, to {losses[-1]:.3g}."
    )
    return _finding(
        cuts[0], message, 'Step it once for each evaluation, with mode="max" for an accuracy.'
    )


def _unfinished(run: Run) -> Finding | None:
    """Only the end of a run shows that its schedule was too long for it."""
    records, state, rates = records_of(run), progress(run), run.rates.values
    if not (records and records[-1][1].get("final") and state.span >= PLATEAU and len(rates)):
        return None
    seen = records[-1][1]
    updates, peak, first = seen["updates"], seen["peak"], run.rates.steps[0]
    passes = median([update["passes"] for _, update in run.seen("update")])
    rows = median([inputs["rows"] or math.nan for _, inputs in run.seen("inputs")])
    for scheduler in seen["schedulers"] if len(seen["schedulers"]) == 1 else ():
        kind, position, length = (scheduler[key] for key in ("kind", "position", "length"))
        # It was sized for this very run, in steps.
        if length and 0.8 <= length / max(updates, 1) <= 1.25 and position <= length / 4:
            message = (
                f"The learning-rate schedule, a {kind} of {length} steps, was stepped {position} "
                f"times in {updates} updates, so the rate never follows it."
            )
            return _finding(first, message, position=position, length=length)
        for what, count in (("micro-batches", passes), ("examples", passes * rows)):
            if length and count >= 2 and abs(length / count - position) < 0.1 * position:
                message = (
                    f"The schedule, a {kind} of {length} steps, counts {what}, but is stepped "
                    f"once for every {count:.0f}. The run ends after {position} of its steps."
                )
                return _finding(first, message, "Give it the number of updates.", length=length)
    is_rising = bool(seen["schedulers"]) and not (np.diff(rates) < 0).any()
    if is_rising and rates.max() < 0.1 * peak and state.is_stalled(0.85) and state.remaining > 0.5:
        how = "was never stepped" if not any(_positions(seen)) else "is longer than the run"
        message = (
            f"The schedule's warm-up {how}: after {state.span:.0f} steps the learning rate is "
            f"{rates[-1]:.2g}, where {peak:.2g} was configured."
        )
        return _finding(
            first, message, "Shorten the warm-up, and step the scheduler at each update."
        )
    return None


def _still_points_downhill(run: Run, since: float, errors: int) -> bool:
    """Whether the gradients of different batches agree, by so many standard errors."""
    cosines = np.array([c for step, c in run.before_nan("alignment") if step > since], dtype=float)
    if len(cosines) < 2:
        return False
    error = errors * max(cosines.std(ddof=1), 0.2) / len(cosines) ** 0.5
    return bool(cosines.mean() - error > 0.05)


def _collapsed(run: Run) -> Finding | None:
    state, (steps, rates) = progress(run), run.rates
    if state.span < 20 or len(rates) < 3 or not rates.max() > 0:
        return None
    last_alive = np.flatnonzero(rates > _COLLAPSED * rates.max())[-1]
    if last_alive == len(rates) - 1:
        return None
    collapse = steps[last_alive + 1]
    alive, since = collapse - steps[0], steps[-1] - collapse
    # A sound schedule ends low too, but does not spend most of the run there.
    if since < max(15, alive) or len(rates) - last_alive < 3:
        return None
    left = state.late / state.first if state.first > 0 else math.nan
    left = left if math.isnan(state.to_baseline) else state.to_baseline
    early = alive <= 60
    unfinished = (early or left >= 0.25) and not leverage(run, state.late) < 0.05
    unfinished = unfinished and _still_points_downhill(run, collapse, 1 if early else 2)
    if state.fall > 0 and state.remaining < 0.5 and rates[-1] > 1e-3 * rates.max():
        return None
    if not (left >= 0.85 or (left >= 0.12 and unfinished)):
        return None
    return finding(
        "scheduler_misconfigured",
        "warning",
        collapse,
        None,
        f"The learning rate fell from {rates.max():.3g} to {rates[last_alive + 1]:.2g} within "
        f"{alive:.0f} steps and stayed down, while the loss is still {state.late:.3g}.",
        highest_rate=Dated(rates.max(), [steps[rates.argmax()]]),
        last_rate=Dated(rates[-1], steps[-1:]),
        first_loss=Dated(state.first, run.losses.steps[:1]),
        last_loss=Dated(state.late, late_steps(run)),
        keys=["learning_rate", "mini_batch_loss"],
    )
