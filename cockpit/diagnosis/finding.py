"""A finding, and the error that it can raise."""

from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from typing import Any

from cockpit.arguments import one_of
from cockpit.log import plain
from cockpit.text import printable

SEVERITIES = ("error", "warning", "info")
# In the evidence: for each number that is not from the finding's step, its step or [first, last].
MEASURED_AT = "measured_at"


@dataclass(frozen=True)
class Finding:
    """One fault of a run.

    Attributes:
        code: The kind of fault, such as "zero_grad_missing".
        severity: "error", "warning" or "info".
        step: When it was first seen, or None if no step shows it.
        where: The layer, parameter or feature, or None if it concerns the whole run.
        message: What was seen.
        evidence: The numbers behind it, as plain data.
        fix: What to change.
    """

    code: str
    severity: str
    step: int | None = None
    where: str | None = None
    message: str = ""
    evidence: dict[str, Any] = field(default_factory=dict)
    fix: str = ""

    def __post_init__(self) -> None:
        one_of(self.severity, "severity", SEVERITIES)

    def as_dict(self) -> dict[str, Any]:
        """The fields as plain data."""
        return {item.name: plain(getattr(self, item.name)) for item in fields(self)}

    @classmethod
    def from_dict(cls, data: Mapping[str, Any]) -> "Finding":
        """Undo `as_dict`. Unknown keys are ignored."""
        return cls(**{item.name: data[item.name] for item in fields(cls) if item.name in data})

    def __str__(self) -> str:
        place = f" in {self.where}" if self.where else ""
        when = "" if self.step is None else f" at step {self.step}"
        lines = [f"{self.severity}: {self.code}{place}{when}", f"  {self.message}"]
        symptoms = self.evidence.get("symptoms")
        for symptom in symptoms if isinstance(symptoms, list) else ():
            if isinstance(symptom, dict):
                since = "" if symptom.get("step") is None else f" at step {symptom['step']}"
                lines += [f"  Explains: {symptom.get('code')}{since}. {symptom.get('message')}"]
        return "\n".join(map(printable, [*lines, f"  Fix: {self.fix}"] if self.fix else lines))


class FindingError(RuntimeError):
    """Stops training under `on_finding="raise"`.

    Attributes:
        finding: What was found.
    """

    def __init__(self, finding: Finding) -> None:
        super().__init__(finding)
        self.finding = finding
