"""Apply the rules to a log, and say which fault explains which."""

import os
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any

import numpy as np

from cockpit.diagnosis.checks import Check, checks_of
from cockpit.diagnosis.finding import SEVERITIES, Finding
from cockpit.diagnosis.rules import RULES
from cockpit.diagnosis.rules.ranks import with_their_ranks
from cockpit.diagnosis.run import Run
from cockpit.log import Log, read_log
from cockpit.log.records import decode
from cockpit.text import listed

Rule = Callable[[Log], Finding | Iterable[Finding] | None]

# Marks the record of a finding that cannot be derived again without the user's code.
OWN_RULE = "own_rule"

_UNEXPLAINED = "no_better_than_baseline"
_NO_PROGRESS = ("lr_too_low", "no_better_than_baseline", "cannot_overfit")
_STALL = (*_NO_PROGRESS, "constant_loss", "zero_gradient", "input_ignored")
_UNITS = ("dead_units", "saturated_units", "vanishing_gradients", "attention_growth")
_ANY_CURVE = ("lr_too_high", *_UNITS, *_STALL)

# Causes come before their symptoms: the structure of the step, the data, the network, the rate.
EXPLAINS: dict[str, tuple[str, ...]] = {
    "device_mismatch": _ANY_CURVE,
    "inplace_modification": _ANY_CURVE,
    "replica_drift": (),
    "optimizer_precision": (*_ANY_CURVE, "non_finite"),
    "labels_ignored": (*_ANY_CURVE, "non_finite", "detached_graph", "padding_in_loss", "bad_init"),
    "loss_broadcast": (*_ANY_CURVE, "target_scale"),
    "double_softmax": _ANY_CURVE,
    "target_range": (*_ANY_CURVE, "non_finite"),
    "hidden_overflow": (*_ANY_CURVE, "non_finite"),
    "not_log_probabilities": (*_ANY_CURVE, "non_finite", "samples_mix", "overfitting"),
    "zero_grad_missing": (*_ANY_CURVE, "overfitting", "loss_spikes"),
    "detached_graph": (*_UNITS, *_STALL, "bad_init", "not_updating", "detached_term"),
    "not_in_optimizer": (*_STALL, "not_updating", "gradients_discarded", "updates_lost"),
    "not_updating": (*_STALL, "gradients_discarded", "updates_lost", "vanishing_gradients"),
    "gradients_discarded": (*_STALL, "updates_lost", "vanishing_gradients"),
    "gradient_altered": (*_ANY_CURVE, "non_finite", "updates_lost"),
    "clipping_misplaced": (*_ANY_CURVE, "non_finite"),
    "samples_mix": (*_STALL, "overfitting", "future_leakage"),
    "labels_misaligned": (*_STALL, "overfitting", "unshuffled_data"),
    "future_leakage": ("padding_leaks",),
    "padding_in_loss": ("evaluation_mismatch",),
    "padding_leaks": _STALL,
    "uneven_accumulation": ("lr_too_low",),
    "weights_overwritten": (*_ANY_CURVE, "overfitting", "loss_spikes"),
    "optimizer_reset": ("lr_too_high", "scheduler_misconfigured", "loss_spikes"),
    "frozen_head": _STALL,
    "eval_mode": (*_ANY_CURVE, "overfitting"),
    "train_mode_in_eval": ("overfitting",),
    "data_leakage": (),
    "target_leakage": (),
    "repeated_batches": ("overfitting", "evaluation_mismatch"),
    "input_scale": (*_ANY_CURVE, "updates_lost", "evaluation_mismatch"),
    "target_scale": _ANY_CURVE,
    "unshuffled_data": (
        *_ANY_CURVE,
        "overfitting",
        "evaluation_mismatch",
        "labels_unrelated",
        "loss_spikes",
    ),
    "evaluation_mismatch": ("overfitting",),
    "bad_init": (*_ANY_CURVE, "updates_lost"),
    "lr_too_high": (
        "non_finite",
        *_UNITS,
        *_STALL,
        "overfitting",
        "scheduler_misconfigured",
        "loss_spikes",
    ),
    "non_finite": (*_UNITS, *_STALL, "not_updating", "gradients_discarded", "updates_lost"),
    "detached_term": (),
    "weights_collapse": (*_UNITS, *_STALL),
    "attention_growth": ("non_finite", *_STALL, "vanishing_gradients", "updates_lost"),
    "saturated_units": ("vanishing_gradients", *_STALL, "updates_lost"),
    "vanishing_gradients": ("dead_units", "saturated_units", *_STALL, "updates_lost"),
    "dead_units": (*_STALL, "updates_lost"),
    "scheduler_misconfigured": (*_STALL, "updates_lost"),
    "updates_lost": _STALL,
    "input_ignored": (*_NO_PROGRESS, "constant_loss", "zero_gradient"),
    "zero_gradient": _NO_PROGRESS,
    "constant_loss": _NO_PROGRESS,
    "order_ignored": _NO_PROGRESS,
    "lr_too_low": ("no_better_than_baseline", "cannot_overfit"),
    "labels_unrelated": ("overfitting", "cannot_overfit", "no_better_than_baseline"),
    "overfitting": (),
    "cannot_overfit": ("no_better_than_baseline",),
    "no_better_than_baseline": (),
    "loss_spikes": (),
}

