"""Rules from a log to findings. See docs/diagnosis.md. Nothing here imports torch."""

from cockpit.diagnosis.checks import Check
from cockpit.diagnosis.finding import Finding, FindingError
from cockpit.diagnosis.verdict import Rule, cause_first, checklist, diagnose

__all__ = ["Check", "Finding", "FindingError", "Rule", "cause_first", "checklist", "diagnose"]
