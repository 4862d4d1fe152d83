"""Scalars, histograms, texts and the panel as TensorBoard's event files."""

import os
import textwrap
from importlib import import_module
from io import BytesIO
from itertools import pairwise
from pathlib import Path
from typing import Any

from cockpit.log.paths import expand_home, numbered_path, run_name
from cockpit.sinks.sink import Histogram, Report, Sink, require

_QUEUE = 100_000
_FLUSH_SECONDS = 10


def is_summary_writer(given: Any) -> bool:
    return hasattr(given, "add_scalar") and hasattr(given, "add_histogram_raw")


class TensorBoardSink(Sink):
    """Writes scalars, the gradient histogram, findings and the panel.

    Args:
        target: A folder, or your own `SummaryWriter`, which is flushed and never closed or
            purged. By default the folder `<log>__tensorboard`, beside the log.
        per_tensor: Whether to add a curve for each tensor and layer to the totals.
        panel: Whether to add pictures of the panel.
    """

    def __init__(self, target: Any = None, *, per_tensor: bool = True, panel: bool = True) -> None:
        self._is_ours = not is_summary_writer(target)
        if self._is_ours:
            if not isinstance(target, str | os.PathLike | None):
                raise TypeError(
                    f"TensorBoardSink takes a folder or a SummaryWriter, got {target!r}"
                )
            require("tensorboard", "TensorBoardSink")
        self._target = target
        self._writer: Any = None
        self.per_tensor, self.takes_panel = per_tensor, panel

    def open(self, logpath: Path | None, resumed: bool) -> None:
        self._texts: dict[str, tuple[int, str]] = {}  # The latest of each name, with its step.
        if not self._is_ours:
            self._writer = self._target
        elif self._target is not None:
            self._start(os.path.expanduser(self._target))  # noqa: PTH111 (it may be a URL)
        else:
            self._start(None if logpath is None else str(_default_folder(logpath, resumed)))

    def write(self, report: Report) -> None:
        writer, step, time = self._writer, report.step, report.time
        if report.resumed:
            self._texts = {name: last for name, last in self._texts.items() if last[0] < step}
            if self._is_ours:
                self._purge(step)
        for name, value in report.scalars.items():
            writer.add_scalar(name, value, step, walltime=time)
        for name, histogram in report.histograms.items():
            writer.add_histogram_raw(name, **_raw(histogram), global_step=step, walltime=time)
        for name, text in report.texts.items():
            shown_at, text = self._texts[name] = self._joined(name, step, text)
            # TensorBoard reads Markdown, in which an indented block is shown as it is.
            writer.add_text(name, textwrap.indent(text, "    "), shown_at, walltime=time)
        if report.panel is not None:
            writer.add_image("cockpit/panel", _pixels(report.panel), step, time, dataformats="HWC")

    def flush(self) -> None:
        self._writer.flush()

    def close(self) -> None:
        writer, self._writer = self._writer, None
        if self._is_ours:
            writer.close()

    def _joined(self, name: str, step: int, text: str) -> tuple[int, str]:
        """In TensorBoard, an entry replaces those of its name at that step and all later ones."""
        last, earlier = self._texts.get(name, (-1, ""))
        if step > last:
            return step, text
        return last, f"{earlier}\n{text}" if step == last else f"{earlier}\nstep {step}: {text}"

    def _start(self, folder: str | None) -> None:
        writer_class = import_module("torch.utils.tensorboard").SummaryWriter
        self._writer = writer_class(folder, max_queue=_QUEUE, flush_secs=_FLUSH_SECONDS)
        # TensorBoard passes over the first start that it sees. This one purges nothing.
        self._purge(2**62)

    def _purge(self, step: int) -> None:
        """As `purge_step` does it, but in the same file: readers sort files by name."""
        events = import_module("tensorboard.compat.proto.event_pb2")
        start = events.Event(session_log=events.SessionLog(status=events.SessionLog.START))
        self._writer.file_writer.add_event(start, step)


def _default_folder(logpath: Path, resumed: bool) -> Path:
    """As with the log itself, a new run moves the old one to a numbered name."""
    folder = expand_home(logpath).with_name(f"{run_name(logpath)}__tensorboard")
    if folder.exists() and not resumed:
        folder.rename(numbered_path(expand_home(logpath), "__tensorboard"))
    return folder


def _raw(histogram: Histogram) -> dict[str, Any]:
    """The moments are those of the bins' centres. An empty first bucket gives the lowest edge."""
    counts, edges = histogram
    centres = [(low + high) / 2 for low, high in pairwise(edges)]
    return {
        "min": edges[0],
        "max": edges[-1],
        "num": sum(counts),
        "sum": sum(n * x for n, x in zip(counts, centres, strict=True)),
        "sum_squares": sum(n * x * x for n, x in zip(counts, centres, strict=True)),
        "bucket_limits": edges,
        "bucket_counts": [0, *counts],
    }


def _pixels(png: bytes) -> Any:
    import numpy as np
    from PIL import Image

    return np.asarray(Image.open(BytesIO(png)).convert("RGB"))
