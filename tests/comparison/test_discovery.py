import math
import shutil

import pytest

from cockpit import CockpitWarning
from cockpit.comparison import compare
from cockpit.comparison.discovery import find_runs
from tests.comparison.trees import norms, result, save, save_log

pytestmark = pytest.mark.filterwarnings("error")


def labels(paths):
    (comparison,) = compare(paths)
    return {setting.label: len(setting.runs) for setting in comparison.shown}


def test_every_way_to_name_a_run_finds_its_result_and_its_log(tmp_path, monkeypatch):
    file = save(tmp_path, result(), log=norms(1))
    (log,) = file.parent.glob("cockpit/*.json")
    monkeypatch.chdir(log.parent)
    ways = [tmp_path, file.parent, file, file.with_suffix(""), log, log.parent, log.name, "."]
    for paths in [*([way] for way in ways), ways]:
        (run,) = find_runs(paths)
        assert (run.source.resolve(), run.log_file.resolve()) == (file, log)


def test_a_log_beside_its_result_as_in_2020(tmp_path):
    file = save(tmp_path, result())
    log = save_log(file.with_name(f"{file.stem}__log.json"), norms(1))
    assert [run.log_file for run in find_runs([tmp_path])] == [log]


def test_a_result_file_under_another_name(tmp_path):
    shutil.copy(save(tmp_path / "tree", result("Adam")), tmp_path / "best.json")
    assert labels(tmp_path / "best.json") == {"Adam lr=0.1": 1}


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        (["sgd_seed1", "sgd_seed2", "adam-seed=1"], {"sgd": 2, "adam": 1}),
        (["sgd/seed1/log", "sgd/seed2/log", "adam/seed1/log"], {"sgd": 2, "adam": 1}),
        (["a/seed_1", "a/seed_2"], {"a": 2}),
        (
            ["lr0.1", "lr0.2", "linseed1", "linseed2"],
            dict.fromkeys(["lr0.1", "lr0.2", "linseed1", "linseed2"], 1),
        ),
    ],
)
def test_logs_are_named_and_grouped_by_their_paths(tmp_path, names, expected):
    assert labels([save_log(tmp_path / f"{name}.json", norms(1)) for name in names]) == expected


def test_a_seed_in_a_folder_above_all_logs_is_not_theirs(tmp_path):
    for name in ("a", "b"):
        save_log(tmp_path / "seed7" / f"{name}.json", norms(1))
    assert labels(tmp_path) == {"a": 1, "b": 1}


def test_a_log_that_ends_in_nan_has_diverged(tmp_path):
    log = save_log(
        tmp_path / "a.json", {0: {"mini_batch_loss": 2}, 1: {"mini_batch_loss": math.nan}}
    )
    assert find_runs([log])[0].diverged


def test_other_files_in_a_folder_are_passed_over(tmp_path):
    for name in ("a.json", "a.old1.json", ".ipynb_checkpoints/a.json"):
        save_log(tmp_path / name, norms(1))
    (tmp_path / "config.json").write_text('{"lr": 0.1}')
    (tmp_path / "loop").symlink_to(tmp_path)
    assert labels(tmp_path) == {"a": 1}


def test_damaged_and_unfinished_runs_in_a_tree_are_left_out_aloud(tmp_path):
    save(tmp_path, result(seed=1))
    save(tmp_path, result(seed=2)).write_text('{"testproblem"')
    save(tmp_path, result(seed=3), log=norms(1)).unlink()
    with pytest.warns(CockpitWarning) as caught:
        assert labels(tmp_path) == {"SGD lr=0.1": 1}
    damaged, unfinished = (str(warning.message) for warning in caught)
    assert "random_seed__2" in damaged and "cut off" in damaged
    assert "1 unfinished run" in unfinished and "random_seed__3" in unfinished


def test_an_unfinished_run_can_be_named_beside_results(tmp_path):
    save(tmp_path / "tree", result())
    log = save_log(tmp_path / "running.json", norms(1))
    assert labels([tmp_path / "tree", log]) == {"SGD lr=0.1": 1, "running": 1}


def test_a_seed_that_was_run_again_counts_once(tmp_path):
    save(tmp_path, result(valid=0.5), time="2020-01-01-00-00-00")
    save(tmp_path, result(valid=0.7), time="2021-01-01-00-00-00")
    with pytest.warns(CockpitWarning, match="1 older run"):
        (comparison,) = compare(tmp_path)
    assert comparison.chosen[0].finals("valid_accuracy") == [0.7]


def test_the_same_run_in_two_trees_is_a_before_and_an_after(tmp_path):
    for tree in ("before", "after"):
        save(tmp_path / tree, result())
    save(tmp_path / "after", result("Adam"))
    assert set(labels(tmp_path)) == {"SGD (before) lr=0.1", "SGD (after) lr=0.1", "Adam lr=0.1"}


def test_other_seeds_in_another_tree_join_the_setting(tmp_path):
    save(tmp_path / "monday", result(seed=1, lr=1))
    save(tmp_path / "tuesday", result(seed=2, lr=1.0))
    assert list(labels(tmp_path).values()) == [2]


def test_problems_are_never_mixed(tmp_path):
    for problem in ("a", "b"):
        save(tmp_path, result(problem=problem))
    assert [(c.problem, len(c.settings)) for c in compare(tmp_path)] == [("a", 1), ("b", 1)]
