"""Share the process with the program's other threads."""

import gc
import sys
import threading
import traceback
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from types import FrameType, ModuleType
from typing import Any

EXCLUSIVE = threading.RLock()
"""Held while Cockpit reads or swaps the program's state, or uses BackPACK, which is global."""

# Their threads draw no random numbers and use nothing of the program's.
_SERVICES = frozenset(
    {"cockpit", "torch", "tqdm", "tensorboard", "wandb", "mlflow"}
    | {"IPython", "ipykernel", "zmq", "tornado", "debugpy", "pydevd", "execnet"}
)
_SERVICE_THREADS = ("cockpit", "QueueFeederThread")
_COLLECTOR = threading.RLock()
_JOINS = ("join", "_wait_for_tstate_lock")


def _only_serves(thread: threading.Thread) -> bool:
    """Rich and Lightning redraw a progress bar in a thread, from which the model can be reached."""
    return thread.name.startswith(_SERVICE_THREADS) or type(thread).__name__ == "_RefreshThread"


def _current_frames() -> dict[int, FrameType]:
    """Python 3.11 deadlocks if the collector frees a `threading.local` during this call."""
    with _COLLECTOR:
        collects = gc.isenabled()
        gc.disable()
        try:
            return sys._current_frames()
        finally:
            if collects:
                gc.enable()


def other_threads() -> dict[int, list[FrameType]]:
    """By thread, the frames of those that run the program's code, or may at any moment."""
    found, tops = {}, _current_frames()
    del tops[threading.get_ident()]  # This frame would hold itself, and its callers' tensors.
    serving = {thread.ident for thread in threading.enumerate() if _only_serves(thread)}
    for thread in tops.keys() - serving:
        frames = [frame for frame, _ in traceback.walk_stack(tops[thread])]
        homes = [str(frame.f_globals.get("__name__")).partition(".")[0] for frame in frames]
        packages = set(homes) - sys.stdlib_module_names
        waits = homes[0] == "threading" and frames[0].f_code.co_name in _JOINS
        if not (waits or (packages and packages <= _SERVICES)):
            known = _SERVICES | sys.stdlib_module_names
            found[thread] = [f for f, home in zip(frames, homes, strict=True) if home not in known]
    return found


class _Replacements(threading.local):
    stack: tuple[Callable[..., Any], ...] = ()


class Patch:
    """Replaces a function for single threads. It is installed once, while any of them needs it.

    Args:
        owner: A module, class or object with that attribute, or a dict with that key.
        decorate: Is applied to what gets installed.
    """

    def __init__(self, owner: Any, name: Any, decorate: Callable[[Any], Any] = lambda f: f) -> None:
        self._name, self._decorate, self._own = name, decorate, _Replacements()
        self._owner, self._namespace = owner, owner if isinstance(owner, dict) else vars(owner)
        self._users, self._lock = 0, threading.RLock()
        self._before = self._original = self._installed = None
        self._for_the_rest: list[Callable[..., Any]] = []

    @contextmanager
    def __call__(self, replacement: Callable[..., Any]) -> Iterator[None]:
        """Inside, this thread's calls become `replacement(original, *args, **kwargs)`."""
        outer = self._own.stack
        self._acquire()
        self._own.stack = (*outer, replacement)
        try:
            yield
        finally:
            self._own.stack = outer
            self._release()

    @contextmanager
    def everywhere(self, replacement: Callable[..., Any]) -> Iterator[None]:
        """The same for all threads, as long as they have no replacement of their own."""
        self._acquire()
        self._for_the_rest.append(replacement)
        try:
            yield
        finally:
            self._for_the_rest.remove(replacement)
            self._release()

    def _acquire(self) -> None:
        with self._lock:
            self._users += 1
            if self._users == 1:
                self._before = self._namespace.get(self._name)
                original = self._before if self._is_key else getattr(self._owner, self._name)
                if original != self._original:
                    self._original, self._installed = original, self._dispatcher(original)
                self._put(self._installed)

    def _release(self) -> None:
        with self._lock:
            self._users -= 1
            # Under another library's wrapper it has to stay, and passes every call on.
            if not self._users and self._namespace.get(self._name) is self._installed:
                self._put(self._before)

    @property
    def _is_key(self) -> bool:
        return self._owner is self._namespace

    def _put(self, value: Any) -> None:
        if self._is_key:
            self._owner[self._name] = value
        elif value is None:
            delattr(self._owner, self._name)
        else:
            setattr(self._owner, self._name, value)

    def _dispatcher(self, original: Any) -> Any:
        own = self._own = _Replacements()

        def dispatch(*args: Any, **kwargs: Any) -> Any:
            call = original
            for replacement in own.stack or self._for_the_rest:
                call = partial(replacement, call)
            return call(*args, **kwargs)

        return self._decorate(dispatch)


_patches: dict[tuple[int, Any], Patch] = {}


def patched(
    owner: Any, name: Any, replacement: Callable[..., Any], everywhere: bool = False
) -> AbstractContextManager[None]:
    """Enter the `Patch` of this function. Only those of modules and classes are kept."""
    if isinstance(owner, (ModuleType, type)):
        key = id(owner), name
        patch = _patches.get(key) or _patches.setdefault(key, Patch(owner, name))
    else:
        patch = Patch(owner, name)
    return patch.everywhere(replacement) if everywhere else patch(replacement)


@contextmanager
def replaced(owner: Any, name: str, value: Any) -> Iterator[None]:
    """Unlike `patched`, for every thread."""
    original = getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, original)
