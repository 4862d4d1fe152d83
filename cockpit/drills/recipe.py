"""Everything that decides a run. A task breaks a recipe, and a fix makes a new one."""

from dataclasses import dataclass

from cockpit.drills.loop import HEALTHY_LOOP, Loop
from cockpit.drills.settings import Config

EPOCHS = 20
# By the name that `replace_optimizer` takes: the class in torch.optim, and whether it has momentum.
OPTIMIZERS = {
    "adam": ("Adam", False),
    "adamw": ("AdamW", False),
    "rmsprop": ("RMSprop", True),
    "sgd": ("SGD", True),
}


@dataclass(frozen=True)
class Recipe:
    """The attributes below lie in the helpers that the script calls. The others are in its text.

    Attributes:
        leaked_share: The share of the validation set that is taken from the training set.
        label_noise: The share of the training labels that is wrong.
        stale_variance: The running variance that BatchNorm starts with, as from another data set.
        norm_frozen: Whether the model keeps its BatchNorm layers in eval mode.
    """

    seed: int
    config: Config
    loop: Loop = HEALTHY_LOOP
    optimizer: str = "sgd"
    inplace_dropout: bool = False
    leaked_share: float = 0.0
    label_noise: float = 0.0
    stale_variance: float = 1.0
    norm_frozen: bool = False
