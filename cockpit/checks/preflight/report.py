"""What preflight returns, and how a terminal and a notebook show it."""

import base64
import os
import textwrap
from collections import Counter
from dataclasses import dataclass, field
from html import escape
from typing import TYPE_CHECKING, Any, cast

from cockpit.checks.preflight.range_test import RangeTest
from cockpit.checks.preflight.result import Result
from cockpit.diagnosis.finding import Finding
from cockpit.instruments.palette import ALARM, BLUE, GREEN, GREY, RED
from cockpit.log import plain
from cockpit.text import counted, printable

if TYPE_CHECKING:
    from cockpit.display.figure import PanelFigure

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
        notes: What to know about the loaders.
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
        return _as_text(self)

    def _repr_html_(self) -> str:
        return _as_html(self)


def _as_text(report: Report) -> str:
    blocks = [_wrapped(_headline(report), "")]
    for finding, details in _entries(report):
        title = printable(f"{finding.severity}: {_title(finding)}")
        blocks.append("\n".join([title, *(_wrapped(detail, "  ") for detail in details)]))
    rows = [
        _wrapped(result.summary, f"{result.status:<9}{name:<16}")
        for name, result in report.results.items()
    ]
    blocks.append("\n".join(rows))
    return "\n\n".join(blocks + [_wrapped(note, "Note: ") for note in report.notes])


def _as_html(report: Report) -> str:
    parts = [f"<p><b>{_safe(_headline(report))}</b></p>"]
    for finding, details in _entries(report):
        style = f"border-left:3px solid {_COLORS[finding.severity]};padding-left:.7em;margin:.7em 0"
        title = f"{_status(finding.severity)} <b>{_safe(_title(finding))}</b>"
        parts.append(f'<div style="{style}">{"<br>".join([title, *map(_safe, details)])}</div>')
    cell = '<td style="text-align:left;padding:.15em .8em .15em 0;vertical-align:top">{}</td>'
    rows = (
        "".join(map(cell.format, (_status(result.status), _safe(name), _safe(result.summary))))
        for name, result in report.results.items()
    )
    parts.append(f"<table>{''.join(f'<tr>{row}</tr>' for row in rows)}</table>")
    parts += [f"<p>Note: {_safe(note)}</p>" for note in report.notes]
    if report.range_test.rates:
        picture = base64.b64encode(report.plot().encode("png", dpi=150)).decode()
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
    failure = f" Training cannot run: {report.failure}" if report.failure else ""
    return (
        f"Preflight: {verdict}. {passed} of {len(report.results)} checks passed{skipped}.{failure}"
    )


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
