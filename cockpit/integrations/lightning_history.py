"""What a Lightning trainer logs, saves and decides, for the run's history."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from cockpit.integrations.curves import numbers
from cockpit.integrations.lightning_module import SilentReplays
from cockpit.integrations.patches import wrap
from cockpit.integrations.session import Session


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
        self._trainer, self._session, self._step = trainer, session, step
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
                self._step(),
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
            at = self._step() if self.batch_step is None else self.batch_step
            if not per_batch:
                session.current.events.flush()
            # Diagnosis may now run a suspect evaluation again.
            with SilentReplays(self._trainer.lightning_module):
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
            self._session.open(
                self._trainer.lightning_module, self._step(), training=False, loggers=None
            )
        self.note_early_stopping()
        reason = {}
        for saver in self._trainer.checkpoint_callbacks:
            if getattr(saver, "monitor", None) and filepath in getattr(saver, "best_k_models", ()):
                reason = {"monitor": saver.monitor, "score": saver.best_k_models[filepath]}
        self._session.current.events.checkpoint(self._step(), str(filepath), **reason)


def _progress(stopper: Any) -> tuple[Any, int, bool]:
    return stopper.best_score, stopper.wait_count, bool(stopper.stopping_reason.value)
