"""When a run shows and saves its instrument panel."""

from collections.abc import Mapping
from dataclasses import dataclass

from cockpit.arguments import whole_number
from cockpit.cockpit import Cockpit
from cockpit.runners.training import Observer
from cockpit.schedules import Schedule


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


class Plots(Observer):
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
