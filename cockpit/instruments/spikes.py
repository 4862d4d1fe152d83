"""The spikes of a run, marked on its vitals by their cause."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from cockpit.instruments.marks import Points, Symbol
from cockpit.instruments.palette import INK, PURPLE, RED
from cockpit.instruments.readings import Readings
from cockpit.instruments.series import Series

# The dashboard knows a spike's mark by the start of its label.
SPIKE_STYLES: dict[str, tuple[str, Symbol]] = {
    "spike: data": (PURPLE, "circle"),
    "spike: optimizer": (RED, "square"),
    "spike: unknown": (INK, "diamond"),
}


def spike_label(event: Mapping[str, Any]) -> str:
    label = f"spike: {event['data'].get('cause')}"
    return label if label in SPIKE_STYLES else "spike: unknown"


def spike_marks(run: Readings, vital: Series) -> list[Points]:
    """One on the curve for every spike. They are marks of their own, so thinning drops none."""
    marks = []
    for label, (color, symbol) in SPIKE_STYLES.items():
        steps = [event["step"] for event in run.spikes if spike_label(event) == label]
        if steps and (at := vital.where(np.isin(vital.steps, steps))):
            size = 6.5 if len(run.spikes) < 40 else 4.5
            marks.append(
                Points(at.steps, at.values, color=color, symbol=symbol, size=size, label=label)
            )
    return marks
