"""The training loop: evaluate, train an epoch inside Cockpit, and stop if the loss diverges."""

import inspect
import math
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from cockpit.cockpit import Cockpit
from cockpit.runners.problems.task import Forward, Phase, Task
from cockpit.runners.randomness import generator_states, restore_generators
from cockpit.runners.settings import Settings

SPLITS = ("train", "valid", "test")
_EVALUATED: tuple[Phase, ...] = ("train_eval", "valid", "test")


class Curves:
    """The losses and accuracies, under DeepOBS's keys. A diverged run has shorter lists."""

    def __init__(self) -> None:
        # One entry before the first epoch and one after each, with keys like `valid_loss`.
        self.evaluations: list[dict[str, float]] = []
        self.batch_losses: list[float] = []

    def state_dict(self) -> dict[str, list]:
        return {"evaluations": self.evaluations, "batch_losses": self.batch_losses}

    def load_state_dict(self, state: Mapping[str, list]) -> None:
        self.evaluations, self.batch_losses = state["evaluations"], state["batch_losses"]

    def latest(self) -> dict[str, float]:
        return {
            key: value
            for key, value in self.evaluations[-1].items()
            if key.endswith("_loss") or self._has_accuracy()
        }

    def as_result(self) -> dict[str, list[float]]:
        series = defaultdict(list)
        for evaluation in self.evaluations:
            for key, value in evaluation.items():
                series[key].append(value)
        result = {f"{split}_losses": series[f"{split}_loss"] for split in SPLITS}
        result["minibatch_train_losses"] = self.batch_losses
        if self._has_accuracy():
            result |= {f"{split}_accuracies": series[f"{split}_accuracy"] for split in SPLITS}
        return result

    def _has_accuracy(self) -> bool:
        # A problem without one reports 0, as in DeepOBS.
        return any(e[f"{split}_accuracy"] for e in self.evaluations for split in SPLITS)


class Callback:
    """Follows a run. It must leave the model and the random generators alone."""

    def after_step(self, step: int, epoch: int, loss: float, recorded: bool) -> None:
        """`recorded` says whether the loss is among the result's `minibatch_train_losses`."""

    def after_evaluation(self, step: int, epoch: int, metrics: Mapping[str, float]) -> None:
        """Called before the first epoch and after each. `epoch` counts the finished ones."""


class Training:
    def __init__(
        self, task: Task, optimizer: torch.optim.Optimizer, cockpit: Cockpit, settings: Settings
    ) -> None:
        self.curves = Curves()
        self.step = 0
        self.diverged = False
        self._task, self._optimizer, self._cockpit = task, optimizer, cockpit
        self._settings = settings
        self._base_rates = [group.get("lr") for group in optimizer.param_groups]
        closure = inspect.signature(optimizer.step).parameters.get("closure")
        self._needs_closure = closure is not None and closure.default is closure.empty

    def run(self, callbacks: Sequence[Callback], save: Callable[[], None]) -> None:
        """Train to the end. `save` is called wherever `state_dict` is enough to go on from."""
        if not self.curves.evaluations:
            self._evaluate()
        while not self.diverged:
            epoch, metrics = len(self.curves.evaluations) - 1, self.curves.latest()
            self._cockpit.log(self.step, epoch_count=epoch, **metrics)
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
            "curves": self.curves.state_dict(),
            "task": self._task.state_dict(),
            "optimizer": self._optimizer.state_dict(),
            "cockpit": self._cockpit.state_dict(),
            "generators": generator_states(self._task.device),
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.step = state["step"]
        self.curves.load_state_dict(state["curves"])
        self._task.load_state_dict(state["task"])
        self._optimizer.load_state_dict(state["optimizer"])
        self._cockpit.load_state_dict(state["cockpit"])
        restore_generators(state["generators"], self._task.device)

    def _train_epoch(self, epoch: int, callbacks: Sequence[Callback]) -> None:
        if self._settings.lr_factors is not None:
            for group, rate in zip(self._optimizer.param_groups, self._base_rates, strict=True):
                group["lr"] = rate * self._settings.lr_factors[epoch]  # type: ignore[operator]
        for index, forward in enumerate(self._task.batches("train")):
            loss = self._train_step(forward)
            if not math.isfinite(loss):
                self.diverged = True
                return
            if recorded := index % self._settings.train_log_interval == 0:
                self.curves.batch_losses.append(loss)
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
        for split, phase in zip(SPLITS, _EVALUATED, strict=True):
            outcomes = [forward() for forward in self._task.batches(phase)]
            total = sum(outcome.weight for outcome in outcomes)
            metrics[f"{split}_loss"] = sum(o.weight * float(o.loss) for o in outcomes) / total
            correct = sum(o.weight * float(o.accuracy) for o in outcomes)
            metrics[f"{split}_accuracy"] = correct / total
        if all(map(math.isfinite, metrics.values())):
            self.curves.evaluations.append(metrics)
        else:
            self.diverged = True
