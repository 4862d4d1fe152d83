import math

import pytest
import torch
import torch.nn.functional as F

from cockpit import Cockpit, diagnose
from cockpit.diagnosis.verdict import built_in_findings
from cockpit.quantities import AttentionLogits
from cockpit.runners.problems.text import GPT
from tests.plotting.runs import spiky_run, with_attention


@pytest.mark.parametrize(
    ("first", "last", "severity"),
    [(2, 900, None), (3e3, 2e4, None), (2, 3e3, "info"), (2, 2e4, "warning")],
)
def test_only_growth_beyond_a_thousand_counts(first, last, severity):
    findings = diagnose(with_attention(spiky_run(300, {}), 3, last, first))
    expected = [("attention_growth", "blocks.1.attention", severity)] if severity else []
    assert [(f.code, f.where, f.severity) for f in findings] == expected


def test_it_explains_a_later_nan():
    log = with_attention(spiky_run(300, {}), 3, 3e3)
    log.add({"step": 300, "vitals": {"loss": [math.nan], "grad_norm": [math.nan]}})
    (finding,) = diagnose(log)
    assert finding.code == "attention_growth"
    assert [symptom["code"] for symptom in finding.evidence["symptoms"]] == ["non_finite"]


@pytest.mark.slow
def test_the_fix_mends_a_run_that_has_it(monkeypatch):
    text = torch.tensor(list(b"the quick brown fox jumps over the lazy dog, and then back " * 9))

    def train():
        torch.manual_seed(0)
        model = GPT(128, 16, 32, 2, 2)
        optimizer = torch.optim.Adam(model.parameters(), 0.2, (0.9, 0.95))
        cockpit = Cockpit(model, None, 20, quantities=[AttentionLogits], diagnosis=False)
        for step in range(201):
            optimizer.zero_grad()
            x = text[torch.randint(len(text) - 17, (16, 1)) + torch.arange(17)]
            loss = F.cross_entropy(model(x[:, :-1]).mT, x[:, 1:])
            with cockpit(step):
                loss.backward()
            optimizer.step()
        cockpit.close()
        codes = [finding.code for finding in built_in_findings(cockpit.history)]
        return "attention_growth" in codes, sum(cockpit.history.vitals["loss"][1][-20:])

    def normalised(q, k, v, attend=F.scaled_dot_product_attention, **options):
        return attend(*(F.layer_norm(x, x.shape[-1:]) for x in (q, k)), v, **options)

    is_found, loss = train()
    monkeypatch.setattr(F, "scaled_dot_product_attention", normalised)
    is_still_found, mended_loss = train()
    assert (is_found, is_still_found) == (True, False)
    assert mended_loss < loss