CODES = tuple(EXPLAINS)


def cause_first(findings: Iterable[Finding]) -> list[Finding]:
    """Order findings from cause to symptom, and fold each symptom into what explains it.

    A cause lists its symptoms in `evidence["symptoms"]` and takes on their severity, if that is
    graver. Remarks (`"info"`) explain nothing and come last. Unknown codes follow the known ones.
    """
    ordered = sorted(findings, key=_rank)
    # After a blow-up the steps may well be tiny, and one finding must not advise both ways.
    if any(f.code == "lr_too_high" and f.severity != "info" for f in ordered):
        ordered = [finding for finding in ordered if finding.code != "lr_too_low"]
    causes = {i: _cause_of(i, ordered) for i in range(len(ordered))}
    symptoms: dict[int, list[Finding]] = {}
    for index, finding in enumerate(ordered):
        chain = [index]
        while (cause := causes[chain[-1]]) is not None and cause not in chain:
            chain.append(cause)
        # Where findings explain each other in a circle, the first of them stands.
        root = chain[-1] if cause is None else min(chain[chain.index(cause) :])
        symptoms.setdefault(root, []).extend([] if root == index else [finding])
    return [_with_symptoms(ordered[root], symptoms[root]) for root in sorted(symptoms)]


def _rank(finding: Finding) -> tuple[bool, int]:
    place = CODES.index(finding.code) if finding.code in EXPLAINS else len(CODES)
    return finding.severity == "info", place


def _cause_of(index: int, ordered: list[Finding]) -> int | None:
    symptom = ordered[index]
    for place, cause in enumerate(ordered):
        if not _may_explain(cause, symptom):
            continue
        # Of two that may explain each other, the earlier is the cause.
        mutual = _may_explain(symptom, cause)
        if not mutual or (cause.step or 0, place) < (symptom.step or 0, index):
            return place
    return None


def _may_explain(cause: Finding, symptom: Finding) -> bool:
    # An experiment has cleared the optimizer of such a spike.
    is_of_the_data = symptom.code == "loss_spikes" and "data" in str(symptom.evidence.get("causes"))
    if is_of_the_data and cause.code != "unshuffled_data":
        return False
    return cause.severity != "info" and symptom.code in EXPLAINS.get(cause.code, ())


def _folded_into(finding: Finding) -> list[Any]:
    symptoms = finding.evidence.get("symptoms")
    return list(symptoms) if isinstance(symptoms, list) else []


def _with_symptoms(cause: Finding, symptoms: list[Finding]) -> Finding:
    if not symptoms:
        return cause
    folded = _folded_into(cause)
    for symptom in symptoms:
        evidence = {key: value for key, value in symptom.evidence.items() if key != "symptoms"}
        found = [replace(symptom, evidence=evidence).as_dict(), *_folded_into(symptom)]
        folded += [item for item in found if item not in folded]
    severity = min((f.severity for f in (cause, *symptoms)), key=SEVERITIES.index)
    return replace(cause, severity=severity, evidence={**cause.evidence, "symptoms": folded})


