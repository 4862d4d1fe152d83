"""Several optimizers on one model, and several modules as one model."""

import copy

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from cockpit import Cockpit
from cockpit import quantities as q
from tests import reference
from tests.harness import assert_close, cross_entropies
from tests.measuring.loops import network, observed


class Both(list):
    def zero_grad(self):
        for optimizer in self:
            optimizer.zero_grad()

    def step(self):
        for optimizer in self:
            optimizer.step()


def muon_and_adamw(parameters):
    parameters = list(parameters)
    matrices, others = ([p for p in parameters if (p.ndim == 2) == is_2d] for is_2d in (1, 0))
    return Both([torch.optim.Muon(matrices, 0.02), torch.optim.AdamW(others, 0.003)])


def test_two_optimizers_give_right_values_both_rates_and_no_finding():
    run = observed(optimizer=muon_and_adamw, steps=range(6))
    run.check(keys={"alpha", "update_size", "grad_norm", "norm_test", "trace"})
    vitals = run.cockpit.history.vitals
    assert set(vitals["learning_rate"].values) == {0.02}
    assert set(vitals["learning_rate_1"].values) == {0.003}
    assert not run.cockpit.diagnose()


def test_the_stability_limit_is_each_optimizers_own():
    def two_rates(parameters):
        *first, last, bias = parameters
        return Both([torch.optim.SGD(first, 0.4), torch.optim.SGD([last, bias], 0.1)])

    run = observed(optimizer=two_rates, quantities=[q.Stability(tolerance=1e-6)])
    model, x, y = run.moments[1]
    parameters = list(model.parameters())
    hessian = reference.dense_hessian(lambda: cross_entropies(model, x, y).mean(), parameters)
    roots = np.repeat([0.4 / 2, 0.1 / 2], [4 * 6 + 6, 6 * 3 + 3]) ** 0.5
    expected = np.linalg.eigvalsh(roots[:, None] * hessian * roots)[-1]
    assert run.cockpit.output[1]["stability"] == pytest.approx(expected, rel=1e-5)


def test_a_list_with_something_else_in_it_is_refused():
    model = network()
    with pytest.raises(TypeError, match="or a list of them, got 'adam'"):
        Cockpit(model, optimizer=[torch.optim.SGD(model.parameters()), "adam"])


@pytest.mark.parametrize("lossfunc", [[], [nn.CrossEntropyLoss()], [F.cross_entropy]])
def test_a_module_that_learns_is_a_part_of_the_model_and_no_loss(lossfunc):
    torch.manual_seed(0)
    first, second = network(), nn.Linear(3, 3)
    whole = copy.deepcopy(nn.Sequential(first, second)).double()
    quantities = [q.GradNorm, q.NormTest]
    cockpit = Cockpit([first, second, *lossfunc], None, 1, quantities=quantities, strict=True)
    x, y = torch.randn(8, 4), torch.randint(3, (8,))
    loss = (*lossfunc, F.cross_entropy)[0](second(first(x)), y)
    with cockpit(0):
        loss.backward()
    cockpit.close()
    names = [tensor["name"] for tensor in cockpit.history.meta["parameters"]]
    assert (names[0], names[-1]) == ("Sequential.0.weight", "Linear.bias")
    each, parameters = cross_entropies(whole, x.double(), y), list(whole.parameters())
    gradients = reference.sample_gradients(each, parameters)
    expected = reference.first_order(gradients, each.mean().item(), [p.numel() for p in parameters])
    for key in "grad_norm", "norm_test":
        assert_close(cockpit.output[0][key], expected[key], 1e-5, key)


def test_a_state_from_when_such_a_module_counted_as_the_loss_loads():
    model = network()
    alone = Cockpit(model)
    with alone(0):
        model(torch.randn(2, 4)).sum().backward()
    both = Cockpit([model, nn.Linear(3, 1)])
    both.load_state_dict(alone.state_dict())
    assert torch.equal(both.state_dict()["initial_parameters"]["Sequential.0.bias"], model[0].bias)
