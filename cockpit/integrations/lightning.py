"""Cockpit as a callback of Lightning's `Trainer`. See docs/lightning.md."""

import os
from importlib import import_module
from importlib.util import find_spec
from typing import Any

from torch import Tensor

from cockpit.cockpit import Cockpit
from cockpit.integrations.lightning_stage import Stage
from cockpit.integrations.session import Session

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


__all__ = ["CockpitCallback"]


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
        self._stage: Stage | None = None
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

    def _started(self, trainer: Any, *_: Any) -> Stage:
        # Not in `setup`: the optimizer comes later, and the tuner's trial runs never get here.
        if self._stage is None:
            # First in line, to see the last weights before a callback swaps in their average.
            trainer.callbacks = [self, *(c for c in trainer.callbacks if c is not self)]
            restored, self._restored = self._restored, None
            self._stage = Stage(trainer, self._session, restored)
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
