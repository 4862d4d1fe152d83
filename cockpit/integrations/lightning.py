"""Cockpit as a callback of Lightning's `Trainer`. See docs/lightning.md."""

import os
from collections.abc import Mapping
from contextlib import ExitStack, suppress
from importlib import import_module
from importlib.util import find_spec
from typing import Any

from torch import Tensor

from cockpit.cockpit import Cockpit
from cockpit.integrations.curves import numbers
from cockpit.integrations.lightning_history import TrainerHistory, phase_of
from cockpit.integrations.lightning_module import HiddenRedirection, silent_replays
from cockpit.integrations.session import Session, State, warn_of_history_only

# Lightning ships under two names, and each one's Trainer takes only its own Callback.
_BASES: list[Any] = [
    import_module(name).Callback
    for name in ("lightning.pytorch", "pytorch_lightning")
    if find_spec(name.partition(".")[0])
]
if not _BASES:
    raise ImportError(
        "This callback needs the `lightning` extra: pip install 'cockpit-debugger[lightning]'"
    )

_SHARDING = ("DeepSpeedStrategy", "FSDPStrategy", "XLAStrategy", "XLAFSDPStrategy")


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
        self._restored: dict[str, Any] | None = None
        self._stage: _Stage | None = None
        self._final_step = 0

    @property
    def cockpit(self) -> Cockpit:
        """For `plot()`, `diagnose()`, `output` and so on, during training and after it."""
        return self._session.current

    def state_dict(self) -> dict[str, Any]:
        if self._stage is None:
            state, step = self._session.state(), self._final_step
        else:
            state, step = self._stage.state(), self._stage.step()
        return {"cockpit": state, "step": step} if state else {}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._restored = state_dict

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        self._restored = None

    def teardown(self, trainer: Any, pl_module: Any, stage: str) -> None:
        if self._stage is not None:
            ending, self._stage = self._stage, None
            ending.end()

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        if self._stage is not None:
            ending, self._stage = self._stage, None
            ending.fail(exception)

    def _started(self, trainer: Any, *_: Any) -> "_Stage":
        # Not in `setup`: the optimizer comes later, and the tuner's trial runs never get here.
        if self._stage is None:
            # First in line, to see the last weights before a callback swaps in their average.
            trainer.callbacks = [self, *(c for c in trainer.callbacks if c is not self)]
            restored, self._restored = self._restored, None
            self._stage = _Stage(trainer, self._session, restored)
        return self._stage

    def on_sanity_check_start(self, trainer: Any, pl_module: Any) -> None:
        self._started(trainer)

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        self._started(trainer)

    def on_train_epoch_start(self, trainer: Any, pl_module: Any) -> None:
        self._started(trainer).history.note_early_stopping()
        self._session.start_epoch(trainer.global_step, trainer.current_epoch)

    def on_train_batch_start(self, trainer: Any, pl_module: Any, *_: Any) -> None:
        self._started(trainer).start_batch()

    def on_before_backward(self, trainer: Any, pl_module: Any, loss: Tensor) -> None:
        self._started(trainer).enter_block()

    def on_after_backward(self, trainer: Any, pl_module: Any) -> None:
        self._started(trainer).leave()

    def on_before_optimizer_step(self, trainer: Any, pl_module: Any, optimizer: Any) -> None:
        self._started(trainer).end_step()

    def on_train_batch_end(self, trainer: Any, pl_module: Any, outputs: Any, *_: Any) -> None:
        self._started(trainer).end_batch(outputs)

    def on_train_epoch_end(self, trainer: Any, pl_module: Any) -> None:
        history = self._started(trainer).history
        history.batch_step = None
        history.note_early_stopping()

    def on_train_end(self, trainer: Any, pl_module: Any) -> None:
        self._final_step = trainer.global_step
        self._started(trainer).end_training()

    def on_validation_start(self, trainer: Any, pl_module: Any) -> None:
        self._started(trainer).history.batch_step = None

    def on_validation_batch_start(
        self, trainer: Any, pl_module: Any, batch: Any, batch_idx: int, dataloader_idx: int = 0
    ) -> None:
        self._started(trainer).enter_evaluation(dataloader_idx)

    def on_validation_batch_end(
        self,
        trainer: Any,
        pl_module: Any,
        outputs: Any,
        batch: Any,
        batch_idx: int,
        dataloader_idx: int = 0,
    ) -> None:
        self._started(trainer).leave_evaluation(outputs, batch_idx, dataloader_idx)

    on_test_start = on_validation_start
    on_test_batch_start = on_validation_batch_start
    on_test_batch_end = on_validation_batch_end


class _Stage:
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
        self._patches, self._entered = ExitStack(), ExitStack()
        self.history = TrainerHistory(trainer, session, self.step, self._patches)
        if trainer.strategy.model is not self._module:
            HiddenRedirection(trainer.strategy.model, self._module, self._patches)
        self._batch_step, self._step_is_open = 0, False

    def step(self) -> int:
        return self._trainer.global_step if self._fixed_step is None else self._fixed_step

    def state(self) -> State | None:
        with silent_replays(self._module):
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
        with silent_replays(self._module):
            self._entered.enter_context(self._session.block(self.step(), last))

    def leave(self) -> None:
        with silent_replays(self._module):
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
            self._session.current.events.training_loss(self._batch_step, loss * count)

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
        with silent_replays(self._module):
            self._session.close(self.step())

    def end(self) -> None:
        with self._patches:
            self._session.close()

    def fail(self, exception: BaseException) -> None:
        """The user's exception must pass through, whatever else goes wrong here."""
        with self._patches, silent_replays(self._module):
            with suppress(Exception):
                self._entered.__exit__(type(exception), exception, exception.__traceback__)
            with suppress(Exception):
                self._session.fail()


_ARGUMENTS = ("self", "step", "phase", "batch", "loader")


def _can_measure(trainer: Any) -> bool:
    kinds = [kind.__name__ for kind in type(trainer.strategy).__mro__]
    if sharding := [kind for kind in kinds if kind in _SHARDING]:
        warn_of_history_only(f"under {sharding[0]}")
    elif len(trainer.optimizers) > 1:
        warn_of_history_only("of several optimizers, since it cannot tell which loss is whose")
    else:
        return True
    return False
