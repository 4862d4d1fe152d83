"""What one check found."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, TypeVar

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
        notes: What was assumed about the model's loss.
    """

    name: str
    summary: str = ""
    findings: list[Finding] = field(default_factory=list)
    values: dict[str, Any] = field(default_factory=dict)
    skipped: bool = False
    taken: dict[str, list[Any]] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list, kw_only=True)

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
        return "\n".join([headline, *map(str, self.findings), *(f"Note: {n}" for n in self.notes)])


Outcome = TypeVar("Outcome", bound=Result)


def attempt(result: Outcome, check: Callable[..., None], *arguments: Any) -> Outcome:
    """Call `check(*arguments, result)`. If it raises, the result says why it was skipped."""
    try:
        check(*arguments, result)
    except Exception as error:
        result.summary, result.skipped = reason_of(error), True
    return result


def add_finding(
    result: Result, code: str, severity: str, where: str | None, message: str, fix: str, **more: Any
) -> None:
    """Its evidence is the result's values, and `more`."""
    result.findings.append(Finding(code, severity, None, where, message, result.values | more, fix))
