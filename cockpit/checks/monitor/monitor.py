"""Diagnosis as a listener: inspect a step now and then, and review the log when there is news."""

import math
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from typing import Any

from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from cockpit.arguments import one_of
from cockpit.capture.backward import Backward
from cockpit.capture.calls import Call
from cockpit.capture.parameters import TrackedParameters
from cockpit.capture.recorder import Recorder
from cockpit.capture.snapshot import StandIns
from cockpit.capture.wrappers import optimizers_in, unwrap
from cockpit.checks.monitor.announcer import Announcer, OnFinding
from cockpit.checks.monitor.continuity import Continuity
from cockpit.checks.monitor.guard import Guard
from cockpit.checks.monitor.incidents import Incidents
from cockpit.checks.monitor.inputs import batch_print, bring
from cockpit.checks.monitor.inspections import Inspections, Observations, steps_to_next_inspection
from cockpit.checks.monitor.lessons import Lessons
from cockpit.checks.monitor.modes import Evaluations, Modes
from cockpit.checks.monitor.optimizers import Schedules, constants
from cockpit.checks.monitor.other_ranks import OtherRanks
from cockpit.checks.monitor.rows import Rows
from cockpit.checks.monitor.sharding import Sharding
from cockpit.checks.monitor.step_graph import StepGraph, TrainingCalls
from cockpit.checks.monitor.trail import GradientTrail, Pass
from cockpit.diagnosis import Finding, Rule, cause_first
from cockpit.diagnosis.run import HELD_OUT_METRIC
from cockpit.diagnosis.verdict import checked_rules
from cockpit.meter import FIXED, USER, Meter, young_collections_only
from cockpit.ranks import Ranks
from cockpit.sinks import Sinks
from cockpit.tracking.log_sink import LogSink
from cockpit.tracking.rank_agreement import RankAgreement
from cockpit.tracking.tracker import Listener, Tracker, TrainingStep
from cockpit.tracking.vitals import Vitals
from cockpit.transfers import Reading

# These are diagnosed at once, however long the log is.
_URGENT = frozenset({"non_finite", "inplace_error", "loss_without_graph"})
# A review reads the whole log. One is due after a step for so many rows, so the total is linear.
_ROWS_PER_STEP, _VITALS_PER_ROW = 20, 4
_EARLY_INSPECTIONS, _INSPECTIONS_OF_EVAL_MODE = 4, 8
# Until then, the loss of each micro-batch of an inspected step is read.
_STEPS_WEIGHED = 64


def check_options(rules: Iterable[Rule], on_finding: OnFinding) -> tuple[Rule, ...]:
    """Raise on wrong arguments, and return the rules as a tuple."""
    if isinstance(on_finding, str):
        one_of(on_finding, "on_finding", ("raise", "breakpoint"))
    elif on_finding is not None and not callable(on_finding):
        raise TypeError(
            f'on_finding must be a function, "raise" or "breakpoint", got {on_finding!r}'
        )
    return checked_rules(rules)


def _scale_of(backward: Backward) -> float | None:
    return None if backward.scale is None else backward.reading.numbers[1]


