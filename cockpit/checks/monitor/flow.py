"""Experiments on a training batch, early in the run and once more when the model has grown."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from cockpit.capture.calls import Call
from cockpit.capture.trees import children, named_arguments, tensors_in
from cockpit.checks.causality import sight
from cockpit.checks.experiments import (
    Edit,
    Experiments,
    Predict,
    difference,
    edited,
    main_tensor,
    spread_of,
    unchanged,
)
from cockpit.checks.mixing import (
    GRAPH,
    Twins,
    distinct_outputs,
    documents_mix,
    mixing,
    order_matters,
    require_own_statistics,
)
from cockpit.checks.monitor.inputs import features, main_input
from cockpit.checks.monitor.scored import Scored
from cockpit.checks.rerun import ModuleListener, ModuleStack, rerun
from cockpit.checks.sequences import Alignment, as_tokens, padding_in
from cockpit.errors import Skip, exhaustion, reason_of
from cockpit.vectors import Vector, local, sample

_MOST_SOURCES, _LAST_TIME_STEP = 3, 1000
_GROWING = ("mul", "pow", "square", "sum", "var", "norm", "matmul", "bmm", "linear", "einsum")


@contextmanager
def _opened(model: nn.Module, call: Call, evaluates: bool = True) -> Iterator[Predict]:
    with rerun(model, call) as again:
        if evaluates:
            again.switch_to_eval()

        def predict(edit: Edit, listener: ModuleListener) -> Any:
            args, kwargs = edited((again.args, again.kwargs), edit)
            return replace(again, args=args, kwargs=kwargs).call(listener)

        yield predict


class Flow:
    """One round of them.

    Args:
        aligned: By their place in the batch, the tensors that the labels are taken from.
        is_full_batch: Every step has had this batch.

    Attributes:
        found: What each saw, and under "skipped" why one was not possible.
    """

    def __init__(
        self,
        model: nn.Module,
        call: Call,
        aligned: dict[int, Alignment],
        scored: Scored,
        is_full_batch: bool,
    ) -> None:
        self._call, self._aligned, self._counted = call, aligned, scored.counted
        self._labels = scored.labels
        self._opened = partial(_opened, model, call)
        self._is_full_batch, self._axis = is_full_batch, 0
        self._state = call.preserve()
        tensors, main = tensors_in(call.arguments), main_input(call.arguments)
        if main is None:
            raise Skip("the model's input has no row for each example")
        self._experiments = Experiments(self._opened, tensors, [*map(id, tensors)].index(id(main)))
        self.found: dict[str, Any] = {"skipped": {}}

    def run(self, is_late: bool) -> dict[str, Any]:
        """`is_late`: layers that started at zero, and running statistics, have had time to move."""
        self._try("head", self._head)
        self._try("sight", self._sight)
        self._try("neighbours", self._neighbours)
        # Fewer rows could break the indices of a model that mixes them.
        if self.found.get("neighbours", {"moved": True})["moved"]:
            reason = self.found["skipped"].get("neighbours", "the examples mix")
            self.found["skipped"] |= dict.fromkeys(("place", "padding", "order"), reason)
        else:
            self._try("place", self._place)
            self._try("padding", self._padding)
            self._try("order", self._order)
        self._try("documents", lambda: documents_mix(self._experiments))
        self._try("distinct", lambda: distinct_outputs(self._experiments, self._axis))
        self._try("overflow", self._overflow)
        if is_late:
            self._try("unused", self._unused)
            self._try("modes", self._modes)
        return self.found

    def _try(self, name: str, experiment: Callable[[], Any]) -> None:
        try:
            self.found[name] = experiment()
        except Exception as error:
            if exhaustion(error) is not None:
                raise
            lead = "" if isinstance(error, Skip) else "the model fails in the replay: "
            self.found["skipped"][name] = lead + reason_of(error)

    def _sight(self) -> dict[str, Any]:
        sources = [pair for pair in self._aligned.items() if not pair[1].is_scrambled]
        tensors, seen = self._experiments.tensors, []
        for place, aligned in sources[:_MOST_SOURCES] if self._counted is not None else ():
            # An autoencoder's target is its input, and a forecast may reach as far as it likes.
            if tensors[place].is_floating_point() and aligned.offset <= 0:
                continue
            if (found := sight(self._experiments, place, aligned, self._counted)) is not None:  # type: ignore[arg-type]
                seen.append(found | {"tokens": not tensors[place].is_floating_point()})
        if not seen:
            raise Skip("the labels are not tokens of the model's input")
        # To copy its source may be a translator's task, so the decoder's own input decides.
        return max(seen, key=lambda found: (found["ahead"] < found["offset"], found["offset"] > 0))

    def _neighbours(self) -> dict[str, Any]:
        require_own_statistics(self._call.module)
        given = (*self._call.arguments[0], *children(self._call.arguments[1]).values())
        if any(hasattr(type(value), "num_edges") for value in given):
            raise Skip(GRAPH)
        experiments, axis = self._experiments, None
        if (aligned := self._aligned.get(experiments.main)) is not None:
            if experiments.input.ndim == 1:
                raise Skip("a batch holds one sequence")
            axis = 1 - aligned.time_axis
        elif (padding := self._padding_of_the_input()) is not None:
            axis = 1 - padding.time_axis
        leaves = self._state.leaves.values() if self._is_full_batch else ()
        found = mixing(experiments, axis, [leaf for leaf in leaves if torch.is_tensor(leaf)])
        self._axis = found.pop("axis")
        return found

    def _padding_of_the_input(self) -> Any:
        tokens = as_tokens(self._experiments.input)
        return None if tokens is None else padding_in(tokens, self._experiments.tensors)

    def _place(self) -> float:
        self._twins = Twins(self._experiments, self._axis, self._padding_of_the_input())
        return self._twins.place()

    def _padding(self) -> dict[str, Any]:
        if "place" not in self.found:
            raise Skip(self.found["skipped"]["place"])
        return self._twins.padding() | {"attends": self._operations.attends}

    def _order(self) -> bool:
        if not self._operations.attends:
            raise Skip("the model has no attention")
        if any(aligned.offset > 0 for aligned in self._aligned.values()):
            raise Skip("a causal mask tells the order by itself")
        return order_matters(self._experiments, self._axis)

    def _overflow(self) -> dict[str, Any]:
        if not self._operations.has_float16:
            raise Skip("nothing is computed in float16")
        return self._operations.overflow or {"where": None, "operation": None}

    @cached_property
    def _operations(self) -> "_Operations":
        return _Operations.of(self._opened)

    def _as_in_training(self, edit: Edit) -> Any:
        with self._opened(evaluates=False) as predict, torch.no_grad():
            return predict(edit, ModuleStack())

    @cached_property
    def _trained(self) -> Any:
        return self._as_in_training(unchanged)

    def _unused(self) -> list[str]:
        """The further inputs whose rows can be swapped without a trace in any output."""
        experiments = self._experiments
        names = {id(tensor): name for name, tensor in named_arguments(*self._call.arguments)}
        tried = [
            tensor
            for tensor in features(self._call.arguments)
            if tensor is not experiments.input and _says_something(tensor, self._labels)
        ]
        if not tried or self._axis or experiments.plain.dtype.itemsize <= 2:
            raise Skip("the model has no further input that varies, or too few bits to tell")
        unused, before = [], tensors_in(self._trained)
        for tensor in tried[:_MOST_SOURCES]:
            place = [*map(id, experiments.tensors)].index(id(tensor))
            after = self._as_in_training(lambda at, t, p=place: t.roll(1, 0) if at == p else t)  # type: ignore[misc]
            if all(map(torch.equal, before, tensors_in(after))):
                unused.append(names.get(id(tensor), "input"))
        return unused

    def _modes(self) -> float:
        """How far the output in eval mode is from that in training, by how much that varies."""
        ours, theirs = main_tensor(self._trained), self._experiments.plain
        if ours.shape != theirs.shape or len(ours) < 2:
            raise Skip("the two modes return different things")
        return float(difference(ours.flatten(), theirs.flatten())) / spread_of(
            ours.reshape(len(ours), -1)
        )

    def _head(self) -> dict[str, Any]:
        prediction, last = self._experiments.plain, self._experiments.last_layer.found
        weight = None if last is None else getattr(last[1], "weight", None)
        if last is None or not isinstance(weight, Tensor) or weight.ndim < 2:
            raise Skip("the output does not come from a layer of its own")
        name, layer, output = last
        both = [Vector([(s := sample(t)) - s.mean()]) for t in (prediction, output)]
        if output.numel() != prediction.numel() or not (
            both[0].dot(both[1]) > 0.3 * both[0].norm * both[1].norm
        ):
            raise Skip("the output does not come from a layer of its own")
        sizes = [(p.numel(), p.requires_grad) for p in self._call.module.parameters()]
        return {
            "name": name,
            "frozen": not weight.requires_grad,
            "untrained": _is_untrained(weight, getattr(layer, "bias", None)),
            "trainable": sum(n for n, learns in sizes if learns) / sum(n for n, _ in sizes),
        }


class _Operations(TorchFunctionMode):
    """What a pass computes: attention, and squares or sums that are too large for float16."""

    def __init__(self, running: list[str]) -> None:
        super().__init__()
        self.attends = self.has_float16 = False
        self.overflow: dict[str, Any] | None = None
        self._running = running

    @classmethod
    def of(cls, opened: Callable[[], Any]) -> "_Operations":
        stack = ModuleStack()
        with opened() as predict, torch.no_grad(), cls(stack.running) as seen:
            predict(unchanged, stack)
        return seen

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "").strip("_")
        # A mask may be infinite on purpose. An operation in place hides what it was given.
        may_overflow = name in _GROWING and self.overflow is None and _are_finite(args)
        result = func(*args, **kwargs or {})
        is_square = name == "softmax" and result.ndim > 2 and result.shape[-1] == result.shape[-2]
        self.attends |= is_square or "attention" in name
        if isinstance(result, Tensor) and result.dtype == torch.float16:
            self.has_float16 = True
            if may_overflow and result.isposinf().any():
                self.overflow = {
                    "where": next(reversed(self._running), None) or None,
                    "operation": name,
                }
        return result


def _are_finite(operands: Any) -> bool:
    halves = [t for t in tensors_in(operands) if t.dtype == torch.float16]
    numbers = [value for value in operands if type(value) is float]
    return all(map(math.isfinite, numbers)) and all(t.isfinite().all() for t in halves)


def _says_something(tensor: Tensor, labels: Tensor | None) -> bool:
    """Unlike a mask, the targets, or the numbers of the examples."""
    if tensor.equal(tensor.roll(1, 0)) or (tensor.ndim > 1 and len(tensor.unique()) <= 2):
        return False
    if tensor.is_floating_point() or tensor.ndim > 1:
        return True
    is_target = labels is not None and labels.shape == tensor.shape and labels.equal(tensor.cpu())
    return not is_target and int(tensor.max()) <= _LAST_TIME_STEP


def _is_untrained(weight: Tensor, bias: Any) -> bool:
    """As PyTorch draws a layer, as Transformers does, or with the bias still at zero."""
    values, bound = sample(weight), weight.shape[1:].numel() ** -0.5
    if isinstance(bias, Tensor) and not local(bias).any():
        return True
    deviation, largest = float(values.std()), float(values.abs().max())
    is_uniform = largest <= 1.01 * bound and deviation > 0.4 * bound
    return is_uniform or (bias is None and abs(deviation - 0.02) < 0.003 and largest < 0.1)
