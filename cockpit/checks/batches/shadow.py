"""The weights of the worst recent step, chosen on the accelerator so that nothing waits for it."""

import math

import torch
from torch import Tensor, nn

from cockpit.capture.snapshot import StandIns
from cockpit.checks.batches.batch import StepBatches

# Each step reads the copy and writes it.
LARGEST_SHADOW = 2**28


def changing_tensors(model: nn.Module) -> list[Tensor]:
    return [*(p for p in model.parameters() if p.requires_grad), *model.buffers()]


class Shadow:
    """The first step that is not finite beats all others, and else the highest loss does."""

    def __init__(self, tensors: list[Tensor], device: torch.device) -> None:
        self._copies = {t: t.detach().clone() for t in tensors if t.device == device}
        self._worst = torch.full((), -math.inf, device=device)
        self._step = torch.full((), -1, device=device)

    def offer(self, step: StepBatches) -> None:
        """Before the step's update."""
        score = step.loss.float()
        if isinstance(step.square, Tensor) and step.scale is None:
            score = score + 0 * step.square.float()
        score = score.nan_to_num(math.inf, math.inf, math.inf)
        is_worse = score > self._worst
        self._worst = torch.maximum(score, self._worst)
        self._step = self._step.masked_fill(is_worse, step.number)
        for tensor, copy in self._copies.items():
            if tensor.shape == copy.shape:  # A cache may have grown.
                torch.where(is_worse, tensor.detach(), copy, out=copy)

    def weights_of(self, number: int) -> StandIns | None:
        if int(self._step) != number:
            return None
        return {
            id(tensor): nn.Parameter(copy) if isinstance(tensor, nn.Parameter) else copy
            for tensor, copy in self._copies.items()
        }

    def clear(self) -> None:
        self._worst = torch.full_like(self._worst, -math.inf)
        self._step = torch.full_like(self._step, -1)
