"""A stopwatch that waits for the accelerator."""

import functools
import inspect
import threading
import time
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any, TypeVar, overload

import torch

from cockpit import text
from cockpit.probes.messages import ProbeResult, logger

Function = TypeVar("Function", bound=Callable[..., Any])


def _now(device: torch.device | None) -> float:
    """Kernels run behind the program. An accelerator that is not in use is not started for this."""
    if device is None:
        for backend in (torch.cuda, torch.xpu):
            if backend.is_initialized():
                backend.synchronize()
        if torch.backends.mps.is_available():
            torch.mps.synchronize()
    elif device.type not in ("cpu", "meta"):
        torch.accelerator.synchronize(device)
    return time.perf_counter()


class Timer(ProbeResult):
    """A context manager and a decorator, which may be used again, nested and from several threads.

    Attributes:
        seconds: The time of the last use. None before one has ended.
        total: The time of all uses.
        count: Their number.
    """

    def __init__(self, name: str, device: torch.device | None, quiet: bool) -> None:
        self.name, self._device, self._quiet = name, device, quiet
        self.seconds: float | None = None
        self.total, self.count = 0.0, 0
        self._starts: dict[int, list[float]] = {}
        self._lock = threading.Lock()

    def __repr__(self) -> str:
        name = self.name or "timer"
        if self.seconds is None:
            return f"{name}: nothing timed yet"
        mean = f" (mean of {self.count:,}: {text.duration(self.total / self.count)})"
        return f"{name}: {text.duration(self.seconds)}{mean if self.count > 1 else ''}"

    def __enter__(self) -> "Timer":
        self._starts.setdefault(threading.get_ident(), []).append(_now(self._device))
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: Any) -> None:
        self._stop(self._starts[threading.get_ident()].pop(), kind)

    def __call__(self, function: Function) -> Function:
        """Time each call. The wrapper has this timer as `.timer`."""
        if inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function):
            raise TypeError(
                "a generator runs after its call returns: time the loop over it instead"
            )
        self.name = self.name or getattr(function, "__qualname__", type(function).__name__)

        def timed(*args: Any, **kwargs: Any) -> Any:
            with self._one_call():
                return function(*args, **kwargs)

        async def awaited(*args: Any, **kwargs: Any) -> Any:
            with self._one_call():
                return await function(*args, **kwargs)

        wrapper: Any = awaited if inspect.iscoroutinefunction(function) else timed
        functools.update_wrapper(
            wrapper, function, updated=["__dict__"] if inspect.isfunction(function) else []
        )
        wrapper.timer = self
        return wrapper

    def _one_call(self) -> ExitStack:
        """Calls may interleave on one thread, so each keeps its own start."""
        stack = ExitStack()
        stack.push(functools.partial(self._stop, _now(self._device)))
        return stack

    def _stop(self, start: float, failure: type[BaseException] | None, *_: Any) -> None:
        try:
            seconds = _now(self._device) - start
        except RuntimeError:
            if failure is None:
                raise
            return  # the device has failed, and the user's exception says how
        with self._lock:
            self.seconds = seconds
            self.total += seconds
            self.count += 1
            message = repr(self)
        if not self._quiet:
            logger.info("%s%s", message, f", ended by {failure.__name__}" if failure else "")


@overload
def timer(
    name: str = "", *, device: torch.device | str | None = None, quiet: bool = False
) -> Timer: ...
@overload
def timer(name: Function) -> Function: ...
def timer(name: Any = "", *, device: torch.device | str | None = None, quiet: bool = False) -> Any:
    """Time a block, as `with timer("load") as t:`, or a function, as `@timer` or `@timer("load")`.

    At both ends it waits for the kernels that are queued on the accelerator.

    Args:
        name: Starts the message. By default the function's name.
        device: The device to wait for. By default the current one, if it is in use.
        quiet: Log nothing, and only add up.
    """
    chosen = None if device is None else torch.device(device)
    if callable(name):
        return Timer("", chosen, quiet)(name)
    if not isinstance(name, str):
        raise TypeError(f"timer takes a name or a function, got {type(name).__name__}")
    return Timer(name, chosen, quiet)
