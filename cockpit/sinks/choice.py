"""What `sinks=` may hold, and the sinks around a function or a framework's logger."""

import io
import os
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from cockpit.arguments import one_of
from cockpit.sinks.mlflow import MlflowSink, is_mlflow_run
from cockpit.sinks.sink import Report, Sink
from cockpit.sinks.tensorboard import TensorBoardSink, is_summary_writer
from cockpit.sinks.wandb import WandbSink, is_wandb_run

NAMED: dict[str, Callable[[], Sink]] = {
    "tensorboard": TensorBoardSink,
    "wandb": WandbSink,
    "mlflow": MlflowSink,
}


def listed(choice: Any) -> list[Any]:
    """The items of `sinks=`, which may be a single one."""
    if choice is None:
        return []
    is_several = isinstance(choice, list | tuple | set | Iterator)
    return list(choice) if is_several and not isinstance(choice, io.IOBase) else [choice]


def as_sink(given: Any) -> Sink:
    if isinstance(given, Sink):
        one_of(given.runs_in, "runs_in", ("training", "thread", "process"))
        return given
    if isinstance(given, str):
        return NAMED[one_of(given, "sink", NAMED)]()
    if isinstance(given, type) and issubclass(given, Sink):
        return as_sink(given())
    if getattr(given, "__name__", None) in NAMED and isinstance(given, type(os)):
        return NAMED[given.__name__]()
    if not isinstance(given, type | io.IOBase | os.PathLike | Mapping):
        if is_summary_writer(given):
            return TensorBoardSink(given)
        if is_wandb_run(given):
            return WandbSink(given)
        if is_mlflow_run(given):
            return MlflowSink(given)
        if hasattr(given, "log_metrics"):
            return LoggerSink(given)
        if callable(getattr(given, "write", given)):
            return _UsersOwn(given)
    raise TypeError(
        f"sinks= takes {', '.join(map(repr, NAMED))}, a Sink, a SummaryWriter, a W&B or MLflow "
        f"run, a logger with log_metrics, or a function of a Report; got {given!r}"
    )


class _UsersOwn(Sink):
    """A function of a report, or an object with `write`. It is flushed, and never closed."""

    def __init__(self, target: Any) -> None:
        self.target = target

    def write(self, report: Report) -> None:
        getattr(self.target, "write", self.target)(report)

    def flush(self) -> None:
        if hasattr(self.target, "flush"):
            self.target.flush()


def name_of(sink: Sink) -> str:
    """For warnings."""
    named = sink.target if isinstance(sink, _UsersOwn) else sink
    return getattr(named, "__name__", type(named).__name__)


class LoggerSink(Sink):
    """Passes scalars to a logger, such as Lightning's, which is never finalised.

    Lightning's loggers for TensorBoard, W&B and MLflow get all that the sinks for those send.

    Args:
        per_tensor: Whether to add a curve for each tensor and layer to the totals.
        panel: Whether to add pictures of the panel, where the logger can take them.
    """

    def __init__(self, logger: Any, *, per_tensor: bool = True, panel: bool = True) -> None:
        if isinstance(logger, type) or not callable(getattr(logger, "log_metrics", None)):
            raise TypeError(f"LoggerSink takes a logger with log_metrics, got {logger!r}")
        self._logger, self.per_tensor, self._panel = logger, per_tensor, panel

    def resolved(self) -> Sink:
        logger = self._logger
        options: dict[str, Any] = {"per_tensor": self.per_tensor, "panel": self._panel}
        # By the exact class: a subclass may have a `log_metrics` that must not be bypassed.
        package, name = type(logger).__module__.partition(".")[0], type(logger).__name__
        if package in ("lightning", "pytorch_lightning", "lightning_fabric"):
            if name == "TensorBoardLogger":
                return TensorBoardSink(logger.experiment, **options)
            if name == "WandbLogger":
                return WandbSink(logger.experiment, **options)
            if name == "MLFlowLogger":
                uri = logger.experiment.tracking_uri
                return MlflowSink(logger.run_id, tracking_uri=uri, **options)
        return self

    def write(self, report: Report) -> None:
        if report.scalars:
            self._logger.log_metrics(dict(report.scalars), step=report.step)

    def flush(self) -> None:
        if callable(save := getattr(self._logger, "save", None)):
            save()
