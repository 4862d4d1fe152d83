"""Several runs in the overlaid instruments of `cockpit compare`."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np

from cockpit.comparison import Comparison, Run, Setting
from cockpit.comparison.run import ACCURACIES, LOSSES
from cockpit.comparison.selection import Selection
from cockpit.dashboard.captions import caption_of_overlay
from cockpit.dashboard.excerpt import excerpt
from cockpit.dashboard.layout import row_json
from cockpit.dashboard.wire import Json, panel_json, style_json
from cockpit.dashboard.wishes import Window
from cockpit.instruments import Readings, Screen
from cockpit.log import Log


def overlay_json(runs: Mapping[str, Readings], log_steps: bool) -> Json:
    """The view "compare", with a line for each run."""
    screen = _screen(runs, None, log_steps)
    names = _names(screen)
    rows = [
        row_json([names[id(panel)] for panel in row.panels], row.widths, row.headings)
        for row in screen.rows
    ]
    panels = {
        names[id(panel)]: panel_json(panel) | {"caption": caption_of_overlay(panel.title)}
        for panel in screen.panels
    }
    legend = [style_json(key) for key in screen.legend]
    return {"rows": rows, "panels": panels, "legend": legend, "footnotes": list(screen.footnotes)}


def zoomed_overlay_json(runs: Mapping[str, Readings], window: Window, log_steps: bool) -> Json:
    screen = _screen(runs, window, log_steps)
    names = _names(screen)
    return {names[id(panel)]: panel_json(panel) for panel in screen.panels}


def _screen(runs: Mapping[str, Readings], window: Window | None, log_steps: bool) -> Screen:
    settings = tuple(
        Setting((_run(name, run, excerpt(run, window) if window else run.log),))
        for name, run in runs.items()
    )
    return Comparison("", settings, settings, Selection("valid_loss", (), ())).screen(log_steps)


def _run(name: str, run: Readings, shown: Log) -> Run:
    found = {key: run.series(key) for key in ("mini_batch_loss", *LOSSES, *ACCURACIES)}
    final = {
        key: float(series.values[-1])
        for key, series in found.items()
        if series and (key not in ACCURACIES or series.values.any())
    }
    diverged = not np.isfinite([v for key, v in final.items() if key not in ACCURACIES]).all()
    return Run(Path(name), name, final, diverged, log_file=Path(name), log=shown)


def _names(screen: Screen) -> dict[int, str]:
    """By title, which a user's key may share with one of ours."""
    names: dict[int, str] = {}
    for panel in screen.panels:
        name = f"overlay:{panel.title}"
        names[id(panel)] = f"own-{name}" if name in names.values() else name
    return names
