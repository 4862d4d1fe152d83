import pytest

from cockpit.diagnosis import Finding, diagnose
from cockpit.drills import DrillError, baseline, play_baseline
from tests.drills.playing import FAULTS, started

pytestmark = pytest.mark.usefixtures("remembered_runs")


class Blindfolded:
    """A drill with nothing but what any player has."""

    def __init__(self, drill):
        self.step, self.log = drill.step, drill.log


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize("task_id", FAULTS)
def test_the_baseline_solves_every_task(task_id, seed):
    drill = started(task_id, seed)
    *_, last = play_baseline(Blindfolded(drill))
    seen = last["observation"]
    assert last["done"]
    assert (seen["summary"]["diagnosis"], seen["summary"]["fix_helped"]) == (FAULTS[task_id], True)
    assert seen["episode_state"]["total_reward"] == 1


def test_cockpit_finds_the_fault_in_the_log_and_not_after_the_repair():
    drill = started("task_003")
    assert diagnose(drill.log)[0].code == "data_leakage"
    list(play_baseline(drill))
    assert "data_leakage" not in [finding.code for finding in diagnose(drill.log)]


def test_the_baseline_follows_a_wrong_diagnosis(monkeypatch):
    monkeypatch.setattr(baseline, "diagnose", lambda _: [Finding("data_leakage", "error")])
    *_, last = play_baseline(started("task_001"))
    summary = last["observation"]["summary"]
    assert (summary["diagnosis"], summary["fix_helped"]) == ("data_leakage", False)


@pytest.mark.parametrize("findings", [[], [Finding("double_softmax", "error")]])
def test_the_baseline_does_not_guess(monkeypatch, findings):
    monkeypatch.setattr(baseline, "diagnose", lambda _: findings)
    drill = started("task_001")
    with pytest.raises(DrillError, match="the baseline has no fix"):
        list(play_baseline(drill))
    assert not drill.step("inspect_code")["done"]
