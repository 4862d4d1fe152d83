"""See the tensors on which the user calls `backward`.

Every such call ends in one function of `torch.autograd`, which is wrapped while the block runs. A
`TorchFunctionMode` would see them too, but it turns off the fused attention path of a forward pass
inside the block, which changes its bits, and makes compiled code compile again.
"""

import sys
import threading
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor

from cockpit.capture.graph import in_backward_pass
from cockpit.capture.module_state import replaced

Around = Callable[[Sequence[Tensor], Sequence[Tensor]], AbstractContextManager[None]]


def differentiated(tensors: Sequence[Tensor], seeds: Sequence[Tensor]) -> Tensor:
    """The scalar whose gradient a backward pass from these seeds computes."""
    with torch.enable_grad():
        scalars = [
            tensor if tensor.numel() == 1 and seed.item() == 1 else (tensor * seed).sum()
            for tensor, seed in zip(tensors, seeds, strict=True)
        ]
        return sum(scalars[1:], scalars[0])


def watching_backward(around: Around) -> AbstractContextManager[None]:
    """Runs each backward pass of this thread, untouched, inside the context that `around` gives."""
    run, thread = torch.autograd._engine_run_backward, threading.get_ident()

    def watched(tensors: Any, seeds: Any, *args: Any, **kwargs: Any) -> Any:
        # Not `autograd.grad`, nor the inner pass of a reentrant checkpoint.
        is_ours = kwargs.get("accumulate_grad") and threading.get_ident() == thread
        if not is_ours or in_backward_pass():
            return run(tensors, seeds, *args, **kwargs)
        with around(tensors, seeds):
            return run(tensors, seeds, *args, **kwargs)

    wrapper = torch.compiler.disable(watched) if "torch._dynamo" in sys.modules else watched
    return replaced(torch.autograd, "_engine_run_backward", wrapper)
