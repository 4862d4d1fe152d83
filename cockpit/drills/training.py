"""Train a recipe under Cockpit, one statement after the other, and keep its history.

Several runs share a process in slices: dropout draws from the global generator, so only one may
be at work at any moment.
"""

import logging
import math
import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, field
from statistics import fmean
from typing import Any

import torch
from torch import Tensor, nn

from cockpit.cockpit import Cockpit
from cockpit.diagnosis.thresholds import is_exploding, is_vanishing, scale_of_run
from cockpit.drills.recipe import EPOCHS, HEADERS, OPTIMIZERS, Loop, Recipe, Statement
from cockpit.drills.set_up import Loader, block_of, build_model, describe_data, make_loaders
from cockpit.errors import CockpitWarning
from cockpit.log import Log
from cockpit.quantities import Alpha, Distance, GradNorm, Loss, UpdateRatio

_AT_WORK, _NEXT = threading.Lock(), threading.Lock()


class Isolation:
    """One run's claim on the process, with the random state that it left off at."""

    def __init__(self, seed: int) -> None:
        self._random_state = torch.Generator().manual_seed(seed).get_state()

    @contextmanager
    def active(self) -> Iterator[None]:
        with ExitStack() as stack:
            # Whoever waits holds _NEXT, so the run that has just had a turn cannot push in again.
            with _NEXT:
                stack.enter_context(_AT_WORK)
            # Whatever the caller has set, a seed means one run. More threads would only slow it.
            stack.callback(torch.set_num_threads, torch.get_num_threads())
            stack.callback(torch.set_default_dtype, torch.get_default_dtype())
            torch.set_num_threads(1)
            torch.set_default_dtype(torch.float32)
            if torch.get_default_device().type != "cpu":
                stack.enter_context(torch.device("cpu"))
            stack.callback(torch.set_rng_state, torch.get_rng_state())
            torch.set_rng_state(self._random_state)
            stack.enter_context(torch.autocast("cpu", enabled=False))
            with torch.inference_mode(False), torch.enable_grad(), _silence():
                yield
            self._random_state = torch.get_rng_state()


@contextmanager
def _silence() -> Iterator[None]:
    """Cockpit's announcements and these warnings would give the answer away."""
    announcer, thread = logging.getLogger("cockpit.diagnosis"), threading.get_ident()

    def is_from_elsewhere(_: logging.LogRecord) -> bool:
        return threading.get_ident() != thread

    with ExitStack() as stack, warnings.catch_warnings():
        warnings.simplefilter("ignore", CockpitWarning)
        warnings.filterwarnings("ignore", "Detected call of `lr_scheduler.step")
        announcer.addFilter(is_from_elsewhere)
        stack.callback(announcer.removeFilter, is_from_elsewhere)
        yield


_TRACK_INTERVAL = 20
_GRADIENT_FLAGS = {
    "is_missing": "never arrives",
    "is_exploding": "explodes",
    "is_vanishing": "vanishes",
}


