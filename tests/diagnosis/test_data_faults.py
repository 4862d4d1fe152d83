"""Preflight and a training run give the same verdict on the same data."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from cockpit import Cockpit
from cockpit.checks.monitor.rows import Rows
from cockpit.checks.preflight import check_data_leakage, check_scaling


def codes(findings):
    return [finding.code for finding in findings if finding.severity != "info"]


def diagnosed(model, batches, held_out=None, epochs=1):
    optimizer = torch.optim.Adam(model.parameters(), 1e-3)
    cockpit = Cockpit(model, optimizer=optimizer, quantities=[], strict=True)
    for step, (x, y) in enumerate(batches * epochs):
        optimizer.zero_grad()
        loss = F.cross_entropy(model(x), y)
        with cockpit(step):
            loss.backward()
        optimizer.step()
    if held_out is not None:
        with cockpit.evaluating(step, "validation"), torch.no_grad():
            model.eval()(held_out)
    cockpit.close()
    return codes(cockpit.diagnose())


def labelled(x):
    return [(part, torch.randint(3, (len(part),))) for part in x.split(50)]


@pytest.mark.parametrize("as_channels", [False, True])
@pytest.mark.parametrize(
    ("sizes", "is_off"),
    [([1, 1, 1, 30], True), ([1, 1, 1, 15], False), ([0.007] * 4, True), ([0.02] * 4, False)],
)
def test_scale(sizes, is_off, as_channels):
    torch.manual_seed(0)
    x, model = torch.randn(400, 4) * torch.tensor(sizes), nn.Linear(4, 3)
    if as_channels:
        x = torch.randn(400, 4, 20) * torch.tensor(sizes)[:, None]
        model = nn.Sequential(nn.Conv1d(4, 3, 20), nn.Flatten())
    batches = labelled(x)
    assert set(codes(check_scaling(batches).findings)) == ({"input_scale"} if is_off else set())
    assert diagnosed(model, batches) == ["input_scale"] * is_off


@pytest.mark.parametrize("epochs", [1, 3])
@pytest.mark.parametrize(("shared", "is_leak"), [(6, False), (14, True)])
def test_leaks(shared, is_leak, epochs):
    torch.manual_seed(0)
    x = torch.randn(600, 16)
    batches, held_out = labelled(x[:400]), x[400 - shared : 600 - shared]
    expected = ["data_leakage"] * is_leak
    assert codes(check_data_leakage(batches, labelled(held_out)).findings) == expected
    assert diagnosed(nn.Linear(16, 3), batches, held_out, epochs) == expected


def test_preflight_compares_every_column_of_a_wide_row():
    x = torch.eye(3000)[:400]
    assert check_data_leakage(labelled(x[:300]), labelled(x[300:])).values["shared"] == 0


def test_saved_hashes_keep_their_meaning():
    rows = Rows()
    inputs = torch.arange(3000.0).view(1, -1) - 7, torch.tensor([[5, -1]])
    rows.held.append((1, (inputs, {}), None, None, False, None))
    assert rows.state_dict()["hashes"].tolist() == [
        -2109530057241116524
    ]  # as version 0.1.0 saved it
