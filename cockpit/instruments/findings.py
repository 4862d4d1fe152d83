"""Findings and checkpoints: listed above the panel, and marked on the loss."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from cockpit.instruments.charts import Milestones, Notice
from cockpit.instruments.marks import Symbol
from cockpit.instruments.palette import GREY, ORANGE, PURPLE, RED
from cockpit.instruments.readings import Readings
from cockpit.text import one_line

MOST_LISTED = 4

SEVERITY_STYLES: dict[str, tuple[str, Symbol]] = {
    "error": (RED, "diamond"),
    "warning": (ORANGE, "circle"),
    "info": (GREY, "right"),
}


def notices(run: Readings) -> tuple[Notice, ...]:
    """Every finding, the gravest first. A frame of an animation keeps room for those to come."""
    ranks = list(SEVERITY_STYLES)
    findings = sorted(run.findings, key=lambda finding: ranks.index(_severity(finding)))
    return tuple(_notice(finding, run) for finding in findings)


def milestones(run: Readings) -> list[Milestones]:
    """The gravest come last, so that they are drawn on top."""
    kinds = [(run.checkpoints, "checkpoint", PURPLE, "square", False)]
    for severity, (color, symbol) in reversed(SEVERITY_STYLES.items()):
        found = [finding for finding in run.findings if _severity(finding) == severity]
        codes = {one_line(finding.get("code")) for finding in found}
        label = codes.pop() if len(codes) == 1 else f"{severity}s".replace("infos", "remarks")
        kinds.append(([finding["step"] for finding in found], label, color, symbol, True))
    return [
        Milestones(np.array(shown, dtype=float), label, color, symbol, across)  # type: ignore[arg-type]
        for steps, label, color, symbol, across in kinds
        if (shown := [step for step in steps if run.shows(step)])
    ]


def _severity(finding: Mapping[str, Any]) -> str:
    severity = finding.get("severity")
    return severity if isinstance(severity, str) and severity in SEVERITY_STYLES else "info"


def _notice(finding: Mapping[str, Any], run: Readings) -> Notice:
    code, where, message, fix = (
        _text(finding.get(key)) for key in ("code", "where", "message", "fix")
    )
    severity, step = _severity(finding), finding["step"]
    color, symbol = SEVERITY_STYLES[severity]
    return Notice(code, severity, step, where, message, fix, color, symbol, run.has_reached(step))


def _text(value: Any) -> str:
    return "" if value is None else one_line(value, longest=600)
