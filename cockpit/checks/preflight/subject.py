"""The user's program as the checks see it: batches that were read once, and twins to train."""

import math
import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from functools import cached_property
from numbers import Real
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from cockpit.capture.graph import leaves_of
from cockpit.capture.trees import map_tensors, tensors_in
from cockpit.capture.wrappers import unwrap, unwrap_optimizer
from cockpit.checks.preflight.layout import BatchLayout, layouts
from cockpit.checks.preflight.optimizers import needs_closure
from cockpit.checks.preflight.sample import Sample, check_loader, read
from cockpit.checks.preflight.twin import Original, Twin
from cockpit.errors import Skip, reason_of
from cockpit.threads import replaced

ABSENT: Any = object()


class Subject:
    """What was passed to a check. An argument that the check does not take is `ABSENT`."""

    def __init__(
        self,
        model: Any,
        lossfunc: Any,
        loader: Any,
        optimizer: Any = ABSENT,
        valid_loader: Any = None,
        *,
        max_seconds: float | None = None,
        max_grad_norm: float | None = None,
    ) -> None:
        _check(model, lossfunc, optimizer)
        check_loader(loader, "train_loader")
        if valid_loader is not None:
            check_loader(valid_loader, "valid_loader")
        self.max_seconds = _positive(max_seconds, "max_seconds") or math.inf
        self.max_grad_norm = _positive(max_grad_norm, "max_grad_norm")
        self.has_model = model is not ABSENT
        self.model: nn.Module = unwrap(model) if self.has_model else model
        self.lossfunc = lossfunc
        self.optimizer: Optimizer = unwrap_optimizer(optimizer)
        self.train = read(loader, "train_loader")
        self.valid: Sample | None = None
        if valid_loader is not None:
            self.valid = (
                self.train if valid_loader is loader else read(valid_loader, "valid_loader")
            )

    @property
    def samples(self) -> list[Sample]:
        return [self.train, *([self.valid] if self.valid and self.valid is not self.train else [])]

    @cached_property
    def original(self) -> Original:
        return Original(self.model, self.lossfunc)

    @cached_property
    def device(self) -> torch.device | None:
        """Where a training loop would move its batches."""
        first = next(iter([*self.model.parameters(), *self.model.buffers()]), None)
        return None if first is None or first.is_meta else first.device

    @property
    def layout(self) -> BatchLayout:
        return self._first_run[0]

    @property
    def failure(self) -> str:
        """Why the first batch gives no loss. Empty if it gives one."""
        return self._first_run[1] if self.train.batches else self.train.failure

    @contextmanager
    def trial(self) -> Iterator["Trial"]:
        """A fresh twin. Raises `Skip` if the model cannot run."""
        if self.failure:
            raise Skip(self.failure)
        with self._trial(self.layout) as trial:
            yield trial

    @cached_property
    def usable_batches(self) -> list[Any]:
        """The batches in mixed order. Those with a NaN are left out, if there are others."""
        if not (mixed := self.train.mixed()):
            raise Skip(self.train.failure)
        return [batch for batch in mixed if self.is_finite(batch)] or mixed

    def timer(self, share: float) -> Callable[[], bool]:
        """A function that says whether a check has used up its share of `max_seconds`."""
        deadline = time.monotonic() + share * self.max_seconds
        return lambda: time.monotonic() > deadline

    def is_finite(self, batch: Any) -> bool:
        tensors = self.layout.input_tensors(batch) | self.layout.target_tensors(batch)
        return all(tensor.is_meta or tensor.isfinite().all() for tensor in tensors.values())

    @contextmanager
    def _trial(self, layout: BatchLayout) -> Iterator["Trial"]:
        with warnings.catch_warnings(), self.original.twin() as twin:
            warnings.simplefilter("ignore")
            yield Trial(self, twin, layout)

    @cached_property
    def _first_run(self) -> tuple[BatchLayout, str]:
        """The layout with which the model runs; else the one that got furthest, and its error."""
        batch = self.train.first
        if not self.has_model:
            return layouts(batch)[0], "no model was given"
        failures: list[tuple[bool, BatchLayout, str]] = []
        for reading in layouts(batch, self.model):
            for layout in reading.scorings(self.lossfunc):
                has_output = False
                try:
                    with self._trial(layout) as trial:
                        prepared = trial.prepared(batch)
                        output, has_output = trial.predict(prepared), True
                        trial.score(output, prepared)
                except Skip as skip:
                    return layout, str(skip)
                except Exception as error:
                    stage = "the loss" if has_output else "the model"
                    failures.append((has_output, layout, f"{stage} raised {reason_of(error)}"))
                    if not has_output:
                        break
                else:
                    return layout, ""
        return max(failures, key=lambda failure: failure[0])[1:]


