"""One run from its settings to its result: build, resume, train, write."""

import json
import sys
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from cockpit.capture.wrappers import learning_rates
from cockpit.cockpit import Cockpit
from cockpit.errors import reason_of
from cockpit.quantities import Quantity
from cockpit.runners.checkpoints import Checkpoint, seeded
from cockpit.runners.identity import Identity, running
from cockpit.runners.problems.problem import Task
from cockpit.runners.problems.registry import AnyProblem
from cockpit.runners.results import claim_result_file, log_of, write_result
from cockpit.runners.settings import Settings
from cockpit.runners.training import Callback, Plots, ProgressBar, TensorBoardLog, Training

OptimizerClass = Callable[..., torch.optim.Optimizer]


@dataclass(frozen=True)
class ProblemRun:
    problem: AnyProblem
    optimizer_class: OptimizerClass
    settings: Settings
    identity: Identity | None  # None where no files are written.
    device: torch.device
    quantities: list[Quantity]
    cockpit_options: Mapping[str, Any]
    plots: Plots
    resume: bool
    progress: bool

    def execute(self) -> tuple[dict[str, Any], Path | None, Cockpit]:
        """The result, its file, and the closed Cockpit."""
        settings, checkpoint = self.settings, self._checkpoint()
        saved = checkpoint.load() if checkpoint and self.resume else None
        if checkpoint and self.resume and saved is None and (others := checkpoint.of_other_code()):
            self._say(f"Starting anew: {others[0]} is of other code or data, and is kept.")
        with seeded(settings.random_seed, self.device), ExitStack() as cleanup:
            if self.identity is not None:
                cleanup.enter_context(
                    running(self.identity, self.problem, self.optimizer_class, settings)
                )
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

            self.plots.start(cockpit)
            callbacks: list[Callback] = []
            if settings.tb_log_dir is not None:
                callbacks.append(TensorBoardLog(settings.tb_log_dir, training.step, cleanup))
            if self.progress:
                callbacks.append(
                    ProgressBar(settings, task.steps_per_epoch, training.step, cleanup)
                )
            training.run([*callbacks, self.plots], save)

        result = self._result(training)
        if training.diverged:
            self._say(f"Diverged: the loss is not finite at step {training.step}.")
        if checkpoint and file:
            write_result(file, result)
            checkpoint.remove()
            self._say(f"Result: {file}\nLog:    {log_of(file)}")
        self.plots.finish()
        return result, file, cockpit

    def _checkpoint(self) -> Checkpoint | None:
        settings = self.settings
        if settings.folder is None or self.identity is None:
            return None
        options = {
            **self._training_params(),
            "train_log_interval": settings.train_log_interval,
            "methods": [self.cockpit_options.get(name) for name in ("engine", "curvature")],
        }
        return Checkpoint(
            settings.folder, settings.random_seed, options, self.identity, settings.data_dir
        )

    def _optimizer(self, task: Task) -> torch.optim.Optimizer:
        settings = self.settings
        trainable = [parameter for parameter in task.net.parameters() if parameter.requires_grad]
        try:
            optimizer = self.optimizer_class(trainable, **settings.hyperparams)
        except (TypeError, ValueError) as error:
            raise ValueError(
                f"{settings.optimizer_name} cannot be built with {settings.hyperparams}: {error}"
            ) from error
        if settings.lr_factors is not None and any(r is None for r in learning_rates(optimizer)):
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
                self.settings.track_interval,
                quantities=self.quantities,
                optimizer=optimizer,
                resume=resumed,
                **{**self.cockpit_options, "settings": self._own_settings()},
            )
        except (TypeError, ValueError):
            if file and not resumed:
                log_of(file).unlink(missing_ok=True)
            raise

    def _own_settings(self) -> Any:
        """What the steps do not show. Cockpit refuses a user's that are no dict."""
        settings, given = self.settings, self.cockpit_options.get("settings")
        if given is not None and not isinstance(given, Mapping):
            return given
        own = {"problem": settings.testproblem, "seed": settings.random_seed}
        own |= {"l2_reg": settings.l2_reg, "num_epochs": settings.num_epochs}
        return own | dict(given or {})

    def _training_params(self) -> dict[str, Any]:
        return {
            "lr_schedule": self.settings.lr_factors,
            "track_interval": self.settings.track_interval,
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
            **training.curves(),
            "diverged": training.diverged,
        }
        if self.identity is not None:
            result["identity"] = self.identity
        if training.diverged:
            result["diverged_at_step"] = training.step
        # Through JSON, so that the caller gets what a reader of the file gets.
        return json.loads(json.dumps(result, default=lambda v: str(getattr(v, "__name__", v))))

    def _say(self, message: str) -> None:
        if self.progress:
            print(message, file=sys.stderr)
