"""Apply the rules to a log, and say which fault explains which."""

import os
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any

import numpy as np

from cockpit.diagnosis.finding import SEVERITIES, Finding
from cockpit.diagnosis.rules import RULES
from cockpit.diagnosis.run import Run
from cockpit.log import Log, read_log
from cockpit.log.records import decode

Rule = Callable[[Log], Finding | Iterable[Finding] | None]

# Marks the record of a finding that cannot be derived again without the user's code.
OWN_RULE = "own_rule"

_STALL = ("lr_too_low", "no_better_than_baseline", "cannot_overfit")
_UNITS = ("dead_units", "saturated_units", "vanishing_gradients")
_ANY_CURVE = ("lr_too_high", *_UNITS, *_STALL)

# Causes come before their symptoms: the structure of the step, the data, the network, the rate.
EXPLAINS: dict[str, tuple[str, ...]] = {
    "device_mismatch": _ANY_CURVE,
    "inplace_modification": _ANY_CURVE,
    "replica_drift": (),
    "loss_broadcast": (*_ANY_CURVE, "target_scale"),
    "double_softmax": _ANY_CURVE,
    "zero_grad_missing": (*_ANY_CURVE, "overfitting"),
    "detached_graph": (*_UNITS, *_STALL, "bad_init", "not_updating"),
    "not_in_optimizer": (*_STALL, "not_updating", "gradients_discarded", "updates_lost"),
    "not_updating": (*_STALL, "gradients_discarded", "updates_lost", "vanishing_gradients"),
    "gradients_discarded": (*_STALL, "updates_lost", "vanishing_gradients"),
    "samples_mix": (*_STALL, "overfitting"),
    "eval_mode": (*_ANY_CURVE, "overfitting"),
    "train_mode_in_eval": ("overfitting",),
    "data_leakage": (),
    "target_leakage": (),
    "input_scale": (*_ANY_CURVE, "updates_lost"),
    "target_scale": _ANY_CURVE,
    "unshuffled_data": (*_ANY_CURVE, "overfitting"),
    "bad_init": (*_ANY_CURVE, "updates_lost"),
    "lr_too_high": ("non_finite", *_UNITS, *_STALL, "overfitting", "scheduler_misconfigured"),
    "non_finite": (*_UNITS, *_STALL, "not_updating", "gradients_discarded", "updates_lost"),
    "saturated_units": ("vanishing_gradients", *_STALL, "updates_lost"),
    "vanishing_gradients": ("dead_units", "saturated_units", *_STALL, "updates_lost"),
    "dead_units": (*_STALL, "updates_lost"),
    "scheduler_misconfigured": (*_STALL, "updates_lost"),
    "updates_lost": _STALL,
    "lr_too_low": ("no_better_than_baseline", "cannot_overfit"),
    "overfitting": (),
    "cannot_overfit": ("no_better_than_baseline",),
    "no_better_than_baseline": (),
}

CODES = tuple(EXPLAINS)


def cause_first(findings: Iterable[Finding]) -> list[Finding]:
    """Order findings from cause to symptom, and fold each symptom into what explains it.

    A cause lists its symptoms in `evidence["symptoms"]` and takes on their severity, if that is
    graver. Remarks (`"info"`) explain nothing and come last. Unknown codes follow the known ones.
    """
    ordered = sorted(findings, key=_rank)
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
    return cause.severity != "info" and symptom.code in EXPLAINS.get(cause.code, ())


def _folded_into(finding: Finding) -> list[Any]:
    symptoms = finding.evidence.get("symptoms")
    return list(symptoms) if isinstance(symptoms, list) else []


def _with_symptoms(cause: Finding, symptoms: list[Finding]) -> Finding:
    if not symptoms:
        return cause
    listed = _folded_into(cause)
    for symptom in symptoms:
        evidence = {key: value for key, value in symptom.evidence.items() if key != "symptoms"}
        found = [replace(symptom, evidence=evidence).as_dict(), *_folded_into(symptom)]
        listed += [item for item in found if item not in listed]
    severity = min((f.severity for f in (cause, *symptoms)), key=SEVERITIES.index)
    return replace(cause, severity=severity, evidence={**cause.evidence, "symptoms": listed})


def diagnose(log: Log | str | os.PathLike[str], rules: Iterable[Rule] = ()) -> list[Finding]:
    """Say what is wrong with a run, cause first. A healthy run gives an empty list.

    Args:
        log: A `Log`, or the path of one.
        rules: Your own: functions from the `Log` to a `Finding`, several, or None. What your
            rules found during training is in the log, and is included without them.

    Raises:
        LogError: The log cannot be read.
    """
    rules = checked_rules(rules)
    if isinstance(log, (str, os.PathLike)):
        log = read_log(log)
    if not isinstance(log, Log):
        raise TypeError(f"diagnose takes a Log or a path, got {type(log).__name__}")
    own = [*recorded_findings(log), *(f for rule in rules for f in findings_of(rule, log))]
    return cause_first({(f.code, f.where): f for f in (*built_in_findings(log), *own)}.values())


def built_in_findings(log: Log) -> list[Finding]:
    """Before symptoms are folded."""
    run = Run(log)
    with np.errstate(all="ignore"):
        return [finding for rule in RULES if (finding := rule(run)) is not None]


def recorded_findings(log: Log) -> list[Finding]:
    """Those of the user's own rules."""
    own = (found for found in log.findings if found.get(OWN_RULE) or found["code"] not in CODES)
    return [Finding.from_dict(found) for found in own if found.get("severity") in SEVERITIES]


def checked_rules(rules: Iterable[Rule]) -> tuple[Rule, ...]:
    listed = tuple(rules) if isinstance(rules, Iterable) and not isinstance(rules, str) else None
    if listed is None or not all(map(callable, listed)):
        raise TypeError(f"rules must be a list of functions of a Log, got {rules!r}")
    return listed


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
