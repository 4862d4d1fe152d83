"""Find the factor by which mixed-precision training enlarges the loss."""

import math
import warnings
from typing import Any

import torch
from torch import Tensor

from cockpit.capture.graph import inputs_of
from cockpit.errors import CockpitWarning

_EVIDENT = 2**10


def _outer_factor(loss: Tensor) -> Tensor | None:
    """The power of two by which the loss was multiplied last, if any."""
    node: Any = loss.grad_fn
    if node is None or node.name() != "MulBackward0" or len(inputs_of(node)) != 1:
        return None
    factor = node._saved_self if node.next_functions[0][0] is None else node._saved_other
    return factor if factor.numel() == 1 and math.frexp(float(factor))[0] == 0.5 else None


class LossScale:
    def __init__(self, scaler: Any) -> None:
        self._scaler = scaler
        self._warned = False
        self.in_use = scaler is not None and scaler.is_enabled()

    def of(self, loss: Tensor) -> float:
        if self._scaler is not None:
            return float(self._scaler.get_scale())
        factor = _outer_factor(loss)
        if factor is None:
            return 1.0
        # GradScaler multiplies by a float32 tensor; a Python number is saved in 64 bits.
        from_scaler = factor.dtype == torch.float32
        if float(factor) >= _EVIDENT and not self._warned:
            self._warned, self.in_use = True, from_scaler
            outcome = "leaves that factor out" if from_scaler else "counts that factor as loss"
            warnings.warn(
                f"The loss is multiplied by {float(factor):g}, as a GradScaler does it, and "
                f"Cockpit {outcome}. If you use one, pass it as Cockpit(..., scaler=scaler).",
                CockpitWarning,
                stacklevel=2,
            )
        return float(factor) if self.in_use and from_scaler else 1.0
