"""What the model is fed: its main input, and the scale of its numbers."""

from collections.abc import Callable
from functools import cached_property
from typing import Any
from weakref import WeakKeyDictionary

from torch import Tensor

from cockpit.capture.calls import Call
from cockpit.capture.graph import saved
from cockpit.capture.trees import map_tensors, tensors_in
from cockpit.checks.moments import first_rows, is_plain, size_of
from cockpit.checks.monitor.step_graph import StepGraph, is_product
from cockpit.checks.row_hashes import hash_batch
from cockpit.diagnosis.rules.wording import layer_of
from cockpit.transfers import Reading

_MOST_LAYERS, _BROUGHT_BYTES = 4, 2**22
_INPUTS = {"Addmm": "mat1", "Linear": "input"}
_NOT_FEATURES = ("mask", "label", "target", "weight", "length", "position", "time")


def batch_tensors(args: Any, kwargs: Any) -> list[Tensor]:
    """The inputs that have a row for each example."""
    tensors = [t for t in tensors_in((args, kwargs)) if is_plain(t) and t.ndim]
    return [tensor for tensor in tensors if len(tensor) == len(tensors[0])]


def features(arguments: Any) -> list[Tensor]:
    named = [v for k, v in arguments[1].items() if not any(w in k for w in _NOT_FEATURES)]
    return batch_tensors(arguments[0], named)


def main_input(arguments: Any) -> Tensor | None:
    """Of a call's arguments and keywords: the first that is no mask, target or step number."""
    return max(features(arguments), key=lambda tensor: tensor.ndim > 1, default=None)


class OnTheHost:
    """A call's arguments, which an accelerator's next wait brings along if they are small."""

    def __init__(self, arguments: Any) -> None:
        self._arguments, away = arguments, [t for t in tensors_in(arguments) if not t.is_cpu]
        is_small = all(map(is_plain, away)) and sum(t.nbytes for t in away) <= _BROUGHT_BYTES
        self._reading = Reading(away) if away and is_small else None

    @cached_property
    def arguments(self) -> Any:
        if self._reading is None:
            return self._arguments
        brought = iter(self._reading.values)
        return map_tensors(self._arguments, lambda t: t if t.is_cpu else next(brought))


_BROUGHT = WeakKeyDictionary[Call, OnTheHost]()


def bring(call: Call) -> None:
    """For `arguments_of`."""
    if call not in _BROUGHT and not all(t.is_cpu for t in tensors_in(call.arguments)):
        _BROUGHT[call] = OnTheHost(call.arguments)


def arguments_of(call: Call) -> Any:
    """To be read, and not to be run on."""
    return _BROUGHT.get(call, call).arguments


def batch_print(call: Call | None) -> int | None:
    """A number that is equal for calls on the same rows."""
    main = None if call is None else main_input(arguments_of(call))
    return None if main is None else int(hash_batch([main]).sum())


def _holds_ids(batch: Tensor, graph: StepGraph) -> bool:
    """A table of floats may have columns that the model looks up in an embedding."""
    if batch.ndim > 2 or not any(node.name().startswith("Embedding") for node in graph.data):
        return False
    return bool((batch == batch.round()).all(0).any())


def observe_inputs(
    call: Call | None, graph: StepGraph, names: dict[Any, str], has_frozen: bool
) -> Callable[[], dict[str, Any]]:
    """Gives the record, and only then waits for the layers' inputs.

    `first_layers` matters more than `batch`: a model may well scale its inputs itself.
    """
    batch = None if call is None else next(iter(features(arguments_of(call))), None)
    is_numeric = batch is not None and batch.is_floating_point() and not _holds_ids(batch, graph)
    layers: dict[str, Any] = {}
    for node, weights in graph.weights.items():
        is_first = weights and not graph.data[node]
        if not is_first or weights[0] not in names or len(layers) == _MOST_LAYERS:
            continue
        name, values = layer_of(names[weights[0]]), None
        if is_product(node):
            operand = _INPUTS.get(node.name().partition("Backward")[0], "self")
            values = saved(node, operand)
        elif "Convolution" in node.name() or "Rnn" in node.name():
            values = saved(node, "input")
        elif "Norm" in node.name():
            layers.setdefault(name, None)
        if values is not None and is_plain(values) and name not in layers:
            rows = first_rows(values)
            layers[name] = size_of(rows) if rows.is_cpu else Reading([rows.clone()])
    found = {
        "rows": None if batch is None else len(batch),
        "length": batch.shape[1] if batch is not None and batch.ndim in (2, 3) else None,
        "batch": size_of(batch) if batch is not None and is_numeric else None,
        "first_layers": layers,
        "frozen_layers": has_frozen,
    }
    unread = {name: rows for name, rows in layers.items() if isinstance(rows, Reading)}
    return lambda: (
        found
        | {
            "first_layers": layers
            | {name: size_of(rows.values[0]) for name, rows in unread.items()}
        }
    )