class Trial:
    """A twin that is fed the way the user's loop would feed the model."""

    def __init__(self, subject: Subject, twin: Twin, layout: BatchLayout) -> None:
        self.twin, self.model = twin, twin.model
        self._subject, self._layout = subject, layout

    def prepared(self, batch: Any) -> Any:
        """A copy on the model's device, since `forward` may change its input in place."""
        device = self._subject.device
        return map_tensors(batch, lambda t: t.to(device if t.is_cpu else None, copy=True))

    def predict(self, prepared: Any) -> Any:
        return self._layout.predict(self.model, prepared, self.twin.lossfunc is None)

    def score(self, output: Any, prepared: Any) -> Tensor:
        return self._layout.score(self.twin.lossfunc, output, prepared)

    def loss(self, batch: Any) -> Tensor:
        prepared = self.prepared(batch)
        return self.score(self.predict(prepared), prepared)

    def step(
        self, optimizer: Optimizer, batch: Any, block: Callable[[], Any] = nullcontext
    ) -> float:
        """One step of training, with its backward pass in `block`. Returns the loss before it."""
        losses: list[float] = []

        def closure() -> Tensor:
            optimizer.zero_grad()
            torch.clear_autocast_cache()
            prepared = self.prepared(batch)
            output = self.predict(prepared)
            # On a GPU, a loss that asserts on its input would take the process down.
            if any(t.is_cuda and t.isnan().any() for t in tensors_in(output)):
                raise FloatingPointError("the model's output is NaN")
            loss = self.score(output, prepared)
            losses.append(loss.item())
            own = set(map(id, self.twin.copies.made.values()))
            with ExitStack() as stack, block():
                # The loss may have got at a tensor of the user's in a way that no search finds.
                for leaf in (leaf for leaf in leaves_of(loss) if id(leaf) not in own):
                    stack.enter_context(replaced(leaf, "grad", None))
                loss.backward()
            if self._subject.max_grad_norm is not None:
                nn.utils.clip_grad_norm_(self.model.parameters(), self._subject.max_grad_norm)
            return loss

        if needs_closure(optimizer):
            optimizer.step(closure)  # type: ignore[arg-type]
        else:
            closure()
            optimizer.step()
        return losses[0]


def _check(model: Any, lossfunc: Callable[..., Any] | None, optimizer: Any) -> None:
    if model is not ABSENT and not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, got {type(model).__name__}")
    if isinstance(lossfunc, type):
        raise TypeError(f"lossfunc is a class; pass an instance, {lossfunc.__name__}()")
    if lossfunc is not None and not callable(lossfunc):
        raise TypeError(
            "lossfunc must be callable, or None if the model returns its loss, "
            f"got {type(lossfunc).__name__}"
        )
    if optimizer is not ABSENT and not isinstance(optimizer, Optimizer):
        raise TypeError(f"optimizer must be a torch Optimizer, got {type(optimizer).__name__}")


def _positive(value: Any, name: str) -> float | None:
    if value is None:
        return None
    if isinstance(value, bool) or not isinstance(value, Real):
        raise TypeError(f"{name} must be a number or None, got {value!r}")
    if not float(value) > 0:
        raise ValueError(f"{name} must be above 0, got {value!r}")
    return float(value)
