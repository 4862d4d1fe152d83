"""How the targets depend on a table of features: not at all, or on one of them entirely."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional as F

from cockpit.errors import Skip
from cockpit.text import counted

_FEWEST_ROWS, _MOST_LEVELS, _NARROW, _NEIGHBOURS = 10, 100, 256, 3


def explained_shares(
    features: Tensor, targets: Tensor, has_classes: bool, categorical: Sequence[bool]
) -> tuple[list[float], int]:
    """The share of the targets' variance that each feature explains alone, and the rows used."""
    is_known = targets.isfinite().all(1)
    features, targets = features[is_known], targets[is_known]
    if len(targets) < _FEWEST_ROWS:
        raise Skip(f"{counted(len(targets), 'row')} are too few to tell")
    # With one or two odd rows, some sparse feature matches them by chance.
    if (targets != targets.median(0).values).any(1).sum() < 3:
        raise Skip("the target hardly varies")
    shares = _squared_correlations(features, targets).tolist()
    levels, labels = targets[:, 0].unique(return_inverse=True)
    if has_classes and len(levels) <= _MOST_LEVELS:
        targets = F.one_hot(labels).double()
    if features.shape[1] <= _NARROW or any(categorical):
        for index, is_categorical in enumerate(categorical):
            if is_categorical or (has_classes and len(levels) > 2):
                by_level = _explained_by_levels(features[:, index], targets)
                shares[index] = by_level if is_categorical else max(by_level, shares[index])
    return shares, len(targets)


def _squared_correlations(features: Tensor, targets: Tensor) -> Tensor:
    """For each feature, on the rows where it is known, and averaged over the outputs."""
    known = features.isfinite()
    count = known.sum(0)[:, None]
    x = (features - features.where(known, 0).sum(0) / count.T).where(known, 0)
    y = targets[:, targets.std(0) > 0]
    y, mask = y - y.mean(0), known.T.double()
    spread = mask @ y.square() - (mask @ y).square() / count
    squares = (x.T @ y).square() / (x.square().sum(0)[:, None] * spread)
    is_telling = (count >= _FEWEST_ROWS) & (spread > 1e-9 * y.square().sum(0))
    return squares.where(is_telling, 0).nan_to_num(0, 0, 0).clamp(0, 1).mean(1)


def _explained_by_levels(feature: Tensor, targets: Tensor) -> float:
    levels, groups = feature.nan_to_num(torch.inf).unique(return_inverse=True)
    if len(levels) > min(_MOST_LEVELS, len(feature) / 5):  # An id explains anything.
        return 0.0
    centred = targets - targets.mean(0)
    sums = centred.new_zeros(len(levels), centred.shape[1]).index_add(0, groups, centred)
    return float((sums.square().sum(1) / groups.bincount()).sum() / centred.square().sum())


def is_window(features: Tensor) -> bool:
    """Whether each column is close to the one before it, as the steps of a series are."""
    if not 3 <= features.shape[1] <= _NARROW:
        return False
    return bool((torch.corrcoef(features.T).diagonal(1) > 0.8).all())


def distances(rows: Tensor, others: Tensor) -> Tensor:
    """In units of the others' columns, of which a nearly constant one does not count for more."""
    mean, spread = others.mean(0), others.std(0)
    scale = spread.clamp(min=0.3 * float(spread.median()) or 1e-12)
    scale = scale.where(spread > 0, 1)
    return torch.cdist((rows - mean) / scale, (others - mean) / scale)


def likeness(
    features: Tensor, targets: Tensor, asked: tuple[Tensor, Tensor] | None = None
) -> tuple[float, float]:
    """The correlation of an example's target with those of its nearest neighbours, and its error.

    Args:
        targets: With a column for each class, or each number.
        asked: The features and targets of other examples, whose neighbours are sought among these.
    """
    rows, own = asked or (features, targets)
    gaps = distances(rows, features)
    if asked is None:
        gaps.fill_diagonal_(torch.inf)
    nearest = gaps.topk(_NEIGHBOURS, largest=False).indices
    mean, variance = targets.mean(0), float(targets.var(0).sum())
    products = ((own - mean) * (targets[nearest].mean(1) - mean)).sum(1) / variance
    # Two examples are often each other's neighbours, which counts their pair twice.
    return float(products.mean()), float(products.std()) * (2 / len(rows)) ** 0.5
