"""Diagnose while training: keep the log's findings current, and announce each one once."""

import json
import logging
import warnings
from collections.abc import Callable
from typing import Any

from cockpit.checks.monitor.guard import logger
from cockpit.diagnosis import Finding, FindingError, Rule, cause_first
from cockpit.diagnosis.verdict import OWN_RULE, built_in_findings, findings_of, recorded_findings
from cockpit.errors import CockpitWarning, reason_of
from cockpit.log import Log

OnFinding = Callable[[Finding], Any] | str | None
Identity = tuple[str, str | None]

# A curve may yet turn, so a warning read from one must have stood for this many steps.
_PATIENCE = {
    "no_better_than_baseline": 400,
    "labels_unrelated": 400,
    "frozen_head": 200,
    "zero_gradient": 200,
    "order_ignored": 60,
    # Federated rounds show only at their first average.
    "weights_overwritten": 100,
    "optimizer_reset": 100,
    "lr_too_low": 200,
    "vanishing_gradients": 200,
    "lr_too_high": 100,
    "loss_spikes": 50,
    "scheduler_misconfigured": 200,
    "not_updating": 150,
    "updates_lost": 50,
    "dead_units": 30,
    "saturated_units": 30,
}


def _identity(finding: Finding) -> Identity:
    return finding.code, finding.where


class Announcer:
    def __init__(
        self,
        log: Log,
        add: Callable[[dict[str, Any]], None],
        rules: tuple[Rule, ...],
        on_finding: OnFinding,
        strict: bool,
        announce: bool,
    ) -> None:
        self._log, self._add, self._rules = log, add, rules
        self._on_finding, self._strict, self._announce = on_finding, strict, announce
        self._announced = {(f["code"], f["where"]): f["severity"] for f in log.findings}
        self._since: dict[Identity, int] = {}
        self._own: dict[Identity, Finding] = {}
        self._failed: set[int] = set()

    def findings(self) -> list[Finding]:
        """Before folding. Those of own rules from before a resume stay, if there are none now."""
        own = [] if self._rules else recorded_findings(self._log)
        for position, rule in enumerate(self._rules):
            own += self._apply(position, rule)
        self._own = {_identity(finding): finding for finding in own}
        built_in = (f for f in built_in_findings(self._log) if _identity(f) not in self._own)
        return [*built_in, *self._own.values()]

    def review(self, step: int, final: bool) -> list[Finding]:
        """Returns the findings that are due to be announced."""
        findings = cause_first(self.findings())
        self._since = {_identity(f): self._since.get(_identity(f), step) for f in findings}
        settled = [finding for finding in findings if final or self._is_settled(finding, step)]
        self.record(step, findings, settled, refresh=final)
        return [finding for finding in settled if not self._was_announced(finding)]

    def record(
        self, step: int, findings: list[Finding], settled: list[Finding], refresh: bool
    ) -> None:
        """Evidence changes with every inspection, so it is rewritten only on `refresh`."""
        logged = {(found["code"], found["where"]): found for found in self._log.findings}
        standing = set(map(_identity, findings))
        for code, where in [key for key in logged if key not in standing]:
            self._write(step, {"code": code, "where": where, "withdrawn": True})
        for finding in settled:
            record, known = finding.as_dict(), logged.get(_identity(finding))
            if _identity(finding) in self._own:
                record[OWN_RULE] = True
            differs = known is None or known["severity"] != finding.severity
            if differs or (refresh and _text(known) != _text(record)):
                self._write(step, record)

    def announce(self, findings: list[Finding], may_raise: bool = True) -> None:
        """Without `may_raise`, the user's own exception is on its way, and nothing replaces it."""
        self._announced |= {_identity(finding): finding.severity for finding in findings}
        if not self._announce:
            return
        for finding in findings:
            logger.log(getattr(logging, finding.severity.upper()), "Cockpit %s", finding)
        for finding in findings:
            try:
                self._trigger(finding)
            except Exception:
                if may_raise:
                    raise

    def _trigger(self, finding: Finding) -> None:
        if callable(self._on_finding):
            self._on_finding(finding)
        elif self._on_finding == "raise" and finding.severity != "info":
            raise FindingError(finding)
        elif self._on_finding == "breakpoint" and finding.severity != "info":
            breakpoint()  # `finding` says why. Go `up` to reach the training loop.

    def _was_announced(self, finding: Finding) -> bool:
        """A built-in rule finds one fault, even if its place shifts. A remark may grow into it."""
        if _identity(finding) in self._own:
            return _identity(finding) in self._announced
        told = {severity for (code, _), severity in self._announced.items() if code == finding.code}
        return finding.severity in told or bool(told - {"info"})

    def _is_settled(self, finding: Finding, step: int) -> bool:
        if finding.severity == "error" or _identity(finding) in self._own:
            return True
        return step - self._since[_identity(finding)] >= _PATIENCE.get(finding.code, 0)

    def _apply(self, position: int, rule: Rule) -> list[Finding]:
        try:
            return findings_of(rule, self._log)
        except Exception as error:
            if self._strict:
                raise
            if position not in self._failed:
                self._failed.add(position)
                name = getattr(rule, "__name__", type(rule).__name__)
                message = f"Cockpit passes over the rule {name}: {reason_of(error)}"
                warnings.warn(message, CockpitWarning, stacklevel=2)
            return []

    def _write(self, step: int, finding: dict[str, Any]) -> None:
        self._add({"step": max(step, 0), "finding": finding})


def _text(record: Any) -> str:
    """Unlike the dicts, their texts are equal where both hold NaN."""
    return json.dumps(record, sort_keys=True)
