"""What a run must show to deserve its label. Cockpit has no part in this."""

import math
from collections.abc import Callable
from statistics import fmean
from typing import Any, NamedTuple

import torch
from torch import nn

from benchmarks.corpus import measures as m
from benchmarks.corpus import steps
from benchmarks.corpus.control import Agent
from benchmarks.corpus.program import Program, ordinary
from benchmarks.corpus.run import ProgramRun


class Effect(NamedTuple):
    what: str
    value: float
    least: float = -math.inf
    most: float = math.inf

    @property
    def holds(self) -> bool:
        return self.least <= self.value <= self.most

    def __str__(self) -> str:
        wanted = "" if self.holds else f" (not in {self.least:g}..{self.most:g})"
        return f"{self.what} {self.value:.3g}{wanted};"


def _rerun(run: ProgramRun, **changes: Any) -> ProgramRun:
    return ProgramRun(run.program.but(**changes), run.seed).train()


def _mended(run: ProgramRun) -> ProgramRun:
    assert run.program.origin is not None
    return ProgramRun(run.program.origin, run.seed).train()


def _worse_at_the_task(run: ProgramRun, mended: ProgramRun) -> Effect:
    """Both are scored as the mended program scores, since a wrong loss may well be lower."""
    ratio = m.loss_on_the_task(run, mended) / m.loss_on_the_task(mended, mended)
    return Effect("held-out loss over the mended run's", ratio, 1.1)


def _stalls(run: ProgramRun) -> Effect:
    return Effect("loss over baseline", m.late_loss(run), 0.9)


def _worse_than(run: ProgramRun, mended: ProgramRun) -> Effect:
    return Effect("loss over the mended run's", m.late_loss(run) / m.late_loss(mended), 1.1)


def _departs_from(run: ProgramRun, mended: ProgramRun) -> Effect:
    return Effect("distance from the mended run", m.distance(run, mended), 0.01)


def _raises(run: ProgramRun, words: str) -> Effect:
    return Effect(f"raises {words!r}", words in str(run.error), 1)


def _mended_rate(run: ProgramRun) -> Effect:
    return _worse_than(run, _rerun(run, optimizer=run.program.origin.optimizer))


def _overfitting(run: ProgramRun) -> list[Effect]:
    losses = run.held_out_losses
    return [
        Effect("last validation loss over the best", losses[-1] / min(losses), 1.15),
        Effect("loss over baseline", m.late_loss(run), most=0.3),
    ]


def _discarding(run: ProgramRun) -> list[Effect]:
    accumulates = len(run.losses) > run.program.steps
    mended = _rerun(run, step=steps.accumulating if accumulates else ordinary)
    return [_departs_from(run, mended)]


def _collapsed_rate(run: ProgramRun) -> list[Effect]:
    left = run.optimizer.param_groups[0]["lr"] / run.optimizer.defaults["lr"]
    return [Effect("rate left", left, most=1e-3), _worse_than(run, _rerun(run, schedule=None))]


def _wrong_rates(run: ProgramRun) -> list[Effect]:
    if run.program.origin.schedule is None:
        return _collapsed_rate(run)
    mended = _mended(run)
    gap = Effect("gap from the rate that was meant", m.gap_between_rates(run, mended), 0.5)
    return [gap, _departs_from(run, mended)]


def _leaked_rows(run: ProgramRun) -> list[Effect]:
    if (exact := Effect("held-out rows seen", m.shared_rows(run), 0.2)).holds:
        return [exact]
    if (shifted := Effect("held-out rows seen shifted", m.shifted_rows(run), 0.2)).holds:
        return [shifted]
    return [Effect("held-out rows nearly seen", m.near_rows(run), 0.2)]


def _mixing(run: ProgramRun) -> list[Effect]:
    by_others = Effect("change by other rows", m.change_by_other_rows(run, run.model.eval()), 0.01)
    return [
        by_others if by_others.holds else Effect("change by place", m.change_by_place(run), 0.01)
    ]


def _leaks(what: str, change: Callable[[ProgramRun], float], run: ProgramRun) -> list[Effect]:
    untrained = ProgramRun(run.program.origin, run.seed)
    return [Effect(what, change(run), 0.01), Effect("when mended", change(untrained), most=1e-5)]


