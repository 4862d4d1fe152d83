"""The loss, the learning rates and the gradient norm of every step."""

import math
import time
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor

from cockpit.capture.backward import Backward
from cockpit.capture.fsdp import is_flattened, loss_weight
from cockpit.capture.hooks import hook_first
from cockpit.capture.parameters import local_part, part_count
from cockpit.capture.wrappers import learning_rates
from cockpit.errors import Skip
from cockpit.log.vitals import as_float32, as_records, rate_key
from cockpit.quantities.basic import Loss
from cockpit.ranks import Ranks
from cockpit.tracking.log_sink import LogSink
from cockpit.tracking.tracker import Listener, Tracker, TrainingStep
from cockpit.vectors import floats, squared_norms

# They are written after so many steps or seconds. Reading an accelerator waits for it.
_ON_THE_CPU, _ON_AN_ACCELERATOR = (100, 1.0), (1000, 10.0)
# The ranks must agree on when they read theirs, so that goes by steps alone.
_STEPS_PER_EXCHANGE = 25


class Backlog:
    """The steps that are not in the log yet. It holds no model, so it can outlive its Cockpit.

    Attributes:
        own: By step, this rank's loss, squared norm and loss scale: numbers, tensors or None.
        rows: By step, what is ready to be written.
    """

    def __init__(self, sink: LogSink, ranks: Ranks) -> None:
        self.own: dict[int, tuple[Any, Any, Any]] = {}
        self.rows: dict[int, dict[str, Any]] = {}
        self.written_at = time.monotonic()
        self._sink, self._ranks, self._has_failed = sink, ranks, False

    def read(self) -> None:
        """Wait for this rank's numbers."""
        read = iter(floats([value for values in self.own.values() for value in values]))
        self.own = {step: (next(read), next(read), next(read)) for step in self.own}

    def merge(self, alone: bool = False) -> None:
        """Averaged gradients train the mean of the ranks' losses."""
        self.read()
        own, self.own = self.own, {}
        by_rank = [own]
        with suppress(Skip):
            by_rank = by_rank if alone else self._ranks.gather("vitals", lambda: own)
        if own and (self._ranks.partial or len(by_rank) < self._ranks.size):
            self._sink.add({"step": min(own), "notes": {Loss.key: {"method": ["partial"]}}})
        for step in own:
            self._note_who_failed(step, [rank.get(step, (None,))[0] for rank in by_rank])
            parts = zip(*(rank[step] for rank in by_rank if step in rank), strict=True)
            loss, square, scale = (None if None in p else sum(p) / len(p) for p in parts)
            factor = 1 if scale is None else scale or math.nan
            norm = None if square is None else square**0.5 / factor
            if norm is not None and not math.isfinite(norm) and _scaler_skips(loss, scale):
                norm = None
            if norm is not None and norm < 1e38 and as_float32([loss]) == [loss]:
                (norm,) = as_float32([norm])  # Its further digits are noise, and double the record.
            self.rows.setdefault(step, {}).update(
                {"grad_norm": norm} | ({} if loss is None else {"loss": loss})
            )

    def _note_who_failed(self, step: int, losses: list[float | None]) -> None:
        failed = [
            r for r, loss in enumerate(losses) if loss is not None and not math.isfinite(loss)
        ]
        if 0 < len(failed) < len(losses) and not self._has_failed:
            self._sink.add({"step": step, "observations": {"non_finite_ranks": failed}})
        self._has_failed = bool(failed)

    def flush(self, final: bool = False) -> None:
        """Nothing is sent, since one rank may do this alone."""
        if final or self._ranks.link is None:
            self.merge(alone=True)
        rows = {step: self.rows.pop(step) for step in list(self.rows) if step not in self.own}
        self.written_at = time.monotonic()
        read = iter(floats([value for row in rows.values() for value in row.values()]))
        for record in as_records({s: {key: next(read) for key in row} for s, row in rows.items()}):
            self._sink.add(record)


def _scaler_skips(loss: Any, scale: Any) -> bool:
    """Whether an overflow is a GradScaler's trial. That ends once its scale is down to 1."""
    return scale is not None and scale > 1 and loss is not None and math.isfinite(loss)


