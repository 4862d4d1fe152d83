"""Quantities that need neither the samples' gradients nor curvature."""

import math
import time
from typing import Any

from cockpit.engines.activations import LayerOutputs
from cockpit.engines.attention import LargestLogits
from cockpit.engines.needs import Distances
from cockpit.quantities.base import Quantity, Step, UpdateQuantity
from cockpit.vectors import Vector


class Loss(Quantity):
    """The mini-batch loss L."""

    key = "mini_batch_loss"
    works_on_shards = True

    def compute(self, step: Step) -> float:
        return step.loss


class Time(Quantity):
    """Unix time."""

    key = "time"
    works_on_shards = True

    def compute(self, step: Step) -> float:
        return time.time()


class Parameters(Quantity):
    """The values of the parameters, for toy problems."""

    key = "params"

    def compute(self, step: Step) -> list[Any]:
        return [weight.tolist() for weight in step.weights]


class GradNorm(Quantity):
    """‖g‖ per tensor."""

    key = "grad_norm"
    works_on_shards = True

    def compute(self, step: Step) -> list[float]:
        return step.grad.norms


class Distance(Quantity):
    """‖θ − θ₀‖ per tensor, where θ₀ is from the first step seen."""

    key = "d2init"
    works_on_shards = True
    needs = (Distances,)

    def compute(self, step: Step) -> list[float]:
        return step[Distances]


class UpdateSize(UpdateQuantity):
    """‖u‖ per tensor."""

    key = "update_size"
    works_on_shards = True

    def compute_update(self, step: Step, update: Vector) -> list[float]:
        return update.norms


class UpdateRatio(UpdateQuantity):
    """‖u‖ / ‖θ‖ per tensor. A tensor that leaves zero has an infinite ratio; 0/0 counts as 0."""

    key = "update_ratio"
    works_on_shards = True

    def compute_update(self, step: Step, update: Vector) -> list[float]:
        pairs = zip(update.norms, step.weights.norms, strict=True)
        return [moved / size if size else moved and moved * math.inf for moved, size in pairs]


class Activations(Quantity):
    """Per layer: `mean` and `std`, and after an activation function `dead` or `saturated`.

    A unit, which is a channel or a feature, is dead if it passes a gradient for no sample of the
    step. An output of tanh or sigmoid is saturated where the slope is below 2% of its peak.
    """

    key = "activations"
    works_on_shards = True
    needs = (LayerOutputs,)

    def compute(self, step: Step) -> dict[str, dict[str, float]]:
        return step[LayerOutputs]


class AttentionLogits(Quantity):
    """Per attention layer, the largest input of the softmax: max (q · k × scale + mask).

    Its growth precedes one kind of divergence (Wortsman et al., 2023, arXiv 2309.14322). A model
    that trains no attention has neither values nor notes.
    """

    key = "attention_logits"
    needs = (LargestLogits,)

    def compute(self, step: Step) -> dict[str, float]:
        return step[LargestLogits]
