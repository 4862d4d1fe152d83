"""Hessian products in slices and through checkpoints, and probes without cross terms."""

from functools import partial

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from cockpit import quantities as q
from cockpit.capture import recompute
from cockpit.errors import CockpitWarning
from cockpit.vectors import Vector
from tests import reference
from tests.harness import Case, assert_identical, rewind, tracked, train
from tests.measuring.cases import CASES

WORDS, LENGTH, WIDTH, SIZE = 5, 4, 4, 3


class Matrix(q.Quantity):
    """Every product with a unit vector."""

    key, needs = "matrix", (q.HessianProducts,)

    def __init__(self, **options):
        super().__init__()
        self.options = options

    def compute(self, step):
        hessian, sizes = step[q.HessianProducts], [weight.numel() for weight in step.weights]
        units = (
            Vector(
                part.view(w.shape) for part, w in zip(row.split(sizes), step.weights, strict=True)
            )
            for row in torch.eye(sum(sizes))
        )
        return [reference.flat(hessian(unit, **self.options)).tolist() for unit in units]


def matrices(make_case, parameters=None, **options):
    """Cockpit's and the true one."""
    case, cockpit, (moment,), state = train(
        make_case, 1, quantities=[Matrix(**options)], strict=True, parameters=parameters
    )
    assert_identical(state, train(make_case, 1)[3])
    assert not cockpit.notes
    rewind(moment.random)
    loss = partial(case.user_loss, moment.model, *moment.batch)
    truth = reference.dense_hessian(loss, tracked(moment.model, cockpit))
    return np.array(cockpit.output[0]["matrix"]), truth


class Attention(nn.Module):
    def __init__(self, **options):
        super().__init__()
        self.qkv, self.norm, self.options = (
            nn.Linear(WIDTH, 3 * WIDTH),
            nn.LayerNorm(WIDTH),
            options,
        )

    def forward(self, x, shift=0):
        query, key, value = self.qkv(self.norm(x)).unflatten(2, (3, 2, -1)).permute(2, 0, 3, 1, 4)
        if self.options.get("enable_gqa"):
            key, value = key[:, :1], value[:, :1]
        mixed = F.scaled_dot_product_attention(query, key, value, **self.options)
        return x + mixed.transpose(1, 2).flatten(2).tanh() + shift


class Language(nn.Module):
    def __init__(self, call=lambda block, x: block(x), **options):
        super().__init__()
        self.embedding, self.head = nn.Embedding(WORDS, WIDTH), nn.Linear(WIDTH, WORDS)
        self.blocks, self.call = nn.ModuleList(Attention(**options) for _ in range(2)), call

    def forward(self, tokens):
        x = self.embedding(tokens)
        for block in self.blocks:
            x = self.call(block, x)
        return self.head(x)


def flat_loss(model, x, y, **options):
    return F.cross_entropy(model(x).flatten(0, 1), y.flatten(), **options)


def language(loss=flat_loss, call=None, **options):
    def batch():
        x, y = torch.randint(WORDS, (2, SIZE, LENGTH))
        return x, y.index_fill(1, torch.tensor(0), -100)

    def plain(model):
        model.call = lambda block, x: block(x, 0 * x) if call else block(x)
        return model

    model = Language(**options) if call is None else Language(call, **options)
    return Case(model, batch, loss=loss, plain=plain)


SOME = ["embedding", "blocks.0.norm", "blocks.1.qkv.bias", "head.bias"]


@pytest.fixture
def parts(monkeypatch):
    """Everything counts as large. This gets the number of parts of each recomputation."""
    found, add_up = [], recompute._add_up
    monkeypatch.setattr(recompute, "LARGE", 1)
    monkeypatch.setattr(recompute, "SLICE", 10)
    monkeypatch.setattr(recompute, "_add_up", lambda p, *a: found.append(len(p)) or add_up(p, *a))
    return found


@pytest.mark.sampled(3)
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"is_causal": True, "scale": 0.3},
        {"is_causal": True, "dropout_p": 0.3},
        {"enable_gqa": True},
        {"attn_mask": torch.ones(LENGTH, LENGTH, dtype=torch.bool).tril(-1)},
        {
            "attn_mask": torch.arange(SIZE * LENGTH, dtype=torch.float64)
            .view(SIZE, 1, 1, LENGTH)
            .sin()
        },
    ],
    ids=lambda options: "-".join(options),
)
def test_attention_in_slices(parts, options):
    found, truth = matrices(partial(language, **options), SOME)
    np.testing.assert_allclose(found, truth, atol=1e-10)
    assert SIZE * 2 * 2 in parts


