"""DeepOBS's `tb_log`: losses and accuracies as TensorBoard scalars."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from cockpit.runners.training import Observer


def summary_writer_class() -> Any:
    try:
        from torch.utils.tensorboard import SummaryWriter
    except ImportError as error:
        raise ValueError(
            "tb_log needs an extra: pip install 'cockpit-debugger[tensorboard]'"
        ) from error
    return SummaryWriter


class TensorBoardLog(Observer):
    def __init__(self, folder: Path, first_step: int) -> None:
        # A resumed run repeats the steps since its checkpoint.
        self._writer = summary_writer_class()(str(folder), purge_step=first_step or None)

    def after_step(self, step: int, epoch: int, loss: float, recorded: bool) -> None:
        if recorded:
            self._writer.add_scalar("mini_batch_loss", loss, step)

    def after_evaluation(self, step: int, epoch: int, metrics: Mapping[str, float]) -> None:
        for name, value in metrics.items():
            self._writer.add_scalar(name, value, step)

    def close(self) -> None:
        self._writer.close()
