"""The `autograd` engine: backward passes that weigh each sample. Slow, and right for any model."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from itertools import islice
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge

from cockpit import limits
from cockpit.capture.graph import Edge, Node
from cockpit.capture.replay import Replay
from cockpit.capture.sync_norm import OF_THE_BATCH
from cockpit.engines.blocks import Block, Dense, chunks
from cockpit.engines.layout import Layout
from cockpit.threads import replaced

WeightedPass = Callable[[Tensor], dict[int, Tensor]]
BATCH_NORMS = ("NativeBatchNormBackward0", "CudnnBatchNormBackward0", "MiopenBatchNormBackward0")


def uses_batch_statistics(node: Node) -> bool:
    return node.name() == OF_THE_BATCH or (node.name() in BATCH_NORMS and node._saved_training)


def _forced(replay: Replay, edges: Iterable[Edge], seeds: Iterable[Tensor]) -> ExitStack:
    """Inside, the gradient at each edge is its seed, whatever arrives there."""

    def force(slot: int, seed: Tensor, gradients: tuple[Any, ...]) -> tuple[Any, ...]:
        return (*gradients[:slot], seed, *gradients[slot + 1 :])

    stack = ExitStack()
    for edge, seed in zip(edges, seeds, strict=True):
        stack.enter_context(replay.before(edge.node, partial(force, edge.slot, seed)))
    return stack


def weigh_rows(
    replay: Replay, layouts: Sequence[Layout], weights: Tensor, tensors: Sequence[Tensor]
) -> list[Tensor]:
    """A tensor for each row, with each sample's part times its weight."""
    triples = zip(tensors, replay.rows, layouts, strict=True)
    return [at.weigh(t.reshape(row.shape), weights).reshape(t.shape) for t, row, at in triples]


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
        return self._run(self._seeds, filter(uses_batch_statistics, self._replay.nodes), self._keep)

    def weighted(
        self, weights: Tensor, rows: Sequence[Layout], norm_layout: Callable[[Node], Layout | None]
    ) -> dict[int, Tensor]:
        """Σ wₙ · (the share of sample n). `whole` must have run if there are BatchNorms."""

        def restore(node: Node, inputs: tuple[Any, ...], _: Any) -> tuple[Any, ...] | None:
            layout, whole = norm_layout(node), self._below_norms[node]
            if layout is None or whole is None or inputs[0] is None:
                return None
            return (layout.weigh(whole, weights), *inputs[1:])

        seeds = weigh_rows(self._replay, rows, weights, self._seeds)
        return self._run(seeds, self._below_norms, restore)

    def _keep(self, node: Node, inputs: tuple[Any, ...], _: Any) -> None:
        self._below_norms[node] = inputs[0]

    def _run(self, seeds: Sequence[Tensor], norms: Iterable[Node], hook: Any) -> dict[int, Tensor]:
        edges = [row.edge for row in self._replay.rows]
        # One row may lie below another, as a VAE's mean does below its reconstruction.
        with _forced(self._replay, edges, seeds) as stack:
            for node in norms:
                stack.enter_context(self._replay.after(node, partial(hook, node)))
            return self._replay.differentiate([GradientEdge(*edge) for edge in edges], seeds)[0]


def penalty_gradient(replay: Replay, scale: float) -> Mapping[int, Tensor]:
    """The part of the gradient that passes through no row."""
    if not replay.has_penalty:
        return {}
    edges = [row.edge for row in replay.rows]
    with _forced(replay, edges, (edge.filled(0) for edge in edges)):
        return replay.differentiate([replay.loss], [replay.loss.new_full((), scale)])[0]


def weighted_passes(
    replay: Replay, rows: Sequence[Layout], norms: dict[int, Layout]
) -> WeightedPass:
    """A function from sample weights w to Σ wₙ · (the share of sample n)."""
    passes = RowPasses(replay, replay.row_gradients)
    by_node = {replay.nodes[place]: layout for place, layout in norms.items()}
    if norms:
        passes.whole()
    return lambda weights: passes.weighted(weights, rows, by_node.get)


def sample_shares(
    replay: Replay,
    rows: Sequence[Layout],
    norms: dict[int, Layout],
    members: Tensor,
    wanted: list[int],
) -> Iterator[tuple[int, slice, Block | None]]:
    """One backward pass per sample, for the parameters that are wanted.

    `members` has the rows of each sample, shape (samples, rows of one).
    """
    size, everyone = len(members), torch.arange(members.numel(), device="cpu")
    is_whole = size == 1 and not (replay.has_penalty or replay.batch.focus or replay.is_lean)
    passes: WeightedPass = (
        (lambda _: dict(replay.gradient)) if is_whole else weighted_passes(replay, rows, norms)
    )
    runs = list(chunks(size, sum(replay.weights[parameter].numel() for parameter in wanted)))
    samples = limits.paced(members, size)
    for run in runs:
        with replaced(replay, "active", sorted(wanted)):
            found = [
                passes(torch.isin(everyone, own)) for own in islice(samples, run.stop - run.start)
            ]
        for parameter in wanted:
            some = [gradients.pop(parameter) for gradients in found if parameter in gradients]
            yield parameter, run, Dense(torch.stack(some)) if some else None
