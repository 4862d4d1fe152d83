"""The work that Cockpit asks of an accelerator, in operations, waits and bytes."""

import gc
import math
import warnings
from unittest import mock

import pytest
import torch
import torch.nn.functional as F

from cockpit import Cockpit, meter
from tests.devices.programs import take_step, transformer
from tests.devices.simulator import DEVICE, NAME, counting
from tests.measuring.cases.parts import mlp

pytestmark = pytest.mark.simulated


def counted(width, steps, depth=2, length=4, **options):
    """A plain step's counts, those of each step with Cockpit, and the Cockpit."""
    model, batch = transformer(width, length, depth)
    optimizer, found, cockpit = torch.optim.SGD(model.parameters(), 1e-3), [], None
    # The vitals are also read every ten seconds, which a slow machine would add to some step.
    with mock.patch("cockpit.tracking.vitals._ON_AN_ACCELERATOR", (1000, math.inf)):
        for step in range(-1, steps):
            data = batch()
            with counting() as counts:
                take_step(model, optimizer, cockpit, step, data)
            found.append(counts)
            cockpit = cockpit or Cockpit(model, optimizer=optimizer, strict=True, **options)
        cockpit.close()
    return found[0], found[1:], cockpit


def economy(width, **options):
    options |= {"track_interval": 1, "quantities": "economy", "diagnosis": False}
    plain, steps, cockpit = counted(width, 4, **options)
    assert {"norm_test", "alpha", "hist_1d", "d2init"} <= cockpit.output[2].keys()
    return plain, steps


@pytest.mark.slow
def test_an_economy_step_on_a_transformer_of_width_768():
    plain, (*_, step) = economy(768)
    assert step.operations.total() <= 12 * plain.operations.total(), step.operations
    assert step.waits.total() <= 10, step.waits


def test_the_waits_of_tracking_do_not_grow_with_the_model():
    (_, shallow), (_, deep) = (economy(16, depth=depth) for depth in (1, 3))
    assert [step.waits.total() for step in deep] == [step.waits.total() for step in shallow]
    assert deep[-1].waits.total() <= 10, deep[-1].waits


def test_the_wait_for_the_programs_kernels_is_not_on_cockpits_clock():
    model, clock = mlp().to(NAME), {"host": 0.0, "device": 0.0}
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    x, y = torch.randn(8, 4, device=NAME), torch.randint(3, (8,), device=NAME)

    def queue_a_second():
        clock["device"] = max(clock.values()) + 1

    def wait():
        clock["host"] = max(clock.values())

    with mock.patch.object(meter, "now", lambda: clock["host"]):
        cockpit = Cockpit(model, None, 2, optimizer=optimizer, quantities="economy", strict=True)
        model[2].weight.register_post_accumulate_grad_hook(lambda _: queue_a_second())
        with mock.patch.object(DEVICE, "on_wait", wait):
            for step in range(12):
                optimizer.zero_grad()
                loss = F.cross_entropy(model(x), y)
                queue_a_second()
                with cockpit(step):
                    loss.backward()
                optimizer.step()
        booked = cockpit._engines.meter
        assert clock["host"] >= 20
        assert sum(booked.total.values()) + booked.untaken == 0
        cockpit.close()


def test_only_a_step_of_diagnosis_waits():
    _, steps, cockpit = counted(16, 16, quantities=[])
    observed = cockpit.history.observations
    inspected = {step for step, found in observed.items() if "gradient_norms" in found}
    ordinary = [step for step in range(16) if not {step, step - 1} & inspected]
    assert ordinary
    assert all(not (steps[step].waits or steps[step].moved) for step in ordinary)
    # The first looks at each layer's units, and the third runs experiments on the batch.
    for step in set(range(16)) - {0, 2}:
        assert steps[step].waits.total() <= 5, (step, steps[step].waits)


@pytest.mark.slow
def test_a_job_that_fits_on_the_device_ends_with_default_settings():
    def peak_of(tracked):
        torch.manual_seed(0)
        model, batch = transformer(32, 32, depth=1, rows=256)
        optimizer = torch.optim.AdamW(model.parameters(), 1e-3)
        with counting() as counts, warnings.catch_warnings(record=True):
            warnings.simplefilter("always")
            cockpit = Cockpit(model, optimizer=optimizer) if tracked else None
            for step in range(4):
                take_step(model, optimizer, cockpit, step, batch())
            if cockpit:
                cockpit.close()
                assert len(cockpit.history.vitals["loss"][0]) == 4
        return counts.peak

    gc.collect()
    plain = peak_of(tracked=False)
    gc.collect()
    with mock.patch.multiple(DEVICE, capacity=int(1.25 * plain), peak=0):
        assert peak_of(tracked=True) <= 1.25 * plain
