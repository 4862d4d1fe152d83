"""Findings and checks as text for people, and as JSON for programs."""

import json
from collections.abc import Iterable, Sequence
from itertools import groupby
from textwrap import fill

from cockpit.diagnosis.checks import Check
from cockpit.diagnosis.finding import Finding
from cockpit.log.values import spell_non_finite
from cockpit.text import printable, tally


def as_text(findings: Iterable[Finding]) -> str:
    """A paragraph for each finding, then their count."""
    listed = list(findings)
    if not listed:
        return "No findings."
    return "\n\n".join([*map(str, listed), tally(finding.severity for finding in listed) + "."])


def as_json(findings: Iterable[Finding], checks: Sequence[Check] = ()) -> str:
    """A strict JSON array of objects, or with `checks` an object of two such arrays.

    Non-finite numbers are spelled as in the log.
    """
    found = [finding.as_dict() for finding in findings]
    whole = {"findings": found, "checks": [c._asdict() for c in checks]} if checks else found
    return json.dumps(spell_non_finite(whole), indent=2)


def checks_as_text(checks: Iterable[Check], width: int = 100) -> str:
    """A block for each invariant."""
    blocks = []
    for group, members in groupby(checks, lambda check: check.group):
        lines = [group]
        for check in members:
            lead, text = f"  {check.status:<14}", printable(f"{check.name}: {check.saw}")
            lines.append(fill(text, width, initial_indent=lead, subsequent_indent=" " * len(lead)))
        blocks.append("\n".join(lines))
    return "\n\n".join(blocks)
