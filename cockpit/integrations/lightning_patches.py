"""Where Lightning has no hook: what it logs and saves, and its calls under DDP."""

from collections import OrderedDict
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from torch import nn

from cockpit.capture.hooks import Hook
from cockpit.capture.reachable import FORWARD_HOOKS
from cockpit.integrations.patches import wrap
from cockpit.integrations.session import Session, numbers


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
        self, trainer: Any, session: Session, fixed_step: int | None, until: ExitStack
    ) -> None:
        self._trainer, self._session, self._fixed_step = trainer, session, fixed_step
        self.module = trainer.lightning_module
        self.batch_step: int | None = None
        self._shown: dict[str, float] = {}
        stoppers = (c for c in trainer.callbacks if hasattr(c, "wait_count") and hasattr(c, "mode"))
        self._stoppers = [(stopper, _progress(stopper)) for stopper in stoppers]
        wrap(trainer._logger_connector, "log_metrics", self._log_metrics, until)
        wrap(trainer, "save_checkpoint", self._save_checkpoint, until)

    def step(self) -> int:
        return self._trainer.global_step if self._fixed_step is None else self._fixed_step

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


class HiddenRedirection:
    """Under DDP, Lightning runs `training_step` as the module's `forward`.

    Cockpit would take that for a forward pass, and replay all that `training_step` does. So its
    hooks on the module are away for that outer call, and back for whatever happens inside.
    """

    def __init__(self, wrapper: nn.Module, module: nn.Module, until: ExitStack) -> None:
        self._module = module
        self._hidden: dict[str, Any] = {}
        until.enter_context(wrapper.register_forward_pre_hook(self._before))
        until.enter_context(wrapper.register_forward_hook(self._show, always_call=True))

    def _before(self, *_: Any) -> None:
        redirected = vars(self._module).get("forward")
        if "Redirection" not in getattr(redirected, "__qualname__", ""):
            return

        def forward(*args: Any, **kwargs: Any) -> Any:
            self._show()
            try:
                return redirected(*args, **kwargs)  # type: ignore[misc]
            finally:
                self._hide()

        self._module.forward = forward
        self._hide()

    def _hide(self) -> None:
        state = vars(self._module)
        self._hidden = {name: state[name] for name in FORWARD_HOOKS}
        for name, hooks in self._hidden.items():
            state[name] = OrderedDict((k, h) for k, h in hooks.items() if not isinstance(h, Hook))

    def _show(self, *_: Any) -> None:
        vars(self._module).update(self._hidden)
        self._hidden = {}
