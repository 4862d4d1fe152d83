"""The training loop, which stops if the loss diverges, and what shows its progress."""

import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from tqdm import tqdm

from cockpit.arguments import whole_number
from cockpit.capture.wrappers import learning_rates
from cockpit.checks.preflight.optimizers import needs_closure
from cockpit.cockpit import Cockpit
from cockpit.runners.checkpoints import generator_states, restore_generators
from cockpit.runners.problems.problem import Forward, Phase, Task
from cockpit.runners.settings import Settings
from cockpit.schedules import Schedule
from cockpit.sinks import Report, TensorBoardSink

SPLITS = ("train", "valid", "test")
# For each split, the task's name of the pass and the history's.
_EVALUATED: dict[Phase, str] = {"train_eval": "train", "valid": "validation", "test": "test"}


class Callback:
    """Follows a run. It must leave the model and the random generators alone."""

    def after_step(self, step: int, epoch: int, loss: float, recorded: bool) -> None:
        """`recorded` says whether the loss is among the result's `minibatch_train_losses`."""

    def after_evaluation(self, step: int, epoch: int, metrics: Mapping[str, float]) -> None:
        """Called before the first epoch and after each. `epoch` counts the finished ones."""


class Training:
    """The losses and accuracies are under DeepOBS's keys. A diverged run has shorter lists."""

    def __init__(
        self, task: Task, optimizer: torch.optim.Optimizer, cockpit: Cockpit, settings: Settings
    ) -> None:
        # One entry before the first epoch and one after each, with keys like `valid_loss`.
        self._evaluations: list[dict[str, float]] = []
        self._batch_losses: list[float] = []
        self.step = 0
        self.diverged = False
        self._task, self._optimizer, self._cockpit = task, optimizer, cockpit
        self._settings = settings
        self._base_rates = learning_rates(optimizer)
        self._needs_closure = needs_closure(optimizer)

    def run(self, callbacks: Sequence[Callback], save: Callable[[], None]) -> None:
        """Train to the end. `save` is called wherever `state_dict` is enough to go on from."""
        if not self._evaluations:
            self._evaluate()
        while not self.diverged:
            epoch, latest = len(self._evaluations) - 1, self._evaluations[-1].items()
            metrics = {k: v for k, v in latest if k.endswith("_loss") or self._has_accuracy()}
            self._cockpit.log(self.step, epoch_count=epoch, **metrics)
            self._cockpit.events.metrics(self.step, metrics)
            finished = epoch == self._settings.num_epochs
            if not finished:
                save()
            for callback in callbacks:
                callback.after_evaluation(self.step, epoch, metrics)
            if finished:
                return
            self._train_epoch(epoch, callbacks)
            if not self.diverged:
                self._evaluate()

    def state_dict(self) -> dict[str, Any]:
        return {
            "step": self.step,
            "curves": {"evaluations": self._evaluations, "batch_losses": self._batch_losses},
            "task": self._task.state_dict(),
            "optimizer": self._optimizer.state_dict(),
            "cockpit": self._cockpit.state_dict(),
            "generators": generator_states(self._task.device),
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.step, curves = state["step"], state["curves"]
        self._evaluations, self._batch_losses = curves["evaluations"], curves["batch_losses"]
        self._task.load_state_dict(state["task"])
        self._optimizer.load_state_dict(state["optimizer"])
        self._cockpit.load_state_dict(state["cockpit"])
        restore_generators(state["generators"], self._task.device)

    def curves(self) -> dict[str, list[float]]:
        """For the result."""
        found = {f"{s}_losses": [e[f"{s}_loss"] for e in self._evaluations] for s in SPLITS}
        found["minibatch_train_losses"] = self._batch_losses
        for split in SPLITS if self._has_accuracy() else ():
            found[f"{split}_accuracies"] = [e[f"{split}_accuracy"] for e in self._evaluations]
        return found

    def _has_accuracy(self) -> bool:
        # A problem without one reports 0, as in DeepOBS.
        return any(e[f"{split}_accuracy"] for e in self._evaluations for split in SPLITS)

    def _train_epoch(self, epoch: int, callbacks: Sequence[Callback]) -> None:
        if self._settings.lr_factors is not None:
            for group, rate in zip(self._optimizer.param_groups, self._base_rates, strict=True):
                group["lr"] = rate * self._settings.lr_factors[epoch]
        for index, forward in enumerate(self._task.batches("train")):
            loss = self._train_step(forward)
            self._cockpit.events.training_loss(self.step, loss)
            if not math.isfinite(loss):
                self.diverged = True
                return
            if recorded := index % self._settings.train_log_interval == 0:
                self._batch_losses.append(loss)
                if self._settings.print_train_iter:
                    tqdm.write(f"Epoch {epoch}, step {self.step}: loss {loss:g}")
            for callback in callbacks:
                callback.after_step(self.step, epoch, loss, recorded)
            self.step += 1

    def _train_step(self, forward: Forward) -> float:
        losses: list[float] = []

        def loss_and_gradient() -> Tensor:
            self._optimizer.zero_grad()
            outcome = forward()
            info = {"individual_losses": outcome.sample_losses, "closure": lambda: forward().loss}
            with self._cockpit(self.step, info):
                outcome.loss.backward()
            losses.append(outcome.loss.item())
            return outcome.loss

        if self._needs_closure:
            self._optimizer.step(loss_and_gradient)  # type: ignore[arg-type]
        else:
            loss_and_gradient()
            if math.isfinite(losses[0]):
                self._optimizer.step()
        return losses[0]

    @torch.no_grad()
    def _evaluate(self) -> None:
        metrics = {}
        self._cockpit.events.epoch = len(self._evaluations)
        for split, (phase, name) in zip(SPLITS, _EVALUATED.items(), strict=True):
            outcomes = []
            with self._cockpit.evaluating(self.step, name):
                for index, forward in enumerate(self._task.batches(phase)):
                    outcomes.append(outcome := forward())
                    self._cockpit.events.evaluation_batch(self.step, name, index, loss=outcome.loss)
            total = sum(outcome.weight for outcome in outcomes)
            metrics[f"{split}_loss"] = sum(o.weight * float(o.loss) for o in outcomes) / total
            correct = sum(o.weight * float(o.accuracy) for o in outcomes)
            metrics[f"{split}_accuracy"] = correct / total
        if all(map(math.isfinite, metrics.values())):
            self._evaluations.append(metrics)
        else:
            self.diverged = True


class ProgressBar(Callback):
    """One bar for the whole run, with the epoch and the latest validation figures."""

    def __init__(
        self, settings: Settings, steps_per_epoch: int | None, first_step: int, until: ExitStack
    ) -> None:
        self._num_epochs = settings.num_epochs
        self._bar = tqdm(
            desc=f"{settings.optimizer_name} on {settings.testproblem}",
            total=steps_per_epoch and steps_per_epoch * settings.num_epochs,
            initial=first_step,
            unit="step",
            mininterval=0.5,
            dynamic_ncols=True,
        )
        until.callback(self._bar.close)

    def after_step(self, step: int, epoch: int, loss: float, recorded: bool) -> None:
        self._bar.update()

    def after_evaluation(self, step: int, epoch: int, metrics: Mapping[str, float]) -> None:
        if epoch:
            self._bar.total = step // epoch * self._num_epochs
        text = f"epoch {epoch}/{self._num_epochs}, valid loss {metrics['valid_loss']:.4g}"
        if "valid_accuracy" in metrics:
            text += f", accuracy {metrics['valid_accuracy']:.2%}"
        self._bar.set_postfix_str(text, refresh=epoch == 0)


class TensorBoardLog(Callback):
    """DeepOBS's `tb_log`: losses and accuracies, under its tags."""

    def __init__(self, folder: Path, first_step: int, until: ExitStack) -> None:
        self._sink = TensorBoardSink(folder)
        self._sink.open(None, resumed=first_step > 0)
        until.callback(self._sink.close)
        # A resumed run repeats the steps since its checkpoint.
        self._sink.write(Report(first_step, resumed=first_step > 0))

    def after_step(self, step: int, epoch: int, loss: float, recorded: bool) -> None:
        if recorded:
            self._sink.write(Report(step, {"mini_batch_loss": loss}))

    def after_evaluation(self, step: int, epoch: int, metrics: Mapping[str, float]) -> None:
        self._sink.write(Report(step, dict(metrics)))


@dataclass
class Plots(Callback):
    """The fields are the arguments of `ScheduleCockpitRunner.run` with these names."""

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
        timed = self.plot_interval is not None or self.plot_schedule is not None
        self._epochs = self.plot_interval if timed else 1
        self._show = timed if self.show_plots is None else self.show_plots

    def start(self, cockpit: Cockpit) -> None:
        self._cockpit, self._may_save = cockpit, cockpit.history.path is not None

    def after_step(self, step: int, epoch: int, loss: float, recorded: bool) -> None:
        if self.plot_schedule is not None and self.plot_schedule(step):
            self._plot(self.save_plots, f"__step__{step}")

    def after_evaluation(self, step: int, epoch: int, metrics: Mapping[str, float]) -> None:
        if self._epochs and epoch and epoch % self._epochs == 0:
            self._plot(self.save_plots, f"__epoch__{epoch}")

    def finish(self) -> None:
        self._plot(self.save_final_plot, None)
        if self.save_animation and self._may_save:
            self._cockpit.build_animation()

    def _plot(self, save: bool, ending: str | None) -> None:
        save = save and self._may_save
        if self._show or save:
            self._cockpit.plot(self._show, save, savename_append=ending)
