import pytest
import torch
from torch import nn

from cockpit import probes
from tests.probes.samples import Apply, InAList, TwoTowers, odd_tensors, two_towers_batch


def cnn(features=4 * 6 * 6):
    return nn.Sequential(nn.Conv2d(1, 4, 3), nn.Sequential(nn.Flatten(), nn.Linear(features, 10)))


def test_the_table_follows_the_calls():
    assert repr(probes.shapes(cnn(), torch.ones(2, 1, 8, 8))).splitlines() == [
        "module   type        input                output               parameters",
        "(model)  Sequential  float32[2, 1, 8, 8]  float32[2, 10]            1,490",
        "  0      Conv2d      float32[2, 1, 8, 8]  float32[2, 4, 6, 6]          40",
        "  1      Sequential  float32[2, 4, 6, 6]  float32[2, 10]            1,450",
        "    0    Flatten     float32[2, 4, 6, 6]  float32[2, 144]",
        "    1    Linear      float32[2, 144]      float32[2, 10]            1,450",
    ]


def test_a_mismatch_is_pinned_on_its_layer():
    found = probes.shapes(cnn(features=100), torch.ones(2, 1, 8, 8))
    assert not found.ok
    assert (found.failed.name, found.failed.inputs[0].shape) == ("1.1", (2, 144))
    assert found["0"].outputs[0].shape == (2, 4, 6, 6)
    assert "1.1 raised RuntimeError: mat1 and mat2" in repr(found)


def test_an_error_that_the_model_catches_does_not_shift_the_rows():
    class Forgiving(nn.Module):
        def __init__(self):
            super().__init__()
            self.wide, self.narrow = nn.Linear(9, 2), nn.Linear(3, 4)

        def forward(self, x):
            try:
                return self.wide(x)
            except RuntimeError:
                return self.narrow(x).sum()

    found = probes.shapes(Forgiving(), torch.ones(1, 3))
    assert found.ok and found["wide"].outputs is None
    assert (found[""].outputs[0].shape, found["narrow"].depth) == ((), 1)


def test_dicts_tuples_and_keywords():
    root = probes.shapes(TwoTowers(), two_towers_batch(), labels=torch.ones(6))[""]
    assert repr(root.inputs) == "[ids=int64[6, 3], pixels=float32[6, 5], labels=float32[6]]"
    assert [(one.path, one.shape) for one in root.outputs] == [
        ("loss", ()),
        ("towers[0]", (6, 4)),
        ("towers[1]", (6, 4)),
    ]


def test_a_layer_that_runs_twice_and_layers_in_a_list():
    layer = nn.Linear(3, 3)
    twice = probes.shapes(nn.Sequential(layer, layer), torch.ones(1, 3))
    assert [(call.name, call.parameters) for call in twice.calls] == [
        ("", 12),
        ("0", 12),
        ("0", 12),
    ]
    listed = probes.shapes(InAList(), torch.ones(2, 3))
    assert [call.name for call in listed.calls] == ["", "blocks[0]", "blocks[1]", "head"]


def test_a_meta_model_needs_no_memory():
    with torch.device("meta"):
        found = probes.shapes(nn.Linear(10**6, 10**6), torch.ones(8, 10**6))
    assert (found[""].outputs[0].shape, found[""].parameters) == ((8, 10**6), 10**12 + 10**6)


def test_a_lazy_layer_has_the_parameters_that_it_would_get():
    assert probes.shapes(nn.Sequential(nn.LazyLinear(4)), torch.ones(2, 7))["0"].parameters == 32


@pytest.mark.parametrize("kind", odd_tensors())
def test_every_kind_of_tensor_passes(kind):
    tensor = odd_tensors()[kind]
    (call,) = probes.shapes(Apply(lambda x: x), tensor).calls
    assert (
        call.inputs[0].shape
        == call.outputs[0].shape
        == ((2, None, 3) if tensor.is_nested else tensor.shape)
    )


def test_what_is_no_model_or_was_not_called():
    with pytest.raises(TypeError, match="Module, got Tensor"):
        probes.shapes(torch.ones(1), nn.Linear(1, 1))
    with pytest.raises(KeyError, match="no module 'typo'"):
        probes.shapes(nn.Linear(1, 1), torch.ones(1))["typo"]
