import json
import sys
from pathlib import Path

import pytest
import torch

from cockpit.cli import main
from cockpit.runners.commands import read_seeds
from cockpit.runners.grids import read_optimizer
from cockpit.runners.problems import describe_problems
from cockpit.runners.scheduled_runner import ScheduleCockpitRunner

QUICK = "-N 1 --quantities economy --track-interval 4"


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))


def only_result():
    (file,) = Path().glob("*/*/*/*/random_seed__*.json")
    return file, json.loads(file.read_text())


def test_problems_lists_each_with_its_defaults(capsys):
    assert main(["problems"]) == 0
    rows = {line.split()[0]: line.split() for line in capsys.readouterr().out.splitlines() if line}
    assert {problem.name for problem in describe_problems()} <= rows.keys()
    assert rows["fmnist_mlp"][1:5] == ["Fashion-MNIST", "1,336,610", "128", "100"]
    assert rows["two_d_beale"][2:5] == ["2", "-", "-"]


def test_run_trains_draws_and_prints_its_result(capsys):
    flags = (
        "--optimizer sgd momentum=0.9 --lr 0.1 --nesterov --batch_size 100 -r 7 --output_dir out"
    )
    assert main(f"run digits_mlp {flags} {QUICK}".split()) == 0
    file, result = only_result()
    assert result["optimizer_hyperparams"] == {"lr": 0.1, "nesterov": True, "momentum": 0.9}
    assert (file.parts[:3], result["batch_size"]) == (("out", "digits_mlp", "SGD"), 100)
    assert len(list(file.parent.glob("cockpit/random_seed__7__*__primary.png"))) == 1
    assert f"{result['test_accuracies'][-1]:.2%}" in capsys.readouterr().out


@pytest.mark.parametrize(
    "flags",
    [
        "--wd 0.01 --train_log_interval 1 --print_train_iter --bs 600 -r 7 --no-nesterov",
        "--l2-reg 0.01 --train-log-interval 1 --print-train-iter --batch-size 600 --seed 7 "
        "--no-nesterov",
    ],
)
def test_a_script_and_the_command_take_the_same_flags(flags, capsys):
    words = f"digits_mlp --lr 0.1 --device cpu --no-plot {QUICK} {flags}".split()
    assert main(["run", *words, "--optimizer", "SGD"]) == 0
    _, result = only_result()
    assert (result["l2_reg"], result["random_seed"], result["batch_size"]) == (0.01, 7, 600)
    assert result["optimizer_hyperparams"] == {"lr": 0.1, "nesterov": False}
    assert result["training_params"]["track_interval"] == 4
    assert "Epoch 0, step 1: loss" in capsys.readouterr().out
    declared = {"lr": {"type": float}, "nesterov": {"type": bool}}
    assert ScheduleCockpitRunner(torch.optim.SGD, declared).run(argv=words) == result
    assert not list(Path().rglob("*.png"))


@pytest.mark.parametrize(
    ("optimizer", "hyperparameters", "l2_reg"),
    [("SGD", {"weight_decay": 0.5}, None), ("Rprop", {}, 0.5)],
)
def test_weight_decay_is_the_optimizers_if_it_has_one(optimizer, hyperparameters, l2_reg):
    flags = f"--optimizer {optimizer} --weight_decay 0.5 --bs 600 --no-plot"
    assert main(f"run digits_mlp {flags} {QUICK}".split()) == 0
    _, result = only_result()
    assert (result["optimizer_hyperparams"], result["l2_reg"]) == (hyperparameters, l2_reg)


def test_a_sweep_takes_the_spellings_of_a_run(capsys):
    flags = "--optimizer SGD --wd 0 0.5 -r 3 --tb_log --dry-run"
    assert main(f"sweep digits_mlp {flags}".split()) == 0
    assert capsys.readouterr().out.splitlines() == [
        "to do  digits_mlp SGD l2_reg=0.0 seed=3",
        "to do  digits_mlp SGD l2_reg=0.5 seed=3",
    ]


def test_no_logs_leaves_nothing(tmp_path):
    assert main(f"run quadratic_deep --optimizer SGD --no_logs {QUICK}".split()) == 0
    assert list(tmp_path.iterdir()) == []


