"""Hypothesis draws layers and their options, and brute force judges the rules and the twin."""

import math

import pytest
import torch
from hypothesis import HealthCheck, assume, given, settings
from hypothesis import strategies as st
from torch import nn

from cockpit import quantities as q
from tests import harness, reference
from tests.harness import Case, classes
from tests.measuring.cases.parts import Net

small, flags = st.integers(1, 3), st.booleans()
batch_sizes = st.integers(2, 4)
pytestmark = pytest.mark.filterwarnings("ignore:Using padding='same'")
quickly = settings(
    max_examples=25,
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)


def check(make_layer, make_input, *, curvature=False, rule=None):
    """The layer feeds a linear head. A shape that PyTorch itself refuses is drawn again."""

    def make_case():
        layer = make_layer()
        try:
            output = layer(make_input())
        except RuntimeError:
            assume(False)
        head = nn.Linear(math.prod(output.shape[1:]), 2)
        model = Net(lambda m, x: m.head(m.layer(x).tanh().flatten(1)), layer=layer, head=head)
        return Case(model, lambda: (make_input(), classes(len(output), count=2)()[1]))

    quantities = [q.NormTest, q.InnerTest, q.MeanGSNR(epsilon=1e-9), q.Alpha]
    case, cockpit, moments, _ = harness.train(make_case, 3, quantities=quantities, strict=True)
    assert "autograd" not in harness.engines_of(cockpit).values()
    assert rule is None or f"the rule for {rule}" in str(cockpit.explain())
    # Step 0 comes from a replay, step 1 from the user's own backward pass.
    truth = [harness.brute_force(case, moment, cockpit) for moment in moments]
    sizes = [p.numel() for p in case.model.parameters()]
    for step in (0, 1):
        (loss, losses, gn, weights), (_, *end, later) = truth[step : step + 2]
        # The reference weighs by inverse variances, and equal samples have none.
        spreads = [
            x.std() for x in (losses, end[0], gn @ (later - weights), end[1] @ (later - weights))
        ]
        assume(min(spreads) > 1e-12)
        expected = reference.first_order(gn, loss, sizes, epsilon=1e-9)
        expected["alpha"] = reference.alpha(later - weights, (losses, gn), end)
        for key, value in cockpit.output[step].items():
            harness.assert_close(value, expected[key], 1e-6, key)
    if curvature:
        options = {"quantities": harness.curvature_quantities(), "parameters": "layer"}
        case, cockpit, moments, _ = harness.train(make_case, 1, strict=True, **options)
        harness.check_curvature(case, cockpit, moments[0])


@pytest.mark.slow
@quickly
@given(batch_sizes, st.lists(small, max_size=2), small, small, flags)
def test_linear(size, between, inputs, outputs, bias):
    check(
        lambda: nn.Linear(inputs, outputs, bias),
        lambda: torch.randn(size, *between, inputs),
        curvature=True,
    )


@quickly
@given(st.data(), batch_sizes, small, flags, st.integers(1, 2), flags)
@pytest.mark.slow
def test_convolution(data, size, rank, transposed, groups, bias):
    def per_axis(low, high):
        return data.draw(st.tuples(*[st.integers(low, high)] * rank))

    options = {"stride": per_axis(1, 2), "dilation": per_axis(1, 2), "padding": per_axis(0, 1)}
    if transposed:
        options["output_padding"] = tuple(
            data.draw(st.integers(0, s - 1)) for s in options["stride"]
        )
    else:
        options["padding_mode"] = data.draw(st.sampled_from(["zeros", "reflect", "circular"]))
        if max(options["stride"]) == 1 and data.draw(flags):
            options["padding"] = "same"
    kind = getattr(nn, f"Conv{'Transpose' * transposed}{rank}d")
    inputs, outputs = (groups * data.draw(st.integers(1, 2)) for _ in range(2))
    kernel, lengths = per_axis(1, 2), per_axis(3, 4 if rank == 3 else 6)
    check(
        lambda: kind(inputs, outputs, kernel, groups=groups, bias=bias, **options),
        lambda: torch.randn(size, inputs, *lengths),
        curvature=True,
    )


@pytest.mark.slow
@quickly
@given(st.data(), batch_sizes, small, st.integers(1, 2))
def test_convolution_with_more_channels_than_positions(data, size, rank, frames):
    def per_axis(low, high):
        return data.draw(st.tuples(*[st.integers(low, high)] * rank))

    options = {"stride": per_axis(1, 2), "dilation": per_axis(1, 2), "padding": per_axis(0, 1)}
    kernel, lengths = per_axis(1, 2), per_axis(2, 3 if rank < 3 else 2)

    def forward(m, x):
        return m.conv(x.flatten(0, 1)).reshape(len(x), -1)

    check(
        lambda: Net(forward, conv=getattr(nn, f"Conv{rank}d")(2, 24, kernel, **options)),
        lambda: torch.randn(size, frames, 2, *lengths),
        rule="Convolution",
    )


