"""The examples whose labels may be wrong: their scores as a chart, and their ranking as text."""

from typing import Any

import numpy as np

from cockpit.dashboard.wire import Json, id_text, value_text
from cockpit.instruments import Axis, Chart, Instrument, Points, Readings, Rule
from cockpit.instruments.marks import Mark
from cockpit.instruments.palette import BLUE, RED
from cockpit.log import Log
from cockpit.log.suspect_table import headline

_NUMBERS = {"score": "Score", "loss": "Mean loss", "seen": "Times seen"}
_CLASSES = {"label": "Label", "predicted": "Predicted"}


class SuspectScores(Instrument):
    """The scores in the order of the ranking, with the cut."""

    name = "examples:scores"
    title = "Scores"

    def prepare(self, run: Readings) -> Chart:
        suspects = run.log.suspects()
        scores = np.array([suspect["score"] for suspect in suspects], dtype=float)
        is_flagged = np.array([suspect["flagged"] for suspect in suspects])
        ranks, cut = np.arange(1.0, len(scores) + 1), run.log.suspect_totals.get("cut")
        marks: list[Mark] = [] if cut is None else [Rule(cut, label="cut")]
        for chosen, color, label in ((~is_flagged, BLUE, "others"), (is_flagged, RED, "flagged")):
            if chosen.any():
                marks.append(Points(ranks[chosen], scores[chosen], color=color, label=label))
        return Chart(marks, Axis("rank", ticks="integer"), Axis("score"))


def suspects_json(log: Log) -> Json:
    """A row has the id, the `numeric` cells, and whether it is flagged."""
    suspects = log.suspects()
    first = suspects[0] if suspects else {}
    numbers = {key: title for key, title in (_NUMBERS | _CLASSES).items() if key in first}
    return {
        "headline": headline(log),
        "columns": ["Example", "Rank", *numbers.values(), "Flag"],
        "numeric": 1 + len(numbers),
        "rows": [
            [
                _name(suspect),
                f"{rank:,}",
                *((id_text if key in _CLASSES else value_text)(suspect[key]) for key in numbers),
                suspect["flagged"],
            ]
            for rank, suspect in enumerate(suspects, 1)
        ],
    }


def _name(suspect: dict[str, Any]) -> str:
    """A hash would not help anybody find the example."""
    if suspect.get("step") is None:
        return id_text(suspect["id"])
    return f"row {suspect.get('row')} of step {suspect['step']}"
