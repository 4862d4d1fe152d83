"""The training loop as data: a list of known statements, which is both shown and trained."""

from dataclasses import dataclass
from enum import Enum
from typing import NamedTuple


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
