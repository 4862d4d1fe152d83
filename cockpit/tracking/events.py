"""The history of a run: what happened around the training steps."""

import os
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from torch import Tensor

from cockpit.arguments import one_of, whole_number
from cockpit.log import plain
from cockpit.vectors import wide

PHASES = ("train", "validation", "test", "sanity")

Loader = int | str


def detail_wanted(detail: bool | None) -> bool:
    if detail is None:
        return os.environ.get("COCKPIT_DEBUG", "").strip().lower() in ("1", "true", "yes", "on")
    if not isinstance(detail, bool):
        raise TypeError(f"detail must be True, False or None, got {detail!r}")
    return detail


def _checked_pass(step: int, phase: str, loader: Loader) -> tuple[int, str, Loader]:
    named = loader if isinstance(loader, str) else whole_number(loader, "loader", 0)
    return whole_number(step, "step", 0), one_of(phase, "phase", PHASES), named


class Events:
    """Typed helpers for the run's history, as `cockpit.events`. Each event gets epoch and rank.

    Attributes:
        epoch: For the events that follow. Set it, or log `epoch_count`.
        detail: Whether single batches are recorded, and not only their number and mean.
    """

    def __init__(
        self,
        add: Callable[[dict[str, Any]], None],
        count_calls: Callable[[], int],
        rank: int,
        detail: bool,
    ) -> None:
        self.detail = detail
        self._add, self._count_calls, self._rank = add, count_calls, rank
        self._epoch: int | float | None = None
        self._closed = False
        # Sums that the next other event ends, so that a batch alone costs no record.
        self._batches: Counter[tuple[int, str, Loader]] = Counter()
        self._named_batches = 0
        self._loss_step, self._loss_count = 0, 0
        self._loss_sum: Tensor | float = 0.0

    @property
    def epoch(self) -> int | float | None:
        return self._epoch

    @epoch.setter
    def epoch(self, epoch: int | float | None) -> None:
        if epoch != self._epoch:
            self.flush()
        self._epoch = plain(epoch)

    def record(self, step: int, kind: str, /, **data: Any) -> None:
        """An event of any kind. `epoch=` among the data overrides the present epoch."""
        if not isinstance(kind, str) or not kind:
            raise TypeError(f"an event's kind is a name such as 'checkpoint', got {kind!r}")
        step, data = whole_number(step, "step", 0), plain(data)
        self.end_evaluation()
        self._write(step, kind, data)

    def metrics(self, step: int, metrics: Mapping[str, Any], *, progress_bar: bool = False) -> None:
        """What was sent to a logger, or shown in the progress bar. Curves go to `cockpit.log`."""
        if not isinstance(metrics, Mapping):
            raise TypeError(f"metrics must be a dict, got {type(metrics).__name__}")
        source = "progress_bar" if progress_bar else "logger"
        self.record(step, "metrics", source=source, metrics=metrics)

    def training_loss(self, step: int, loss: Tensor | float) -> None:
        """One training batch. Without `detail`, the log gets the mean and number of several."""
        self._require_open()
        step = whole_number(step, "step", 0)
        if isinstance(loss, Tensor) and loss.numel() != 1:
            raise ValueError(f"a training loss is one number, got shape {list(loss.shape)}")
        # A tensor stays on its device, so that nothing waits for it.
        value = wide(loss.detach()).reshape(()) if isinstance(loss, Tensor) else float(loss)
        self._loss_sum = self._loss_sum + value
        self._loss_step, self._loss_count = step, self._loss_count + 1
        if self.detail:
            self.flush()

    def evaluation_batch(
        self, step: int, phase: str, batch: int | None = None, loader: Loader = 0, **outputs: Any
    ) -> None:
        """Count one batch of a loader. With `detail`, also record its index and outputs."""
        self._require_open()
        key = _checked_pass(step, phase, loader)
        if self.detail:
            data = {"phase": phase, "loader": key[2], "batch": batch, "outputs": outputs}
            self._write(key[0], "evaluation_batch", plain(data))
        self._batches[key] += 1
        self._named_batches += 1

    def early_stopping(
        self,
        step: int,
        *,
        monitor: str | None = None,
        current: Tensor | float | None = None,
        best: Tensor | float | None = None,
        wait: int | None = None,
        patience: int | None = None,
        stopped: bool = False,
    ) -> None:
        """The state after a check: `wait` checks of `patience` have brought no better value."""
        state = {"current": current, "best": best, "wait": wait, "patience": patience}
        self.record(step, "early_stopping", monitor=monitor, **state, stopped=bool(stopped))

    def checkpoint(
        self,
        step: int,
        path: str | os.PathLike[str] | None = None,
        *,
        monitor: str | None = None,
        score: Tensor | float | None = None,
    ) -> None:
        """A checkpoint was saved, perhaps for its `score` in the metric `monitor`."""
        reason = {} if monitor is None and score is None else {"monitor": monitor, "score": score}
        self.record(step, "checkpoint", path=path, **reason)

    @contextmanager
    def counting(self, step: int, phase: str, loader: Loader) -> Iterator[None]:
        """Each call of the model is a batch, unless `evaluation_batch` counts them."""
        key = _checked_pass(step, phase, loader)
        calls, named = self._count_calls(), self._named_batches
        try:
            yield
        finally:
            if self._named_batches == named and self._count_calls() > calls:
                self._batches[key] += self._count_calls() - calls

    def flush(self) -> None:
        """Record the sums so far."""
        if self._loss_count:
            count, total = self._loss_count, float(self._loss_sum)
            self._loss_count, self._loss_sum = 0, 0.0
            self._write(self._loss_step, "training_loss", {"loss": total / count, "batches": count})
        self.end_evaluation()

    def close(self) -> None:
        self.flush()
        self._closed = True

    def end_evaluation(self) -> None:
        """Record the passes so far as complete."""
        if self._batches:
            batches, self._batches = self._batches, Counter()
            for (step, phase, loader), count in batches.items():
                data = {"phase": phase, "loader": loader, "batches": count}
                self._write(step, "evaluation", data)

    def _write(self, step: int, kind: str, data: dict[str, Any]) -> None:
        self._require_open()
        data = {"epoch": self._epoch, "rank": self._rank, **data}
        self._add({"step": step, "event": kind, "data": data})

    def _require_open(self) -> None:
        if self._closed:
            raise RuntimeError("this Cockpit is closed; make a new one, with resume=True to go on")
