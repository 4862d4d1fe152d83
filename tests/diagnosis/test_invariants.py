"""What the programs of invariants.py cannot show: resuming, loaders, ends of runs, and the list."""

import json
from functools import lru_cache

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.optim import lr_scheduler
from torch.utils.data import DataLoader, TensorDataset

from cockpit import Cockpit, preflight
from cockpit.checks.relation import likeness
from cockpit.cli import main
from cockpit.diagnosis import Finding, cause_first, checklist, diagnose
from cockpit.diagnosis.verdict import CODES
from cockpit.log import Log
from tests.diagnosis import invariants, programs
from tests.diagnosis.training import Training, digits, mlp


def codes(findings):
    return [finding.code for finding in findings if finding.severity != "info"]


@pytest.mark.sampled(3)
@pytest.mark.parametrize(
    ("lost", "expected"),
    [
        (None, []),
        ("model", ["weights_overwritten"]),
        ("optimizer", ["optimizer_reset"]),
        ("schedule", ["scheduler_misconfigured"]),
    ],
)
def test_what_a_resume_loses_is_named(lost, expected, tmp_path):
    def session(**options):
        def warm_up(optimizer):
            return lr_scheduler.LambdaLR(optimizer, lambda n: min(1, (n + 1) / 10))

        return Training(schedule=warm_up, logpath=tmp_path / "run", **options)

    first = session().train(40)
    parts = ("model", "schedule", "optimizer", "cockpit")
    saved = {part: getattr(first, part).state_dict() for part in parts}
    first.cockpit.close()
    second = session(resume=True)
    for part in (part for part in parts if part != lost):
        getattr(second, part).load_state_dict(saved[part])
    second.step = 40
    findings = second.train(20).findings()
    assert codes(findings) == expected
    assert all(finding.step == 40 for finding in findings)


@pytest.mark.parametrize(("first_row", "expected"), [(0, ["repeated_batches"]), (12, [])])
def test_data_that_starts_over_at_a_resume(first_row, expected, tmp_path):
    first = Training(logpath=tmp_path / "run", shuffle=False).train(12)
    saved = {part: getattr(first, part).state_dict() for part in ("model", "optimizer", "cockpit")}
    second = Training(logpath=tmp_path / "run", shuffle=False, resume=True)
    for part, state in saved.items():
        getattr(second, part).load_state_dict(state)
    second.step, second.losses = 12, [0] * first_row
    assert codes(second.train(30).findings()) == expected


@pytest.mark.parametrize("saves_the_schedule", [True, False])
def test_a_checkpoint_that_is_loaded_while_cockpit_goes_on(saves_the_schedule):
    run = Training(schedule=lambda optimizer: lr_scheduler.ExponentialLR(optimizer, 0.97)).train(40)
    saved = run.optimizer.state_dict(), run.schedule.state_dict()
    run.schedule = lr_scheduler.LambdaLR(run.optimizer, lambda n: 0.97**n)
    run.optimizer.load_state_dict(saved[0])
    run.schedule.last_epoch = saved[1]["last_epoch"] if saves_the_schedule else 0
    assert codes(run.train(10).findings()) == ["scheduler_misconfigured"] * (not saves_the_schedule)


def test_a_rate_that_leaps_at_a_resume():
    log, rates = Log(), [0.99**step * (1 if step < 50 else 0.4) for step in range(60)]
    log.add({"step": 0, "vitals": {"learning_rate": rates}})
    assert diagnose(log) == []
    log.add({"step": 50, "observations": {"resumed": True}})
    assert [(f.code, f.step) for f in diagnose(log)] == [("scheduler_misconfigured", 50)]


def trained_on(batches_of, shuffle=True, epochs=6):
    torch.manual_seed(0)
    loader = DataLoader(TensorDataset(*(t[:320] for t in digits()[:2])), 32, shuffle=shuffle)
    optimizer = torch.optim.Adam((model := mlp()).parameters(), 0.01)
    cockpit = Cockpit(model, optimizer=optimizer, quantities=[], strict=True)
    for step, (x, y) in enumerate(batch for _ in range(epochs) for batch in batches_of(loader)):
        optimizer.zero_grad()
        with cockpit(step):
            F.cross_entropy(model(x), y).backward()
        optimizer.step()
    cockpit.close()
    return cockpit.diagnose()


class ByEpoch:
    epoch = 0

    def __len__(self):
        return 8

    def __iter__(self):
        return iter(np.random.default_rng(self.epoch).permutation(256).reshape(8, 32).tolist())


@lru_cache(1)
def loader_by_epoch(dataset):
    return DataLoader(dataset, batch_sampler=ByEpoch())


def seeded_again(loader):
    torch.manual_seed(1)
    return loader


@pytest.mark.sampled(3)
@pytest.mark.parametrize(
    ("batches_of", "shuffle", "words"),
    [
        (iter, True, None),
        (iter, False, None),
        (seeded_again, True, "meant to shuffle"),
        (lambda loader: loader_by_epoch(loader.dataset), False, "meant to shuffle"),
        (lambda loader: (next(iter(loader)) for _ in range(10)), False, "the same batch of 32"),
    ],
)
def test_repeats_are_judged_by_what_the_loader_was_meant_to_do(batches_of, shuffle, words):
    found = [f.message for f in trained_on(batches_of, shuffle) if f.code == "repeated_batches"]
    loader_by_epoch.cache_clear()
    assert [words in message for message in found] == ([True] if words else [])


def test_a_schedule_in_steps_that_hardly_ran_shows_at_the_end():
    run = Training()
    schedule = lr_scheduler.CosineAnnealingLR(run.optimizer, 150)
    for _ in range(3):
        run.train(50)
        schedule.step()
    assert run.cockpit.diagnose() == []
    (finding,) = run.findings()
    assert "of 150 steps, was stepped 3 times in 150 updates" in finding.message


