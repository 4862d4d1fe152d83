"""The built-in rules. Each reads a `Run` and gives one finding or None."""

from cockpit.diagnosis.rules import (
    attention,
    data,
    errors,
    flow,
    held_out,
    labels,
    learning,
    loop,
    network,
    rates,
    schedules,
    state,
    wiring,
)

RULES = (
    *(errors.non_finite, errors.inplace_modification, errors.replica_drift),
    *(wiring.double_softmax, wiring.not_log_probabilities, wiring.loss_broadcast),
    *(wiring.detached_graph, wiring.detached_term, wiring.frozen_head),
    *(wiring.target_range, wiring.constant_loss, errors.hidden_overflow),
    *(flow.input_ignored, flow.order_ignored, network.zero_gradient, network.weights_collapse),
    *(wiring.eval_mode, wiring.train_mode_in_eval),
    *(flow.samples_mix, flow.padding_leaks, flow.future_leakage, flow.target_leakage),
    *(labels.labels_misaligned, labels.labels_ignored, labels.labels_unrelated),
    *(labels.padding_in_loss, labels.uneven_accumulation),
    *(loop.zero_grad_missing, loop.gradients_discarded, loop.not_updating),
    *(loop.not_in_optimizer, loop.updates_lost),
    *(state.weights_overwritten, state.gradient_altered, state.clipping_misplaced),
    *(state.optimizer_reset, state.optimizer_precision),
    *(data.input_scale, data.target_scale, data.unshuffled_data, data.repeated_batches),
    *(held_out.data_leakage, held_out.evaluation_mismatch),
    *(network.bad_init, network.dead_units, network.saturated_units, network.vanishing_gradients),
    attention.attention_growth,
    *(rates.lr_too_high, rates.lr_too_low, schedules.scheduler_misconfigured),
    *(learning.overfitting, learning.no_better_than_baseline),
)
