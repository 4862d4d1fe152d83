"""Gradient hooks and custom Functions: their state, and kernels that overwrite their tensors."""

from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from cockpit import Cockpit, CockpitWarning
from cockpit import quantities as q
from tests import reference
from tests.harness import assert_close, assert_identical
from tests.measuring.cases.parts import FusedLosses, Net
from tests.measuring.loops import SIZE, Run, observed
from tests.measuring.test_program_state import assert_right_and_harmless, train

FIRST_ORDER = ("mini_batch_loss", "grad_norm", "norm_test", "inner_product_test", "alpha")


def around(change):
    """`change(model, h)` runs between the layers, and counts in `model.tally`."""
    model = Net(lambda m, x: m.b(change(m, m.a(x).tanh())), a=nn.Linear(4, 5), b=nn.Linear(5, 3))
    model.register_buffer("saliency", torch.zeros(5))
    model.tally = SimpleNamespace(calls=0, kept=[])
    model.counters = (lambda: model.tally.calls, lambda: len(model.tally.kept))
    return model


def _note(m, gradient):
    m.tally.calls += 1
    m.saliency += gradient.detach().abs().sum()


HOOKS = {
    "on an activation": lambda m, h: h.register_hook(lambda g: _note(m, g)),
    "a bound method": lambda m, h: h.register_hook(m.tally.kept.append),
    "on a weight": lambda m, h: m.b.weight.register_hook(lambda g: _note(m, g)),
    "on a layer": lambda m, h: m.b.register_full_backward_hook(lambda *g: _note(m, g[2][0])),
    "on a node": lambda m, h: h.grad_fn.register_prehook(lambda g: _note(m, g[0])),
    "on several": lambda m, h: torch.autograd.graph.register_multi_grad_hook(
        [h], lambda g: _note(m, g[0])
    ),
    "after accumulation": lambda m, h: m.b.bias.register_post_accumulate_grad_hook(
        lambda p: _note(m, p.grad)
    ),
}


@pytest.mark.parametrize("name", HOOKS)
def test_a_hook_that_forward_registers_leaves_no_trace(name):
    def build():
        return around(lambda m, h: (HOOKS[name](m, h), h)[1])

    cockpit, end, _ = train(build, track_interval=1, strict=True)
    assert_identical(end, train(build)[1])
    assert "max_ev" in cockpit.output[2]


def test_hooks_on_saved_tensors_leave_no_trace():
    def offloaded(m, h):
        def pack(tensor):
            m.tally.kept.append(tensor.detach())
            return len(m.tally.kept) - 1

        def unpack(index):
            m.tally.calls += 1
            return m.tally.kept[index]

        with torch.autograd.graph.saved_tensors_hooks(pack, unpack):
            return h.tanh()

    def build():
        return around(offloaded)

    cockpit, end, _ = train(build, track_interval=1, quantities="economy")
    assert_identical(end, train(build)[1])
    assert "norm_test" in cockpit.output[2]


def test_a_hook_that_reverses_the_gradient_is_followed():
    def reverse(_, h):
        h = h.clone()
        h.register_hook(lambda gradient: -0.5 * gradient)
        return h

    def build():
        return around(reverse)

    cockpit, *_ = train(build, track_interval=1, strict=True, quantities="economy")
    truth = train(build, brute_force=True)[2]
    assert_close(cockpit.history.series("norm_test").values, truth, 1e-6, "norm_test")


def test_a_function_that_counts_in_its_class_and_through_its_context():
    def build():
        class Counting(torch.autograd.Function):
            calls = 0

            @staticmethod
            def forward(ctx, h, owner):
                ctx.owner = owner
                return h.clone()

            @staticmethod
            def backward(ctx, gradient):
                Counting.calls += 1
                _note(ctx.owner, gradient)
                return gradient, None

        model = around(lambda m, h: Counting.apply(h, m))
        model.counters += (lambda: Counting.calls,)
        return model

    assert_right_and_harmless(build)


class FusedLoss(torch.autograd.Function):
    """Keeps its gradient in the logits, and scales it there. `.data` is a kernel's write."""

    @staticmethod
    def forward(ctx, logits, y):
        loss = F.cross_entropy(logits, y)
        logits.data.copy_((logits.softmax(1) - F.one_hot(y, 3)) / len(y))
        ctx.save_for_backward(logits.detach())
        return loss

    @staticmethod
    def backward(ctx, seed):
        (gradient,) = ctx.saved_tensors
        gradient.data.mul_(seed.data)
        return gradient, None


