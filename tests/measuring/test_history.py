from pathlib import Path

import pytest
import torch
from torch import nn

from cockpit import Cockpit, read_log
from cockpit.quantities import Loss


@pytest.fixture(autouse=True)
def no_debugging(monkeypatch):
    monkeypatch.delenv("COCKPIT_DEBUG", raising=False)


@pytest.fixture
def model():
    return nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 1))


def train_step(cockpit, model, step):
    with cockpit(step):
        model(torch.randn(5, 3)).square().mean().backward()


def evaluate(cockpit, model, step, batches, *naming):
    with cockpit.evaluating(step, *naming), torch.no_grad():
        for _ in range(batches):
            model(torch.randn(2, 3))


def events(log, kind):
    return [(event["step"], event["data"]) for event in log.events if event["event"] == kind]


def test_events_reach_the_file_with_epoch_and_rank(model, tmp_path):
    cockpit = Cockpit(model, tmp_path / "run", quantities=[Loss])
    cockpit.event(0, "started", kind="fresh", step="first", sizes=torch.tensor([1, 2]))
    cockpit.log(3, epoch_count=1)
    cockpit.events.metrics(3, {"f1": torch.tensor(0.5)})
    cockpit.events.metrics(3, {"loss": 2}, progress_bar=True)
    cockpit.events.early_stopping(3, monitor="f1", current=0.5, best=0.75, wait=1, patience=3)
    cockpit.events.checkpoint(3, Path("best.pt"), monitor="f1", score=0.5)
    cockpit.close()

    log, stamp = read_log(tmp_path / "run"), {"epoch": 1, "rank": 0}
    started = {"epoch": None, "rank": 0, "kind": "fresh", "step": "first", "sizes": [1, 2]}
    assert events(log, "started") == [(0, started)]
    assert events(log, "metrics") == [
        (3, {**stamp, "source": "logger", "metrics": {"f1": 0.5}}),
        (3, {**stamp, "source": "progress_bar", "metrics": {"loss": 2}}),
    ]
    state = {"current": 0.5, "best": 0.75, "wait": 1, "patience": 3, "stopped": False}
    assert events(log, "early_stopping") == [(3, {**stamp, "monitor": "f1", **state})]
    saved = {"path": "best.pt", "monitor": "f1", "score": 0.5}
    assert events(log, "checkpoint") == [(3, {**stamp, **saved})]


@pytest.mark.parametrize("diagnosis", [True, False])
@pytest.mark.parametrize("compiled", [False, True])
def test_the_log_counts_the_batches_of_each_phase_and_loader(model, tmp_path, compiled, diagnosis):
    model = torch.compile(model, backend="eager") if compiled else model
    cockpit = Cockpit(model, tmp_path / "run", 1, quantities="economy", diagnosis=diagnosis)
    evaluate(cockpit, model, 0, 2, "sanity")
    for step in range(2):
        train_step(cockpit, model, step)
        cockpit.events.training_loss(step, 1.0)
        evaluate(cockpit, model, step + 1, 3)
        evaluate(cockpit, model, step + 1, 1, "validation", "shifted")
    evaluate(cockpit, model, 2, 4, "test")
    assert cockpit.history.batches_seen()["test"] == 4
    cockpit.close()

    log = read_log(tmp_path / "run")
    assert log.batches_seen() == {"sanity": 2, "training": 2, "validation": 8, "test": 4}
    assert log.batches_seen("shifted") == {"validation": 2}


def test_a_block_per_batch_is_one_pass_and_named_batches_are_not_counted_twice(model):
    cockpit = Cockpit(model, quantities=[Loss])
    for index in range(3):
        with cockpit.evaluating(7, "test"):
            model(torch.randn(2, 3)), model(torch.randn(2, 3))
            cockpit.events.evaluation_batch(7, "test", index, loss=0.5)
    counted = {"epoch": None, "rank": 0, "phase": "test", "loader": 0, "batches": 3}
    assert cockpit.history.events == [{"step": 7, "event": "evaluation", "data": counted}]


def test_training_losses_are_averaged_per_epoch(model):
    cockpit = Cockpit(model, quantities=[Loss])
    for step, loss in enumerate([1.0, 2.0, 6.0, 4.0]):
        cockpit.events.epoch = step // 3
        cockpit.events.training_loss(step, torch.tensor(loss, requires_grad=True))
    assert events(cockpit.history, "training_loss") == [
        (2, {"epoch": 0, "rank": 0, "loss": 3.0, "batches": 3}),
        (3, {"epoch": 1, "rank": 0, "loss": 4.0, "batches": 1}),
    ]


@pytest.mark.parametrize(
    ("variable", "detail", "expected"),
    [("", None, 0), ("0", None, 0), ("1", None, 2), ("", True, 2), ("1", False, 0)],
)
def test_single_batches_are_recorded_on_request(model, monkeypatch, variable, detail, expected):
    monkeypatch.setenv("COCKPIT_DEBUG", variable)
    cockpit = Cockpit(model, quantities=[Loss], detail=detail)
    for index in range(2):
        cockpit.events.training_loss(index, 1.0)
        cockpit.events.evaluation_batch(2, "validation", index, loss=index / 4)
    log = cockpit.history
    outputs = [data["outputs"] for _, data in events(log, "evaluation_batch")]
    assert outputs == [{"loss": 0.0}, {"loss": 0.25}][:expected]
    assert len(events(log, "training_loss")) == (expected or 1)
    assert log.batches_seen() == {"training": 2, "validation": 2}


def test_resuming_voids_the_later_history(model, tmp_path):
    for resume, steps in ((False, range(3)), (True, range(2, 3))):
        cockpit = Cockpit(model, tmp_path / "run", quantities=[Loss], resume=resume)
        for step in steps:
            train_step(cockpit, model, step)
            evaluate(cockpit, model, step, 2)
        cockpit.close()
    assert read_log(tmp_path / "run").batches_seen() == {"validation": 6}


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda c: c.event(0, ""), "kind is a name"),
        (lambda c: c.event(-1, "saved"), "step must be at least 0"),
        (lambda c: c.evaluating(0, "valid").__enter__(), "unknown phase 'valid'.*validation"),
        (lambda c: c.events.metrics(0, [1.0]), "metrics must be a dict"),
        (lambda c: c.events.training_loss(0, torch.ones(2)), "one number"),
        (lambda c: (c.close(), c.event(0, "saved")), "closed"),
    ],
)
def test_bad_input_is_named_and_records_nothing(model, call, cause):
    cockpit = Cockpit(model, quantities=[Loss])
    with pytest.raises((TypeError, ValueError, RuntimeError), match=cause):
        call(cockpit)
    assert cockpit.history.events == []
