"""Instruments on the distribution of the elements of per-sample gradients."""

from bisect import bisect_right

import numpy as np

from cockpit.instruments.axis import LARGEST, Axis
from cockpit.instruments.charts import Chart
from cockpit.instruments.instrument import Instrument
from cockpit.instruments.marks import Array, Bars, Heatmap
from cockpit.instruments.palette import GREEN
from cockpit.instruments.readings import Readings, as_numbers


class GradientHistogram(Instrument):
    """The latest counts of gradient elements."""

    title = "Gradient elements"
    keys = ("hist_1d",)
    hint = "Track GradHist1d."

    def prepare(self, run: Readings) -> Chart:
        if not (latest := latest_histogram(run, "hist_1d", "edges")):
            raise self.unreadable("finite counts that go with the edges")
        step, counts, (edges,) = latest
        return Chart(
            [Bars(edges, counts, color=GREEN, opacity=0.8)],
            Axis("per-sample gradient element", "linear", occupied(edges, counts)),
            Axis("count", "log", (0.5, 3 * max(counts.max(), 1))),
            readout=f"step {step:,}",
            step=step,
            remarks=_staleness(run, "hist_1d", step),
        )


class JointHistogram(Instrument):
    """The latest counts of gradient elements against the value of their parameter.

    Args:
        tensor: The index of one tensor, or None for the whole network.
    """

    hint = "Track GradHist2d."

    def __init__(self, tensor: int | None = None, title: str = "Gradient against parameter"):
        self.prefix = "" if tensor is None else f"param_{tensor}_"
        self.title, self.keys = title, (self.prefix + "hist_2d",)

    def prepare(self, run: Readings) -> Chart:
        key, is_whole = self.keys[0], not self.prefix
        latest = latest_histogram(run, key, self.prefix + "x_edges", self.prefix + "y_edges")
        if not latest:
            raise self.unreadable("finite counts that go with the edges")
        step, counts, (x_edges, y_edges) = latest
        x_label = "per-sample gradient element" if is_whole else "gradient"
        return Chart(
            [Heatmap(x_edges, y_edges, np.where(counts > 0, counts, np.nan), marginals=is_whole)],
            Axis(x_label, "linear", occupied(x_edges, counts.sum(axis=1))),
            Axis("parameter", "linear", occupied(y_edges, counts.sum(axis=0))),
            color=Axis("count", "log", (1, max(counts.max(), 10))),
            readout=f"step {step:,}" if is_whole else "",
            step=step,
            remarks=_staleness(run, key, step),
        )


def latest_histogram(
    run: Readings, key: str, *edge_keys: str
) -> tuple[int, Array, list[Array]] | None:
    """The step, counts and edges of the last histogram that can be drawn."""
    edge_columns = [run.column(edge_key) for edge_key in edge_keys]
    steps, histograms = run.column(key)
    for step, histogram in zip(reversed(steps), reversed(histograms), strict=True):
        counts = as_numbers(histogram)
        if counts is None or not (np.abs(counts) < LARGEST / 10).all():
            continue
        found = [
            as_numbers(values[index - 1])
            for at, values in edge_columns
            if (index := bisect_right(at, step))
        ]
        edges = [edge for edge in found if edge is not None and _ascends(edge)]
        if len(edges) == len(edge_keys) and counts.shape == tuple(len(e) - 1 for e in edges):
            return step, counts, edges
    return None


def _ascends(edges: Array) -> bool:
    if edges.ndim != 1 or not (np.abs(edges) <= LARGEST).all():
        return False
    return bool((np.diff(edges) >= 0).all() and edges[-1] - edges[0] > 1 / LARGEST)


def occupied(edges: Array, counts: Array) -> tuple[float, float]:
    """The range of the bins that hold something, and two more on either side."""
    filled = np.flatnonzero(counts > 0)
    if filled.size:
        low, high = edges[max(filled[0] - 2, 0)], edges[min(filled[-1] + 3, len(counts))]
        if low < high:
            return low, high
    return edges[0], edges[-1]


def _staleness(run: Readings, key: str, step: int) -> list[str]:
    return [] if step == run.column(key)[0][-1] else ["later ones are not finite or malformed"]
