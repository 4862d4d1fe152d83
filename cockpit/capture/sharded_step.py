"""A tracked step under FSDP2, where a rank has its own samples and a part of each weight.

A replay runs without FSDP2, on weights that Cockpit gathers over its own link. So it may run any
number of times on one rank and not on another, and leaves FSDP2's state as it is.
"""

from collections.abc import Collection, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from cockpit import limits
from cockpit.capture import fsdp
from cockpit.capture.backward import Backward
from cockpit.capture.calls import Call
from cockpit.capture.gathered import on_demand
from cockpit.capture.graph import (
    Edge,
    Node,
    inputs_of,
    leaf_of,
    unpack_hooks,
    uses_released_memory,
    walk,
)
from cockpit.capture.micro_batch import Info, MicroBatch
from cockpit.capture.parameters import lasting_parameters, local_part, part_count
from cockpit.capture.precision import sketch
from cockpit.capture.reader import picks_by_index, routes_by_data
from cockpit.capture.shards import (
    BUCKET,
    Division,
    ShardedSum,
    Shards,
    fits_on_a_rank,
    in_runs,
    release,
    too_large,
)
from cockpit.capture.step import CapturedStep
from cockpit.errors import Skip, raise_if_exhausted
from cockpit.ranks import Sum
from cockpit.vectors import Vector, wide

_READS_SHARDS = (
    "the loss reads the shards of a weight, which no replay can; leave a penalty to the "
    "optimizer's `weight_decay`, or compute it in the layer's `forward`"
)


