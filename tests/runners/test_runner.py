import json
import math
import random
import re
import runpy
import sys
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional

from cockpit import Cockpit, read_log
from cockpit.quantities import GradNorm, Loss
from cockpit.runners.problems import Data
from cockpit.runners.results import find_result, log_of
from cockpit.runners.scheduled_runner import ScheduleCockpitRunner
from tests.runners.running import LR, blobs, run, sgd_runner, tiny_net, tiny_problem

EXAMPLE = Path(__file__).parents[2] / "examples" / "01_deepobs_cockpit.py"


def test_the_example_writes_result_log_and_picture(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("DISPLAY", raising=False)
    monkeypatch.setattr(sys, "argv", [str(EXAMPLE), "--lr", "0.1", "-N", "2"])
    result = runpy.run_path(str(EXAMPLE))["result"]

    (file,) = tmp_path.glob("results/quadratic_deep/SGD/*/*.json")
    assert re.fullmatch(r"random_seed__42__\d{4}(-\d\d){5}\.json", file.name)
    assert json.loads(file.read_text()) == result
    assert result["test_losses"][0] == pytest.approx(7.068935, abs=1e-6)
    assert result["valid_losses"][0] == pytest.approx(7.076255, abs=1e-6)
    assert "test_accuracies" not in result
    written = sorted(path.name for path in log_of(file).parent.iterdir())
    assert written == [f"{file.stem}__log.json", f"{file.stem}__log__primary.png"]
    log = read_log(log_of(file))
    assert log.series("max_ev").steps == list(range(14))
    assert log.series("max_ev").values == pytest.approx([53.12902 / 50] * 14, rel=0.01)
    assert log.series("learning_rate").values == pytest.approx([0.1] * 7 + [0.095] * 7)
    assert log.series("test_loss") == ([0, 7, 14], result["test_losses"])
    assert "14/14" in capsys.readouterr().err


def test_result_equals_a_plain_loop(tmp_path, capfd):
    result = run(sgd_runner("full"), tiny_problem(), tmp_path, track_interval=2, random_seed=3)
    assert capfd.readouterr() == ("", "")

    torch.manual_seed(3)
    net, (inputs, labels) = tiny_net(), blobs()
    optimizer, recorded = torch.optim.SGD(net.parameters(), 0.1), []
    for _ in range(2):
        for index, rows in enumerate(torch.randperm(24).split(8)):
            optimizer.zero_grad()
            (loss := functional.cross_entropy(net(inputs[rows]), labels[rows])).backward()
            optimizer.step()
            recorded += [loss.item()] * (index == 0)
    inputs, labels = blobs(10, 2)
    assert result["minibatch_train_losses"] == recorded
    test_loss = functional.cross_entropy(net(inputs), labels).item()
    assert result["test_losses"][-1] == pytest.approx(test_loss)
    correct = (net(inputs).argmax(1) == labels).sum().item()
    assert result["test_accuracies"][-1] == pytest.approx(correct / 10)
    assert list(result) == [
        *("testproblem", "batch_size", "num_epochs", "random_seed", "l2_reg", "optimizer_name"),
        *("optimizer_hyperparams", "training_params", "train_losses", "valid_losses"),
        *("test_losses", "minibatch_train_losses", "train_accuracies", "valid_accuracies"),
        *("test_accuracies", "diverged", "identity"),
    ]
    assert result["diverged"] is False


def test_a_run_depends_on_its_seed_alone_and_leaves_the_generators_as_they_were():
    def states():
        return random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist()

    runner, before = sgd_runner(), states()
    first = run(runner, tiny_problem())
    assert states() == before
    torch.rand(3)
    assert run(runner, tiny_problem()) == first
    assert run(runner, tiny_problem(), random_seed=1)["test_losses"] != first["test_losses"]


def test_skip_if_exists(tmp_path):
    runner = sgd_runner()
    assert run(runner, tiny_problem(), tmp_path, skip_if_exists=True) is not None
    file = runner.result_file
    assert find_result(tmp_path, "tiny", "SGD", {"lr": 0.1}, 8, 2, None, 42) == file
    assert run(runner, tiny_problem(), tmp_path, skip_if_exists=True) is None
    assert runner.result_file == file
    run(runner, tiny_problem(), tmp_path)
    assert len(list(file.parent.glob("*.json"))) == 2


def test_no_logs_writes_nothing(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    runner = sgd_runner(plot=True)
    run(runner, tiny_problem(), save_plots=True, save_animation=True, print_train_iter=True)
    assert not list(tmp_path.iterdir())
    assert runner.cockpit.history.series("epoch_count") == ([0, 3, 6], [0, 1, 2])
    assert re.findall(r"Epoch \d, step \d", capsys.readouterr().out) == [
        "Epoch 0, step 0",
        "Epoch 1, step 3",
    ]


@pytest.mark.filterwarnings("ignore::cockpit.CockpitWarning")
@pytest.mark.parametrize("lr", [10.0, 1e3, 1e30])
def test_a_diverged_run_stops_and_holds_only_measured_values(tmp_path, lr):
    runner = sgd_runner("economy")
    result = run(runner, "quadratic_deep", tmp_path, lr, train_log_interval=1)
    assert result["diverged"] is True
    step = result["diverged_at_step"]
    assert len(result["minibatch_train_losses"]) == step
    assert len(result["test_losses"]) == 1 + (step - 1) // 7
    assert all(map(math.isfinite, result["test_losses"] + result["minibatch_train_losses"]))
    assert json.loads(runner.result_file.read_text(), parse_constant=pytest.fail) == result
    assert [path.suffixes[-2:] for path in tmp_path.rglob("*.pt")] == [[".nan", ".pt"]]


def test_divergence_in_the_very_last_update_is_seen():
    result = run(sgd_runner(), "quadratic_deep", lr=1e30, batch_size=1000, num_epochs=1)
    assert (result["diverged"], len(result["test_losses"])) == (True, 1)


def test_an_optimizer_that_needs_a_closure():
    declared = {**LR, "max_iter": {"type": int, "default": 4}}
    runner = ScheduleCockpitRunner(torch.optim.LBFGS, declared, [Loss, GradNorm], plot=False)
    result = run(runner, tiny_problem(), lr=0.5, batch_size=24, track_interval=1)
    assert result["train_losses"][-1] < 0.5 * result["train_losses"][0]
    logged = runner.cockpit.history.series("mini_batch_loss").values
    assert logged == pytest.approx(result["train_losses"][:2])


def test_a_partial_is_named_after_its_class():
    runner = ScheduleCockpitRunner(partial(torch.optim.Adam, eps=1e-3), LR, [], plot=False)
    assert run(runner, tiny_problem())["optimizer_name"] == "Adam"


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, [(False, True, None)]),
        ({"save_final_plot": False}, []),
        ({"plot_interval": 2}, [(True, False, "__epoch__2"), (True, True, None)]),
        (
            {"save_plots": True, "save_final_plot": False, "save_animation": True},
            [(False, True, "__epoch__1"), (False, True, "__epoch__2"), "animation"],
        ),
        (
            {"plot_schedule": lambda step: step == 4, "save_plots": True, "show_plots": False},
            [(False, True, "__step__4"), (False, True, None)],
        ),
    ],
)
def test_when_plots_are_shown_and_saved(tmp_path, monkeypatch, options, expected):
    calls = []

    def plot(_, show, save, savename_append):
        calls.append((show, save, savename_append))

    monkeypatch.setattr(Cockpit, "plot", plot)
    monkeypatch.setattr(Cockpit, "build_animation", lambda _: calls.append("animation"))
    run(sgd_runner(plot=False), tiny_problem(), tmp_path, **options)
    run(sgd_runner(plot=True), tiny_problem(), tmp_path, **options)
    assert calls == expected


