"""The corpus is complete, its labels can be checked, and the benchmark counts honestly."""

from collections import Counter
from types import SimpleNamespace

import pytest

from benchmarks import diagnosis
from benchmarks.corpus import HALVES, PROGRAMS, effects, select
from benchmarks.corpus.datasets import FASHION_MNIST
from benchmarks.corpus.replicas import on_every_rank
from benchmarks.diagnosis import Outcome, rates

HEALTHY_CASES = {
    "log_softmax",
    "one_zero_lora_factor",
    "zero_last_layer",
    "frozen_backbone",
    "eval_mode_without_effect",
    "accumulation",
    "early_overflow",
    "warm_up",
    "cosine_to_zero",
    "cyclic",
    "plateau",
    "sharpness_at_limit",
    "alpha_above_zero",
    "half_of_relu_zero",
    "unit_pixels",
    "token_ids",
    "one_hot",
    "validation_below_training",
    "converged",
    "training_set_evaluated",
    "repeated_rows",
}


def confirmed(program):
    return all(effect.holds for effect in on_every_rank(effects.measure, program))


def test_every_code_has_a_form_in_each_half():
    from cockpit.diagnosis.rules.wording import FIXES

    for programs in HALVES.values():
        assert {program.fault for program in programs} - {None} == set(FIXES) == set(effects.FAULTS)
    assert len(PROGRAMS) == sum(map(len, HALVES.values()))


def test_every_healthy_case_is_in_each_half():
    for programs in HALVES.values():
        assert {case for program in programs for case in program.cases} == HEALTHY_CASES
    assert Counter(program.fault for program in PROGRAMS.values())[None] >= 30


def test_a_label_is_confirmed_only_if_it_is_right():
    sound, faulty = PROGRAMS["healthy.digits_mlp"], PROGRAMS["lr_too_low.mlp_sgd"]
    assert confirmed(sound) and confirmed(faulty)
    assert not confirmed(faulty.but(fault=None))
    assert not confirmed(sound.but(fault="dead_units"))


def test_only_the_first_finding_counts_and_a_crash_counts_against():
    def found(code, severity="warning"):
        return SimpleNamespace(code=code, severity=severity)

    outcomes = [
        Outcome("a", [found("a"), found("b")]),
        Outcome("a", [found("b"), found("a")]),
        Outcome("a"),
        Outcome("a", [found("a")], trouble="the saved log gives other findings"),
        Outcome(None, [found("a", "info")]),
        Outcome(None, [found("a", "info"), found("b", "error")]),
        Outcome(None, trouble="crashed"),
    ]
    assert [line.partition(": ")[2] for line in rates(outcomes)] == [
        "1 of 4, 25.0%",
        "2 of 3, 66.7%",
    ]


def test_programs_are_chosen_by_name_code_or_pattern():
    assert len(select("tune", ["zero_grad_missing", "healthy.digits_mlp", "*.plain_list_*"])) == 4
    with pytest.raises(ValueError, match="no program 'typo'"):
        select("tune", ["typo"])


def test_a_program_runs_and_its_log_gives_the_same_verdict(tmp_path, capsys):
    arguments = ["--half", "tune", "--logs", str(tmp_path), "zero_grad_missing.mlp_sgd"]
    for more in ([], ["--rediagnose"]):
        assert diagnosis.main(arguments + more) == 0
        assert "planted fault: 1 of 1" in capsys.readouterr().out


@pytest.mark.slow
@pytest.mark.skipif(not FASHION_MNIST.is_dir(), reason="needs Debian's dataset-fashion-mnist")
def test_the_labels_of_the_tuning_half_hold():
    assert [p.name for p in HALVES["tune"] if p.replicas == 1 and not confirmed(p)] == []
