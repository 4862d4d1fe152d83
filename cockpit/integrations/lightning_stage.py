"""One call of a Lightning trainer, as steps and evaluations."""

from collections.abc import Mapping
from contextlib import ExitStack, suppress
from typing import Any

from torch import Tensor

from cockpit.integrations.curves import numbers
from cockpit.integrations.lightning_history import TrainerHistory, phase_of
from cockpit.integrations.lightning_module import HiddenRedirection, SilentReplays
from cockpit.integrations.session import Session, State, warn_of_history_only

_SHARDING = ("DeepSpeedStrategy", "FSDPStrategy", "XLAStrategy", "XLAFSDPStrategy")
# Of `Events.evaluation_batch`, so no output can have these names.
_ARGUMENTS = ("self", "step", "phase", "batch", "loader")


class Stage:
    """One call of `fit`, `validate` or `test`."""

    def __init__(self, trainer: Any, session: Session, restored: dict[str, Any] | None) -> None:
        self._trainer, self._module, self._session = trainer, trainer.lightning_module, session
        fitting = trainer.state.fn == "fit"
        # A test of a checkpoint belongs to that checkpoint's step.
        self._fixed_step = restored["step"] if restored and not fitting else None
        self._measures = fitting and _can_measure(trainer)
        session.open(
            self._module,
            self.step(),
            training=fitting,
            restored=restored and restored["cockpit"],
            loggers=list(trainer.loggers),
            optimizer=trainer.optimizers[0] if self._measures and trainer.optimizers else None,
            scaler=getattr(trainer.precision_plugin, "scaler", None),
        )
        if fitting:
            session.current.events.epoch = trainer.current_epoch
        self._silent_replays = SilentReplays(self._module)
        self._patches, self._entered = ExitStack(), ExitStack()
        self.history = TrainerHistory(trainer, session, self.step, self._patches)
        if trainer.strategy.model is not self._module:
            HiddenRedirection(trainer.strategy.model, self._module, self._patches)
        self._batch_step, self._step_is_open = 0, False

    def step(self) -> int:
        return self._trainer.global_step if self._fixed_step is None else self._fixed_step

    def state(self) -> State | None:
        with self._silent_replays:
            return self._session.state()

    def start_batch(self) -> None:
        self._batch_step = self.step()
        self.history.note_early_stopping()

    def enter_block(self, last: bool | None = None) -> None:
        if not self._measures:
            return
        if last is None:
            automatic = self._module.automatic_optimization
            last = automatic and not self._trainer.fit_loop._should_accumulate()
        self._step_is_open = not last
        with self._silent_replays:
            self._entered.enter_context(self._session.block(self.step(), last))

    def leave(self) -> None:
        with self._silent_replays:
            self._entered.close()

    def end_step(self) -> None:
        """Under manual optimization, or after a batch without a loss, no block was the last."""
        if self._step_is_open:
            self.enter_block(last=True)
            self.leave()

    def end_batch(self, outputs: Any) -> None:
        self.history.batch_step = self._batch_step
        loss = outputs.get("loss") if isinstance(outputs, Mapping) else None
        if isinstance(loss, Tensor) and loss.numel() == 1:
            # Lightning has divided it by this.
            count = self._trainer.accumulate_grad_batches
            loss = loss if count == 1 else loss * count
            self._session.current.events.training_loss(self._batch_step, loss)

    def enter_evaluation(self, loader: int) -> None:
        evaluating = self._session.current.evaluating(self.step(), phase_of(self._trainer), loader)
        self._entered.enter_context(evaluating)

    def leave_evaluation(self, outputs: Any, batch: int, loader: int) -> None:
        events, found = self._session.current.events, {}
        if events.detail:
            named = outputs if isinstance(outputs, Mapping) else {"output": outputs}
            found = numbers(named) | numbers(self._trainer._logger_connector.metrics["log"])
            found = {f"{k}_" if k in _ARGUMENTS else k: value for k, value in found.items()}
        events.evaluation_batch(self.step(), phase_of(self._trainer), batch, loader, **found)
        self._entered.close()

    def end_training(self) -> None:
        self.history.note_early_stopping()
        with self._silent_replays:
            self._session.close(self.step())

    def end(self) -> None:
        with self._patches, self._silent_replays:
            self._session.close()

    def fail(self, exception: BaseException) -> None:
        """The user's exception must pass through, whatever else goes wrong here."""
        with self._patches, self._silent_replays:
            with suppress(Exception):
                self._entered.__exit__(type(exception), exception, exception.__traceback__)
            with suppress(Exception):
                self._session.fail()


def _can_measure(trainer: Any) -> bool:
    kinds = [kind.__name__ for kind in type(trainer.strategy).__mro__]
    if sharding := [kind for kind in kinds if kind in _SHARDING]:
        warn_of_history_only(f"under {sharding[0]}")
    elif len(trainer.optimizers) > 1:
        warn_of_history_only("of several optimizers, since it cannot tell which loss is whose")
    else:
        return True
    return False
