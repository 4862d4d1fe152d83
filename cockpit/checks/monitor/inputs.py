"""What the model is fed: the scale of its numbers, and the hashes of the rows that it has seen."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from cockpit.capture.calls import Call
from cockpit.capture.graph import saved
from cockpit.capture.trees import tensors_in
from cockpit.checks.moments import is_plain, size_of
from cockpit.checks.monitor.step_graph import StepGraph, is_product
from cockpit.checks.row_hashes import Hashes, entropy, hash_rows, overlap, some_columns
from cockpit.diagnosis.rules.wording import layer_of

_MOST_LAYERS = 4
_NOT_FEATURES = ("mask", "label", "target", "weight", "length", "position", "time")


def batch_tensors(args: Any, kwargs: Any) -> list[Tensor]:
    """The inputs that have a row for each example."""
    tensors = [t for t in tensors_in((args, kwargs)) if is_plain(t) and t.ndim]
    return [tensor for tensor in tensors if len(tensor) == len(tensors[0])]


def _holds_ids(batch: Tensor, graph: StepGraph) -> bool:
    """A table of floats may have columns that the model looks up in an embedding."""
    if batch.ndim > 2 or not any(node.name().startswith("Embedding") for node in graph.data):
        return False
    return bool((batch == batch.round()).all(0).any())


def observe_inputs(
    call: Call | None, graph: StepGraph, names: dict[Any, str], has_frozen: bool
) -> dict[str, Any]:
    """`first_layers` matters more than `batch`: a model may well scale its inputs itself."""
    batch = None
    if call is not None:
        named = [v for k, v in call.arguments[1].items() if not any(w in k for w in _NOT_FEATURES)]
        batch = next(iter(batch_tensors(call.arguments[0], named)), None)
    is_numeric = batch is not None and batch.is_floating_point() and not _holds_ids(batch, graph)
    layers: dict[str, Any] = {}
    for node, weights in graph.weights.items():
        is_first = weights and not graph.data[node]
        if not is_first or weights[0] not in names or len(layers) == _MOST_LAYERS:
            continue
        name, values = layer_of(names[weights[0]]), None
        if is_product(node):
            operand = "mat1" if node.name().startswith("Addmm") else "self"
            values = saved(node, operand)
        elif "Convolution" in node.name() or "Rnn" in node.name():
            values = saved(node, "input")
        elif "Norm" in node.name():
            layers.setdefault(name, None)
        if values is not None and is_plain(values) and name not in layers:
            layers[name] = size_of(values)
    return {
        "rows": None if batch is None else len(batch),
        "batch": size_of(batch) if batch is not None and is_numeric else None,
        "first_layers": layers,
        "frozen_layers": has_frozen,
    }


_MOST_TRAINING_ROWS, _MOST_HELD_OUT_ROWS = 2**17, 2**14
_HELD_BYTES, _HELD_BATCHES = 2**22, 64
_MOST_COLUMNS, _ROWS_FOR_BITS = 1024, 128


def _hashed(tensors: list[Tensor]) -> Hashes:
    """Training has no time for every column of a wide row."""
    return hash_rows([some_columns(tensor, _MOST_COLUMNS) for tensor in tensors])


def version_of(value: Any) -> int | None:
    return value._version if isinstance(value, Tensor) and not value.is_inference() else None


class _HeldOut:
    def __init__(self, step: int) -> None:
        self.step, self.rows = step, 0
        # By content, so that a second pass over the same loader adds nothing.
        self.batches: dict[bytes, Hashes] = {}
        self.has_floats = False
        self._first_rows: list[Tensor] = []
        self._bits: float | None = None

    def add(self, tensors: list[Tensor]) -> None:
        if self.rows < _ROWS_FOR_BITS:
            self.has_floats, self._bits = tensors[0].is_floating_point(), None
            table = some_columns(tensors[0][:_ROWS_FOR_BITS], _MOST_COLUMNS)
            table = table[:, :: 1 + table.shape[1] // 256]
            self._first_rows.append(table.to("cpu", torch.float32, copy=True))
        hashes = _hashed(tensors)
        self.batches[hashes.tobytes()] = hashes
        self.rows += len(hashes)

    def bits(self) -> float:
        """The columns' entropies, summed: how much it takes for two rows to agree by chance."""
        if self._bits is None:
            width = min(part.shape[1] for part in self._first_rows)
            self._bits = entropy(torch.cat([part[:, :width] for part in self._first_rows]))
        return self._bits


