"""What the layers put out."""

from cockpit.engines.activations import LayerOutputs
from cockpit.quantities.base import Quantity
from cockpit.quantities.step import Step


class Activations(Quantity):
    """Per layer: `mean` and `std`, and after an activation function `dead` or `saturated`.

    A unit, which is a channel or a feature, is dead if it passes a gradient for no sample of the
    step. An output of tanh or sigmoid is saturated where the slope is below 2% of its peak.
    """

    key = "activations"
    needs = (LayerOutputs,)

    def compute(self, step: Step) -> dict[str, dict[str, float]]:
        return step[LayerOutputs]
