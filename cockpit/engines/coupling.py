"""Find out whether the loss links the rows of a batch, and whether it takes them in pairs."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge

from cockpit.capture.graph import RESHAPES, Edge, edge_of, inputs_of, signed, walk
from cockpit.capture.replay import Replay
from cockpit.engines.autograd import weigh_rows
from cockpit.engines.layout import Layout, sample_weights
from cockpit.errors import raise_if_exhausted

_LINEAR = ("NllLoss", "NllLoss2D", "Slice", "Transpose", "Permute", "Sum", "Mul", "Add")
# Without a second derivative the test for coupling cannot run. These losses couple nothing.
_SEPARATE_LOSSES = ("CtcLoss", "MultiMarginLoss", "MultilabelMarginLoss")


class Coupling(NamedTuple):
    """How the loss treats the rows.

    Attributes:
        links_samples: As a contrastive loss does.
        width: How many rows make a sample: two for a chosen and a rejected answer.
        adjacent: They follow each other. Otherwise they are in the batch's halves or thirds.
    """

    links_samples: bool = False
    width: int = 1
    adjacent: bool = False

    def members(self, rows: int) -> Tensor:
        """The rows of each sample, shape (samples, width)."""
        places = torch.arange(rows, device="cpu")
        return places.view(-1, self.width) if self.adjacent else places.view(self.width, -1).T


class Placed(NamedTuple):
    """A part of a replay, with the number of its samples and their place in each row."""

    view: Replay
    size: int
    layouts: Sequence[Layout]


def find_coupling(again: Replay, parts: Sequence[Placed]) -> Coupling:
    size = sum(part.size for part in parts)
    if size < 2:
        return Coupling()
    if len(parts) == 1:
        # A table of pairs gives a hinge away, whose Hessian is zero.
        in_rows = max(row.shape.count(size) for row in again.rows)
        has_table = any(shape[:2] == (size, size) for shape in again.batch.loss_shapes)
        if has_table and in_rows < 2 and not again.batch.pairing:
            return Coupling(True)
        if _is_a_plain_cross_entropy(again, parts[0].layouts[0]):
            return Coupling()  # The test would take several times the memory of the logits.
    candidates, batch = [Coupling()], again.batch
    if len(parts) == 1 and (batch.stated_size is None or batch.counts_pairs):
        if batch.pairing and batch.pairing.rows == size:  # also under a hinge
            candidates = [Coupling(False, *batch.pairing[1:])]
        widths = [w for w in (2, 3) if size % w == 0 and batch.has_length(size // w)]
        candidates += [Coupling(False, w, adjacent) for w in widths for adjacent in (False, True)]
    try:
        keeps_apart = _test_of_weights(again, parts)
        for candidate in candidates:
            members, weights = candidate.members(size), torch.empty(size, device="cpu")
            own = sample_weights(len(members), torch.Generator().manual_seed(0))
            weights[members] = own[:, None].to(weights)
            if keeps_apart(weights):
                return candidate
    except RuntimeError as error:
        raise_if_exhausted(error)
        plain_text = str(error).replace("_", "").lower()
        return Coupling(not any(name.lower() in plain_text for name in _SEPARATE_LOSSES))
    return Coupling(True)


def _is_a_plain_cross_entropy(again: Replay, layout: Layout) -> bool:
    """Whether the loss is one, over a last axis of the output that is like no other."""
    row, *others = again.rows
    *leading, classes = row.shape
    if others or layout.axis == len(leading) or classes in (*leading, math.prod(leading)):
        return False
    for node in walk([edge_of(again.loss)], row.edge.__eq__):
        kind = node.name().partition("Backward")[0]
        if kind == "LogSoftmax":
            if Edge(node, 0).shape[signed(node._saved_dim)] != classes:
                return False
        elif len(inputs_of(node)) != 1 or not (node.name() in RESHAPES or kind in _LINEAR):
            return False
    return True


def _test_of_weights(again: Replay, parts: Sequence[Placed]) -> Callable[[Tensor], bool]:
    """A function that says whether the loss's Hessian by the rows commutes with weights."""
    rows = [row.edge for part in parts for row in part.view.rows]
    edges = [GradientEdge(*edge) for edge in rows]

    def filled(found: Sequence[Tensor | None]) -> list[Tensor]:
        return [edge.filled(0) if g is None else g for edge, g in zip(rows, found, strict=True)]

    with torch.enable_grad():
        seed = torch.ones_like(again.loss)
        slopes = filled(again.grad([again.loss], edges, [seed], create_graph=True))
    curved = [i for i, slope in enumerate(slopes) if slope.requires_grad]
    if not curved:
        return lambda _: True

    def product(directions: Sequence[Tensor]) -> list[Tensor]:
        return filled(
            again.grad([slopes[i] for i in curved], edges, [directions[i] for i in curved])
        )

    def weighted(weights: Tensor, tensors: Sequence[Tensor]) -> list[Tensor]:
        found: list[Tensor] = []
        for part, own in zip(parts, weights.split([part.size for part in parts]), strict=True):
            some = tensors[len(found) : len(found) + len(part.layouts)]
            found += weigh_rows(part.view, part.layouts, own, some)
        return found

    generator = torch.Generator().manual_seed(0)
    directions = [
        torch.empty(s.shape, device="cpu").uniform_(-1, 1, generator=generator).to(s)
        for s in slopes
    ]
    whole = product(directions)

    def keeps_apart(weights: Tensor) -> bool:
        pairs = zip(product(weighted(weights, directions)), weighted(weights, whole), strict=True)
        return all((a - b).abs().max() <= again.tolerance * b.abs().max() for a, b in pairs)

    return keeps_apart
