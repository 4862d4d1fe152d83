"""The advice on the learning rate. A finding comes first, so the two never disagree."""

import math

import numpy as np

from cockpit.advice.answer import Advice, times, unknown
from cockpit.diagnosis import Finding
from cockpit.diagnosis.pace import UNTRAINED, Pace, damage, pace, room_to_raise
from cockpit.diagnosis.progress import is_warming_up, moving_target, progress
from cockpit.diagnosis.run import Run
from cockpit.diagnosis.verdict import EXPLAINS
from cockpit.text import counted, listed

_FEWEST_STEPS = 100
_HIGH, _LOW = "lr_too_high", "lr_too_low"
# They explain no finding on the rate, but a run that has one is no measure of a good rate either.
_NO_MEASURE = ("overfitting", "labels_unrelated", "no_better_than_baseline")
_WANDERS = (
    "The loss has not fallen steadily, so its target may be moving, as in a GAN or in "
    "reinforcement learning."
)


def advise_rate(run: Run, findings: list[Finding]) -> Advice:
    """`findings` are folded, so one on the rate is not explained by any other."""
    own = {finding.code: finding for finding in findings if finding.code in (_HIGH, _LOW)}
    if _HIGH in own and own[_HIGH].severity != "info":
        return times(0.1, own[_HIGH].message)
    if fault := _fault(findings, _HIGH):
        return _explained_by(fault)
    obstacle = _obstacle(run)
    if _LOW in own and (own[_LOW].severity != "info" or not obstacle):
        return times(10 if obstacle else max(10, room_to_raise(run)), own[_LOW].message)
    if obstacle:
        return unknown(obstacle)
    if signs := damage(run):
        is_grave = len(signs) > 1 or progress(run).to_baseline > UNTRAINED
        return times(0.1 if is_grave else 0.3, f"The steps were too long: {listed(signs)}.")
    for finding in findings:
        if finding.code == "attention_growth":  # Its fix is a lower rate too.
            return times(0.3, finding.message)
    if fault := _fault(findings, _LOW, *_NO_MEASURE):
        return _explained_by(fault)
    return _from_the_balance(run, pace(run))


def _obstacle(run: Run) -> str | None:
    """Why the course of the loss is no guide."""
    if not len(run.losses.steps):
        return "The log holds no finite loss."
    if (span := int(progress(run).span)) < _FEWEST_STEPS:
        end = " before its first NaN" if math.isfinite(run.first_nan) else ""
        return f"The run has {counted(span, 'step')}{end}, and advice needs {_FEWEST_STEPS}."
    if is_warming_up(run):
        return "The learning rate is still warming up."
    if reason := moving_target(run):
        return f"The loss is no measure of progress here: {reason}."
    # Where the targets cannot be seen, not even damage is the rate's: a critic's units saturate.
    return _WANDERS if not run.seen("fit") and _wanders(run) else None


def _fault(findings: list[Finding], *codes: str) -> Finding | None:
    """The first that is one of these, or may explain one."""
    faults = (finding for finding in findings if finding.severity != "info")
    return next((f for f in faults if {f.code, *EXPLAINS.get(f.code, ())} & set(codes)), None)


def _explained_by(fault: Finding) -> Advice:
    return unknown(
        f"Diagnosis has found {fault.code}, which may explain the run. See to that first."
    )


def _from_the_balance(run: Run, own: Pace) -> Advice:
    if math.isnan(own.fall):
        return unknown("The log lacks the loss for most of the run.")
    if math.isnan(own.noise):
        return unknown(
            "Too few updates were measured in the later part of the run. Leave diagnosis on, or "
            "track GradNorm and UpdateSize."
        )
    if _wanders(run):
        return unknown(_WANDERS)
    evidence = _evidence(own)
    if own.is_noisy:
        return times(0.3, f"{evidence} A lower rate, or a decay at the end, would remove noise.")
    if (factor := room_to_raise(run)) > 1:
        return times(factor, f"{evidence} Longer steps would gain more than they cost.")
    return times(1, f"{evidence} Nothing shows that another rate would do clearly better.")


def _wanders(run: Run) -> bool:
    """A classifier has fixed targets. Any other loss must show that by going down."""
    state, kinds = progress(run), {fit["kind"] for _, fit in run.before_nan("fit")}
    if kinds == {"classes"}:
        return False
    parts = np.array_split(run.losses.values, min(8, len(run.losses.values)))
    levels = np.array([np.median(part) for part in parts])
    errors = np.array([np.median(abs(part - np.median(part))) / len(part) ** 0.5 for part in parts])
    rebounds = (levels - 6 * errors > 1.3 * np.minimum.accumulate(levels)).any()
    own = pace(run)
    has_fallen = state.remaining < 0.7 or own.fall > 4 * own.error
    return bool(rebounds) or not (has_fallen or kinds)


def _evidence(own: Pace) -> str:
    fall = f"fell by {_percent(1 - 2**-own.fall)}" if own.fall > own.error else "no longer fell"
    text = (
        f"Over the second half of the run the loss {fall}, and the noise of the steps "
        f"accounts for up to {_percent(min(own.noise, 1))} of it."
    )
    if own.held_out_fall < own.fall / 2 and own.fall > own.error:
        held_out = 1 - 2**-own.held_out_fall
        course = f"fell by {_percent(held_out)}" if held_out > 0 else "no longer fell"
        text += f" The held-out loss {course}."
    return text + f" Alpha is {own.alpha:.2f}." * math.isfinite(own.alpha)


def _percent(share: float) -> str:
    return f"{share:.0%}" if share >= 0.095 else f"{100 * share:.1g}%"
