import math

import pytest
import torch
from torch import nn

from cockpit import read_log
from cockpit.cli import main
from cockpit.data import load_digits
from cockpit.demo import evaluate, run_demo
from tests.data.panels import empty_instruments, is_drawn, skipped


@pytest.mark.filterwarnings("error::cockpit.errors.CockpitWarning")
def test_the_demo_learns_and_fills_every_instrument(tmp_path, capsys):
    state = torch.get_rng_state()
    path, primary, secondary = run_demo(tmp_path / "new" / "folder", epochs=6)

    log = read_log(path)
    assert empty_instruments(log) == {}
    assert skipped(log) == set()
    assert is_drawn(primary) and is_drawn(secondary)
    for split in ("train", "valid", "test"):
        assert log.series(f"{split}_accuracy").values[-1] > 0.7
    rates = log.series("learning_rate").values
    assert rates[0] < max(rates) > rates[-1]
    assert "100%" in capsys.readouterr().err
    assert torch.equal(torch.get_rng_state(), state)


def test_an_output_folder_that_is_a_file_gets_one_line(tmp_path, capsys):
    (taken := tmp_path / "taken").touch()
    assert main(["demo", "--out", str(taken)]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert str(taken) in line


def test_evaluate_scores_in_eval_mode_and_restores_the_mode():
    data, model = load_digits(), nn.Sequential(nn.Flatten(), nn.Linear(64, 10), nn.Dropout())
    nn.init.zeros_(model[1].weight)
    model[1].bias.data = torch.eye(10)[3]
    metrics = evaluate(model, data)
    threes = float((data.train.labels == 3).float().mean())
    assert metrics["train_accuracy"] == pytest.approx(threes)
    assert metrics["train_loss"] == pytest.approx(math.log(9 + math.e) - threes, rel=1e-5)
    assert model.training
