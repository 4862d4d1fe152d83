"""Under DDP, Lightning runs `training_step` as the module's `forward`.

Cockpit would take that for a forward pass, and replay all that `training_step` does. So its hooks
on the module are away for that outer call, and back for whatever happens inside.
"""

from contextlib import ExitStack
from typing import Any

from torch import nn

from cockpit.capture.hooks import hooks_hidden


def hide_redirection(wrapper: nn.Module, module: nn.Module, until: ExitStack) -> None:
    hidden = ExitStack()

    def before(*_: Any) -> None:
        redirected: Any = vars(module).get("forward")
        if "Redirection" not in getattr(redirected, "__qualname__", ""):
            return

        def forward(*args: Any, **kwargs: Any) -> Any:
            hidden.close()
            try:
                return redirected(*args, **kwargs)
            finally:
                hidden.enter_context(hooks_hidden([module]))

        module.forward = forward
        hidden.enter_context(hooks_hidden([module]))

    until.enter_context(wrapper.register_forward_pre_hook(before))
    until.enter_context(wrapper.register_forward_hook(lambda *_: hidden.close(), always_call=True))
