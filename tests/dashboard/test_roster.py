"""The names, groups and ranks of a folder's runs, against `cockpit compare`."""

import re

import pytest

from cockpit.comparison import compare
from cockpit.dashboard import run_registry
from cockpit.dashboard.roster import title_of
from cockpit.dashboard.run_registry import RunRegistry
from cockpit.runners.results import log_of, run_folder
from tests.comparison.trees import result, save_log
from tests.dashboard.sweeps import RANKED, save_run, save_sweep

pytestmark = pytest.mark.filterwarnings("error")


@pytest.fixture(autouse=True)
def unhurried(monkeypatch):
    monkeypatch.setattr(run_registry, "_LONG_READING_SECONDS", float("inf"))
    monkeypatch.setattr(run_registry, "_SCAN_SECONDS", 0)


def standings(registry):
    listing = registry.listing()
    return listing.roster.standings(registry.outcomes(listing))


def badges(table):
    return {row["label"]: row["badge"] for row in table["rows"] if row["badge"]}


def test_the_table_is_that_of_cockpit_compare(tmp_path):
    registry = RunRegistry(save_sweep(tmp_path), 0)
    table = standings(registry)
    titles, *lines = str(compare(tmp_path, every_setting=True)[0]).split("\n\n")[1].splitlines()
    printed = [re.split("  +", line) for line in lines]
    assert ["Run", *table["columns"]] == re.split("  +", titles)
    rows = [[row["label"] + " *" * bool(row["badge"]), *row["cells"]] for row in table["rows"]]
    assert sorted(rows) == sorted(printed)
    assert [row["label"] for row in table["rows"]] == RANKED
    assert badges(table) == {"Adam lr=0.001": "best", "SGD lr=0.1": "best SGD"}
    labels = {f"{setting}, seed {seed}" for setting in RANKED for seed in (1, 2)}
    assert set(registry.listing().labels.values()) == labels


def test_unfinished_and_older_runs_have_rows_of_their_own_and_never_win(tmp_path):
    save_run(tmp_path, result(lr=0.1, valid=0.5))
    save_run(tmp_path, result(lr=0.1, valid=0.98), time="2019-01-01-00-00-00")
    save_run(tmp_path, result(lr=0.01, valid=0.4))
    file, _ = save_run(tmp_path, result(lr=0.3, valid=0.99))
    waiting = file.rename(tmp_path / "waiting")
    registry = RunRegistry(tmp_path, 0)
    table = standings(registry)
    column = table["columns"].index("Valid acc.")
    assert {
        re.sub(", num_epochs=4", "", r["label"]): r["cells"][column] for r in table["rows"]
    } == {
        "SGD lr=0.1": "50.00%",
        "SGD lr=0.01": "40.00%",
        "SGD lr=0.3 (unfinished)": "99.00%",
        "SGD lr=0.1 (older)": "98.00%",
    }
    assert badges(table) == {"SGD lr=0.1": "best"}
    waiting.rename(file)
    assert badges(standings(registry)) == {"SGD lr=0.3": "best"}


def test_plain_logs_are_grouped_by_seed_and_ranked_once_all_are_read(tmp_path):
    for name, loss in {"wide/seed1": 1.0, "wide/seed2": 3.0, "deep/seed1": 1.5}.items():
        save_log(tmp_path / name, {90: {"mini_batch_loss": 1.0}}, {10: {"valid_loss": loss}})
    registry = RunRegistry(tmp_path, 0)
    early = registry.listing().roster.standings({})
    assert (badges(early), early["notes"]) == ({}, ["3 logs still to be read."])
    table = standings(registry)
    assert [[row["label"], *row["cells"]] for row in table["rows"]] == [
        ["deep", "1", "1.000", "1.500", "90"],
        ["wide", "2", "1.000 ± 0", "2.000 ± 1.4", "90"],
    ]
    assert (badges(table), table["rows"][0]["ages"]) == (
        {"deep": "best"},
        "valid loss as of step 10",
    )
    save_log(tmp_path / "deep/seed1", None, {10: {"valid_loss": 2.5}})  # The first is moved aside.
    assert badges(standings(registry)) == {"wide": "best"}


def test_results_of_other_code_are_not_pooled_as_seeds(tmp_path):
    for seed, (code, valid) in enumerate({"before": 0.5, "after": 0.7}.items()):
        content = result(seed=seed, valid=valid, identity={"optimizer": code})
        save_run(tmp_path, content, time=f"202{seed}-01-01-00-00-00")
    labels = [row["label"] for row in standings(RunRegistry(tmp_path, 0))["rows"]]
    assert labels == [setting.label for setting in compare(tmp_path)[0].shown]
    assert labels == ["SGD (code 2) lr=0.1", "SGD (code 1) lr=0.1"]


def test_each_problem_has_its_own_best(tmp_path):
    for problem, valid in (("easy", 0.9), ("hard", 0.4)):
        for lr in (0.1, 0.2):
            save_run(tmp_path, result(lr=lr, valid=valid - lr, problem=problem))
    assert list(badges(standings(RunRegistry(tmp_path, 0)))) == [
        "easy SGD lr=0.1",
        "hard SGD lr=0.1",
    ]


def test_a_result_file_that_links_out_of_the_folder_is_not_read(tmp_path):
    file, _ = save_run(tmp_path / "runs", result(valid=0.5))
    other, _ = save_run(tmp_path / "private", result("Secret", valid=0.7))
    file.unlink()
    file.symlink_to(other)
    (row,) = standings(RunRegistry(tmp_path / "runs", 0))["rows"]
    assert row["label"] == "SGD lr=0.1" and "50.00%" in row["cells"]


def test_a_title_says_which_run_it_is(tmp_path):
    folder = run_folder(tmp_path, "digits", "Adam", {"lr": 3e-4, "betas": (0.9, 0.99)}, 64, 20)
    assert title_of(log_of(folder / "random_seed__7__2020-01-01-00-00-00.json")) == (
        "digits Adam seed 7: betas=[0.9, 0.99], lr=0.0003, num_epochs=20, batch_size=64"
    )
    assert title_of(log := save_log(tmp_path / "wide" / "run.json")) == "run"
    save_log(tmp_path / "deep" / "run.json")
    assert title_of(log) == "wide/run"
