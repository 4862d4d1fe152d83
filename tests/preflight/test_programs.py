import runpy
from pathlib import Path

import pytest
from PIL import Image

from cockpit import preflight
from tests.preflight.faulty import FAULTY
from tests.preflight.healthy import HEALTHY
from tests.preflight.programs import alarms

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::FutureWarning")]


@pytest.mark.parametrize("name", HEALTHY)
def test_a_healthy_program_gets_no_warning(name):
    arguments = HEALTHY[name]()
    report = preflight(*arguments[:4], max_seconds=None)
    assert alarms(report) == [] and report.ok
    assert not {"devices", "scaling", "training", "learning_rate"} & report.skipped.keys()
    assert not [reason for reason in report.skipped.values() if "Error" in reason]


@pytest.mark.parametrize("name", FAULTY)
def test_the_first_finding_is_the_fault(name):
    arguments = FAULTY[name]()
    report = preflight(*arguments[:4], max_seconds=None)
    assert alarms(report)[0].code == name.partition("__")[0]
    assert not report.ok


def test_the_example_finds_both_faults_and_then_none(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    runpy.run_path(str(Path(__file__).parents[2] / "examples" / "09_preflight.py"))
    before, after = capsys.readouterr().out.split("With both faults fixed")
    assert "error: data_leakage" in before and "warning: input_scale" in before
    assert "no warning. 10 of 10 checks passed" in after
    with Image.open("runs/preflight/range_test.png") as picture:
        assert picture.convert("L").getextrema() != (255, 255)
