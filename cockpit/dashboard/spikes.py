"""The evidence on each spike, as the text that a click on its mark shows."""

import math
from collections.abc import Mapping
from itertools import zip_longest
from typing import Any

from cockpit.dashboard.wire import LONGEST_TEXT, Json, id_text, value_text
from cockpit.instruments import Readings
from cockpit.instruments.spikes import SPIKE_STYLES, spike_label
from cockpit.text import one_line

MOST_SPIKES = 500
_MOST_EXAMPLES, _MOST_LAYERS = 64, 12
_NUMBERS = {
    "loss": "loss",
    "usual_loss": "usual loss",
    "grad_norm": "gradient norm",
    "usual_grad_norm": "usual gradient norm",
    "other_loss": "loss on other rows",
    "epoch": "epoch",
    "rank": "rank",
}


def spikes_json(run: Readings) -> list[Json]:
    """In the order of their steps. Of very many, the highest."""
    highest = sorted(run.spikes, key=_height, reverse=True)[:MOST_SPIKES]
    return [_spike_json(event) for event in sorted(highest, key=lambda event: event["step"])]


def _height(event: Mapping[str, Any]) -> float:
    match event["data"]:
        case {"loss": float() as loss, "usual_loss": float() as usual}:
            return math.inf if math.isnan(loss - usual) else loss - usual
    return 0.0


def _spike_json(event: Mapping[str, Any]) -> Json:
    """A program may log events of this kind itself, with any data."""
    data, label = event["data"], spike_label(event)
    rows, ids, losses, layers = (
        found if isinstance(found := data.get(key), list) else []
        for key in ("rows", "ids", "row_losses", "layers")
    )
    columns = [("Example", ids, id_text), ("Row", rows, id_text), ("Loss", losses, value_text)]
    texts = {name: list(map(show, some[:_MOST_EXAMPLES])) for name, some, show in columns if some}
    known = {key: data[key] for key in _NUMBERS if data.get(key) is not None}
    if known.get("rank") == 0:
        del known["rank"]
    return {
        "step": event["step"],
        "cause": label.removeprefix("spike: "),
        "mark": dict(zip(("color", "symbol"), SPIKE_STYLES[label], strict=True)),
        "why": one_line(data.get("why") or "", LONGEST_TEXT),
        "numbers": [[_NUMBERS[key], value_text(value)] for key, value in known.items()],
        "layers": [one_line(layer) for layer in layers[:_MOST_LAYERS]],
        "columns": list(texts),
        "examples": [list(row) for row in zip_longest(*texts.values(), fillvalue="")],
        "more_examples": max(len(rows), len(ids), _MOST_EXAMPLES) - _MOST_EXAMPLES,
    }