def test_tb_log(tmp_path):
    events = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    runner = sgd_runner()
    result = run(runner, tiny_problem(), tmp_path, tb_log=True)
    scalars = events.EventAccumulator(str(runner.result_file.parent)).Reload().Scalars("test_loss")
    assert [scalar.step for scalar in scalars] == [0, 3, 6]
    assert [scalar.value for scalar in scalars] == pytest.approx(result["test_losses"])


@pytest.mark.parametrize(
    ("problem", "options", "message"),
    [
        ("mnist_mpl", {}, "did you mean mnist_mlp"),
        ("nowhere:Problem", {}, "module 'nowhere' cannot be imported"),
        (3, {}, "int has no train_init_op"),
        ("two_d_beale", {}, "no default batch_size and num_epochs"),
        (None, {"hyperparams": {"lr": 0.1, "mom": 0.9}}, "'mom', which .* does not declare"),
        (None, {"lr": -1.0}, "SGD cannot be built with .*Invalid learning rate"),
        (None, {"batch_size": 0}, "batch_size must be at least 1"),
        (None, {"batch_size": 25}, "train data does not fill one batch of 25"),
        (None, {"num_epochs": 1.5}, "num_epochs must be a whole number"),
        (None, {"random_seed": 2**32}, "random_seed must be below"),
        (None, {"l2_reg": math.nan}, "l2_reg must be a finite number"),
        (None, {"track_interval": 0}, "track_interval must be at least 1"),
        (None, {"quantities": "first"}, "unknown configuration 'first'"),
        (None, {"cockpit_options": {"engine": "steam"}}, "unknown engine 'steam'"),
        (None, {"plot_schedule": 5}, "plot_schedule is a function"),
        (None, {"device": "abacus"}, "device 'abacus' cannot be used"),
        (None, {"tb_log": True}, "pip install 'tensorboard>="),
        (None, {"lr_schedule": lambda epoch: 0.9**epoch}, "returns a function from the epoch"),
        (None, {"lr_schedule": lambda _: lambda epoch: -epoch}, "gives -1 for epoch 1"),
        (None, {"lr_sched_epochs": [1]}, "must have a factor for each"),
        (tiny_problem(data=lambda _: blobs()), {}, r"must return Data\(train"),
        (tiny_problem(data=lambda _: Data(blobs(), 3, 4)), {}, "valid data must be a pair"),
    ],
)
def test_bad_input_is_named_and_leaves_no_file(tmp_path, monkeypatch, problem, options, message):
    monkeypatch.setitem(sys.modules, "tensorboard", None)
    with pytest.raises((TypeError, ValueError), match=message):
        run(sgd_runner(), problem or tiny_problem(), tmp_path, **options)
    assert not [path for path in tmp_path.rglob("*") if path.is_file()]


