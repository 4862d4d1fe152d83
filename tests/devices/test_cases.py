"""The brute-force cases on the simulated device."""

import pytest
import torch

from tests.devices.placing import CasesOnTheDevice
from tests.devices.simulator import NAME
from tests.harness import check_case, engines_of, first_order_quantities, train
from tests.measuring.cases import CASES

FAST = ("cnn_with_dropout", "rms_norm", "time_first")
ON_MPS = (
    "cnn_with_dropout",
    "rms_norm",
    "self_attention",
    "tied_weights",
    "batch_norm_in_training",
)
WITH_THE_DEFAULT_DEVICE = ("tied_weights", "l2_penalty", "hand_written", "siamese")
# The device has no sparse tensors.
LEFT_OUT = ("sparse_embedding",)


def marked(names, fast=()):
    return [name if name in fast else pytest.param(name, marks=pytest.mark.slow) for name in names]


def pooling_with_indices(model):
    """Brute force needs a second derivative too."""
    for layer in model.modules():
        if isinstance(layer, torch.nn.MaxPool2d):
            layer.return_indices = True
            layer.register_forward_hook(lambda _layer, _args, result: result[0])
    return model


@pytest.mark.simulated
@pytest.mark.parametrize("name", marked([name for name in CASES if name not in LEFT_OUT], FAST))
def test_matches_brute_force_and_leaves_training_alone(name):
    torch.set_default_dtype(torch.float64)
    with CasesOnTheDevice():
        check_case(CASES[name], briefly=True)


@pytest.mark.simulated
@pytest.mark.parametrize("name", marked(WITH_THE_DEFAULT_DEVICE, ["l2_penalty"]))
def test_all_of_curvature_too_under_set_default_device(name):
    torch.set_default_dtype(torch.float64)
    with torch.device(NAME):
        check_case(CASES[name])


@pytest.mark.simulated(like="mps")
@pytest.mark.parametrize("name", marked(ON_MPS, ["cnn_with_dropout"]))
def test_without_float64_and_with_the_operators_of_mps(name):
    def in_float32():
        case = CASES[name]()
        case.tolerance, case.plain = 2e-3, pooling_with_indices
        return case

    with CasesOnTheDevice():
        check_case(in_float32, briefly=True)


@pytest.mark.simulated(like="mps")
@pytest.mark.parametrize("operation", ["Linear", "FusedRmsNorm"])
def test_a_devices_own_operators_have_rules(operation):
    with CasesOnTheDevice():
        cockpit = train(CASES["rms_norm"], 1, quantities=first_order_quantities(), strict=True)[1]
    assert f"the rule for {operation}" in cockpit.explain()
    assert "generic" not in cockpit.explain()
    assert set(engines_of(cockpit).values()) == {"layers"}
