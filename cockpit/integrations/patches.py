"""Step in where a framework has no event, on one object and for a while."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any


class _Wrapped:
    def __init__(self, method: Callable[..., Any], around: Callable[..., Any], own: bool) -> None:
        self.method, self.own = method, own
        self.around: Callable[..., Any] | None = around

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self.around is None:
            return self.method(*args, **kwargs)
        return self.around(self.method, *args, **kwargs)


def wrap(owner: Any, name: str, around: Callable[..., Any], until: ExitStack | None) -> None:
    """Turn calls of a method into `around(method, *args, **kwargs)`, until that stack closes."""
    wrapped = _Wrapped(getattr(owner, name), around, own=name in vars(owner))
    setattr(owner, name, wrapped)
    if until is not None:
        until.callback(_unwrap, owner, name, wrapped)


def _unwrap(owner: Any, name: str, wrapped: _Wrapped) -> None:
    """In any order: a wrapper that another has covered passes calls on until that one goes."""
    wrapped.around = None
    while isinstance(top := vars(owner).get(name), _Wrapped) and top.around is None:
        if top.own:
            setattr(owner, name, top.method)
        else:
            delattr(owner, name)
