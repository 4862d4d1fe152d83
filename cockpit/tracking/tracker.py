"""The life of a step. The vitals, the quantities and diagnosis all listen to it."""

from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from cockpit.capture.backward import (
    Backward,
    OptimizerListener,
    watch_optimizers,
    watching_backward,
)
from cockpit.capture.calls import Call
from cockpit.capture.graph import in_backward_pass, leaves_of
from cockpit.capture.micro_batch import Info
from cockpit.capture.parameters import TrackedParameters
from cockpit.capture.recorder import Recorder
from cockpit.capture.wrappers import parameters_of
from cockpit.internals import Feature, has, warn_once
from cockpit.meter import FIXED, USER
from cockpit.tracking.footprint import Footprint
from cockpit.tracking.log_sink import LogSink
from cockpit.vectors import stored_values

_WITNESSED = 256


@dataclass(eq=False)
class TrainingStep:
    """One step's number, and what has happened since its first block was entered.

    Attributes:
        info: That of the present block, as is `last`.
        passes: The backward passes that have ended.
        applied: The parameters that have had their update.
        touched: Those that got a gradient in the last pass, and `reached` in any.
        role: Whether the present pass "adds" to the earlier ones, "replaces" them because their
            gradient was cleared, or "repeats" them at other weights, as LBFGS and SAM do.
        interrupted: An exception cost one of its micro-batches.
        has_ended: Its last block is over. It may yet be entered again.
    """

    number: int
    info: Info = field(default_factory=Info)
    last: bool = True
    blocks: int = 0
    passes: int = 0
    applied: set[Any] = field(default_factory=set)
    touched: list[Any] = field(default_factory=list)
    reached: set[Any] = field(default_factory=set)
    role: str = "replaces"
    interrupted: bool = False
    has_ended: bool = False


class Listener:
    """The events of a step, in their order. Only those at the edges of a block may raise."""

    def before_call(self, call: Call, trains: bool) -> None:
        """Of the model, or of a part of it that is called by itself."""

    def after_call(self, call: Call, trains: bool) -> None: ...

    def begin_step(self, step: TrainingStep) -> None: ...

    def before_backward(self, step: TrainingStep, backward: Backward, stack: ExitStack) -> None:
        """The graph is intact. `stack` is closed when the pass has ended."""

    def after_backward(self, step: TrainingStep, backward: Backward) -> None:
        """Before the user's next line, which may clip the gradient."""

    def backward_failed(self, step: TrainingStep, error: RuntimeError) -> None: ...

    def end_step(self, step: TrainingStep) -> None: ...

    def after_block(self, step: TrainingStep, failed: bool) -> None: ...

    def clips(self, step: TrainingStep, max_norm: float) -> None:
        """The gradient of some of the model's parameters is clipped by its norm."""

    def clamps(self, step: TrainingStep, limit: float) -> None:
        """Or element by element."""

    def before_update(self, step: TrainingStep, optimizer: Any, has_closure: bool) -> None:
        """An optimizer that holds some of the model's parameters is about to step."""

    def after_update(self, step: TrainingStep, optimizer: Any) -> None: ...


def _mark(parameter: Tensor) -> Any:
    """It changes whenever the gradient does."""
    return None if (gradient := parameter.grad) is None else (id(gradient), gradient._version)


def _some_values(parameter: Tensor) -> Tensor:
    return stored_values(parameter.detach()).flatten()[:_WITNESSED]


