import math

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

from cockpit import probes
from tests.probes.samples import Apply, TwoTowers, odd_tensors, two_towers_batch


@pytest.fixture
def x():
    torch.manual_seed(0)
    return torch.randn(8, 4)


def around(function):
    return nn.Sequential(nn.Linear(4, 8), Apply(function), nn.Linear(8, 2))


def gist(origin):
    return origin.kind, origin.stage, origin.module, origin.operation


def through_a_view(h):
    h = h.clone()
    h[:, :4].log_()
    return h


def into_fresh_memory(h):
    out = torch.empty_like(h)
    out[:4], out[4:] = h[:4], h[4:].log()
    return out


class BadBackward(torch.autograd.Function):
    @staticmethod
    def forward(ctx, h):
        return h.clone()

    @staticmethod
    def backward(ctx, gradient):
        return gradient / 0


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (torch.log, ("NaN", "forward", "1", "log")),
        (lambda h: h.relu().log(), ("Inf", "forward", "1", "log")),
        (lambda h: (1e3 * h).exp(), ("Inf", "forward", "1", "exp")),
        (lambda h: h.sqrt_(), ("NaN", "forward", "1", "sqrt")),
        (through_a_view, ("NaN", "forward", "1", "log")),
        (into_fresh_memory, ("NaN", "forward", "1", "log")),
        (lambda h: checkpoint(torch.log, h, use_reentrant=True), ("NaN", "forward", "1", "log")),
        (lambda h: torch.where(h > 0, h.sqrt(), 0), ("NaN", "backward", "1", "SqrtBackward0")),
        (lambda h: (h - h.detach()).sqrt(), ("Inf", "backward", "1", "SqrtBackward0")),
        (BadBackward.apply, ("Inf", "backward", "1", "BadBackwardBackward")),
    ],
)
def test_the_module_and_the_operation_are_named(x, function, expected):
    assert gist(probes.find_nan(around(function), x).origin) == expected


def test_the_report_shows_the_line_and_what_went_in(x):
    def root(h):
        return h.sqrt_()

    model = around(root)
    found = probes.find_nan(model, x)
    assert found.origin.line == f"{__file__}:{root.__code__.co_firstlineno + 1}: return h.sqrt_()"
    assert found.origin.operands[0].min == model[0](x).min().item() < 0
    assert repr(found).splitlines()[:2] == [
        "Not finite: the output.",
        "NaN arises in module 1, in the forward pass of sqrt:",
    ]


def test_the_backward_pass_points_to_the_line_that_made_the_node(x):
    def guarded(h):
        root = h.sqrt()
        return torch.where(h > 0, root, 0)

    found = probes.find_nan(around(guarded), x)
    assert found.origin.line.endswith("root = h.sqrt()")
    assert found.subject.startswith("the gradient of 0.")


def test_a_mask_is_no_fault_and_hides_none(x):
    def attend(h):
        return h.masked_fill(torch.ones(8, 8).triu(1).bool(), -math.inf).softmax(1)

    assert probes.find_nan(around(attend), x).ok
    assert (
        probes.find_nan(around(attend).append(Apply(lambda h: (-h.abs()).log())), x).origin.module
        == "3"
    )


@pytest.mark.parametrize("given", [False, True])
def test_a_row_that_is_masked_whole_is_blamed_on_the_softmax(x, given):
    mask = torch.full((8, 8), -math.inf).triu()

    def attend(h):
        return (h + mask if given else h.masked_fill(mask.isinf(), -math.inf)).softmax(1)

    found = probes.find_nan(around(attend), x)
    assert [origin.kind for origin in found.trail] == ["Inf", "NaN"]
    assert gist(found.origin) == ("NaN", "forward", "1", "softmax")


