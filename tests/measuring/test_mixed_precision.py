from functools import partial

import pytest
import torch
import torch.nn.functional as F

from cockpit import CockpitWarning
from tests.harness import assert_identical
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


def test_a_scaled_loss_without_the_scaler_is_warned_of():
    with pytest.warns(CockpitWarning, match="scaler=") as caught:
        run = with_scaler(told=False)
    assert len(caught) == 1
    run.check(1e-4)