def test_bad_constructor_arguments():
    with pytest.raises(TypeError, match="an optimizer's class"):
        ScheduleCockpitRunner(torch.optim.SGD(nn.Linear(1, 1).parameters()), LR)
    with pytest.raises(TypeError, match="'lr' needs a type"):
        ScheduleCockpitRunner(torch.optim.SGD, {"lr": 0.1})


def test_evaluations_and_training_losses_are_events():
    runner = sgd_runner()
    result = run(runner, tiny_problem(), train_log_interval=1)
    log = runner.cockpit.history
    assert log.batches_seen() == {"train": 9, "validation": 6, "test": 6, "training": 6}

    def column(kind, key):
        return [
            (e["step"], e["data"]["epoch"], e["data"][key])
            for e in log.events
            if e["event"] == kind
        ]

    phases = ("train", "validation", "test")
    assert column("evaluation", "phase") == [(3 * e, e, p) for e in range(3) for p in phases]
    assert [m["valid_loss"] for *_, m in column("metrics", "metrics")] == result["valid_losses"]
    losses = result["minibatch_train_losses"]
    means = [(3 * e + 2, e, pytest.approx(sum(losses[3 * e :][:3]) / 3)) for e in range(2)]
    assert column("training_loss", "loss") == means


def test_the_log_has_the_settings_of_the_run(tmp_path):
    options = {"l2_reg": 0.5, "random_seed": 7, "cockpit_options": {"settings": {"note": "a"}}}
    run(sgd_runner(), tiny_problem(), tmp_path, **options)
    settings = read_log(next(tmp_path.rglob("*__log.json"))).settings
    own = {"problem": "tiny", "seed": 7, "l2_reg": 0.5, "num_epochs": 2, "note": "a"}
    assert (settings["own"], settings["batch_size"]) == (own, 8)
