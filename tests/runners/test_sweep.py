import json
import os
import signal
from dataclasses import replace

import joblib
import numpy as np
import pytest
import torch

from cockpit import read_log
from cockpit.comparison import compare
from cockpit.runners.problems import get_problem
from cockpit.runners.results import log_of
from cockpit.runners.sweep import plan_jobs, sweep

QUICK = {"num_epochs": 1, "quantities": "economy", "track_interval": 4, "progress": False}


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def statuses(report):
    return [outcome.status for outcome in report.outcomes]


def labels(*arguments, **options):
    return [job.label for job in plan_jobs(*arguments, options)]


def test_the_plan_covers_the_grid_seed_by_seed_and_each_run_once():
    grids = [
        ("sgd", {"lr": np.array([0.1, 1])}),
        ("SGD", {"lr": 1}),
        ("Adam", {"betas": (0.0, 0.9)}),
    ]
    settings = ["SGD lr=0.1", "SGD lr=1.0", "Adam betas=(0.0, 0.9)"]
    assert labels("digits_mlp", grids, range(2), batch_size=[8, 16], num_epochs=[3]) == [
        f"digits_mlp {setting} batch_size={size} seed={seed}"
        for seed in range(2)
        for setting in settings
        for size in (8, 16)
    ]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"problems": "digit_mlp"}, "did you mean digits_mlp"),
        ({"problems": "two_d_beale"}, "has no default batch_size"),
        ({"optimizers": "SGD"}, "optimizers is a dict"),
        ({"optimizers": {"Adamm": {}}}, "try Adam"),
        ({"optimizers": {"SGD": {"rate": 1}}}, "SGD has no hyperparameter 'rate'; it has lr"),
        ({"optimizers": {"SGD": {"lr": []}}}, "lr has no value"),
        ({"optimizers": {"SGD": [0.1]}}, "a grid is a dict"),
        ({"optimizers": {lambda params, lr: None: {}}}, "needs a value for lr"),
        ({"optimizers": {"SGD": {}, type("SGD", (torch.optim.SGD,), {}): {}}}, "would share"),
        ({"seeds": 3}, "seeds lists the seeds"),
        ({"seeds": []}, "at least one"),
        ({"epochs": 3}, "no option 'epochs'"),
        ({"quantities": "all"}, "unknown configuration"),
        ({"track_interval": 0}, "track_interval must be at least 1"),
    ],
)
def test_a_mistake_raises_before_anything_runs(tmp_path, arguments, cause):
    with pytest.raises((TypeError, ValueError), match=cause):
        sweep(**{"problems": "digits_mlp", "optimizers": {"SGD": {}}, **arguments})
    assert list(tmp_path.iterdir()) == []


def test_finished_and_diverged_runs_are_skipped_and_compared(without_processes):
    first = sweep("quadratic_deep", {"SGD": {"lr": [0.1, 1e12]}}, **QUICK)
    second = sweep("quadratic_deep", {"SGD": {"lr": [0.1, 1e12, 0.5]}}, **QUICK)
    assert statuses(first) == ["finished", "diverged"]
    assert statuses(second) == ["skipped", "skipped", "finished"]
    assert second.result_files[:2] == first.result_files

    (comparison,) = compare("results")
    assert [(s.label, s.diverged) for s in comparison.shown] == [
        *(("SGD lr=0.5", 0), ("SGD lr=0.1", 0), ("SGD lr=1e+12", 1))
    ]
    assert "Alpha" in [panel.title for panel in comparison.screen().panels]


def test_neither_another_schedule_nor_a_damaged_result_counts_as_finished(without_processes):
    def run(**options):
        return sweep("quadratic_deep", {"SGD": {"lr": 0.1}}, **QUICK, **options)

    halved = {"lr_schedule": lambda epochs: lambda epoch: 0.5}
    reports = [run(), run(**halved), run(), run(**halved)]
    assert [statuses(r) for r in reports] == [["finished"], ["finished"], ["skipped"], ["skipped"]]
    assert len(compare("results")[0].settings) == 2
    reports[0].result_files[0].write_text("{")
    assert statuses(run()) == ["finished"]


