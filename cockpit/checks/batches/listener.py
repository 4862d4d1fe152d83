"""Read each step's batches, and hand them to the search for spikes and for suspects."""

import math
import weakref
from collections.abc import Mapping
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

from torch import Tensor

from cockpit.capture.backward import Backward
from cockpit.capture.wrappers import unwrap
from cockpit.checks.batches.batch import Batch, StepBatches
from cockpit.checks.batches.causes import Evidence
from cockpit.checks.batches.gatherer import Gatherer
from cockpit.checks.batches.ledger import Ledger
from cockpit.checks.batches.shadow import LARGEST_SHADOW, Shadow, changing_tensors
from cockpit.checks.batches.spikes import Spikes
from cockpit.checks.monitor import Monitor, NanCase
from cockpit.checks.monitor.step_graph import StepGraph
from cockpit.errors import Skip
from cockpit.log.suspects import MOST_SUSPECTS
from cockpit.tracking.events import Events
from cockpit.tracking.footprint import weight_bytes
from cockpit.tracking.mail import Mail
from cockpit.tracking.tracker import Listener, Tracker, TrainingStep
from cockpit.tracking.vitals import Vitals
from cockpit.transfers import Reading

_BETWEEN_CONTROLS = 16
# Unless other work has waited for it, an accelerator is read after so many steps, or sooner if
# their batches fill the room.
_MOST_UNREAD, _FEWEST_UNREAD, _MOST_HELD = 256, 16, 2**30
_ROWS_GATHERED, _STEPS_GATHERED, _STEPS_PER_EXCHANGE = 4096, 256, 16
# While the run goes on, a short ranking is logged whenever it has doubled.
_FIRST_RANKING, _SHORT_RANKING = 2**14, 100
# A whole one is made on request, once the run has grown by these factors.
_STALE, _STALE_IN_THE_FILE = 1.02, 1.5
# The most bytes of weights that are saved with a spike, and about what that costs.
_LARGEST_CASE, _STEPS_PER_CASE = 2**30, 2.0
_SAME_SPIKE = 12


