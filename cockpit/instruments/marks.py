"""The shapes of which charts are made: arrays and styles, with no tie to a plotting library.

Marks check their arguments, so that a mistake shows in the instrument that made it.
"""

import re
from dataclasses import KW_ONLY, dataclass
from typing import Literal, final, get_args

import numpy as np
from numpy.typing import NDArray

from cockpit.arguments import one_of
from cockpit.instruments.palette import BLUE, GREY

Array = NDArray[np.float64]
Dash = Literal["solid", "dashed", "dotted"]
Symbol = Literal["circle", "square", "diamond", "cross", "up", "down", "right"]


@dataclass(eq=False)
class _Styled:
    _: KW_ONLY
    color: str = BLUE
    opacity: float = 1.0
    label: str = ""
    # Names the marks of one run among several, whose colours may repeat.
    curve: str = ""

    def _accept(self, *vectors: str) -> None:
        """Check the style, and make the named fields float vectors of one length."""
        if not re.fullmatch("#[0-9a-fA-F]{6}", self.color):
            raise ValueError(f"a colour is written '#rrggbb', not {self.color!r}")
        if not 0 <= self.opacity <= 1:
            raise ValueError(f"opacity lies between 0 and 1, not at {self.opacity}")
        for name in vectors:
            setattr(self, name, np.atleast_1d(np.asarray(getattr(self, name), dtype=float)))
        shapes = [getattr(self, name).shape for name in vectors]
        if len(set(shapes)) > 1 or any(len(shape) != 1 for shape in shapes):
            raise ValueError(f"{', '.join(vectors)} must be vectors of one length, not {shapes}")


@final
@dataclass(eq=False)
class Line(_Styled):
    """A line through (x, y), broken where a value is not finite. `width` is in points."""

    x: Array
    y: Array
    _: KW_ONLY
    dash: Dash = "solid"
    width: float = 1.6

    def __post_init__(self) -> None:
        self._accept("x", "y")
        one_of(self.dash, "dash", get_args(Dash))


@final
@dataclass(eq=False)
class Points(_Styled):
    """A symbol at each (x, y). `size` is in points; hollow symbols stand for inexact values."""

    x: Array
    y: Array
    _: KW_ONLY
    symbol: Symbol = "circle"
    size: float = 4.0
    hollow: bool = False

    def __post_init__(self) -> None:
        self._accept("x", "y")
        one_of(self.symbol, "symbol", get_args(Symbol))


@final
@dataclass(eq=False)
class Band(_Styled):
    """The area between `low` and `high`, with an outline of `outline` points."""

    x: Array
    low: Array
    high: Array
    _: KW_ONLY
    opacity: float = 0.25
    outline: float = 0.0

    def __post_init__(self) -> None:
        self._accept("x", "low", "high")


@final
@dataclass(eq=False)
class Bars(_Styled):
    """A histogram, with one edge more than it has heights."""

    edges: Array
    heights: Array

    def __post_init__(self) -> None:
        self._accept("heights")
        self.edges = _edges(self.edges, len(self.heights))


@final
@dataclass(eq=False)
class Rule(_Styled):
    """A dashed line across the chart at height `y`: a threshold or a reference."""

    y: float
    _: KW_ONLY
    color: str = GREY

    def __post_init__(self) -> None:
        self._accept()
        self.y = float(self.y)


@final
@dataclass(eq=False)
class Heatmap:
    """`values[i, j]` colours the cell in x bin i and y bin j.

    NaN leaves a cell blank, and an infinite value raises the alarm colour. `marginals` asks for
    the sums along both axes beside the map.
    """

    x_edges: Array
    y_edges: Array
    values: Array
    _: KW_ONLY
    marginals: bool = False

    def __post_init__(self) -> None:
        self.values = np.asarray(self.values, dtype=float)
        if self.values.ndim != 2:
            raise ValueError(f"a heat map needs a matrix, not the shape {self.values.shape}")
        self.x_edges = _edges(self.x_edges, self.values.shape[0])
        self.y_edges = _edges(self.y_edges, self.values.shape[1])


Mark = Line | Points | Band | Bars | Rule | Heatmap


def _edges(edges: Array, bins: int) -> Array:
    edges = np.asarray(edges, dtype=float)
    if not bins or edges.shape != (bins + 1,):
        raise ValueError(f"{bins} bins do not go with edges of shape {edges.shape}")
    if not np.isfinite(edges).all() or (edges[1:] < edges[:-1]).any():
        raise ValueError("the edges of bins must be finite and ascending")
    return edges
