"""Rules from a log to findings. See docs/diagnosis.md. Nothing here imports torch."""

from cockpit.diagnosis.finding import Finding, FindingError
from cockpit.diagnosis.verdict import Rule, cause_first, diagnose

__all__ = ["Finding", "FindingError", "Rule", "cause_first", "diagnose"]
