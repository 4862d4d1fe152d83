"""The loss before training, beside the loss of a model that ignores its input."""

import math
from collections.abc import Callable, Iterable
from functools import partial
from statistics import fmean
from typing import Any

from torch import nn

from cockpit.capture.criteria import Criterion, ElementCriterion
from cockpit.checks.moments import moments
from cockpit.checks.preflight.loss_terms import constant_loss, is_whole, loss_and_term
from cockpit.checks.preflight.result import Result, attempt
from cockpit.checks.preflight.subject import Subject
from cockpit.diagnosis.finding import Finding
from cockpit.errors import Skip
from cockpit.text import number

_BATCHES = 16
_TIME_SHARE = 0.05
# In multiples of the loss of an even guess. Tied embeddings of unit variance reach 20, and train.
_WORTH_KNOWING, _FAR_TOO_SURE = 3, 30
_FAR_TOO_LARGE = 100
_FIX = "Start from smaller weights, above all in the last layer."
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
    subject = Subject(model, lossfunc, train_loader)
    return attempt(Result("baseline"), partial(baseline, subject), subject)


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
        result.findings += _too_large(first, start, constant)
    else:
        result.findings += _too_sure(first.classes, fmean(t.weight for t in terms), start, constant)


def _measure(subject: Subject) -> list[tuple[float, Criterion | None]]:
    measured, is_late = [], subject.timer(_TIME_SHARE)
    with subject.trial() as trial:
        for batch in subject.usable_batches[:_BATCHES]:
            measured.append(loss_and_term(subject, trial, batch))
            if is_late():
                break
    return [(loss, term) for loss, term in measured if math.isfinite(loss)]


def _too_large(term: ElementCriterion, start: float, constant: float) -> list[Finding]:
    size, output = moments(term.target).rms, moments(term.prediction).rms
    if not output > _FAR_TOO_LARGE * max(size, 1.0):
        return []
    return [
        Finding(
            "bad_init",
            "warning",
            message=f"The untrained model's outputs are of size {number(output)}, and the "
            f"targets of size {number(size)}.",
            evidence={"initial_loss": start, "baseline_loss": constant, "output_size": output},
            fix=_FIX,
        )
    ]


def _too_sure(classes: int, weight: float, start: float, constant: float) -> list[Finding]:
    even = max(weight * math.log(classes), constant)
    if not start > _WORTH_KNOWING * even > 0:
        return []
    return [
        Finding(
            "bad_init",
            "warning" if start > _FAR_TOO_SURE * even else "info",
            message=f"The loss starts at {number(start)}, where an even guess among {classes} "
            f"classes gives {number(even)}: the model is sure, and wrong.",
            evidence={"initial_loss": start, "even_guess": even},
            fix=_FIX,
        )
    ]
