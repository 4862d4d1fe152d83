"""Where the NaN or the Inf in a loss or a gradient comes from."""

from typing import Any

import torch
from torch import nn

from cockpit.checks.nan_tracer import NanReport, trace
from cockpit.checks.rerun import Loss, checked_loss, rehearsal
from cockpit.probes.messages import announced


def find_nan(
    model: nn.Module, /, *args: Any, loss: Loss | None = None, quiet: bool = False, **kwargs: Any
) -> NanReport:
    """Name the module, the operation and the line that make the loss or a gradient NaN or Inf.

    This runs `model(*args, **kwargs)` and a backward pass on a copy of the model's state, under the
    caller's autocast. Values that reach neither the loss nor a gradient are no fault.

    Args:
        model: With the weights that it had before the failing step.
        *args: The model's arguments.
        loss: From the model's output to the loss, as in `lambda output: lossfunc(output, y)`. By
            default the output's `loss` field or, without one, the sum of the output.
        quiet: Log nothing.
        **kwargs: The model's keyword arguments.
    """
    loss = checked_loss(loss)
    with (
        torch.inference_mode(False),
        torch.enable_grad(),
        rehearsal(model, args, kwargs, loss) as again,
    ):
        report = trace(again, loss)
    return announced(report, quiet)
