"""Change a part of a batch, and see which outputs move, and in which module that begins."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from functools import cached_property
from itertools import count
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from cockpit.capture.trees import map_tensors, tensors_in
from cockpit.checks.moments import is_plain
from cockpit.checks.rerun import ModuleListener, ModuleStack
from cockpit.errors import Skip
from cockpit.vectors import wide

# From a tensor's place among those of the batch, and the tensor, to what the model gets instead.
Edit = Callable[[int, Tensor], Tensor]
Predict = Callable[[Edit, ModuleListener], Any]
# The part of a tensor that an edit must leave alone, or None if that is not known.
Part = Callable[[Tensor], Tensor | None]

# Of the differences between the outputs of the batch.
_LEAST_CHANGE = 5e-3


def unchanged(_place: int, tensor: Tensor) -> Tensor:
    return tensor


def edited(batch: Any, edit: Edit) -> Any:
    """With copies, since `forward` may change its input in place."""
    places = count()
    return map_tensors(batch, lambda tensor: edit(next(places), tensor).clone())


def main_tensor(output: Any) -> Tensor:
    """The logits, or else the first tensor that is more than a number."""
    logits = (
        output.get("logits") if isinstance(output, Mapping) else getattr(output, "logits", None)
    )
    tensors = tensors_in(output if logits is None else logits)
    if not tensors:
        raise TypeError(f"the model returns {type(output).__name__}, with no tensor in it")
    return max(tensors, key=lambda tensor: (tensor.numel() > 1, tensor.ndim > 0))


class LastLayer(ModuleStack):
    """Of those with weights of their own: its name, itself and what it returned."""

    def __init__(self) -> None:
        super().__init__()
        self.found: tuple[str, nn.Module, Tensor] | None = None
        self._modules: list[nn.Module] = []

    def enter(self, name: str, module: nn.Module, args: Any, kwargs: Any) -> None:
        super().enter(name, module, args, kwargs)
        self._modules.append(module)

    def returned(self, output: Any) -> None:
        module = self._modules[-1]
        has_weights = any(weight is not None for weight in module._parameters.values())
        if has_weights and isinstance(output, Tensor) and output.ndim:
            self.found = self.running[-1], module, output

    def leave(self) -> None:
        super().leave()
        self._modules.pop()


class ModuleCall(NamedTuple):
    """With a fingerprint of a part of its first input, of its further inputs, and of its output."""

    name: str
    module: nn.Module
    first: Tensor | None
    others: list[Tensor]
    output: Tensor | None


class _Trace(ModuleStack):
    def __init__(self, part: Part) -> None:
        super().__init__()
        self.calls: list[ModuleCall] = []
        self._part, self._open = part, list[tuple[nn.Module, list[Tensor | None]]]()

    def _print(self, tensor: Tensor) -> Tensor | None:
        if not is_plain(tensor) or (part := self._part(tensor)) is None:
            return None
        values = wide(part.flatten()).nan_to_num(0, 0, 0)
        weighted = values * torch.arange(len(values), device=values.device).cos()
        return torch.stack([weighted.sum(), values.norm()]).cpu()

    def enter(self, name: str, module: nn.Module, args: Any, kwargs: Any) -> None:
        super().enter(name, module, args, kwargs)
        given = tensors_in((args, kwargs), depth=3)[:4]
        self._open.append((module, [*map(self._print, given)] or [None]))

    def returned(self, output: Any) -> None:
        module, (first, *others) = self._open[-1]
        result = next(map(self._print, tensors_in(output)), None)
        known = [other for other in others if other is not None]
        self.calls.append(ModuleCall(self.running[-1], module, first, known, result))

    def leave(self) -> None:
        super().leave()
        self._open.pop()


def differ(a: Tensor | None, b: Tensor | None) -> bool:
    """Of two fingerprints."""
    return a is not None and b is not None and bool((a - b).abs().max() > 1e-5 * a[1])


class Experiments:
    """Passes in eval mode, where a sound model lets no example see another.

    Args:
        opened: Gives a model to call. Each starts from the same weights and random numbers.
        tensors: Those of the batch.
        main: The place of the model's main input among them.
    """

    def __init__(
        self,
        opened: Callable[[], AbstractContextManager[Predict]],
        tensors: list[Tensor],
        main: int,
    ) -> None:
        self._opened, self.tensors, self.main, self.input = opened, tensors, main, tensors[main]
        self.last_layer = LastLayer()

    @contextmanager
    def model(self) -> Iterator[Callable[..., Tensor]]:
        """For several calls in a row, which draw different random numbers."""
        with self._opened() as predict, torch.no_grad():

            def prediction(edit: Edit, last: LastLayer | None = None) -> Tensor:
                output = predict(edit, last := last or LastLayer())
                found = main_tensor(output) if tensors_in(output) else torch.zeros((), device="cpu")
                # The model may return its loss alone.
                if last.found and not (found.numel() > 1 and found.is_floating_point()):
                    found = last.found[2]
                if not (is_plain(found) and found.is_floating_point() and found.ndim):
                    raise Skip("the model returns no prediction for each sample")
                return found

            yield prediction

    def run(self, edit: Edit) -> Tensor:
        with self.model() as model:
            return model(edit)

    @cached_property
    def plain(self) -> Tensor:
        """The prediction for the batch as it is."""
        with self.model() as model:
            prediction = model(unchanged, self.last_layer)
        if not prediction.isfinite().any():
            raise Skip("the model's output is not finite")
        return prediction

    def moved(self, change: Tensor, spread: float) -> Tensor:
        """Where a `difference` is more than rounding and noise."""
        dtype, values = self.plain.dtype, self.plain.nan_to_num(0, 0, 0)
        # A logit may be masked with a huge number.
        size = min(float(values.abs().max()), 100 * float(values.abs().median()) + spread)
        rounding = torch.finfo(dtype).eps * (16 if dtype.itemsize > 2 else 2) * size
        found = change > max(_LEAST_CHANGE * spread, rounding)
        return found & (change > 10 * self._noise) if found.any() else found

    @cached_property
    def _noise(self) -> float:
        return float(difference(self.run(unchanged).flatten(), self.plain.flatten()))

    def traces(self, edit: Edit, part: Part) -> list[tuple[ModuleCall, ModuleCall]]:
        """Each module's call without and with the edit, in the order in which they return."""
        both = _Trace(part), _Trace(part)
        for each, trace in zip((unchanged, edit), both, strict=True):
            with self._opened() as predict, torch.no_grad():
                predict(each, trace)
        pairs = zip(both[0].calls, both[1].calls, strict=False)
        return [(before, after) for before, after in pairs if before.name == after.name]

    def origin(self, edit: Edit, part: Part) -> ModuleCall | None:
        """The first module that lets the edit into that part."""
        for before, after in self.traces(edit, part):
            is_given_the_same = before.first is not None and not differ(before.first, after.first)
            if is_given_the_same and differ(before.output, after.output):
                return before
        return None


def difference(a: Tensor, b: Tensor) -> Tensor:
    """The root mean square along the last axis, on the CPU."""
    gaps = (wide(a) - b).nan_to_num_(0, 0, 0)
    return (torch.linalg.vector_norm(gaps, dim=-1) / gaps.shape[-1] ** 0.5).cpu()


def spread_of(rows: Tensor) -> float:
    """The typical `difference` between the outputs of two examples."""
    return float(difference(rows, rows.roll(1, 0)).square().mean().sqrt())
