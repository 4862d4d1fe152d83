"""The user's program as the checks see it: batches that were read once, and twins to train."""

import math
import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import replace
from functools import cached_property
from numbers import Real
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from cockpit.capture.fsdp import is_flattened, is_spread
from cockpit.capture.graph import leaves_of
from cockpit.capture.reachable import is_a
from cockpit.capture.sandbox import Sandbox
from cockpit.capture.snapshot import Copies, Snapshot
from cockpit.capture.trees import map_tensors, tensors_in
from cockpit.capture.wrappers import unwrap, unwrap_optimizer
from cockpit.checks.preflight.calling import Call, find_call
from cockpit.checks.preflight.layout import BatchLayout, layouts
from cockpit.checks.preflight.optimizers import needs_closure
from cockpit.checks.preflight.result import Outcome, attempt
from cockpit.checks.preflight.sample import check_loader, checked_names, named_input, read
from cockpit.errors import Skip
from cockpit.randomness import RandomState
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
        max_grad_norm: float | None = None,
        max_seconds: float | None = None,
        feature_names: Any = None,
    ) -> None:
        self.feature_names = checked_names(feature_names)
        _check(model, lossfunc, optimizer)
        check_loader(loader, "train_loader")
        if valid_loader is not None:
            check_loader(valid_loader, "valid_loader")
        self.max_seconds = _positive(max_seconds, "max_seconds") or math.inf
        self.max_grad_norm = _positive(max_grad_norm, "max_grad_norm")
        self.model: nn.Module = model if model is ABSENT else unwrap(model)
        self.lossfunc = lossfunc
        self.optimizer: Optimizer = unwrap_optimizer(optimizer)
        self.train = read(loader, "train_loader")
        self.samples = [self.train]
        if valid_loader is not None and valid_loader is not loader:
            self.samples.append(read(valid_loader, "valid_loader"))
        self.valid = None if valid_loader is None else self.samples[-1]
        self.taken = {sample.name: sample.taken for sample in self.samples if sample.taken}
        if self.feature_names is not None and self.train.batches:  # Wrong names raise now.
            named_input(self.layout.input_tensors(self.train.first), self.feature_names)

    def run(self, result: Outcome, check: Callable[..., None], *arguments: Any) -> Outcome:
        """Let `check(self, *arguments, result)` fill in the result."""
        result.taken = self.taken
        attempt(result, check, self, *arguments)
        if "_call" in vars(self):  # A check that needs no model has not run it.
            result.notes += self._call.notes
        return result

    @cached_property
    def tensors(self) -> list[Tensor]:
        """All that the model and the loss can reach."""
        return [leaf for leaf in self._snapshot.leaves.values() if is_a(leaf, Tensor)]

    @cached_property
    def device(self) -> torch.device | None:
        """Where a training loop would move its batches."""
        first = next(iter([*self.model.parameters(), *self.model.buffers()]), None)
        return None if first is None or first.is_meta else first.device

    @property
    def layout(self) -> BatchLayout:
        return self._call.layout

    @property
    def failure(self) -> str:
        """Why the first batch gives no loss. Empty if it gives one."""
        return self._call.failure if self.train.batches else self.train.failure

    def trial(self) -> AbstractContextManager["Trial"]:
        """A fresh twin. Raises `Skip` if the model cannot run."""
        if self.failure:
            raise Skip(self.failure)
        return self._trial(self.layout)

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

    @cached_property
    def _snapshot(self) -> Snapshot:
        return Snapshot([self.model, self.lossfunc], hooks=True)

    @cached_property
    def _random(self) -> RandomState:
        return RandomState({t.device for t in self.tensors if not nn.parameter.is_lazy(t)})

    @contextmanager
    def _trial(self, layout: BatchLayout) -> Iterator["Trial"]:
        """Every twin starts from the same weights and the same random state."""
        if any(map(is_spread, self.tensors)) or is_flattened(self.model):
            raise Skip("the model is sharded; run preflight before sharding it")
        options = {"user_hooks": True, "on_request": True, "trains": True}
        with warnings.catch_warnings(), torch.inference_mode(False), torch.enable_grad():
            try:
                with Sandbox(self._snapshot, None, self._random, **options) as sandbox:
                    warnings.simplefilter("ignore")
                    yield Trial(self, sandbox.copies, layout)
            finally:
                torch.clear_autocast_cache()

    @cached_property
    def _call(self) -> Call:
        batch = self.train.first
        if self.model is ABSENT:
            return Call(layouts(batch)[0], "no model was given")
        try:
            call = find_call(self._trial, self.model, self.lossfunc, batch)
        except Skip as skip:
            return Call(layouts(batch, self.model)[0], str(skip))
        return replace(call, prediction=None)  # It may be large.


class Trial:
    """A twin of the model and the loss in a sandbox, fed as the user's loop would feed them."""

    def __init__(self, subject: Subject, copies: Copies, layout: BatchLayout) -> None:
        self.model, self._lossfunc = copies(subject.model), copies(subject.lossfunc)
        self._subject, self.copies, self.layout = subject, copies, layout

    def prepared(self, batch: Any) -> Any:
        """A copy on the model's device, since `forward` may change its input in place."""
        device = self._subject.device
        return map_tensors(batch, lambda t: t.to(device if t.is_cpu else None, copy=True))

    def predict(self, prepared: Any) -> Any:
        return self.layout.predict(self.model, prepared)

    def unreduced(self, output: Any, prepared: Any) -> Tensor:
        return self.layout.score(self._lossfunc, output, prepared)

    def score(self, output: Any, prepared: Any) -> Tensor:
        loss = self.unreduced(output, prepared)
        return loss.mean() if loss.ndim else loss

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
            own = set(map(id, self.copies.made.values()))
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
