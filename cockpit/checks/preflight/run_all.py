"""All the checks on one reading of the data, and their report for a terminal or a notebook."""

import base64
import os
import textwrap
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from html import escape
from typing import TYPE_CHECKING, Any, cast

from torch import nn
from torch.optim import Optimizer

from cockpit.checks.preflight.baseline import baseline
from cockpit.checks.preflight.data_leakage import data_leakage
from cockpit.checks.preflight.devices import devices
from cockpit.checks.preflight.memorising import memorising
from cockpit.checks.preflight.mixing import sample_mixing
from cockpit.checks.preflight.optimizers import is_scheduled
from cockpit.checks.preflight.range_test import RangeTest, range_test
from cockpit.checks.preflight.rehearsal import rehearsal
from cockpit.checks.preflight.result import Result
from cockpit.checks.preflight.scaling import missing_values, scaling
from cockpit.checks.preflight.subject import Subject
from cockpit.checks.preflight.target_leakage import target_leakage
from cockpit.diagnosis.finding import Finding
from cockpit.diagnosis.verdict import cause_first
from cockpit.instruments.palette import ALARM, BLUE, GREEN, GREY, RED
from cockpit.log import plain
from cockpit.text import counted, printable

if TYPE_CHECKING:
    from cockpit.display.figure import PanelFigure

_OFTEN_SYMPTOMS = frozenset({"dead_units", "saturated_units"})
_WIDTH = 100
_MOST_OF_A_KIND = 4
_COLORS = {"error": RED, "warning": ALARM, "info": BLUE, "passed": GREEN, "skipped": GREY}


@dataclass(repr=False)
class Report:
    """The outcome of all checks. Print it, or let a notebook show it.

    Attributes:
        findings: Cause first, with symptoms folded into their causes, and information last.
        results: Each check's own result, by name.
        failure: Why the model could not be trained at all. Empty if it could.
        notes: What to know about the loaders and the loss.
        taken: The batches that an iterator will not yield again, by the loader's argument name.
    """

    findings: list[Finding]
    results: dict[str, Result]
    failure: str = ""
    notes: list[str] = field(default_factory=list)
    taken: dict[str, list[Any]] = field(default_factory=dict)

    @property
    def ok(self) -> bool:
        """Whether the model ran, and no finding is a warning or an error."""
        return not self.failure and all(finding.severity == "info" for finding in self.findings)

    @property
    def skipped(self) -> dict[str, str]:
        """The checks that reached no verdict, and why."""
        return {name: r.summary for name, r in self.results.items() if r.status == "skipped"}

    @property
    def range_test(self) -> RangeTest:
        """The result of the learning-rate range test."""
        return cast(RangeTest, self.results["learning_rate"])

    def plot(self, file: str | os.PathLike[str] | None = None) -> "PanelFigure":
        """Draw the range test's curve, and save it if a .png, .pdf or .svg is named."""
        return self.range_test.plot(file)

    def as_dict(self) -> dict[str, Any]:
        """The report as plain data."""
        checks = {
            name: {"status": r.status, "summary": r.summary, "values": plain(r.values)}
            for name, r in self.results.items()
        }
        findings = [finding.as_dict() for finding in self.findings]
        verdict = {"ok": self.ok, "failure": self.failure, "notes": self.notes}
        return {**verdict, "findings": findings, "checks": checks}

    def __repr__(self) -> str:
        blocks = [_wrapped(_headline(self), "")]
        for finding, details in _entries(self):
            title = printable(f"{finding.severity}: {_title(finding)}")
            blocks.append("\n".join([title, *(_wrapped(detail, "  ") for detail in details)]))
        rows = [
            _wrapped(result.summary, f"{result.status:<9}{name:<16}")
            for name, result in self.results.items()
        ]
        blocks.append("\n".join(rows))
        return "\n\n".join(blocks + [_wrapped(note, "Note: ") for note in self.notes])

    def _repr_html_(self) -> str:
        parts = [f"<p><b>{_safe(_headline(self))}</b></p>"]
        for finding, details in _entries(self):
            color = _COLORS[finding.severity]
            style = f"border-left:3px solid {color};padding-left:.7em;margin:.7em 0"
            title = f"{_status(finding.severity)} <b>{_safe(_title(finding))}</b>"
            parts.append(f'<div style="{style}">{"<br>".join([title, *map(_safe, details)])}</div>')
        cell = '<td style="text-align:left;padding:.15em .8em .15em 0;vertical-align:top">{}</td>'
        rows = (
            "".join(map(cell.format, (_status(result.status), _safe(name), _safe(result.summary))))
            for name, result in self.results.items()
        )
        parts.append(f"<table>{''.join(f'<tr>{row}</tr>' for row in rows)}</table>")
        parts += [f"<p>Note: {_safe(note)}</p>" for note in self.notes]
        if self.range_test.rates:
            picture = base64.b64encode(self.plot().encode("png", dpi=150)).decode()
            parts.append(
                '<img alt="Loss against learning rate" width="640" '
                'style="max-width:100%;margin-top:1em" '
                f'src="data:image/png;base64,{picture}">'
            )
        # These classes keep a notebook from reading dollar signs in a name as a formula.
        return f'<div class="tex2jax_ignore mathjax_ignore">{"".join(parts)}</div>'


