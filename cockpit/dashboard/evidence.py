"""Findings for the page, each with its numbers and with the instruments that show it."""

from collections.abc import Mapping, Sequence
from typing import Any

from cockpit.dashboard.wire import Json, value_text
from cockpit.diagnosis import diagnose
from cockpit.log import Log
from cockpit.text import one_line

_LOSS, _ACCURACY, _RATE = "gauge:mini_batch_loss", "gauge:train_accuracy", "gauge:learning_rate"
_NORM, _ALPHA, _DISTANCE = "gauge:grad_norm", "gauge:alpha", "gauge:d2init"
_GRADIENTS, _WEIGHTS, _RATIO = "layers:gradient", "layers:weight", "tensors:update_ratio"

# The most telling first. A log may lack some, and the loss is the last resort.
_INSTRUMENTS = {
    "non_finite": (_LOSS, _GRADIENTS, _NORM),
    "lr_too_high": (_LOSS, _NORM, _ALPHA, _GRADIENTS),
    "lr_too_low": (_LOSS, _ALPHA, _RATIO, _DISTANCE, _WEIGHTS),
    "vanishing_gradients": (_GRADIENTS, _LOSS),
    "dead_units": ("activations:dead", _GRADIENTS),
    "saturated_units": ("activations:saturated", _GRADIENTS),
    "bad_init": (_WEIGHTS, _GRADIENTS),
    "overfitting": (_LOSS, _ACCURACY),
    "data_leakage": (_LOSS, _ACCURACY),
    "eval_mode": (_LOSS, _ACCURACY),
    "train_mode_in_eval": (_LOSS, _ACCURACY),
    "zero_grad_missing": (_LOSS, _DISTANCE, _NORM),
    "gradients_discarded": (_LOSS, _DISTANCE),
    "not_updating": (_DISTANCE, _WEIGHTS),
    "not_in_optimizer": (_RATIO, "tensors:update_size", _WEIGHTS),
    "detached_graph": (_GRADIENTS, _WEIGHTS),
    "scheduler_misconfigured": (_RATE, _LOSS),
    "double_softmax": (_LOSS, _NORM),
    "input_scale": ("gauge:hist_1d", _GRADIENTS),
    "target_scale": (_LOSS, _NORM),
    "unshuffled_data": (_LOSS, "gauge:norm_test"),
    "updates_lost": (_RATIO, _DISTANCE, _WEIGHTS),
}
_MOST_INSTRUMENTS = 2
_MOST_NUMBERS = 16
_LONGEST_TEXT = 1000
MOST_FINDINGS = 100


def diagnosed(log: Log) -> tuple[list[dict[str, Any]], str]:
    """The findings, cause first, and a remark if they are only those announced in training."""
    try:
        return [finding.as_dict() for finding in diagnose(log)], ""
    except Exception as error:  # The instruments are worth seeing all the same.
        cause = one_line(f"{type(error).__name__}: {error}")
        return list(log.findings), f"Diagnosis failed ({cause}); these were found in training."


def finding_json(finding: Mapping[str, Any], available: Mapping[str, Sequence[str]]) -> Json:
    """`available` has the log keys of each instrument that has data, by its name."""
    evidence = dict(finding.get("evidence", {}))
    keys, symptoms = _take_list(evidence, "keys", str), _take_list(evidence, "symptoms", dict)
    named = [name for key in keys for name, shown in available.items() if key in shown]
    wanted = dict.fromkeys([*_INSTRUMENTS.get(finding["code"], ()), *named, _LOSS])
    numbers = list(evidence.items())[:_MOST_NUMBERS]
    return {
        **{key: _text(finding, key) for key in ("code", "where", "message", "fix")},
        "severity": finding["severity"] if finding["severity"] in ("error", "warning") else "info",
        "step": finding.get("step"),
        "evidence": [
            [one_line(key).replace("_", " "), value_text(value)] for key, value in numbers
        ],
        "symptoms": [[_text(s, "code"), _text(s, "message")] for s in symptoms[:_MOST_NUMBERS]],
        "instruments": [name for name in wanted if name in available][:_MOST_INSTRUMENTS],
    }


def _take_list(evidence: dict[str, Any], key: str, kind: type) -> list[Any]:
    items = evidence.get(key)
    is_expected = isinstance(items, list) and all(isinstance(item, kind) for item in items)
    return evidence.pop(key) if is_expected else []


def _text(finding: Mapping[str, Any], key: str) -> str:
    return one_line(finding.get(key) or "", _LONGEST_TEXT)
