"""Rows of a Weights & Biases run."""

import sys
from collections import deque
from html import escape
from io import BytesIO
from pathlib import Path
from typing import Any

from cockpit.log.paths import run_name
from cockpit.sinks.sink import VITALS_PREFIX, Report, Sink, require

STEP = "cockpit/step"
VITALS_STEP = f"{VITALS_PREFIX}step"

_MOST_BINS = 512


def is_wandb_run(given: Any) -> bool:
    return hasattr(given, "define_metric") and hasattr(given, "log")


class WandbSink(Sink):
    """Logs scalars, the gradient histogram, findings and the panel against `cockpit/step`.

    Args:
        run: Your run, which is never finished. By default the active one. If there is none, or
            with `init` arguments, the sink starts a run of its own and finishes it.
        per_tensor: Whether to add a curve for each tensor and layer to the totals.
        panel: Whether to add pictures of the panel.
        init: For `wandb.init`, such as `project`.
    """

    def __init__(
        self, run: Any = None, *, per_tensor: bool = True, panel: bool = True, **init: Any
    ) -> None:
        if run is not None and not is_wandb_run(run):
            raise TypeError(f"WandbSink takes what wandb.init() returns, got {run!r}")
        if run is not None and init:
            raise ValueError(f"WandbSink takes a run or {', '.join(init)} for a new one, not both")
        require("wandb", "WandbSink")
        self._given, self._init = run, init
        self.per_tensor, self.takes_panel = per_tensor, panel
        self.runs_in = "process" if run is None else "training"

    def resolved(self) -> Sink:
        active = getattr(sys.modules.get("wandb"), "run", None)
        if self._given is None and not self._init and active is not None:
            return WandbSink(active, per_tensor=self.per_tensor, panel=self.takes_panel)
        return self

    def open(self, logpath: Path | None, resumed: bool) -> None:
        self._run = self._given or self._own_run(logpath, resumed)
        self._run.define_metric(STEP)
        self._run.define_metric(VITALS_STEP)
        self._run.define_metric("cockpit*", step_metric=STEP)
        # A step waits here for its late values, so that it takes a single row.
        self._held: dict[int, dict[str, Any]] = {}
        self._texts: dict[tuple[int, str], str] = {}
        self._vitals: deque[dict[str, Any]] = deque()
        self._defined: set[str] = set()
        self._newest = 0
        # W&B's own number of the row that has our last values, and may still be open.
        self._row: int | None = None

    def write(self, report: Report) -> None:
        if report.resumed:
            self._held = {step: row for step, row in self._held.items() if step < report.step}
            self._vitals = deque(row for row in self._vitals if row[VITALS_STEP] < report.step)
            self._texts, self._newest = {}, report.step
        if any(name.startswith(VITALS_PREFIX) for name in report.scalars):
            self._write_vitals(report)
            return
        if content := self._content(report):
            self._held.setdefault(report.step, {}).update(content)
        self._newest = max(self._newest, report.step)
        while self._held and min(self._held) < self._newest - 1 and self._may_log():
            self._log_row(self._oldest_held())

    def close(self) -> None:
        while self._held:
            self._log_row(self._oldest_held())
        if self._holds_open_row():
            self._run.log({}, commit=True)
        while self._vitals:
            self._run.log(self._vitals.popleft(), commit=True)
        if self._given is None:
            self._run.finish()

    def _write_vitals(self, report: Report) -> None:
        """They come late, so they have an axis of their own, and take only rows that are spare."""
        for name in report.scalars.keys() - self._defined:
            self._run.define_metric(name, step_metric=VITALS_STEP)
            self._defined.add(name)
        self._vitals.append({**report.scalars, VITALS_STEP: report.step})
        while self._vitals and (self._row is None or self._row < report.step):
            self._log_row({})

    def _own_run(self, logpath: Path | None, resumed: bool) -> Any:
        """A continued log goes on in the run that it had, whose id is kept beside it."""
        import wandb

        init = {"name": run_name(logpath), **self._init}
        if logpath is None or "id" in init:
            return wandb.init(**init)
        kept = logpath.with_name(f"{run_name(logpath)}__wandb_id.txt")
        if resumed and kept.exists():
            init = {"id": kept.read_text(encoding="utf-8").strip(), "resume": "allow", **init}
        run = wandb.init(**init)
        kept.write_text(run.id, encoding="utf-8")
        return run

    def _holds_open_row(self) -> bool:
        if self._row is None:
            return False
        # On a finished run this raises, whereas asking for its row would wait half a minute.
        self._run.log({}, commit=False)
        return self._row == self._run.step

    def _may_log(self) -> bool:
        """W&B drops what the user logs with a `step=` below its row, so never push it past them."""
        return self._row is None or abs(self._row - self._newest) > 1 or not self._holds_open_row()

    def _oldest_held(self) -> dict[str, Any]:
        step = min(self._held)
        self._texts = {key: text for key, text in self._texts.items() if key[0] > step}
        return {**self._held.pop(step), STEP: step}

    def _log_row(self, row: dict[str, Any]) -> None:
        """With the oldest vitals. Join the row that is open, unless it holds another of ours."""
        row = row | (self._vitals.popleft() if self._vitals else {})
        if self._holds_open_row():
            self._run.log({}, commit=True)
        # A run that several processes share has no numbered rows.
        alone = self._given is None or self._run.settings.mode == "shared"
        self._run.log(row, commit=alone)
        self._row = None if alone else self._run.step

    def _content(self, report: Report) -> dict[str, Any]:
        import wandb
        from PIL import Image

        content: dict[str, Any] = {n: v for n, v in report.scalars.items() if n != STEP}
        for name, (counts, edges) in report.histograms.items():
            merged = -(-len(counts) // _MOST_BINS)
            sums = [sum(counts[i : i + merged]) for i in range(0, len(counts), merged)]
            bins: Any = sums, [*edges[:-1:merged], edges[-1]]
            content[name] = wandb.Histogram(np_histogram=bins)
        for name, text in report.texts.items():
            key = report.step, name
            self._texts[key] = f"{self._texts.get(key, '')}<p>{escape(text)}</p>"
            content[name] = wandb.Html(self._texts[key].replace("\n", "<br>"))
        if report.panel is not None:
            content["cockpit/panel"] = wandb.Image(Image.open(BytesIO(report.panel)))
        return content
