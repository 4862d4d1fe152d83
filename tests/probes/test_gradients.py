import math

import pytest
import torch
from torch import nn

from cockpit import probes
from tests.probes.samples import Apply, InAList, TwoTowers, two_towers_batch


def statuses(report):
    return {name: layer.status for name, layer in report.items()}


@pytest.mark.filterwarnings("ignore:Complex modules")
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.complex64])
def test_the_numbers_equal_the_brute_force(dtype):
    model = nn.Sequential(nn.Linear(5, 4), nn.Linear(4, 3)).to(dtype)
    for parameter in model.parameters():
        parameter.grad = 3e3 * torch.randn_like(parameter) * (torch.rand(parameter.shape) < 0.7)
    found = probes.gradients(model)
    for name, layer in model.named_children():
        gradient = [abs(v) for p in layer.parameters() for v in p.grad.flatten().tolist()]
        weights = [abs(v) for p in layer.parameters() for v in p.flatten().tolist()]
        norm, row = math.hypot(*gradient), found[name]
        expected = (norm, norm / len(gradient) ** 0.5, max(gradient), norm / math.hypot(*weights))
        assert (row.norm, row.rms, row.largest, row.ratio) == pytest.approx(expected, rel=1e-12)
        assert (row.zeros, row.count) == (gradient.count(0), len(gradient))


def test_each_status():
    values = {"ok": 0.1, "zero": 0, "vanishing": 1e-9, "exploding": 1e4, "non-finite": math.inf}
    model = nn.ModuleDict({name: nn.Linear(2, 2) for name in [*values, "missing", "frozen"]})
    for name, value in values.items():
        for parameter in model[name].parameters():
            parameter.grad = torch.full_like(parameter, value)
    model["frozen"].requires_grad_(False)
    model["no values"] = nn.Linear(2, 2, device="meta")
    found = probes.gradients(model)
    assert statuses(found) == {name: name for name in model}
    assert repr(found).endswith("Total norm inf; 5 of 8 layers to look at.")


def test_a_bias_without_gradient_does_not_hide_behind_its_weight():
    layer = nn.Linear(2, 2)
    layer.weight.sum().backward()
    assert "missing (bias)" in repr(probes.gradients(layer))


def test_with_a_batch_it_takes_the_gradients_that_backward_would():
    model, batch, labels = TwoTowers(), two_towers_batch(), torch.ones(6)
    found = probes.gradients(model, batch, labels=labels)
    assert "No parameter has a gradient" in repr(probes.gradients(model))
    model(batch, labels=labels)["loss"].backward()
    assert found.ok and found == probes.gradients(model)
    with pytest.raises(ValueError, match="pass loss="):
        probes.gradients(model, batch)


def test_a_detached_layer_and_layers_in_a_list():
    model = nn.Sequential(nn.Linear(3, 3), Apply(torch.detach), nn.Linear(3, 1))
    x = torch.randn(4, 3)
    assert statuses(probes.gradients(model, x, loss=torch.sum)) == {"0": "missing", "2": "ok"}
    assert list(probes.gradients(InAList(), x, loss=torch.sum)) == [
        "head",
        "blocks[0]",
        "blocks[1]",
    ]


def test_sparse_gradients_and_tied_weights():
    model = nn.Sequential(nn.Embedding(10, 2, sparse=True), nn.Embedding(10, 2))
    model[1].weight = model[0].weight
    model[0](torch.tensor([1, 1, 2])).sum().backward()
    found = probes.gradients(model)
    assert (list(found), found["0"].zeros, found.norm) == (["0"], 16, pytest.approx(10**0.5))


def test_nothing_to_measure():
    assert repr(probes.gradients(nn.ReLU())) == "The model has no parameters."
    lazy = probes.gradients(nn.LazyLinear(2))
    assert (statuses(lazy), lazy.norm) == ({"": "no values"}, None)
