"""A step of a sharded model. Its vectors hold this rank's parts, and nothing is replayed."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from torch import Tensor

from cockpit.capture.backward import Backward
from cockpit.capture.micro_batch import Info, MicroBatch
from cockpit.capture.sharding import (
    is_flattened,
    is_spread,
    local_part,
    part_count,
    require_reduced_gradients,
)
from cockpit.capture.step import CapturedStep
from cockpit.errors import Skip
from cockpit.vectors import Vector, wide


class ShardedStep(CapturedStep):
    """No hook sees the reduced gradient, so it is what the backward passes add to `.grad`."""

    _before: list[Tensor] | None = None
    _gradient: Vector | Exception = Skip("no backward pass has ended")

    def whole_norms(self, norms: list[float]) -> list[float]:
        if is_flattened(self.model):
            raise Skip("FSDP1 hides where its parameters' parts belong; use fully_shard (FSDP2)")
        meshes = {p.device_mesh.size() for p in self.parameters if is_spread(p)}  # type: ignore[attr-defined]
        if any(self.ranks.size % size for size in meshes):
            raise Skip("other ranks hold parts of the parameters, and are out of reach")
        by_rank = self.ranks.gather("norms of shards", lambda: norms)
        # Each part is held by as many ranks as there are copies of it.
        shares = [part_count(parameter) / self.ranks.size for parameter in self.parameters]
        pairs = zip(shares, zip(*by_rank, strict=True), strict=True)
        return [(share * sum(norm * norm for norm in parts)) ** 0.5 for share, parts in pairs]

    def forget(self) -> None:
        super().forget()
        self._before = None

    def take_gradient(self) -> Vector:
        gradient = self.ranks.agree("gradient of shards", self._own_gradient)
        pairs = zip(self.parameters, gradient, strict=True)
        self.ranks.average("gradient", [g for parameter, g in pairs if not is_spread(parameter)])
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

    def _prepare(self, backward: Backward, info: Info, last: bool, stack: ExitStack) -> None:
        if any(part_count(root) > 1 for root in backward.roots):
            raise Skip("each rank holds only a part of the loss")
        self.batches.append(MicroBatch(info, loss=self._begin(backward)))
        if self._before is None:
            self._before = [gradient.clone() for gradient in self._present_gradients()]

    def _present_gradients(self) -> Iterator[Tensor]:
        for name, parameter in zip(self.names, self.parameters, strict=True):
            gradient: Any = parameter.grad
            if gradient is None:
                yield wide(local_part(parameter).new_zeros(()))
            elif is_spread(parameter) and gradient.placements != parameter.placements:  # type: ignore[attr-defined]
                raise Skip(f"the gradient of {name} is not reduced across the ranks")
            else:
                yield wide(local_part(gradient).to_dense())

    def _added_gradient(self) -> Vector:
        require_reduced_gradients(self.model)
        triples = zip(self._present_gradients(), self._before or (), self.weights, strict=True)
        return Vector((now - then).expand_as(w) / self.scale for now, then, w in triples)

    def _own_gradient(self) -> Vector:
        if isinstance(self._gradient, Exception):
            raise self._gradient
        return self._gradient
