import copy
from functools import partial

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from cockpit import Cockpit
from cockpit import quantities as q
from tests import reference
from tests.harness import assert_identical, cross_entropies
from tests.measuring.loops import Run, everything, network, observed

pytestmark = [
    pytest.mark.usefixtures("float32"),
    pytest.mark.filterwarnings("error::cockpit.CockpitWarning"),
]
ROBUST = ("mini_batch_loss", "grad_norm", "update_size", "norm_test", "orthogonality_test")


def scaled_step(scaler, dtype, model, optimizer, block, x, y):
    optimizer.zero_grad()
    with torch.autocast("cpu", dtype, enabled=dtype is not None):
        loss = F.cross_entropy(model(x), y)
    with block():
        scaler.scale(loss).backward()
    scaler.step(optimizer)
    scaler.update()


def with_scaler(dtype=None, *, start=2.0**12, told=True, **shared):
    def run(**options):
        scaler = torch.amp.GradScaler("cpu", start, growth_interval=2)
        options = {**options, "scaler": scaler} if told and options else options
        return Run(partial(scaled_step, scaler, dtype), **shared, **options)

    found = run(quantities=everything(), strict=True)
    assert_identical(found.state, run().state)
    return found


def test_float32():
    observed().check(1e-4)


def test_bfloat16_autocast():
    off = torch.amp.GradScaler("cpu", enabled=False)
    run = observed(partial(scaled_step, off, torch.bfloat16), scaler=off)
    run.check(0.03, keys=(*ROBUST, "trace", "max_ev"))


def test_backward_inside_autocast():
    def take_step(model, optimizer, block, x, y):
        optimizer.zero_grad()
        with torch.autocast("cpu", torch.bfloat16), block():
            F.cross_entropy(model(x), y).backward()
        optimizer.step()

    observed(take_step).check(0.03, keys=ROBUST)


def test_a_model_in_bfloat16():
    def take_step(model, optimizer, block, x, y):
        optimizer.zero_grad()
        with block():
            F.cross_entropy(model(x.bfloat16()), y).backward()
        optimizer.step()

    observed(take_step, build=lambda: network().bfloat16()).check(0.03, keys=(*ROBUST, "max_ev"))


@pytest.mark.parametrize("fused", [False, True])
def test_a_growing_loss_scale_is_removed(fused):
    with_scaler(optimizer=partial(torch.optim.Adam, lr=0.05, fused=fused)).check(1e-4)


@pytest.mark.parametrize("fused", [False, True])
def test_steps_that_the_scaler_skips(fused):
    optimizer = partial(torch.optim.Adam, lr=0.05, fused=fused)
    run = with_scaler(torch.float16, start=2.0**21, optimizer=optimizer, steps=range(8))
    assert "overflowed" in run.cockpit.notes[0]["grad_norm"]["skipped"]
    assert run.cockpit.output[0]["update_size"] == [0] * 4
    run.check(0.005, steps=[0], keys=["mini_batch_loss"])
    taken = [step for step, values in run.cockpit.output.items() if "grad_norm" in values]
    run.check(0.005, steps=taken, keys=ROBUST)
    assert taken


@pytest.mark.parametrize("start", [2.0**12, 512.0, 3.0])
def test_a_scaler_that_was_not_passed_is_seen(start):
    with_scaler(start=start, told=False).check(1e-4)


@pytest.mark.parametrize("factor", [torch.ones(1024).sum().float(), 1024, torch.tensor(2.0**16)])
def test_a_factor_that_is_no_scalers_is_part_of_the_loss(factor):
    def take_step(model, optimizer, block, x, y):
        optimizer.zero_grad()
        with block():
            (F.cross_entropy(model(x), y) * factor).backward()
        optimizer.step()

    run = observed(take_step, optimizer=partial(torch.optim.SGD, lr=0.1 / float(factor)))
    run.check(1e-4, losses=lambda *batch: cross_entropies(*batch) * float(factor))
    assert run.cockpit.history.vitals["loss"] == run.cockpit.history.series("mini_batch_loss")


def test_a_scaled_loss_that_is_divided_afterwards():
    scaler = torch.amp.GradScaler("cpu", 512.0)

    def take_step(model, optimizer, block, x, y):
        optimizer.zero_grad()
        for half in (slice(6), slice(6, None)):
            with block(last=half.stop is None):
                (scaler.scale(F.cross_entropy(model(x[half]), y[half])) / 2).backward()
        scaler.step(optimizer)
        scaler.update()

    observed(take_step).check(1e-4)


@pytest.mark.parametrize("smoothing", [0.0, 0.1])
@pytest.mark.parametrize("scale", [2.0**16, 2.0**25])
def test_hessian_products_do_not_vanish_in_float16(smoothing, scale):
    """The factor makes each logit's gradient as small as a language model's mean does."""
    model, scaler = network(), torch.amp.GradScaler("cpu", scale)
    x, y = torch.randn(12, 4), torch.randint(3, (12,))

    def loss_of(logits):
        return F.cross_entropy(logits, y, label_smoothing=smoothing) * 2.0**-22

    exact = copy.deepcopy(model).double()
    hessian = reference.dense_hessian(lambda: loss_of(exact(x.double())), [*exact.parameters()])
    quantities = [q.HessMaxEV, q.BatchSharpness]
    cockpit = Cockpit(model, None, 1, quantities=quantities, diagnosis=False, strict=True)
    with torch.autocast("cpu", torch.float16):
        logits = model(x)
    with cockpit(0):
        scaler.scale(loss_of(logits.float())).backward()
    g = reference.flat(p.grad for p in model.parameters())
    found = cockpit.output[0]
    assert found["max_ev"] == pytest.approx(np.linalg.eigvalsh(hessian)[-1], rel=0.02, abs=0)
    assert found["batch_sharpness"] == pytest.approx(g @ hessian @ g / (g @ g), rel=0.02, abs=0)
