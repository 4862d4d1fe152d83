"""Several runs in the overlaid instruments of `cockpit compare`."""

from collections.abc import Mapping
from pathlib import Path

from cockpit.comparison import Run, Setting
from cockpit.comparison.discovery import outcome
from cockpit.comparison.overlays import styled
from cockpit.comparison.screen import comparison_screen
from cockpit.comparison.selection import Selection
from cockpit.dashboard.captions import caption_of_overlay
from cockpit.dashboard.wire import Json, Window, panel_json, row_json, style_json
from cockpit.instruments import Line, Readings, Screen
from cockpit.text import one_line


def overlay_json(runs: Mapping[str, Readings], log_steps: bool) -> Json:
    """The view "compare", with a line for each run."""
    screen = _screen(runs, None, log_steps)
    panels = _panels(screen)
    names = iter(panels)
    rows = [row_json([next(names) for _ in r.panels], r.widths, r.headings) for r in screen.rows]
    legend = [style_json(key) for key in screen.legend]
    footnotes = [note for note in screen.footnotes if "diverged" in note]
    return {"rows": rows, "panels": panels, "legend": legend, "footnotes": footnotes}


def zoomed_overlay_json(runs: Mapping[str, Readings], window: Window, log_steps: bool) -> Json:
    return _panels(_screen(runs, window, log_steps))


def _screen(runs: Mapping[str, Readings], window: Window | None, log_steps: bool) -> Screen:
    readings = {}
    for name, run in runs.items():
        # In a window, a run that diverges only later has not yet.
        ending = outcome(run.until(int(window[1])) if window else run)
        shown = (run.between(*window) if window else run).on_log_steps(log_steps)
        readings[Run(Path(name), name, *ending, log_file=Path(name))] = shown
    settings = [Setting((run,)) for run in readings]
    contenders = styled(settings, readings.__getitem__)
    return comparison_screen("", settings, settings, Selection("valid_loss", (), ()), contenders)


def _panels(screen: Screen) -> Json:
    """By title, which a user's key may share with one of ours. Each line gets its run's name."""
    runs = {
        (key.color, key.dash): one_line(key.label) for key in screen.legend if type(key) is Line
    }
    panels: Json = {}
    for panel in screen.panels:
        name = f"overlay:{panel.title}"
        sent: Json = panel_json(panel) | {"caption": caption_of_overlay(panel.title)}
        panels[f"own-{name}" if name in panels else name] = sent
        for mark in (mark for chart in sent["charts"] for mark in chart["marks"]):
            if mark["kind"] == "line":
                mark["name"] = runs.get((mark["color"], mark["dash"]), "")
    return panels
