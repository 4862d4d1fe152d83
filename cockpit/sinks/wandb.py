"""Rows of a Weights & Biases run."""

import sys
from html import escape
from io import BytesIO
from pathlib import Path
from typing import Any

from cockpit.log.paths import run_name
from cockpit.sinks.sink import VITALS_PREFIX, Report, Sink, require
from cockpit.sinks.wandb_rows import Rows, rows_of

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
        self._defined: set[str] = set()
        self._newest = 0
        self._rows = Rows(self._run) if self._given is None else rows_of(self._run)

    def write(self, report: Report) -> None:
        if report.resumed:
            self._held = {step: row for step, row in self._held.items() if step < report.step}
            for axis in (STEP, VITALS_STEP):
                self._rows.drop(axis, report.step)
            self._texts, self._newest = {}, report.step
        if any(name.startswith(VITALS_PREFIX) for name in report.scalars):
            self._write_vitals(report)
            return
        if content := self._content(report):
            self._held.setdefault(report.step, {}).update(content)
        self._newest = max(self._newest, report.step)
        while self._held and min(self._held) < self._newest - 1:
            self._release_oldest()

    def close(self) -> None:
        while self._held:
            self._release_oldest()
        self._rows.close()
        if self._given is None:
            self._run.finish()

    def _write_vitals(self, report: Report) -> None:
        """They come late, so they have an axis of their own."""
        for name in report.scalars.keys() - self._defined:
            self._run.define_metric(name, step_metric=VITALS_STEP)
            self._defined.add(name)
        self._rows.add(VITALS_STEP, {**report.scalars, VITALS_STEP: report.step})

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

    def _release_oldest(self) -> None:
        step = min(self._held)
        self._texts = {key: text for key, text in self._texts.items() if key[0] > step}
        self._rows.add(STEP, {**self._held.pop(step), STEP: step})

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
