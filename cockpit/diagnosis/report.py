"""Findings as text for people, and as JSON for programs."""

import json
from collections import Counter
from collections.abc import Iterable

from cockpit.diagnosis.finding import SEVERITIES, Finding
from cockpit.log.values import spell_non_finite

_NOUNS = {"error": "error", "warning": "warning", "info": "remark"}


def as_text(findings: Iterable[Finding]) -> str:
    """A paragraph for each finding, then their count."""
    listed = list(findings)
    if not listed:
        return "No findings."
    counts = Counter(finding.severity for finding in listed)
    tally = [f"{counts[s]} {_NOUNS[s]}{'s' * (counts[s] > 1)}" for s in SEVERITIES if counts[s]]
    return "\n\n".join([*map(str, listed), ", ".join(tally) + "."])


def as_json(findings: Iterable[Finding]) -> str:
    """A strict JSON array of objects. Non-finite numbers are spelled as in the log."""
    return json.dumps(spell_non_finite([finding.as_dict() for finding in findings]), indent=2)
