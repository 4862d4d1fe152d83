"""Runs of other code or data are neither continued, skipped, overwritten nor pooled."""

import shutil
from functools import partial
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.utils.data import Dataset

from cockpit.cli import main
from cockpit.comparison import compare
from cockpit.runners.problems import Data, Samples
from cockpit.runners.scheduled_runner import ScheduleCockpitRunner
from cockpit.runners.sweep import sweep
from tests.runners.running import LR, blobs, run, tiny_problem
from tests.runners.test_own_problems import OldStyle

pytestmark = pytest.mark.filterwarnings("error::cockpit.errors.CockpitWarning")


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def optimizer_with(factor):
    calls = []

    class Mine(torch.optim.SGD):
        def step(self):
            calls.append(factor)
            for parameter in self.param_groups[0]["params"]:
                parameter.data -= factor * parameter.grad

    return Mine


def train(problem=None, optimizer=torch.optim.SGD, stop=None, folder="out", **options):
    """The steps that were taken."""

    def after_step(step):
        steps.append(step)
        if step == stop:
            raise KeyboardInterrupt

    steps, runner = [], ScheduleCockpitRunner(optimizer, LR, [])
    options |= {"plot_schedule": after_step, "show_plots": False, "save_final_plot": False}
    options["cockpit_options"] = {"diagnosis": False}
    run(runner, problem or tiny_problem(), folder, skip_if_exists=True, **options)
    return steps


def names(folder="out"):
    (comparison,) = compare(folder)
    return {setting.name: len(setting.runs) for setting in comparison.settings}


def data_with(test):
    return tiny_problem(data=lambda _: Data(blobs(), blobs(10, 1), test))


CHANGES = {
    "optimizer": ({"optimizer": optimizer_with(0.1)}, {"optimizer": optimizer_with(0.2)}, "code"),
    "partial": ({}, {"optimizer": partial(torch.optim.SGD, momentum=0.9)}, "code"),
    "network": ({}, {"problem": tiny_problem(network=lambda: nn.Linear(4, 3))}, "problem"),
    "penalty": ({}, {"problem": tiny_problem(l2_reg=0.1)}, "problem"),
    "data": ({}, {"problem": data_with(blobs(10, 3))}, "data"),
    "transform": (
        {"problem": data_with(Samples(*blobs(), lambda x: x + 1))},
        {"problem": data_with(Samples(*blobs(), lambda x: x + 2))},
        "data",
    ),
}


@pytest.mark.sampled(3)
@pytest.mark.parametrize(("old", "new", "word"), CHANGES.values(), ids=CHANGES)
def test_a_change_makes_another_run(old, new, word):
    with pytest.raises(KeyboardInterrupt):
        train(stop=4, **old)
    assert train(**new) == list(range(6))
    assert train(**old) == [3, 4, 5]
    assert train(**old) == train(**new) == []
    assert len(train(random_seed=1, **new)) == 6
    found = names()
    assert [name.partition(" ")[2] for name in sorted(found)] == [f"({word} 1)", f"({word} 2)"]
    assert sorted(found.values()) == [1, 2]


def test_another_schedule_is_not_skipped():
    train()
    assert len(train(lr_schedule=lambda _: lambda epoch: 0.5**epoch)) == 6


def test_versions_in_trees_of_their_own_are_named_after_those():
    train(optimizer=optimizer_with(0.1), folder="out/before")
    train(optimizer=optimizer_with(0.2), folder="out/after", random_seed=1)
    assert names() == {"Mine (before)": 1, "Mine (after)": 1}


def test_data_that_the_seed_draws_is_the_same_data():
    def data(_):
        return Data(*[(torch.randn(8, 4), torch.randint(3, (8,))) for _ in range(3)])

    for seed in (1, 2):
        train(tiny_problem(data=data), random_seed=seed)
    assert names() == {"SGD": 2}


class Files(Dataset):
    def __init__(self, folder):
        self.files = sorted(Path(folder).iterdir())

    def __len__(self):
        return len(self.files)

    def __getitem__(self, index):
        return torch.full((4,), float(self.files[index].read_text())), index % 3


class OldStyleOnFiles(OldStyle):
    def set_up(self):
        super().set_up()
        self.loaders = {"train": torch.utils.data.DataLoader(Files("a"), self._batch_size)}


@pytest.mark.parametrize(
    "problem", [tiny_problem(data=lambda folder: Data(*[Files(folder)] * 3)), OldStyleOnFiles]
)
def test_files_count_by_their_content_and_not_their_path(problem):
    Path("a").mkdir()
    for index in range(24):
        Path("a", f"{index:02}").write_text("0.5")
    options = {"batch_size": 8, "num_epochs": 2}
    with pytest.raises(KeyboardInterrupt):
        train(problem, stop=4, data_dir="a", **options)
    assert train(problem, data_dir=shutil.copytree("a", "b"), **options) == [3, 4, 5]
    Path("a", "23").write_text("0.6")
    assert len(train(problem, data_dir="a", **options)) == 6


def statuses(optimizer, problem):
    report = sweep(problem, {optimizer: {"lr": 0.1}}, quantities=[], progress=False)
    return [outcome.status for outcome in report.outcomes]


def test_a_sweep_runs_edited_code_again(without_processes):
    for factor, status in ((0.1, "finished"), (0.2, "finished"), (0.1, "skipped")):
        assert statuses(optimizer_with(factor), tiny_problem()) == [status]
    assert names("results") == {"Mine (code 1)": 1, "Mine (code 2)": 1}


@pytest.mark.slow
def test_a_sweep_knows_the_results_of_its_processes():
    optimizer, problem = optimizer_with(0.1), tiny_problem(loss=nn.CrossEntropyLoss())
    train(problem, optimizer)
    assert statuses(optimizer, problem) + statuses(optimizer, problem) == ["finished", "skipped"]


def test_a_sweep_on_another_text_is_not_done(capsys):
    Path("a.txt").write_text("the quick brown fox. " * 20)
    Path("b.txt").write_text("Lorem ipsum dolor sit amet, " * 20)
    shutil.copy("a.txt", "c.txt")
    words = "text_char_rnn --optimizer SGD lr=0.1 -N 0 --bs 1 --data-dir"
    assert main(f"run {words} a.txt --no-plot".split()) == 0
    for text, state in (("a", "done"), ("b", "to do"), ("c", "done")):
        capsys.readouterr()
        assert main(f"sweep {words} {text}.txt --dry-run".split()) == 0
        assert capsys.readouterr().out.startswith(state)


def test_two_functions_of_one_name_in_a_grid_are_refused():
    def with_rule(parameters, rule):
        return torch.optim.SGD(parameters, rule())

    with pytest.raises(ValueError, match="rename one's function"):
        sweep(tiny_problem(), {with_rule: {"rule": [lambda: 0.1, lambda: 0.2]}})
