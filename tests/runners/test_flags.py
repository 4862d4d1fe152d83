import sys

import pytest
import torch

from cockpit import CockpitWarning
from cockpit.runners.scheduled_runner import ScheduleCockpitRunner
from tests.runners.running import run, sgd_runner, tiny_problem

DECLARED = {
    "lr": {"type": float},
    "momentum": {"type": float, "default": 0.5},
    "nesterov": {"type": bool, "default": False},
    "weight_decay": {"type": float, "default": 0.0},
}


@pytest.fixture
def start(monkeypatch):
    def start(command_line, *problem, **options):
        monkeypatch.setattr(sys, "argv", command_line.split(" "))
        runner = ScheduleCockpitRunner(torch.optim.SGD, DECLARED, [], plot=False)
        return runner.run(*problem, no_logs=True, progress=False, **options)

    return start


def test_every_setting_can_come_from_the_command_line(start):
    result = start(
        "train.py digits_mlp --lr 0.2 --nesterov --bs 600 -N 3 -r 7 --wd 0.01 "
        "--train_log_interval 1 --lr_sched_epochs 1 2 --lr_sched_factors 0.5 0.1"
    )
    settings = [result[key] for key in ("testproblem", "batch_size", "random_seed", "l2_reg")]
    assert settings == ["digits_mlp", 600, 7, 0.01]
    assert list(result["optimizer_hyperparams"].values()) == [0.2, 0.5, True, 0.0]
    assert result["training_params"]["lr_schedule"] == [1, 0.5, 0.1]
    assert len(result["minibatch_train_losses"]) == 6


def test_the_optimizers_weight_decay_is_not_the_l2_penalty(start):
    result = start("train.py --lr 0.1 --weight_decay 0.25", tiny_problem())
    assert (result["optimizer_hyperparams"]["weight_decay"], result["l2_reg"]) == (0.25, None)


def test_a_script_hears_of_flags_that_have_no_effect(start):
    with pytest.warns(CockpitWarning, match="ignores --mom 0.9 -N 5"):
        result = start("train.py --lr 0.1 --mom 0.9 -N 5", tiny_problem(), num_epochs=1)
    assert (result["optimizer_hyperparams"]["momentum"], result["num_epochs"]) == (0.5, 1)


def test_a_script_exits_with_its_usage(start, capsys):
    with pytest.raises(SystemExit):
        start("train.py", tiny_problem())
    assert "required: --lr" in capsys.readouterr().err


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "command_line",
    [
        "/venv/bin/pytest -rA -x tests/ -h --lf",
        "/venv/lib/pytest/__main__.py -r fE -n 2",
        r"C:\venv\Scripts\pytest.exe -rs",
        "/venv/lib/ipykernel_launcher.py -f kernel-1.json",
        "/venv/lib/colab_kernel_launcher.py --f=kernel-1.json",
        "-c",
        "",
    ],
)
def test_a_hosts_flags_are_left_alone(start, command_line):
    assert start(command_line, tiny_problem(), {"lr": 0.1})["random_seed"] == 42
    with pytest.raises(ValueError, match="'lr' has no value"):
        start(command_line, tiny_problem())
    with pytest.raises(ValueError, match="which problem"):
        start(command_line, None, {"lr": 0.1})


def test_with_argv_the_real_command_line_is_never_read(monkeypatch):
    monkeypatch.setattr(sys, "argv", ["train.py", "-r", "1", "--help"])
    assert run(sgd_runner(), tiny_problem())["random_seed"] == 42
    assert run(sgd_runner(), tiny_problem(), argv=["-r", "3"])["random_seed"] == 3
    with pytest.raises(ValueError, match="invalid int value: 'x'"):
        run(sgd_runner(), tiny_problem(), argv=["-r", "x"])


def test_a_tuple_takes_several_numbers():
    runner = ScheduleCockpitRunner(torch.optim.Adam, {"betas": {"type": tuple}}, [], plot=False)
    result = run(runner, tiny_problem(), hyperparams={}, argv=["--betas", "0.5", "0.9"])
    assert result["optimizer_hyperparams"] == {"betas": [0.5, 0.9]}


def test_a_hyperparameter_goes_before_a_flag_of_its_name():
    def optimizer(parameters, seed, plot, step_size):
        return torch.optim.SGD(parameters, step_size)

    declared = {"seed": {"type": int}, "plot": {"type": bool}, "step_size": {"type": float}}
    runner = ScheduleCockpitRunner(optimizer, declared, [], plot=False)
    argv = ["--seed", "3", "--no-plot", "--step-size", "0.1"]
    result = run(runner, tiny_problem(), hyperparams={}, argv=argv)
    assert result["optimizer_hyperparams"] == {"seed": 3, "plot": False, "step_size": 0.1}
    assert result["random_seed"] == 42
