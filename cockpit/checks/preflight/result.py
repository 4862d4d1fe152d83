"""What one check found."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, TypeVar

from cockpit.checks.preflight.subject import Subject
from cockpit.diagnosis.finding import Finding
from cockpit.errors import reason_of
from cockpit.text import printable


@dataclass(repr=False)
class Result:
    """The outcome of one check.

    Attributes:
        name: The check, such as "scaling".
        summary: What was measured or, if the check was skipped, why.
        findings: What is wrong or worth knowing.
        values: The numbers behind the summary.
        skipped: Whether the check could not reach a verdict.
        taken: The batches that an iterator will not yield again, by the loader's argument name.
    """

    name: str
    summary: str = ""
    findings: list[Finding] = field(default_factory=list)
    values: dict[str, Any] = field(default_factory=dict)
    skipped: bool = False
    taken: dict[str, list[Any]] = field(default_factory=dict)

    @property
    def status(self) -> str:
        """One of "passed", "warning", "error" and "skipped"."""
        severities = {finding.severity for finding in self.findings}
        otherwise = "skipped" if self.skipped else "passed"
        return next((name for name in ("error", "warning") if name in severities), otherwise)

    @property
    def ok(self) -> bool:
        """Whether the check ran, and found nothing worse than information."""
        return self.status == "passed"

    def __repr__(self) -> str:
        headline = printable(f"{self.name}: {self.status}. {self.summary}")
        return "\n".join([headline, *map(str, self.findings)])


Outcome = TypeVar("Outcome", bound=Result)


def attempt(
    result: Outcome, check: Callable[[Outcome], None], subject: Subject | None = None
) -> Outcome:
    """Let `check` fill in the result. If it raises, the result says why it was skipped."""
    try:
        check(result)
    except Exception as error:
        result.summary, result.skipped = reason_of(error), True
    if subject is not None:
        result.taken = {sample.name: sample.taken for sample in subject.samples if sample.taken}
    return result
