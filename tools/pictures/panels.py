"""Whole panels: that of the demo, and those of the tutorial.

They are measured at a fixed interval, so that a busy machine draws the same pictures.
"""

import shutil
import subprocess
import sys
from functools import partial
from pathlib import Path
from unittest.mock import patch

from cockpit import Cockpit, CockpitPlotter, demo
from tools.blocks import blocks
from tools.pictures.cache import cached
from tools.pictures.files import write_png
from tools.public import ROOT

_INTERVAL, _DPI = 15, 100


def _draw(log: Path, path: Path) -> None:
    write_png(path, CockpitPlotter(log).plot(show_plot=False).encode("png", _DPI))


def draw_demo(path: Path) -> None:
    def train(folder: Path) -> None:
        with patch.object(demo, "Cockpit", partial(Cockpit, track_interval=_INTERVAL)):
            demo.run_demo(folder)

    _draw(cached("demo", Path(demo.__file__).read_text("utf-8"), train) / "digits.json", path)


def draw_tutorial(path: Path, mended: bool) -> None:
    """The tutorial's first run, or its last one."""
    script, page = ROOT / "examples" / "tutorial.py", blocks(ROOT / "docs" / "tutorial.md")
    changes = [block for block in page if block.language == "diff" and mended]
    watched = [c[2:] for block in page for c in block.commands() if c[:2] == ["cockpit", "watch"]]
    arguments = watched[-1 if mended else 0]

    def train(folder: Path) -> None:
        shutil.copy(script, folder / "train.py")
        for change in changes:
            change.apply_to(folder / "train.py")
        command = [sys.executable, "-m", "cockpit", "watch", f"--track-interval={_INTERVAL}"]
        subprocess.run([*command, *arguments], cwd=folder, check=True)

    recipe = script.read_text("utf-8"), [change.code for change in changes], arguments
    (log,) = cached("tutorial", recipe, train).rglob("model.json")
    _draw(log, path)
