"""What a page asks to see, and what it gets: panels as strict JSON, and patches between states."""

import json
from collections.abc import Sequence
from dataclasses import replace
from typing import Annotated, Any

import msgspec
import numpy as np

from cockpit.arguments import one_of
from cockpit.instruments import Axis, Chart, Heatmap, Panel
from cockpit.instruments.charts import Heading
from cockpit.instruments.settling import settle
from cockpit.text import one_line, typeset

VIEWS = ("overview", "primary", "secondary", "layers", "events", "summary", "examples", "compare")
MOST_COMPARED = 12
LONGEST_TEXT = 1000

Window = tuple[float, float]
Json = dict[str, Any]

_LONGEST_VALUE = 120


class ViewRequest(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """The data of a `watch` message.

    Attributes:
        run: A name from the list of runs, or None for the one written last.
        window: The steps that the page has zoomed in on.
        step: Where the slider stands, or None for the latest.
        compared: A run of each setting that the view "compare" overlays. Its place gives the
            colour, so "" keeps the place of one that was taken out.
    """

    run: str | None = None
    view: str = "overview"
    window: Window | None = None
    step: int | None = None
    log_steps: bool = False
    compared: Annotated[tuple[str, ...], msgspec.Meta(max_length=MOST_COMPARED)] | None = None

    def __post_init__(self) -> None:
        one_of(self.view, "view", VIEWS)
        if not all(abs(step) < 2**63 for step in (self.step or 0, *(self.window or ()))):
            raise ValueError("a step must fit into 64 bits")
        if self.window is not None and self.window[0] >= self.window[1]:
            raise ValueError('"window" must be a first and a later last step')


def dumps(message: Any) -> str:
    """In ASCII, since a name in a log may hold what UTF-8 cannot."""
    return json.dumps(message, allow_nan=False, separators=(",", ":"))


def settled_json(panel: Panel) -> Json:
    """A panel fresh from its instrument. Milestones stay steps: the page may rescale their axis."""
    bare = tuple(replace(chart, milestones=()) for chart in panel.charts)
    with np.errstate(all="ignore"):
        settled = settle([replace(panel, charts=bare)])[0]
    pairs = zip(settled.charts, panel.charts, strict=True)
    charts = tuple(replace(chart, milestones=fresh.milestones) for chart, fresh in pairs)
    return panel_json(replace(settled, charts=charts))


def panel_json(panel: Panel) -> Json:
    """A panel that has been settled."""
    return {
        "title": one_line(panel.title),
        "message": one_line(panel.message, LONGEST_TEXT),
        "readout": one_line(panel.readout),
        "remarks": [one_line(remark, LONGEST_TEXT) for remark in panel.remarks],
        "legend": [style_json(mark) for mark in panel.legend if not isinstance(mark, Heatmap)],
        "charts": [_chart(chart) for chart in panel.charts],
    }


def style_json(mark: Any) -> Json:
    """A mark without its data, as a legend needs it."""
    style = {k: v for k, v in vars(mark).items() if not isinstance(v, np.ndarray)}
    texts = {key: one_line(style.get(key, "")) for key in ("label", "curve")}
    return {"kind": type(mark).__name__.lower(), **style, **texts}


def numbers(array: Any) -> list[Any]:
    """Whole numbers without a fraction, NaN as null, and ±∞ as texts that `Number` reads."""
    array = np.asarray(array, dtype=float)
    is_finite = np.isfinite(array)
    finite = np.where(is_finite, array, 0)
    is_whole = bool((np.abs(finite) < 2**53).all() and (finite == np.rint(finite)).all())
    items = (finite.astype(np.int64) if is_whole else finite).astype(object)
    items[np.isnan(array)] = None
    items[array == np.inf], items[array == -np.inf] = "Infinity", "-Infinity"
    return items.tolist()


def value_text(value: Any, longest: int = _LONGEST_VALUE) -> str:
    """Any value of a log as one short line."""
    if isinstance(value, bool):
        return "yes" if value else "no"
    if isinstance(value, int):
        return f"{value:,}"
    if isinstance(value, float):
        return typeset(value, 4)
    if isinstance(value, list):
        value = ", ".join(value_text(item) for item in value[:longest])
    elif isinstance(value, dict):
        value = ", ".join(f"{key} {value_text(item)}" for key, item in value.items())
    return "none" if value is None else one_line(value, longest)


def id_text(value: Any) -> str:
    """As the user wrote it, without the separators of a number, so that they can search for it."""
    return one_line(value, _LONGEST_VALUE)


def _chart(chart: Chart) -> Json:
    return {
        "x": _axis(chart.x),
        "y": _axis(chart.y),
        "color": _axis(chart.color),
        "square": chart.square,
        "timed": chart.x.label == "step",
        "marks": [_mark(mark) for mark in chart.marks],
        "flags": [_mark(mark) for mark in chart.flags],
        "milestones": [_mark(kind) for kind in chart.milestones],
    }


def _axis(axis: Axis) -> Json:
    return {
        **vars(axis),
        "label": one_line(axis.label),
        "limits": list(axis.ends),
        "names": [one_line(name) for name in axis.names],
    }


def _mark(mark: Any) -> Json:
    arrays = {k: numbers(v) for k, v in vars(mark).items() if isinstance(v, np.ndarray)}
    return style_json(mark) | arrays


def difference(old: Any, new: Any) -> Json | None:
    """What turns `old` into `new` in static/patches.js, or None. A list that grew sends its end."""
    if old is new or old == new:
        return None
    if isinstance(old, dict) and isinstance(new, dict):
        changes = {k: difference(old[k], v) if k in old else {"set": v} for k, v in new.items()}
        dropped = [key for key in old if key not in new]
        return {"members": {k: v for k, v in changes.items() if v}, "drop": dropped}
    if isinstance(old, list) and isinstance(new, list):
        if len(old) == len(new) and isinstance(new[0], dict):
            items = enumerate(map(difference, old, new))
            return {"items": {str(index): change for index, change in items if change}}
        pairs = enumerate(zip(old, new, strict=False))
        kept = next((i for i, (a, b) in pairs if a != b), min(len(old), len(new)))
        if kept:
            return {"keep": kept, "append": new[kept:]}
    return {"set": new}


def row_json(names: list[str], widths: Sequence[float], headings: Sequence[Heading]) -> Json:
    return {"panels": names, "widths": list(widths), "headings": list(map(vars, headings))}