def diagnose(log: Log | str | os.PathLike[str], rules: Iterable[Rule] = ()) -> list[Finding]:
    """Say what is wrong with a run, cause first. A healthy run gives an empty list.

    Args:
        log: A `Log`, or the path of one.
        rules: Your own: functions from the `Log` to a `Finding`, several, or None. What your
            rules found during training is in the log, and is included without them.

    Raises:
        LogError: The log cannot be read.
    """
    rules, log = checked_rules(rules), opened_log(log, "diagnose")
    own = [*recorded_findings(log), *(f for rule in rules for f in findings_of(rule, log))]
    return cause_first({(f.code, f.where): f for f in (*built_in_findings(log), *own)}.values())


def checklist(log: Log | str | os.PathLike[str]) -> list[Check]:
    """List each check of a run as passed, failed or not possible, with what it saw.

    Args:
        log: A `Log`, or the path of one.

    Raises:
        LogError: The log cannot be read.
    """
    run = Run(opened_log(log, "checklist"))
    with np.errstate(all="ignore"):
        return checks_of(run, _apply_rules(run))


def opened_log(log: Any, caller: str) -> Log:
    opened = read_log(log) if isinstance(log, (str, os.PathLike)) else log
    if not isinstance(opened, Log):
        raise TypeError(f"{caller} takes a Log or a path, got {type(log).__name__}")
    return opened


def _apply_rules(run: Run) -> list[Finding]:
    return with_their_ranks(run, [found for rule in RULES if (found := rule(run)) is not None])


def built_in_findings(log: Log) -> list[Finding]:
    """Before symptoms are folded."""
    run = Run(log)
    with np.errstate(all="ignore"):
        found = _apply_rules(run)
        return [_without_a_cause(run, f, found) if f.code == _UNEXPLAINED else f for f in found]


def _without_a_cause(run: Run, stall: Finding, findings: list[Finding]) -> Finding:
    """A stall that nothing explains says so, and what it is not."""
    if any(_may_explain(finding, stall) for finding in findings):
        return stall
    causes = {code for code, symptoms in EXPLAINS.items() if stall.code in symptoms}
    checks = [check for check in checks_of(run, findings) if not causes.isdisjoint(check.codes)]
    passed = [check.name for check in checks if check.status == "passed"]
    message = f"{stall.message} No cause was found."
    message += f" Ruled out: {listed(passed, len(passed))}." if passed else ""
    unchecked = [check.name for check in checks if check.status == "not possible"]
    evidence = stall.evidence | {"ruled_out": passed, "not_checked": unchecked}
    return replace(stall, message=message, evidence=evidence)


def recorded_findings(log: Log) -> list[Finding]:
    """Those of the user's own rules."""
    own = (found for found in log.findings if found.get(OWN_RULE) or found["code"] not in CODES)
    return [Finding.from_dict(found) for found in own if found.get("severity") in SEVERITIES]


def checked_rules(rules: Iterable[Rule]) -> tuple[Rule, ...]:
    given = tuple(rules) if isinstance(rules, Iterable) and not isinstance(rules, str) else None
    if given is None or not all(map(callable, given)):
        raise TypeError(f"rules must be a list of functions of a Log, got {rules!r}")
    return given


def findings_of(rule: Rule, log: Log) -> list[Finding]:
    """As plain data, so that they equal what the log gives back."""
    returned = rule(log)
    found = (
        [] if returned is None else list(returned) if isinstance(returned, Iterable) else [returned]
    )
    if not all(isinstance(finding, Finding) for finding in found):
        raise TypeError(f"a rule returns a Finding, several, or None; got {returned!r}")
    records = (decode({"step": 0, "finding": finding.as_dict()}) for finding in found)
    return [Finding.from_dict(record["finding"]) for record in records]
