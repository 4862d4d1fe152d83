"""The list of checks, as the server sends it."""

from pathlib import Path

import pytest

from cockpit.dashboard import prepared_run
from cockpit.dashboard.prepared_run import PreparedRun
from cockpit.dashboard.wire import VIEWS, difference, dumps
from cockpit.diagnosis import Check, Finding, cause_first, checklist
from cockpit.log import read_log
from tests.dashboard.runs import client_of, log_of

RELEASED = Path(__file__).parents[1] / "fixtures" / "0.1.0" / "run.json"


def checks_of(log):
    return PreparedRun(log).view("overview", False)["checks"]


def said(sheet):
    return [(c["group"], c["name"], c["status"], c["saw"]) for c in sheet["checks"]["rows"]]


def test_a_growing_log_has_the_checks_of_diagnosis(training, served):
    with client_of(served(training.path)) as client:
        before = client.watch().until_step(39)["sheet"]
        training.append({"step": 40, "values": {"mini_batch_loss": float("nan")}})
        after = client.until_step(40)["sheet"]
    assert said(before) != said(after) == [check[:4] for check in checklist(training.path)]
    (failed,) = (row for row in after["checks"]["rows"] if row["status"] == "failed")
    assert failed["findings"] == [{"code": "non_finite", "where": ""}]


def test_a_log_of_the_released_version_has_them_too():
    sheet = PreparedRun(read_log(RELEASED)).view("overview", False)
    assert said(sheet) == [check[:4] for check in checklist(RELEASED)]
    assert {status for _, _, status, _ in said(sheet)} == {"passed", "failed", "not possible"}


def test_only_the_overview_pays_for_them_and_a_step_sends_few(monkeypatch):
    before, after = checks_of(log_of(range(50))), checks_of(log_of(range(51)))
    assert len(dumps(difference(before, after))) < len(dumps(after)) / 10
    calls = []
    monkeypatch.setattr(prepared_run, "checklist", lambda log: calls.append(log) or [])
    prepared = PreparedRun(log_of(range(20)))
    assert prepared.head and all(prepared.view(view, False) for view in VIEWS[1:-1])
    assert not calls
    for log_steps in (False, True):
        prepared.zoomed("overview", (3, 9), log_steps)
    assert len(calls) == 1


@pytest.mark.parametrize(
    ("status", "codes", "leads_to"),
    [
        ("failed", ("zero_grad_missing",), ["zero_grad_missing"]),
        ("failed", ("dead_units", "saturated_units"), ["zero_grad_missing"]),
        ("failed", ("data_leakage", "target_leakage"), ["data_leakage"]),
        ("passed", ("data_leakage",), []),
    ],
)
def test_a_failed_check_leads_to_its_finding_or_its_cause(monkeypatch, status, codes, leads_to):
    found = [Finding(code, "error") for code in ("zero_grad_missing", "dead_units", "data_leakage")]
    found.append(Finding("target_leakage", "info"))
    monkeypatch.setattr(prepared_run, "diagnose", lambda log: cause_first(found))
    monkeypatch.setattr(prepared_run, "checklist", lambda log: [Check("", "", status, "", codes)])
    (row,) = checks_of(log_of(range(5)))["rows"]
    assert [finding["code"] for finding in row["findings"]] == leads_to


def test_a_failing_checklist_is_said_and_costs_no_instrument(monkeypatch):
    monkeypatch.setattr(prepared_run, "checklist", lambda log: 1 / 0)
    sheet = PreparedRun(log_of(range(20))).view("overview", False)
    assert "ZeroDivisionError" in sheet["checks"]["remark"] and sheet["panels"]
