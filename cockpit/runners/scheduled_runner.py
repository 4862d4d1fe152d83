"""The runner: DeepOBS's interface, with Cockpit in the training loop."""

import copy
from collections.abc import Mapping, Sequence
from functools import cache, partial
from pathlib import Path
from typing import Any

import torch

from cockpit.cockpit import Cockpit
from cockpit.errors import reason_of
from cockpit.quantities.configurations import Choice, resolve
from cockpit.runners.flags import FLAGS, Declarations, read_flags
from cockpit.runners.identity import finished, identify
from cockpit.runners.problems.registry import find_problem
from cockpit.runners.results import StrPath
from cockpit.runners.run import OptimizerClass, ProblemRun
from cockpit.runners.settings import (
    LrSchedule,
    check_declarations,
    check_declared,
    complete,
    resolve_settings,
)
from cockpit.runners.training import Plots
from cockpit.schedules import Schedule
from cockpit.sinks.sink import require


class ScheduleCockpitRunner:
    """Trains a test problem with an optimizer, and tracks the run with Cockpit.

    Example:
        runner = ScheduleCockpitRunner(SGD, {"lr": {"type": float}})
        result = runner.run("digits_mlp", {"lr": 0.1}, num_epochs=5)

    Args:
        optimizer_class: Called with the trainable parameters and the hyperparameters.
        hyperparameter_names: `{name: {"type": T, "default": value}}`; the default is optional.
        quantities: As for `Cockpit`. The default is "full".
        plot: False turns off every window and picture.
        plot_schedule: A function from the step to whether to plot after it.
        secondary_screen: Whether plots include the secondary screen.

    Attributes:
        result_file: Where the latest run's result is, or None if it wrote no files.
        cockpit: The latest run's Cockpit, closed, for `explain`, `plot` and `history`.
    """

    def __init__(
        self,
        optimizer_class: OptimizerClass,
        hyperparameter_names: Declarations,
        quantities: Choice | None = None,
        plot: bool = True,
        plot_schedule: Schedule | None = None,
        secondary_screen: bool = False,
    ) -> None:
        named = getattr(optimizer_class, "func", optimizer_class)  # functools.partial has no name
        if not callable(optimizer_class) or not hasattr(named, "__name__"):
            raise TypeError(
                "the runner takes an optimizer's class, such as torch.optim.SGD, "
                f"got a {type(optimizer_class).__name__} object"
            )
        self.result_file: Path | None = None
        self.cockpit: Cockpit | None = None
        self._optimizer_class, self._optimizer_name = optimizer_class, named.__name__
        self._declarations = check_declarations(hyperparameter_names)
        self._quantities = resolve("full" if quantities is None else quantities)
        self._plot, self._plot_schedule = plot, plot_schedule
        self._secondary_screen = secondary_screen

    def run(
        self,
        testproblem: Any = None,
        hyperparams: Mapping[str, Any] | None = None,
        batch_size: int | None = None,
        num_epochs: int | None = None,
        random_seed: int | None = None,
        data_dir: StrPath | None = None,
        output_dir: StrPath | None = None,
        l2_reg: float | None = None,
        no_logs: bool | None = None,
        train_log_interval: int | None = None,
        print_train_iter: bool | None = None,
        tb_log: bool | None = None,
        tb_log_dir: StrPath | None = None,
        skip_if_exists: bool = False,
        *,
        lr_schedule: LrSchedule | None = None,
        lr_sched_epochs: Sequence[int] | None = None,
        lr_sched_factors: Sequence[float] | None = None,
        track_interval: int | None = None,
        quantities: Choice | None = None,
        cockpit_options: Mapping[str, Any] | None = None,
        plot_interval: int | None = None,
        plot_schedule: Schedule | None = None,
        show_plots: bool | None = None,
        save_plots: bool = False,
        save_final_plot: bool = True,
        save_animation: bool = False,
        device: str | torch.device | None = None,
        resume: bool = True,
        progress: bool = True,
        argv: Sequence[str] | None = None,
    ) -> dict[str, Any] | None:
        """Train, write the result and the log, and return the result.

        The arguments up to `tb_log_dir` are DeepOBS's. An argument that is left out is looked for
        on the command line, and then takes its default. docs/runner.md lists the flags.

        Args:
            testproblem: A name, a `Problem`, or a DeepOBS-style class or object.
            skip_if_exists: Return None if this run, with this code and data, has a result.
            lr_schedule: Takes the number of epochs, and returns a function from the epoch to a
                factor on the learning rate.
            lr_sched_epochs: Instead, the epochs from which `lr_sched_factors` apply.
            track_interval: Steps between measurements. By default Cockpit chooses.
            quantities: Replaces the constructor's, as does `plot_schedule`.
            cockpit_options: Further keywords for `Cockpit`, such as `curvature` or `strict`.
            plot_interval: Epochs between plots.
            show_plots: Show the plots live. By default, if there is an interval or a schedule.
            save_plots: Save each plot beside the log.
            device: By default CUDA if there is one, else the CPU.
            resume: Go on from the checkpoint of an interrupted run with the same settings,
                code and data.
            progress: False prints nothing.
            argv: The flags to read instead of `sys.argv`. With `[]`, no command line is read.
        """
        arguments = locals()
        given = {
            name: arguments[name]
            for name in ("testproblem", "lr_schedule", *FLAGS)
            if arguments[name] is not None
        }
        for name in ("save_final_plot", "resume"):
            if given.get(name):  # The default, which leaves the choice to the command line.
                del given[name]
        self.result_file = self.cockpit = None
        check_declared(hyperparams := hyperparams or {}, self._declarations)
        flags, tuned = read_flags(
            [name for name in ("testproblem", *FLAGS) if name not in given],
            {name: d for name, d in self._declarations.items() if name not in hyperparams},
            self._declarations,
            argv,
        )
        if "testproblem" not in (given := flags | given):
            raise ValueError('which problem? Pass one, as in run(testproblem="digits_mlp")')
        hyperparams = complete({**tuned, **hyperparams}, self._declarations)
        problem = find_problem(given["testproblem"])
        settings = resolve_settings(problem, self._optimizer_name, hyperparams, given)
        identity = cache(partial(identify, problem, self._optimizer_class, settings))
        if skip_if_exists:
            self.result_file = finished(settings, identity)
            if self.result_file is not None:
                return None
        if settings.tb_log_dir is not None:
            try:  # Better to miss it now than after loading the data.
                require("tensorboard", "tb_log")
            except ImportError as error:
                raise ValueError(str(error)) from None
        plots = Plots(
            plot_interval,
            self._plot_schedule if plot_schedule is None else plot_schedule,
            given.get("show_plots"),
            save_plots,
            given.get("save_final_plot", save_final_plot),
            save_animation,
        )
        run = ProblemRun(
            problem=problem,
            optimizer_class=self._optimizer_class,
            settings=settings,
            device=_pick_device(given.get("device")),
            # Copies, since a quantity remembers things such as its histogram's range.
            quantities=copy.deepcopy(
                resolve(given["quantities"]) if "quantities" in given else self._quantities
            ),
            cockpit_options={"secondary_screen": self._secondary_screen, **(cockpit_options or {})},
            plots=plots if self._plot else Plots(),
            resume=given.get("resume", resume),
            progress=progress,
            # Last, since it loads the data.
            identity=None if settings.folder is None else identity(),
        )
        result, self.result_file, self.cockpit = run.execute()
        return result


def _pick_device(asked: str | torch.device | None) -> torch.device:
    if asked is None:
        asked = "cuda" if torch.cuda.is_available() else "cpu"
    try:
        return torch.empty(0, device=asked).device
    except Exception as error:  # torch raises a different kind for each missing back end
        raise ValueError(f"the device {asked!r} cannot be used: {reason_of(error)}") from error
