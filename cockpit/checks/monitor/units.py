"""Which units fire. Activation functions are found in the graph, so `F.relu` counts too."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from cockpit.capture.graph import RESHAPES, Node, saved
from cockpit.checks.moments import first_rows
from cockpit.checks.monitor.step_graph import StepGraph
from cockpit.diagnosis.rules.wording import layer_of
from cockpit.engines import activations
from cockpit.transfers import Reading

# With the saved tensor that shows the input's sign.
_RECTIFIERS = {
    "ReluBackward0": ("relu", "result"),
    "HardtanhBackward0": ("relu6", "self"),
    "GeluBackward0": ("gelu", "self"),
    "SiluBackward0": ("silu", "self"),
}
_SQUASHERS = {"TanhBackward0": "tanh", "SigmoidBackward0": "sigmoid"}
_KEEP_UNITS = ("Add", "Mul", "NativeDropout", "MaxPool", "AvgPool")
_CHANNELS_FIRST = ("Convolution", "BatchNorm", "GroupNorm")
# A unit is dead once it was silent for this many inputs in a row.
_WINDOW = 128
_MOST_USES = 8


class _Origin(NamedTuple):
    layer: str
    axis: int
    direct: bool


class _Share:
    def __init__(self, count: Tensor, total: int) -> None:
        self._count, self._total = Reading([count]), total

    def __float__(self) -> float:
        return self._count.numbers[0] / self._total


class Units:
    def __init__(self) -> None:
        self._silent: dict[str, tuple[Tensor, int]] = {}

    def observe(self, graph: StepGraph, names: dict[Any, str]) -> Callable[[], dict[str, Any]]:
        """Gives them by the layer that feeds the activation function, and only then waits."""
        found = {}
        for origin, nodes in _activations(graph, names).items():
            describe = self._dead if nodes[0].name() in _RECTIFIERS else _saturated
            if described := describe(origin, nodes[-_MOST_USES:]):
                found[origin.layer] = described
        return lambda: {
            layer: {key: float(v) if isinstance(v, _Share) else v for key, v in described.items()}
            for layer, described in found.items()
        }

    def _dead(self, origin: _Origin, nodes: list[Node]) -> dict[str, Any] | None:
        kind, attribute = _RECTIFIERS[nodes[0].name()]
        fired, rows = None, 0
        for node in nodes:
            values = saved(node, attribute)
            if values is None or values.ndim < 2 or not values.numel():
                return None
            values = first_rows(values, 2**20)
            now = activations.fired(kind, values, origin.axis)
            if fired is None or fired.shape == now.shape:
                fired = now if fired is None else fired | now
                rows += values.numel() // len(now)
        assert fired is not None
        silent, seen = self._silent.get(origin.layer, (None, 0))
        if silent is None or (silent.shape, silent.device) != (fired.shape, fired.device):
            silent, seen = torch.zeros_like(fired, dtype=torch.int64), 0
        silent, seen = (silent + rows) * ~fired, min(seen + rows, _WINDOW)
        self._silent[origin.layer] = silent, seen
        dead = _Share((silent >= seen).sum(), len(silent))
        return {"kind": kind, "units": len(silent), "rows": seen, "dead": dead}


def _saturated(origin: _Origin, nodes: list[Node]) -> dict[str, Any] | None:
    kind = _SQUASHERS[nodes[0].name()]
    values = saved(nodes[-1], "result")
    if values is None or values.ndim < 2 or not values.numel():
        return None
    values, units = first_rows(values), values.shape[origin.axis]
    share = _Share(activations.saturated(kind, values), values.numel())
    return {"kind": kind, "units": units, "rows": values.numel() // units, "saturated": share}


def _activations(graph: StepGraph, names: dict[Any, str]) -> dict[_Origin, list[Node]]:
    origins: dict[Node, _Origin] = {}
    found: dict[_Origin, list[Node]] = {}
    for node, operands in graph.data.items():
        name = node.name()
        below = next((origins[edge.node] for edge in operands if edge.node in origins), None)
        if named := [names[weight] for weight in graph.weights[node] if weight in names]:
            is_bias = below is not None and name.startswith("Add") and "mm" not in name
            axis = 1 if any(kind in name for kind in _CHANNELS_FIRST) else -1
            origins[node] = below if below and is_bias else _Origin(layer_of(named[0]), axis, True)
        elif below is None:
            continue
        elif name in RESHAPES:
            origins[node] = below
        elif (name.startswith(_KEEP_UNITS) and "mm" not in name) or "NormBackward" in name:
            origins[node] = below._replace(direct=False)
        elif _is_hidden_activation(graph, node, below):
            same = found.setdefault(below, [])
            same += [node] if not same or same[0].name() == name else []
    return found


def _is_hidden_activation(graph: StepGraph, node: Node, origin: _Origin) -> bool:
    name = node.name()
    if name in _RECTIFIERS:
        # Near the loss, a rectifier is a hinge or a penalty, and silence is the aim.
        is_in_the_model = graph.depth[node] > 0 or origin.direct
        return is_in_the_model and (name != "HardtanhBackward0" or node._saved_min_val == 0)
    # Outputs and gates are meant to saturate.
    is_gate = any(
        user.name() == "MulBackward0" and len(graph.data[user]) > 1
        for user in graph.consumers[node]
    )
    return name in _SQUASHERS and graph.depth[node] > 0 and not is_gate
