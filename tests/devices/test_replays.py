"""What a replay may differ in on an accelerator, and what it leaves of the device's state."""

import io

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils._pytree import tree_map_only
from torch.utils.checkpoint import checkpoint

from cockpit import Cockpit, CockpitWarning
from cockpit import quantities as q
from cockpit.capture import recompute
from cockpit.threads import replaced
from tests import reference
from tests.devices.programs import take_step
from tests.devices.simulator import DEVICE, NAME, aten
from tests.harness import random_state, rewind
from tests.measuring.cases.parts import Net, mlp

pytestmark = pytest.mark.simulated
LOSSES = {
    "cross-entropy": F.cross_entropy,
    "L1": lambda out, y: F.l1_loss(out, F.one_hot(y, 3).float()),
    "label smoothing": lambda out, y: F.cross_entropy(out, y, label_smoothing=0.1),
    "soft labels": lambda out, y: F.cross_entropy(out, F.one_hot(y, 3) * 0.7 + 0.1),
}


def batch(*shape):
    return torch.randn(*shape, device=NAME), torch.randint(3, shape[:1], device=NAME)


def measured(model, loss, x, y, quantity=q.BatchSharpness):
    cockpit = Cockpit(model, None, 1, quantities=[quantity], diagnosis=False)
    value = loss(model(x), y)
    with cockpit(0):
        value.backward()
    cockpit.close()
    return cockpit.output.get(0, {}).get(quantity.key), cockpit.notes.get(0, {}).get(quantity.key)


def sharpness_by_differences(model, loss, x, y, state):
    """From the fused kernel's own gradients, under the same masks."""
    parameters, step = list(model.parameters()), 4e-3
    start = nn.utils.parameters_to_vector(parameters).detach()

    def gradient(shift):
        nn.utils.vector_to_parameters(start + shift, parameters)
        rewind(state)
        return reference.flat(reference.gradient(loss(model(x), y), parameters))

    along = gradient(0)
    along /= (along @ along) ** 0.5
    shift = torch.from_numpy(step * along).to(start)
    return along @ (gradient(shift) - gradient(-shift)) / (2 * step)


def attending(attend=None, checkpointed=False, **options):
    def mix(m, x):
        heads = m.joined(x).unflatten(-1, (3, 2, 2)).permute(2, 0, 3, 1, 4)
        return (attend or F.scaled_dot_product_attention)(*heads, dropout_p=0.4, **options)

    def forward(m, x):
        mixed = checkpoint(m.mix, x, use_reentrant=False) if checkpointed else m.mix(x)
        return m.out(F.dropout(m.squash(mixed.flatten(1)), 0.2))

    mixer = Net(mix, joined=nn.Linear(4, 12))
    return Net(forward, mix=mixer, squash=nn.Tanh(), out=nn.Linear(20, 3)).to(NAME)


def check_curvature(model, loss=F.cross_entropy):
    x, y = batch(6, 5, 4)
    state = random_state()
    value, note = measured(model, loss, x, y)
    assert note is None
    assert value == pytest.approx(sharpness_by_differences(model, loss, x, y, state), rel=2e-3)


@pytest.mark.parametrize("loss", LOSSES)
def test_curvature_is_exact_under_a_fused_kernels_dropout(loss):
    check_curvature(attending(), LOSSES[loss])


@pytest.mark.parametrize("form", ["causal", "masked", "in slices", "checkpointed"])
def test_also_for_other_forms_of_attention(form):
    mask = torch.rand(5, 5, device=NAME) + torch.eye(5, device=NAME) > 0.4
    options = {"attn_mask": mask} if form == "masked" else {"is_causal": True}
    is_large = form in ("in slices", "checkpointed")
    with replaced(recompute, "LARGE", 0 if is_large else 2**22), replaced(recompute, "SLICE", 20):
        check_curvature(attending(checkpointed=form == "checkpointed", **options))


def test_masks_that_cannot_be_had_are_noted_or_named():
    model = attending(aten.scaled_dot_product_attention)
    assert measured(model, F.cross_entropy, *batch(6, 5, 4))[1] == {"method": ["resampled"]}
    with pytest.warns(CockpitWarning, match="other dropout masks"):
        assert measured(model, LOSSES["L1"], *batch(6, 5, 4))[0] is None


@pytest.mark.parametrize("cause", ["dropout", "fused dropout"])
def test_dropout_excuses_no_other_difference(cause):
    if cause == "dropout":
        model, shape = nn.Sequential(nn.Dropout(0.1), mlp()).to(NAME), (6, 4)
    else:
        model, shape = attending(aten.scaled_dot_product_attention), (6, 5, 4)
    x, y = batch(*shape)
    cockpit = Cockpit(model, None, 1, quantities=[q.BatchSharpness], diagnosis=False)
    output = model(x)
    output.register_hook(lambda gradient: 5 * gradient)
    with pytest.warns(CockpitWarning, match="another gradient"), cockpit(0):
        F.cross_entropy(output, y).backward()
    assert "batch_sharpness" not in cockpit.output.get(0, {})


def test_a_hook_that_changes_the_pass_is_followed_beside_dropout():
    model = attending()
    model.squash.register_forward_hook(lambda _module, _args, result: 5 * result)
    check_curvature(model)


def test_the_devices_generator_is_never_set():
    """That would make cuDNN's recurrent layers draw another seed for their dropout."""
    writes = DEVICE.state_writes
    assert measured(attending(), F.cross_entropy, *batch(6, 5, 4))[0] is not None
    assert DEVICE.state_writes == writes


def test_a_state_that_was_loaded_to_the_cpu_continues():
    def run(interrupted):
        torch.manual_seed(0)
        model = mlp().to(NAME)
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        options = {"optimizer": optimizer, "quantities": "economy", "diagnosis": False}
        cockpit = Cockpit(model, None, 1, **options)
        take_step(model, optimizer, cockpit, 0, batch(8, 4))
        if interrupted:
            state, file = cockpit.state_dict(), io.BytesIO()
            torch.save(tree_map_only(torch.Tensor, torch.Tensor.cpu, state), file)
            cockpit.close()
            cockpit = Cockpit(model, None, 1, **options)
            cockpit.load_state_dict(torch.load(io.BytesIO(file.getvalue())))
        take_step(model, optimizer, cockpit, 1, batch(8, 4))
        cockpit.close()
        return cockpit.output[0]["alpha"], cockpit.output[1] | {"time": 0}

    assert run(interrupted=True) == run(interrupted=False)