class Rows:
    """Training batches are held by reference between two inspections, and hashed together.

    Attributes:
        held: The arguments and keywords of each, its first argument, and that one's version.
        room: How many may be held.
        batches: How many were trained on since the last inspection.
    """

    def __init__(self) -> None:
        self.held: list[tuple[Any, Any, Any, int | None]] = []
        self.room, self.batches = 1, 0
        self.changed, self.evaluated_at = False, 0
        self._training: list[Hashes] = []
        self._hashed = self._trained_on = 0
        self._phases: dict[str, _HeldOut] = {}
        self._reported: dict[str, Any] = {}
        self._first_batches: set[bytes] = set()

    def hold(self, call: Call | None) -> None:
        """At each step, with the call that got its batch."""
        self.batches += 1
        if call is not None and len(self.held) < self.room:
            args, kwargs = call.arguments
            first = args[0] if args else next(iter(kwargs.values()), None)
            self.held.append((args, kwargs, first, version_of(first)))

    def held_out(self, step: int, phase: str, tensors: list[Tensor]) -> None:
        """Only the first evaluation of each phase is read."""
        if phase not in self._phases:
            self._phases[phase] = _HeldOut(step)
        known = self._phases[phase]
        if known.step == step and known.rows < _MOST_HELD_OUT_ROWS:
            known.add(tensors)
            self.changed, self.evaluated_at = True, step

    def hash_held(self) -> None:
        held, batches = self.held, self.batches
        self.held, self.batches, self.room = [], 0, 1
        rows = size = 0
        for args, kwargs, first, version in held:
            tensors = batch_tensors(args, kwargs)
            # A buffer that was filled again may now hold anything.
            if tensors and version_of(first) == version:
                self._training.append(hashes := _hashed(tensors))
                rows, size = rows + len(hashes), max(size, sum(t.nbytes for t in tensors))
                if len(self._first_batches) < 2:
                    self._first_batches.add(hashes.tobytes())
        if rows:
            self._hashed, self.changed = self._hashed + rows, bool(self._phases)
            self._trained_on += rows * max(batches, len(held)) // len(held)
            self.room = min(_HELD_BATCHES, max(1, _HELD_BYTES // size))
        if self._hashed >= _MOST_TRAINING_ROWS:
            self.room = 0

    def overlap(self) -> dict[str, Any]:
        """The observations that differ from the last ones."""
        if not (self.changed and self._phases and self._training):
            return {}
        self.changed = False
        self._training = [np.concatenate(self._training)]
        found, share = {}, self._hashed / self._trained_on
        for phase, known in self._phases.items():
            held_out = np.concatenate(list(known.batches.values()))
            found[f"overlap_{phase}"] = {
                **overlap(self._training[0], held_out, share, known.bits(), known.has_floats),
                # As on a graph, where masks in the loss make the split.
                "one_batch": len(self._first_batches) == 1
                and self._first_batches == set(known.batches),
            }
        new = {key: record for key, record in found.items() if record != self._reported.get(key)}
        self._reported = found
        return new

    def state_dict(self) -> dict[str, Any]:
        self.hash_held()
        hashes = np.concatenate([np.zeros(0, np.uint64), *self._training])
        return {"hashes": torch.from_numpy(hashes.view(np.int64)), "trained_on": self._trained_on}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        hashes = state["hashes"].cpu().numpy().view(np.uint64)
        self.held, self.batches = [], 0
        self._training = [hashes] if len(hashes) else []
        self._hashed, self._trained_on = len(hashes), state["trained_on"]
        self._reported, self.changed = {}, True