def test_run_finds_an_optimizer_in_the_working_folder():
    Path("my_optimizers.py").write_text("import torch\nclass Mine(torch.optim.Adam): pass\n")
    flags = "--optimizer my_optimizers:Mine --betas 0.5 0.9 --no-plot"
    assert main(f"run quadratic_deep {flags} {QUICK}".split()) == 0
    _, result = only_result()
    assert result["optimizer_name"] == "Mine"
    assert result["optimizer_hyperparams"] == {"betas": [0.5, 0.9]}


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        ("run nothing --optimizer SGD", "unknown problem 'nothing'"),
        ("run digits_mlp --optimizer SDG", "unknown optimizer 'SDG'"),
        ("run digits_mlp --optimizer absent.py:Mine", "without .py"),
        ("run digits_mlp --optimizer json:Mine", "has no optimizer named 'Mine'"),
        ("run digits_mlp --optimizer SGD --optimizer Adam", "takes one optimizer"),
        ("run digits_mlp --optimizer SGD --lr 0.1 0.2", "lr has several values"),
        ("run digits_mlp --optimizer SGD --lr 0,1", "lr has several values"),
        ("run digits_mlp --optimizer SGD --lr fast", "lr must be a number"),
        ("run digits_mlp --optimizer SGD --lr", "lr must be a number"),
        ("run digits_mlp --optimizer SGD --lr nan", "lr must be a number"),
        ("run digits_mlp --optimizer SGD --lr -1", "Invalid learning rate"),
        ("run digits_mlp --optimizer SGD nesterov=no", "must be True or False"),
        ("run digits_mlp --optimizer SGD --mom 0.9", "SGD has no hyperparameter 'mom'"),
        ("run digits_mlp --optimizer SGD 0.1", "expected KEY=VALUE"),
        ("run digits_mlp --optimizer SGD lr=1 lr=2", "lr is given twice"),
        ("run digits_mlp --optimizer SGD --wd much", "invalid float value: 'much'"),
        ("run digits_mlp --optimizer math:pi", "is not an optimizer's class"),
        ("run digits_mlp --optimizer SGD -x", "unexpected argument '-x'"),
        ("run digits_mlp --optimizer SGD --device nowhere", "cannot be used"),
        ("sweep digits_mlp --optimizer SGD lr=0.1,", "lacks a value"),
        ("sweep digits_mlp --optimizer SGD lr=0..1:3", "a range is FIRST..LAST:COUNT"),
        ("sweep digits_mlp --optimizer Adam betas=0.9", "betas takes 2 numbers"),
        ("sweep digits_mlp --optimizer SGD --seeds 3..1", "a seed is a whole number"),
        ("sweep digits_mlp --optimizer SGD --jobs 0", "--jobs must be 1 or more"),
        ("sweep digits_mlp --optimizer SGD --bs 0", "batch_size must be at least 1"),
    ],
)
def test_a_mistake_gets_one_line_and_leaves_nothing(command, cause, capsys, tmp_path):
    assert main(command.split()) == 1
    out, err = capsys.readouterr()
    assert (out, err.count("\n")) == ("", 1)
    assert cause in err
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize(
    ("words", "flags", "grid"),
    [
        ("lr=1e-3..1:4", "", {"lr": [0.001, 0.01, 0.1, 1.0]}),
        ("lr=0,1e-2..1:2", "--weight-decay=0.1", {"lr": [0, 0.01, 1], "weight_decay": [0.1]}),
        ("lr=1", "--lr 2 3 --eps 1 2", {"lr": [1], "eps": [1, 2]}),
        ("betas=0.9,0.99", "", {"betas": [(0.9, 0.99)]}),
        ("betas=(0.9,0.99),[0.5,0.9]", "", {"betas": [(0.9, 0.99), (0.5, 0.9)]}),
        ("", "--no-amsgrad --fused", {"amsgrad": [False], "fused": [True]}),
        ("amsgrad=true,False mode=strong", "", {"amsgrad": [True, False], "mode": ["strong"]}),
    ],
)
def test_values(words, flags, grid):
    assert read_optimizer(["adam", *words.split()], flags.split()) == (torch.optim.Adam, grid)


def test_seeds():
    assert read_seeds(["7", "1..3,0"]) == [7, 1, 2, 3, 0]


def test_a_dry_run_tells_what_is_left(capsys):
    main(f"run quadratic_deep --optimizer SGD --lr 1 --no-plot {QUICK}".split())
    capsys.readouterr()
    optimizers = "--optimizer SGD lr=1.0,2 --optimizer Adam"
    assert main(f"sweep quadratic_deep {optimizers} --dry-run {QUICK}".split()) == 0
    assert capsys.readouterr().out.splitlines() == [
        "done   quadratic_deep SGD lr=1.0 seed=42",
        "to do  quadratic_deep SGD lr=2.0 seed=42",
        "to do  quadratic_deep Adam seed=42",
    ]


def test_a_sweep_with_a_failure_names_it_and_exits_with_1(capsys):
    main(f"run quadratic_deep --optimizer SGD --lr 1 --no-plot {QUICK}".split())
    capsys.readouterr()
    assert main(f"sweep quadratic_deep --optimizer SGD lr=1,-1 {QUICK}".split()) == 1
    out, err = capsys.readouterr()
    assert out.startswith(
        "2 runs: 1 skipped, 1 failed\nfailed    quadratic_deep SGD lr=-1.0 seed=42"
    )
    assert err.endswith("cockpit: error: 1 of the runs failed; the same command retries them\n")
    assert main(f"sweep quadratic_deep --optimizer SGD lr=1 {QUICK}".split()) == 0


def test_without_dask_the_flag_says_what_to_install(monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "distributed", None)
    assert main(["sweep", "digits_mlp", "--optimizer", "SGD", "--dask", "127.0.0.1:8786"]) == 1
    assert "pip install" in capsys.readouterr().err


def forwarding(parameters, lr, **options):
    return torch.optim.SGD(parameters, lr, **options)


@pytest.mark.parametrize(
    "words",
    [
        "--wd 0.5 digits_mlp --optimizer SGD lr=0.1",
        f"digits_mlp --optimizer {__name__}:forwarding lr=0.1 --wd 0.5",
    ],
)
def test_wd_is_the_l2_penalty_in_any_place_and_beside_kwargs(words):
    assert main(f"run {words} -N 0 --no-plot".split()) == 0
    _, result = only_result()
    assert (result["l2_reg"], result["optimizer_hyperparams"]) == (0.5, {"lr": 0.1})


@pytest.mark.parametrize(("flag", "logs"), [("", 1), ("--no-resume", 2), ("--no_resume", 2)])
def test_no_resume_starts_an_interrupted_run_again(monkeypatch, flag, logs):
    command = "run digits_mlp --optimizer SGD lr=0.1 -N 1 --bs 600 --quantities economy --no-plot"
    with monkeypatch.context() as patch:
        patch.setattr("cockpit.runners.training.Training._train_step", lambda *_: int("broken"))
        assert main(command.split()) == 1
    assert main(f"{command} {flag}".split()) == 0
    assert len(list(Path().rglob("*__log.json"))) == logs
