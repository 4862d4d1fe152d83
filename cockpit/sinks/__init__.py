"""Send a run to TensorBoard, Weights & Biases, MLflow or a logger as well. See docs/sinks.md."""

from cockpit.sinks.choice import LoggerSink
from cockpit.sinks.dispatch import Sinks
from cockpit.sinks.mlflow import MlflowSink
from cockpit.sinks.sink import Histogram, Report, Sink
from cockpit.sinks.tensorboard import TensorBoardSink
from cockpit.sinks.wandb import WandbSink

__all__ = [
    "Histogram",
    "LoggerSink",
    "MlflowSink",
    "Report",
    "Sink",
    "Sinks",
    "TensorBoardSink",
    "WandbSink",
]
