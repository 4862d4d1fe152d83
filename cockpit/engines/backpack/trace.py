"""Record the calls that a replay makes between the tracked weights and the loss."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from torch import Tensor
from torch.overrides import TorchFunctionMode

from cockpit.capture.calls import output_edge
from cockpit.capture.graph import Edge
from cockpit.capture.replay import Replay
from cockpit.capture.trees import map_tensors, tensors_in


class Tracked(NamedTuple):
    position: int


class Result(NamedTuple):
    """A tensor that depends on tracked weights."""

    edge: Edge
    shape: tuple[int, ...]


class Operation(NamedTuple):
    """A call whose tensors are a `Result`, a `Tracked` weight, or constants."""

    name: str
    function: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    output: Tensor


class Trace(TorchFunctionMode):
    """Records which functions a replay applies on the way from the tracked weights to the loss."""

    def __init__(self) -> None:
        super().__init__()
        self.operations: dict[Edge, Operation] = {}
        self._positions: dict[int, int] = {}

    @contextmanager
    def following(self, replay: Replay) -> Iterator[None]:
        self.operations = {}
        self._positions = {id(replay.weights[position]): position for position in replay.active}
        with self:
            yield

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, getattr(func, "__name__", str(func))
        if name == "__get__" or not any(map(self._is_variable, tensors_in((args, kwargs)))):
            result = func(*args, **kwargs)
            if name == "__get__" and isinstance(result, Tensor) and args[0].requires_grad:
                self._record("an attribute such as .T", func, (), {}, result)
            return result
        described_args, described_kwargs = map_tensors((args, kwargs), self._describe)
        result = func(*args, **kwargs)
        self._record(name.strip("_"), func, described_args, described_kwargs, result)
        return result

    def _record(self, name: str, func: Any, args: Any, kwargs: Any, result: Any) -> None:
        for tensor in tensors_in(result):
            if tensor.grad_fn is not None and output_edge(tensor) not in self.operations:
                # These values are read later, and an in-place operation may follow.
                is_read = name == "dropout" or tensor.numel() == 1
                output = tensor.detach().clone() if is_read else tensor.detach()
                self.operations[output_edge(tensor)] = Operation(name, func, args, kwargs, output)

    def _is_variable(self, tensor: Tensor) -> bool:
        return id(tensor) in self._positions or output_edge(tensor) in self.operations

    def _describe(self, tensor: Tensor) -> Any:
        if id(tensor) in self._positions:
            return Tracked(self._positions[id(tensor)])
        if output_edge(tensor) in self.operations:
            return Result(output_edge(tensor), tuple(tensor.shape))
        return tensor.detach().clone()
