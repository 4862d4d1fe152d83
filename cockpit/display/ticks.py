"""The densest round ticks whose labels keep clear of each other."""

import math
from collections.abc import Iterator, Sequence
from functools import lru_cache
from itertools import pairwise, product

import numpy as np
from matplotlib.ticker import Locator

from cockpit.display.style import TICK
from cockpit.instruments.axis import Axis
from cockpit.instruments.marks import Array
from cockpit.text import power_of_ten, typeset

Labels = dict[float, str]

_STRIDES = (1, 2, 3, 4, 5, 10, 20, 25, 50, 100, 200, 500, 1000, 5000)
_WIDEST_NAME = 105
_OVERHANG = 15


@lru_cache(maxsize=512)
def choose_ticks(axis: Axis, view: tuple[float, float], length: float, across: bool) -> Labels:
    """Labels by position, for an axis of `length` points that runs across or upwards."""
    low, high = sorted(view)
    start, end = axis.forward([low, high])
    if axis.ticks == "none" or not start < end:
        return {}

    def places(labels: Labels) -> Array:
        return (axis.forward(list(labels)) - start) / (end - start) * length

    def without_overhang(labels: Labels) -> Labels:
        rooms = np.minimum(places(labels), length - places(labels)) + _OVERHANG
        pairs = zip(labels.items(), rooms, strict=True)
        return {at: text for (at, text), room in pairs if TICK.width(text) / 2 <= room}

    def is_clear(labels: Labels) -> bool:
        gaps = np.diff(places(labels))
        if (gaps < (10.5 if axis.names else 16)).any():
            return False
        if not across:
            return True
        widths = [TICK.width(label) for label in labels.values()]
        return all(
            gap >= (a + b) / 2 + 14 for gap, (a, b) in zip(gaps, pairwise(widths), strict=True)
        )

    clear: Iterator[Labels] = filter(is_clear, _candidates(axis, low, high))
    clear = map(without_overhang, clear) if across else clear
    first = next(clear, {})
    # A single label gives no sense of scale, so a sparser choice with two is better.
    return first if len(first) > 1 else next((ticks for ticks in clear if len(ticks) > 1), first)


class PanelLocator(Locator):
    """Chooses anew when the reader zooms or the window changes."""

    def __init__(self, scale: Axis, across: bool) -> None:
        self.scale, self.across = scale, across

    def labels(self) -> Labels:
        assert self.axis is not None
        axes = self.axis.axes  # type: ignore[union-attr]
        pixels = axes.bbox.width if self.across else axes.bbox.height
        low, high = self.axis.get_view_interval()
        length = round(pixels / axes.figure.dpi * 72, 2)
        return choose_ticks(self.scale, (low, high), length, self.across)

    def label(self, at: float, _position: float) -> str:
        return self.labels().get(at) or typeset(at, 4)

    def __call__(self) -> Sequence[float]:
        return list(self.labels())


def _candidates(axis: Axis, low: float, high: float) -> Iterator[Labels]:
    """Sets of ticks, from dense to sparse."""
    if axis.names:
        rows = range(max(math.ceil(low), 0), min(math.floor(high) + 1, len(axis.names)))
        for stride in range(max(len(rows) // 60, 1), len(rows) + 1):
            # Weights and biases alternate, and an even stride would name only one kind.
            if stride % 2:
                names = {float(row): axis.names[row] for row in rows[::stride]}
                yield {at: TICK.shorten_name(n, _WIDEST_NAME) for at, n in names.items()}
        return
    if axis.scale == "log" and high > 5 * low > 0:
        yield from _logarithmic(low, high)
    if axis.scale == "symlog" and np.ptp(axis.forward([low, high])) > 1:
        yield from _symmetric(axis, low, high)
    yield from _linear(axis, low, high)


def _linear(axis: Axis, low: float, high: float) -> Iterator[Labels]:
    choices = []
    smallest = math.floor(math.log10((high - low) / 8))
    for exponent, factor in product(range(smallest, smallest + 3), (1, 2, 5)):
        step = factor * 10.0**exponent
        if step >= (high - low) / 8 and (axis.ticks != "integer" or step >= 1):
            values = [n * step for n in range(math.ceil(low / step), math.floor(high / step) + 1)]
            choices.append(dict(zip(values, _linear_labels(axis, values, exponent), strict=True)))
    yield from choices
    # On a short axis, two outer ticks say more than a single round one.
    for labels in filter(None, reversed(choices)):
        yield {at: labels[at] for at in (min(labels), max(labels))}


def _linear_labels(axis: Axis, values: list[float], exponent: int) -> list[str]:
    """Labels with the same number of decimals, for multiples of 10 to the `exponent`."""
    largest = max(map(abs, values), default=0)
    if axis.ticks == "percent" and largest < 100 and exponent > -7:
        labels = [f"{value:.{max(-exponent - 2, 0)}%}" for value in values]
    elif axis.ticks == "integer" and 1e4 <= largest < 1e9 and exponent >= 3:
        unit, letter = (1e6, "M") if largest >= 1e6 and exponent >= 5 else (1e3, "k")
        labels = [f"{value / unit:,g}{letter}" if value else "0" for value in values]
    elif 1e-3 <= largest < (1e9 if axis.ticks == "integer" else 1e6) or not largest:
        labels = [f"{value:,.{max(-exponent, 0)}f}" if value else "0" for value in values]
    else:
        labels = [_scientific(value, exponent) if value else "0" for value in values]
    return [label.replace("-", "−") for label in labels]


def _scientific(value: float, precision: int) -> str:
    exponent = math.floor(math.log10(abs(value)) + 1e-9)
    return f"{round(value / 10.0**exponent, exponent - precision):.12g}×{power_of_ten(exponent)}"


def _logarithmic(low: float, high: float) -> Iterator[Labels]:
    decades = range(math.floor(math.log10(low)), math.floor(math.log10(high)) + 1)
    is_plain = low > 1e-4 and high < 1e5
    if high < 300 * low:
        for factors in ((1, 2, 5), (1, 3)):
            values = [factor * 10.0**decade for decade in decades for factor in factors]
            yield {value: typeset(value) for value in values if low <= value <= high}
    for stride in _STRIDES:
        chosen = [d for d in decades if d % stride == 0 and low <= 10.0**d <= high]
        yield {10.0**d: typeset(10.0**d) if is_plain else _decade(d) for d in chosen}


def _symmetric(axis: Axis, low: float, high: float) -> Iterator[Labels]:
    nearest, largest = round(math.log10(axis.threshold)), max(-low, high)
    is_plain = nearest >= -3 and largest < 1e5
    for stride in _STRIDES:
        for first in (nearest, nearest + stride):
            decades = range(first, math.floor(math.log10(largest)) + 1, stride)
            above = {10.0**d: typeset(10.0**d) if is_plain else _decade(d) for d in decades}
            labels = {0.0: "0", **above, **{-at: "−" + label for at, label in above.items()}}
            yield {at: labels[at] for at in sorted(labels) if low <= at <= high}


def _decade(exponent: int) -> str:
    return {0: "1", 1: "10"}.get(exponent) or power_of_ten(exponent)
