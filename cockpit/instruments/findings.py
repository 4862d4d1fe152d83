"""Findings and checkpoints: listed above the panel, and marked on the loss."""

from collections import Counter
from collections.abc import Mapping
from typing import Any

import numpy as np

from cockpit.instruments.charts import Milestones, Notice
from cockpit.instruments.labels import counted, plain
from cockpit.instruments.marks import Symbol
from cockpit.instruments.palette import GREY, ORANGE, PURPLE, RED
from cockpit.instruments.readings import Readings

MOST_LISTED = 4

_SEVERITIES: dict[str, tuple[str, Symbol]] = {
    "error": (RED, "diamond"),
    "warning": (ORANGE, "circle"),
    "info": (GREY, "right"),
}


def notices(run: Readings) -> tuple[Notice, ...]:
    """Every finding, the gravest first. A frame of an animation keeps room for those to come."""
    ranks = list(_SEVERITIES)
    findings = sorted(run.findings, key=lambda finding: ranks.index(_severity(finding)))
    return tuple(_notice(finding, run) for finding in findings)


def tally(shown: list[Notice]) -> str:
    """Such as "1 error, 2 warnings"."""
    counts = Counter(notice.severity for notice in shown)
    nouns = {"error": "error", "warning": "warning", "info": "remark"}
    return ", ".join(counted(counts[key], noun) for key, noun in nouns.items() if counts[key])


def milestones(run: Readings) -> list[Milestones]:
    """The gravest come last, so that they are drawn on top."""
    kinds = [(run.checkpoints, "checkpoint", PURPLE, "square", False)]
    for severity, (color, symbol) in reversed(_SEVERITIES.items()):
        found = [finding for finding in run.findings if _severity(finding) == severity]
        codes = {plain(finding.get("code")) for finding in found}
        label = codes.pop() if len(codes) == 1 else f"{severity}s".replace("infos", "remarks")
        kinds.append(([finding["step"] for finding in found], label, color, symbol, True))
    return [
        Milestones(np.array(shown, dtype=float), label, color, symbol, across)  # type: ignore[arg-type]
        for steps, label, color, symbol, across in kinds
        if (shown := [step for step in steps if run.shows(step)])
    ]


def _severity(finding: Mapping[str, Any]) -> str:
    severity = finding.get("severity")
    return severity if isinstance(severity, str) and severity in _SEVERITIES else "info"


def _notice(finding: Mapping[str, Any], run: Readings) -> Notice:
    code, where, message, fix = (
        _text(finding.get(key)) for key in ("code", "where", "message", "fix")
    )
    severity, step = _severity(finding), finding["step"]
    color, symbol = _SEVERITIES[severity]
    return Notice(code, severity, step, where, message, fix, color, symbol, run.has_reached(step))


def _text(value: Any) -> str:
    return "" if value is None else plain(value, longest=600)
