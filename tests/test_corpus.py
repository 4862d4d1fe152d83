"""The corpus is complete, its labels can be checked, and the benchmark counts honestly."""

from collections import Counter
from types import SimpleNamespace

import pytest

import cockpit
from benchmarks import diagnosis
from benchmarks.corpus import HALVES, PROGRAMS, effects, select, steps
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
    "ppo",
    "moving_targets",
    "repeated_rollout",
    "gradient_surgery",
    "adversarial",
    "split_backward",
    "masked_language_model",
    "bidirectional_encoder",
    "image_autoencoder",
    "variational",
    "token_autoencoder",
    "contrastive",
    "masked_prompts",
    "padded_language_model",
    "padded_classifier",
    "token_weighted_accumulation",
    "full_batch",
    "reshuffled",
    "weight_averaging",
    "pruning",
    "clamping",
    "scaled_and_clipped",
    "warm_restarts",
    "schedule_in_epochs",
    "resume",
    "frozen_head",
}

INVARIANTS = {
    "flow": {"samples_mix", "padding_leaks", "future_leakage", "target_leakage"},
    "labels": {
        "labels_misaligned",
        "labels_ignored",
        "padding_in_loss",
        "labels_unrelated",
        "uneven_accumulation",
        "not_log_probabilities",
    },
    "data": {"repeated_batches", "data_leakage", "evaluation_mismatch"},
    "state": {
        "weights_overwritten",
        "gradient_altered",
        "optimizer_reset",
        "scheduler_misconfigured",
    },
    "learning": {"detached_term", "frozen_head", "updates_lost", "optimizer_precision"},
}


def confirmed(program):
    return all(effect.holds for effect in on_every_rank(effects.measure, program))


def test_every_code_has_a_form_in_each_half():
    from cockpit.diagnosis.rules.wording import FIXES

    for programs in HALVES.values():
        assert {program.fault for program in programs} - {None} == set(FIXES) == set(effects.FAULTS)
    assert len(PROGRAMS) == sum(map(len, HALVES.values()))


@pytest.mark.parametrize("invariant", INVARIANTS)
def test_every_invariant_is_broken_in_three_unlike_ways_in_each_half(invariant):
    for programs in HALVES.values():
        assert len({program.fault for program in programs} & INVARIANTS[invariant]) >= 3


def test_every_healthy_case_is_in_each_half():
    for programs in HALVES.values():
        assert {case for program in programs for case in program.cases} == HEALTHY_CASES
    assert Counter(program.fault for program in PROGRAMS.values())[None] >= 30


def test_a_label_is_confirmed_only_if_it_is_right():
    sound, faulty = PROGRAMS["healthy.digits_mlp"], PROGRAMS["lr_too_low.mlp_sgd"]
    assert confirmed(sound) and confirmed(faulty)
    assert not confirmed(faulty.but(fault=None))
    assert not confirmed(sound.but(fault="dead_units"))


@pytest.mark.sampled(3)
@pytest.mark.parametrize(
    "name",
    [
        "future_leakage.centred_convolution",
        "labels_ignored.class_zero",
        "repeated_batches.sampler_seeded_anew",
        "optimizer_reset.each_epoch",
        "detached_term.penalty_on_data",
    ],
)
def test_the_sound_twin_of_a_broken_invariant_does_not_earn_its_label(name):
    faulty = PROGRAMS[name]
    assert confirmed(faulty)
    assert not confirmed(faulty.origin.but(fault=faulty.fault, origin=faulty.origin))


def test_a_resumed_run_goes_on_in_the_same_log(tmp_path):
    program = PROGRAMS["healthy.digits_mlp"].but(steps=20, step=steps.resuming_halfway())
    assert diagnosis.trained(program, 0, 0, tmp_path).is_right
    log = cockpit.read_log(tmp_path / f"{program.name}.json")
    assert list(log.series("valid_loss")[0]) == list(range(2, 21, 2))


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
