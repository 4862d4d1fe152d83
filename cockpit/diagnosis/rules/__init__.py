"""The built-in rules. Each reads a `Run` and gives one finding or None."""

from cockpit.diagnosis.rules import data, errors, learning, loop, network, rates, wiring

RULES = (
    *(errors.non_finite, errors.inplace_modification, errors.replica_drift),
    *(wiring.double_softmax, wiring.loss_broadcast, wiring.detached_graph),
    *(wiring.eval_mode, wiring.train_mode_in_eval),
    *(loop.zero_grad_missing, loop.gradients_discarded, loop.not_updating),
    *(loop.not_in_optimizer, loop.updates_lost),
    *(data.input_scale, data.target_scale, data.unshuffled_data, data.data_leakage),
    *(network.bad_init, network.dead_units, network.saturated_units, network.vanishing_gradients),
    *(rates.lr_too_high, rates.lr_too_low, rates.scheduler_misconfigured),
    *(learning.overfitting, learning.no_better_than_baseline),
)
