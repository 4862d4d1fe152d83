"""The first evaluation of a phase: its rows, and what its loss is given."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor

from cockpit.capture.calls import Call
from cockpit.capture.trees import tensors_in
from cockpit.checks.monitor.examples import Examples
from cockpit.checks.monitor.fit import is_distribution
from cockpit.checks.monitor.guard import Guard
from cockpit.checks.monitor.inputs import batch_tensors, main_input
from cockpit.checks.monitor.sketches import Sketch, Stream
from cockpit.checks.monitor.tokens import Tokens
from cockpit.checks.row_hashes import Hashes, entropy, hash_batch, some_columns
from cockpit.internals import Feature, has
from cockpit.threads import patched

_MOST_ROWS, _SKETCHED, _ROWS_FOR_BITS, _MOST_COLUMNS = 2**14, 1024, 128, 1024
_MOST_LOSSES, _MOST_TOKENS = 32, 2**14


class HeldOut:
    """As far as it is kept.

    Attributes:
        batches: Their rows' hashes, by content, so that a second pass over a loader adds nothing.
        deliveries: How many came, with their repeats.
        keywords: Those under which the model was given tensors.
    """

    def __init__(self, step: int) -> None:
        self.step, self.rows, self.has_floats = step, 0, False
        self.batches: dict[bytes, Hashes] = {}
        self.keywords: set[str] = set()
        self.sketch, self.stream = Sketch(_SKETCHED, thins=True), Stream()
        self.examples, self.tokens, self.got_probabilities = Examples(), Tokens(), False
        self._first_rows: list[Tensor] = []
        self._bits: float | None = None
        self._arguments: Any = None
        self._losses = self.deliveries = 0
        self._source: Any = None

    @property
    def is_full(self) -> bool:
        return self.rows >= _MOST_ROWS

    def add(self, call: Call) -> None:
        arguments, source = call.arguments, call.source
        if not (tensors := batch_tensors(*arguments)):
            return
        if self.rows < _ROWS_FOR_BITS:
            self.has_floats, self._bits = tensors[0].is_floating_point(), None
            table = some_columns(tensors[0][:_ROWS_FOR_BITS], _MOST_COLUMNS)
            table = table[:, :: 1 + table.shape[1] // 256]
            self._first_rows.append(table.to("cpu", torch.float32, copy=True))
        hashes = hash_batch(tensors)
        is_new, self.batches[hashes.tobytes()] = hashes.tobytes() not in self.batches, hashes
        self.rows += len(hashes)
        # A loop may pass one tensor several times on purpose, as to average over dropout.
        self.deliveries, self._source = self.deliveries + (source is not self._source), source
        self.keywords |= keywords_of(arguments)
        if is_new and (main := main_input(arguments)) is not None:
            self.sketch.add(main)
            self.stream.add(main)
            self._arguments = arguments

    def bits(self) -> float:
        """The columns' entropies, summed: how much it takes for two rows to agree by chance."""
        if self._bits is None:
            width = min(part.shape[1] for part in self._first_rows)
            self._bits = entropy(torch.cat([part[:, :width] for part in self._first_rows]))
        return self._bits

    @contextmanager
    def scoring(self, guard: Guard) -> Iterator[None]:
        """An evaluation has no graph to read, so the call of its cross-entropy is seen instead."""

        def see(function: Any, *args: Any, **kwargs: Any) -> Any:
            loss = function(*args, **kwargs)
            if self._arguments is not None and not torch.compiler.is_compiling():
                names = ("input", "target", "weight", "reduction", "ignore_index")
                guard("evaluation", self._scored, dict(zip(names, args, strict=False)) | kwargs)
            return loss

        with ExitStack() as stack:
            # Below `torch.nn.functional`, whose functions a program may hold by name.
            is_wanted = self._losses < _MOST_LOSSES and has(Feature.LOSSES)
            for name in ("cross_entropy_loss", "nll_loss_nd") if is_wanted else ():
                stack.enter_context(patched(torch._C._nn, name, see))
            try:
                yield
            finally:
                self._arguments = None

    def _scored(self, given: dict[str, Any]) -> None:
        arguments, self._arguments, self._losses = self._arguments, None, self._losses + 1
        scores, labels, main = given["input"], given["target"], main_input(arguments)
        if self._losses > _MOST_LOSSES or main is None or labels.is_floating_point():
            return
        self.got_probabilities |= scores.ndim > 1 and is_distribution(scores[:64].movedim(1, -1))
        labels = labels.cpu()
        counted = labels != given.get("ignore_index", -100)
        if labels.shape == main.shape[:1]:
            self.examples.add(main[counted], labels[counted])
        elif labels.ndim <= 2 and self.tokens.totals["real"] < _MOST_TOKENS:
            self.tokens.add(tensors_in(arguments), main, labels, counted)

    def loss_record(self, training: Examples) -> dict[str, Any]:
        if not self._losses:
            return {}
        return {
            "probabilities": self.got_probabilities,
            "tokens": self.tokens.record(set(), None),
            "likeness": training.likeness_of(self.examples),
        }


def keywords_of(arguments: Any) -> set[str]:
    return {name for name, value in arguments[1].items() if isinstance(value, Tensor)}
