"""Look into each spike as it happens, within a limit on the cost."""

import math
from collections import deque
from itertools import pairwise
from typing import Any, Protocol

from cockpit.capture.wrappers import unwrap
from cockpit.checks.batches.batch import StepBatches
from cockpit.checks.batches.causes import Calm, Evidence
from cockpit.checks.batches.detector import Detector, Jump
from cockpit.errors import Skip, reason_of
from cockpit.text import number
from cockpit.tracking.tracker import Tracker

# In plain steps; and how many there may be at first, and after how many steps one more.
_COST, _FIRST_EXPERIMENTS, _STEPS_PER_EXPERIMENT = 1.0, 10, 25
# About what two examples cost that a good classifier gets confidently wrong.
_TWO_MISTAKES = 18.0
_RECENT_RATES, _RATE_JUMP = 16, 2.0
# A spike that grows by this factor is a new one.
_ESCALATION = 10.0


class Recipient(Protocol):
    def keep(self, step: StepBatches, rise: float) -> None:
        """At once, while the weights may still be the step's."""

    def report(self, step: StepBatches, data: Evidence) -> None: ...


class Spikes:
    """Makes the `data` of each `spike` event."""

    def __init__(self, tracker: Tracker, recipient: Recipient) -> None:
        self.detector = Detector()
        self._tracker, self._recipient = tracker, recipient
        self._calm = Calm(unwrap(tracker.recorder.model))
        self._rates, self._highest_rate = deque[float](maxlen=_RECENT_RATES), 0.0
        self._steps = self._experiments = 0
        self._last_cause: str | None = None
        self._escalation = math.inf
        # A spike that no experiment could explain, until the next step has shown more.
        self._open: tuple[StepBatches, Evidence] | None = None

    def add(self, step: StepBatches, room: float) -> None:
        """`step` has a finite loss."""
        self._steps += 1
        if self._open is not None:
            self.settle(step.loss)
        norm, detector = math.nan if step.square is None else step.norm or 0.0, self.detector
        step.usual_loss = detector.usual_loss
        usual = {"usual_loss": detector.usual_loss, "usual_grad_norm": detector.usual_norm}
        least = _least_rise(step) if detector.is_high(step.loss) else 0.0
        if (jump := detector.judge(step.loss, norm, step.size, least)) is None:
            if step.is_control and step.batches and math.isfinite(step.usual_loss):
                self._calm.add(step, room)
        elif not jump.is_aftermath:
            self._escalation = _ESCALATION * jump.size
            self._look_into(step, jump, usual)
        elif jump.size > self._escalation:  # Once, since a divergence would go on doing that.
            self._escalation = math.inf
            self._look_into(step, jump._replace(is_aftermath=False), usual)
        elif not jump.follows and self._last_cause == "data":
            self._look_into(step, jump, usual)
        if step.rate:
            if len(self._rates) == _RECENT_RATES:
                self._highest_rate = max(self._highest_rate, self._rates[0])
            self._rates.append(step.rate)

    def settle(self, next_loss: float | None = None) -> None:
        """The next step is the nearest thing to an experiment: other rows, one update later."""
        if self._open is None:
            return
        (step, data), self._open = self._open, None
        rise = data["loss"] - data["usual_loss"]
        if "rate_before" in data:
            data |= {"cause": "optimizer", "why": ""}
        elif next_loss is not None and next_loss - data["usual_loss"] < 0.25 * rise:
            why = f"One update later, other rows had a loss of {number(next_loss)}."
            data |= {"cause": "data", "why": why}
        self._finish(step, data)

    def _look_into(self, step: StepBatches, jump: Jump, usual: Evidence) -> None:
        data = {"cause": "unknown", "loss": step.loss, "grad_norm": step.norm, **usual}
        data |= {"size": jump.size, "is_aftermath": jump.is_aftermath, **self._rate_jump()}
        try:
            self._require_an_experiment()
            data |= self._calm.experiment(step, jump.in_loss)
        except Exception as error:  # Many a sound model cannot be run twice.
            data["why"] = f"There was no experiment: {reason_of(error)}."
        if data["cause"] == "data" or not jump.is_aftermath:
            self._recipient.keep(step, step.loss - step.usual_loss)
        if data["cause"] == "unknown" and jump.in_loss:
            step.is_present, self._open = False, (step, data)
        else:
            self._finish(step, data)

    def _require_an_experiment(self) -> None:
        tracker = self._tracker
        if tracker.parameters.sharded:
            raise Skip("the model is sharded")
        allowed = _FIRST_EXPERIMENTS + self._steps // _STEPS_PER_EXPERIMENT
        if self._experiments >= allowed or not tracker.affords(_COST):
            raise Skip("the budget has not had the time for it")
        tracker.footprint.require_room_for_a_rerun()
        self._experiments += 1

    def _rate_jump(self) -> Evidence:
        pairs = pairwise(self._rates)
        before, after = max(pairs, key=lambda pair: pair[1] / pair[0], default=(1, 1))
        if after < _RATE_JUMP * before:
            return {}
        return {"rate_before": before, "rate": after, "highest_rate": self._highest_rate}

    def _finish(self, step: StepBatches, data: Evidence) -> None:
        cause = data["cause"]
        # What follows a spike closely is its echo, unless it has bad rows of its own.
        if data.pop("is_aftermath") and cause != "data":
            return
        if cause == "optimizer" and "rate" in data:
            rates = f"from {number(data['rate_before'])} to {number(data['rate'])}"
            data["why"] = f"{data['why']} The learning rate had jumped {rates}.".strip()
        examples = {} if cause == "optimizer" else self._calm.examples(step)
        data |= {"rows": [], "ids": [], "row_losses": [], **examples}
        data["layers"] = self._calm.layers(step, by_update=cause == "optimizer")
        self._last_cause = cause
        self._recipient.report(step, data)


def _least_rise(step: StepBatches) -> float:
    """Once a classifier is good, each of its mistakes stands out. That is no spike."""
    found: list[Any] = [batch.examples for batch in step.batches]
    if not found or any(each is None or each.margins is None for each in found):
        return 0.0
    total = sum(float(each.losses.nansum()) for each in found)
    return _TWO_MISTAKES * step.loss / total if total > 0 else 0.0
