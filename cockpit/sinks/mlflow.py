"""Metrics and artifacts of an MLflow run."""

import os
import re
import sys
import tempfile
import zlib
from collections.abc import Sequence
from copy import copy
from pathlib import Path
from typing import Any

from cockpit.log.paths import run_name
from cockpit.sinks.sink import Report, Sink, require

_LOG_TAG = "cockpit.log"
_LONGEST_NAME = 240


def is_mlflow_run(given: Any) -> bool:
    return hasattr(getattr(given, "info", None), "run_id")


class MlflowSink(Sink):
    """Logs scalars as metrics, and findings and the panel as artifacts under `cockpit/`.

    Args:
        run: Your run or its id, which is never ended. By default the active one. If there is
            none, or with `experiment`, the sink starts a run of its own and ends it.
        tracking_uri: By default MLflow's own setting.
        experiment: The name of the experiment for that run. It is made if need be.
        per_tensor: Whether to add a curve for each tensor and layer to the totals.
        panel: Whether to add pictures of the panel.
    """

    runs_in = "process"

    def __init__(
        self,
        run: Any = None,
        *,
        tracking_uri: str | os.PathLike[str] | None = None,
        experiment: str | None = None,
        per_tensor: bool = True,
        panel: bool = True,
    ) -> None:
        if not isinstance(run, str | None) and not is_mlflow_run(run):
            raise TypeError(f"MlflowSink takes an MLflow run or its id, got {run!r}")
        if run is not None and experiment is not None:
            raise ValueError("MlflowSink takes a run or the experiment for a new one, not both")
        require("mlflow", "MlflowSink")
        self._given: str | None = run.info.run_id if is_mlflow_run(run) else run
        self._uri = None if tracking_uri is None else os.fspath(tracking_uri)
        self._experiment = experiment
        self.per_tensor, self.takes_panel = per_tensor, panel

    def resolved(self) -> Sink:
        """With what the user has told MLflow in this process, which the sink's does not know."""
        sink = copy(self)
        if (mlflow := sys.modules.get("mlflow")) and self._uri in (None, mlflow.get_tracking_uri()):
            sink._uri = mlflow.get_tracking_uri()
            if self._given is None and self._experiment is None and (run := mlflow.active_run()):
                sink._given = run.info.run_id
        return sink

    def open(self, logpath: Path | None, resumed: bool) -> None:
        from mlflow import MlflowClient

        self._client = MlflowClient(self._uri)
        self._run_id = self._given or self._own_run(logpath, resumed)
        self._texts: dict[str, list[str]] = {}
        self._first_step: int | None = None

    def write(self, report: Report) -> None:
        self.write_all([report])

    def write_all(self, reports: Sequence[Report]) -> None:
        from mlflow.entities import Metric

        metrics = [
            Metric(metric_name(name), value, round(1000 * report.time), report.step)
            for report in reports
            for name, value in report.scalars.items()
        ]
        if metrics:
            self._client.log_batch(self._run_id, metrics, synchronous=True)
        if self._first_step is None:
            self._first_step = reports[0].step
        for report in reports:
            for name, text in report.texts.items():
                self._texts.setdefault(name, []).append(f"step {report.step}: {text}\n")
            if report.panel is not None:
                self._upload(f"panel_{report.step:08d}.png", report.panel)
        for name in {name for report in reports for name in report.texts}:
            # An artifact cannot be appended to, so a resumed run starts another.
            file = f"{name.rpartition('/')[2]}_from_{self._first_step:08d}.txt"
            self._upload(file, "".join(self._texts[name]).encode())

    def close(self) -> None:
        if self._given is None:
            self._client.set_terminated(self._run_id)

    def _upload(self, name: str, content: bytes) -> None:
        with tempfile.TemporaryDirectory() as folder:
            (file := Path(folder, name)).write_bytes(content)
            self._client.log_artifact(self._run_id, str(file), "cockpit")

    def _own_run(self, logpath: Path | None, resumed: bool) -> str:
        """A continued log goes on in the run that it had."""
        experiment = self._experiment_id()
        tags = {} if logpath is None else {_LOG_TAG: str(logpath)}
        if resumed and tags:
            newest_first = self._client.search_runs([experiment], f"tags.`{_LOG_TAG}` LIKE '%'")
            for run in newest_first:
                if run.data.tags[_LOG_TAG] == str(logpath):
                    self._client.update_run(run.info.run_id, status="RUNNING")
                    return run.info.run_id
        return self._client.create_run(
            experiment, tags=tags, run_name=run_name(logpath)
        ).info.run_id

    def _experiment_id(self) -> str:
        # `mlflow.set_experiment` leaves its choice in the environment.
        if self._experiment is None and (chosen := os.environ.get("MLFLOW_EXPERIMENT_ID")):
            return chosen
        name = self._experiment or os.environ.get("MLFLOW_EXPERIMENT_NAME") or "Default"
        found = self._client.get_experiment_by_name(name)
        return self._client.create_experiment(name) if found is None else found.experiment_id


def metric_name(name: str) -> str:
    """A name that MLflow takes. One that had to change gets a checksum, so that no two merge."""
    parts = re.sub(r"[^\w. /-]", "_", name).split("/")
    clean = "/".join(part if part.strip(".") else "_" for part in parts)[:_LONGEST_NAME]
    return name if clean == name else f"{clean}-{zlib.crc32(name.encode()):08x}"
