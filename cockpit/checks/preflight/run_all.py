"""All the checks, on one reading of the data."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from torch import nn
from torch.optim import Optimizer

from cockpit.checks.preflight.baseline import baseline
from cockpit.checks.preflight.columns import checked_names
from cockpit.checks.preflight.data_leakage import data_leakage
from cockpit.checks.preflight.devices import devices
from cockpit.checks.preflight.memorising import memorising
from cockpit.checks.preflight.missing_values import missing_values
from cockpit.checks.preflight.mixing import sample_mixing
from cockpit.checks.preflight.optimizers import is_scheduled
from cockpit.checks.preflight.range_test import RangeTest, range_test
from cockpit.checks.preflight.rehearsal import rehearsal
from cockpit.checks.preflight.report import Report
from cockpit.checks.preflight.result import Result, attempt
from cockpit.checks.preflight.scaling import check_feature_names, scaling
from cockpit.checks.preflight.subject import Subject
from cockpit.checks.preflight.target_leakage import target_leakage
from cockpit.diagnosis.causes import cause_first
from cockpit.diagnosis.finding import Finding

_OFTEN_SYMPTOMS = frozenset({"dead_units", "saturated_units"})


def preflight(
    model: nn.Module,
    lossfunc: Callable[..., Any] | None,
    train_loader: Iterable[Any],
    optimizer: Optimizer,
    valid_loader: Iterable[Any] | None = None,
    feature_names: Sequence[str] | None = None,
    *,
    max_grad_norm: float | None = None,
    max_seconds: float | None = 120,
) -> Report:
    """Check the data, the model, the loss and the learning rate before training.

    Everything runs on copies. The model, the optimizer, its scheduler, the loaders and the random
    generators are left bit for bit as they were. A check that cannot run is reported as skipped.

    Args:
        model: The module, in the mode and on the device in which it will train.
        lossfunc: Called as `lossfunc(output, target)`. None if the model returns its loss.
        train_loader: A DataLoader, a list of batches or any other iterable of tuples or dicts.
        optimizer: The one that will train the model.
        valid_loader: Validation or test batches, to look for examples that are in both.
        feature_names: The names of the input's columns.
        max_grad_norm: The norm to which the training loop clips the gradient, if it does.
        max_seconds: About how long the checks that train may take in all. None for no limit.

    Returns:
        A report to print, with `findings` and `ok`.

    Raises:
        TypeError: An argument is of the wrong kind.
        ValueError: A loader is empty, or `feature_names` does not fit the input.
    """
    names = checked_names(feature_names)
    limits = {"max_grad_norm": max_grad_norm, "max_seconds": max_seconds}
    subject = Subject(model, lossfunc, train_loader, optimizer, valid_loader, **limits)
    check_feature_names(subject, names)

    def run(name: str, check: Callable[..., None], *arguments: Any) -> Result:
        return attempt(Result(name), partial(check, subject, *arguments))

    results = [
        run("devices", devices),
        run("missing_values", missing_values, names),
        run("scaling", scaling, names),
        run("data_leakage", data_leakage),
        run("target_leakage", target_leakage, names),
        run("sample_mixing", sample_mixing),
        constant := run("baseline", baseline),
    ]
    constant_loss = constant.values.get("baseline_loss")
    rates = attempt(RangeTest(), partial(range_test, subject, constant_loss, 0.55))
    training = run("training", rehearsal, _safe_rate(subject, rates), 0.25)
    learns_nothing = bool(constant_loss and min(rates.losses, default=0) > 0.97 * constant_loss)
    results += [training, run("memorising", memorising, learns_nothing, 0.15), rates]
    samples = subject.samples
    return Report(
        findings=cause_first(_distinct(results)),
        results={result.name: result for result in results},
        failure=subject.failure or subject.train.failure or training.values.get("failure", ""),
        notes=[note for sample in samples for note in sample.notes],
        taken={sample.name: sample.taken for sample in samples if sample.taken},
    )


def _safe_rate(subject: Subject, rates: RangeTest) -> float | None:
    """The symptoms of a wrong rate, or of a warm-up's first step, must not pass for faults."""
    if rates.suggested is None or rates.configured is None:
        return None
    is_warming_up = is_scheduled(subject.optimizer) and rates.configured < rates.suggested
    too_high = {finding.severity for finding in rates.findings if finding.code == "lr_too_high"}
    if "warning" in too_high or (rates.lowers_loss and (too_high or is_warming_up)):
        return rates.suggested
    return None


def _distinct(results: list[Result]) -> list[Finding]:
    by_name = {result.name: result for result in results}
    if by_name["missing_values"].findings:
        training = by_name["training"]
        training.findings = [f for f in training.findings if f.code != "non_finite"]
    # A loss that starts high says little of its cause, where another check names one.
    others = [result for result in results if result.name in ("scaling", "training")]
    if any(result.status in ("warning", "error") for result in others):
        results = [result for result in results if result.name != "baseline"]
    # What is there before the first update is not the rate's doing, though the rate may suffer.
    if _OFTEN_SYMPTOMS.intersection(by_name["training"].values.get("from_the_start", ())):
        rates = by_name["learning_rate"]
        rates.findings = [
            replace(f, severity="info") if f.code == "lr_too_high" else f for f in rates.findings
        ]
    return [finding for result in results for finding in result.findings]
