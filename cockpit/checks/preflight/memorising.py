"""A model that cannot learn a few examples by heart has a bug, whatever the hyperparameters."""

import math
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn

from cockpit.capture.criteria import Criterion
from cockpit.capture.graph import leaves_of
from cockpit.capture.trees import map_tensors, tensors_in
from cockpit.checks.preflight.baseline import constant_loss, is_whole, loss_and_term
from cockpit.checks.preflight.result import Result, add_finding
from cockpit.checks.preflight.sample import rows_first
from cockpit.checks.preflight.subject import Subject, Trial
from cockpit.errors import Skip
from cockpit.internals import Dropout
from cockpit.randomness import randomness_kept
from cockpit.text import counted, number

# Rates and steps. The long run is for a narrow network, which the faster rates kill.
_ATTEMPTS = ((3e-3, 200), (3e-2, 200), (3e-4, 200), (3e-1, 200), (3e-3, 1000))
# Shares of the way from a constant prediction's loss down to a perfect one's that are left.
_MEMORISED = 0.1
_STUCK_ON_LABELS, _STUCK_ON_VALUES = 0.25, 0.4
# A model that predicts each token or pixel from a small context cannot tell all of them apart.
_STUCK_AT_EACH_POSITION = 0.9
_MOST_ROWS, _FEWEST_ROWS = 16, 2
_CHOSEN_FROM = 128
_FIX = (
    "Check that the output depends on the input and can reach the targets: look for a last "
    "activation with too small a range, a reduction over the wrong axis, or a bottleneck."
)


def check_memorising(
    model: nn.Module,
    lossfunc: Callable[..., Any] | None,
    train_loader: Iterable[Any],
    *,
    max_seconds: float | None = 120,
) -> Result:
    """Train a copy on up to 16 examples, with Adam at four rates and without dropout.

    The arguments are those of `preflight`.

    Returns:
        A result whose `values` hold `rows`, `initial_loss` and `final_loss`.
    """
    subject = Subject(model, lossfunc, train_loader, max_seconds=max_seconds)
    return subject.run(Result("memorising"), memorising, False, 1.0)


def memorising(subject: Subject, learns_nothing: bool, time_share: float, result: Result) -> None:
    is_late = subject.timer(time_share)
    batch, rows, is_small = _small_batch(subject, learns_nothing)
    with subject.trial() as trial:
        start, term = loss_and_term(_without_dropout(trial), batch)
    if not math.isfinite(start):
        raise Skip("the loss is not finite")
    is_known = term is not None and is_whole(term, start)
    floor, top, stuck = 0.0, start, 1.0
    if term is not None and is_known:
        is_dense = len(term.shape) > 2 or (term.kind == "classes" and term.shape[0] > rows)
        stuck = _STUCK_ON_LABELS if term.kind in ("classes", "binary") else _STUCK_ON_VALUES
        stuck = _STUCK_AT_EACH_POSITION if is_dense else stuck
        floor, top = term.floor, constant_loss([term], everywhere=is_dense)
        if not top - floor > 1e-6 * abs(top):
            raise Skip("all the examples of the batch have the same target")
    goal = floor + _MEMORISED * (top - floor) if top > 0 else -math.inf
    lowest = in_sight = start
    for rate, steps in _ATTEMPTS if is_known else _ATTEMPTS[:-1]:
        if lowest > goal and not is_late():
            losses = [start, *_losses(subject, batch, rate, steps, goal, is_late)]
            if (low := min(losses)) < lowest:
                # Where it would get in twice as many steps again, at the pace of the last quarter.
                lowest, in_sight = low, low - 8 * (min(losses[: 1 + 3 * len(losses) // 4]) - low)
    result.values = {"rows": rows, "initial_loss": start, "final_loss": lowest}
    result.summary = f"on {counted(rows, 'example')} the loss goes from {number(start)} to "
    result.summary += number(lowest)
    if lowest <= goal:
        return
    if is_late():
        raise Skip(f"{result.summary}, and max_seconds ended the attempt")
    has_moved = start - lowest > 0.01 * abs(start)
    if not is_known and has_moved:
        raise Skip(f"{result.summary}, and the lowest value that it can take is not known")
    is_stuck = not is_known or (is_small and in_sight > floor + stuck * (top - floor))
    if not is_stuck:
        result.summary += ", which is neither memorised nor clearly stuck"
        result.skipped = True
    message = (
        f"Trained on {counted(rows, 'example')} alone, at four rates, a copy gets no lower than a "
        f"loss of {number(lowest)}."
    )
    if is_known:
        result.values |= {"perfect_loss": floor, "baseline_loss": top}
        message += f" A constant prediction gets {number(top)}, a perfect one {number(floor)}."
    add_finding(result, "cannot_overfit", "warning" if is_stuck else "info", None, message, _FIX)


def _losses(
    subject: Subject, batch: Any, rate: float, steps: int, goal: float, is_late: Callable[[], bool]
) -> list[float]:
    losses: list[float] = []
    with subject.trial() as trial:
        _without_dropout(trial)
        optimizer = None
        for _ in range(steps):
            torch.clear_autocast_cache()
            try:
                # With the same noise at every step, a VAE or a denoiser has one task to learn.
                with randomness_kept([subject.device] if subject.device else []):
                    loss = trial.loss(batch)
            except (RuntimeError, ValueError):
                if optimizer is None:
                    raise
                break  # It has diverged.
            if not math.isfinite(value := loss.item()):
                break
            losses.append(value)
            if value <= goal or is_late() or not loss.requires_grad:
                break
            if optimizer is None:
                if not (weights := leaves_of(loss)):
                    break
                optimizer = _Adam(weights, rate)
            loss.backward()
            optimizer.step()
    return losses


class _Adam:
    """Adam on float32 copies, since in half precision it divides by zero or rounds steps away."""

    def __init__(self, weights: list[Tensor], rate: float) -> None:
        self._weights = weights
        self._exact = [w.detach().float() if w.element_size() < 4 else w.detach() for w in weights]
        self._adam = torch.optim.Adam(self._exact, rate, betas=(0.9, 0.99), foreach=True)

    def step(self) -> None:
        for weight, exact in zip(self._weights, self._exact, strict=True):
            exact.grad = None if weight.grad is None else weight.grad.to_dense().to(exact.dtype)
            weight.grad = None
        self._adam.step()
        for weight, exact in zip(self._weights, self._exact, strict=True):
            if weight.dtype != exact.dtype:
                weight.detach().copy_(exact)


def _without_dropout(trial: Trial) -> Trial:
    for module in trial.model.modules():
        if isinstance(module, (Dropout, nn.MultiheadAttention)) and getattr(module, "p", 0) < 1:
            module.eval()
    return trial


def _small_batch(subject: Subject, learns_nothing: bool) -> tuple[Any, int, bool]:
    """A few examples that differ, and that any sound model of this size can learn by heart.

    Returns them, their number, and False for a whole batch that could not be cut. A classifier
    that `learns_nothing` gets no allowance for its size.
    """
    batch, axis = subject.usable_batches[0], subject.train.batch_axis(subject.layout) or 0
    with subject.trial() as trial:
        term = loss_and_term(trial, batch)[1]
        weights = sum(leaf.numel() for leaf in leaves_of(trial.loss(batch)))
    inputs = _inputs(subject, batch, axis)
    size = len(inputs[0]) if inputs else 1
    if not inputs or any(len(tensor) != size for tensor in inputs):  # Such as a graph's edges.
        return batch, size, False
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
        return batch, size, size <= rows
    return small, len(chosen), True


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