@dataclass
class TrainingHistory:
    """The lists have an entry per epoch, except those in `layer_norms`, which have one per step.

    Attributes:
        layer_norms: By layer, the norm of its weight's gradient after each backward pass.
        reached: The layers whose weight got a gradient in some backward pass.
        modes: By module, "train" or "eval" in the last training pass.
        carried_over: The backward passes that found gradients of an earlier one in place.
        errors: The message of each error that the script suppressed.
    """

    log: Log = field(default_factory=Log)
    training_loss: list[float] = field(default_factory=list)
    validation_loss: list[float] = field(default_factory=list)
    validation_accuracy: list[float] = field(default_factory=list)
    learning_rate: list[float] = field(default_factory=list)
    layer_norms: dict[str, list[float]] = field(default_factory=dict)
    reached: set[str] = field(default_factory=set)
    modes: dict[str, str] = field(default_factory=dict)
    data: dict[str, Any] = field(default_factory=dict)
    carried_over: int = 0
    errors: list[str] = field(default_factory=list)

    @property
    def accuracy(self) -> float:
        return self.validation_accuracy[-1]

    @property
    def final_loss(self) -> float:
        """On the validation set. NaN counts as infinite."""
        return self.validation_loss[-1] if math.isfinite(self.validation_loss[-1]) else math.inf

    @property
    def in_eval_mode(self) -> int:
        """How many of `modes`."""
        return list(self.modes.values()).count("eval")

    def gradient_stats(self) -> list[dict[str, Any]]:
        """From the input to the head. Mean and maximum are over the steps with a finite norm."""
        finite = {
            layer: [norm for norm in norms if math.isfinite(norm)] or [math.nan]
            for layer, norms in self.layer_norms.items()
        }
        means = {layer: fmean(norms) for layer, norms in finite.items()}
        scale = scale_of_run(list(zip(*self.layer_norms.values(), strict=False)))
        vanishing = is_vanishing(list(means.values()), scale, is_suspected=True).tolist()
        return [
            {
                "layer_name": layer,
                "mean_norm": mean,
                "max_norm": max(finite[layer]),
                "is_exploding": bool(is_exploding(mean, scale))
                or finite[layer] != self.layer_norms[layer],
                "is_vanishing": vanishes and layer in self.reached,
                "is_missing": layer not in self.reached,
            }
            for (layer, mean), vanishes in zip(means.items(), vanishing, strict=True)
        ]

    @property
    def gradient_fault(self) -> str | None:
        """A sentence on the first flag of `gradient_stats` that any layer has."""
        layers = self.gradient_stats()
        for flag, verb in _GRADIENT_FLAGS.items():
            if count := sum(layer[flag] for layer in layers):
                return f"The gradient {verb} in {count} of {len(layers)} layers."
        return None


def train(recipe: Recipe) -> TrainingHistory:
    """The same recipe gives the same run, whatever else trains in this process."""
    isolation = Isolation(recipe.seed)
    with isolation.active():
        trainer = _Trainer(recipe, isolation)
    try:
        trainer.follow(recipe.loop)
    finally:
        with isolation.active():
            trainer.cockpit.close()
    return trainer.run


class _StopEarly(Exception):
    pass


