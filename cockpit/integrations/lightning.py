"""Cockpit as a callback of Lightning's `Trainer`. See docs/lightning.md."""

import os
from collections.abc import Callable, Mapping
from contextlib import ExitStack, suppress
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from typing import Any

from torch import Tensor

from cockpit.capture.backward import watching_backward
from cockpit.capture.wrappers import parameters_of
from cockpit.cockpit import Cockpit
from cockpit.extras import how_to_install
from cockpit.integrations.patches import wrap
from cockpit.integrations.redirection import hide_redirection
from cockpit.integrations.session import Session, numbers, warn_of_history_only
from cockpit.integrations.watch.discovery import HIDDEN, weights_below
from cockpit.integrations.watch.siblings import Siblings
from cockpit.integrations.watch.watcher import Watcher

# Lightning ships under two names, and each one's Trainer takes only its own Callback.
_BASES: list[Any] = [
    import_module(name).Callback
    for name in ("lightning.pytorch", "pytorch_lightning")
    if find_spec(name.partition(".")[0])
]
if not _BASES:
    raise ImportError(f"This callback needs the `lightning` extra: {how_to_install('lightning')}")

__all__ = ["CockpitCallback"]


def phase_of(trainer: Any) -> str:
    if trainer.sanity_checking:
        return "sanity"
    return "test" if trainer.testing else "validation" if trainer.validating else "train"


class TrainerHistory:
    """Follows one call of `fit`, `validate` or `test`.

    Lightning tells callbacks neither what it logs nor where it saves, so both methods are wrapped.

    Attributes:
        batch_step: The step of the training batch that has just run, until anything else does.
    """

    def __init__(
        self, trainer: Any, session: Session, step: Callable[[], int], until: ExitStack
    ) -> None:
        self._trainer, self._session, self.step = trainer, session, step
        self.module = trainer.lightning_module
        self.batch_step: int | None = None
        self._shown: dict[str, float] = {}
        stoppers = (c for c in trainer.callbacks if hasattr(c, "wait_count") and hasattr(c, "mode"))
        self._stoppers = [(stopper, _progress(stopper)) for stopper in stoppers]
        wrap(trainer._logger_connector, "log_metrics", self._log_metrics, until)
        wrap(trainer, "save_checkpoint", self._save_checkpoint, until)

    def note_early_stopping(self) -> None:
        """Record each check since the last call. Every one changes the wait or the best score."""
        for index, (stopper, before) in enumerate(self._stoppers):
            now = _progress(stopper)
            if now[0] is before[0] and now[1:] == before[1:]:
                continue
            self._stoppers[index] = stopper, now
            # The public property would compute the epoch's metrics, perhaps across ranks.
            metrics = numbers(self._trainer._logger_connector._callback_metrics)
            self._session.current.events.early_stopping(
                self.step(),
                monitor=stopper.monitor,
                current=metrics.get(stopper.monitor),
                best=stopper.best_score,
                wait=stopper.wait_count,
                patience=stopper.patience,
                stopped=now[2],
            )

    def _log_metrics(self, log: Callable[..., None], metrics: Any, step: int | None = None) -> None:
        session, phase = self._session, phase_of(self._trainer)
        if session.is_open and step is None:
            per_batch = self.batch_step is not None
            at = self.step() if self.batch_step is None else self.batch_step
            if not per_batch:
                session.current.events.flush()
            session.record_metrics(at, numbers(metrics), phase=phase, per_batch=per_batch)
            if (shown := numbers(self._trainer.progress_bar_metrics)) != self._shown:
                self._shown = shown
                session.record_metrics(at, shown, source="progress_bar", per_batch=per_batch)
        log(metrics, step)

    def _save_checkpoint(
        self, save: Callable[..., None], filepath: Any, *args: Any, **kwargs: Any
    ) -> None:
        save(filepath, *args, **kwargs)
        if not self._session.is_open:
            # It comes after the end of training, such as the last one of `save_last`.
            self._session.open(self.module, self.step(), training=False, loggers=None)
        self.note_early_stopping()
        reason = {}
        for saver in self._trainer.checkpoint_callbacks:
            if getattr(saver, "monitor", None) and filepath in getattr(saver, "best_k_models", ()):
                reason = {"monitor": saver.monitor, "score": saver.best_k_models[filepath]}
        self._session.current.events.checkpoint(self.step(), str(filepath), **reason)


def _progress(stopper: Any) -> tuple[Any, int, bool]:
    return stopper.best_score, stopper.wait_count, bool(stopper.stopping_reason.value)


_SHARDING = ("DeepSpeedStrategy", "FSDPStrategy", "XLAStrategy", "XLAFSDPStrategy")
# Of `Events.evaluation_batch`, so no output can have these names.
_ARGUMENTS = ("self", "step", "phase", "batch", "loader")


