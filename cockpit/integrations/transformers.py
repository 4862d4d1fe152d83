"""Cockpit as a callback of Hugging Face's `Trainer`. See docs/transformers.md."""

import inspect
import os
import re
import weakref
from collections.abc import Callable
from contextlib import ExitStack, suppress
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from cockpit.capture.wrappers import unwrap_optimizer
from cockpit.cockpit import Cockpit
from cockpit.errors import reason_of
from cockpit.extras import how_to_install
from cockpit.integrations.patches import wrap
from cockpit.integrations.session import (
    SPLITS,
    Session,
    State,
    curves,
    numbers,
    warn,
    warn_of_history_only,
)

try:
    from transformers import Trainer, TrainerCallback
except ModuleNotFoundError as error:
    raise ImportError(
        f"This callback needs the `transformers` extra: {how_to_install('transformers')}"
    ) from error

__all__ = ["CockpitCallback"]

STATE_FILE = "cockpit.pt"
"""Cockpit's state, in each checkpoint's folder."""


class Training:
    """One call of `train`.

    No event brackets the backward pass or reports an exception, so the methods are wrapped.
    """

    def __init__(self, frame: dict[str, Any], session: Session, fail: Callable[[], None]) -> None:
        self._trainer = trainer = frame["self"]
        self._session, self._fail = session, fail
        self._folder = Path(trainer._get_output_dir(frame.get("trial")))
        self._losses: list[Tensor] = []
        self._checked: dict[str, float] | None = None
        measures = _can_measure(trainer)
        session.open(
            trainer.model,
            trainer.state.global_step,
            training=True,
            restored=_load(frame.get("resume_from_checkpoint")),
            loggers=trackers(trainer),
            optimizer=unwrap_optimizer(trainer.optimizer) if measures else None,
            scaler=trainer.accelerator.scaler,
        )
        self.patches = ExitStack()
        if measures:
            wrap(trainer.accelerator, "backward", self._backward, self.patches)
        if hasattr(trainer, "_run_epoch"):
            wrap(trainer, "_run_epoch", self._run_epoch, self.patches)

    def _run_epoch(self, run: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        try:
            return run(*args, **kwargs)
        except BaseException:
            self._fail()
            raise

    def _backward(self, backward: Callable[..., None], loss: Tensor, **kwargs: Any) -> None:
        step, last = self._trainer.state.global_step, self._trainer.accelerator.sync_gradients
        with self._session.block(step, last):
            backward(loss, **kwargs)
        self._losses.append(loss.detach().sum())
        if last:
            # They add up to the step's loss, and the history is to have that as their mean.
            parts, self._losses = self._losses, []
            for part in parts:
                self._session.current.events.training_loss(step, part * len(parts))

    def await_early_stopping(self, metrics: dict[str, float]) -> None:
        """The callback that decides may come after this one, and the best value later still."""
        if self._monitor in metrics:
            self._checked = metrics

    @property
    def _monitor(self) -> str | None:
        name = self._trainer.args.metric_for_best_model
        return name and f"eval_{name.removeprefix('eval_')}"

    def note_early_stopping(self) -> None:
        checked, self._checked = self._checked, None
        for stopper in self._trainer.callback_handler.callbacks if checked else ():
            if (wait := getattr(stopper, "early_stopping_patience_counter", None)) is not None:
                self._session.current.events.early_stopping(
                    self._trainer.state.global_step,
                    monitor=self._monitor,
                    current=(checked or {}).get(self._monitor or ""),
                    best=self._trainer.state.best_metric,
                    wait=wait,
                    patience=stopper.early_stopping_patience,
                    stopped=wait >= stopper.early_stopping_patience,
                )

    def save(self) -> None:
        args, state = self._trainer.args, self._trainer.state
        folder = self._folder / f"checkpoint-{state.global_step}"
        self.note_early_stopping()
        reason = {}
        if state.best_global_step == state.global_step:
            reason = {"monitor": self._monitor, "score": state.best_metric}
        self._session.current.events.checkpoint(state.global_step, str(folder), **reason)
        if args.save_only_model:
            return
        saved = self._session.state()  # on every rank, since it may take a collective
        if args.should_save and folder.is_dir():
            try:
                torch.save(saved, folder / STATE_FILE)
            except (OSError, RuntimeError) as error:
                warn(f"Cockpit could not add its state to {folder}: {reason_of(error)}")

    def end(self) -> None:
        with self.patches:
            self.note_early_stopping()
            self._session.close(self._trainer.state.global_step)


def _load(checkpoint: str | os.PathLike[str] | None) -> State | None:
    if not checkpoint or not (file := Path(checkpoint, STATE_FILE)).exists():
        return None
    try:
        return torch.load(file, map_location="cpu", weights_only=True)
    except Exception as error:
        warn(f"Cockpit goes on without its state, as {file} is unreadable: {reason_of(error)}")
        return {}


def trackers(trainer: Any) -> list[Any]:
    """What the trainer reports to. Its own callbacks come first, and have started their runs."""
    callbacks = trainer.callback_handler.callbacks
    writers = [w for c in callbacks if (w := getattr(c, "tb_writer", None)) is not None]
    runs = []
    if "wandb" in trainer.args.report_to:
        runs.append(import_module("wandb").run)
    if "mlflow" in trainer.args.report_to:
        runs.append(import_module("mlflow").active_run())
    return [*writers, *(run for run in runs if run is not None)]


def _can_measure(trainer: Any) -> bool:
    plugin = getattr(trainer.accelerator.state, "fsdp_plugin", None)
    if trainer.is_deepspeed_enabled:
        warn_of_history_only("under DeepSpeed")
    elif trainer.is_fsdp_enabled and getattr(plugin, "fsdp_version", 1) == 1:
        warn_of_history_only("under the first version of FSDP")
    elif trainer.args.n_gpu > 1:
        warn_of_history_only("under DataParallel; start the script with torchrun")
    else:
        return True
    return False


_TIMING = re.compile(r"runtime|\w+_per_second|model_preparation_time|jit_compilation_time")


class Evaluation:
    """One pass over one dataset, which the prefix of its metrics names."""

    def __init__(self, cockpit: Cockpit, step: int, trainer: Any, given: dict[str, Any]) -> None:
        self._cockpit, self.step, self._batches = cockpit, step, 0
        self._prefix = given.get("metric_key_prefix", "eval")
        head, _, name = self._prefix.partition("_")
        predicts = given.get("description") == "Prediction"
        dataset = getattr(given["dataloader"], "dataset", None)
        is_training_data = predicts and dataset is not None and dataset is trainer.train_dataset
        if head == "train" or name in ("train", "training") or is_training_data:
            self.phase = "train"
        elif "test" in (head, name) or head == "predict" or (predicts and head != "eval"):
            self.phase = "test"
        else:
            self.phase = "validation"
        self.loader: int | str = name or 0
        # Of several validation sets, the first gives the curve that the panel shows.
        named = trainer.eval_dataset if isinstance(trainer.eval_dataset, dict) else ()
        others = [key for key in named if key not in ("train", "training", "test")][1:]
        self._is_main = name not in others

    def count_batch(self) -> None:
        self._cockpit.events.evaluation_batch(self.step, self.phase, self._batches, self.loader)
        self._batches += 1

    def curves(self, metrics: dict[str, float]) -> dict[str, float]:
        start = f"{self._prefix}_"
        own = {k.removeprefix(start): v for k, v in metrics.items() if k.startswith(start)}
        own = {name: value for name, value in own.items() if not _TIMING.fullmatch(name)}
        if self._is_main:
            return curves({f"{SPLITS[self.phase]}_{k}": v for k, v in own.items()}, self.phase)
        return {f"{start}{name}": value for name, value in own.items()}


class CockpitCallback(TrainerCallback):
    """Tracks and diagnoses what a `Trainer` trains, and records the run's history.

    Example:
        trainer = Trainer(model, args, callbacks=[CockpitCallback("runs/a")], ...)

    Args:
        logpath: Where the log goes. Resuming from a checkpoint continues it.
        track_interval: Optimizer steps between measurements. Without it, the budget spaces them.
        options: Those of `Cockpit`. The optimizer and the scaler come from the trainer. In
            `sinks=`, "logger" stands for TensorBoard, W&B and MLflow as far as it reports to them.
    """

    def __init__(
        self, logpath: str | os.PathLike[str], track_interval: int | None = None, **options: Any
    ) -> None:
        self._session = Session(logpath, {"track_interval": track_interval, **options})
        self._trainers: weakref.WeakSet[Any] = weakref.WeakSet()
        self._training: Training | None = None
        self._evaluation: Evaluation | None = None
        # The step of the model's weights, where the trainer has gone back to its best checkpoint.
        self._best_step: int | None = None

    @property
    def cockpit(self) -> Cockpit:
        """For `plot()`, `diagnose()`, `output` and so on, during training and after it."""
        return self._session.current

    def on_init_end(self, *_: Any, **__: Any) -> None:
        self._watch_evaluation(_trainer_frame()["self"])

    def on_train_begin(self, *_: Any, **__: Any) -> None:
        frame = _trainer_frame()
        self._watch_evaluation(frame["self"])
        self._fail()
        self._best_step = None
        self._training = Training(frame, self._session, self._fail)

    def on_epoch_begin(self, args: Any, state: Any, *_: Any, **__: Any) -> None:
        if self._training is not None:
            self._training.note_early_stopping()
            self.cockpit.log(state.global_step, epoch_count=int(state.epoch or 0))

    def on_step_begin(self, *_: Any, **__: Any) -> None:
        self._evaluation = None
        if self._training is not None:
            self._training.note_early_stopping()

    def on_prediction_step(self, *_: Any, **__: Any) -> None:
        if self._evaluation is not None:
            self._evaluation.count_batch()

    def on_log(self, args: Any, state: Any, control: Any, logs: Any = None, **_: Any) -> None:
        if not self._session.is_open:
            return
        metrics, step = numbers(logs), state.global_step
        self.cockpit.events.flush()
        self._session.record_metrics(self._evaluation.step if self._evaluation else step, metrics)
        if "loss" in metrics and self._training is not None:
            self.cockpit.log(step, train_loss=metrics["loss"])
        if "train_runtime" in metrics and "train_loss" in metrics and self._evaluation is None:
            # The summary of the run. By `on_train_end` the best checkpoint has been loaded.
            self._end_training()

    def on_evaluate(
        self, args: Any, state: Any, control: Any, metrics: Any = None, **_: Any
    ) -> None:
        if self._training is not None:
            self._training.await_early_stopping(numbers(metrics))
        self._end_evaluation(numbers(metrics))

    def on_predict(self, args: Any, state: Any, control: Any, metrics: Any, **_: Any) -> None:
        if self._evaluation is not None:
            self._session.record_metrics(self._evaluation.step, numbers(metrics))
        self._end_evaluation(numbers(metrics))

    def on_save(self, *_: Any, **__: Any) -> None:
        if self._training is not None:
            self._training.save()

    def on_train_end(self, args: Any, state: Any, *_: Any, **__: Any) -> None:
        self._end_training()
        if args.load_best_model_at_end and state.best_model_checkpoint is not None:
            self._best_step = state.best_global_step

    def _end_training(self) -> None:
        if self._training is not None:
            ending, self._training = self._training, None
            ending.end()

    def _fail(self) -> None:
        """The user's exception must pass through, whatever else goes wrong here."""
        ending, self._training, self._evaluation = self._training, None, None
        if ending is not None:
            ending.patches.close()
        with suppress(Exception):
            self._session.fail()

    def _watch_evaluation(self, trainer: Any) -> None:
        """No event precedes an evaluation, and one may come at any time, so this wrapper stays."""
        if trainer not in self._trainers:
            self._trainers.add(trainer)
            wrap(trainer, "evaluation_loop", partial(self._evaluate, trainer), until=None)

    def _evaluate(self, trainer: Any, loop: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if self not in trainer.callback_handler.callbacks:
            return loop(*args, **kwargs)
        step = trainer.state.global_step if self._best_step is None else self._best_step
        if self._training is None:
            self._session.open(trainer.model, step, training=False, loggers=trackers(trainer))
        names = list(inspect.signature(Trainer.evaluation_loop).parameters)[1:]
        given = dict(zip(names, args, strict=False)) | kwargs
        self._evaluation = evaluation = Evaluation(self.cockpit, step, trainer, given)
        try:
            with self.cockpit.evaluating(step, evaluation.phase, evaluation.loader):
                return loop(*args, **kwargs)
        except BaseException:
            if self._training is None:
                self._fail()
            raise

    def _end_evaluation(self, metrics: dict[str, float]) -> None:
        evaluation, self._evaluation = self._evaluation, None
        if evaluation is not None and self._session.is_open:
            self.cockpit.log(evaluation.step, **evaluation.curves(metrics))
            if self._training is None:
                self._session.close()


def _trainer_frame() -> dict[str, Any]:
    """The variables of the Trainer's method that sent this event. Events do not name it."""
    frame = inspect.currentframe()
    while frame is not None:
        if isinstance(frame.f_locals.get("self"), Trainer):
            return dict(frame.f_locals)
        frame = frame.f_back
    raise RuntimeError("CockpitCallback works only as a callback of transformers.Trainer")
