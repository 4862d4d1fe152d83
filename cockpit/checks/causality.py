"""Where labels are tokens of the input, a prediction sees all before its label, and no more."""

from typing import Any

import torch
from torch import Tensor

from cockpit.checks.experiments import Experiments, differ, difference, spread_of
from cockpit.checks.sequences import Alignment, batch_first
from cockpit.errors import Skip

_MOST_STATE_LAYERS = 8


def sight(
    experiments: Experiments, place: int, aligned: Alignment, counted: Tensor
) -> dict[str, Any] | None:
    """Change the input from one position on, and find the first prediction that moves.

    Args:
        place: That of the tensor that the labels line up with, among those of the batch.
        counted: For each position of the output, whether the loss scores it.

    Returns:
        None if the model does not read that tensor, as when it is given its targets. Else the
        `offset`, and how far `ahead` of itself a position sees, which is 0 in a causal model.
    """
    layout, offset, source = aligned.layout, aligned.offset, experiments.tensors[place]
    axis = aligned.time_axis if source.ndim > 1 else 0
    length, counted = source.shape[axis], layout.by_position(counted)[..., 0]
    # The prediction of the first changed token must count, and so have a prompt behind it.
    starts = range(max(offset, 0) + 1, min(length, layout.length) - 1)
    if not starts:
        raise Skip("the sequences are too short")
    scored = {start: int(counted[:, start - offset].sum()) for start in starts}
    # At the edge of a block of 2, 3, 4 or 8 tokens, a model that mixes each would pass for causal.
    inside = [s for s in starts if s % 2 and s % 3 and 2 * scored[s] > max(scored.values())]
    start = max(inside or starts, key=lambda c: (scored[c], -abs(2 * c - length)))
    end, order = start + max(1, (length - start) // 2), torch.arange(length, device="cpu")
    order[start:end] -= 1

    def edit(at: int, tensor: Tensor) -> Tensor:
        return tensor.index_select(axis, order.to(tensor.device)) if at == place else tensor

    if experiments.plain.numel() % (layout.rows * layout.length):
        raise Skip("the output has no entry for each position")
    before, after = map(layout.by_position, (experiments.plain, experiments.run(edit)))
    spread = spread_of(before[0] if layout.rows == 1 else before[:, start:end].flatten(0, 1))
    moved = experiments.moved(difference(after, before), spread)
    # Padding that is masked whole may attend to anything.
    moved[:, :start] &= counted[:, :start]
    places = moved[counted[:, start - offset]].any(0).nonzero()
    if not len(places):
        return None
    found = {"offset": offset, "ahead": start - int(places[0]), "context": int(places[-1]) >= end}
    if offset == 0 <= found["ahead"] and _masks_them_itself(experiments, place, axis, counted):
        return None
    if found["ahead"] < max(offset, 1):
        return found | {"where": None, "bottleneck": False}

    def earlier(tensor: Tensor) -> Tensor | None:
        sizes = (length, layout.length)
        dims = [d for d in (axis, 1, 0, 2) if d < tensor.ndim and tensor.shape[d] in sizes]
        return tensor.narrow(dims[0], 0, start) if dims else None

    def summary(tensor: Tensor) -> Tensor | None:
        is_state = tensor.ndim == 3 and len(tensor) <= _MOST_STATE_LAYERS
        rows = tensor.shape[-2] if tensor.ndim == 2 or is_state else None
        is_one_a_row = rows == layout.rows and tensor.shape[-1] not in (length, layout.length)
        return tensor if is_one_a_row and tensor.is_floating_point() else None

    origin = experiments.origin(edit, earlier)
    # An autoencoder hands its decoder a code for the whole sequence.
    calls = experiments.traces(edit, summary)
    pairs = (zip([a.first, *a.others], [b.first, *b.others], strict=False) for a, b in calls)
    has_code = any(differ(*pair) for some in pairs for pair in some)
    return found | {"where": origin and (origin.name or None), "bottleneck": has_code}


def _masks_them_itself(experiments: Experiments, place: int, axis: int, counted: Tensor) -> bool:
    """Whether the tokens that are scored have no effect at all."""
    source, scored = experiments.tensors[place], batch_first(counted, axis)
    if scored.shape != source.shape:
        return False

    def edit(at: int, tensor: Tensor) -> Tensor:
        return (
            tensor.roll(1, axis).where(scored.to(tensor.device), tensor) if at == place else tensor
        )

    return torch.equal(experiments.run(edit), experiments.plain)
