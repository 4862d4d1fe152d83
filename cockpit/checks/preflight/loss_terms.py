"""Recognise the loss, to know what a constant prediction and a perfect one would score."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from cockpit.checks.preflight.layout import main_tensor
from cockpit.checks.preflight.subject import Subject, Trial

_KINDS: dict[Callable[..., Tensor], str] = {
    F.cross_entropy: "classes",
    F.nll_loss: "classes",
    F.binary_cross_entropy: "binary",
    F.binary_cross_entropy_with_logits: "binary",
    F.mse_loss: "values",
    F.l1_loss: "values",
    F.smooth_l1_loss: "values",
    F.huber_loss: "values",
}
_TINY = 1e-12


@dataclass(frozen=True)
class Term:
    """One call of a loss function on one batch.

    Attributes:
        kind: What it scores: "classes", "binary" labels or "values".
        shape: That of the prediction.
        size: The prediction's root mean square.
        is_whole: Whether the user's loss is this and nothing else.
    """

    function: Callable[..., Tensor]
    kind: str
    shape: torch.Size
    size: float
    target: Tensor
    options: dict[str, Any]
    value: float
    is_whole: bool

    @property
    def classes(self) -> int:
        return self.shape[min(1, len(self.shape) - 1)] if self.kind == "classes" else 2

    def perfect(self) -> float:
        """The lowest value there is: above zero for soft or smoothed labels."""
        if self.kind == "values":
            return 0.0
        if self.kind == "binary":
            return self._score(self._with_pos_weight(self.target))
        if not (self.target.is_floating_point() or self.options.get("label_smoothing")):
            return 0.0
        shares = self.target
        if not shares.is_floating_point():
            shares = torch.zeros(self.shape, device=shares.device)
            shares.scatter_(1, self.target.clamp(0, self.classes - 1).unsqueeze(1), 1.0)
        return self._score(self._weighted(shares))

    def constant(self, terms: Sequence["Term"], *, everywhere: bool = False) -> float:
        """The value for the one prediction that suits the targets of all the `terms` best.

        With `everywhere`, it is one number for all outputs.
        """
        if self.kind == "classes":
            counts = torch.stack([term._class_counts() for term in terms]).sum(0)
            shares = (counts / counts.sum()).view(1, -1, *[1] * (len(self.shape) - 2))
            return self._score(self._weighted(shares).expand(self.shape))
        targets = [torch.atleast_1d(term.target) for term in terms]
        if everywhere or any(target.shape[1:] != targets[0].shape[1:] for target in targets):
            targets = [target.flatten() for target in targets]
        pooled = torch.cat(targets)
        centre = pooled.median(0).values if self.function is F.l1_loss else pooled.mean(0)
        prediction = centre.expand(self.target.shape)
        return self._score(self._with_pos_weight(prediction))

    def _class_counts(self) -> Tensor:
        if self.target.is_floating_point():
            return self.target.transpose(0, 1).flatten(1).sum(1)
        labels = self.target[self.target != self.options.get("ignore_index", -100)]
        return torch.bincount(labels, minlength=self.classes).float()

    def _weighted(self, shares: Tensor) -> Tensor:
        smoothing = self.options.get("label_smoothing", 0.0)
        shares = (1 - smoothing) * shares + smoothing / self.classes
        if (weight := self.options.get("weight")) is not None:
            shares = shares * weight.view(1, -1, *[1] * (shares.ndim - 2))
        return shares / shares.sum(1, keepdim=True).clamp_min(_TINY)

    def _with_pos_weight(self, shares: Tensor) -> Tensor:
        weight = self.options.get("pos_weight")
        return shares if weight is None else weight * shares / (weight * shares + 1 - shares)

    def _score(self, prediction: Tensor) -> float:
        if self.kind == "classes":
            prediction = prediction.clamp_min(_TINY).log()
        elif self.function is F.binary_cross_entropy_with_logits:
            prediction = prediction.clamp_min(_TINY).log() - (1 - prediction).clamp_min(_TINY).log()
        return float(self.function(prediction, self.target, **self.options).mean())


class _Listener(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.calls: list[tuple[Any, Tensor, Tensor, dict[str, Any], float]] = []

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        if func in _KINDS and len(args) == 2:
            output, target = args
            if _KINDS[func] == "values" and target.requires_grad and not output.requires_grad:
                output, target = target, output
            self.calls.append((func, output, target, kwargs or {}, result.mean().item()))
        return result


def loss_and_term(subject: Subject, trial: Trial, batch: Any) -> tuple[float, Term | None]:
    """The loss, and the largest part of it that is understood."""
    prepared = trial.prepared(batch)
    with _Listener() as listener:
        output = trial.predict(prepared)
        loss = trial.score(output, prepared).item()
    calls = listener.calls or _written_by_hand(subject, output, prepared, loss)
    if not calls:
        return loss, None
    function, prediction, target, options, value = max(calls, key=lambda call: call[-1])
    kind = _KINDS.get(function, "values")
    options = {name: _exact(v) if isinstance(v, Tensor) else v for name, v in options.items()}
    target = _exact(target) if kind == "classes" else target.detach().float()
    size = prediction.detach().float().square().mean().sqrt().item()
    is_whole = _agree(value, loss)
    return loss, Term(function, kind, prediction.shape, size, target, options, value, is_whole)


def _written_by_hand(
    subject: Subject, output: Any, prepared: Any, loss: float
) -> list[tuple[Any, Tensor, Tensor, dict[str, Any], float]]:
    """A known function that gives the same number as the user's own code."""
    layout = subject.layout
    targets = layout.target_tensors(prepared) or layout.input_tensors(prepared)
    prediction, target = main_tensor(output).detach(), next(iter(targets.values()), None)
    candidates: list[Any] = []
    if target is not None and target.is_floating_point() and target.numel() == prediction.numel():
        prediction = prediction.reshape(target.shape)
        candidates = [F.mse_loss, F.l1_loss, F.binary_cross_entropy_with_logits]
    elif target is not None and _are_labels(target, prediction):
        prediction, target = prediction.flatten(0, -2), target.flatten()
        candidates = [F.cross_entropy, F.nll_loss]
    for function in candidates:
        for options in ({"reduction": "mean"}, {"reduction": "sum"}):
            if target is not None and _agree(function(prediction, target, **options).item(), loss):
                return [(function, prediction, target, options, loss)]
    return []


def _are_labels(target: Tensor, prediction: Tensor) -> bool:
    if target.dtype != torch.long or not target.ndim or target.shape != prediction.shape[:-1]:
        return False
    return bool(0 <= target.min() <= target.max() < prediction.shape[-1])


def _exact(tensor: Tensor) -> Tensor:
    return tensor.detach().float() if tensor.is_floating_point() else tensor


def _agree(one: float, other: float) -> bool:
    return abs(one - other) <= 1e-5 * abs(other)
