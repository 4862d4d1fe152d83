import gzip
import json
import random
from functools import partial

import pytest

from cockpit.dashboard import follower as module
from cockpit.dashboard.follower import Follower
from cockpit.log import LogWarning, read_log
from cockpit.log.paths import find_log
from tests.dashboard.runs import Training


def following(path):
    follower = Follower(partial(find_log, path))
    follower.poll()
    return follower


def contents(log):
    return log.steps, log.notes, log.metrics, log.events, log.findings, log.meta


@pytest.fixture
def full_readings(monkeypatch):
    paths, read = [], module.read_records
    monkeypatch.setattr(module, "read_records", lambda path: (paths.append(path), read(path))[1])
    return paths


def test_a_growing_log_is_read_once(training, full_readings):
    follower = following(training.path)
    assert not follower.poll()
    for steps in (1, 7, 30):
        training.train(steps)
        assert follower.poll()
        assert contents(follower.log) == contents(read_log(training.path))
    assert len(full_readings) == 1
    assert (follower.generation, follower.is_torn) == (0, False)


def test_a_write_may_be_seen_at_any_byte(training, tmp_path, full_readings):
    before = training.path.read_bytes()
    after = training.train(3).path.read_bytes()
    after = after.replace(b'"40.pt"', '"größe.pt"'.encode())
    path = tmp_path / "slow.json"
    path.write_bytes(before)
    follower, size, generator = following(path), len(before), random.Random(0)
    while size < len(after):
        size += generator.randint(1, 3)
        path.write_bytes(after[:size])
        follower.poll()
        assert not follower.trouble
    assert contents(follower.log) == contents(read_log(path))
    assert (len(full_readings), follower.is_torn) == (1, False)


def test_a_resume_record_voids_later_steps(training):
    follower = following(training.path)
    training.close()
    resumed = Training(training.path, resume=True)
    resumed.step = 15
    resumed.append({"step": 15, "resume": True})
    resumed.train(2, alpha=0.75).close()
    assert follower.poll()
    assert list(follower.log.steps) == list(range(17))
    assert follower.log.steps[16]["alpha"] == 0.75
    assert [event["step"] for event in follower.log.events] == [0, 10]


def test_a_torn_log_is_followed_through_its_repair(training):
    training.close()
    training.path.write_bytes(training.path.read_bytes()[:-60])
    with pytest.warns(LogWarning):
        follower = following(training.path)
        resumed = Training(training.path, resume=True)
    assert (follower.is_torn, max(follower.log.steps)) == (True, 38)
    resumed.step = 39
    resumed.train(5).close()
    assert follower.poll()
    assert not follower.is_torn
    assert contents(follower.log) == contents(read_log(training.path))


@pytest.mark.parametrize("steps", [3, 80])
def test_a_new_run_takes_the_place_of_the_old(training, steps):
    follower = following(training.path)
    training.close()
    Training(training.path).train(steps, alpha=0.5).close()
    assert follower.poll()
    assert follower.log.series("alpha").values == [0.5] * steps
    assert follower.generation == 1


def test_a_longer_log_copied_over_the_file_is_not_taken_for_growth(training, tmp_path):
    follower = following(training.path)
    other = Training(tmp_path / "other").train(80, alpha=0.5)
    other.close()
    training.close()
    training.path.write_bytes(other.path.read_bytes())
    assert follower.poll()
    assert follower.log.series("alpha").values == [0.5] * 80


def test_a_deleted_log_stays_until_another_comes(training):
    follower = following(training.path)
    training.close()
    training.path.unlink()
    assert not follower.poll()
    assert (follower.is_absent, len(follower.log.steps)) == (True, 40)
    Training(training.path).train(2).close()
    assert follower.poll()
    assert (follower.trouble, len(follower.log.steps)) == ("", 2)


def test_a_log_may_be_packed_when_its_run_ends(training):
    follower = following(training.path.with_suffix(""))
    training.train(5).close()
    training.path.with_suffix(".json.gz").write_bytes(gzip.compress(training.path.read_bytes()))
    training.path.unlink()
    assert follower.poll()
    assert len(follower.log.steps) == 45


def test_an_older_layout_is_read_anew_when_it_changes(tmp_path):
    path = tmp_path / "old.json"
    path.write_text(json.dumps({"0": {"Loss": 2.0}}))
    follower = following(path)
    path.write_text(json.dumps({"0": {"Loss": 2.0}, "1": {"Loss": 1.0}}))
    assert follower.poll()
    assert follower.log.series("mini_batch_loss").values == [2.0, 1.0]


@pytest.mark.parametrize(
    ("record", "cause"),
    [
        ("nonsense", "invalid JSON at line 51"),
        ('{"step": 40, "values": {"alpha": "high"}}', "must be a number"),
        ('{"step": 40, "step": 41}', "appears twice"),
        ('{"step": 40, "metrics": {"a": ' + "[" * 5000 + "]" * 5000 + "}}", "nested more than"),
        ('{"format": "cockpit-log", "version": 1}', "a second header"),
    ],
    ids=["syntax", "type", "duplicate", "depth", "header"],
)
def test_damage_is_named_and_the_earlier_steps_stay(training, record, cause):
    follower = following(training.path)
    training.close()
    training.path.write_text(training.path.read_text()[:-3] + f",\n{record}\n]\n")
    assert not follower.poll()
    assert cause in follower.trouble
    assert str(training.path.parent) not in follower.trouble
    assert len(follower.log.steps) == 40


def test_a_log_cannot_grow_past_the_size_limit(training, monkeypatch):
    monkeypatch.setenv("COCKPIT_MAX_LOG_MB", "1")
    follower = following(training.path)
    training.append({"step": 40, "metrics": {"note": "x" * 10**6}})
    assert not follower.poll()
    assert "COCKPIT_MAX_LOG_MB" in follower.trouble
