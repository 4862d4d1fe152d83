"""The loss before training, its known term, and the loss of a model that ignores its input."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from statistics import fmean
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from cockpit.capture.criteria import Criterion, ElementCriterion, best_constant, criteria
from cockpit.capture.graph import Edge, edge_of, operand
from cockpit.checks.experiments import main_tensor
from cockpit.checks.moments import moments
from cockpit.checks.preflight.layout import BatchLayout
from cockpit.checks.preflight.result import Result
from cockpit.checks.preflight.subject import Subject, Trial
from cockpit.diagnosis.finding import Finding
from cockpit.errors import Skip
from cockpit.text import number

_BATCHES = 16
_TIME_SHARE = 0.05
# In multiples of the loss of an even guess. Tied embeddings of unit variance reach 20, and train.
_WORTH_KNOWING, _FAR_TOO_SURE = 3, 30
_FAR_TOO_LARGE = 100
_FIX = "Start from smaller weights, above all in the last layer."
_SUBTRACTIONS = ("sub", "rsub", "l1_loss", "smooth_l1_loss", "mse_loss")
_NAMES = {"classes": "cross_entropy", "binary": "binary_cross_entropy"}
_GUESSES = {"classes": "the class frequencies", "binary": "the share of positives"}


def check_baseline(
    model: nn.Module, lossfunc: Callable[..., Any] | None, train_loader: Iterable[Any]
) -> Result:
    """Measure the initial loss, and the loss that training has to beat.

    That is the loss of the best constant prediction: the labels' entropy under cross-entropy, and
    the target's variance under squared error. The arguments are those of `preflight`.

    Returns:
        A result whose `values` hold `initial_loss` and `baseline_loss`.
    """
    return Subject(model, lossfunc, train_loader).run(Result("baseline"), baseline)


def baseline(subject: Subject, result: Result) -> None:
    measured = _measure(subject)
    if not measured:
        raise Skip("the loss is not finite")
    initial = result.values["initial_loss"] = fmean(loss for loss, _ in measured)
    terms = [term for _, term in measured if term is not None]
    if len(terms) < len(measured) or len({(term.kind, term.classes) for term in terms}) > 1:
        raise Skip(f"the loss starts at {number(initial)}, and is of no kind with a known baseline")
    first, start = terms[0], fmean(term.value for term in terms)
    constant = constant_loss(terms)
    whole = all(is_whole(term, loss) for term, (loss, _) in zip(terms, measured, strict=True))
    result.values["baseline_loss" if whole else "baseline_of_term"] = constant
    name = _NAMES.get(first.kind, f"{first.kind}_loss")
    subject_of = "the loss" if whole else f"the loss's {name} term"
    guess = _GUESSES.get(first.kind, "one constant")
    result.summary = (
        f"{subject_of} starts at {number(start)}; predicting {guess} gives {number(constant)}"
    )
    if isinstance(first, ElementCriterion) and first.kind != "binary":
        _judge_size(result, first, start, constant)
    else:
        _judge_guess(result, first.classes, fmean(t.weight for t in terms), start, constant)


def _measure(subject: Subject) -> list[tuple[float, Criterion | None]]:
    measured, is_late = [], subject.timer(_TIME_SHARE)
    with subject.trial() as trial:
        for batch in subject.usable_batches[:_BATCHES]:
            measured.append(loss_and_term(trial, batch))
            if is_late():
                break
    return [(loss, term) for loss, term in measured if math.isfinite(loss)]


def _judge_size(result: Result, term: ElementCriterion, start: float, constant: float) -> None:
    size, output = moments(term.target).rms, moments(term.prediction).rms
    if output > _FAR_TOO_LARGE * max(size, 1.0):
        message = (
            f"The untrained model's outputs are of size {number(output)}, and the targets of size "
            f"{number(size)}."
        )
        evidence = {"initial_loss": start, "baseline_loss": constant, "output_size": output}
        result.findings.append(Finding("bad_init", "warning", None, None, message, evidence, _FIX))


def _judge_guess(
    result: Result, classes: int, weight: float, start: float, constant: float
) -> None:
    even = max(weight * math.log(classes), constant)
    if start > _WORTH_KNOWING * even > 0:
        severity = "warning" if start > _FAR_TOO_SURE * even else "info"
        message = (
            f"The loss starts at {number(start)}, where an even guess among {classes} classes "
            f"gives {number(even)}: the model is sure, and wrong."
        )
        evidence = {"initial_loss": start, "even_guess": even}
        result.findings.append(Finding("bad_init", severity, None, None, message, evidence, _FIX))


class _Operands(TorchFunctionMode):
    """Keeps what goes into a subtraction, since the graph does not."""

    def __init__(self) -> None:
        super().__init__()
        self._values: dict[Edge, Tensor] = {}

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if getattr(func, "__name__", "").strip("_") in _SUBTRACTIONS:
            results = (t for t in args if isinstance(t, Tensor) and t.grad_fn is not None)
            self._values |= {edge_of(tensor): tensor.detach().clone() for tensor in results}
        return func(*args, **(kwargs or {}))

    def value_at(self, edge: Edge) -> Tensor | None:
        """Autocast converts an operand only after it was seen here."""
        is_cast = edge not in self._values and edge.node.name() == "ToCopyBackward0"
        return self._values.get(operand(edge.node, 0) if is_cast else edge)


def loss_and_term(trial: Trial, batch: Any) -> tuple[float, Criterion | None]:
    """The loss, and the largest part of it that is understood."""
    prepared = trial.prepared(batch)
    with _Operands() as operands:
        output = trial.predict(prepared)
        loss = trial.score(output, prepared)
    value, term = loss.item(), _largest_term(loss, operands)
    if term is None:
        # A loss that is written out, or fused, is known by giving the same number as PyTorch's.
        with _Operands() as operands:
            candidates = _candidates(trial.layout, output, prepared)
            same = next((c for c in candidates if abs(c.item() - value) <= 1e-5 * abs(value)), None)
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


def _candidates(layout: BatchLayout, output: Any, prepared: Any) -> Iterator[Tensor]:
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
    rows = prediction.shape[:-1]
    is_flat = prediction.ndim == 2 and target.numel() == len(prediction)
    if target.dtype != torch.long or not target.ndim or not (is_flat or target.shape == rows):
        return False
    return bool(0 <= target.min() <= target.max() < prediction.shape[-1])
