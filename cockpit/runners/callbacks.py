"""What a run shows as it trains: on the console, in TensorBoard, and as the instrument panel."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from tqdm import tqdm

from cockpit.arguments import whole_number
from cockpit.cockpit import Cockpit
from cockpit.runners.settings import Settings
from cockpit.runners.training import Callback
from cockpit.schedules import Schedule
from cockpit.sinks import Report, TensorBoardSink


class ProgressBar(Callback):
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


class BatchLossPrinter(Callback):
    def after_step(self, step: int, epoch: int, loss: float, recorded: bool) -> None:
        if recorded:
            tqdm.write(f"Epoch {epoch}, step {step}: loss {loss:g}")


class TensorBoardLog(Callback):
    """DeepOBS's `tb_log`: losses and accuracies, under its tags."""

    def __init__(self, folder: Path, first_step: int) -> None:
        self._sink = TensorBoardSink(folder)
        self._sink.open(None, resumed=first_step > 0)
        # A resumed run repeats the steps since its checkpoint.
        self._sink.write(Report(first_step, resumed=first_step > 0))

    def after_step(self, step: int, epoch: int, loss: float, recorded: bool) -> None:
        if recorded:
            self._sink.write(Report(step, {"mini_batch_loss": loss}))

    def after_evaluation(self, step: int, epoch: int, metrics: Mapping[str, float]) -> None:
        self._sink.write(Report(step, dict(metrics)))

    def close(self) -> None:
        self._sink.close()


@dataclass(frozen=True)
class PlotOptions:
    """The arguments of `ScheduleCockpitRunner.run` with these names."""

    plot_interval: int | None = None
    plot_schedule: Schedule | None = None
    show_plots: bool | None = False
    save_plots: bool = False
    save_final_plot: bool = False
    save_animation: bool = False

    def __post_init__(self) -> None:
        if self.plot_interval is not None:
            whole_number(self.plot_interval, "plot_interval", 1)
        if self.plot_schedule is not None and not callable(self.plot_schedule):
            raise TypeError(
                f"plot_schedule is a function from the step to a bool, got {self.plot_schedule!r}"
            )


class Plots(Callback):
    def __init__(self, cockpit: Cockpit, options: PlotOptions) -> None:
        self._cockpit, self._options = cockpit, options
        timed = options.plot_interval is not None or options.plot_schedule is not None
        self._epochs = options.plot_interval if timed else 1
        self._show = timed if options.show_plots is None else options.show_plots
        self._may_save = cockpit.history.path is not None

    def after_step(self, step: int, epoch: int, loss: float, recorded: bool) -> None:
        if self._options.plot_schedule is not None and self._options.plot_schedule(step):
            self._plot(self._options.save_plots, f"__step__{step}")

    def after_evaluation(self, step: int, epoch: int, metrics: Mapping[str, float]) -> None:
        if self._epochs and epoch and epoch % self._epochs == 0:
            self._plot(self._options.save_plots, f"__epoch__{epoch}")

    def finish(self) -> None:
        self._plot(self._options.save_final_plot, None)
        if self._options.save_animation and self._may_save:
            self._cockpit.build_animation()

    def _plot(self, save: bool, ending: str | None) -> None:
        save = save and self._may_save
        if self._show or save:
            self._cockpit.plot(self._show, save, savename_append=ending)
