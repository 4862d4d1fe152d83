"""What release 0.1.0 stored opens whole."""

import json
import math
import shutil

import pytest
import torch
from torch import nn

from cockpit import Cockpit, diagnose, read_log
from cockpit.checks.monitor import NanCase
from tests.released import FOLDER, batch, build, train


def test_the_log():
    log, records = read_log(FOLDER / "run"), json.loads((FOLDER / "run.json").read_text())
    for record in records[1:]:
        for field, table in (("values", log.steps), ("observations", log.observations)):
            assert record.get(field, {}).keys() <= table.get(record["step"], {}).keys()
    assert [event["event"] for event in log.events] == ["evaluation", "checkpoint"]
    steps, losses = log.vitals["loss"]
    assert steps == list(range(70))
    assert [math.isnan(loss) for loss in losses] == [step >= 66 for step in steps]
    assert log.vitals["learning_rate"].values == [0.1] * 70
    assert log.vitals["grad_norm"].values[1] == math.hypot(*log.steps[20]["grad_norm"])
    # The advice may be put better by now.
    found = [finding.as_dict() | {"fix": ""} for finding in diagnose(log)]
    assert found == [finding | {"fix": ""} for finding in log.findings]


@pytest.mark.parametrize("wrap", [lambda model: model, nn.DataParallel])
def test_the_state_resumes_its_log(wrap, tmp_path):
    shutil.copy(FOLDER / "run.json", tmp_path)
    saved, old = torch.load(FOLDER / "checkpoint.pt", weights_only=True), read_log(FOLDER / "run")
    if wrap is nn.DataParallel:  # whose prefix was a part of the names then
        initial = saved["cockpit"]["initial_parameters"]
        saved["cockpit"]["initial_parameters"] = {f"module.{n}": t for n, t in initial.items()}
    model, optimizer = build()
    model.load_state_dict(saved["model"])
    options = {"optimizer": optimizer, "quantities": "business", "resume": True, "strict": True}
    cockpit = Cockpit(model := wrap(model), tmp_path / "run", 20, **options)
    cockpit.load_state_dict(saved["cockpit"])
    train(cockpit, model, optimizer, range(41, 66))
    cockpit.close()
    new = read_log(tmp_path / "run")
    for step, key in ((40, "alpha"), (40, "update_size"), (60, "d2init"), (60, "norm_test")):
        assert new.steps[step][key] == pytest.approx(old.steps[step][key], rel=1e-4)
    assert new.vitals["loss"].values == pytest.approx(old.vitals["loss"].values[:66], rel=1e-5)
    assert diagnose(new) == []


def test_the_nan_file():
    case, (model, _) = NanCase.load(FOLDER / "run.nan.pt"), build()
    assert (case.step, case.target.tolist()) == (66, batch(66)[1].tolist())
    assert case.origin(model) == {"kind": "input", "where": "input column 4", "operation": None}
    assert case.replay(model).isnan().any(1).tolist() == [row == 2 for row in range(16)]
