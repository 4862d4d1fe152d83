"""What a rule is given, and where rules are kept."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from cockpit.capture.graph import Node, operand
from cockpit.engines.blocks import Block
from cockpit.engines.layout import Layout


@dataclass(frozen=True)
class Site:
    """An operation at which a weight meets the samples.

    Attributes:
        node: The operation's autograd node; for a custom Function, its `ctx`.
        operand: Which of the operation's tensor arguments is the weight.
        gradient: The gradient of the operation's output.
        layout: Where the samples are in that output.
        batch_size: The number of samples.
    """

    node: Node
    operand: int
    gradient: Tensor
    layout: Layout
    batch_size: int

    @property
    def shape(self) -> tuple[int, ...]:
        """The weight's shape."""
        return operand(self.node, self.operand).shape

    def saved(self, name: str) -> Any:
        """What a built-in operation saved for its backward formula."""
        value = getattr(self.node, f"_saved_{name}")
        if not isinstance(value, Tensor):
            return value
        # Data may sit in a buffer that the loader refills.
        return value.detach() if value.requires_grad else value.clone()

    def split(self, tensor: Tensor) -> Tensor:
        """A tensor that is laid out like the output, with a new first axis for the samples."""
        return self.layout.split(tensor, self.batch_size)


Rule = Callable[[Site], Tensor | Block]
RULES: dict[str, Rule] = {}


def register_rule(*operations: str | type[torch.autograd.Function]) -> Callable[[Rule], Rule]:
    """Make the decorated function the rule for these operations.

    Name a built-in operation as `tensor.grad_fn.name()` does, or give a custom Function's class.
    The rule returns each sample's part of the weight's gradient, shape (B, *weight), or raises
    NotImplementedError to leave a case to the generic rule. The self-check tests it.
    """
    names = [_name_of(operation) for operation in operations]

    def register(rule: Rule) -> Rule:
        RULES.update(dict.fromkeys(names, rule))
        return rule

    return register


def _name_of(operation: object) -> str:
    if isinstance(operation, str):
        return operation
    if isinstance(operation, type) and issubclass(operation, torch.autograd.Function):
        return f"{operation.__name__}Backward"
    raise TypeError(
        f"a rule belongs to an autograd Function or an operation's name, got {operation!r}; "
        "a module made of built-in operations is served by the rules for those"
    )