class Monitor(Listener):
    """Writes the observations that diagnosis needs, and announces new findings.

    Args:
        rules: The user's own.
        on_finding: A function of each new finding, "raise" or "breakpoint".
        strict: Raise where an observation or a rule fails.
        announce: False keeps findings to the log, and does not trigger `on_finding`.

    Attributes:
        read_late: Looks at the steps that an accelerator has not been asked about.
    """

    def __init__(
        self,
        tracker: Tracker,
        vitals: Vitals,
        rules: tuple[Rule, ...] = (),
        on_finding: OnFinding = None,
        *,
        strict: bool = False,
        announce: bool = True,
    ) -> None:
        self.tracker, self.log = tracker, tracker.sink.log
        self._vitals, self._recorder = vitals, tracker.recorder
        self._model, sharded = unwrap(tracker.recorder.model), tracker.parameters.sharded
        self._announcer = Announcer(self.log, tracker.sink.add, rules, on_finding, strict, announce)
        self.guard = guard = Guard(tracker.meter, strict, announce)
        self.calls, self._rows = TrainingCalls(self._model), Rows()
        guard.is_on_shards = sharded
        self._modes = Modes(self._model, guard, may_rerun=not sharded)
        self._evaluations = Evaluations(self.calls, self._modes, self._rows)
        self._inspections = Inspections(self.calls, self._modes, guard)
        self._shards = Sharding(tracker)
        self._other_ranks: OtherRanks | None = None
        self._lessons = Lessons(tracker, self.calls, self._rows, guard)
        self._continuity, self._schedules = Continuity(self._model), Schedules()
        self._constants: dict[str, Any] = {}
        # From an inspection to the update that ends it, and the last one with a whole gradient.
        self._trail: GradientTrail | None = None
        self._last_trail: GradientTrail | None = None
        self.incidents = Incidents(self._model, self._shards, self.log.path, tracker.footprint)
        self._has_own_rules, self._reviews = bool(rules), announce or self.log.path is not None
        # With `on_finding`, every step waits for an accelerator, to catch the first NaN.
        self._waits = on_finding is not None
        self._number, self._steps, self._next_inspection, self._next_review = -1, 0, 0, 0
        self._early, self._of_eval_mode = _EARLY_INSPECTIONS, _INSPECTIONS_OF_EVAL_MODE
        self._is_inspecting = self.has_news = self._is_urgent = self._closed = False
        self._was_training = self._recorder.keeps_outputs = True
        self._missed_a_compiled_call = self._is_compiled = self._has_begun = False
        self.read_late: Callable[[], None] = lambda: None
        self._found: Observations = {}
        self._keys_seen: set[str] = set()

    @classmethod
    def alone(cls, model: nn.Module, optimizer: Any = None, **options: Any) -> "Monitor":
        """On a tracker of its own that measures no quantity. It is silent by default."""
        sink = LogSink(None, [], False, False, Sinks(), quiet=True)
        tracker = Tracker(
            Recorder(model, None, Meter()), TrackedParameters(model, None, False), sink
        )
        tracker.optimizers, tracker.recorder.armed = optimizers_in(optimizer), False
        monitor = cls(tracker, vitals := Vitals(tracker, Ranks()), **{"announce": False, **options})
        tracker.listen(vitals)
        tracker.listen(monitor)
        return monitor

    def join(self, agreement: RankAgreement) -> None:
        """Take part in what the ranks of a job tell each other."""
        agreement.batch_print, self._shards.live = self._batch_print, agreement.live
        if agreement.ranks.size > 1:
            self._other_ranks = OtherRanks(self.log, agreement.mail)

    def before_call(self, call: Call, trains: bool) -> None:
        if not trains:
            self.guard("evaluation", self._evaluations.before, call)
            return
        self.calls.add(call)
        if self._was_training is not self._model.training:
            self._was_training = self._model.training
            if self._of_eval_mode and not self._was_training:
                self._recorder.keeps_outputs, self._of_eval_mode = True, self._of_eval_mode - 1
        if self._recorder.keeps_outputs:
            self.guard("modes", self._modes.note_training_call, call)
            self._inspections.terms.start()

    def after_call(self, call: Call, trains: bool) -> None:
        if not trains:
            self.guard("evaluation", self._evaluations.after, call)

    def begin_step(self, step: TrainingStep) -> None:
        if self._evaluations.pending:
            self._end_evaluation(step.number, scored=False)
        if not self._has_begun:
            self._has_begun = True
            if self._steps or any(at < step.number for at in self.log.observations):
                self._continuity.resume()
                self.write(step.number, {"resumed": True})
        # The forward pass has run already, so it is too late to change that decision.
        self._number, self._is_inspecting = step.number, self._recorder.keeps_outputs

    def before_backward(self, step: TrainingStep, backward: Backward, stack: ExitStack) -> None:
        is_first = not (step.passes or step.has_ended)
        inspects, graph = is_first and self._is_inspecting, None
        self._inspections.terms.stop()
        batch, new, survivors = self.calls.with_the_batch(), Pass(None, False), set[Any]()
        loss = None if self.incidents.met_nan else backward.loss
        if inspects or self._trail is not None:
            self.guard("update", self._look, batch, backward)
            loss = backward.reading.numbers[0]
            new = self.guard("update", Pass.of, batch) or new
        if (trail := self._trail) is not None:
            if is_first or self._shards.has_reduced:
                self._follow_update(trail, is_first, new, must_end=inspects)
            survivors = trail.survivors
        if inspects:
            graph = self.guard("graph", self._inspect, step, backward, stack, survivors)
        if self._trail is not None:
            self.guard("update", self._weigh, self._trail, new, backward, graph)
        if step.passes and step.role == "replaces" and batch and batch not in self._modes.in_eval:
            self._found.pop("in_eval", None)  # That pass was an attack, which trains nothing.
        if is_first or step.role == "adds":
            self._rows.hold(batch, is_first)
        if not (self.incidents.met_nan or self._is_finite(loss)):
            self.guard("NaN", lambda: self._meet_nan("loss", graph or self._graph(backward)))
        if self._is_inspecting:
            self._recorder.drop_outputs()

    def after_backward(self, step: TrainingStep, backward: Backward) -> None:
        if self._trail is not None:
            self._shards.note_pass()
            self.guard("update", self._trail.after_backward, step.touched)
        square, squares = self._vitals.square, self._vitals.squares
        if self._is_inspecting:
            if not self._vitals.on_cpu:
                square, squares = self.guard("gradients", self._bring, step) or (square, squares)
            self._found |= self._inspections.read()
            self._found |= (
                self.guard("gradients", self._read_gradients, step, backward, squares) or {}
            )
            with young_collections_only():
                found = self.guard(
                    "labels", self._lessons.after_backward, self._steps, self._shards
                )
            self._found |= found or {}
        if not self._is_finite(square):
            self._trail = None
            # A GradScaler skips such steps, until its scale has fallen to no avail.
            if not (self.incidents.met_nan or (backward.scale is not None and backward.scale > 1)):
                self.guard("NaN", self._meet_nan, "gradient", None)
        self.calls.clear()

    def backward_failed(self, step: TrainingStep, error: RuntimeError) -> None:
        found = self.guard("error", self.incidents.failure, error, list(self.calls)) or {}
        self.calls.clear()
        self._trail = self._lessons.scored = None
        self.write(self._number, found)

    def end_step(self, step: TrainingStep) -> None:
        self._steps += 1
        for found in self._shards.catch_up(self.guard):
            self._found |= found
            if "non_finite" in found:
                self.write(self._number, {"non_finite": self._found.pop("non_finite")})
        if self._is_inspecting and step.passes:
            size = sum(p.numel() for p in self._model.parameters() if not is_lazy(p))
            gap = steps_to_next_inspection(self._steps - 1, size, self.tracker.is_overdrawn)
            self._next_inspection = self._steps - 1 + gap
            if (trail := self._trail) is not None:
                earlier, self._last_trail = self._last_trail, trail
                self._found |= self.guard("gradients", trail.complete_gradient, earlier) or {}
            self._modes.refresh()
            self._found["schedule"] = self.guard("schedule", self._schedule)
            if self._missed_a_compiled_call:
                self._recorder.watch_compiled()
            if "in_eval" in self._found or "cut_off" in self._found:
                self._inspect_soon()
            self._flush()
            if self._other_ranks is not None:
                self.guard("batches", self._other_ranks.look_at_the_data, self._steps)
        self._is_inspecting = False
        self._recorder.keeps_outputs = self._steps >= self._next_inspection

    def after_block(self, step: TrainingStep, failed: bool) -> None:
        self._hear()
        if self.has_news and not failed:
            self._review()
        elif self._is_urgent:
            with suppress(Exception):
                self._review(may_raise=False)

    def clips(self, step: TrainingStep, max_norm: float) -> None:
        if self._trail is not None:
            self._trail.clips(float(max_norm))

    def before_update(self, step: TrainingStep, optimizer: Any, has_closure: bool) -> None:
        is_inspected = self._trail is not None
        # With a closure, the backward pass is yet to come.
        trail = self._trail if optimizer in self.tracker.optimizers and not has_closure else None
        if trail is not None:
            self.guard("update", trail.look, False)
        found = self._continuity.before_update(step.number, optimizer, is_inspected)
        if trail is not None:
            self.guard("update", trail.before_optimizer_step, optimizer)
        if found:
            self.write(step.number, found)

    def after_update(self, step: TrainingStep, optimizer: Any) -> None:
        self._schedules.stepping.add(optimizer)
        if optimizer in self.tracker.optimizers and self._schedules.has_reloaded(optimizer):
            self.write(
                step.number, {"reloaded": True, "schedule": self.guard("schedule", self._schedule)}
            )
        self._schedules.updates += optimizer is next(iter(self.tracker.optimizers), None)
        if self._trail is not None and optimizer in self.tracker.optimizers:
            self.guard("update", self._trail.after_optimizer_step)
        if self._trail is not None and (kind := type(optimizer).__name__) not in self._constants:
            self._constants[kind] = self.guard("optimizer", constants, optimizer)
            self.write(step.number, {"optimizer": self._constants[kind]})
        if found := self._continuity.after_update(optimizer):
            self.write(step.number, found)

    def _hear(self) -> None:
        for record in self._other_ranks.hear(self._number) if self._other_ranks else ():
            self.write(*record)

    def _batch_print(self) -> int | None:
        """Of the step that is about to begin."""
        found: int | None = self.guard("batches", batch_print, self.calls.with_the_batch())
        return found

    @contextmanager
    def evaluating(self, step: int, phase: str) -> Iterator[None]:
        """Names the forward passes inside."""
        earlier, self._evaluations.named = self._evaluations.named, (step, phase)
        # Compiled code would compile again.
        held_out = None if self._is_compiled or not self._steps else self._rows.phase(step, phase)
        try:
            with held_out.scoring(self.guard) if held_out else nullcontext():
                yield
        finally:
            self._evaluations.named = earlier

    def logged(self, step: int) -> None:
        """Call this after adding metrics at `step`."""
        scored = any(map(HELD_OUT_METRIC.fullmatch, self.log.metrics.get(step, ())))
        if scored:
            self._end_evaluation(step, scored=True)
        compared = "replicas" in self.log.observations.get(step, ())
        self.has_news |= scored or compared or self._has_own_rules
        if self.has_news and not self.tracker.in_block:
            self._review()

    def diagnose(self, fold: bool = True) -> list[Finding]:
        """What is wrong so far. The log gets the findings too, but nothing is announced."""
        if not self._closed:
            self._catch_up()
        with self.tracker.meter(FIXED):
            found = self._announcer.findings()
            folded = cause_first(found)
            if not self._closed:
                self._announcer.record(self._number, folded, folded, refresh=True)
        return folded if fold else found

    def close(self) -> None:
        """Let go of the model's tensors, and announce the findings that were held back."""
        self._inspections.terms.stop()
        try:
            if schedule := self._steps and self.guard("schedule", self._schedule):
                self._found["schedule"] = schedule | {"final": True}
            self._catch_up()
        finally:
            self._closed, self._trail, self._lessons.scored = True, None, None
            self._continuity.resume()
            self._last_trail = self._inspections.tensors = None
            self.calls.clear()
        if self._reviews:
            # In a `finally` or an `except`, the exception that is on its way matters more.
            may_raise = sys.exc_info()[0] is None
            self._announcer.announce(self._announcer.review(self._number, True), may_raise)

    def state_dict(self) -> dict[str, Any]:
        """Tensors and plain data."""
        if not self._closed:
            self._flush()
        named = (n for n, module in self._model.named_modules() if module is self.calls.first_part)
        return {
            "steps": self._steps,
            "rows": self._rows.state_dict(),
            "first_part": next(named, None),
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Continue from a checkpoint, with an inspection."""
        self._rows.load_state_dict(state["rows"])
        self.calls.first_part = dict(self._model.named_modules()).get(state["first_part"])
        self._number, self._steps, self._next_inspection, self._next_review = (
            -1,
            state["steps"],
            0,
            0,
        )
        self._is_inspecting = self.incidents.met_nan = False
        self._recorder.keeps_outputs, self._found = True, {}
        self._trail = self._last_trail = None
        self._inspections.start_again()
        self._schedules.start_again()
        self._has_begun = False

    def _is_finite(self, value: Any) -> bool:
        """As far as is known without waiting for an accelerator."""
        may_read = type(value) is float or self._waits or self._is_inspecting
        return value is None or not may_read or math.isfinite(value)

    def _look(self, batch: Call | None, backward: Backward) -> None:
        """One wait brings all that is read of an accelerator ahead of the graph."""
        if batch is not None:
            bring(batch)
        if self._trail is not None:
            self._trail.look(may_end=True)
        reading = backward.reading
        with self.tracker.meter(USER):  # It is a wait for the program's forward pass.
            _ = reading.values

    def _bring(self, step: TrainingStep) -> tuple[Any, dict[Any, Any]]:
        """The same after the backward pass. Returns the vitals' `square` and `squares`."""
        vitals = self._vitals
        reading = Reading([vitals.square, *vitals.squares.values()])
        if not (step.passes or self.tracker.parameters.sharded):
            self._inspections.expect_weights()
        if step.last:
            self._rows.expect_held()
            if self._trail is not None:
                self._trail.expect_gradient()
        with self.tracker.meter(USER):
            vitals.backlog.read()
            square, *squares = reading.numbers
        return square, dict(zip(vitals.squares, squares, strict=True))

    def _graph(self, backward: Backward) -> StepGraph:
        return StepGraph(backward.roots, self._recorder)

    def _inspect(
        self, step: TrainingStep, backward: Backward, stack: ExitStack, survivors: set[Any]
    ) -> StepGraph:
        graph, optimizers = self._graph(backward), self.tracker.optimizers
        self._missed_a_compiled_call = graph.compiled and not self.calls
        self._is_compiled |= graph.compiled
        self.incidents.note_risks(graph)
        sees_tensors = self._shards.is_in_reach
        self._found = self._inspections.before_backward(
            graph, optimizers, _scale_of(backward), sees_tensors
        )
        self._found |= (
            self.guard("labels", self._lessons.before_backward, graph, self._steps, stack) or {}
        )
        if (tensors := self._inspections.tensors) is not None:
            is_seen = any(hasattr(each, "_optimizer_step_pre_hooks") for each in optimizers)
            self._trail = GradientTrail(step.number, tensors, is_seen, survivors)
            self._continuity.refresh()
        return graph

    def _read_gradients(self, step: TrainingStep, backward: Backward, squares: Any) -> Observations:
        read, scale = self._inspections.after_backward, _scale_of(backward)
        if not self._shards.is_sharded:
            return read(squares, scale, not step.passes)
        if not step.passes and self._inspections.tensors is not None:
            self._shards.with_norms(
                lambda gradients, weights: read(gradients, scale, True, weights)
            )
        return {}

    def _weigh(
        self, trail: GradientTrail, new: Pass, backward: Backward, graph: StepGraph | None
    ) -> None:
        terms = (graph or self._graph(backward)).terms if self._steps < _STEPS_WEIGHED else None
        scale = _scale_of(backward)
        trail.before_backward(new, terms, 1.0 if scale is None else scale or math.nan)

    def _schedule(self) -> Observations | None:
        return self._schedules.observe(self.tracker.optimizers, self.tracker.affords(0))

    def _inspect_soon(self) -> None:
        """The rules want to see a fault more than once, and the next inspection may be far off."""
        if self._early and self._next_inspection > self._steps + 1:
            self._early, self._next_inspection = self._early - 1, 0

    def _follow_update(
        self, trail: GradientTrail, in_a_new_step: bool, new: Pass, must_end: bool
    ) -> None:
        if self.guard("update", trail.has_ended, in_a_new_step, new) or must_end:
            self._trail, found = None, self.guard("update", trail.result) or {}
            self.write(trail.step, found)
            if found and (found["update"]["survived"] or found["update"]["discarded"]):
                self._inspect_soon()

    def _meet_nan(self, what: str, graph: StepGraph | None) -> None:
        self.read_late()
        if not self.incidents.met_nan:
            calls = (graph and graph.calls()) or list(self.calls)
            record = self.incidents.non_finite(self._number, what, calls, graph)
            self._note_nan(self._number, record)

    def meet_past_nan(
        self,
        step: int,
        what: str,
        calls: Sequence[Call],
        target: Tensor | None,
        weights: StandIns | None,
    ) -> None:
        """Without the `weights` of that step, the present ones must do."""
        if not self.incidents.met_nan:
            record = self.incidents.non_finite(step, what, calls, None, target, weights)
            self._note_nan(step, record)

    def _note_nan(self, step: int, record: dict[str, Any]) -> None:
        self.write(step, {"non_finite": dict(record)})
        if self._other_ranks is not None:
            self._other_ranks.note_nan(step, record)

    def _end_evaluation(self, step: int, scored: bool) -> None:
        for record in self.guard("evaluation", self._evaluations.take, step, scored) or ():
            self.write(*record)
        if self._rows.changed:
            self.write(max(self._number, self._rows.evaluated_at), self._overlap())

    def _overlap(self) -> Observations:
        self.guard("batches", self._rows.hash_held)
        return self.guard("batches", self._rows.observe) or {}

    def _flush(self) -> None:
        """Write what has gathered since the last inspection."""
        found, self._found = self._found | self._overlap(), {}
        found["unobserved"], self.guard.failures = self.guard.failures or None, {}
        self.write(self._number, found)
        if not self._vitals.on_cpu:  # This step waits anyway, and a later review should not.
            self._vitals.backlog.flush()

    def _catch_up(self) -> None:
        self.read_late()
        self._hear()
        self._end_evaluation(self._number + 1, scored=False)
        self._flush()
        self._vitals.backlog.flush()

    def write(self, step: int, found: Observations) -> None:
        if found := {key: value for key, value in found.items() if value is not None}:
            self.tracker.sink.add({"step": max(step, 0), "observations": found})
            self.has_news = True
            self._is_urgent |= not _URGENT.isdisjoint(found)
            if not self._keys_seen.issuperset(found):
                self._keys_seen.update(found)
                self._next_review = 0

    def _review(self, may_raise: bool = True) -> None:
        log, meter = self.log, self.tracker.meter
        if not self._reviews or not (self._is_urgent or self._steps >= self._next_review):
            return
        if self._is_urgent:
            self._flush()
        self.has_news = self._is_urgent = False
        rows = len(log.observations) + len(log.metrics) + len(log.steps)
        rows += self._steps // _VITALS_PER_ROW
        self._next_review = self._steps + max(min(self._steps // 3, 50), rows // _ROWS_PER_STEP)
        with meter(FIXED):
            if self._vitals.on_cpu:
                self._vitals.backlog.flush()
            due = self._announcer.review(self._number, final=False)
        with meter(USER):  # `on_finding` may sit at a breakpoint for an hour
            self._announcer.announce(due, may_raise)
