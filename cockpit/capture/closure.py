"""Run the user's `closure` so that it leaves nothing behind."""

from collections.abc import Callable, Iterable
from contextlib import ExitStack, suppress
from types import CellType, FunctionType
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from cockpit.capture.module_state import StandIns, replaced
from cockpit.capture.trees import map_tensors
from cockpit.errors import Skip

Closure = Callable[[], Tensor]


def frozen(closure: Closure) -> Closure:
    """The closure with its variables as they are now. A loop rebinds them to the next batch."""
    if not isinstance(closure, FunctionType):
        return closure
    cells = []
    for cell in closure.__closure__ or ():
        cells.append(CellType())
        with suppress(ValueError):  # a variable that has no value yet
            cells[-1].cell_contents = cell.cell_contents
    twin = FunctionType(
        closure.__code__, dict(closure.__globals__), None, closure.__defaults__, tuple(cells)
    )
    twin.__kwdefaults__ = closure.__kwdefaults__
    return twin


class _Substitute(TorchFunctionMode):
    """Swaps in the stand-ins for parameters that the closure holds, and drops `backward` calls."""

    def __init__(self, stand_ins: StandIns) -> None:
        super().__init__()
        self._stand_ins = stand_ins

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is Tensor.backward or func is torch.autograd.backward:
            return None
        swapped = map_tensors((args, kwargs or {}), lambda t: self._stand_ins.get(id(t), t))
        return func(*swapped[0], **swapped[1])


def run_closure(closure: Closure, stand_ins: StandIns, parameters: Iterable[Tensor]) -> Tensor:
    with ExitStack() as stack:
        # A closure written for LBFGS calls zero_grad.
        for parameter in parameters:
            stack.enter_context(replaced(parameter, "grad", None))
        with _Substitute(stand_ins):
            loss = closure()
    if not isinstance(loss, Tensor) or loss.numel() != 1 or not loss.requires_grad:
        raise Skip("`closure` must rerun the forward pass and return the loss, still attached")
    return loss.sum()
