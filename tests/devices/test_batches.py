"""Spikes, the first NaN and suspects on an accelerator, which is read long after the step."""

import math
from unittest import mock

import pytest
import torch
import torch.nn.functional as F

from cockpit import Cockpit, row_ids
from tests.devices.programs import take_step
from tests.devices.simulator import NAME, counting
from tests.diagnosis.test_spikes import AT, BAD, Loop, jump, wrong_targets
from tests.measuring.cases.parts import mlp

pytestmark = pytest.mark.simulated


@pytest.mark.parametrize("shadow", [2**28, 0])
def test_bad_rows_are_named_and_their_batch_is_kept(shadow):
    with mock.patch("cockpit.checks.batches.listener.LARGEST_SHADOW", shadow):
        run = Loop({AT: wrong_targets}, device=NAME)
    assert list(run.spikes) == [AT] and "later step" in run.spikes[AT]["why"]
    assert run.spikes[AT]["cause"] == "data" and len({*run.spikes[AT]["rows"][:8]} & {*BAD}) >= 7
    case = run.cockpit.worst_spike
    loss = F.cross_entropy(case.replay(run.model), case.target.to(NAME))
    is_exact = run.cockpit.history.observations[AT]["spike_case"]["has_its_weights"]
    assert (loss.item() == run.losses[AT].item()) == is_exact == bool(shadow)


def test_a_jump_of_the_rate_is_the_optimizers():
    spikes = Loop({AT: jump}, device=NAME).spikes
    assert {step: spike["cause"] for step, spike in spikes.items()} == {AT + 1: "optimizer"}


def test_the_first_nan_between_two_inspections_has_its_batch_and_its_weights():
    def missing_value(run, x, y):
        x[4, 2] = math.nan
        run.weights = run.model[0].weight.detach().cpu()

    run = Loop({AT: missing_value}, device=NAME)
    case, finding = run.cockpit.first_nan, run.cockpit.diagnose()[0]
    assert (finding.code, finding.step, finding.where) == ("non_finite", AT, "input column 2")
    assert case.step == AT and case.args[0][4, 2].isnan()
    assert torch.equal(case.weights["0.weight"], run.weights)


def test_rows_are_hashed_as_on_the_host_and_no_ordinary_step_waits():
    model, x, y = mlp().to(NAME), torch.randn(32, 4), torch.randint(3, (32,))
    optimizer, waits = torch.optim.SGD(model.parameters(), 0.1), {}
    cockpit = Cockpit(model, optimizer=optimizer, quantities=[], strict=True)
    with mock.patch("cockpit.tracking.vitals._ON_AN_ACCELERATOR", (1000, math.inf)):
        for step in range(60):
            rows = torch.randperm(32)[:16]
            batch = x[rows].to(NAME), y[rows].to(NAME)
            with counting() as counts:
                take_step(model, optimizer, cockpit, step, batch)
            waits[step] = counts.waits.total()
    cockpit.close()
    inspected = {step + n for step in cockpit.history.observations for n in (0, 1)}
    ordinary = [count for step, count in waits.items() if step not in inspected]
    assert len(ordinary) > 20 and not any(ordinary), waits
    suspects = cockpit.history.suspects()
    assert {row["id"] for row in suspects} == set(row_ids(x))
    assert sum(row["seen"] for row in suspects) == 60 * 16
