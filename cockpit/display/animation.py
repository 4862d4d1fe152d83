"""A run as a GIF."""

from collections.abc import Sequence
from io import BytesIO

import numpy as np
from PIL import Image

from cockpit.display.figure import draw_screen
from cockpit.instruments.charts import Screen
from cockpit.instruments.readings import Readings

_DPI = 80
_FINAL_PAUSE = 5


def moments(run: Readings, count: int) -> list[Readings]:
    """The run as it stood at up to `count` logged steps, evenly spread along the step axis."""
    if not (steps := run.steps):
        return [run]
    chosen = steps
    if len(steps) > count:
        positions = run.step_axis.forward(steps)
        targets = np.linspace(positions[-1], positions[0], count)
        chosen = [steps[index] for index in np.unique(np.searchsorted(positions, targets))]
    return [run.until(step) for step in chosen]


def encode_gif(frames: Sequence[Screen], duration: float, loop: int | None) -> bytes:
    """Show each frame for `duration` milliseconds, and rest on the last."""
    # One palette for all frames keeps colours from flickering, and lets the file store differences.
    last = _render(frames[-1]).quantize(255, Image.Quantize.MAXCOVERAGE, dither=Image.Dither.NONE)
    images = [
        _render(frame).quantize(palette=last, dither=Image.Dither.NONE) for frame in frames[:-1]
    ]
    first, *rest = [*images, last]
    durations = [duration] * len(images) + [min(_FINAL_PAUSE * duration, 60_000)]
    options = {"duration": durations if rest else duration} | (
        {} if loop is None else {"loop": loop}
    )
    buffer = BytesIO()
    first.save(buffer, "GIF", save_all=True, append_images=rest, **options)
    return buffer.getvalue()


def _render(screen: Screen) -> Image.Image:
    figure = draw_screen(screen, _DPI)
    pixels, size = figure.canvas.print_to_buffer()  # type: ignore[attr-defined]
    return Image.frombytes("RGBA", size, pixels).convert("RGB")