class ShardedStep(CapturedStep):
    """No hook sees the reduced gradient, so it is what the backward passes add to `.grad`."""

    is_sharded = True
    weights: Shards
    _before: list[Tensor] | None = None
    _gradient: Vector | Exception = Skip("no backward pass has ended")
    # The parameters that are not tracked, frozen ones among them, and their values.
    _others: Sequence[Tensor] = ()
    _other_weights: Shards
    _wholes: tuple[Vector, Vector] | None = None
    # L over the mean of the ranks' losses.
    _loss_weight = 1.0

    @cached_property
    def _holders(self) -> dict[Tensor, Any]:
        return fsdp.holders(self.model)

    def keep_weights(self) -> None:
        if not self.weights:
            own = (local_part(parameter).clone() for parameter in self.parameters)
            self.weights = Shards.of(self._division(self.parameters), own, ("tracked", self.number))
            if self.wanted.replay:
                self._keep_untracked_weights()

    def _keep_untracked_weights(self) -> None:
        tracked = set(self.parameters)
        untracked = (p for p in lasting_parameters(self.model).values() if p not in tracked)
        self._others = [p for p in untracked if p.requires_grad or p in self._holders]
        own = (local_part(p).clone() if p.requires_grad else local_part(p) for p in self._others)
        self._other_weights = Shards.of(self._division(self._others), own, ("others", self.number))

    def _division(self, parameters: Sequence[Tensor]) -> Division:
        return Division(parameters, self.model, self.ranks)

    def _fits(self) -> bool:
        return self._wholes is not None or fits_on_a_rank(*self._divisions)

    @property
    def _divisions(self) -> tuple[Division, Division]:
        return self.weights.division, self._other_weights.division

    def whole_weights(self) -> Vector:
        if not self._fits():
            raise Skip(too_large(*self._divisions))
        if self._wholes is None:
            self._wholes = self.weights.all_whole(), self._other_weights.all_whole()
        tracked = zip(self.parameters, self._wholes[0], strict=True)
        return Vector(fsdp.as_computed(self._holders.get(p), whole) for p, whole in tracked)

    def stand_ins(self, active: Collection[int]) -> tuple[list[Tensor], dict[int, Tensor]]:
        if self._fits():
            tracked: Sequence[Tensor] = self.whole_weights()
            others: Sequence[Tensor] = self._wholes[1]  # type: ignore[index]
        else:
            tracked, others = on_demand(self.weights), on_demand(self._other_weights)
        learn = [i in active for i in range(len(tracked))] + [p.requires_grad for p in self._others]
        weights: list[Tensor] = []
        by_id: dict[int, Tensor] = {}
        parameters = *self.parameters, *self._others
        for parameter, values, learns in zip(parameters, (*tracked, *others), learn, strict=True):
            computed = fsdp.as_computed(self._holders.get(parameter), values)
            weights.append(nn.Parameter(computed, learns))
            by_id |= dict.fromkeys(map(id, self._forms.get(parameter, [parameter])), weights[-1])
        return weights[: len(tracked)], by_id

    def operands(self, vector: Vector) -> Sequence[Tensor]:
        assert isinstance(vector, Shards)
        return vector.shared().all_whole() if self._fits() else on_demand(vector.shared())

    def in_turns(self, positions: list[int]) -> Iterator[list[int]]:
        values = max(limits.current().room / 32, BUCKET)
        return in_runs(positions, self.weights.division.shapes, values)

    def new_sum(self, topic: str) -> Sum:
        return ShardedSum(topic, self.weights, self.ranks, at_once=self._fits())

    def release(self) -> None:
        self._wholes = None
        release(self.ranks)

    def forget(self) -> None:
        super().forget()
        self._before = None

    def take_gradient(self) -> Vector:
        gradient = self.ranks.agree("gradient of shards", self._own_gradient)
        self._gradient, self._before = Skip("the gradient was taken"), None
        pairs = zip(self.parameters, gradient, strict=True)
        self.ranks.average("gradient", [g for p, g in pairs if not fsdp.is_spread(p)])
        return gradient

    @contextmanager
    def backward(self, info: Info, last: bool, backward: Backward) -> Iterator[None]:
        with super().backward(info, last, backward):
            yield
        # At once, since clipping may follow inside the block.
        try:
            with self.working():
                self._gradient = self._added_gradient()
        except Exception as error:
            self._gradient = error

    def _begin(self, backward: Backward) -> float:
        if any(part_count(root) > 1 for root in backward.roots):
            raise Skip("each rank holds only a part of the loss")
        loss, self._loss_weight = super()._begin(backward), fsdp.loss_weight(self.model)
        self.scale /= self._loss_weight
        return loss * self._loss_weight

    def _prepare(self, backward: Backward, info: Info, last: bool, stack: ExitStack) -> None:
        self._forms = {parameter: fsdp.forms_of(held) for parameter, held in self._holders.items()}
        wholes = (fsdp.leaf_of_holder(self._holders.get(p)) for p in self.parameters)
        self.leaves = [p if w is None else w for p, w in zip(self.parameters, wholes, strict=True)]
        super()._prepare(backward, info, last, stack)
        if self._before is None:
            self._before = [gradient.clone() for gradient in self._present_gradients()]

    def _read_graph(self, root: Edge, nodes: list[Node], info: Info) -> tuple[MicroBatch, None]:
        """Engines do not watch the user's pass, in which FSDP2 frees the weights as it goes."""
        try:
            self._require_a_replay(root, nodes)
        except Exception as error:
            raise_if_exhausted(error)
            return MicroBatch(info, problem=error), None
        return super()._read_graph(root, nodes, info)[0], None

    def _require_a_replay(self, root: Edge, nodes: list[Node]) -> None:
        for division in self._divisions:
            division.require_cuts()
        if any(fsdp.is_spread(leaf_of(node)) for node in nodes):
            raise Skip(_READS_SHARDS)
        if len(fsdp.loss_weights(self.model)) > 1:
            raise Skip("FSDP2 divides the gradients by different factors, so they have no one loss")
        if any(map(uses_released_memory, self._outside_the_calls(root))):
            raise Skip(
                "the loss uses a weight outside of the model's `forward`, and FSDP2 has freed it; "
                "give the outermost `fully_shard` reshard_after_forward=False"
            )

    def _outside_the_calls(self, root: Edge) -> Iterator[Node]:
        """The nodes that Cockpit calls by hand."""
        output_at, tops, seen = self._recorder.output_at, [root], set[Call]()
        while tops:
            yield from (nodes := walk(tops, lambda edge: output_at(edge) is not None))
            edges = [*tops, *(edge for node in nodes for edge in inputs_of(node))]
            calls = {output.call for output in filter(None, map(output_at, edges))} - seen
            tops, seen = [edge for call in calls for edge in call.edges if edge], seen | calls

    def _routes_by_data(self, nodes: set[Node]) -> bool:
        """Reading an index out of a checkpoint would run the model without its weights."""
        hidden = {node for node in nodes if picks_by_index(node) and unpack_hooks(node)}
        return bool(hidden) or routes_by_data(nodes)

    def _add(self, batch: MicroBatch, position: int, gradient: Tensor | None) -> None:
        if self.wanted.replay:
            super()._add(batch, position, gradient)

    def _add_dense(self, batch: MicroBatch, position: int, gradient: Tensor) -> None:
        summary = sketch(local_part(gradient))
        batch.sketches[position] = batch.sketches.get(position, 0) + summary

    def _present_gradients(self) -> Iterator[Tensor]:
        for name, parameter in zip(self.names, self.parameters, strict=True):
            gradient: Any = parameter.grad
            if gradient is None:
                yield wide(local_part(parameter).new_zeros(()))
            elif fsdp.is_spread(parameter) and gradient.placements != parameter.placements:  # type: ignore[attr-defined]
                raise Skip(f"the gradient of {name} is not reduced across the ranks")
            else:
                yield wide(local_part(gradient).to_dense())

    def _added_gradient(self) -> Vector:
        if not fsdp.reduces_gradients(self.model):
            raise Skip(
                "FSDP2 has not reduced the gradients; pass last=False while their sync is off"
            )
        triples = zip(self._present_gradients(), self._before or (), self.weights, strict=True)
        # FSDP2 has put the loss's weight into the gradients that it has reduced.
        scales = (
            self.scale * (self._loss_weight if p in self._holders else 1) for p in self.parameters
        )
        added = ((now - then).expand_as(weight) for now, then, weight in triples)
        return self.weights.like(map(torch.div, added, scales))

    def _own_gradient(self) -> Vector:
        if isinstance(self._gradient, Exception):
            raise self._gradient
        return self._gradient
