"""The block around the user's backward pass, which stands between it and autograd's engine."""

import sys
from collections.abc import Callable
from threading import get_ident
from typing import Any

import torch
from torch import autograd
from torch._C import _current_graph_task_id

from cockpit.checks.monitor.observer import Observer
from cockpit.meter import Meter


class Block:
    """Like `capture.watcher`, but built once and flat, since it is entered at every step.

    Attributes:
        step: Set it, and `last`, before entering.
        depth: How many times it is open. Only the outermost counts.
        has_news: Call `on_news` on leaving, with whether an exception is on its way.
    """

    def __init__(self, observer: Observer, meter: Meter, on_news: Callable[[bool], None]) -> None:
        self.step, self.last, self.depth, self.has_news = 0, True, 0, False
        self._observer, self._meter, self._on_news = observer, meter, on_news
        self._run: Callable[..., Any] = autograd._engine_run_backward
        self._thread = 0
        self._untraced: Callable[..., Any] | None = None

    def __enter__(self) -> None:
        if not self.depth:
            self._observer.enter(self.step)
            watched: Any = self._watched
            if self._observer.may_be_compiled and "torch._dynamo" in sys.modules:
                watched = self._untraced = self._untraced or torch.compiler.disable(watched)
            self._thread, self._run = get_ident(), autograd._engine_run_backward
            autograd._engine_run_backward = watched
        self.depth += 1

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        self.depth -= 1
        if self.depth:
            return
        autograd._engine_run_backward = self._run
        if kind is None and self.last:
            self._observer.end_step()
        if self.has_news:
            self._on_news(kind is not None)

    def _watched(self, roots: Any, *args: Any, **kwargs: Any) -> Any:
        # Not `autograd.grad`, nor the inner pass of a checkpoint, nor one of Cockpit's own.
        if (
            not kwargs.get("accumulate_grad")
            or get_ident() != self._thread
            or _current_graph_task_id() != -1
            or self._meter.is_running
        ):
            return self._run(roots, *args, **kwargs)
        self._observer.before_backward(roots)
        try:
            result = self._run(roots, *args, **kwargs)
        except RuntimeError as error:
            self._observer.backward_failed(error)
            raise
        self._observer.after_backward()
        return result
