"""The `autograd` engine: one backward pass per sample. Slow, and right for any model."""

from collections.abc import Callable, Collection, Iterator

import torch
from torch import Tensor

from cockpit.capture.replay import Replay
from cockpit.engines.blocks import Block, Dense
from cockpit.engines.plan import Plan
from cockpit.engines.row_passes import RowPasses
from cockpit.threads import replaced

WeightedPass = Callable[[Tensor], dict[int, Tensor]]


def weighted_passes(replay: Replay, plan: Plan) -> WeightedPass:
    """A function from sample weights w to Σ wₙ · (the share of sample n)."""
    passes = RowPasses(replay, replay.row_gradients)
    norms = {replay.nodes[place]: layout for place, layout in plan.norms.items()}
    if norms:
        passes.whole()
    return lambda weights: passes.weighted(weights, plan.row_layouts, norms.get)


def sample_shares(
    replay: Replay, plan: Plan, batch_size: int, parameters: Collection[int]
) -> Iterator[tuple[int, slice, Block | None]]:
    whole_is_the_share = batch_size == 1 and not (replay.has_penalty or replay.other_rows)
    passes = (lambda _: replay.gradient) if whole_is_the_share else weighted_passes(replay, plan)
    for sample in range(batch_size):
        with replaced(replay, "active", sorted(parameters)):
            found = passes(torch.arange(batch_size) == sample)
        for parameter in parameters:
            block = Dense(found[parameter][None]) if parameter in found else None
            yield parameter, slice(sample, sample + 1), block