def test_what_was_there_before_is_named(x):
    model, bad = around(torch.tanh), x.clone()
    bad[3, 1] = math.nan
    assert gist(probes.find_nan(model, bad).origin) == ("NaN", "input", None, "input")
    found = probes.find_nan(model, x, loss=lambda output: F.mse_loss(output, bad[:, :2]))
    assert "NaN is already in a tensor that the loss takes from elsewhere" in repr(found)
    model[2].bias.data[0] = math.inf
    assert gist(probes.find_nan(model, x).origin) == ("Inf", "parameter", "2", "2.bias")


def test_a_fault_in_the_loss(x):
    found = probes.find_nan(
        around(torch.tanh), x, loss=lambda output: (0 * output).sigmoid().sub(1).log().mean()
    )
    assert (found.subject, gist(found.origin)) == ("the loss", ("NaN", "forward", None, "log"))


@pytest.mark.parametrize(
    "loss",
    [
        lambda output: F.binary_cross_entropy(output.sigmoid(), torch.ones(8, 2)),
        lambda output: torch.distributions.Normal(output, 1, validate_args=True).entropy().sum(),
    ],
)
def test_code_that_refuses_the_nan_does_not_hide_its_origin(x, loss):
    found = probes.find_nan(around(torch.log), x, loss=loss)
    assert gist(found.origin) == ("NaN", "forward", "1", "log") and "Error: " in found.subject


def test_an_error_without_a_nan_passes_through(x):
    with pytest.raises(RuntimeError, match="mat1 and mat2"):
        probes.find_nan(around(torch.tanh), x.T)


def test_keywords_and_a_model_with_a_loss_of_its_own():
    batch, labels = two_towers_batch(), torch.ones(6)
    assert (
        repr(probes.find_nan(TwoTowers(), batch, labels=labels))
        == "No NaN or Inf in the loss or its gradients."
    )
    assert probes.find_nan(TwoTowers(), batch, labels=labels / 0).origin.operation == "labels"
    batch["pixels"][0, 0] = math.nan
    assert probes.find_nan(TwoTowers(), batch).origin.operation == "input.pixels"


def test_an_overflow_that_only_autocast_has(x):
    model = around(lambda h: 1e6 * h)
    assert probes.find_nan(model, x).ok
    with torch.autocast("cpu", torch.float16):
        assert gist(probes.find_nan(model, x).origin) == ("Inf", "forward", "1", "mul")


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_the_backward_pass_runs_where_gradients_are_off(x, mode):
    model = around(lambda h: torch.where(h > 0, h.sqrt(), 0))
    with mode():
        assert probes.find_nan(model, x + 0).origin.stage == "backward"


def test_pytorchs_own_transformer_and_lstm_are_clean():
    x, mask = torch.randn(5, 2, 8), nn.Transformer.generate_square_subsequent_mask(5)
    assert probes.find_nan(nn.TransformerEncoderLayer(8, 2, 16), x, src_mask=mask).ok
    assert probes.find_nan(nn.LSTM(8, 4), x).ok


@pytest.mark.parametrize("kind", odd_tensors())
def test_every_kind_of_tensor_passes(kind):
    assert probes.find_nan(Apply(lambda x: x.clone()), odd_tensors()[kind]).ok


def test_sparse_and_complex_gradients():
    sparse = nn.Sequential(nn.Embedding(5, 2, sparse=True), Apply(lambda h: (0 * h).sqrt()))
    assert probes.find_nan(sparse, torch.arange(3)).origin.operation == "SqrtBackward0"
    waves = nn.Sequential(nn.Linear(2, 2, dtype=torch.complex64), Apply(lambda h: h / (0 * h)))
    assert probes.find_nan(waves[:1], torch.ones(1, 2) * 1j).ok
    assert probes.find_nan(waves, torch.ones(1, 2) * 1j).origin.module == "1"


@pytest.mark.parametrize(
    ("loss", "cause"),
    [
        (nn.MSELoss(), "output alone"),
        (torch.ones(()), "output alone"),
        (torch.abs, r"shape \[8, 2\]"),
    ],
)
def test_a_wrong_loss_is_refused(x, loss, cause):
    with pytest.raises(TypeError, match=cause):
        probes.find_nan(around(torch.tanh), x, loss=loss)