@pytest.mark.sampled(3)
@pytest.mark.parametrize(
    "loss",
    [
        flat_loss,
        partial(flat_loss, reduction="sum", weight=torch.arange(1, WORDS + 1, dtype=torch.float64)),
        lambda model, x, y: F.cross_entropy(model(x).mT, y),
    ],
)
def test_a_cross_entropy_in_slices(parts, loss):
    found, truth = matrices(partial(language, loss), SOME)
    np.testing.assert_allclose(found, truth, atol=1e-10)
    assert {SIZE, SIZE * LENGTH // 2} & set(parts)


def test_a_models_own_cross_entropy_in_slices(parts):
    class WithLoss(Language):
        def forward(self, x, y):
            weight = torch.arange(1.0, WORDS + 1)
            return flat_loss(super().forward, x, y, weight=weight, label_smoothing=0.1)

    def case():
        return Case(WithLoss(), language().batch, loss=lambda model, x, y: model(x, y))

    np.testing.assert_allclose(*matrices(case, SOME), atol=1e-10)
    assert SIZE * LENGTH // 2 in parts


CHECKPOINTS = {
    "module": lambda block, x: checkpoint(block, x, use_reentrant=False),
    "reentrant": lambda block, x: checkpoint(block, x, use_reentrant=True),
    "closure": lambda block, x: checkpoint(lambda: block(x, shift=0 * x), use_reentrant=False),
}


@pytest.mark.sampled(3)
@pytest.mark.parametrize("call", CHECKPOINTS.values(), ids=CHECKPOINTS)
def test_checkpoints_are_kept_with_their_dropout(parts, call):
    found, truth = matrices(partial(language, call=call, dropout_p=0.3), SOME)
    np.testing.assert_allclose(found, truth, atol=1e-10)
    assert 1 in parts


class Residual(nn.Module):
    def __init__(self, results):
        super().__init__()
        self.layer, self.results = nn.Linear(3, 3), results

    def forward(self, x, residual):
        residual = x + residual
        return self.results(self.layer(residual.sin()), residual)


@pytest.mark.parametrize("results", [lambda y, r: (y, r), lambda y, r: (y, y), lambda y, r: (r, y)])
def test_a_checkpoint_whose_inputs_or_outputs_share_a_gradient(parts, results):
    class Model(nn.Sequential):
        def forward(self, x):
            pair = self[0](x), x
            for block in list(self)[1:]:
                pair = self.call(block, *pair)
            return pair[0] * pair[1]

    def case():
        def plain(model):
            model.call = nn.Module.__call__
            return model

        model = Model(nn.Linear(3, 3), Residual(results), Residual(results))
        model.call = partial(checkpoint, use_reentrant=False)
        return Case(model, lambda: (torch.randn(4, 3), torch.randint(3, (4,))), plain=plain)

    np.testing.assert_allclose(*matrices(case), atol=1e-10)
    assert 1 in parts


def test_a_checkpoint_hides_no_missing_second_derivative(parts):
    class Cut(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return x.sin()

        @staticmethod
        def backward(ctx, gradient):
            return (gradient * ctx.saved_tensors[0].cos()).detach()

    def case():
        found = language(call=CHECKPOINTS["module"])
        found.model.blocks[0].norm.forward = Cut.apply
        return found

    with pytest.warns(CockpitWarning, match="no second derivative"):
        train(case, 1, quantities=[q.HessMaxEV])


def tied():
    case = language()
    case.model.head.weight = case.model.embedding.weight
    return case


def recurrent():
    class Twice(nn.Linear):
        def forward(self, x):
            return super().forward(super().forward(x).tanh()) * self.bias

    return Case(Twice(3, 3), lambda: (torch.randn(5, 3), torch.randint(3, (5,))))


@pytest.mark.parametrize("case", [language, tied, recurrent, CASES["cnn_with_dropout"]])
def test_the_matrix_that_is_probed_has_the_hessians_diagonal(case):
    found, truth = matrices(case, diagonal_only=True)
    np.testing.assert_allclose(np.diag(found), np.diag(truth), atol=1e-10)
    np.testing.assert_allclose(found, found.T, atol=1e-10)
    assert np.linalg.norm(found) < np.linalg.norm(truth) or case is recurrent


def test_probes_go_on_until_the_trace_means_something():
    _, cockpit, *_ = train(language, 3, quantities=[q.HessTrace])
    for step, values in cockpit.output.items():
        assert cockpit.notes[step]["trace"]["stderr"] <= 0.1 * abs(sum(values["trace"]))