def _ignoring(run: ProgramRun) -> list[Effect]:
    mended = _mended(run)
    missed = (~m.counted(run))[m.counted(mended)].float().mean().item()
    return [Effect("real targets ignored", missed, 0.05), _worse_at_the_task(run, mended)]


def _counting_padding(run: ProgramRun) -> list[Effect]:
    mended = _mended(run)
    padding = (~m.counted(mended))[m.counted(run)].float().mean().item()
    return [Effect("padding among the targets", padding, 0.2), _departs_from(run, mended)]


def _at_the_baseline(run: ProgramRun) -> list[Effect]:
    return [
        Effect("loss over baseline", m.late_loss(run), 0.95, 1.1),
        _worse_than(run, _mended(run)),
    ]


def _evaluated_otherwise(run: ProgramRun) -> list[Effect]:
    ratio = run.held_out_losses[-1] / m.loss_on_the_task(run, run)
    return [Effect("validation loss over that by training's code", ratio, 1.2)]


def _frozen_head(run: ProgramRun) -> list[Effect]:
    *_, head = (layer for layer in run.model.modules() if isinstance(layer, nn.Linear))
    frozen = Effect("last layer frozen", not head.weight.requires_grad, 1)
    return [frozen, _worse_at_the_task(run, _mended(run))]


def _underflow(run: ProgramRun) -> list[Effect]:
    epsilon = torch.tensor(run.optimizer.defaults["eps"], dtype=m.weights(run).dtype)
    return [
        Effect("epsilon as stored", epsilon.item(), most=0),
        Effect("weights not finite", (~m.weights(run).isfinite()).sum().item(), 1),
        Effect("the mended run's loss over baseline", m.late_loss(_mended(run)), most=0.9),
    ]


def _probabilities(run: ProgramRun) -> list[Effect]:
    output = run.model(run.data.held_out[0])
    return [
        Effect("outputs in 0..1", ((output >= 0) & (output <= 1)).float().mean().item(), 1),
        _worse_than(run, _rerun(run, model=run.program.origin.model)),
    ]


def _broadcast(run: ProgramRun) -> list[Effect]:
    x, y = run.data.held_out
    pairs = torch.broadcast_shapes(run.model(x).shape, y.shape).numel()
    return [Effect("pairs per target", pairs / y.numel(), 2), _stalls(run)]


def _off_scale(run: ProgramRun, part: int, mended: Callable[[], Any]) -> list[Effect]:
    ratio = m.mean_loss(run) / m.mean_loss(_rerun(run, data=mended))
    return [
        Effect("decades off", m.decades_from_unit_scale(run.data.train[part]), 1.5),
        Effect("mean loss over the mended run's", ratio, 1.1),
    ]


def _rounded_away(run: ProgramRun) -> list[Effect]:
    origin = run.program.origin
    stuck, lost = m.tensors_that_never_moved(run), Effect("updates lost", m.lost_updates(run), 0.5)
    if not lost.holds:
        return [
            Effect("tensors that never moved", stuck, 1),
            Effect("in float32", m.tensors_that_never_moved(_mended(run)), most=0),
        ]
    return [
        _worse_than(run, _rerun(run, model=origin.model, data=origin.data)),
        lost,
    ]


def _without_gradient(run: ProgramRun) -> int:
    return sum(p.grad is None for p in run.model.parameters() if p.requires_grad)


def _with_zero_gradient(run: ProgramRun) -> int:
    return sum(p.ndim > 1 and not p.grad.any() for p in run.model.parameters())


def _overflow(run: ProgramRun) -> list[Effect]:
    return [
        Effect("losses not finite", sum(not math.isfinite(loss) for loss in run.losses), most=0),
        Effect("rows whose features are wiped out", m.wiped_rows(run), 0.1),
        _worse_than(run, _mended(run)),
    ]


def _stays_level(run: ProgramRun) -> Effect:
    third = len(run.losses) // 3
    ratio = fmean(run.losses[-third:]) / fmean(run.losses[-2 * third : -third])
    return Effect("last third over the second", ratio, 0.93, 1.07)


