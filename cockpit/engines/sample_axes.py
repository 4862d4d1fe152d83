"""Find out by experiment which tensors of a graph keep the samples apart, and along which axis.

Two backward passes start from the same random gradient, the second with each sample's rows
scaled by a weight. A tensor keeps the samples apart along an axis if, slice by slice, its second
gradient is its first times the owner's weight.
"""

import math
from collections.abc import Callable, Collection, Iterable, Sequence
from contextlib import ExitStack
from functools import partial, reduce
from itertools import compress
from typing import Any, NamedTuple

import torch
from torch import Tensor

from cockpit.capture.graph import Edge, Node
from cockpit.capture.replay import Replay
from cockpit.engines.autograd import RowPasses
from cockpit.engines.blocks import chunk_on, chunks, peak_of
from cockpit.engines.layout import Layout, possible_layouts, sample_weights
from cockpit.errors import Skip
from cockpit.transfers import Reading, sent
from cockpit.vectors import dot, floats, real, wide

_CHANNELS = 1
# Layouts, the likeliest first, and whether each fits.
Trial = tuple[list[Layout], Reading]


class AxisReport(NamedTuple):
    """Of the nodes that a pass from the rows reaches."""

    apart: dict[Node, dict[int, Layout]]  # the layout of each output that has a gradient
    mixed: set[Node]
    silent: set[Node]  # their gradient is zero, so nothing can be said

    def norm_layout(self, node: Node) -> Layout | None:
        """Where a BatchNorm mixes samples. InstanceNorm is one that has them as its channels."""
        layout = self.apart.get(node, {}).get(0)
        return None if layout is None or layout.axis == _CHANNELS else layout


def _slice_energies(gradient: Tensor, unit: Tensor) -> list[Tensor]:
    """Per axis, the sum of squares of each slice."""
    axes = range(gradient.ndim)
    if gradient.ndim <= 1:
        return [(wide(gradient) / unit).square_() for _ in axes]
    parts, limit = [], chunk_on(gradient.device)  # the logits may be large
    for which in chunks(len(gradient), gradient[0].numel(), limit):
        squares = (wide(gradient[which]) / unit).square_()
        parts.append([squares.sum([other for other in axes if other != axis]) for axis in axes])
    first, *others = zip(*parts, strict=True)
    return [torch.cat(first), *(reduce(torch.add, sums) for sums in others)]


class AxisProbe:
    def __init__(self, replay: Replay, generator: torch.Generator) -> None:
        self._replay, self._generator = replay, generator
        self._first: dict[Edge, tuple[Tensor, list[Tensor]]] = {}
        # Of the real gradient's size, or less, so that float16 can hold it all the way down.
        for size in (1, 2**-5, 2**-10):
            self._first.clear()
            noise = [self._noise_like(gradient).mul_(size) for gradient in replay.row_gradients]
            self._passes = RowPasses(replay, noise)
            with self._watching(self._record):
                self._passes.whole()
            units = floats(unit for unit, _ in self._first.values())
            if all(map(math.isfinite, units)):
                self._first = dict(compress(self._first.items(), units))
                return
        raise Skip("the self-check overflowed; compute in bfloat16 or float32")

    def run(self, batch_size: int, rows: Sequence[Layout], time_first: bool) -> AxisReport:
        """Test one guess at where the samples are in the rows."""
        weights = sample_weights(batch_size, self._generator)
        axes = AxisReport({}, set(), set())

        open_trials: dict[Node, dict[int, Trial]] = {}

        def try_out(node: Node, gradients: tuple[Any, ...]) -> None:
            open_trials[node] = {
                slot: self._trial(Edge(node, slot), gradient, weights, time_first)
                for slot, gradient in enumerate(gradients)
                if Edge(node, slot) in self._first
            }

        def norm_layout(node: Node) -> Layout | None:
            """Only a BatchNorm's verdict is waited for during the pass."""
            if node in open_trials:
                judge(node)
            return axes.norm_layout(node)

        def judge(node: Node) -> None:
            layouts = {
                slot: next(compress(tried, fits.numbers), None)
                for slot, (tried, fits) in open_trials[node].items()
            }
            if not layouts:
                axes.silent.add(node)
            elif None in layouts.values():
                axes.mixed.add(node)
            else:
                axes.apart[node] = layouts  # type: ignore[assignment]

        with self._watching(try_out):
            self._passes.weighted(weights, rows, norm_layout)
        for node in open_trials:
            judge(node)
        return axes

    def samples_meet_in(
        self, nodes: Collection[Node], batch_size: int, rows: Sequence[Layout]
    ) -> bool:
        """Whether some element at these nodes gets a gradient from both halves of the batch."""
        reached: dict[Node, list[Tensor]] = {node: [] for node in nodes}

        def note(node: Node, gradients: tuple[Any, ...]) -> None:
            if node in reached and gradients[0] is not None:
                reached[node].append(gradients[0] != 0)

        half = torch.arange(batch_size, device="cpu") < batch_size // 2
        with self._watching(note):
            for weights in (half, ~half):
                self._passes.weighted(weights, rows, lambda _: None)
        return any(len(masks) == 2 and (masks[0] & masks[1]).any() for masks in reached.values())

    def _runs(self, batch_size: int) -> Iterable[tuple[int, ...]]:
        return self._replay.runs if batch_size == self._replay.batch.listed else ()

    def _noise_like(self, gradient: Tensor) -> Tensor:
        """Random, so that no sample and no output is left out."""
        noise = torch.empty(gradient.shape, device="cpu").uniform_(-1, 1, generator=self._generator)
        typical = math.sqrt(float(dot(gradient, gradient)) / max(gradient.numel(), 1))
        return noise.mul_(typical or 1).to(gradient)

    def _watching(self, hook: Callable[[Node, tuple[Any, ...]], None]) -> ExitStack:
        stack = ExitStack()
        rows = {row.edge.node for row in self._replay.rows}
        for node in self._replay.nodes:
            # At a row, the gradient that counts is the one that `RowPasses` puts in its place.
            if node in rows:
                stack.enter_context(
                    self._replay.after(node, lambda _, seen, at=node: hook(at, seen))
                )
            else:
                stack.enter_context(self._replay.before(node, partial(hook, node)))
        return stack

    def _record(self, node: Node, gradients: tuple[Any, ...]) -> None:
        for slot, gradient in enumerate(gradients):
            if gradient is not None and gradient.numel() and not gradient.is_sparse:
                unit = wide(peak_of(real(gradient)))
                if not unit.is_cpu or unit != 0:
                    self._first[Edge(node, slot)] = unit, _slice_energies(gradient, unit)

    def _trial(self, edge: Edge, gradient: Tensor, weights: Tensor, time_first: bool) -> Trial:
        unit, first = self._first[edge]
        second, own = _slice_energies(gradient, unit), sent(weights.to(unit.dtype), unit.device)
        tried, fits = [], []
        for layout in possible_layouts(
            gradient.shape, len(weights), time_first, self._runs(len(weights))
        ):
            before, after = first[layout.axis], second[layout.axis]
            expected = before * layout.along_axis(own, len(before)).square()
            tried.append(layout)
            fits.append(
                (after - expected).abs().sum() <= self._replay.tolerance / 10 * expected.sum()
            )
            if unit.is_cpu and fits[-1]:
                break
        return tried, Reading(fits)
