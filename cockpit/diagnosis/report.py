"""Findings as text for people, and as JSON for programs."""

import json
from collections.abc import Iterable

from cockpit.diagnosis.finding import Finding
from cockpit.log.values import spell_non_finite
from cockpit.text import tally


def as_text(findings: Iterable[Finding]) -> str:
    """A paragraph for each finding, then their count."""
    listed = list(findings)
    if not listed:
        return "No findings."
    return "\n\n".join([*map(str, listed), tally(finding.severity for finding in listed) + "."])


def as_json(findings: Iterable[Finding]) -> str:
    """A strict JSON array of objects. Non-finite numbers are spelled as in the log."""
    return json.dumps(spell_non_finite([finding.as_dict() for finding in findings]), indent=2)
