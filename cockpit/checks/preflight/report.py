"""What preflight returns."""

import os
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, cast

from cockpit.checks.preflight.range_test import RangeTest
from cockpit.checks.preflight.rendering import as_html, as_text
from cockpit.checks.preflight.result import Result
from cockpit.diagnosis.finding import Finding
from cockpit.log import plain

if TYPE_CHECKING:
    from cockpit.display.figure import PanelFigure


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
        return as_text(self)

    def _repr_html_(self) -> str:
        return as_html(self)