def test_a_run_that_leaves_no_result_here_has_failed(monkeypatch):
    monkeypatch.setattr("cockpit.runners.sweep.PackedCall.run", lambda sent: (sent.number, None))
    (failed,) = sweep("quadratic_deep", {"SGD": {}}, **QUICK).failed
    assert "do the workers share that disk?" in failed.reason


def test_runs_at_a_time_share_the_cores(monkeypatch):
    monkeypatch.setattr(joblib, "cpu_count", lambda: 12)
    monkeypatch.setattr(
        "cockpit.runners.sweep.PackedCall.run", lambda e: (e.number, str(e.threads))
    )
    for n_jobs, threads in ((None, "None"), (2, "6"), (8, "4")):
        report = sweep("quadratic_deep", {"SGD": {}}, range(3), n_jobs=n_jobs, **QUICK)
        assert [outcome.reason for outcome in report.outcomes] == [threads] * 3


def test_a_back_end_that_cannot_stream_results_serves_too(without_processes):
    class Batched(joblib.parallel.ThreadingBackend):
        supports_return_generator = False  # As Ray's, which builds on multiprocessing's.

    with joblib.parallel_config(backend=Batched(), n_jobs=2):
        assert statuses(sweep("quadratic_deep", {"SGD": {}}, **QUICK)) == ["finished"]


@pytest.mark.slow
def test_a_sweep_survives_a_failure_and_a_crash_and_retries_them():
    class Fragile(torch.optim.SGD):
        def step(self, closure=None):
            if self.defaults["lr"] == 0.2 and "MENDED" not in os.environ:
                signal.raise_signal(signal.SIGKILL)
            return super().step(closure)

    problem = replace(get_problem("quadratic_deep"), name="mine")
    report = sweep(problem, {Fragile: {"lr": [-1, 0.2, 0.1]}}, n_jobs=2, **QUICK)
    assert statuses(report) == ["failed", "failed", "finished"]
    assert str(report).startswith("3 runs: 1 finished, 2 failed\n")
    assert "mine Fragile lr=-1.0 seed=42: ValueError" in str(report)
    assert "mine Fragile lr=0.2 seed=42: its process died of SIGKILL" in str(report)
    assert "Traceback" in report.failed[0].output_file.read_text()

    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("MENDED", "1")
        again = sweep(problem, {Fragile: {"lr": [0.2, 0.1]}}, **QUICK)
    assert statuses(again) == ["finished", "skipped"]
    assert [len(setting.runs) for setting in compare(again.result_files)[0].settings] == [1, 1]


@pytest.mark.slow
@pytest.mark.parametrize("workers", [1, 2])
def test_dask_runs_the_sweep_on_its_workers(workers, tmp_path):
    distributed = pytest.importorskip("distributed")
    from cockpit.cli import main

    (tmp_path / "tracing.py").write_text(
        "import os, torch\n"
        "class Tracing(torch.optim.SGD):\n"
        "    def __init__(self, params, lr):\n"
        "        print(os.getppid())\n"
        "        if lr > 1:\n"
        "            os._exit(9)\n"
        "        super().__init__(params, lr)\n"
    )
    cluster = distributed.LocalCluster(
        n_workers=workers,
        threads_per_worker=1,
        host="127.0.0.1",
        dashboard_address=None,
        scheduler_kwargs={"dashboard": False, "dashboard_address": "127.0.0.1:0"},
        worker_dashboard_address=None,
        local_directory=tmp_path / "dask",
    )
    flags = "sweep quadratic_deep --optimizer tracing:Tracing lr=2,0.1 -N 1 --quantities economy"
    with cluster, distributed.Client(cluster, set_as_default=False) as client:
        pids = set(client.run(os.getpid).values())
        assert main([*flags.split(), "--dask", cluster.scheduler_address]) == 1
        assert set(client.run(os.getpid).values()) == pids
    parents = [int(file.read_text().split()[0]) for file in tmp_path.rglob("*__output.txt")]
    assert len(parents) == 2 and set(parents) <= pids
    (result,) = tmp_path.glob("results/*/*/*/*.json")
    assert json.loads(result.read_text())["optimizer_hyperparams"] == {"lr": 0.1}
    assert 0 in read_log(log_of(result)).steps
