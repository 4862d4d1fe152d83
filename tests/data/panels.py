"""What a finished run has to show."""

from PIL import Image

from cockpit.instruments import Readings, prepare_screen


def empty_instruments(log):
    """The title and message of each instrument of the primary screen that shows no data."""
    rows = prepare_screen("primary", Readings(log)).rows
    return {panel.title: panel.message for row in rows for panel in row.panels if not panel.charts}


def skipped(log):
    return {key for notes in log.notes.values() for key, note in notes.items() if "skipped" in note}


def is_drawn(path):
    """Whether the file is a wide picture in many colours."""
    with Image.open(path) as picture:
        return picture.width > 1000 and picture.convert("RGB").getcolors(100) is None