def test_a_decay_that_goes_on_below_zero():
    run = Training(schedule=lambda o: lr_scheduler.LambdaLR(o, lambda n: 1 - n / 10)).train(40)
    first = run.findings()[0]
    assert (first.code, first.step) == ("scheduler_misconfigured", 11) and "below" in first.message


def test_a_schedule_that_counts_examples_shows_at_the_end():
    run = Training(schedule=lambda o: lr_scheduler.OneCycleLR(o, 0.1, 130 * 32)).train(130)
    assert "counts examples, but is stepped once for every 32" in run.findings()[0].message


def test_inputs_whose_spread_vanishes_around_a_constant():
    run = Training()
    for _ in range(8):
        run.train(8).x = (run.x - 3) / 4
    assert "drifts" in next(f for f in run.findings() if f.code == "input_scale").message


@pytest.mark.parametrize(("distinct", "expected"), [(1, ["repeated_batches"]), (2, [])])
def test_ranks_with_one_batch(distinct, expected):
    log = Log()
    for step in (0, 1, 3):
        seen = {"world_size": 2, "distinct": distinct}
        log.add({"step": step, "observations": {"batches_of_ranks": seen}})
    assert codes(diagnose(log)) == expected


def test_likeness_against_a_brute_force():
    torch.manual_seed(0)
    x, y = torch.randn(60, 5) * torch.tensor([1, 2, 3, 4, 5]), torch.randn(60, 2)
    y[:, 0] += x[:, 0]
    rows, targets = ((t - t.mean(0)).double().numpy() for t in (x, y))
    rows /= rows.std(0, ddof=1)
    products = []
    for row, target in zip(rows, targets, strict=True):
        nearest = np.argsort(((rows - row) ** 2).sum(1))[1:4]
        products.append(target @ targets[nearest].mean(0) / targets.var(0, ddof=1).sum())
    assert likeness(x, y)[0] == pytest.approx(np.mean(products), rel=1e-4)


def test_the_share_of_padding_is_that_of_the_batches():
    run = Training(**invariants.language(data=invariants.shifted(1, invariants.ended()[0])))
    labels = torch.cat([run.train(1).batch[1] for _ in range(9)])
    (finding,) = run.findings()
    # The first of a run may be the end of the text.
    expected = ((labels == 0).sum(1) - 1).clamp(min=0).sum() / labels.numel()
    assert finding.evidence["share"] == pytest.approx(float(expected))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("code", "form"),
    [
        ("future_leakage", "no mask"),
        ("labels_misaligned", "twice"),
        ("padding_in_loss", "tokens"),
        ("detached_term", "item"),
        ("evaluation_mismatch", "scale"),
        ("optimizer_precision", "epsilon"),
    ],
)
def test_preflight_checks_the_invariants_too(code, form):
    (program,) = (entry[3] for entry in invariants.BROKEN if entry[:2] == (code, form))
    run = Training(**program, observed=False)
    train, valid = (
        DataLoader(TensorDataset(x, y), 32) for x, y in ((run.x, run.y), (run.held_x, run.held_y))
    )
    report = preflight(run.model, run.lossfunc, train, run.optimizer, valid)
    assert codes(report.findings)[0] == code


def test_nothing_stays_patched():
    def patched():
        clipping = vars(nn.utils.clip_grad).values()
        return [*vars(torch.Tensor).items(), torch.kl_div, *clipping]

    before = patched()
    run = Training(lossfunc=invariants.with_penalty(torch.detach)).train(2)
    run.loss()
    assert patched() != before
    run.cockpit.close()
    assert patched() == before


def test_experiments_wait_for_a_given_budget():
    run = Training(budget=0.001, track_interval=None).train(12)
    mixing = checklist(run.cockpit.history)[0]
    assert (mixing.status, mixing.saw) == ("not possible", "the budget has not had the time for it")


def test_a_stall_without_a_cause_says_what_it_is_not():
    (program,) = (entry[3] for entry in programs.FAULTY if entry[1] == "linear xor")
    (finding,) = Training(**program).train().findings()
    assert "No cause was found. Ruled out: " in finding.message
    assert "a loop out of order" in finding.evidence["ruled_out"]
    assert "labels out of line" in finding.evidence["not_checked"]


def test_no_finding_advises_a_higher_and_a_lower_rate():
    both = [Finding("lr_too_high", "warning"), Finding("lr_too_low", "warning")]
    assert cause_first(both) == both[:1]


def test_every_code_of_a_run_belongs_to_one_check():
    checks = checklist(Log())
    assert {check.status for check in checks} == {"not possible"}
    listed = [code for check in checks for code in check.codes]
    assert sorted([*listed, "cannot_overfit", "device_mismatch"]) == sorted(CODES)


def test_the_command_lists_the_checks(tmp_path, capsys):
    program = invariants.language(invariants.encoder)
    Training(**program, logpath=tmp_path / "run").train().findings()
    assert main(["diagnose", str(tmp_path / "run"), "--verbose"]) == 1
    text = capsys.readouterr().out
    assert "  failed        a view of later tokens: The model is not causal" in text
    assert "  passed        examples that mix: replacing the other examples" in text
    assert "  not possible  ranks that drift apart: there is one process" in text
    main(["diagnose", str(tmp_path / "run"), "--verbose", "--json"])
    whole = json.loads(capsys.readouterr().out)
    failed = [check["codes"] for check in whole["checks"] if check["status"] == "failed"]
    assert failed == [[finding["code"] for finding in whole["findings"]]] == [["future_leakage"]]