def fused_in_halves(model, optimizer, block, x, y):
    optimizer.zero_grad()
    for half in (slice(SIZE // 2), slice(SIZE // 2, None)):
        with block(last=half.stop is None):
            (FusedLoss.apply(model(x[half]), y[half]) / 2).backward()
    optimizer.step()


def test_a_fused_loss_that_scales_its_saved_gradient():
    observed(fused_in_halves, quantities="economy").check(keys=FIRST_ORDER[:-1])


def test_a_fused_loss_has_no_curvature():
    with pytest.warns(CockpitWarning, match="no second derivative"):
        run = observed(fused_in_halves, quantities=[q.HessMaxEV], strict=False)
    assert "max_ev" not in run.cockpit.output.get(0, {})


def test_a_fused_loss_for_each_sample_has_none_either():
    def take_step(model, optimizer, block, x, y):
        with block():
            FusedLosses.apply(model(x), y).mean().backward()

    with pytest.warns(CockpitWarning, match="no second derivative"):
        run = observed(take_step, quantities=[q.HessTrace], strict=False)
    assert "trace" not in run.cockpit.output.get(0, {})


class FusedGate(torch.autograd.Function):
    """Writes its results over what it saved, and over the incoming gradient."""

    @staticmethod
    def forward(ctx, a, b):
        ctx.save_for_backward(a, b)
        return a * b

    @staticmethod
    def backward(ctx, gradient):
        a, b = (tensor.data for tensor in ctx.saved_tensors)
        by_a = gradient.data * b
        b.copy_(gradient.data * a)
        return a.copy_(by_a), b


def gated(multiply):
    def forward(m, x):
        return m.out(multiply(m.gate(x), m.up(x)))

    return Net(forward, gate=nn.Linear(4, 5), up=nn.Linear(4, 5), out=nn.Linear(5, 3))


def test_a_kernel_that_overwrites_what_it_saved():
    fused = observed(build=lambda: gated(FusedGate.apply), quantities="economy").cockpit
    plain = Run(build=lambda: gated(torch.mul))
    for step in range(2):
        expected = plain.expected(step)
        for key in FIRST_ORDER:
            assert_close(fused.output[step][key], expected[key], 1e-6, key)


def test_a_kernel_that_cuts_the_graph_of_its_gradient_has_its_curvature_from_differences():
    fused, plain = (
        observed(build=lambda f=f: gated(f), quantities=[q.BatchSharpness]).cockpit
        for f in (lambda a, b: FusedGate.apply(a, b), torch.mul)
    )
    assert fused.output[0]["batch_sharpness"] == pytest.approx(plain.output[0]["batch_sharpness"])
    assert fused.notes[0]["batch_sharpness"] == {"method": ["estimate"]}


def test_it_has_none_where_the_program_holds_its_apply_under_another_name():
    with pytest.warns(CockpitWarning, match="no second derivative"):
        run = observed(build=lambda: gated(FusedGate.apply), quantities=[q.HessMaxEV], strict=False)
    assert "max_ev" not in run.cockpit.output.get(0, {})


class FusedHead(torch.autograd.Function):
    """The last layer and the loss in one, with both gradients from the forward pass."""

    @staticmethod
    def forward(ctx, h, weight, y):
        logits = h @ weight.T
        errors = (logits.softmax(1) - F.one_hot(y, 3)) / len(y)
        ctx.save_for_backward(errors @ weight, errors.T @ h)
        return F.cross_entropy(logits, y)

    @staticmethod
    def backward(ctx, seed):
        return *(gradient * seed for gradient in ctx.saved_tensors), None


def test_a_fused_last_layer_gives_no_wrong_per_sample_value():
    def take_step(model, optimizer, block, x, y):
        optimizer.zero_grad()
        with block():
            FusedHead.apply(model[0](x).tanh(), model[2].weight, y).backward()
        optimizer.step()

    with pytest.warns(CockpitWarning, match="hides each sample's part"):
        run = observed(take_step, quantities="economy", strict=False)
    assert "norm_test" not in run.cockpit.output[0]
    options = {"quantities": "economy", "parameters": "0"}
    assert "norm_test" in observed(take_step, **options).cockpit.output[0]


class GateInPlace(torch.autograd.Function):
    """As Liger's SwiGLU: its results are what it saved, and so seem to have a graph."""

    @staticmethod
    def forward(ctx, a, b):
        ctx.save_for_backward(a, b)
        return a.tanh() * b

    @staticmethod
    def backward(ctx, seed):
        a, b = ctx.saved_tensors
        with torch.no_grad():
            by_a, by_b = seed * b / a.cosh() ** 2, seed * a.tanh()
        a.data.copy_(by_a)
        b.data.copy_(by_b)
        return a.view(a.shape), b


class GateOnViews(torch.autograd.Function):
    """What it saves has lost its graph, though it says that it requires a gradient."""

    @staticmethod
    def forward(ctx, a, b):
        ctx.save_for_backward(a.view(-1, 6), b.view(-1, 6))
        return a * b

    @staticmethod
    def backward(ctx, seed):
        a, b = ctx.saved_tensors
        return seed * b, seed * a


class RollInPlace(torch.autograd.Function):
    """As Liger's rotary embedding: it overwrites a copy of the gradient that it was given."""

    @staticmethod
    def forward(ctx, x):
        return x.roll(1, 1)

    @staticmethod
    def backward(ctx, seed):
        turned = seed.T.contiguous()
        turned.data.copy_(turned.detach().roll(-1, 0))
        return turned.T


@pytest.mark.parametrize(
    ("fused", "plain"),
    [
        (lambda a, b: GateInPlace.apply(a, b), lambda a, b: a.tanh() * b),
        (lambda a, b: GateOnViews.apply(a, b), torch.mul),
        (lambda a, b: RollInPlace.apply(a * b), lambda a, b: (a * b).roll(1, 1)),
    ],
    ids=["what it saved", "views", "its gradient"],
)
def test_a_kernel_whose_graph_only_seems_whole_has_its_curvature_from_differences(fused, plain):
    layers = {"a": nn.Linear(4, 6), "b": nn.Linear(4, 6), "out": nn.Linear(6, 3)}
    model = Net(lambda m, x, mix: m.out(mix(m.a(x), m.b(x))), **layers)
    x, y = torch.randn(8, 4), torch.randint(3, (8,))
    parameters = list(model.parameters())
    expected = reference.sharpness(lambda: F.cross_entropy(model(x, plain), y), parameters)
    cockpit = Cockpit(model, None, 1, quantities=[q.BatchSharpness], strict=True)
    loss = F.cross_entropy(model(x, fused), y)
    with cockpit(0):
        loss.backward()
    assert cockpit.output[0]["batch_sharpness"] == pytest.approx(expected, rel=1e-5)
    assert cockpit.notes[0]["batch_sharpness"] == {"method": ["estimate"]}
