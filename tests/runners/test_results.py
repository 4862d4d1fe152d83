import subprocess
import sys

import pytest

from cockpit.runners.results import (
    claim_result_file,
    find_result,
    log_of,
    replacing,
    run_folder,
    write_result,
)


def test_folder_is_named_as_in_deepobs(tmp_path):
    hyperparams = {"nesterov": False, "lr": 0.1, "momentum": 0.0}
    setting = "num_epochs__50__batch_size__128__l2_reg__0.e+00__lr__1.e-01__momentum__0.e+00"
    assert run_folder(tmp_path, "mnist_logreg", "SGD", hyperparams, 128, 50, 0.0) == (
        tmp_path / "mnist_logreg" / "SGD" / f"{setting}__nesterov__False"
    )


@pytest.mark.parametrize(
    ("value", "spelled"),
    [
        (100.0, "1.e+02"),
        (0.999, "9.99e-01"),
        (10**-1.8, "1.5848931925e-02"),
        (float("inf"), "inf"),
        (3, "3"),
        ((0.9, 0.99), "(0.9, 0.99)"),
        ("../up", "..-up"),
        (max, "max"),
    ],
)
def test_spelling_of_values(value, spelled):
    folder = run_folder("out", "p", "SGD", {"x": value}, 2, 1)
    assert folder.name == f"num_epochs__1__batch_size__2__x__{spelled}"


def test_only_a_finished_run_of_that_seed_is_found(tmp_path):
    run = (tmp_path, "p", "SGD", {"lr": 0.1}, 2, 1, None)
    assert find_result(*run, 4) is None
    first, second, other = (claim_result_file(run_folder(*run), seed) for seed in (4, 4, 42))
    assert first != second
    assert log_of(first).name == f"{first.stem}__log.json"
    write_result(other, {})
    assert find_result(*run, 4) is None
    write_result(first, {})
    write_result(second, {})
    assert find_result(*run, 4) == second


def test_a_failed_write_keeps_the_old_file(tmp_path):
    file = tmp_path / "a"
    file.write_text("old")
    with pytest.raises(OSError, match="full"), replacing(file) as draft:
        draft.write_text("half")
        raise OSError("the disk is full")
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]


def test_finding_results_loads_no_torch():
    code = "import sys, cockpit.runners.results; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
