import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from cockpit import CockpitWarning, LogError, read_log
from cockpit.runners.results import log_of
from cockpit.runners.scheduled_runner import ScheduleCockpitRunner
from tests.runners.interruptible import train
from tests.runners.running import LR, run, tiny_problem


def contents(runner):
    """The log on the disk, without its clock."""
    log = read_log(log_of(runner.result_file))
    values = {s: {k: v for k, v in row.items() if k != "time"} for s, row in log.steps.items()}
    events = sorted(json.dumps(event, sort_keys=True) for event in log.events)
    return {"values": values, "notes": log.notes, "metrics": log.metrics, "events": events}


def interrupt(folder, at, **options):
    def after_step(step):
        if step == at:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        train(folder, after_step, **options)


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    result, runner = train(tmp_path_factory.mktemp("unbroken"))
    return result, contents(runner)


def check_resumes(folder, first_step, unbroken):
    steps = []
    result, runner = train(folder, steps.append)
    assert steps == list(range(first_step, 9))
    assert result == unbroken[0]
    assert contents(runner) == unbroken[1]
    files = {path for path in folder.rglob("*") if path.is_file()}
    assert files == {runner.result_file, log_of(runner.result_file)}


@pytest.mark.sampled(4)
@pytest.mark.parametrize("interruptions", [[1], [3], [5], [4, 8]])
def test_resumes_to_the_same_result_and_log(tmp_path, unbroken, interruptions):
    for step in interruptions:
        interrupt(tmp_path, step)
    check_resumes(tmp_path, interruptions[-1] // 3 * 3, unbroken)


@pytest.mark.slow
def test_resumes_after_a_kill_but_not_while_the_run_lives(tmp_path, unbroken, monkeypatch):
    monkeypatch.chdir(Path(__file__).parents[2])
    command = [sys.executable, "-m", "tests.runners.interruptible", tmp_path]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            assert process.stdout.readline() == "stalled\n"
            with pytest.raises(LogError, match="another Cockpit is writing"):
                train(tmp_path)
        finally:
            process.kill()
    check_resumes(tmp_path, 3, unbroken)


@pytest.mark.parametrize("options", [{"lr_schedule": None}, {"resume": False}])
def test_another_schedule_or_resume_false_starts_anew(tmp_path, options):
    interrupt(tmp_path, 4, quantities=[])
    steps = []
    train(tmp_path, steps.append, quantities=[], **options)
    assert steps == list(range(9))
    assert len(list(tmp_path.rglob("*__log.json"))) == 2


def test_a_damaged_checkpoint_is_named_and_kept(tmp_path):
    interrupt(tmp_path, 4, quantities=[])
    (checkpoint,) = tmp_path.rglob("*.pt")
    checkpoint.write_bytes(checkpoint.read_bytes()[:100])
    with pytest.raises(ValueError, match=f"{checkpoint.name}: .* damaged.* resume=False"):
        train(tmp_path, quantities=[])
    assert checkpoint.exists()


def test_a_checkpoint_of_another_network_is_named(tmp_path):
    interrupt(tmp_path, 4, quantities=[])
    (checkpoint,) = tmp_path.rglob("*.pt")
    state = torch.load(checkpoint, weights_only=True)
    state["task"]["0.weight"] = torch.zeros(2, 2)
    torch.save(state, checkpoint)
    with pytest.raises(ValueError, match="cannot go on from this checkpoint"):
        train(tmp_path, quantities=[])


def test_training_goes_on_if_the_optimizer_cannot_be_saved(tmp_path):
    def with_function(parameters, lr):
        return torch.optim.SGD([{"params": parameters, "rule": lambda: None}], lr)

    runner = ScheduleCockpitRunner(with_function, LR, [], plot=False)
    with pytest.warns(CockpitWarning, match="checkpoint cannot be written") as caught:
        result = run(runner, tiny_problem(), tmp_path)
    assert (len(caught), len(result["test_losses"])) == (1, 3)


def test_tensorboard_shows_each_step_of_a_resumed_run_once(tmp_path):
    events = pytest.importorskip("tensorboard.backend.event_processing.plugin_event_accumulator")
    interrupt(tmp_path, 5, quantities=[], tb_log=True)
    result, runner = train(tmp_path, quantities=[], tb_log=True)
    board = events.EventAccumulator(str(runner.result_file.parent), {"tensors": 0}).Reload()
    losses = board.Tensors("mini_batch_loss")
    assert [event.step for event in losses] == list(range(9))
    assert [e.tensor_proto.float_val[0] for e in losses] == result["minibatch_train_losses"]
    assert [event.step for event in board.Tensors("valid_loss")] == [0, 3, 6, 9]
