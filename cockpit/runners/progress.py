"""What a run shows on the console."""

from collections.abc import Mapping

from tqdm import tqdm

from cockpit.runners.settings import Settings
from cockpit.runners.training import Observer


class ProgressBar(Observer):
    """One bar for the whole run, with the epoch and the latest validation figures."""

    def __init__(self, settings: Settings, steps_per_epoch: int | None, first_step: int) -> None:
        self._num_epochs = settings.num_epochs
        self._bar = tqdm(
            desc=f"{settings.optimizer_name} on {settings.testproblem}",
            total=steps_per_epoch and steps_per_epoch * settings.num_epochs,
            initial=first_step,
            unit="step",
            mininterval=0.5,
            dynamic_ncols=True,
        )

    def after_step(self, step: int, epoch: int, loss: float, recorded: bool) -> None:
        self._bar.update()

    def after_evaluation(self, step: int, epoch: int, metrics: Mapping[str, float]) -> None:
        if epoch:
            self._bar.total = step // epoch * self._num_epochs
        text = f"epoch {epoch}/{self._num_epochs}, valid loss {metrics['valid_loss']:.4g}"
        if "valid_accuracy" in metrics:
            text += f", accuracy {metrics['valid_accuracy']:.2%}"
        self._bar.set_postfix_str(text, refresh=epoch == 0)

    def close(self) -> None:
        self._bar.close()


class BatchLossPrinter(Observer):
    def after_step(self, step: int, epoch: int, loss: float, recorded: bool) -> None:
        if recorded:
            tqdm.write(f"Epoch {epoch}, step {step}: loss {loss:g}")