class Batches(Listener):
    """On the CPU each step is judged before its update. An accelerator's are judged later.

    Attributes:
        worst_spike: Its batch and weights, if they could be kept.
    """

    def __init__(
        self, tracker: Tracker, vitals: Vitals, monitor: Monitor, events: Events, mail: Mail
    ) -> None:
        self.worst_spike: NanCase | None = None
        self._tracker, self._vitals, self._monitor = tracker, vitals, monitor
        self._events, self._mail, self._guard = events, mail, monitor.guard
        self._model, self._footprint = unwrap(tracker.recorder.model), tracker.footprint
        self._ledger = Ledger(self._footprint.may_stay_on_the_host)
        self._worst_rise = -math.inf
        self._case_file: Path | None = None
        self._shadow: Shadow | None = None
        self._start()
        monitor.read_late = self.read

    def _start(self) -> None:
        self._spikes = Spikes(self._tracker, weakref.proxy(self))
        self._gatherer, self._unread = Gatherer(), list[tuple[StepBatches, Reading]]()
        self._step = StepBatches(-1)
        self._batch: Batch | None = None
        self._steps = self._held = self._gathered_at = 0
        self._ranked = self._written = self._fully_written = 0
        self._shared_spike, self._is_futile, self._has_labels = (-math.inf, -1), False, False

    @property
    def _room(self) -> float:
        """For batches that are held."""
        return min(self._footprint.share / 8, _MOST_HELD)

    @property
    def _is_a_control(self) -> bool:
        return self._steps % _BETWEEN_CONTROLS == _BETWEEN_CONTROLS // 2

    def before_backward(self, step: TrainingStep, backward: Backward, stack: ExitStack) -> None:
        if step.role == "replaces" and not step.has_ended:
            self._step = StepBatches(step.number)
        self._batch = None
        if step.role == "repeats" or not backward.starts_at_a_loss:
            return
        if (call := self._monitor.calls.with_the_batch()) is not None and not step.has_ended:
            self._step.size += call.first_size
        if self._gathers(step) or self._is_a_control or self._may_be_a_spike(step, backward):
            self._batch = self._guard("examples", self._open, step, backward, stack)

    def _gathers(self, step: TrainingStep) -> bool:
        """Without ids, only labels are worth more than the default budget, and none a given one."""
        tracker = self._tracker
        is_too_slow = tracker.is_overdrawn or (tracker.is_in_debt and not self._has_labels)
        return step.info.sample_ids is not None or not (self._is_futile or is_too_slow)

    def _may_be_a_spike(self, step: TrainingStep, backward: Backward) -> bool:
        loss = backward.loss
        return (
            step.passes > 0
            or not (step.last and type(loss) is float)
            or self._spikes.detector.is_high(loss)
        )

    def _open(self, step: TrainingStep, backward: Backward, stack: ExitStack) -> Batch:
        recorder, loss = self._tracker.recorder, backward.loss
        batch = Batch(backward.roots, step.info, self._monitor.calls, recorder, stack)
        if self._is_a_control or isinstance(loss, Tensor):
            batch.find_route()
        batch.leave_the_graph()
        if batch.term is None and type(loss) is float and self._spikes.detector.is_high(loss):
            batch.watch_outputs(StepGraph(backward.roots, recorder).outputs, stack)
        if recorder.lends_outputs and not recorder.keeps_outputs:
            recorder.drop_outputs()
        return batch

    def after_backward(self, step: TrainingStep, backward: Backward) -> None:
        batch, self._batch = self._batch, None
        if batch is not None and step.touched:
            self._guard("examples", self._close, step, batch)
        self._step.scale = backward.scale

    def _close(self, step: TrainingStep, batch: Batch) -> None:
        earlier = self._step.batches
        if earlier and batch.repeats(earlier[-1]):
            return  # A further loss on the same rows.
        examples = batch.examples
        self._has_labels = examples is not None and examples.labels is not None
        if self._gathers(step):
            self._gatherer.add(step.number, sum(other.size or 0 for other in earlier), batch)
        if batch.ids is not None and examples is None and not self._steps:
            self._tracker.sink.warn("sample_ids", batch.why_no_examples())
        if not step.has_ended:
            earlier.append(batch)
            if not (step.last and self._vitals.on_cpu):
                self._held += batch.nbytes
                batch.keep(copies=False) if self._held <= self._room else batch.drop_call()

    def end_step(self, step: TrainingStep) -> None:
        self._guard("spikes", self._end, step)

    def _end(self, training: TrainingStep) -> None:
        vitals, step, self._step = self._vitals, self._step, StepBatches(training.number)
        step.is_control, self._steps = self._is_a_control, self._steps + 1
        if self._unread and self._unread[-1][1].has_arrived:  # with another wait
            self._read(gathers=True, waits=False)
        is_late = isinstance(vitals.loss, Tensor)
        if step.number == training.number and vitals.loss is not None:
            step.loss, step.square, step.squares = vitals.loss, vitals.square, vitals.squares
            step.rate = max((rate for rate in vitals.rates if type(rate) is float), default=None)
            step.is_present = not training.applied
            self._unread.append((step, Reading([step.loss, step.square, step.scale])))
            if is_late and step.is_present:
                self._offer(step)
        has_no_room = self._held > self._room and len(self._unread) >= _FEWEST_UNREAD
        if not is_late or has_no_room or len(self._unread) >= _MOST_UNREAD:
            self._read(is_late or self._steps - self._gathered_at >= self._gathering_steps)
        by_hand = any(batch.term and batch.term.is_a_difference for batch in step.batches)
        self._tracker.recorder.lends_outputs = by_hand and self._is_a_control
        self._receive()

    @property
    def _gathering_steps(self) -> int:
        return _STEPS_GATHERED if self._mail.ranks.link is None else _STEPS_PER_EXCHANGE

    def _offer(self, step: StepBatches) -> None:
        step.is_present = False
        if self._steps.bit_count() == 1 and self._shadow is None and self._steps > 1:
            tensors = changing_tensors(self._model)
            fits = weight_bytes(tensors) <= min(LARGEST_SHADOW, self._footprint.share / 4)
            if fits and not self._tracker.parameters.sharded:
                self._shadow = Shadow(tensors, step.loss.device)
        if self._shadow is not None:
            self._shadow.offer(step)

    def read(self) -> None:
        """Judge the steps that an accelerator has not been asked about."""
        if self._unread:
            self._guard("spikes", self._read, True)
            self._receive()

    def _read(self, gathers: bool, waits: bool = True) -> None:
        steps, self._unread, self._held = self._unread, [], 0
        for step, reading in steps:
            is_late = isinstance(step.loss, Tensor)
            step.loss, step.square, step.scale = reading.numbers
            is_skipped = step.scale is not None and step.scale > 1  # by a GradScaler
            if math.isfinite(step.loss) and (math.isfinite(step.square or 0) or is_skipped):
                self._spikes.add(step, self._room)
            elif is_late:
                self._meet_nan(step)
        if self._shadow is not None:
            self._shadow.clear()
        if gathers or self._gatherer.rows >= max(_ROWS_GATHERED, len(self._ledger) // 16):
            self._gather(waits)

    def _gather(self, waits: bool = True) -> None:
        self._gathered_at = self._steps
        for sightings in self._gatherer.take(waits):
            self._mail.post("examples", sightings)

    def _weights_of(self, step: StepBatches) -> Any:
        return self._shadow and self._shadow.weights_of(step.number)

    def _meet_nan(self, step: StepBatches) -> None:
        kept = [batch for batch in step.batches if batch.is_intact]
        what = "gradient" if math.isfinite(step.loss) else "loss"
        target = kept[0].term.target if len(kept) == 1 and kept[0].term else None
        calls = [batch.call for batch in kept if batch.call is not None]
        self._monitor.meet_past_nan(step.number, what, calls, target, self._weights_of(step))

    def keep(self, step: StepBatches, rise: float) -> None:
        batch, tracker = step.worst_batch(), self._tracker
        if rise <= self._worst_rise or not (batch and batch.call and batch.is_intact):
            return
        size = weight_bytes([*self._model.parameters(), *self._model.buffers()])
        if (
            tracker.parameters.sharded
            or size > _LARGEST_CASE
            or not tracker.affords(_STEPS_PER_CASE)
        ):
            return
        with suppress(Skip):
            self._footprint.require_room_for_a_rerun()
            weights, target = self._weights_of(step), batch.term.target if batch.term else None
            self.worst_spike = NanCase.capture(
                step.number, self._model, batch.call, target, weights
            )
            self._worst_rise, log = rise, tracker.sink.log.path
            if log is not None:
                self._case_file = self.worst_spike.save_beside(log, "spike", self._case_file)
            file = self._case_file and self._case_file.name
            case = {"file": file, "has_its_weights": step.is_present or weights is not None}
            self._monitor.write(step.number, {"spike_case": case})

    def report(self, step: StepBatches, data: Evidence) -> None:
        self._mail.post("spike", (step.number, data))

    def _receive(self) -> None:
        spikes = [(n, data | {"rank": rank}) for rank, (n, data) in self._mail.collect("spike")]
        # Every rank feels the optimizer, and each has its own data.
        for number, data in sorted(spikes, key=lambda s: (s[0], -s[1]["size"])):
            at, rank = self._shared_spike
            is_shared = data["cause"] != "data"
            if not is_shared or number > at + _SAME_SPIKE or data["rank"] == rank:
                self._shared_spike = (number, data["rank"]) if is_shared else (at, rank)
                self._events.record(number, "spike", **data)
                self._monitor.has_news = True
        if not (letters := self._mail.collect("examples")):
            return
        for _, sightings in letters:
            self._ledger.add(sightings)
        self._is_futile = self._ledger.is_futile
        if self._ledger.seen >= max(_FIRST_RANKING, 2 * self._written):
            self._rank(_SHORT_RANKING, is_written=True)

    def _rank(self, most: int, is_written: bool) -> None:
        sink, seen = self._tracker.sink, self._ledger.seen
        self._written = seen if is_written else self._written
        if (ranking := self._ledger.ranking(most)) is not None:
            (sink if is_written else sink.log).add({"step": self._step.number, "suspects": ranking})

    def flush(self) -> None:
        """Bring the log up to date. A ranking is large, so its file gets only every few."""
        self._guard("examples", self._flush, False)

    def _flush(self, final: bool) -> None:
        is_due = final or self._ledger.seen + self._gatherer.rows > _STALE * self._ranked
        self._read(is_due)
        self._receive()
        if is_due and self._steps:
            seen = self._ranked = self._ledger.seen
            is_written = final or seen > _STALE_IN_THE_FILE * self._fully_written
            self._fully_written = seen if is_written else self._fully_written
            self._rank(MOST_SUSPECTS, is_written)

    def post_the_rest(self) -> None:
        """Once training has ended, for the last message between the ranks."""
        self._guard("examples", self._read, True)
        self._guard("spikes", self._spikes.settle)

    def close(self) -> None:
        """Let go of batches and copies."""
        try:
            self._guard("examples", self._flush, True)
        finally:
            # Without cycles, the model is freed as soon as the program lets go of it.
            self._shadow, self._monitor.read_late = None, lambda: None
            self._start()

    def state_dict(self) -> dict[str, Any]:
        self._guard("examples", self._gather)
        self._receive()
        return self._ledger.state_dict()

    def load_state_dict(self, state: Mapping[str, Any] | None) -> None:
        """None for a state from before examples were gathered."""
        self._start()
        self._ledger.load_state_dict(state)