FAULTS: dict[str, Callable[[ProgramRun], list[Effect]]] = {
    "non_finite": lambda r: [Effect("NaN weights", m.weights(r).isnan().sum().item(), 1)],
    "lr_too_high": lambda r: [
        Effect("peak over start", m.peak_over_start(r), 3),
        _stalls(r),
        _mended_rate(r),
    ],
    "loss_spikes": lambda r: [Effect("highest rise in deviations", m.highest_rise(r), 8)],
    "attention_growth": lambda r: [Effect("largest logit", m.largest_attention_logit(r), 1e4)],
    "lr_too_low": lambda r: [_stalls(r), _mended_rate(r)],
    "vanishing_gradients": lambda r: [
        Effect("first over last gradient", m.first_over_last_gradient(r), most=1e-2),
        _stalls(r),
    ],
    "dead_units": lambda r: [Effect("dead", m.dead_share(r), 0.7)],
    "saturated_units": lambda r: [Effect("saturated", m.saturated_share(r), 0.7)],
    "bad_init": lambda r: [Effect("units still alike", m.twin_share(r), 0.9)],
    "overfitting": _overfitting,
    "data_leakage": _leaked_rows,
    "target_leakage": lambda r: [Effect("r² of one feature", m.best_single_feature(r), 0.95)],
    "eval_mode": lambda r: [Effect("change in train mode", m.change_in_train_mode(r), 0.01)],
    "train_mode_in_eval": lambda r: [
        Effect("change in evaluation", m.change_in_evaluation(r), 0.01)
    ],
    "zero_grad_missing": lambda r: [_departs_from(r, _rerun(r, step=ordinary))],
    "gradients_discarded": _discarding,
    "not_updating": lambda r: [
        Effect("moved", m.distance(r, ProgramRun(r.program, r.seed)), most=0),
        _stalls(r),
    ],
    "not_in_optimizer": lambda r: [
        Effect("tensors left out", m.tensors_outside_the_optimizer(r), 1)
    ],
    "detached_graph": lambda r: [Effect("tensors without gradient", _without_gradient(r), 1)],
    "inplace_modification": lambda r: [_raises(r, "inplace operation")],
    "scheduler_misconfigured": _wrong_rates,
    "double_softmax": _probabilities,
    "loss_broadcast": _broadcast,
    "input_scale": lambda r: _off_scale(r, 0, r.data.standard_inputs),
    "target_scale": lambda r: _off_scale(r, 1, r.data.standard_targets),
    "unshuffled_data": lambda r: [Effect("batches of one class", m.single_class_batches(r), 0.7)],
    "samples_mix": _mixing,
    "updates_lost": _rounded_away,
    "cannot_overfit": lambda r: [
        Effect("loss left on one batch", m.loss_left_on_one_batch(r), 0.2)
    ],
    "no_better_than_baseline": _at_the_baseline,
    "device_mismatch": lambda r: [_raises(r, "device")],
    "replica_drift": lambda r: [Effect("gap between ranks", m.gap_between_ranks(r), 1e-3)],
    "padding_leaks": lambda r: _leaks("change by padding", m.change_by_padding, r),
    "future_leakage": lambda r: _leaks("change by later tokens", m.change_by_later_tokens, r),
    "labels_misaligned": lambda r: [_worse_at_the_task(r, _mended(r))],
    "labels_ignored": _ignoring,
    "padding_in_loss": _counting_padding,
    "labels_unrelated": _at_the_baseline,
    "uneven_accumulation": lambda r: [
        Effect("most over fewest tokens", m.unevenness(r), 2),
        _departs_from(r, _mended(r)),
    ],
    "not_log_probabilities": lambda r: [
        Effect("log of the total probability", m.log_of_total_probability(r), 0.5),
        _departs_from(r, _mended(r)),
    ],
    "repeated_batches": lambda r: [Effect("batches repeated", m.repeated_batches(r), 0.45)],
    "evaluation_mismatch": _evaluated_otherwise,
    "weights_overwritten": lambda r: [_worse_than(r, _mended(r))],
    "gradient_altered": lambda r: [_worse_than(r, _mended(r))],
    "optimizer_reset": lambda r: [_departs_from(r, _mended(r))],
    "detached_term": lambda r: [_departs_from(r, _mended(r))],
    "frozen_head": _frozen_head,
    "optimizer_precision": _underflow,
    "clipping_misplaced": lambda r: [
        Effect("distance from no clipping", m.distance(r, _rerun(r, step=ordinary)), most=0),
        _departs_from(r, _mended(r)),
    ],
    "weights_collapse": lambda r: [
        Effect("size of the weights left", m.size_left(r), most=0.25),
        _worse_than(r, _mended(r)),
    ],
    "zero_gradient": lambda r: [
        Effect("matrices with a gradient of zero", _with_zero_gradient(r), 1),
        Effect("when mended", _with_zero_gradient(_mended(r)), most=0),
    ],
    "constant_loss": lambda r: [
        Effect("range of the loss", max(r.losses) - min(r.losses), most=1e-6),
        Effect("moved", m.distance(r, ProgramRun(r.program, r.seed)), 0.01),
    ],
    "input_ignored": lambda r: [
        Effect("change by the input", m.change_by_the_input(r), most=1e-6),
        _worse_than(r, _mended(r)),
    ],
    "order_ignored": lambda r: [
        Effect("change by reversal", m.change_by_reversal(r), most=1e-5),
        Effect("when mended", m.change_by_reversal(_mended(r)), 0.01),
    ],
    "hidden_overflow": _overflow,
    "target_range": lambda r: [
        Effect("targets outside 0..1", ((r.data.train[1] - 0.5).abs() > 0.5).sum().item(), 1),
        Effect("lowest loss", min(r.losses), most=-1),
    ],
}

