"""Lookups and large matrices take routes of their own, on which no sample's gradient is formed."""

import math

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from cockpit import quantities as q
from cockpit.capture.precision import fingerprint
from cockpit.capture.trees import tensors_in
from cockpit.engines import blocks
from cockpit.quantities.histograms import bin_of, edges_of
from tests import harness, reference
from tests.harness import Case, check_case, classes, train
from tests.measuring.cases import CASES
from tests.measuring.cases.parts import Net
from tests.measuring.test_engines import language_model


def lookups(words=11, size=5, penalty=0.0):
    model = Net(
        lambda m, x: m.out(m.table(x).tanh().flatten(1)),
        table=nn.Embedding(words, 4, 0),
        unused=nn.Embedding(words, 4),
        out=nn.Linear(24, 3),
    )

    def losses(model, x, y):
        return harness.cross_entropies(model, x, y) + penalty * model.table.weight.square().sum()

    def loss(model, x, y):
        fit = nn.functional.cross_entropy(model(x), y)
        return fit + penalty * model.table.weight.square().sum() if penalty else fit

    def batch():
        return torch.randint(words, (size, 6)), torch.randint(3, (size,))

    return Case(model, batch, losses=losses, loss=loss)


ROUTES = {
    "lookups": lookups,
    "penalised_lookups": lambda: lookups(penalty=0.01),
    "tied_head": language_model,
    "l2_penalty": CASES["l2_penalty"],
    "wider_than_the_batch": lambda: Case(
        nn.Sequential(nn.Linear(9, 8), nn.Tanh(), nn.Linear(8, 3)), classes(3, 9)
    ),
}


@pytest.mark.sampled(3)
@pytest.mark.parametrize("name", ROUTES)
@pytest.mark.parametrize("chunk", [blocks.CHUNK, 25])
def test_every_route_gives_the_values_of_brute_force(name, chunk, monkeypatch):
    monkeypatch.setattr(blocks, "_SMALL", 1)
    monkeypatch.setattr(blocks, "CHUNK", chunk)
    check_case(ROUTES[name])


def test_sampled_histograms_resolve_the_few_values_that_are_not_zero():
    quantities = [q.GradHist1d, q.GradHist2d]
    case, cockpit, moments, _ = train(lambda: lookups(20_000, 32), 2, quantities=quantities)
    _, _, gn, weights = harness.brute_force(case, moments[1], cockpit)
    logged = cockpit.output[1]
    assert cockpit.notes[1]["hist_1d"] == {"method": ["estimate"]}
    assert np.sum(logged["hist_1d"]) == np.sum(logged["hist_2d"]) == gn.size
    grid = reference.histogram_2d(gn, weights, logged["x_edges"], logged["y_edges"])
    assert np.abs(logged["hist_2d"] - grid).sum() / 2 < 0.01 * gn.size

    table = blocks.Lookups(blocks.OuterProduct(moments[1].batch[0], torch.randn(32, 6, 4)), 20_000)
    stored, zeros = table.draw(1000, 0.5)
    assert stored.values.count_nonzero() == table.rows(slice(None)).count_nonzero()
    assert len(stored.values) + zeros.multiplicity.sum() == pytest.approx(32 * 80_000)


class Sizes(TorchDispatchMode):
    """The number of values in each tensor that is made."""

    def __init__(self):
        super().__init__()
        self.made = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        if all(returned.alias_info is None for returned in func._schema.returns):
            self.made += [tensor.numel() for tensor in tensors_in(result)]
        return result


def made_by_a_sweep(block, uses):
    direction = torch.ones(block.size)
    with Sizes() as sizes:
        for _, piece in block.pieces(uses):
            piece.squared_norms(), piece.project(direction[piece.columns])
            list(piece.draw(100, 0.5))
            if uses == math.inf:
                piece.squares(), piece.peak()
    return sizes.made


@pytest.mark.parametrize("uses", [0, 3, math.inf])
def test_a_lookup_costs_a_few_passes_over_its_table(uses):
    term = blocks.OuterProduct(torch.randint(10_000, (256, 4)), torch.randn(256, 4, 16))
    assert sum(made_by_a_sweep(blocks.Factored([term], 10_000), uses)) < 4 * 10_000 * 16


@pytest.mark.parametrize("uses", [0, 3, math.inf])
@pytest.mark.parametrize("length", [4, 300])
def test_a_tied_head_forms_nothing_large(uses, length, monkeypatch):
    monkeypatch.setattr(blocks, "CHUNK", 2**14)
    lefts = torch.randn(3, length, 2000), torch.randint(2000, (3, length))
    terms = [blocks.OuterProduct(left, torch.randn(3, length, 32)) for left in lefts]
    assert max(made_by_a_sweep(blocks.Factored(terms, 2000), uses)) <= 2**14


@pytest.mark.parametrize("limits", [(-1, 1), (-3e-7, 3e-7), (0.1, 0.7), (-1e30, 1e30)])
def test_values_next_to_an_edge_are_binned_exactly(limits):
    edges = edges_of(limits, 40)
    at = torch.tensor([*edges, 0.0, -0.0], dtype=torch.float32)
    beside = (at.nextafter(at.new_tensor(end)) for end in (-math.inf, math.inf))
    values = torch.cat([at, *beside, torch.randn(2**15, dtype=torch.float32) * limits[1]])
    expected = np.searchsorted(edges[1:-1], values.double().numpy(), side="right")
    assert bin_of(values, edges).tolist() == expected.tolist()


@pytest.mark.parametrize("limits", [None, (-1e-3, 1e-3), (-0.013, 0.1), (0.01, 0.02), (0, 1)])
def test_hundreds_of_samples_are_counted_exactly_in_any_range(limits):
    def make_case():
        return Case(nn.Sequential(nn.Linear(4, 9), nn.ReLU(), nn.Linear(9, 3)), classes(600, 4))

    quantities = [q.GradHist1d(range=limits), q.GradHist2d(bins=(7, 4), range=(limits, None))]
    case, cockpit, moments, _ = train(make_case, 2, quantities=quantities, strict=True)
    _, _, gn, weights = harness.brute_force(case, moments[1], cockpit)
    logged = cockpit.output[1]
    harness.assert_same_counts(logged["hist_1d"], reference.histogram(gn, logged["edges"]), gn, "")
    grid = reference.histogram_2d(gn, weights, logged["x_edges"], logged["y_edges"])
    harness.assert_same_counts(logged["hist_2d"], grid, gn, "")


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64])
@pytest.mark.parametrize("size", [1, 7, 1024])
def test_a_fingerprint_depends_on_the_values_alone(dtype, size):
    ones = torch.ones(size + 1, dtype=dtype)[1:]
    nudged = ones.clone()
    nudged[-1] += torch.finfo(dtype).eps
    assert fingerprint([ones]) == fingerprint([ones.clone()])
    assert fingerprint([ones])[0] not in fingerprint([nudged, ones * 0, ones * 2, -ones])
