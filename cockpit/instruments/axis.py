"""An axis of a chart, and the choice of a scale and of limits that suit its values."""

from dataclasses import KW_ONLY, dataclass, replace
from typing import Literal, get_args

import numpy as np
from numpy.typing import ArrayLike, NDArray

from cockpit.arguments import one_of
from cockpit.instruments.marks import Array

Scale = Literal["auto", "linear", "log", "symlog"]
Ticks = Literal["number", "integer", "percent", "none"]

# Plotting libraries overflow well before a float does, so larger values count as off the axis.
LARGEST = 1e100
_LOG_FROM_RATIO = 10
_SYMLOG_FROM_RATIO = 20
_STRAY_SHARE = 0.1
_MARGIN = 0.06


@dataclass(frozen=True)
class Axis:
    """What an instrument asks of an axis. `fitted` decides what it leaves open.

    Attributes:
        scale: "auto" turns logarithmic where the values span a wide range. "symlog" is
            sign(v) · log₁₀(1 + |v| / threshold), which has room for zero and negative values.
        limits: The values at the left or lower end, and at the right or upper end.
        names: Labels for the positions 0, 1, 2, ... in place of numbers.
    """

    label: str = ""
    scale: Scale = "auto"
    limits: tuple[float, float] | None = None
    _: KW_ONLY
    ticks: Ticks = "number"
    names: tuple[str, ...] = ()
    threshold: float = 1.0

    def __post_init__(self) -> None:
        one_of(self.scale, "scale", get_args(Scale))
        one_of(self.ticks, "ticks", get_args(Ticks))
        if self.limits is not None:
            first, last = map(float, self.limits)
            if first == last or not self.can_place(np.array([first, last])).all():
                raise ValueError(f"a {self.scale} axis cannot run from {first:g} to {last:g}")
            object.__setattr__(self, "limits", (first, last))

    @property
    def ends(self) -> tuple[float, float]:
        """The limits, or 0 and 1 where it has not been fitted."""
        return self.limits or (0, 1)

    def fraction(self, values: ArrayLike) -> Array:
        """How far each value lies on the way from the first end to the last."""
        first, last = self.forward(self.ends)
        return (self.forward(values) - first) / (last - first)

    def forward(self, values: ArrayLike) -> Array:
        """Positions along the axis, up to a shift and a factor."""
        values = np.asarray(values, dtype=float)
        if self.scale == "log":
            return np.log10(np.maximum(values, 1e-300))
        if self.scale == "symlog":
            return np.sign(values) * np.log1p(np.abs(values) / self.threshold) / np.log(10)
        return values

    def inverse(self, positions: ArrayLike) -> Array:
        positions = np.asarray(positions, dtype=float)
        if self.scale not in ("log", "symlog"):
            return positions
        decades = np.clip(positions, -250, 250)
        if self.scale == "log":
            return 10**decades
        return np.sign(decades) * self.threshold * np.expm1(np.abs(decades) * np.log(10))

    def can_place(self, values: Array) -> NDArray[np.bool_]:
        lowest = 1e-10 / LARGEST if self.scale == "log" else -LARGEST
        return (values >= lowest) & (values <= LARGEST)

    def fitted(self, values: Array, margin: float = _MARGIN) -> "Axis":
        """This axis with a definite scale, and with limits that hold all that it can place."""
        if self.limits is not None:
            return replace(self, scale="linear") if self.scale == "auto" else self
        axis = self._scaled(values[np.abs(values) <= LARGEST])
        values = values[axis.can_place(values)]
        if not values.size:
            return replace(axis, scale="linear", limits=(0.0, 1.0), ticks="none")
        low, high = axis.forward([values.min(), values.max()])
        size = 1.0 if axis.scale == "log" else max(abs(low), abs(high))
        # Differences at the level of rounding would only give tick labels of many digits.
        if size < 1 / LARGEST:
            room = 1.0
        elif high - low < 1e-3 * size:
            room = 0.1 * size
        else:
            room = margin * (high - low)
        lowest = 1e-10 / LARGEST if axis.scale == "log" else -LARGEST
        first, last = np.clip(axis.inverse([low - room, high + room]), lowest, LARGEST)
        return replace(axis, limits=(first, last))

    def _scaled(self, values: Array) -> "Axis":
        if self.scale in ("linear", "symlog"):
            return self
        sizes = np.abs(values[np.abs(values) > 1 / LARGEST])
        if not sizes.size:
            return replace(self, scale="linear")
        positive = values[values > 1 / LARGEST]
        if positive.size and self.scale == "log":
            return self
        if positive.size >= (1 - _STRAY_SHARE) * values.size:
            is_wide = positive.max() > _LOG_FROM_RATIO * positive.min()
            return replace(self, scale="log" if is_wide else "linear")
        if sizes.max() > _SYMLOG_FROM_RATIO * np.median(sizes):
            threshold = 10 ** np.floor(np.log10(np.quantile(sizes, 0.1)))
            return replace(self, scale="symlog", threshold=float(threshold))
        return replace(self, scale="linear")


def time_axis(times: ArrayLike, is_log: bool, unit: str = "step") -> Axis:
    """An axis that holds all of `times`."""
    ends = np.array([np.min(times), np.max(times)], dtype=float)
    axis = Axis(unit, "symlog" if is_log else "linear", ticks="integer")
    return axis.fitted(ends if np.ptp(ends) else ends + np.array([-1, 1]), margin=0.02)
