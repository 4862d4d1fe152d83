import sys
from copy import copy

import pytest

from cockpit.log import Log
from cockpit.log.records import decode
from tests.log.samples import HEADER, contents, log_of, loss

BIAS = [{"name": "bias", "shape": [2]}]


def test_an_empty_log_answers_every_question():
    log = Log()
    assert (log.steps, log.notes, log.metrics, log.events, log.path) == ({}, {}, {}, [], None)
    assert log.series("alpha") == ([], [])
    assert log.parameters_at(0) == log.meta["parameters"] == []


def test_series_is_sorted_and_prefers_quantities():
    log = log_of(loss(3), loss(1), {"step": 2, "metrics": {"mini_batch_loss": 9, "epoch": 1}})
    assert log.series("mini_batch_loss") == ([1, 3], [0.5, 0.25])
    assert log.series("epoch").steps == [2]
    assert 2 not in log.steps


def test_notes_merge_and_leave_their_records_alone():
    first = {"step": 0, "notes": {"trace": {"method": ["ggn", "estimate"], "stderr": 1.0}}}
    second = {"step": 0, "notes": {"trace": {"method": ["estimate", "partial"]}}}
    note = log_of(first, second).notes[0]["trace"]
    assert note == {"method": ["ggn", "estimate", "partial"], "stderr": 1.0}
    assert first["notes"]["trace"]["method"] == ["ggn", "estimate"]


def test_a_value_withdraws_a_skip():
    log = log_of({"step": 0, "notes": {"mini_batch_loss": {"skipped": "why"}}}, loss(0))
    assert log.notes == {}


def test_resume_voids_every_kind_of_record_from_its_step_on():
    voided = [
        {**loss(5), "notes": {"alpha": {"skipped": "why"}}, "metrics": {"epoch": 1}},
        {"step": 6, "event": "checkpoint"},
        {"step": 7, "parameters": BIAS},
    ]
    log = log_of(loss(4), *voided, {"step": 5, "resume": True}, loss(6))
    assert contents(log) == contents(log_of(loss(4), loss(6)))


def test_parameters_keep_their_history():
    log = log_of({"step": 5, "parameters": BIAS})
    assert log.parameters_at(4) == HEADER["parameters"] != BIAS
    assert log.parameters_at(5) == log.meta["parameters"] == BIAS


def test_unknown_kinds_are_passed_over():
    assert contents(log_of({"step": 0, "novelty": [1]}, {"stepless": 1})) == contents(log_of())


def test_to_pandas_spreads_lists_over_the_tensors_of_their_step():
    pytest.importorskip("pandas")
    frame = log_of(
        {"step": 0, "values": {"grad_norm": [3.0, 4.0], "hist_1d": [5, 3]}},
        {"step": 1, "metrics": {"step": 7, "valid_loss": 2.0}},
        {"step": 2, "parameters": BIAS, "values": {"grad_norm": [0.5]}},
    ).to_pandas()
    assert (frame.index.name, list(frame.index)) == ("step", [0, 1, 2])
    assert frame["grad_norm/weight"].dropna().to_dict() == {0: 3.0}
    assert frame["grad_norm/bias"].dropna().to_dict() == {0: 4.0, 2: 0.5}
    assert frame.loc[0, "hist_1d"] == [5, 3]
    assert frame.loc[1, ["metrics/step", "valid_loss"]].tolist() == [7, 2.0]


def test_to_pandas_names_its_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "pandas", None)
    with pytest.raises(ImportError, match="pip install 'pandas>="):
        Log().to_pandas()


def test_a_postponement_ends_when_the_work_is_taken_up():
    note, refusal = {"skipped": "too dear", "postponed": True}, {"skipped": "no diagonal"}
    log = log_of(*({"step": step, "notes": dict.fromkeys("abc", note)} for step in (2, 4)))
    before = copy(log)
    log.add({"step": 3, "values": {"a": 1}})
    log.add({"step": 5, "values": {"b": 1}, "notes": {"b": note, "c": refusal}})
    assert log.notes == {4: {"a": note}, 5: {"c": refusal}}
    assert before.notes == {step: dict.fromkeys("abc", note) for step in (2, 4)}
    log.add({"step": 4, "resume": True, "values": {"a": 2}})
    assert log.notes == {}


@pytest.mark.parametrize(
    "note", [{"interval": [1]}, {"interval": 1}, {"interval": [1, "a"]}, {"postponed": 1}]
)
def test_a_malformed_note_is_refused(note):
    with pytest.raises(ValueError, match=f'the note on "a": .*"{next(iter(note))}"'):
        decode({"step": 0, "notes": {"a": note}})