class Tracker(OptimizerListener):
    """Turns the user's blocks, passes and updates into the events of a `Listener`.

    Attributes:
        optimizers: The user's, as far as they named them. `scaler` likewise.
        step: The present or the last one.
        is_overdrawn: Cockpit has taken more time than the user's `budget=` allows.
        is_in_debt: What it does at every step takes more than any budget, also the default one.
        affords: Whether there is time for work that takes so many plain steps.
        is_guided: The user writes the blocks, and can take advice on them.
    """

    def __init__(self, recorder: Recorder, parameters: TrackedParameters, sink: LogSink) -> None:
        self.recorder, self.parameters, self.sink = recorder, parameters, sink
        self.meter, self.footprint = recorder.meter, Footprint(recorder.model, parameters)
        self.optimizers: Collection[Any] = ()
        self.scaler: Any = None
        self.step: TrainingStep | None = None
        self.in_block, self.is_overdrawn, self.is_guided = False, False, True
        self.is_in_debt = False
        self.affords: Callable[[float], bool] = lambda _: True
        self._listeners: list[Listener] = []
        # A parameter that the step's first pass reached, and some of its values then.
        self._witness: tuple[Tensor, Tensor] | None = None
        self._marks: list[Any] = []
        warn_once()
        self._stop_watching = watch_optimizers(self)
        recorder.tell = self._tell

    def listen(self, listener: Listener) -> None:
        self._listeners.append(listener)

    @contextmanager
    def block(self, number: int, info: Info | None = None, last: bool = True) -> Iterator[None]:
        if self.in_block:
            raise RuntimeError("`with cockpit(step):` cannot be nested in itself")
        is_seen = has(Feature.STEPS)
        if self.step is not None and number < self.step.number:
            self._warn_of_going_back(number, self.step)
            is_seen = False
        if not is_seen:
            yield
            self.recorder.end_step()
            return
        with self.meter(FIXED):
            step = self._enter(number)
            step.info, step.last, failed = info or Info(), last, True
            try:
                self.in_block = True
                try:
                    with watching_backward(self.backward), self.meter(USER):
                        yield
                finally:
                    self.in_block = False
                step.blocks, failed = step.blocks + 1, False
                if last:
                    self.end_step()
            finally:
                # After an exception the user may try the step again, as on running out of memory.
                step.interrupted |= failed and step.blocks > 0
                for listener in self._listeners:
                    listener.after_block(step, failed)

    def end_step(self) -> None:
        """The last window of an epoch, or of the run, may end without `last=True`."""
        self.recorder.end_step()
        self._end(self.step)

    def optimizer_step(self, optimizer: Any, has_closure: bool, is_over: bool) -> None:
        if (step := self.step) is None or not self._steps_the_model(optimizer):
            return
        with self.meter(FIXED):
            if is_over:
                step.applied.update(parameters_of([optimizer]))
                self._tell("after_update", step, optimizer)
            else:
                self._tell("before_update", step, optimizer, has_closure)

    def clips(self, parameters: list[Tensor], max_norm: float) -> None:
        self._tell_of_clipping("clips", parameters, max_norm)

    def clamps(self, parameters: list[Tensor], limit: float) -> None:
        self._tell_of_clipping("clamps", parameters, limit)

    def _tell_of_clipping(self, event: str, parameters: list[Tensor], limit: float) -> None:
        if self.step is not None and any(map(self.parameters.trainable.__contains__, parameters)):
            self._tell(event, self.step, limit)

    def close(self) -> None:
        self._stop_watching()
        self.recorder.close()
        self._listeners, self.recorder.tell = [], lambda *_: None

    def _tell(self, event: str, *arguments: Any) -> None:
        for listener in self._listeners:
            try:
                getattr(listener, event)(*arguments)
            except Exception as error:
                self.sink.failed(f"a part of its {type(listener).__name__.lower()}", error)

    def _end(self, step: TrainingStep | None) -> None:
        if step is not None and not step.has_ended:
            step.has_ended = True
            for listener in self._listeners:
                listener.end_step(step)

    def _steps_the_model(self, optimizer: Any) -> bool:
        return not in_backward_pass() and (
            optimizer in self.optimizers
            or any(map(self.parameters.trainable.__contains__, parameters_of([optimizer])))
        )

    def _enter(self, number: int) -> TrainingStep:
        step = self.step
        if step is not None and step.number == number:
            if not step.has_ended and (
                not step.blocks or (step.interrupted and self.is_cleared(step.reached))
            ):
                step.interrupted, step.blocks, step.passes = False, 0, 0  # it is tried again
            return step
        self._end(step)  # The recorder holds the new step's forward pass by now.
        self.step = step = TrainingStep(number)
        self.sink.begin(number)
        if self.parameters.refresh():
            self.footprint.has_changed = True
            self.sink.set_parameters(number, self.parameters.describe())
        for listener in self._listeners:
            listener.begin_step(step)
        return step

    def backward(self, run: Callable[[], Any], roots: Any, seeds: Any, inputs: Any) -> Any:
        """Surrounds one pass inside a block."""
        parameters = self.parameters.trainable
        if self.meter.is_running or (step := self.step) is None:
            return run()  # one of Cockpit's own
        if inputs and parameters.keys().isdisjoint(inputs):
            return run()  # for the gradient of an input
        with self.meter(FIXED), ExitStack() as stack:
            backward = Backward(roots, seeds, self.scaler)
            self.recorder.before_backward(backward.roots)
            try:
                self.footprint.before_backward(backward.roots)
            except Exception as error:
                self.sink.failed("the size of the graph", error)
            before = [_mark(parameter) for parameter in parameters]
            step.role = self._role(step, backward, before)
            self._tell("before_backward", step, backward, stack)
            try:
                with self.meter(USER):
                    result = run()
            except RuntimeError as error:
                self._tell("backward_failed", step, error)
                raise
            stack.close()
            self._note_gradients(step, before)
            self._tell("after_backward", step, backward)
            step.passes += 1
        return result

    def _note_gradients(self, step: TrainingStep, before: list[Any]) -> None:
        """What an earlier step left in `.grad` is no part of this one."""
        parameters, sharded = self.parameters.trainable, self.parameters.sharded
        self._marks = [_mark(parameter) for parameter in parameters]
        marks = zip(parameters, before, self._marks, strict=True)
        step.touched = [p for p, then, now in marks if now is not None and (now != then or sharded)]
        step.reached.update(step.touched)
        if step.role == "replaces" and step.touched and not sharded:
            weight = max(step.touched[-2:], key=Tensor.numel)  # A bias may be left where it is.
            self._witness = weight, _some_values(weight).clone()

    def _role(self, step: TrainingStep, backward: Backward, marks: list[Any]) -> str:
        if not step.passes:
            self._witness = None
            return "replaces"
        is_kept = all(now == then for now, then in zip(marks, self._marks, strict=True))
        if step.applied or self._witness is None or (is_kept and not step.has_ended):
            return "adds"
        has_moved = self.has_moved()
        leaves = {leaf for root in backward.roots for leaf in leaves_of(root)}
        if has_moved and (leaves & self.parameters.trainable.keys()) - step.reached:
            step.applied |= step.reached  # by hand, and this is another model's loss
        elif self.is_cleared(step.reached):
            return "repeats" if has_moved else "replaces"
        return "adds"

    def has_moved(self) -> bool:
        """Whether the weights have changed since the step's first pass."""
        witness = self._witness
        return witness is not None and not torch.equal(_some_values(witness[0]), witness[1])

    def was_cleared(self) -> bool:
        """Whether the step's gradient is gone. While it is untouched, that takes no waiting."""
        is_kept = list(map(_mark, self.parameters.trainable)) == self._marks
        return not is_kept and self.step is not None and self.is_cleared(self.step.reached)

    def is_cleared(self, parameters: Iterable[Tensor]) -> bool:
        return not any(p.grad is not None and stored_values(p.grad).any() for p in parameters)

    def _warn_of_going_back(self, number: int, step: TrainingStep) -> None:
        self.sink.warn(
            "steps go back",
            f"Step {number} comes after step {step.number}, so Cockpit measures nothing. "
            "Count steps over the whole run, not per epoch.",
        )
