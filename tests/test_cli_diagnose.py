import json
import subprocess
import sys

import pytest
import torch
from torch import nn

from cockpit import Cockpit, diagnose, read_log
from cockpit.cli import main
from cockpit.quantities import Loss


def train(path, zero_grad):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 1))
    optimizer = torch.optim.SGD(model.parameters(), 0.05)
    cockpit = Cockpit(model, path, quantities=[Loss], optimizer=optimizer)
    for step in range(15):
        x = torch.randn(16, 4)
        if zero_grad:
            optimizer.zero_grad()
        loss = nn.functional.mse_loss(model(x), x[:, :1] - x[:, 1:2])
        with cockpit(step):
            loss.backward()
        optimizer.step()
    cockpit.close()
    return cockpit.diagnose()


def test_the_command_agrees_with_the_live_run_and_fails_on_an_error(tmp_path, capsys):
    live = train(tmp_path / "run", zero_grad=False)
    assert (live[0].code, live[0].severity) == ("zero_grad_missing", "error")
    assert diagnose(read_log(tmp_path / "run")) == live

    assert main(["diagnose", str(tmp_path / "run"), "--json"]) == 1
    assert json.loads(capsys.readouterr().out) == [finding.as_dict() for finding in live]
    assert main(["diagnose", str(tmp_path / "run")]) == 1
    assert live[0].fix in capsys.readouterr().out


def test_a_healthy_run_passes_without_torch(tmp_path):
    assert train(tmp_path / "run", zero_grad=True) == []
    command = [sys.executable, "-X", "importtime", "-m", "cockpit", "diagnose", tmp_path / "run"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert done.stdout == "No findings.\n"
    assert "torch" not in {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}


@pytest.mark.parametrize("content", [None, "", "[1, 2]"])
def test_an_unreadable_log_is_told_apart_from_a_faulty_run(tmp_path, capsys, content):
    if content is not None:
        (tmp_path / "run.json").write_text(content)
    assert main(["diagnose", str(tmp_path / "run.json")]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert line.startswith("cockpit: error: ") and "run.json" in line
