import json
import math
import random
from pathlib import Path

import pytest
import torch
from torch import nn

from cockpit import read_log
from cockpit.diagnosis import Finding, cause_first, checklist, diagnose
from cockpit.diagnosis.report import as_json, as_text
from cockpit.diagnosis.rules.wording import FIXES
from cockpit.diagnosis.schema import FORMS, has_form
from cockpit.diagnosis.sizes import tensor_sizes
from cockpit.diagnosis.verdict import CODES
from cockpit.log import Log
from tests.diagnosis import invariants, programs
from tests.diagnosis.programs import sgd
from tests.diagnosis.training import Training, mlp, validating

FAULTY, HEALTHY = programs.FAULTY + invariants.BROKEN, programs.HEALTHY | invariants.KEPT
ROOT = Path(__file__).parents[2]
SHOWCASES = sorted((ROOT.parent / "shared" / "logs").glob("2020_*.json.gz"))
ODD = [None, True, "x", -1, 0, 10**30, 1e308, -1e308, math.nan, math.inf, [], {}, [None], {"a": 1}]


def damaged(value, chance, draw):
    if draw.random() < chance:
        return draw.choice(ODD)
    if isinstance(value, dict):
        return {k: damaged(v, chance, draw) for k, v in value.items() if draw.random() > chance / 2}
    return [damaged(item, chance, draw) for item in value] if isinstance(value, list) else value


@pytest.mark.sampled(3)
@pytest.mark.parametrize(
    ("code", "form", "where", "program"), FAULTY, ids=[f"{c}: {f}" for c, f, *_ in FAULTY]
)
def test_the_first_finding_is_the_fault(code, form, where, program, tmp_path):
    run = Training(logpath=tmp_path / "run", **program).train()
    before_closing = as_json(run.cockpit.diagnose())
    findings = run.findings()
    assert [(f.code, f.where) for f in findings] == [(code, where)]
    assert findings[0].severity != "info"
    assert findings[0].fix

    log = read_log(tmp_path / "run")
    assert as_json(diagnose(log)) == as_json(findings) == before_closing
    assert as_json(map(Finding.from_dict, log.findings)) == before_closing
    seen = [pair for row in log.observations.values() for pair in row.items()]
    assert all(has_form(key, value) for key, value in seen if key in FORMS)
    evidence, losses = findings[0].evidence, dict(zip(*log.vitals["loss"], strict=True))
    for name, when in evidence.get("measured_at", {}).items():
        assert name in evidence and when != findings[0].step
        if name in ("first_loss", "highest_loss"):
            assert losses[when] == pytest.approx(evidence[name])
        elif name in ("dead_share", "saturated_share"):
            layer = log.observations[when]["units"][findings[0].where]
            assert layer[name.removesuffix("_share")] == evidence[name]

    respelled = tmp_path / "respelled.json"
    respelled.write_text(json.dumps(json.loads(log.path.read_text(), parse_int=float)))
    assert [(f.code, f.step, f.where) for f in diagnose(respelled)] == [
        (code, findings[0].step, where)
    ]

    assert [
        check.codes for check in checklist(log) if code in check.codes and check.status == "failed"
    ]

    draw = random.Random(0)
    for chance in (0.003, 0.01, 0.03, 0.1):
        edited = Log()
        for table, field in ((log.observations, "observations"), (log.metrics, "metrics")):
            for step, row in table.items():
                edited.add(
                    {"step": step, field: {k: damaged(v, chance, draw) for k, v in row.items()}}
                )
        assert isinstance(json.loads(as_json(diagnose(edited))), list)
        tensor_sizes(edited)
        assert checklist(edited)


@pytest.mark.sampled(3)
@pytest.mark.parametrize("name", HEALTHY)
def test_a_sound_run_is_quiet_and_unchanged(name, caplog):
    watched = Training(**HEALTHY[name]).train()
    random_state = torch.get_rng_state()
    assert watched.findings() == []
    assert not caplog.records
    assert "failed" not in {check.status for check in checklist(watched.cockpit.history)}
    plain = Training(**HEALTHY[name], observed=False).train()
    assert torch.equal(random_state, torch.get_rng_state())
    torch.testing.assert_close(watched.model.state_dict(), plain.model.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("evaluate", [None, validating()])
@pytest.mark.parametrize("rate", [0.01, 0.02])
def test_a_slow_start_gets_a_remark_at_most(rate, evaluate):
    run = Training(
        model=lambda: mlp(nn.Linear(32, 32), nn.ReLU()),
        optimizer=sgd(rate),
        evaluate=evaluate,
        steps=130,
    ).train()
    assert sum(run.losses[-10:]) > 0.85 * sum(run.losses[:10])
    assert {finding.severity for finding in run.findings()} <= {"info"}


def test_every_code_has_a_fix_and_an_entry():
    lines = (ROOT / "docs" / "faults.md").read_text().splitlines()
    headings = {line[3:].strip("`") for line in lines if line.startswith("## ")}
    assert set(CODES) == set(FIXES) <= headings


def test_replicas_that_differ():
    log = Log()
    log.add({"step": 0, "observations": {"replicas": {"world_size": 2, "drifted": {}}}})
    assert diagnose(log) == []
    drifted = {"a.bias": 0.001, "a.weight": 0.5}
    log.add({"step": 7, "observations": {"replicas": {"world_size": 2, "drifted": drifted}}})
    assert [(f.code, f.step, f.where) for f in diagnose(log)] == [("replica_drift", 7, "a.weight")]


@pytest.mark.parametrize(
    ("losses", "codes"),
    [
        ([2, 1, 0.5], []),
        ([2, 1, math.nan], ["non_finite"]),
        ([2, 50, 1e9, math.inf], ["lr_too_high"]),
    ],
)
def test_a_log_without_observations(losses, codes):
    log = Log()
    for step, loss in enumerate(losses):
        log.add({"step": step, "values": {"mini_batch_loss": loss}})
    assert [finding.code for finding in diagnose(log)] == codes


@pytest.mark.skipif(not SHOWCASES, reason="the logs of 2020 are not here")
@pytest.mark.parametrize("path", SHOWCASES, ids=lambda path: path.name)
def test_the_showcase_logs_have_no_error(path):
    assert [finding for finding in diagnose(path) if finding.severity == "error"] == []


def test_symptoms_fold_into_their_cause():
    found = [
        Finding("non_finite", "error", 9),
        Finding("mine", "warning"),
        Finding("input_scale", "info", where="a"),
        Finding("lr_too_high", "warning", 3),
        Finding("target_scale", "warning", 0),
    ]
    folded = cause_first(found)
    assert [(f.code, f.severity) for f in folded] == [
        ("target_scale", "error"),
        ("mine", "warning"),
        ("input_scale", "info"),
    ]
    assert [s["code"] for s in folded[0].evidence["symptoms"]] == ["lr_too_high", "non_finite"]
    assert cause_first(folded) == folded
    assert "Explains: lr_too_high at step 3" in as_text(folded)
    assert as_text(folded).endswith("1 error, 1 warning, 1 remark.")


@pytest.mark.parametrize(
    ("saturated", "first"), [(0, "saturated_units"), (50, "vanishing_gradients")]
)
def test_of_two_that_explain_each_other_the_earlier_stands(saturated, first):
    found = [
        Finding("vanishing_gradients", "warning", 0),
        Finding("saturated_units", "warning", saturated),
    ]
    assert [finding.code for finding in cause_first(found)] == [first]


def test_what_is_no_log():
    with pytest.raises(TypeError, match="a Log or a path"):
        diagnose({})
