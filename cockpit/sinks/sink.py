"""What a sink is, and what it is given."""

import sys
import time
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field
from importlib.util import find_spec
from pathlib import Path
from typing import Literal, NamedTuple

from cockpit.extras import how_to_install

VITALS_PREFIX = "cockpit/vitals/"


class Histogram(NamedTuple):
    """Ready-made bins, with one edge more than there are counts."""

    counts: list[float]
    edges: list[float]


@dataclass
class Report:
    """News about one step. A step may get several, and those of alpha come a step late.

    The vitals come in reports of their own, in order, and some hundred steps late at most.

    Attributes:
        scalars: By names such as `cockpit/alpha`. They may be NaN or infinite.
        texts: Findings, events, and notes on values that are inexact or skipped.
        panel: The instrument panel as a PNG file's content, for a sink that `takes_panel`.
        resumed: Training goes on from a checkpoint, so what came for this step and later is stale.
        time: Unix time.
    """

    step: int
    scalars: dict[str, float] = field(default_factory=dict)
    histograms: dict[str, Histogram] = field(default_factory=dict)
    texts: dict[str, str] = field(default_factory=dict)
    panel: bytes | None = None
    resumed: bool = False
    time: float = field(default_factory=time.time)

    def __bool__(self) -> bool:
        return bool(self.scalars or self.histograms or self.texts or self.panel or self.resumed)


class Sink(ABC):
    """The base of all sinks. Only `write` is required, and any method may raise.

    Attributes:
        runs_in: Where `open`, `write`, `flush` and `close` are called. In "training", the global
            random generators are put back after each call, and a slow sink is called less often.
            A "thread" never holds up training, but must not draw from those generators. A
            "process" is free of both limits, and gets a pickled copy of the sink.
        per_tensor: Whether reports hold a number for each tensor and layer, besides the totals.
        takes_panel: Whether to draw the panel for it, now and then and at the end.
    """

    runs_in: Literal["training", "thread", "process"] = "training"
    per_tensor: bool = True
    takes_panel: bool = False

    def resolved(self) -> "Sink":
        """The sink that does the work. Asked in the training thread, at the first report."""
        return self

    def open(self, logpath: Path | None, resumed: bool) -> None:  # noqa: B027
        """Called before the first report, with the log's file and whether that is continued."""

    @abstractmethod
    def write(self, report: Report) -> None: ...

    def write_all(self, reports: Sequence[Report]) -> None:
        """In a thread or process, all that has come in since the last call."""
        for report in reports:
            self.write(report)

    def flush(self) -> None:  # noqa: B027
        """Pass on what is buffered."""

    def close(self) -> None:  # noqa: B027
        """Release what `open` has made, and nothing that belongs to the user."""


def require(package: str, sink: str) -> None:
    """Raise if `package`, which has an extra of its name, is missing. It is not imported."""
    if sys.modules.get(package) is None and find_spec(package) is None:
        raise ImportError(f"{sink} needs the `{package}` extra: {how_to_install(package)}")
