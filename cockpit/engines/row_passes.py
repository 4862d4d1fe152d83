"""Backward passes on a replay in which each sample's share has a weight of its own."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

from torch import Tensor
from torch.autograd.graph import GradientEdge

from cockpit.capture.graph import Node
from cockpit.capture.replay import Replay
from cockpit.engines.layout import Layout

_BATCH_NORMS = ("NativeBatchNormBackward0", "CudnnBatchNormBackward0", "MiopenBatchNormBackward0")


def uses_batch_statistics(node: Node) -> bool:
    return node.name() in _BATCH_NORMS and node._saved_training


def _force(slot: int, seed: Tensor, gradients: tuple[Any, ...]) -> tuple[Any, ...]:
    return (*gradients[:slot], seed, *gradients[slot + 1 :])


class RowPasses:
    """Backpropagates from the rows, without the penalty.

    Where samples interact, a sample's share is what flows through its row. So at the rows, and
    below each BatchNorm, the gradient is set to that of the whole batch times the weights.
    """

    def __init__(self, replay: Replay, seeds: Sequence[Tensor]) -> None:
        self._replay, self._seeds = replay, seeds
        self._below_norms: dict[Node, Tensor | None] = {}

    def whole(self) -> dict[int, Tensor]:
        """The pass with all weights 1."""
        with ExitStack() as stack:
            for node in filter(uses_batch_statistics, self._replay.nodes):
                stack.enter_context(node.register_hook(partial(self._keep, node)))
            return self._run(self._seeds)

    def weighted(
        self, weights: Tensor, rows: Sequence[Layout], norm_layout: Callable[[Node], Layout | None]
    ) -> dict[int, Tensor]:
        """Σ wₙ · (the share of sample n). `whole` must have run if there are BatchNorms."""

        def restore(node: Node, inputs: tuple[Any, ...], _: Any) -> tuple[Any, ...] | None:
            layout, whole = norm_layout(node), self._below_norms[node]
            if layout is None or whole is None or inputs[0] is None:
                return None
            return (layout.weigh(whole, weights), *inputs[1:])

        seeds = [
            layout.weigh(seed.reshape(row.shape), weights).reshape(seed.shape)
            for row, layout, seed in zip(self._replay.rows, rows, self._seeds, strict=True)
        ]
        with ExitStack() as stack:
            for node in self._below_norms:
                stack.enter_context(node.register_hook(partial(restore, node)))
            return self._run(seeds)

    def _keep(self, node: Node, inputs: tuple[Any, ...], _: Any) -> None:
        self._below_norms[node] = inputs[0]

    def _run(self, seeds: Sequence[Tensor]) -> dict[int, Tensor]:
        edges = [row.edge for row in self._replay.rows]
        with ExitStack() as stack:
            # One row may lie below another, as a VAE's mean does below its reconstruction.
            for edge, seed in zip(edges, seeds, strict=True):
                stack.enter_context(edge.node.register_prehook(partial(_force, edge.slot, seed)))
            return self._replay.differentiate([GradientEdge(*edge) for edge in edges], seeds)[0]


def penalty_gradient(replay: Replay, scale: float) -> Mapping[int, Tensor]:
    """The part of the gradient that passes through no row."""
    if not replay.has_penalty:
        return {}
    with ExitStack() as stack:
        for edge, _ in (*replay.rows, *replay.other_rows):
            hook = partial(_force, edge.slot, edge.filled(0))
            stack.enter_context(edge.node.register_prehook(hook))
        return replay.differentiate([replay.loss], [replay.loss.new_full((), scale)])[0]
