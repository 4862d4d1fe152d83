"""Stand between the user's `backward` call and autograd's engine."""

import sys
import threading
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import torch
from torch import Tensor

from cockpit.capture.graph import in_backward_pass
from cockpit.meter import Meter


class Listener(Protocol):
    def before_backward(self, roots: Sequence[Tensor]) -> None: ...

    def after_backward(self) -> None: ...

    def backward_failed(self, error: RuntimeError) -> None: ...


class BackwardWatcher:
    """Like `capture.watcher`, but built once, since it is switched on at every step."""

    def __init__(self, meter: Meter) -> None:
        self._meter = meter
        self._listener: Listener | None = None
        self._run: Callable[..., Any] = torch.autograd._engine_run_backward
        self._thread = 0
        self._undisturbed: Callable[..., Any] | None = None

    @property
    def is_on(self) -> bool:
        return self._listener is not None

    def on(self, listener: Listener) -> None:
        if self._undisturbed is None and "torch._dynamo" in sys.modules:
            self._undisturbed = torch.compiler.disable(self._watched)
        self._listener, self._thread = listener, threading.get_ident()
        self._run = torch.autograd._engine_run_backward
        torch.autograd._engine_run_backward = self._undisturbed or self._watched  # type: ignore[assignment]

    def off(self) -> None:
        torch.autograd._engine_run_backward, self._listener = self._run, None  # type: ignore[assignment]

    def _watched(self, roots: Any, *args: Any, **kwargs: Any) -> Any:
        listener = self._listener
        # Cockpit's own passes all run on one of the meter's accounts.
        is_the_users = kwargs.get("accumulate_grad") and not self._meter.is_running
        if (
            listener is None
            or not is_the_users
            or threading.get_ident() != self._thread
            or in_backward_pass()
        ):
            return self._run(roots, *args, **kwargs)
        listener.before_backward(roots)
        try:
            result = self._run(roots, *args, **kwargs)
        except RuntimeError as error:
            listener.backward_failed(error)
            raise
        listener.after_backward()
        return result
