"""The loss and learning rate of every step, kept until the next look."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from cockpit.vectors import floats, wide

_MOST_POINTS = 50


def scale_of(root: Tensor) -> Tensor | None:
    """The factor of a GradScaler: a float32 tensor, where a Python number is saved in 64 bits."""
    node: Any = root.grad_fn
    if node is None or node.name() != "MulBackward0" or node.next_functions[1][0] is not None:
        return None
    factor = node._saved_other
    return factor if factor.dtype == torch.float32 and factor.numel() == 1 else None


class LossTrace:
    """Losses on an accelerator stay there until `take`, so that no step waits for them.

    Attributes:
        scale: The loss scale at the last look, or None without a GradScaler.
        waits: Read them at once after all, to catch the first NaN in its own step.
    """

    def __init__(self, scaler: Any, waits: bool) -> None:
        self.scale: float | None = None
        self._declared = scaler is not None and scaler.is_enabled()
        self.waits = waits
        self._steps: list[int] = []
        self._losses: list[Any] = []
        self._rates: list[float | None] = []

    def find_scale(self, roots: Sequence[Tensor]) -> None:
        factor = scale_of(roots[0])
        value = 0.0 if factor is None else float(factor)
        evident = value >= 2**10 and math.frexp(value)[0] == 0.5
        if factor is not None and (self._declared or evident or self.scale is not None):
            self.scale = value

    def read(self, roots: Sequence[Tensor], now: bool) -> Tensor | float | None:
        """The loss without its scale, as a number wherever that takes no waiting."""
        total: Any = None
        for root in roots:
            if root.numel() != 1:
                return None
            factor = None if self.scale is None else scale_of(root)
            if root.is_cpu or now or self.waits:
                loss: Any = root.item() / (1.0 if factor is None else factor.item() or math.nan)
                if factor is not None and math.isinf(loss) and factor.item() > 1:
                    return None  # the scale itself may have overflowed
            else:
                loss = wide(root.detach()).reshape(()) / (1.0 if factor is None else factor.sum())
            total = loss if total is None else total + loss
        return total

    def add(self, step: int, loss: Tensor | float, optimizer: Any) -> None:
        """The passes of one step add up."""
        if self._steps and self._steps[-1] == step:
            self._losses[-1] = self._losses[-1] + loss
            return
        rate = None
        for group in optimizer.param_groups if optimizer is not None else ():
            found = group.get("lr")
            if isinstance(found, Tensor):
                found = found.item() if found.is_cpu else None
            if found is not None and (rate is None or found > rate):
                rate = float(found)
        self._steps.append(step)
        self._losses.append(loss)
        self._rates.append(rate)

    def withdraw(self, step: int) -> None:
        """The pass failed, and may be tried again."""
        if self._steps and self._steps[-1] == step:
            del self._steps[-1], self._losses[-1], self._rates[-1]

    def take(self) -> dict[str, list[Any]] | None:
        """A long stretch becomes means, each at its last step, with its highest rate."""
        steps, losses, rates = self._steps, self._losses, self._rates
        if not steps:
            return None
        self.forget()
        waiting = iter(floats(loss for loss in losses if isinstance(loss, Tensor)))
        losses = [next(waiting) if isinstance(loss, Tensor) else loss for loss in losses]
        size = math.ceil(len(steps) / _MOST_POINTS)
        spans = [slice(start, start + size) for start in range(0, len(steps), size)]
        return {
            "steps": [steps[span][-1] for span in spans],
            "values": [sum(losses[span]) / len(losses[span]) for span in spans],
            "rates": [None if None in rates[span] else max(rates[span]) for span in spans],  # type: ignore[type-var]
        }

    def forget(self) -> None:
        self._steps, self._losses, self._rates = [], [], []
