import pytest
import torch
from torch import nn

from cockpit import probes
from tests.probes.samples import InAList, TwoTowers, odd_tensors, two_towers_batch


def strays(report):
    return [(one.role, one.name) for one in report.strays]


def test_all_on_one_device():
    found = probes.devices(TwoTowers(), two_towers_batch(), labels=torch.ones(6))
    assert found.ok and repr(found) == "All on cpu: 6 tensors (parameter, batch)."


def test_a_part_of_the_batch_was_not_moved():
    batch = two_towers_batch()
    batch["ids"] = batch["ids"].to("meta")
    found = probes.devices(
        TwoTowers().to("meta"), batch, labels=torch.ones(6), scale=torch.tensor(2)
    )
    assert strays(found) == [("batch", "input.pixels"), ("batch", "labels")]
    assert "2 tensors not on meta" in repr(found) and "x = x.to(device)" in repr(found)


def test_what_model_to_leaves_behind():
    model = InAList()
    model.mask = torch.ones(3)
    found = probes.devices(model.to("meta"))
    assert strays(found)[:2] == [("attribute", "mask"), ("unregistered", "blocks[0].weight")]
    assert "register_buffer" in repr(found) and "ModuleList" in repr(found)


def test_the_optimizers_state_was_made_before_the_move():
    model = nn.Linear(2, 2, bias=False, device="meta")
    optimizer = torch.optim.SGD(model.parameters())
    optimizer.state[model.weight] = {"step": torch.tensor(1.0), "exp_avg": torch.zeros(2, 2)}
    assert strays(probes.devices(model, optimizer=optimizer)) == [("optimizer", "weight.exp_avg")]


def test_every_kind_of_tensor():
    assert strays(probes.devices(nn.LazyLinear(2), **odd_tensors())) == [("batch", "meta")]
    assert repr(probes.devices(nn.ReLU())) == "There is no tensor to place."
    with pytest.raises(TypeError, match="optimizer="):
        probes.devices(nn.ReLU(), optimizer="adam")