class CockpitCallback(*_BASES):  # type: ignore[misc]
    """Tracks and diagnoses what a `Trainer` trains, and records the run's history.

    Example:
        trainer = Trainer(callbacks=[CockpitCallback("runs/a")])

    Args:
        logpath: Where the log goes. Resuming from a checkpoint continues it.
        track_interval: Optimizer steps between measurements. Without it, the budget spaces them.
        options: Those of `Cockpit`. The optimizer and the scaler come from the trainer. In
            `sinks=`, "logger" stands for the trainer's loggers.
    """

    def __init__(
        self, logpath: str | os.PathLike[str], track_interval: int | None = None, **options: Any
    ) -> None:
        self._session = Session(logpath, {"track_interval": track_interval, **options})
        self._siblings = Siblings(logpath, {"track_interval": track_interval, **options})
        self._restored: dict[str, Any] | None = None
        self._watcher: Watcher | None = None
        # Only during one call of `fit`, `validate` or `test`.
        self._history: TrainerHistory | None = None
        self._patches, self._entered = ExitStack(), ExitStack()
        self._batch_step, self._final_step, self._optimizers, self._offset = 0, 0, 1, 0

    @property
    def cockpit(self) -> Cockpit:
        """For `plot()`, `diagnose()`, `output` and so on, during training and after it."""
        return self._session.current

    @property
    def cockpits(self) -> dict[str, Cockpit]:
        """By name, those of the models that have a loss each, as in a GAN."""
        sessions = self._siblings.sessions.items()
        return {name: session.cockpit for name, session in sessions if session.cockpit}

    def state_dict(self) -> dict[str, Any]:
        history = self._history
        state = self._session.state()
        step = history.step() if history else self._final_step
        return {"cockpit": state, "step": step, "models": self._states_of_models()} if state else {}

    def _states_of_models(self) -> dict[str, Any]:
        steps = self._watcher.next_steps() if self._watcher else {}
        sessions = self._siblings.sessions.items()
        return self._siblings.saved | {n: (s.state(), steps[s]) for n, s in sessions if s in steps}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._restored = state_dict

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        self._restored = None

    def teardown(self, trainer: Any, pl_module: Any, stage: str) -> None:
        if self._history is not None:
            with self._patches:
                self._session.close()

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        # The user's exception must pass through, whatever else goes wrong here.
        if self._history is not None:
            with self._patches:
                with suppress(Exception):
                    self._entered.__exit__(type(exception), exception, exception.__traceback__)
                with suppress(Exception):
                    self._session.fail()

    def _started(self, trainer: Any) -> TrainerHistory:
        # Not in `setup`: the optimizer comes later, and the tuner's trial runs never get here.
        if self._history is not None:
            return self._history
        # First in line, to see the last weights before a callback swaps in their average.
        trainer.callbacks = [self, *(c for c in trainer.callbacks if c is not self)]
        restored, self._restored = self._restored, None
        module, fitting = trainer.lightning_module, trainer.state.fn == "fit"
        if fitting:
            self._optimizers = max(len(trainer.optimizers), 1)
        if fitting and not trainer.global_step:
            self._offset, self._siblings.saved = 0, {}
        if fitting and restored:
            self._offset = restored["step"] - trainer.global_step // self._optimizers
            self._siblings.saved = dict(restored.get("models", {}))
        # A test of a checkpoint belongs to that checkpoint's step.
        fixed_step = restored["step"] if restored and not fitting else None
        step = partial(self._step, trainer) if fixed_step is None else partial(int, fixed_step)
        self._measures = fitting and _can_measure(trainer)
        self._step_is_open = self._has_measured = False
        self._session.open(
            module,
            step(),
            training=fitting,
            restored=restored and restored["cockpit"],
            loggers=list(trainer.loggers),
            optimizer=trainer.optimizers if self._measures else None,
            scaler=getattr(trainer.precision_plugin, "scaler", None),
        )
        if fitting:
            self.cockpit.events.epoch = trainer.current_epoch
        self._history = TrainerHistory(trainer, self._session, step, self._patches)
        self._patches.callback(setattr, self, "_history", None)
        if trainer.strategy.model is not module:
            hide_redirection(trainer.strategy.model, module, self._patches)
        return self._history

    def _step(self, trainer: Any) -> int:
        """Lightning counts the steps of every optimizer."""
        return self._offset + trainer.global_step // self._optimizers

    def _has_several_losses(self, trainer: Any, loss: Tensor) -> bool:
        """Whether this pass comes between two optimizers' steps, or the first leaves one out."""
        if trainer.global_step % self._optimizers or self._siblings.saved:
            return True
        if self._optimizers == 1 or self._has_measured:
            return False
        reached = set(weights_below([loss]))
        left_out = any(reached.isdisjoint(parameters_of([each])) for each in trainer.optimizers)
        return left_out and HIDDEN not in reached

    def _watch_the_models(self, trainer: Any) -> None:
        self._siblings.present_step = step = partial(self._step, trainer)
        module, loggers = trainer.lightning_module, list(trainer.loggers)
        self._session.open(
            module, step(), training=True, restored={}, loggers=loggers, measures=False
        )
        self.cockpit.events.epoch = trainer.current_epoch
        self._watcher = Watcher(self._siblings, everywhere=False)
        self._patches.callback(self._stop_watching)

    def _stop_watching(self) -> None:
        if (watcher := self._watcher) is not None:
            self._siblings.saved, self._siblings.present_step = self._states_of_models(), int
            self._watcher = None
            watcher.close()

    def on_sanity_check_start(self, trainer: Any, pl_module: Any) -> None:
        self._started(trainer)

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        self._started(trainer)

    def on_train_epoch_start(self, trainer: Any, pl_module: Any) -> None:
        self._started(trainer).note_early_stopping()
        self.cockpit.log(self._step(trainer), epoch_count=trainer.current_epoch)

    def on_train_batch_start(self, trainer: Any, pl_module: Any, *_: Any) -> None:
        self._started(trainer).note_early_stopping()
        self._batch_step = self._step(trainer)

    def on_before_backward(self, trainer: Any, pl_module: Any, loss: Tensor) -> None:
        self._started(trainer)
        if self._measures and self._watcher is None and self._has_several_losses(trainer, loss):
            self._watch_the_models(trainer)
        if self._watcher is not None:
            self._entered.enter_context(watching_backward(self._watcher.backward))
        elif self._measures:
            last = pl_module.automatic_optimization and not trainer.fit_loop._should_accumulate()
            self._step_is_open, self._has_measured = not last, True
            self._entered.enter_context(self._session.block(self._step(trainer), last))

    def on_after_backward(self, trainer: Any, pl_module: Any) -> None:
        self._entered.close()

    def on_before_optimizer_step(self, trainer: Any, pl_module: Any, optimizer: Any) -> None:
        self._started(trainer)
        # Under manual optimization, or after a batch without a loss, no block was the last.
        if self._step_is_open:
            with self._session.block(self._step(trainer), last=True):
                self._step_is_open = False

    def on_train_batch_end(self, trainer: Any, pl_module: Any, outputs: Any, *_: Any) -> None:
        self._started(trainer).batch_step = self._batch_step
        loss = outputs.get("loss") if isinstance(outputs, Mapping) else None
        if isinstance(loss, Tensor) and loss.numel() == 1:
            count = trainer.accumulate_grad_batches  # Lightning has divided it by this.
            self.cockpit.events.training_loss(
                self._batch_step, loss if count == 1 else loss * count
            )

    def on_train_epoch_end(self, trainer: Any, pl_module: Any) -> None:
        history = self._started(trainer)
        history.batch_step = None
        history.note_early_stopping()

    def on_train_end(self, trainer: Any, pl_module: Any) -> None:
        self._final_step = self._step(trainer)
        self._started(trainer).note_early_stopping()
        self._stop_watching()
        self._session.close(self._final_step)

    def on_validation_start(self, trainer: Any, pl_module: Any) -> None:
        self._started(trainer).batch_step = None

    def on_validation_batch_start(
        self, trainer: Any, pl_module: Any, batch: Any, batch_idx: int, dataloader_idx: int = 0
    ) -> None:
        step = self._started(trainer).step()
        self._entered.enter_context(
            self.cockpit.evaluating(step, phase_of(trainer), dataloader_idx)
        )

    def on_validation_batch_end(
        self,
        trainer: Any,
        pl_module: Any,
        outputs: Any,
        batch: Any,
        batch_idx: int,
        dataloader_idx: int = 0,
    ) -> None:
        step, events, found = self._started(trainer).step(), self.cockpit.events, {}
        if events.detail:
            named = outputs if isinstance(outputs, Mapping) else {"output": outputs}
            found = numbers(named) | numbers(trainer._logger_connector.metrics["log"])
            found = {f"{k}_" if k in _ARGUMENTS else k: value for k, value in found.items()}
        events.evaluation_batch(step, phase_of(trainer), batch_idx, dataloader_idx, **found)
        self._entered.close()

    on_test_start = on_validation_start
    on_test_batch_start = on_validation_batch_start
    on_test_batch_end = on_validation_batch_end


def _can_measure(trainer: Any) -> bool:
    kinds = [kind.__name__ for kind in type(trainer.strategy).__mro__]
    if sharding := [kind for kind in kinds if kind in _SHARDING]:
        warn_of_history_only(f"under {sharding[0]}")
    return not sharding
