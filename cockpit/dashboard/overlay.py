"""The charts of the view "compare": a line for each setting, in the band of its seeds."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from cockpit.comparison import Setting
from cockpit.comparison.differences import differences
from cockpit.comparison.discovery import outcome
from cockpit.comparison.overlays import STYLES, Contender
from cockpit.comparison.screen import comparison_screen
from cockpit.comparison.settings import select
from cockpit.dashboard.captions import caption_of_overlay
from cockpit.dashboard.wire import LONGEST_TEXT, Json, Window, panel_json, row_json, style_json
from cockpit.instruments import Readings, Screen
from cockpit.instruments.charts import Table
from cockpit.text import one_line


class Overlaid(NamedTuple):
    """A setting with the readings of each of its runs. Its `place` fixes its colour and dashes."""

    place: int
    setting: Setting
    readings: tuple[Readings, ...]


def overlay_json(shown: Sequence[Overlaid], rivals: Sequence[Setting], log_steps: bool) -> Json:
    """`rivals` are the settings of a sweep, for its tuning curve."""
    screen = _screen(shown, rivals, None, log_steps)
    panels = _panels(screen)
    names = iter(panels)
    rows = [row_json([next(names) for _ in r.panels], r.widths, r.headings) for r in screen.rows]
    legend = [style_json(k) | {"place": s.place} for k, s in zip(screen.legend, shown, strict=True)]
    sheet = {"rows": rows, "panels": panels, "legend": legend, "footnotes": [screen.footnotes[0]]}
    return sheet | {"differences": list(map(_table, screen.tables))}


def zoomed_overlay_json(shown: Sequence[Overlaid], window: Window, log_steps: bool) -> Json:
    return _panels(_screen(shown, (), window, log_steps))


def _screen(
    shown: Sequence[Overlaid], rivals: Sequence[Setting], window: Window | None, log_steps: bool
) -> Screen:
    contenders = [_contender(overlaid, window, log_steps) for overlaid in shown]
    settings = [contender.setting for contender in contenders]
    # Of the whole runs, so that a zoom keeps the same layers.
    whole = contenders if window is None else [_contender(each, None, log_steps) for each in shown]
    return comparison_screen("", rivals, settings, select(rivals), contenders, differences(whole))


def _contender(overlaid: Overlaid, window: Window | None, log_steps: bool) -> Contender:
    readings = {}
    for run, whole in zip(overlaid.setting.runs, overlaid.readings, strict=True):
        # In a window, a run that diverges only later has not yet.
        so_far = whole.until(int(window[1])) if window else whole
        final, diverged = outcome(so_far)
        diverged |= run.diverged and so_far.has_reached(None)
        # Without its curves by epoch, it is drawn against the step, and zooms with the rest.
        drawn = replace(run, final=final, diverged=diverged, by_epoch={})
        readings[drawn] = (whole.between(*window) if window else whole).on_log_steps(log_steps)
    setting = replace(overlaid.setting, runs=tuple(readings))
    return Contender(setting, readings, *STYLES[overlaid.place])


def _table(table: Table) -> Json:
    return {
        "title": table.title,
        "columns": list(map(one_line, table.columns)),
        "rows": [list(map(one_line, row)) for row in table.rows],
        "numeric": table.numeric,
        "notes": [one_line(note, LONGEST_TEXT) for note in table.notes],
    }


def _panels(screen: Screen) -> Json:
    """By title, which a user's key may share with one of ours."""
    panels: Json = {}
    for panel in screen.panels:
        name = f"overlay:{panel.title}"
        sent = panel_json(panel) | {"caption": caption_of_overlay(panel.title)}
        panels[f"own-{name}" if name in panels else name] = sent
    return panels
