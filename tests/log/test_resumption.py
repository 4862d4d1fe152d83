"""What a run loses and keeps when it goes back to an earlier step."""

import pytest

from cockpit import Cockpit, read_log
from cockpit.log.resumption import Resumption
from cockpit.quantities import GradNorm
from tests.log.samples import log_of, vitals
from tests.released import build, train


def start(path, **options):
    model, optimizer = build()
    cockpit = Cockpit(model, path, 1, quantities=[GradNorm], diagnosis=False, **options)
    return cockpit, model, optimizer


def test_steps_that_start_again_leave_a_copy_of_the_old_run(tmp_path):
    run = start(tmp_path / "a")
    run[0].log(0, valid_loss=1.0, old=1)
    train(*run, range(6))
    run[0].close()
    old = (tmp_path / "a.json").read_bytes()
    run = start(tmp_path / "a", resume=True)
    run[0].log(0, valid_loss=2.0)
    train(*run, range(2))
    run[0].close()
    assert (tmp_path / "a.old1.json").read_bytes() == old
    log = read_log(tmp_path / "a")
    assert (list(log.steps), log.metrics) == ([0, 1], {0: {"valid_loss": 2.0}})


@pytest.mark.parametrize(
    ("steps", "step", "has_state", "abandons"),
    [
        (10, 10, False, False),
        (10, 5, False, True),
        (10, 0, True, False),
        (5000, 4600, False, False),
        (5000, 4600, True, False),
        (5000, 4400, True, True),
        (0, 0, False, False),
    ],
)
def test_an_interruption_is_told_from_abandoning_a_run(steps, step, has_state, abandons):
    log = log_of(vitals(0, loss=[1.0] * steps))
    assert Resumption(log, has_state).abandons(step) == abandons


def test_a_long_rollback_within_a_run_leaves_a_copy(tmp_path, monkeypatch):
    monkeypatch.setattr("cockpit.log.resumption._FEW_STEPS", 2)
    run = start(tmp_path / "a")
    train(*run, range(2))
    state = run[0].state_dict()
    train(*run, range(2, 6))
    run[0].load_state_dict(state)
    train(*run, [2])
    run[0].close()
    assert read_log(tmp_path / "a.old1").vitals["loss"].steps == list(range(6))
    assert read_log(tmp_path / "a").vitals["loss"].steps == list(range(3))


@pytest.mark.parametrize("evaluates_again", [False, True])
@pytest.mark.parametrize("last", [2, 3])
def test_what_led_to_the_checkpoint_outlasts_every_resume(tmp_path, evaluates_again, last):
    def evaluate(cockpit, loss):
        cockpit.events.evaluation_batch(2, "validation")
        cockpit.log(2, valid_loss=loss)

    run = start(tmp_path / "a")
    train(*run, range(2))
    evaluate(run[0], 1.0)
    run[0].events.checkpoint(2, "a.pt")
    state = run[0].state_dict()
    train(*run, [2])
    run[0].log(2, after_the_step=1)
    run[0].close()
    for _ in range(2):
        run = start(tmp_path / "a", resume=True)
        run[0].load_state_dict(state)
        if evaluates_again:
            evaluate(run[0], 2.0)
        train(*run, range(2, last + 1))
        run[0].close()
    log = read_log(tmp_path / "a")
    assert log.metrics == {2: {"valid_loss": 2.0 if evaluates_again else 1.0}}
    assert sorted(event["event"] for event in log.events) == ["checkpoint", "evaluation"]


def test_a_rollback_does_not_void_the_names_of_the_tensors(tmp_path):
    run = start(tmp_path / "a")
    train(*run, range(2))
    state = run[0].state_dict()
    train(*run, [2])
    run[1][0].requires_grad_(False)
    train(*run, [3])
    run[0].load_state_dict(state)
    train(*run, [2])
    log = run[0].history
    assert [tensor["name"] for tensor in log.parameters_at(2)] == ["3.weight", "3.bias"]
    assert len(log.steps[2]["grad_norm"]) == 2
