"""Keep a LightningModule's own doings out of what Cockpit records and replays."""

from collections import OrderedDict
from contextlib import ExitStack
from typing import Any

from torch import nn

from cockpit.capture.hooks import Hook

_REGISTRIES = ("_forward_pre_hooks", "_forward_hooks")


class SilentReplays:
    """A context in which a `self.log` in `forward` does nothing when Cockpit runs that again."""

    def __init__(self, module: nn.Module) -> None:
        self._module = module
        kinds = type(module).__mro__[::-1]
        self._base: Any = next(kind for kind in kinds if kind.__name__ == "LightningModule")
        self._originals: list[Any] = []

    def __enter__(self) -> None:
        module, log, state = self._module, self._base.log, vars(self._module)

        def log_unless_replayed(*args: Any, **kwargs: Any) -> None:
            # A replay runs on a copy of the module's attributes. It may be of a child alone.
            if args[0] is module and vars(module) is state:
                log(*args, **kwargs)

        self._originals.append(log)
        self._base.log = log_unless_replayed

    def __exit__(self, *_: Any) -> None:
        self._base.log = self._originals.pop()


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
        self._hidden = {name: state[name] for name in _REGISTRIES}
        for name, hooks in self._hidden.items():
            state[name] = OrderedDict((k, h) for k, h in hooks.items() if not isinstance(h, Hook))

    def _show(self, *_: Any) -> None:
        vars(self._module).update(self._hidden)
        self._hidden = {}