def _headline(report: Report) -> str:
    found = Counter(finding.severity for finding in report.findings)
    faults = [counted(found[name], name) for name in ("error", "warning") if found[name]]
    verdict = " and ".join(faults) or ("not ready" if report.failure else "no warning")
    passed = sum(result.ok for result in report.results.values())
    skipped = f", {len(report.skipped)} skipped" if report.skipped else ""
    sentences = [
        f"Preflight: {verdict}.",
        f"{passed} of {len(report.results)} checks passed{skipped}.",
        report.range_test.is_cut_short and "Time ran out before the best learning rate was found.",
        report.failure and f"Training cannot run: {report.failure}",
    ]
    return " ".join(sentence for sentence in sentences if sentence)


def _entries(report: Report) -> list[tuple[Finding, list[str]]]:
    """The findings to show, each with its lines. A long run of one kind is cut short."""
    kinds: dict[tuple[str, str], list[Finding]] = {}
    for finding in report.findings:
        kinds.setdefault((finding.code, finding.severity), []).append(finding)
    entries = []
    for findings in kinds.values():
        shown, rest = findings[:_MOST_OF_A_KIND], findings[_MOST_OF_A_KIND:]
        for index, finding in enumerate(shown):
            details = [finding.message]
            if symptoms := {s["code"]: None for s in finding.evidence.get("symptoms", ())}:
                details.append(f"This explains: {', '.join(symptoms)}.")
            if rest and finding is shown[-1]:
                places = ", ".join(str(other.where) for other in rest[:20])
                details.append(f"Likewise {len(rest)} more: {places}{', ...' * (len(rest) > 20)}")
            if finding.fix and all(finding.fix != other.fix for other in shown[:index]):
                details.append(f"Fix: {finding.fix}")
            entries.append((finding, details))
    return entries


def _title(finding: Finding) -> str:
    return f"{finding.code} in {finding.where}" if finding.where else finding.code


def _wrapped(text: str, lead: str) -> str:
    indents = {"initial_indent": lead, "subsequent_indent": " " * len(lead)}
    return textwrap.fill(printable(text), _WIDTH, break_on_hyphens=False, **indents)  # type: ignore[arg-type]


def _safe(text: str) -> str:
    return escape(printable(text))


def _status(status: str) -> str:
    return f'<b style="color:{_COLORS[status]}">{status}</b>'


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
        lossfunc: Called as `lossfunc(output, target)`. None if the model takes the targets and
            returns its loss, alone or beside the logits.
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
    options = max_grad_norm, max_seconds, feature_names
    subject = Subject(model, lossfunc, train_loader, optimizer, valid_loader, *options)
    checks = devices, missing_values, scaling, data_leakage, target_leakage, sample_mixing, baseline
    results = [subject.run(Result(check.__name__), check) for check in checks]
    constant_loss = results[-1].values.get("baseline_loss")
    rates = subject.run(RangeTest(), range_test, constant_loss, 0.55)
    training = subject.run(Result("training"), rehearsal, _safe_rate(subject, rates), 0.25)
    lowest = 0.0 if rates.is_cut_short else min(rates.losses, default=0.0)
    learns_nothing = bool(constant_loss and lowest > 0.97 * constant_loss)
    memorised = subject.run(Result("memorising"), memorising, learns_nothing, 0.15)
    results += [training, memorised, rates]
    return Report(
        findings=cause_first(_distinct(results)),
        results={result.name: result for result in results},
        failure=subject.failure or subject.train.failure or training.values.get("failure", ""),
        notes=[*(note for sample in subject.samples for note in sample.notes), *training.notes],
        taken=subject.taken,
    )


def _safe_rate(subject: Subject, rates: RangeTest) -> float | None:
    """The symptoms of a wrong rate, or of a warm-up's first step, must not pass for faults."""
    if rates.is_cut_short and rates.findings:  # The configured rate diverges.
        return min(zip(rates.losses, rates.rates, strict=True))[1]
    if rates.suggested is None or rates.configured is None:
        return None
    is_warming_up = is_scheduled(subject.optimizer) and rates.configured < rates.suggested
    too_high = {finding.severity for finding in rates.findings if finding.code == "lr_too_high"}
    if "warning" in too_high or (rates.lowers_loss and (too_high or is_warming_up)):
        return rates.suggested
    return None


def _distinct(results: list[Result]) -> list[Finding]:
    by_name = {result.name: result for result in results}
    # A check of its own has seen more of the data than the rehearsal.
    training = by_name["training"]
    known = {f.code for result in results if result is not training for f in result.findings}
    training.findings = [f for f in training.findings if f.code not in known]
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
