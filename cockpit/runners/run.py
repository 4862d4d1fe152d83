"""One run from its settings to its result: build, resume, train, write."""

import json
import sys
from collections.abc import Callable, Mapping
from contextlib import ExitStack, closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from cockpit.cockpit import Cockpit
from cockpit.errors import reason_of
from cockpit.quantities import Quantity
from cockpit.runners.callbacks import (
    BatchLossPrinter,
    PlotOptions,
    Plots,
    ProgressBar,
    TensorBoardLog,
)
from cockpit.runners.checkpoints import Checkpoint
from cockpit.runners.problems.problem import Recipe
from cockpit.runners.problems.task import Task
from cockpit.runners.randomness import seeded
from cockpit.runners.results import claim_result_file, log_of, write_result
from cockpit.runners.settings import Settings
from cockpit.runners.training import Callback, Training

OptimizerClass = Callable[..., torch.optim.Optimizer]


@dataclass(frozen=True)
class ProblemRun:
    problem: Recipe
    optimizer_class: OptimizerClass
    settings: Settings
    device: torch.device
    quantities: list[Quantity]
    track_interval: int | None
    cockpit_options: Mapping[str, Any]
    plot_options: PlotOptions
    resume: bool
    progress: bool

    def execute(self) -> tuple[dict[str, Any], Path | None, Cockpit]:
        """The result, its file, and the closed Cockpit."""
        settings, checkpoint = self.settings, self._checkpoint()
        saved = checkpoint.load() if checkpoint and self.resume else None
        with seeded(settings.random_seed, self.device), ExitStack() as cleanup:
            task = self.problem.build(
                settings.batch_size, settings.l2_reg, settings.data_dir, self.device
            )
            optimizer = self._optimizer(task)
            file = self._result_file(saved)
            cockpit = self._cockpit(task, optimizer, file, resumed=saved is not None)
            cleanup.callback(cockpit.close)
            training = Training(task, optimizer, cockpit, settings)
            if checkpoint and saved:
                try:
                    training.load_state_dict(saved)
                except (RuntimeError, ValueError, KeyError) as error:
                    raise checkpoint.unusable(reason_of(error).rstrip(":")) from error
                self._say(f"Resuming at step {training.step} from {checkpoint.path}")

            def save() -> None:
                if checkpoint and file:
                    checkpoint.save({"result_file": file.name, **training.state_dict()})

            plots = Plots(cockpit, self.plot_options)
            training.run([*self._callbacks(task, training.step, cleanup), plots], save)

        result = self._result(training)
        if training.diverged:
            self._say(f"Diverged: the loss is not finite at step {training.step}.")
        if checkpoint and file:
            write_result(file, result)
            checkpoint.remove()
            self._say(f"Result: {file}\nLog:    {log_of(file)}")
        plots.finish()
        return result, file, cockpit

    def _checkpoint(self) -> Checkpoint | None:
        if self.settings.folder is None:
            return None
        identity = {
            **self._training_params(),
            "train_log_interval": self.settings.train_log_interval,
            "data_dir": str(self.settings.data_dir.resolve()),
            "methods": [self.cockpit_options.get(name) for name in ("engine", "curvature")],
        }
        return Checkpoint(self.settings.folder, self.settings.random_seed, identity)

    def _optimizer(self, task: Task) -> torch.optim.Optimizer:
        settings = self.settings
        trainable = [parameter for parameter in task.net.parameters() if parameter.requires_grad]
        try:
            optimizer = self.optimizer_class(trainable, **settings.hyperparams)
        except (TypeError, ValueError) as error:
            raise ValueError(
                f"{settings.optimizer_name} cannot be built with {settings.hyperparams}: {error}"
            ) from error
        has_rates = all(group.get("lr") is not None for group in optimizer.param_groups)
        if settings.lr_factors is not None and not has_rates:
            raise ValueError(f"{settings.optimizer_name} has no `lr` for the schedule to scale")
        return optimizer

    def _result_file(self, saved: Mapping[str, Any] | None) -> Path | None:
        if (folder := self.settings.folder) is None:
            return None
        if saved is not None:
            return folder / Path(saved["result_file"]).name
        return claim_result_file(folder, self.settings.random_seed)

    def _cockpit(
        self, task: Task, optimizer: torch.optim.Optimizer, file: Path | None, resumed: bool
    ) -> Cockpit:
        try:
            return Cockpit(
                task.net,
                file and log_of(file),
                self.track_interval,
                quantities=self.quantities,
                optimizer=optimizer,
                resume=resumed,
                **self.cockpit_options,
            )
        except (TypeError, ValueError):
            if file and not resumed:
                log_of(file).unlink(missing_ok=True)
            raise

    def _callbacks(self, task: Task, step: int, cleanup: ExitStack) -> list[Callback]:
        callbacks: list[Callback] = [BatchLossPrinter()] if self.settings.print_train_iter else []
        if self.settings.tb_log_dir is not None:
            board = TensorBoardLog(self.settings.tb_log_dir, step)
            callbacks.append(cleanup.enter_context(closing(board)))
        if self.progress:
            bar = ProgressBar(self.settings, task.steps_per_epoch, step)
            callbacks.append(cleanup.enter_context(closing(bar)))
        return callbacks

    def _training_params(self) -> dict[str, Any]:
        return {
            "lr_schedule": self.settings.lr_factors,
            "track_interval": self.track_interval,
            "quantities": [quantity.key for quantity in self.quantities],
        }

    def _result(self, training: Training) -> dict[str, Any]:
        settings = self.settings
        result = {
            "testproblem": settings.testproblem,
            "batch_size": settings.batch_size,
            "num_epochs": settings.num_epochs,
            "random_seed": settings.random_seed,
            "l2_reg": settings.l2_reg,
            "optimizer_name": settings.optimizer_name,
            "optimizer_hyperparams": settings.hyperparams,
            "training_params": self._training_params(),
            **training.curves.as_result(),
            "diverged": training.diverged,
        }
        if training.diverged:
            result["diverged_at_step"] = training.step
        # Through JSON, so that the caller gets what a reader of the file gets.
        return json.loads(json.dumps(result, default=lambda v: str(getattr(v, "__name__", v))))

    def _say(self, message: str) -> None:
        if self.progress:
            print(message, file=sys.stderr)
