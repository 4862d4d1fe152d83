"""A run as a GIF."""

from collections.abc import Sequence
from io import BytesIO

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from cockpit.display.figure import draw_screen
from cockpit.instruments.charts import Screen
from cockpit.instruments.readings import Readings

_DPI = 80
_FINAL_PAUSE = 5
_EXACT_COLORS = 48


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
    final = _render(frames[-1])
    palette = _palette(final)
    first, *rest = [*(_indexed(_render(f), palette) for f in frames[:-1]), _indexed(final, palette)]
    durations = [duration] * len(rest) + [min(_FINAL_PAUSE * duration, 60_000)]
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


def _palette(image: Image.Image) -> NDArray[np.uint8]:
    """The commonest colours as they are, for the flat areas, and a spread of the others."""
    colors, _, counts = _distinct_colors(image)
    spread = image.quantize(255 - _EXACT_COLORS, Image.Quantize.MAXCOVERAGE).getpalette()
    others = np.array(spread, dtype=np.uint8).reshape(-1, 3)[: 255 - _EXACT_COLORS]
    return np.unique(np.vstack([colors[np.argsort(-counts)[:_EXACT_COLORS]], others]), axis=0)


def _indexed(image: Image.Image, palette: NDArray[np.uint8]) -> Image.Image:
    """Each pixel as its nearest colour. Pillow's own search rounds, and confuses pale tints."""
    colors, pixels, _ = _distinct_colors(image)
    choices = palette.astype(float)
    nearest = ((choices**2).sum(axis=1) - 2 * (colors @ choices.T)).argmin(axis=1)
    indexed = Image.frombytes("P", image.size, nearest.astype(np.uint8)[pixels].tobytes())
    indexed.putpalette(palette.tobytes())
    return indexed


def _distinct_colors(image: Image.Image) -> tuple[NDArray[np.uint8], NDArray, NDArray]:
    """The colours that occur, each pixel's index among them, and how often each occurs."""
    packed = np.frombuffer(image.convert("RGBA").tobytes(), dtype=np.uint32)
    codes, counts = np.unique(packed, return_counts=True)
    return codes.view(np.uint8).reshape(-1, 4)[:, :3], np.searchsorted(codes, packed), counts
