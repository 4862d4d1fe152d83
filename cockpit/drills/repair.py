"""Whether a run is repaired. Each function yields a sentence for each reason why it is not."""

import math
from collections.abc import Iterator

from cockpit.drills.set_up import CLASSES
from cockpit.drills.training import TrainingHistory
from cockpit.text import number

_CHANCE = math.log(CLASSES)


def signs_of_faults(run: TrainingHistory) -> Iterator[str]:
    """Of any task's fault, since trading one for another is no repair. Causes come first."""
    if run.errors:
        yield f"The script suppresses {len(run.errors)} errors."
    if run.carried_over:
        yield "Gradients are carried over from one step to the next."
    if run.in_eval_mode:
        yield f"{run.in_eval_mode} of {len(run.modes)} modules train in eval mode."
    if (overlap := run.data["class_overlap_score"]) > 0.01:
        yield f"{overlap:.0%} of the validation set is trained on."
    rates = run.learning_rate[:4]
    if rates[-1] < 0.01 * rates[0]:
        yield f"The learning rate falls to {number(rates[-1])} by epoch {len(rates)}."
    if fault := run.gradient_fault:
        yield fault
    if math.isinf(run.final_loss):
        yield "The validation loss is not finite."
    elif run.final_loss >= _CHANCE:
        yield (
            f"The validation loss is {number(run.final_loss)}, and guessing gives "
            f"{number(_CHANCE)}."
        )


def learns_too_little(broken: TrainingHistory, new: TrainingHistory) -> Iterator[str]:
    # Any loss is far below one that has exploded.
    if new.final_loss >= (goal := 0.7 * min(broken.final_loss, _CHANCE)):
        yield f"The validation loss is {number(new.final_loss)}, and must be below {number(goal)}."
    if new.accuracy < 0.5:
        yield "The accuracy must reach 50%."


def generalises_no_better(broken: TrainingHistory, new: TrainingHistory) -> Iterator[str]:
    gain = new.accuracy - broken.accuracy
    if not (gain >= 0.05 or (gain >= -0.02 and new.final_loss < 0.85 * broken.final_loss)):
        yield (
            "The accuracy must gain 5 points, or the validation loss fall by 15% at a cost of at "
            "most 2 points."
        )


def stopped_learning(_: TrainingHistory, new: TrainingHistory) -> Iterator[str]:
    if new.accuracy < 0.8:
        yield "The accuracy must reach 80%."