@quickly
@given(st.data(), st.sampled_from(["Max", "Avg", "AdaptiveAvg"]), st.integers(1, 2), small, flags)
@pytest.mark.slow
def test_pooling(data, kind, rank, kernel, ceil_mode):
    options = {"stride": data.draw(small), "padding": data.draw(st.integers(0, kernel // 2))}
    options = {} if kind == "AdaptiveAvg" else {**options, "ceil_mode": ceil_mode}
    lengths = data.draw(st.tuples(*[st.integers(3, 6)] * rank))
    pool = getattr(nn, f"{kind}Pool{rank}d")(kernel, **options)
    check(
        lambda: nn.Sequential(getattr(nn, f"Conv{rank}d")(1, 2, 1), pool),
        lambda: torch.randn(3, 1, *lengths),
        curvature=True,
    )


@pytest.mark.slow
@quickly
@given(
    batch_sizes,
    st.lists(small, max_size=2),
    st.integers(2, 5),
    small,
    st.sampled_from([None, 0, -1]),
)
def test_embedding(size, between, words, width, padding):
    check(
        lambda: nn.Embedding(words, width, padding), lambda: torch.randint(words, (size, *between))
    )


@pytest.mark.slow
@quickly
@given(st.data(), batch_sizes, st.sampled_from(["sum", "mean"]), st.sampled_from([None, 0]), flags)
def test_embedding_bag(data, size, mode, padding, weighted):
    """Bags of unequal lengths, some of them empty."""
    lengths = torch.tensor(data.draw(st.lists(st.integers(0, 3), min_size=size, max_size=size)))
    assume(lengths.sum() > 1)
    inside, starts = torch.arange(3) < lengths[:, None], lengths.cumsum(0) - lengths

    def forward(m, x):
        shares = x[inside] / 7 + 1 if weighted and mode == "sum" else None
        return m.bag(x[inside], starts, shares)

    check(
        lambda: Net(forward, bag=nn.EmbeddingBag(7, 2, mode=mode, padding_idx=padding)),
        lambda: torch.randint(7, (size, 3)),
        rule="EmbeddingBag",
    )


@quickly
@given(batch_sizes, st.sampled_from(["Index", "IndexSelect"]))
def test_indexing(size, rule):
    def forward(m, x):
        return m.table.weight[x - 2] if rule == "Index" else m.table.weight.index_select(0, x[:, 0])

    check(
        lambda: Net(forward, table=nn.Embedding(7, 2)),
        lambda: torch.randint(7, (size, 3)),
        rule=rule,
    )


@pytest.mark.slow
@quickly
@given(
    batch_sizes,
    st.integers(0, 4),
    st.integers(1, 2),
    st.lists(st.integers(2, 4), min_size=1, max_size=2),
)
def test_normalisation(size, kind, groups, lengths):
    channels, rank = 2 * groups, len(lengths)
    layers = [
        lambda: nn.LayerNorm(lengths),
        lambda: nn.RMSNorm(lengths),
        lambda: nn.GroupNorm(groups, channels),
        lambda: getattr(nn, f"InstanceNorm{rank}d")(channels, affine=True),
        lambda: getattr(nn, f"BatchNorm{rank}d")(channels).eval(),
    ]
    check(layers[kind], lambda: torch.randn(size, channels, *lengths))


@pytest.mark.slow
@quickly
@given(
    batch_sizes, st.sampled_from([nn.RNN, nn.GRU, nn.LSTM]), small, st.integers(1, 2), flags, flags
)
def test_recurrent(size, kind, length, layers, bias, bidirectional):
    def make_layer():
        rnn = kind(2, 2, layers, bias=bias, batch_first=True, bidirectional=bidirectional)
        return Net(lambda m, x: m.rnn(x)[0], rnn=rnn)

    check(make_layer, lambda: torch.randn(size, length, 2))


@pytest.mark.slow
@quickly
@given(batch_sizes, st.integers(2, 4), st.integers(1, 2), flags, flags, flags)
def test_attention(size, length, heads, bias, own_widths, need_weights):
    width = 2 if own_widths else 4

    def forward(m, x):
        return m.attention(x, x[..., :width], x[..., -width:], need_weights=need_weights)[0]

    def make_layer():
        options = {"bias": bias, "kdim": width, "vdim": width, "batch_first": True}
        return Net(forward, attention=nn.MultiheadAttention(4, heads, **options))

    check(make_layer, lambda: torch.randn(size, length, 4))
