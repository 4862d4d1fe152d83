"""Rules from a log to findings. See docs/diagnosis.md. Nothing here imports torch."""

from cockpit.diagnosis.causes import cause_first
from cockpit.diagnosis.finding import Finding, FindingError
from cockpit.diagnosis.verdict import Rule, diagnose

__all__ = ["Finding", "FindingError", "Rule", "cause_first", "diagnose"]
