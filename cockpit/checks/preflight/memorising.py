"""A model that cannot learn a few examples by heart has a bug, whatever the hyperparameters."""

import math
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.dropout import _DropoutNd

from cockpit.capture.graph import leaves_of
from cockpit.checks.preflight.loss_terms import constant_loss, is_whole, loss_and_term
from cockpit.checks.preflight.result import Result, attempt
from cockpit.checks.preflight.small_batch import small_batch
from cockpit.checks.preflight.subject import Subject, Trial
from cockpit.diagnosis.finding import Finding
from cockpit.errors import Skip
from cockpit.randomness import randomness_kept
from cockpit.text import counted, number

# Rates and steps. The long run is for a narrow network, which the faster rates kill.
_ATTEMPTS = ((3e-3, 200), (3e-2, 200), (3e-4, 200), (3e-1, 200), (3e-3, 1000))
# Shares of the way from a constant prediction's loss down to a perfect one's that are left.
_MEMORISED = 0.1
_STUCK_ON_LABELS, _STUCK_ON_VALUES = 0.25, 0.4
# A model that predicts each token or pixel from a small context cannot tell all of them apart.
_STUCK_AT_EACH_POSITION = 0.9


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
    return attempt(Result("memorising"), partial(memorising, subject, False, 1.0), subject)


def memorising(subject: Subject, learns_nothing: bool, time_share: float, result: Result) -> None:
    is_late = subject.timer(time_share)
    batch, rows, is_small = small_batch(subject, learns_nothing)
    with subject.trial() as trial:
        start, term = loss_and_term(subject, _without_dropout(trial), batch)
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
    result.findings.append(_finding(result, is_stuck, (floor, top) if is_known else None))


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
        if isinstance(module, (_DropoutNd, nn.MultiheadAttention)) and getattr(module, "p", 0) < 1:
            module.eval()
    return trial


def _finding(result: Result, is_stuck: bool, bounds: tuple[float, float] | None) -> Finding:
    values = result.values
    message = (
        f"Trained on {counted(values['rows'], 'example')} alone, at four rates, a copy gets no "
        f"lower than a loss of {number(values['final_loss'])}."
    )
    if bounds is not None:
        values |= {"perfect_loss": bounds[0], "baseline_loss": bounds[1]}
        message += f" A constant prediction gets {number(bounds[1])}, a perfect one "
        message += f"{number(bounds[0])}."
    return Finding(
        "cannot_overfit",
        "warning" if is_stuck else "info",
        message=message,
        evidence=dict(values),
        fix="Check that the output depends on the input and can reach the targets: look for a last "
        "activation with too small a range, a reduction over the wrong axis, or a bottleneck.",
    )
