"""Assign the loss to the samples, so that the mean of ℓₙ is L."""

import math
from operator import or_

import torch
from torch import Tensor

from cockpit.capture.micro_batch import MicroBatch
from cockpit.capture.sample_losses import LossParts
from cockpit.engines.layout import possible_layouts
from cockpit.engines.plan import Plan
from cockpit.engines.samples import Samples


def sample_losses(samples: Samples, loss: float) -> Tensor | None:
    """ℓₙ in float64 on the CPU, or None if the loss code does not reveal them."""
    sizes = {batch: size for batch, size in samples.sizes.items() if size}
    shares = [_shares(batch, samples.plans[batch], size) for batch, size in sizes.items()]
    known = [share for share in shares if share is not None]
    if samples.ranks.merge("unknown losses", len(known) < len(shares), or_):
        return None
    joined = samples.ranks.joined("sample losses", torch.cat(known)) / samples.ranks.size
    return len(joined) * joined + (loss - joined.sum())


def _shares(batch: MicroBatch, plan: Plan, size: int) -> Tensor | None:
    """Each sample's part of the batch's loss."""
    parts = [_from_graph(part, plan, size) for part in batch.loss_parts or ()]
    known = [part for part in parts if part is not None]
    from_graph = torch.stack(known).sum(0) if known and len(known) == len(parts) else None
    given = batch.info.individual_losses
    layout = given is not None and next(possible_layouts(given.shape, size, plan.time_first), None)
    if given is None or not layout:
        return from_graph
    shares = layout.split(given.cpu().double(), size).flatten(1).sum(1)
    if shares.sum() == 0:
        return from_graph
    # Given losses may or may not hold the penalty, which is no part of the factor between them.
    if plan.has_penalty and not math.isclose(shares.mean(), batch.loss, rel_tol=1e-5):
        return from_graph
    return shares * (batch.loss / shares.sum())


def _from_graph(part: LossParts, plan: Plan, size: int) -> Tensor | None:
    shape = part.output_shape or part.chain.shape
    layout = next(possible_layouts(shape, size, plan.time_first), None)
    # Past an operation that the chain does not know, only a plain first axis can be trusted,
    # unless that operation is a layer inside a model that returns its own loss.
    certain = part.output_shape is not None or part.starts_at_layer
    if layout is None or not (certain or (shape[0] == size and not plan.time_first)):
        return None
    owners = part.chain.move(layout.spread(torch.arange(size, dtype=torch.int32), shape))
    if part.has_class_axis:
        first, last = owners.select(1, 0), owners.select(1, -1)
    else:
        flat = owners.reshape(*part.values.shape, -1)
        first, last = flat[..., 0], flat[..., -1]
    if not torch.equal(first, last):
        return None  # one number of the loss spans several samples
    values = part.values.cpu().double().flatten()
    return values.new_zeros(size).index_add_(0, first.flatten(), values)
