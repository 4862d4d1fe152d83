"""A log as the rules read it."""

import math
import re
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Callable
from functools import cached_property
from typing import Any, NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from cockpit.diagnosis.schema import has_form, in_form
from cockpit.log import Log
from cockpit.log.vitals import RATE

Floats = NDArray[np.float64]
T = TypeVar("T")

HELD_OUT_METRIC = re.compile(
    r"(val|valid|validation|eval|dev|test)[_/ .-].*|.*[_/](val|valid|validation|test)", re.I
)


class Curve(NamedTuple):
    steps: Floats
    values: Floats

    def where(self, mask: Any) -> "Curve":
        return Curve(self.steps[mask], self.values[mask])

    def finite(self) -> "Curve":
        return self.where(np.isfinite(self.values))

    def between(self, first: float, last: float) -> Floats:
        return self.values[(self.steps >= first) & (self.steps <= last)]


class Inspection(NamedTuple):
    """Numbers by tensor at one step, with the table that describes the tensors. NaN is unknown."""

    step: int
    table: dict[str, list[Any]]
    values: Floats

    def by_name(self) -> dict[str, float]:
        return dict(zip(self.table["names"], self.values.tolist(), strict=True))

    @property
    def matrices(self) -> NDArray[np.bool_]:
        return np.array([len(shape) > 1 for shape in self.table["shapes"]], dtype=bool)


def curve(points: dict[Any, Any]) -> Curve:
    pairs = sorted((s, v) for s, v in points.items() if type(v) in (int, float))
    return Curve(*np.array(pairs, dtype=float).reshape(-1, 2).T)


def median(values: Any) -> float:
    """Of the finite values, or NaN, which fails every comparison."""
    ordered = sorted(v for v in np.asarray(values, dtype=float).tolist() if math.isfinite(v))
    middle = len(ordered) // 2
    return ordered[middle] / 2 + ordered[~middle] / 2 if ordered else math.nan


def once_per_run(derive: Callable[["Run"], T]) -> Callable[["Run"], T]:
    """For what several rules need."""

    def remembered(run: "Run") -> T:
        if derive not in run.derived:
            run.derived[derive] = derive(run)
        return run.derived[derive]

    return remembered


class Run:
    """Sorted by step, and without the observations that have the wrong form."""

    def __init__(self, log: Log) -> None:
        self.log = log
        self._raw: dict[str, list[tuple[int, Any]]] = defaultdict(list)
        for step in sorted(log.observations):
            for key, value in log.observations[step].items():
                self._raw[key].append((step, value))
        self._checked: dict[str, list[tuple[int, Any]]] = {}
        self.derived: dict[Any, Any] = {}

    def seen(self, key: str) -> list[tuple[int, Any]]:
        """The steps and values of an observation."""
        if key not in self._checked:
            pairs = ((step, in_form(key, value)) for step, value in self._raw.get(key, ()))
            self._checked[key] = [pair for pair in pairs if pair[1] is not None]
        return self._checked[key]

    def usually(self, key: str) -> tuple[int, Any] | None:
        """The first sighting, if there is one on most of the inspections since."""
        seen = self.seen(key)
        inspections = [step for step, _ in self.seen("inputs") if seen and step >= seen[0][0]]
        return seen[0] if seen and len(seen) >= 0.8 * len(inspections) else None

    def before_nan(self, key: str) -> list[tuple[int, Any]]:
        return [pair for pair in self.seen(key) if pair[0] < self.first_nan]

    def by_tensor(self, key: str, steps: slice = slice(None)) -> list[Inspection]:
        """A list by tensor, at the chosen ones of the inspections before the first NaN."""
        tables = self.seen("tensors")
        starts, inspections = [step for step, _ in tables], []
        for step, values in [p for p in self._raw.get(key, ()) if p[0] < self.first_nan][steps]:
            place = bisect_right(starts, step) - 1
            table = tables[place][1] if place >= 0 else None
            if table and has_form(key, values) and len(values) == len(table["names"]):
                inspections.append(Inspection(step, table, np.array(values, dtype=float)))
        return inspections

    def series(self, key: str) -> Curve:
        """A quantity or a metric."""
        return curve(dict(zip(*self.log.series(key), strict=True)))

    @cached_property
    def _vitals(self) -> dict[str, Curve]:
        vitals = self.log.vitals.items()
        return {key: Curve(*(np.array(column, dtype=float) for column in s)) for key, s in vitals}

    @cached_property
    def all_losses(self) -> Curve:
        """Of the training batches."""
        losses = self._vitals["loss"]
        return losses if len(losses.steps) else self.series("train_loss")

    @cached_property
    def losses(self) -> Curve:
        """Until the first NaN."""
        return self.all_losses.where(self.all_losses.steps < self.first_nan)

    @cached_property
    def rates(self) -> Curve:
        """The highest learning rate of any group."""
        groups = [curve.finite() for key, curve in self._vitals.items() if RATE.fullmatch(key)]
        steps, places = np.unique(np.concatenate([g.steps for g in groups]), return_inverse=True)
        highest = np.full(len(steps), -np.inf)
        np.maximum.at(highest, places, np.concatenate([group.values for group in groups]))
        return Curve(steps, highest)

    @cached_property
    def spikes(self) -> list[tuple[int, dict[str, Any]]]:
        """The steps and data of the `spike` events."""
        events = (event for event in self.log.events if event["event"] == "spike")
        pairs = ((event["step"], in_form("spike", event["data"])) for event in events)
        return sorted((pair for pair in pairs if pair[1] is not None), key=lambda pair: pair[0])

    @cached_property
    def first_nan(self) -> float:
        """The step of the first NaN or Inf, or infinity."""
        curves = self.all_losses, self._vitals["grad_norm"]
        firsts = [s for c in curves for s in c.steps[~np.isfinite(c.values)][:1].tolist()]
        return min([*firsts, *(step for step, _ in self.seen("non_finite")), math.inf])