# The other healthy cases are plain from the program's text.
CASES: dict[str, Callable[[ProgramRun], Effect]] = {
    "early_overflow": lambda r: Effect(
        "overflows", math.log2(r.program.loss_scale / r.scaler.get_scale()), 1
    ),
    "plateau": lambda r: Effect("steps at the baseline", m.steps_at_the_baseline(r), 100),
    "sharpness_at_limit": lambda r: Effect(
        "sharpness over 2/lr", m.sharpness_over_limit(r), 0.85, 1.3
    ),
    "alpha_above_zero": lambda r: Effect("slope after a step", m.slope_after_a_step(r), 0),
    "half_of_relu_zero": lambda r: Effect(
        "zeros", fmean((y == 0).float().mean().item() for y in m.activations(r, nn.ReLU)), 0.3, 0.7
    ),
    "validation_below_training": lambda r: Effect(
        "validation over training", m.held_out_loss(r) / m.late_loss(r), most=0.95
    ),
    "converged": _stays_level,
    "repeated_rows": lambda r: Effect("repeated rows", m.shared_rows(r), 1e-3),
    "padded_classifier": lambda r: Effect("change by padding", m.change_by_padding(r), most=1e-5),
    "token_weighted_accumulation": lambda r: Effect("most over fewest tokens", m.unevenness(r), 2),
    "full_batch": lambda r: Effect("batches repeated", m.repeated_batches(r), 0.9),
    "reshuffled": lambda r: Effect("batches repeated", m.repeated_batches(r), most=0),
    "pruning": lambda r: Effect("weights at zero", m.pruned_share(r), 0.3),
    "resume": lambda r: Effect(
        "distance from an unbroken run", m.distance(r, _rerun(r, step=ordinary)), most=0
    ),
}


def _learns(run: ProgramRun) -> Effect:
    if "contrastive" in run.program.cases:
        return Effect("held-out loss over chance", m.loss_over_chance(run), most=0.9)
    if "variational" in run.program.cases:
        return Effect("error over the mean image's", m.reconstruction_error(run), most=0.9)
    return Effect("held-out loss over baseline", m.held_out_loss(run), most=0.9)


def _health(run: ProgramRun) -> list[Effect]:
    if isinstance(agent := run.train_loader, Agent):
        before = ProgramRun(run.program, run.seed).train_loader.mean_return()
        return [Effect("return over the untrained agent's", agent.mean_return() / before, 2)]
    effects = [
        _learns(run),
        Effect("held-out rows seen", m.shared_rows(run), most=0.05),
    ]
    if losses := run.held_out_losses:
        effects.append(
            Effect("last validation loss over the best", losses[-1] / min(losses), most=1.1)
        )
    if run.program.replicas > 1:
        effects.append(Effect("gap between ranks", m.gap_between_ranks(run), most=0))
    return effects + [CASES[case](run) for case in run.program.cases if case in CASES]


def measure(program: Program, rank: int = 0, seed: int = 0) -> list[Effect]:
    """Train the program without Cockpit, and take the numbers that bear on its label."""
    run = ProgramRun(program, seed, rank).train()
    return FAULTS[program.fault](run) if program.fault else _health(run)
