"""Problems that are written against DeepOBS's TestProblem interface."""

from collections.abc import Callable, Iterator, Mapping, Sized
from copy import copy
from dataclasses import dataclass
from functools import partial
from itertools import count
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset, IterableDataset

from cockpit.runners.problems.batches import items_of
from cockpit.runners.problems.problem import Forward, Outcome, Phase, Task

_METHODS = (
    *("train_init_op", "train_eval_init_op", "valid_init_op", "test_init_op"),
    "get_batch_loss_and_accuracy_func",
)
_SETTINGS = ("_batch_size", "_l2_reg", "_weight_decay")
_DEEPEST = 8


@dataclass(frozen=True)
class DeepOBSProblem:
    """A class, which each run builds anew, or an object, which is used as it is."""

    name: str
    source: Any
    batch_size: int | None
    description: str
    num_epochs: int | None = None
    dataset: str = ""
    parameters: int | None = None

    @classmethod
    def of(cls, source: Any) -> "DeepOBSProblem":
        kind = source if isinstance(source, type) else type(source)
        if missing := [method for method in _METHODS if not hasattr(source, method)]:
            raise TypeError(
                "a problem is a name, a Problem, or a DeepOBS-style class or object, "
                f"but {kind.__name__} has no {', '.join(missing)}"
            )
        summary = (source.__doc__ or "").strip().partition("\n")[0]
        return cls(kind.__name__, source, getattr(source, "_batch_size", None), summary)

    def build(
        self, batch_size: int, l2_reg: float | None, data_dir: Path, device: torch.device
    ) -> Task:
        problem = self.source
        if isinstance(problem, type):
            problem = problem(batch_size) if l2_reg is None else problem(batch_size, l2_reg)
        else:
            self._check_unchanged("batch_size", batch_size, self.batch_size)
            built_with = getattr(problem, "_l2_reg", getattr(problem, "_weight_decay", None))
            self._check_unchanged("l2_reg", l2_reg, built_with or 0.0)
        is_fresh = problem is not self.source or getattr(problem, "net", None) is None
        if is_fresh and hasattr(problem, "set_up"):
            problem.set_up()
        if not isinstance(getattr(problem, "net", None), nn.Module):
            raise TypeError(f"{self.name}: after set_up(), its `net` must be a torch module")
        return _DeepOBSTask(problem, self.name)

    def code(self) -> Any:
        """The class, and of an object its plain attributes and the layout of its network."""
        if isinstance(self.source, type):
            return self.source
        state = vars(self.source)
        plain = {n: v for n, v in state.items() if type(v) in (bool, int, float, str)}
        plain = {name: value for name, value in plain.items() if name not in _SETTINGS}
        net = state.get("net")
        layers = [(type(m), m.extra_repr()) for m in net.modules()] if net is not None else []
        return type(self.source), plain, layers

    def contents(self, data_dir: Path, batch_size: int) -> Iterator[Any]:
        """The tensors, arrays and data sets that it holds once it is set up."""
        problem = self.source(batch_size) if isinstance(self.source, type) else self.source
        if getattr(self.source, "net", None) is None and hasattr(problem, "set_up"):
            problem = copy(problem)
            problem.set_up()
        return _data_in(problem, set())

    def _check_unchanged(self, setting: str, asked: float | None, own: float | None) -> None:
        if asked is not None and own is not None and asked != own:
            raise ValueError(
                f"this {self.name} object was built with {setting} {own}, not {asked}; "
                "pass its class to have the runner build it"
            )


def _data_in(value: Any, seen: set[int], depth: int = 0) -> Iterator[Any]:
    if id(value) in seen or isinstance(value, nn.Module | Iterator | ModuleType) or callable(value):
        return
    seen.add(id(value))
    if isinstance(value, Tensor | np.ndarray):
        yield value
    elif isinstance(value, DataLoader):
        yield from _data_in(value.dataset, seen)
    elif (
        isinstance(value, Dataset)
        and isinstance(value, Sized)
        and not isinstance(value, IterableDataset)
    ):
        yield from items_of(value)
    elif depth < _DEEPEST:
        members = getattr(value, "__dict__", value)
        items = members.values() if isinstance(members, dict) else members
        for item in items if isinstance(members, dict | list | tuple) else ():
            yield from _data_in(item, seen, depth + 1)


class _DeepOBSTask:
    def __init__(self, problem: Any, name: str) -> None:
        self._problem, self._name = problem, name
        self.net: nn.Module = problem.net
        # The problem moves its own network and batches.
        self.device = next((p.device for p in self.net.parameters()), torch.device("cpu"))
        self.steps_per_epoch: int | None = None

    def batches(self, phase: Phase) -> Iterator[Forward]:
        getattr(self._problem, f"{phase}_init_op")()
        for index in count():
            try:
                closure = self._problem.get_batch_loss_and_accuracy_func()
            except StopIteration:
                if index == 0:
                    raise ValueError(f"{self._name}: its {phase} pass has no batches") from None
                return
            yield partial(_outcome, closure)

    def state_dict(self) -> dict[str, Any]:
        own = self._problem.state_dict() if hasattr(self._problem, "state_dict") else None
        return {"net": self.net.state_dict(), "problem": own}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.net.load_state_dict(state["net"])
        if state["problem"] is not None:
            self._problem.load_state_dict(state["problem"])


def _outcome(closure: Callable[[], tuple[Tensor, float]]) -> Outcome:
    loss, accuracy = closure()
    return Outcome(loss, accuracy or 0.0)
