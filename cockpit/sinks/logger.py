"""A framework's logger: anything with `log_metrics(metrics, step)`."""

from typing import Any

from cockpit.sinks.mlflow import MlflowSink
from cockpit.sinks.sink import Report, Sink
from cockpit.sinks.tensorboard import TensorBoardSink
from cockpit.sinks.wandb import WandbSink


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