class _Trainer:
    batch: tuple[Tensor, Tensor]
    output: Tensor
    loss: Tensor

    def __init__(self, recipe: Recipe, isolation: Isolation) -> None:
        config, self.isolation = recipe.config, isolation
        self.training_data, self.validation_data = make_loaders(recipe)
        self.model = build_model(recipe, block_of(recipe), config.num_layers, config.hidden_dim)
        self.modules = dict(self.model.named_modules())
        self.criterion = nn.CrossEntropyLoss()
        name, has_momentum = OPTIMIZERS[recipe.optimizer]
        self.optimizer = getattr(torch.optim, name)(
            self.model.parameters(),
            config.learning_rate,
            weight_decay=config.weight_decay,
            **({"momentum": config.momentum} if has_momentum else {}),
        )
        self.scheduler = torch.optim.lr_scheduler.StepLR(
            self.optimizer, config.scheduler_step_size, config.scheduler_gamma
        )
        self.cockpit = Cockpit(
            [self.model, self.criterion],
            track_interval=_TRACK_INTERVAL,
            quantities=[Loss, GradNorm, Distance, UpdateRatio, Alpha],
            optimizer=self.optimizer,
        )
        self.run = TrainingHistory(
            self.cockpit.history, data=describe_data(self.training_data, self.validation_data)
        )
        self.step = 0
        self.batch_losses: list[float] = []
        self.meanings: dict[Statement, Callable[..., Any]] = {
            Statement.EACH_EPOCH: self._each_epoch,
            Statement.EACH_BATCH: self._each_batch,
            Statement.GUARD: self._guarded,
            Statement.TRAIN: self.model.train,
            Statement.EVAL: self.model.eval,
            Statement.ZERO_GRAD: lambda: self.optimizer.zero_grad(),
            Statement.FORWARD: self._forward,
            Statement.LOSS: lambda: self._loss(detached=False),
            Statement.DETACHED_LOSS: lambda: self._loss(detached=True),
            Statement.BACKWARD: self._backward,
            Statement.CLIP: lambda: nn.utils.clip_grad_norm_(self.model.parameters(), 1.0),
            Statement.STEP: lambda: self.optimizer.step(),
            Statement.SCHEDULE: self.scheduler.step,
            Statement.VALIDATE: self._validate,
            Statement.STOP_EARLY: self._stop_early,
        }

    def follow(self, loop: Loop) -> None:
        for statement, block in loop.outermost():
            if statement in HEADERS:
                self.meanings[statement](block)
            else:
                # Inside an epoch, the run is isolated already.
                with nullcontext() if loop.lines[0].depth else self.isolation.active():
                    self.meanings[statement]()

    def _each_epoch(self, block: Loop) -> None:
        for _ in range(EPOCHS):
            with self.isolation.active():
                try:
                    self.follow(block)
                except _StopEarly:
                    return

    def _each_batch(self, block: Loop) -> None:
        # Not from the log, which has no rate for a step whose backward pass raises.
        self.run.learning_rate.append(self.optimizer.param_groups[0]["lr"])
        self.batch_losses = []
        for batch in self.training_data:
            self.batch = batch
            self.follow(block)
            self.step += 1

    def _guarded(self, block: Loop) -> None:
        try:
            self.follow(block)
        except RuntimeError as error:
            self.run.errors.append(str(error).partition(": ")[0])

    def _forward(self) -> None:
        self.run.modes = {
            name or "model": "train" if module.training else "eval"
            for name, module in self.modules.items()
            if not name or isinstance(module, (nn.BatchNorm1d, nn.Dropout))
        }
        self.output = self.model(self.batch[0])

    def _loss(self, detached: bool) -> None:
        loss = self.criterion(self.output, self.batch[1])
        self.loss = loss.detach().requires_grad_() if detached else loss
        self.batch_losses.append(loss.item())

    def _backward(self) -> None:
        weights = {n: m.weight for n, m in self.modules.items() if isinstance(m, nn.Linear)}
        self.run.carried_over += any(weight.grad is not None for weight in weights.values())
        try:
            with self.cockpit(self.step):
                self.loss.backward()
        finally:
            for name, weight in weights.items():
                norm = 0.0 if weight.grad is None else weight.grad.double().norm().item()
                self.run.layer_norms.setdefault(name, []).append(norm)
            self.run.reached |= {n for n, weight in weights.items() if weight.grad is not None}

    def _validate(self) -> None:
        with self.cockpit.evaluating(self.step, "validation"):
            loss, accuracy = validate(self.model, self.validation_data)
        self.run.training_loss.append(fmean(self.batch_losses))
        self.run.validation_loss.append(loss)
        self.run.validation_accuracy.append(accuracy)
        self.cockpit.log(
            self.step,
            epoch_count=len(self.run.validation_loss),
            train_loss=self.run.training_loss[-1],
            valid_loss=loss,
            valid_accuracy=accuracy,
        )

    def _stop_early(self) -> None:
        if min(self.run.validation_loss[-2:]) > min(self.run.validation_loss):
            raise _StopEarly


def validate(model: nn.Module, loader: Loader) -> tuple[float, float]:
    """Loss and accuracy in eval mode. The model is left in the mode that it had."""
    was_training = model.training
    with torch.no_grad():
        output = model.eval()(loader.inputs)
    model.train(was_training)
    correct = int((output.argmax(1) == loader.labels).sum())
    return nn.functional.cross_entropy(output, loader.labels).item(), correct / len(output)
