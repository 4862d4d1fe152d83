"""A screen as a file, in the format that its name asks for."""

from pathlib import Path

from cockpit.instruments.charts import Screen
from cockpit.log.paths import StrPath, expand_home

FORMATS = (".png", ".pdf", ".svg")


def picture_path(file: StrPath) -> Path:
    """`file` as a path, once its suffix is known to be that of a picture."""
    path = expand_home(file)
    if path.suffix.lower() not in FORMATS:
        raise ValueError(f"{path}: the name of a picture must end in one of {', '.join(FORMATS)}")
    return path


def save_screen(screen: Screen, file: StrPath) -> Path:
    """Draw `screen` into `file`, making its folder if need be."""
    from cockpit.display.figure import draw_screen

    path = picture_path(file)
    return draw_screen(screen).save(path)
