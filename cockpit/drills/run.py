"""What was measured while a recipe trained."""

import math
from dataclasses import dataclass, field
from statistics import fmean
from typing import Any

from cockpit.diagnosis.thresholds import is_exploding, is_vanishing, scale_of_run
from cockpit.log import Log


@dataclass
class TrainingHistory:
    """The lists have an entry per epoch, except those in `layer_norms`, which have one per step.

    Attributes:
        layer_norms: By layer, the norm of its weight's gradient after each backward pass.
        modes: By module, "train" or "eval" in the last training pass.
        carried_over: The backward passes that found gradients of an earlier one in place.
        errors: The message of each error that the script suppressed.
    """

    log: Log = field(default_factory=Log)
    training_loss: list[float] = field(default_factory=list)
    validation_loss: list[float] = field(default_factory=list)
    validation_accuracy: list[float] = field(default_factory=list)
    learning_rate: list[float] = field(default_factory=list)
    layer_norms: dict[str, list[float]] = field(default_factory=dict)
    modes: dict[str, str] = field(default_factory=dict)
    data: dict[str, Any] = field(default_factory=dict)
    carried_over: int = 0
    errors: list[str] = field(default_factory=list)

    @property
    def accuracy(self) -> float:
        return self.validation_accuracy[-1]

    @property
    def final_loss(self) -> float:
        """On the validation set. NaN counts as infinite."""
        return self.validation_loss[-1] if math.isfinite(self.validation_loss[-1]) else math.inf

    def gradient_stats(self) -> list[dict[str, Any]]:
        """From the input to the head. Mean and maximum are over the steps with a finite norm."""
        finite = {
            layer: [norm for norm in norms if math.isfinite(norm)] or [math.nan]
            for layer, norms in self.layer_norms.items()
        }
        means = {layer: fmean(norms) for layer, norms in finite.items()}
        scale = scale_of_run(list(zip(*self.layer_norms.values(), strict=False)))
        vanishing = is_vanishing(list(means.values()), scale, is_suspected=True).tolist()
        return [
            {
                "layer_name": layer,
                "mean_norm": mean,
                "max_norm": max(finite[layer]),
                "is_exploding": bool(is_exploding(mean, scale))
                or finite[layer] != self.layer_norms[layer],
                "is_vanishing": vanishes,
            }
            for (layer, mean), vanishes in zip(means.items(), vanishing, strict=True)
        ]

    @property
    def gradients_are_normal(self) -> bool:
        return not any(s["is_exploding"] or s["is_vanishing"] for s in self.gradient_stats())
