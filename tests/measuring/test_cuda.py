"""The shared cases on a GPU."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from cockpit import Cockpit
from tests import reference
from tests.harness import assert_close, check_case, cross_entropies
from tests.measuring.cases import CASES

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


@pytest.fixture(autouse=True)
def deterministic():
    with torch.backends.cudnn.flags(enabled=True, deterministic=True, allow_tf32=False):
        yield


@pytest.mark.parametrize(
    "name",
    [
        *("sequential_with_adam", "in_place_residual_block", "batch_norm_in_training", "rms_norm"),
        *("group_norm", "self_attention", "tied_weights", "l2_penalty", "hand_written"),
    ],
)
def test_matches_brute_force_and_leaves_training_alone(name):
    def on_the_gpu():
        case = CASES[name]()
        draw = case.batch
        case.model.cuda()
        case.batch = lambda: tuple(tensor.cuda() for tensor in draw())
        return case

    check_case(on_the_gpu)


@pytest.mark.usefixtures("float32")
def test_float16_with_a_scaler_and_dropout():
    model = nn.Sequential(nn.Linear(8, 32), nn.Dropout(0.2), nn.Tanh(), nn.Linear(32, 3)).cuda()
    scaler = torch.amp.GradScaler("cuda", 2.0**10)
    cockpit = Cockpit(model, None, 1, scaler=scaler, strict=True)
    x, y = torch.randn(16, 8).cuda(), torch.randint(3, (16,)).cuda()
    before = torch.cuda.get_rng_state()
    with torch.autocast("cuda", torch.float16):
        loss = F.cross_entropy(model(x), y)
    after = torch.cuda.get_rng_state()
    with cockpit(0):
        scaler.scale(loss).backward()
    assert torch.equal(torch.cuda.get_rng_state(), after)

    torch.cuda.set_rng_state(before)
    with torch.autocast("cuda", torch.float16):
        losses = cross_entropies(model, x, y)
    gn = reference.sample_gradients(losses, list(model.parameters()))
    expected = reference.first_order(gn, loss.item(), [p.numel() for p in model.parameters()])
    for key in ("mini_batch_loss", "grad_norm", "norm_test"):
        assert_close(cockpit.output[0][key], expected[key], 0.01, key)
