"""Diagnosis sees on an accelerator what it sees on the CPU."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from cockpit import Cockpit
from tests.devices.simulator import NAME


def observed(device, program):
    torch.manual_seed(0)
    layers = nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 3)
    model = nn.Sequential(*layers).to(device)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    scaler = torch.amp.GradScaler(device, 4.0, enabled=program == "scaled and clipped")
    cockpit = Cockpit(model, optimizer=optimizer, quantities=[], strict=True)
    for step in range(11):
        if program != "never cleared":
            optimizer.zero_grad(set_to_none=False)
        for last in (False, True) if program == "accumulated" else (True,):
            x, y = torch.randn(16, 4).to(device), torch.randint(3, (16,)).to(device)
            if program == "regression":
                loss = F.mse_loss(model(x), x[:, :3].sin())
            else:
                loss = F.cross_entropy(model(x), y, label_smoothing=0.1 * (program == "smoothed"))
            with cockpit(step, last=last):
                scaler.scale(loss).backward()
        if scaler.is_enabled():
            scaler.unscale_(optimizer)
            nn.utils.clip_grad_norm_(model.parameters(), 0.1)
        scaler.step(optimizer)
        scaler.update()
    found = [finding.code for finding in cockpit.diagnose()]
    cockpit.close()
    return dict(leaves(cockpit.history.observations)), found


def leaves(value, path=()):
    if isinstance(value, (dict, list)):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from leaves(item, (*path, key))
    else:
        yield path, value


@pytest.mark.parametrize(
    "program",
    [
        pytest.param("scaled and clipped", marks=pytest.mark.simulated),
        *(
            pytest.param(name, marks=[pytest.mark.slow, pytest.mark.simulated(like=kind)])
            for name, kind in (
                ("never cleared", "mps"),
                ("accumulated", "cuda"),
                ("regression", "mps"),
                ("smoothed", "cuda"),
            )
        ),
    ],
)
def test_the_observations_and_findings_are_those_of_the_cpu(program):
    (found, codes), (expected, own) = observed(NAME, program), observed("cpu", program)
    assert len(expected) > 500
    assert found.keys() == expected.keys(), found.keys() ^ expected.keys()
    for path, value in expected.items():
        close = pytest.approx(value, rel=1e-3, abs=1e-5) if type(value) is float else value
        assert found[path] == close, (path, found[path], value)
    assert codes == own
    assert codes or program != "never cleared"
