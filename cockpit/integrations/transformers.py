"""Cockpit as a callback of Hugging Face's `Trainer`. See docs/transformers.md."""

import inspect
import os
import weakref
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

from cockpit.cockpit import Cockpit
from cockpit.integrations.patches import wrap
from cockpit.integrations.session import Session, numbers
from cockpit.integrations.transformers_stages import Evaluation, Training, trackers

try:
    from transformers import Trainer, TrainerCallback
except ModuleNotFoundError as error:
    raise ImportError(
        "This callback needs the `transformers` extra: pip install 'cockpit-debugger[transformers]'"
    ) from error


__all__ = ["CockpitCallback"]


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
