"""Apply the rules to a log."""

import os
from collections.abc import Callable, Iterable

import numpy as np

from cockpit.diagnosis.causes import CODES, cause_first
from cockpit.diagnosis.finding import SEVERITIES, Finding
from cockpit.diagnosis.rules import RULES
from cockpit.diagnosis.run import Run
from cockpit.log import Log, read_log
from cockpit.log.records import decode

Rule = Callable[[Log], Finding | Iterable[Finding] | None]

# Marks the record of a finding that cannot be derived again without the user's code.
OWN_RULE = "own_rule"


def diagnose(log: Log | str | os.PathLike[str], rules: Iterable[Rule] = ()) -> list[Finding]:
    """Say what is wrong with a run, cause first. A healthy run gives an empty list.

    Args:
        log: A `Log`, or the path of one.
        rules: Your own: functions from the `Log` to a `Finding`, several, or None. What your
            rules found during training is in the log, and is included without them.

    Raises:
        LogError: The log cannot be read.
    """
    rules = checked_rules(rules)
    if isinstance(log, (str, os.PathLike)):
        log = read_log(log)
    if not isinstance(log, Log):
        raise TypeError(f"diagnose takes a Log or a path, got {type(log).__name__}")
    own = [*recorded_findings(log), *(f for rule in rules for f in findings_of(rule, log))]
    return cause_first({(f.code, f.where): f for f in (*built_in_findings(log), *own)}.values())


def built_in_findings(log: Log) -> list[Finding]:
    """Before symptoms are folded."""
    run = Run(log)
    with np.errstate(all="ignore"):
        return [finding for rule in RULES if (finding := rule(run)) is not None]


def recorded_findings(log: Log) -> list[Finding]:
    """Those of the user's own rules."""
    own = (found for found in log.findings if found.get(OWN_RULE) or found["code"] not in CODES)
    return [Finding.from_dict(found) for found in own if found.get("severity") in SEVERITIES]


def checked_rules(rules: Iterable[Rule]) -> tuple[Rule, ...]:
    listed = tuple(rules) if isinstance(rules, Iterable) and not isinstance(rules, str) else None
    if listed is None or not all(map(callable, listed)):
        raise TypeError(f"rules must be a list of functions of a Log, got {rules!r}")
    return listed


def findings_of(rule: Rule, log: Log) -> list[Finding]:
    """As plain data, so that they equal what the log gives back."""
    returned = rule(log)
    found = (
        [] if returned is None else list(returned) if isinstance(returned, Iterable) else [returned]
    )
    if not all(isinstance(finding, Finding) for finding in found):
        raise TypeError(f"a rule returns a Finding, several, or None; got {returned!r}")
    records = (decode({"step": 0, "finding": finding.as_dict()}) for finding in found)
    return [Finding.from_dict(record["finding"]) for record in records]
