"""A screen as a file, in the format that its name asks for."""

import os
from pathlib import Path

from cockpit.instruments.charts import Screen
from cockpit.log.paths import expand_home

FORMATS = (".png", ".pdf", ".svg")


def picture_path(file: str | os.PathLike[str]) -> Path:
    """`file` as a path, once its suffix is known to be that of a picture."""
    path = expand_home(file)
    if path.suffix.lower() not in FORMATS:
        raise ValueError(f"{path}: the name of a picture must end in one of {', '.join(FORMATS)}")
    return path


def save_screen(screen: Screen, file: str | os.PathLike[str]) -> Path:
    """Draw `screen` into `file`, making its folder if need be."""
    from cockpit.display.figure import draw_screen

    path = picture_path(file)
    content = draw_screen(screen).encode(path.suffix.lower().removeprefix("."))
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content)
    return path
