"""The largest logit of each attention layer, from a replay."""

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from cockpit.capture.attention import (
    attention_logits_in,
    largest_logit,
    may_attend,
    path_to_product,
)
from cockpit.capture.graph import Edge, edge_of, walk
from cockpit.capture.replay import Replay, replay
from cockpit.capture.sandbox import around_modules
from cockpit.capture.step import CaptureNeeds
from cockpit.capture.wrappers import module_names, unwrap
from cockpit.engines.answers import Answers, Need
from cockpit.engines.notes import Answer, Note
from cockpit.errors import Inapplicable
from cockpit.internals import TorchDispatchMode
from cockpit.vectors import floats, wide

# One call of a module that attends more often than this is a loop over time.
_MOST_USES = 16


class _Visit(NamedTuple):
    """One call of a module."""

    name: str
    number: int


class _Peak(NamedTuple):
    visit: _Visit
    logit: Tensor
    # The input of a softmax, which is attention only if values are weighed with its result.
    scores: Edge | None = None


class _Listener(TorchDispatchMode):
    """Sees the kernels, which are the same however a model has imported or wrapped them.

    Attributes:
        peaks: By layer, of the last pass that it listened to.
    """

    supports_higher_order_operators = True

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # that would import it, and nothing is compiled in a replay

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.peaks: list[tuple[str, Tensor]] = []
        self._names = module_names(model, type(model).__name__)
        self._visit, self._visits = _Visit(type(model).__name__, 0), 0
        self._found: list[_Peak] = []
        # By operation and first operand, the second one.
        self._operands: dict[tuple[str, Edge], Any] = {}

    @contextmanager
    def listening(self, again: Replay) -> Iterator[None]:
        try:
            with around_modules(self._call_module), self:
                yield
            self.peaks = list(self._named(set(attention_logits_in(walk(again.tops)))))
        finally:
            self._found, self._operands = [], {}

    def _call_module(
        self, call: Callable[..., Any], module: nn.Module, /, *args: Any, **kwargs: Any
    ) -> Any:
        outer, self._visits = self._visit, self._visits + 1
        if module in self._names:
            self._visit = _Visit(self._names[module], self._visits)
        try:
            return call(module, *args, **kwargs)
        finally:
            self._visit = outer

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = func.__name__.partition(".")[0].strip("_"), kwargs or {}
        if name.startswith("scaled_dot_product"):
            names = (argument.name for argument in func._schema.arguments)
            self._fused(**dict(zip(names, args, strict=False)), **kwargs)
        elif name in ("softmax", "safe_softmax") and _is_trained(args[0]):
            self._softmax(*args[:2])
        elif name in ("sub", "mul", "div") and _is_trained(args[0]):
            other = args[1].detach() if isinstance(args[1], Tensor) else args[1]
            if np.prod(np.shape(other)) < args[0].numel():
                self._operands[name, edge_of(args[0])] = other
        return func(*args, **kwargs)

    def _fused(self, query: Tensor, key: Tensor, **options: Any) -> None:
        if _is_trained(query) or _is_trained(key):
            mask = options.get("attn_mask", options.get("attn_bias"))
            is_causal, scale = options.get("is_causal", False), options.get("scale")
            with torch.no_grad():
                logit = largest_logit(query, key, mask, is_causal, scale)
            self._found.append(_Peak(self._visit, logit))

    def _softmax(self, scores: Tensor, axis: int) -> None:
        if path := path_to_product(edge_of(scores)):
            by_row = wide(scores.detach().amax(axis, keepdim=True))
            shift = self._shift(path, axis % scores.ndim - scores.ndim)
            by_row = by_row if shift is None else by_row + shift.reshape(by_row.shape)
            self._found.append(_Peak(self._visit, by_row.amax(), path[0]))

    def _shift(self, path: list[Edge], axis: int) -> Tensor | None:
        """What was taken from each row, as code that subtracts the maximum for stability does."""
        shift, shape = None, path[0].shape
        for edge, result in pairwise(reversed(path)):
            name = result.node.name()[:3].lower()
            if (other := self._operands.get((name, edge))) is None:
                continue
            if name != "sub":
                if shift is not None and np.prod(np.shape(other)) == 1:
                    shift = shift * other if name == "mul" else shift / other
            elif np.shape(other)[axis:][:1] == (1,) and edge.shape[axis:] == shape[axis:]:
                rows = wide(other).expand(*edge.shape[:axis], 1, *edge.shape[axis:][1:])
                shift = rows if shift is None else shift + rows.reshape(shift.shape)
        return shift

    def _named(self, attended: set[Edge]) -> Iterator[tuple[str, Tensor]]:
        uses = Counter[_Visit]()
        for visit, logit, scores in self._found:
            if scores is None or scores in attended:
                uses[visit] = use = min(uses[visit] + 1, _MOST_USES)
                yield visit.name if use == 1 else f"{visit.name}#{use}", logit


def _is_trained(tensor: Any) -> bool:
    is_dense = isinstance(tensor, Tensor) and not tensor.is_nested
    return is_dense and tensor.requires_grad and tensor.ndim > 0 and tensor.numel() > 0


class LargestLogits(Need):
    """By attention layer, the largest input of its softmax, over all micro-batches and ranks."""

    wants = CaptureNeeds(replay=True)
    applies_to = staticmethod(may_attend)

    def answer(self, answers: Answers) -> Answer:
        step, resampled = answers.step, False
        listener, own = _Listener(unwrap(step.model)), list[tuple[str, float]]()
        for batch in (batch for batch in step.batches if batch.sketches):
            again = replay(step, batch, one_pass=True, during_forward=listener.listening)
            resampled |= again.resampled
            del again
            logits = floats([logit for _, logit in listener.peaks]) if listener.peaks else []
            own += zip((name for name, _ in listener.peaks), logits, strict=True)
        largest: dict[str, float] = {}
        for of_rank in answers.ranks.gather("attention logits", lambda: own):
            for name, logit in of_rank:
                largest[name] = float(np.maximum(largest.get(name, logit), logit))
        if not largest:
            raise Inapplicable("the model trains no attention")
        return Answer(largest, Note.of(resampled=resampled))
