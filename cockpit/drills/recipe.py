"""Everything that decides a run. A task breaks a recipe, and a fix makes a new one."""

import numbers
from dataclasses import dataclass, replace
from typing import Any

from cockpit.drills.errors import DrillError, choice, quoted
from cockpit.drills.loop import HEALTHY_LOOP, Loop


@dataclass(frozen=True)
class Config:
    """The settings that `modify_config` can change."""

    learning_rate: float = 0.02
    momentum: float = 0.9
    weight_decay: float = 0.0
    scheduler_step_size: int = 10
    scheduler_gamma: float = 0.5
    batch_size: int = 32
    num_layers: int = 3
    hidden_dim: int = 48
    activation: str = "relu"
    batch_norm: bool = False
    dropout: float = 0.0

    def changed(self, target: Any, value: Any) -> "Config":
        name = choice(target, "target", SETTINGS)
        return replace(self, **{name: SETTINGS[name].checked(value, name)})


@dataclass(frozen=True)
class Number:
    least: float
    most: float
    whole: bool = False

    def checked(self, value: Any, name: str) -> Any:
        is_number = isinstance(value, numbers.Real) and not isinstance(value, bool)
        if not (is_number and self.least <= value <= self.most) or (self.whole and value % 1):
            kind = "a whole number" if self.whole else "a number"
            raise DrillError(
                f"{name} must be {kind} from {self.least} to {self.most}; got {quoted(value)}"
            )
        return int(value) if self.whole else float(value)


@dataclass(frozen=True)
class Name:
    choices: tuple[str, ...]

    def checked(self, value: Any, name: str) -> Any:
        return choice(value.lower() if isinstance(value, str) else value, name, self.choices)


@dataclass(frozen=True)
class Switch:
    choices: tuple[bool, ...] = (True, False)

    def checked(self, value: Any, name: str) -> Any:
        if not isinstance(value, bool):
            raise DrillError(f"{name} must be true or false; got {quoted(value)}")
        return value


# The sizes are bounded so that no request can make a run long.
SETTINGS: dict[str, Number | Name | Switch] = {
    "learning_rate": Number(1e-8, 100),
    "momentum": Number(0, 0.999),
    "weight_decay": Number(0, 10),
    "scheduler_step_size": Number(1, 1000, whole=True),
    "scheduler_gamma": Number(1e-6, 1),
    "batch_size": Number(16, 256, whole=True),
    "num_layers": Number(1, 10, whole=True),
    "hidden_dim": Number(4, 256, whole=True),
    "activation": Name(("relu", "leaky_relu", "gelu", "tanh", "sigmoid")),
    "batch_norm": Switch(),
    "dropout": Number(0, 0.9),
}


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
