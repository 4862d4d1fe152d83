"""Experiments on a training batch, early in the run and once more when the model has grown."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from cockpit.capture.calls import Call
from cockpit.capture.trees import children, tensors_in
from cockpit.checks.causality import sight
from cockpit.checks.experiments import Edit, Experiments, Predict, edited
from cockpit.checks.mixing import GRAPH, Twins, mixing, require_own_statistics
from cockpit.checks.monitor.inputs import main_input
from cockpit.checks.rerun import ModuleListener, rerun
from cockpit.checks.sequences import Alignment, as_tokens, padding_in
from cockpit.errors import Skip, exhaustion, reason_of
from cockpit.vectors import Vector, sample

_MOST_SOURCES = 3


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
        counted: Tensor | None,
        is_full_batch: bool,
    ) -> None:
        self._model, self._call, self._aligned, self._counted = model, call, aligned, counted
        self._is_full_batch, self._axis = is_full_batch, 0
        self._state = call.preserve()
        tensors, main = tensors_in(call.arguments), main_input(call.arguments)
        if main is None:
            raise Skip("the model's input has no row for each example")
        self._experiments = Experiments(self._opened, tensors, [*map(id, tensors)].index(id(main)))
        self.found: dict[str, Any] = {"skipped": {}}

    def run(self) -> dict[str, Any]:
        self._try("head", self._head)
        self._try("sight", self._sight)
        self._try("neighbours", self._neighbours)
        # Fewer rows could break the indices of a model that mixes them.
        if self.found.get("neighbours", {"moved": True})["moved"]:
            reason = self.found["skipped"].get("neighbours", "the examples mix")
            self.found["skipped"] |= dict.fromkeys(("place", "padding"), reason)
        else:
            self._try("place", self._place)
            self._try("padding", self._padding)
        return self.found

    def _try(self, name: str, experiment: Callable[[], Any]) -> None:
        try:
            self.found[name] = experiment()
        except Exception as error:
            if exhaustion(error) is not None:
                raise
            lead = "" if isinstance(error, Skip) else "the model refuses the changed batch: "
            self.found["skipped"][name] = lead + reason_of(error)

    @contextmanager
    def _opened(self) -> Iterator[Predict]:
        with rerun(self._model, self._call) as again:
            again.switch_to_eval()

            def predict(edit: Edit, listener: ModuleListener) -> Any:
                args, kwargs = edited((again.args, again.kwargs), edit)
                return replace(again, args=args, kwargs=kwargs).call(listener)

            yield predict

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
        return max(seen, key=lambda found: found["ahead"] < found["offset"] or found["offset"] > 0)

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
        kinds = (type(module).__name__ for module in self._call.module.modules())
        return self._twins.padding() | {"attends": any("Attention" in kind for kind in kinds)}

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


def _is_untrained(weight: Tensor, bias: Any) -> bool:
    """As PyTorch draws a layer, as Transformers does, or with the bias still at zero."""
    values, bound = sample(weight), weight[0].numel() ** -0.5
    if isinstance(bias, Tensor) and not bias.any():
        return True
    deviation, largest = float(values.std()), float(values.abs().max())
    is_uniform = largest <= 1.01 * bound and deviation > 0.4 * bound
    return is_uniform or (bias is None and abs(deviation - 0.02) < 0.003 and largest < 0.1)