class Vitals(Listener):
    """Nothing here waits for an accelerator, until the backlog is read.

    Attributes:
        squares: By parameter, the squared norm of the step's gradient so far, with the loss scale.
        square: Their sum.
        loss: The step's so far, as is each group's learning rate in `rates`.
        on_cpu: Whether reading them takes no waiting.
    """

    def __init__(self, tracker: Tracker, ranks: Ranks) -> None:
        self.backlog = Backlog(tracker.sink, ranks)
        self.squares: dict[Tensor, Any] = {}
        self.square: Any = None
        self._tracker, self._ranks = tracker, ranks
        self.loss: Any = None
        self.rates: list[Any] = []
        self._hooked: dict[Tensor, Any] = {}
        self._steps, self.on_cpu = 0, True

    def begin_step(self, step: TrainingStep) -> None:
        steps, seconds = _ON_THE_CPU if self.on_cpu else _ON_AN_ACCELERATOR
        backlog = self.backlog
        if len(backlog.rows) >= steps or time.monotonic() - backlog.written_at >= seconds:
            backlog.flush()

    def before_backward(self, step: TrainingStep, backward: Backward, stack: ExitStack) -> None:
        parameters = self._tracker.parameters.trainable
        if step.role == "replaces":
            self.squares, self.square, self.loss, self.rates = {}, None, None, []
            self._read_rates(step)
            for p in parameters if self._ranks.size == 1 else ():
                # The user's hooks may clip the gradient, or apply it and let it go.
                if (p._backward_hooks or p._post_accumulate_grad_hooks) and p.requires_grad:
                    stack.enter_context(hook_first(p, partial(self._intercept, p)))

    def after_backward(self, step: TrainingStep, backward: Backward) -> None:
        hooked, self._hooked = self._hooked, {}
        if step.role == "repeats":
            return
        if self._read_gradients(step, hooked) or not step.has_ended:
            if backward.starts_at_a_loss and (loss := backward.loss) is not None:
                if self._tracker.parameters.sharded:
                    loss = loss * loss_weight(self._tracker.recorder.model)
                self.loss = loss if self.loss is None else self.loss + loss
            self.backlog.own[step.number] = self.loss, self.square, backward.scale
            self.backlog.rows.setdefault(step.number, {})

    def end_step(self, step: TrainingStep) -> None:
        self._steps += 1
        if self._ranks.link is not None and self._ranks.link.is_open:
            on_cpu = all(device.type == "cpu" for device in self._tracker.recorder.devices)
            if on_cpu or self._steps % _STEPS_PER_EXCHANGE == 1:
                self.backlog.merge()

    def before_update(self, step: TrainingStep, optimizer: Any, has_closure: bool) -> None:
        # A loop may set the rate between the backward pass and the update.
        is_named = optimizer in self._tracker.optimizers
        if is_named and step.passes and not (step.applied or has_closure):
            self._read_rates(step)

    def supply_loss(self, number: int, loss: Tensor | float) -> None:
        """It counts for the present step, if no backward pass showed the loss."""
        step = self._tracker.step
        if step is not None and step.number == number and (not step.passes or self.loss is None):
            value = loss.detach().sum() if isinstance(loss, Tensor) else float(loss)
            self.backlog.rows.setdefault(number, {})["loss"] = value

    def _read_rates(self, step: TrainingStep) -> None:
        rates = [
            (rate.item() if rate.is_cpu else rate.reshape(()).clone())
            if isinstance(rate, Tensor)
            else rate and float(rate)
            for rate in learning_rates(*self._tracker.optimizers)
        ]
        if any(map(torch.is_tensor, rates)) or rates != self.rates:
            self.rates = rates
            row = self.backlog.rows.setdefault(step.number, {})
            row.update((rate_key(group), rate) for group, rate in enumerate(rates))

    def _intercept(self, parameter: Tensor, gradient: Tensor | None) -> None:
        if gradient is not None:
            is_whole = parameter not in self._hooked
            self._hooked[parameter] = squared_norms([gradient])[0] if is_whole else None

    def _read_gradients(self, step: TrainingStep, hooked: dict[Tensor, Any]) -> bool:
        """Returns whether the pass reached a tensor that has not had its update yet."""
        tracked = self._tracker.parameters
        fresh = [p for p in step.touched if p not in step.applied or p not in self.squares]
        gradients: list[Any] = [parameter.grad for parameter in fresh]
        if tracked.sharded:
            parts = squared_norms(list(map(local_part, gradients)))
            squares = [part * part_count(p) for part, p in zip(parts, fresh, strict=True)]
        else:
            squares = squared_norms(gradients)
        self.squares.update(zip(fresh, squares, strict=True))
        self.squares.update((p, square) for p, square in hooked.items() if square is not None)
        self.square = self._total() if self.squares and self._is_whole() else None
        return bool(fresh)

    def _total(self) -> Any:
        waiting = [square for square in self.squares.values() if isinstance(square, Tensor)]
        total = sum(square for square in self.squares.values() if type(square) is float)
        self.on_cpu = not waiting
        if not waiting:
            return total
        return (
            torch.stack([s.to(waiting[0].device, non_blocking=True) for s in waiting]).sum() + total
        )

    def _is_whole(self) -> bool:
        """Whether the ranks that are in reach hold all parts of the gradient."""
        if not self._tracker.parameters.sharded:
            return True
        is_spread = any(self._ranks.size % part_count(parameter) for parameter in self.squares)
        return not (is_spread or is_flattened(self._tracker.recorder.model))
