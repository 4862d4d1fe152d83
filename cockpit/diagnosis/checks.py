"""Each check of a run: passed, failed or not possible, with what it saw."""

from collections.abc import Callable
from typing import NamedTuple

from cockpit.diagnosis import sightings as saw
from cockpit.diagnosis.finding import Finding
from cockpit.diagnosis.run import Run
from cockpit.errors import Skip


class Check(NamedTuple):
    """What must be true of any run, and whether it is of this one.

    Attributes:
        group: The invariant that it belongs to.
        name: The fault that it looks for.
        status: "passed", "failed" or "not possible".
        saw: What it saw, or why it was not possible.
        codes: Those of the findings that make it fail.
    """

    group: str
    name: str
    status: str
    saw: str
    codes: tuple[str, ...]


_CHECKS: dict[str, dict[str, tuple[Callable[[Run], str], str]]] = {
    "Information flows only where it may": {
        "examples that mix": (saw.neighbours, "samples_mix"),
        "padding that shapes the output": (saw.padding, "padding_leaks"),
        "a view of later tokens": (saw.future, "future_leakage"),
        "an input without effect": (saw.distinct_outputs, "input_ignored"),
        "positions that look alike": (saw.order_of_positions, "order_ignored"),
        "a target in the input": (saw.telling_feature, "target_leakage"),
    },
    "The labels teach what is meant": {
        "labels out of line": (saw.alignment, "labels_misaligned"),
        "labels left out": (saw.ignored, "labels_ignored"),
        "padding in the loss": (saw.padding_counted, "padding_in_loss"),
        "labels without a signal": (saw.relation, "labels_unrelated"),
        "uneven micro-batches": (saw.micro_batches, "uneven_accumulation"),
        "a loss given the wrong thing": (
            saw.loss_input,
            "double_softmax not_log_probabilities loss_broadcast target_range constant_loss",
        ),
    },
    "The data is what it seems": {
        "batches that come again": (saw.repeats, "repeated_batches"),
        "batches of one class": (saw.order, "unshuffled_data"),
        "data off scale": (saw.scales, "input_scale target_scale"),
        "held-out data in training": (saw.leakage, "data_leakage"),
        "an evaluation unlike training": (saw.evaluation, "evaluation_mismatch"),
        "layers in the wrong mode": (saw.modes, "eval_mode train_mode_in_eval"),
    },
    "State is continuous": {
        "jumps of the weights": (saw.weights, "weights_overwritten"),
        "an altered gradient": (saw.gradient, "gradient_altered clipping_misplaced"),
        "a loop out of order": (saw.loop, "zero_grad_missing gradients_discarded not_updating"),
        "lost optimizer state": (saw.optimizer_state, "optimizer_reset"),
        "a rate off its course": (saw.schedule, "scheduler_misconfigured"),
        "ranks that drift apart": (saw.replicas, "replica_drift"),
    },
    "All that should learn does": {
        "a term that trains nothing": (saw.terms, "detached_term"),
        "weights that cannot learn": (
            saw.reached,
            "detached_graph not_in_optimizer bad_init zero_gradient",
        ),
        "a fixed output layer": (saw.head, "frozen_head"),
        "losses to rounding": (saw.precision, "updates_lost optimizer_precision hidden_overflow"),
        "weights that vanish": (saw.sizes, "weights_collapse"),
        "silent units": (saw.units, "dead_units saturated_units attention_growth"),
        "gradients that fade with depth": (saw.depth, "vanishing_gradients"),
    },
    "The run makes progress": {
        "NaN, Inf or a failed pass": (saw.finite, "non_finite inplace_modification"),
        "steps far too large or small": (saw.rate, "lr_too_high lr_too_low"),
        "spikes": (saw.spikes, "loss_spikes"),
        "a stall": (saw.learning, "no_better_than_baseline"),
        "overfitting": (saw.generalisation, "overfitting"),
    },
}


def checks_of(run: Run, findings: list[Finding]) -> list[Check]:
    """`findings` are those of the built-in rules, before symptoms are folded."""
    checks = []
    for group, members in _CHECKS.items():
        for name, (describe, codes) in members.items():
            own = [finding for finding in findings if finding.code in codes.split()]
            try:
                status, text = "passed", describe(run)
            except Skip as skip:
                status, text = "not possible", str(skip)
            if faults := [finding.message for finding in own if finding.severity != "info"]:
                status, text = "failed", " ".join(faults)
            elif own:
                text += f". {own[0].message}"
            checks.append(Check(group, name, status, text, tuple(codes.split())))
    return checks
