"""The loss of a batch, and the part of it whose baseline is known."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from cockpit.capture.criteria import Criterion, best_constant
from cockpit.capture.criteria_reader import criteria
from cockpit.capture.graph import Edge, edge_of, operand
from cockpit.checks.preflight.layout import main_tensor
from cockpit.checks.preflight.subject import Subject, Trial


class _Operands(TorchFunctionMode):
    """Keeps what goes into a subtraction, since the graph does not."""

    def __init__(self) -> None:
        super().__init__()
        self._values: dict[Edge, Tensor] = {}

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if getattr(func, "__name__", "").strip("_") in (
            "sub",
            "rsub",
            "l1_loss",
            "smooth_l1_loss",
            "mse_loss",
        ):
            results = (t for t in args if isinstance(t, Tensor) and t.grad_fn is not None)
            self._values |= {edge_of(tensor): tensor.detach().clone() for tensor in results}
        return func(*args, **(kwargs or {}))

    def value_at(self, edge: Edge) -> Tensor | None:
        """Autocast converts an operand only after it was seen here."""
        is_cast = edge not in self._values and edge.node.name() == "ToCopyBackward0"
        return self._values.get(operand(edge.node, 0) if is_cast else edge)


def loss_and_term(subject: Subject, trial: Trial, batch: Any) -> tuple[float, Criterion | None]:
    """The loss, and the largest part of it that is understood."""
    prepared = trial.prepared(batch)
    with _Operands() as operands:
        output = trial.predict(prepared)
        loss = trial.score(output, prepared)
    value, term = loss.item(), _largest_term(loss, operands)
    if term is None:
        # A loss that is written out, or fused, is known by giving the same number as PyTorch's.
        with _Operands() as operands:
            same = next(
                (c for c in _candidates(subject, output, prepared) if _agree(c.item(), value)), None
            )
        term = None if same is None else _largest_term(same, operands)
    return value, term


def is_whole(term: Criterion, loss: float) -> bool:
    """Whether the user's loss is this term and nothing else."""
    return abs(term.value - loss) <= max(1e-5, 2 * term.epsilon) * abs(loss)


def constant_loss(terms: Sequence[Criterion], *, everywhere: bool = False) -> float:
    """The mean loss of the one prediction that suits all their targets best.

    With `everywhere`, it is one number for all outputs.
    """
    shapes = {term.shape[1:] for term in terms}
    best, _ = best_constant(terms, () if everywhere or len(shapes) > 1 else shapes.pop())
    return sum(term.score(best) for term in terms) / len(terms)


def _largest_term(loss: Tensor, operands: _Operands) -> Criterion | None:
    found = criteria([edge_of(loss)], operands.value_at) if loss.requires_grad else []
    return max((term for term in found if term.is_known), key=lambda t: t.value, default=None)


def _candidates(subject: Subject, output: Any, prepared: Any) -> Iterator[Tensor]:
    layout = subject.layout
    targets = layout.target_tensors(prepared) or layout.input_tensors(prepared)
    if (target := next(iter(targets.values()), None)) is None:
        return
    prediction = main_tensor(output).detach()
    functions: list[Callable[..., Tensor]] = []
    if target.is_floating_point() and target.numel() == prediction.numel():
        prediction = prediction.reshape(target.shape)
        functions = [F.mse_loss, F.l1_loss, F.binary_cross_entropy_with_logits]
    elif _are_labels(target, prediction):
        prediction, target = prediction.flatten(0, -2), target.flatten()
        functions = [F.cross_entropy, F.nll_loss]
    for function in functions if prediction.is_floating_point() else ():
        for reduction in ("mean", "sum"):
            yield function(prediction.requires_grad_().clone(), target, reduction=reduction)


def _are_labels(target: Tensor, prediction: Tensor) -> bool:
    if target.dtype != torch.long or not target.ndim or target.shape != prediction.shape[:-1]:
        return False
    return bool(0 <= target.min() <= target.max() < prediction.shape[-1])


def _agree(one: float, other: float) -> bool:
    return abs(one - other) <= 1e-5 * abs(other)
