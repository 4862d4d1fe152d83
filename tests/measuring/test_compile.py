import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch._dynamo.testing import CompileCounterWithBackend
from torch._dynamo.utils import counters

from cockpit import Cockpit, CockpitWarning
from cockpit import quantities as q
from tests import reference
from tests.harness import assert_close, assert_identical, cross_entropies, training_state
from tests.measuring.loops import network

pytestmark = pytest.mark.filterwarnings("error::cockpit.CockpitWarning")
TRACKED = (0, 4)


def train(arrange, *, watch=True, inside=False, backend="aot_eager", build=network, closure=False):
    """`arrange(model, backend, make_cockpit)` returns the loss code and the Cockpit."""
    torch._dynamo.reset()
    counters.clear()
    torch.manual_seed(0)
    model, compiler = build(), CompileCounterWithBackend(backend)
    optimizer = torch.optim.SGD(model.parameters(), 0.3)

    def make_cockpit(target):
        return Cockpit(target, None, 4, quantities="full" if watch else [])

    loss_of, cockpit = arrange(model, compiler, make_cockpit)
    if not watch:
        cockpit.close()
    moments, compilations = {}, []
    for step in range(7):
        x, y = torch.randn(8, 4), torch.randint(3, (8,))
        moments[step] = {k: v.clone() for k, v in model.state_dict().items()}, x, y
        optimizer.zero_grad()
        loss = None if inside else loss_of(x, y)
        info = {"closure": lambda: loss_of(x, y)} if closure else None  # noqa: B023
        with cockpit(step, info) if watch else torch.enable_grad():
            (loss_of(x, y) if inside else loss).backward()
        optimizer.step()
        compilations.append(compiler.frame_count)
    assert compilations == [1] * 7
    assert not counters["graph_break"]
    return cockpit, moments, training_state(model)


def check(cockpit, moments, steps=TRACKED):
    for step in steps:
        model, (state, x, y) = network(), moments[step]
        model.load_state_dict(state)
        parameters, losses = list(model.parameters()), cross_entropies(model, x, y)
        gn, sizes = reference.sample_gradients(losses, parameters), [p.numel() for p in parameters]
        expected = reference.first_order(gn, losses.mean().item(), sizes)
        hessian = reference.dense_hessian(losses.mean, parameters)
        expected |= reference.second_order(hessian, gn, sizes)
        for key in ("grad_norm", "norm_test", "mean_gsnr", "trace", "tic_diag"):
            assert_close(cockpit.output[step][key], expected[key], 1e-6, key)
        assert "alpha" in cockpit.output[step]


def given_the_wrapper(model, backend, make_cockpit):
    compiled = torch.compile(model, backend=backend)
    return lambda x, y: F.cross_entropy(compiled(x), y), make_cockpit(compiled)


def given_the_eager_model(model, backend, make_cockpit):
    compiled = torch.compile(model, backend=backend)
    return lambda x, y: F.cross_entropy(compiled(x), y), make_cockpit(model)


def compiled_in_place(model, backend, make_cockpit):
    model.compile(backend=backend)
    return lambda x, y: F.cross_entropy(model(x), y), make_cockpit(model)


def compiled_afterwards(model, backend, make_cockpit):
    cockpit, compiled = make_cockpit(model), torch.compile(model, backend=backend)
    return lambda x, y: F.cross_entropy(compiled(x), y), cockpit


def compiled_with_the_loss(model, backend, make_cockpit):
    loss_of = torch.compile(lambda x, y: F.cross_entropy(model(x), y), backend=backend)
    return loss_of, make_cockpit(model)


@pytest.mark.sampled(3)
@pytest.mark.parametrize("inside", [False, True])
@pytest.mark.parametrize("arrange", [given_the_wrapper, given_the_eager_model, compiled_in_place])
def test_compiles_once_and_is_exact(arrange, inside):
    cockpit, moments, state = train(arrange, inside=inside)
    assert_identical(state, train(arrange, watch=False)[2])
    check(cockpit, moments)
    assert cockpit.history.meta["parameters"][0]["name"] == "0.weight"


def test_compiled_afterwards_loses_one_step_and_says_so():
    with pytest.warns(CockpitWarning, match="compile first"):
        cockpit, moments, _ = train(compiled_afterwards)
    check(cockpit, moments, [4])


@pytest.mark.slow
def test_compiled_with_the_loss_needs_a_closure():
    with pytest.warns(CockpitWarning, match="closure"):
        cockpit, _, _ = train(compiled_with_the_loss)
    assert "grad_norm" in cockpit.output[0]
    assert "norm_test" not in cockpit.output[0]
    cockpit, moments, state = train(compiled_with_the_loss, closure=True)
    assert_identical(state, train(compiled_with_the_loss, watch=False)[2])
    check(cockpit, moments)


@pytest.mark.slow
def test_inductor():
    cockpit, moments, state = train(given_the_wrapper, backend="inductor")
    assert_identical(state, train(given_the_wrapper, backend="inductor", watch=False)[2])
    check(cockpit, moments)


@pytest.mark.slow
def test_inductors_dropout_is_resampled():
    def build():
        return nn.Sequential(nn.Linear(4, 32), nn.Dropout(0.5), nn.Linear(32, 3))

    options = {"backend": "inductor", "build": build}
    cockpit, _, state = train(given_the_wrapper, **options)
    assert_identical(state, train(given_the_wrapper, watch=False, **options)[2])
    values, notes = cockpit.output[4], cockpit.notes[4]
    for key in (q.NormTest.key, q.Alpha.key, q.HessTrace.key, q.HessMaxEV.key, q.GradHist1d.key):
        assert "resampled" in notes[key]["method"]
    assert "grad_norm" not in notes
    parts = values["inner_product_test"] ** 2 + values["orthogonality_test"] ** 2
    assert values["norm_test"] ** 2 == pytest.approx(parts)
