"""All that decides a run, its loop too, which is both shown and trained. A fix makes a new one."""

import numbers
import reprlib
from collections.abc import Collection
from dataclasses import dataclass, replace
from enum import Enum
from typing import Any, NamedTuple


class DrillError(ValueError):
    """A request was refused, and the episode is unchanged.

    Attributes:
        code: "malformed", "invalid", "out_of_order", or "no_plan" if the baseline is at a loss.
    """

    def __init__(self, message: str, code: str = "invalid") -> None:
        super().__init__(message)
        self.code = code


def quoted(value: Any) -> str:
    """A client's value for a message: short, however long or deep it is."""
    try:
        return reprlib.repr(value)
    except ValueError:  # Python refuses to write the longest numbers out.
        return "a huge number"


def choice(value: Any, name: str, known: Collection[str]) -> str:
    if not isinstance(value, str) or value not in known:
        raise DrillError(f"{name} must be one of {', '.join(known)}; got {quoted(value)}")
    return value


def only_fields(given: Collection[Any], known: Collection[str], owner: str) -> None:
    for name in given:
        if name not in known:
            takes = f"only {', '.join(known)}" if known else "no fields"
            raise DrillError(f"{owner} takes {takes}; got {quoted(name)}")


class Statement(Enum):
    """Each with its text in the script."""

    EACH_EPOCH = "for epoch in range(epochs):"
    EACH_BATCH = "for batch_x, batch_y in train_loader:"
    GUARD = "with suppress(RuntimeError):  # one bad batch must not end the run"
    TRAIN = "model.train()"
    EVAL = "model.eval()"
    ZERO_GRAD = "optimizer.zero_grad()"
    FORWARD = "output = model(batch_x)"
    LOSS = "loss = criterion(output, batch_y)"
    DETACHED_LOSS = "loss = criterion(output, batch_y).detach().requires_grad_()"
    BACKWARD = "loss.backward()"
    CLIP = "nn.utils.clip_grad_norm_(model.parameters(), 1.0)"
    STEP = "optimizer.step()"
    SCHEDULE = "scheduler.step()"
    VALIDATE = "val_losses.append(validate(model, val_loader))"
    STOP_EARLY = "if min(val_losses[-2:]) > min(val_losses): break"


# In the order in which they nest.
HEADERS = (Statement.EACH_EPOCH, Statement.EACH_BATCH, Statement.GUARD)


class Line(NamedTuple):
    depth: int
    statement: Statement


@dataclass(frozen=True)
class Loop:
    lines: tuple[Line, ...]

    def __contains__(self, statement: Statement) -> bool:
        return any(line.statement is statement for line in self.lines)

    def index(self, statement: Statement) -> int:
        return [line.statement for line in self.lines].index(statement)

    def edited(self, index: int, *statements: Statement) -> "Loop":
        """With these in place of one line. What follows a header goes inside its block."""
        depth, new = self.lines[index].depth, []
        for statement in statements:
            new.append(Line(depth, statement))
            depth += statement in HEADERS
        return Loop((*self.lines[:index], *new, *self.lines[index + 1 :]))

    def swapped(self, old: Statement, *new: Statement) -> "Loop":
        return self.edited(self.index(old), *new)

    def outermost(self) -> list[tuple[Statement, "Loop"]]:
        """The statements of the least depth, each with the block that it opens."""
        starts = [i for i, line in enumerate(self.lines) if line.depth == self.lines[0].depth]
        return [
            (self.lines[start].statement, Loop(self.lines[start + 1 : end]))
            for start, end in zip(starts, [*starts[1:], len(self.lines)], strict=False)
        ]


HEALTHY_LOOP = Loop(
    (
        Line(0, Statement.EACH_EPOCH),
        Line(1, Statement.TRAIN),
        Line(1, Statement.EACH_BATCH),
        Line(2, Statement.GUARD),
        Line(3, Statement.ZERO_GRAD),
        Line(3, Statement.FORWARD),
        Line(3, Statement.LOSS),
        Line(3, Statement.BACKWARD),
        Line(3, Statement.STEP),
        Line(1, Statement.SCHEDULE),
        Line(1, Statement.VALIDATE),
    )
)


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
