"""A few examples that differ, and that any sound model of this size can learn by heart."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from cockpit.capture.criteria import Criterion
from cockpit.capture.graph import leaves_of
from cockpit.capture.trees import map_tensors, tensors_in
from cockpit.checks.preflight.loss_terms import loss_and_term
from cockpit.checks.preflight.sample import rows_first
from cockpit.checks.preflight.subject import Subject

_MOST_ROWS, _FEWEST_ROWS = 16, 2
_CHOSEN_FROM = 128


class SmallBatch(NamedTuple):
    """`is_small` is False for a whole batch that could not be cut."""

    batch: Any
    rows: int
    is_small: bool


def small_batch(subject: Subject, learns_nothing: bool) -> SmallBatch:
    """A classifier that `learns_nothing` gets no allowance for its size."""
    batch, axis = subject.usable_batches[0], subject.train.batch_axis(subject.layout) or 0
    with subject.trial() as trial:
        term = loss_and_term(subject, trial, batch)[1]
        weights = sum(leaf.numel() for leaf in leaves_of(trial.loss(batch)))
    inputs = _inputs(subject, batch, axis)
    size = len(inputs[0]) if inputs else 1
    if not inputs or any(len(tensor) != size for tensor in inputs):  # Such as a graph's edges.
        return SmallBatch(batch, size, False)
    is_all_trained = all(weight.requires_grad for weight in subject.model.parameters())
    is_one_label = term is not None and term.kind == "classes" and term.target.shape == (size,)
    # A classifier that is too narrow for its input is a fault. A small head on a backbone is not.
    rows = _rows_within_capacity(term, inputs, None if is_one_label and is_all_trained else weights)
    if learns_nothing and term is not None and term.kind in ("classes", "binary"):
        rows = _MOST_ROWS if term.target.numel() == size else rows
    pool = _merged(subject.usable_batches[: 1 + _CHOSEN_FROM // size], size, axis)
    chosen = _varied_rows(subject, pool, axis, rows)
    pooled = len(_inputs(subject, pool, axis)[0])

    def cut(tensor: Tensor) -> Tensor:
        dim = _row_axis(tensor, pooled, axis)
        return tensor if dim is None else tensor.index_select(dim, chosen.to(tensor.device))

    small = map_tensors(pool, cut)
    try:
        with subject.trial() as trial:
            trial.loss(small)
    except Exception:
        return SmallBatch(batch, size, size <= rows)
    return SmallBatch(small, len(chosen), True)


def _inputs(subject: Subject, batch: Any, axis: int) -> list[Tensor]:
    return [rows_first(t, axis) for t in subject.layout.input_tensors(batch).values() if t.ndim]


def _row_axis(tensor: Tensor, size: int, axis: int) -> int | None:
    dim = axis if tensor.ndim > 1 else 0
    return dim if tensor.ndim and tensor.shape[dim] == size else None


def _merged(batches: list[Any], size: int, axis: int) -> Any:
    """One batch of all those that have the shapes of the first."""
    shapes = [tensor.shape for tensor in tensors_in(batches[0])]
    alike = [ts for ts in map(tensors_in, batches) if [tensor.shape for tensor in ts] == shapes]
    columns = zip(*alike, strict=True)

    def join(tensor: Tensor) -> Tensor:
        parts, dim = next(columns), _row_axis(tensor, size, axis)
        return tensor if dim is None else torch.cat(parts, dim)

    return map_tensors(batches[0], join)


def _varied_rows(subject: Subject, pool: Any, axis: int, count: int) -> Tensor:
    """Spread over the range of the targets, with no input twice, since its labels may clash."""
    inputs = _inputs(subject, pool, axis)
    size = len(inputs[0])
    flat = torch.cat([tensor.reshape(size, -1).double().cpu() for tensor in inputs], 1)
    prints = (flat @ torch.arange(flat.shape[1]).double().cos()).tolist()
    rows = torch.tensor(sorted({value: row for row, value in enumerate(prints)}.values()))
    if len(rows) < _FEWEST_ROWS:
        rows = torch.arange(size)
    for target in subject.layout.target_tensors(pool).values():
        if _row_axis(target, size, axis) is not None:
            sums = rows_first(target, axis).reshape(size, -1).double().sum(1).cpu()
            rows = rows[sums[rows].argsort(stable=True)]
    return rows[torch.linspace(0, len(rows) - 1, min(count, len(rows))).round().long()]


def _rows_within_capacity(term: Criterion | None, inputs: list[Tensor], weights: int | None) -> int:
    """A line fits two points, and a bottleneck of width one reconstructs two images."""
    if term is None:
        return _MOST_ROWS
    size = len(inputs[0])
    outputs = max(term.shape.numel() // size, 1)
    if term.kind != "classes" and outputs > 1:
        return _FEWEST_ROWS
    features = sum(tensor.numel() // size for tensor in inputs)
    fitted = _MOST_ROWS if weights is None else weights // (2 * outputs)
    return max(min(_MOST_ROWS, features, fitted), _FEWEST_ROWS)
