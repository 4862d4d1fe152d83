"""Following the advice of a skip gives the right value, also without a `with` block to edit."""

import os

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from cockpit import Cockpit, CockpitWarning
from cockpit import quantities as q
from tests import reference
from tests.harness import assert_close
from tests.measuring.cases.parts import FusedLosses, Net, mlp


def measured(model, loss_of, quantity=q.NormTest, **options):
    cockpit = Cockpit(model, None, 1, quantities=[quantity], diagnosis=False, **options)
    with cockpit(0):
        loss_of().backward()
    cockpit.close()
    return cockpit.output.get(0, {}).get(quantity.key)


def assert_right(value, losses, model):
    gn = reference.sample_gradients(losses, list(model.parameters()))
    assert_close(value, reference.first_order(gn, 1.0, [gn.shape[1]])["norm_test"], 1e-6, "norm")


def test_one_call_for_each_batch():
    net, batches = mlp(), (torch.randn(5, 4), torch.randn(7, 4))
    model = Net(lambda m, *xs: [m.net(x) for x in xs], net=net)
    with pytest.warns(CockpitWarning, match="call the model once for each batch"):
        assert measured(model, lambda: torch.cat(model(*batches)).square().mean()) is None
    value = measured(model, lambda: torch.cat([model(x)[0] for x in batches]).square().mean())
    assert_right(value, net(torch.cat(batches)).square().mean(1), model)


def test_a_hook_on_a_gradient_in_forward():
    def doubled(h):
        h.register_hook(lambda gradient: 2 * gradient)
        return h

    net, x = mlp(), torch.randn(5, 4)
    with pytest.warns(CockpitWarning, match="register such hooks in `forward`"):
        assert measured(net, lambda: doubled(net(x)).square().mean()) is None
    model = Net(lambda m, x: doubled(m.net(x)), net=net)
    assert_right(measured(model, lambda: model(x).square().mean()), net(x).square().mean(1), net)


def test_randomness_from_pytorchs_generator():
    def noisy(draw):
        return Net(lambda m, x: m.net(x + draw()), net=net)

    net, x = mlp(), torch.randn(5, 4)
    model = noisy(lambda: int.from_bytes(os.urandom(4), "big") / 2**30)
    with pytest.warns(CockpitWarning, match="draw from PyTorch's generator"):
        assert measured(model, lambda: model(x).square().mean()) is None
    model, state = noisy(lambda: torch.rand(())), torch.get_rng_state()
    value = measured(model, lambda: model(x).square().mean())
    torch.set_rng_state(state)
    assert_right(value, model(x).square().mean(1), net)


def test_a_fused_loss_in_forward():
    net, x, y = mlp(), torch.randn(5, 4), torch.randint(3, (5,))
    with pytest.warns(CockpitWarning, match="apply that Function in the model's `forward`"):
        assert measured(net, lambda: FusedLosses.apply(net(x), y).mean(), q.BatchSharpness) is None
    model = Net(lambda m, x, y: FusedLosses.apply(m.net(x), y).mean(), net=net)
    value = measured(model, lambda: model(x, y), q.BatchSharpness)
    parameters = list(net.parameters())
    hessian = reference.dense_hessian(lambda: F.cross_entropy(net(x), y), parameters)
    g = reference.flat(reference.gradient(F.cross_entropy(net(x), y), parameters))
    assert value == pytest.approx(g @ hessian @ g / (g @ g), rel=1e-6)


@pytest.mark.slow
def test_the_model_compiled_alone():
    net, x = nn.Sequential(mlp()), torch.randn(5, 4)
    with_the_loss = torch.compile(lambda out: out.square().mean(), backend="aot_eager")
    with pytest.warns(CockpitWarning, match="compile the model alone"):
        assert measured(net, lambda: with_the_loss(net(x))) is None
    model = torch.compile(net, backend="aot_eager")
    assert_right(measured(model, lambda: model(x).square().mean()), net(x).square().mean(1), net)
