"""What a run must show to deserve its label. Cockpit has no part in this."""

import math
from collections.abc import Callable
from statistics import fmean
from typing import Any, NamedTuple

import torch
from torch import nn

from benchmarks.corpus import measures as m
from benchmarks.corpus import steps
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
    return [
        _worse_than(run, _rerun(run, model=origin.model, data=origin.data)),
        Effect("updates lost", m.lost_updates(run), 0.5),
    ]


def _without_gradient(run: ProgramRun) -> int:
    return sum(p.grad is None for p in run.model.parameters() if p.requires_grad)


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
    "lr_too_low": lambda r: [_stalls(r), _mended_rate(r)],
    "vanishing_gradients": lambda r: [
        Effect("first over last gradient", m.first_over_last_gradient(r), most=1e-2),
        _stalls(r),
    ],
    "dead_units": lambda r: [Effect("dead", m.dead_share(r), 0.7)],
    "saturated_units": lambda r: [Effect("saturated", m.saturated_share(r), 0.7)],
    "bad_init": lambda r: [Effect("units still alike", m.twin_share(r), 0.9)],
    "overfitting": _overfitting,
    "data_leakage": lambda r: [Effect("held-out rows seen", m.shared_rows(r), 0.2)],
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
    "scheduler_misconfigured": _collapsed_rate,
    "double_softmax": _probabilities,
    "loss_broadcast": _broadcast,
    "input_scale": lambda r: _off_scale(r, 0, r.data.standard_inputs),
    "target_scale": lambda r: _off_scale(r, 1, r.data.standard_targets),
    "unshuffled_data": lambda r: [Effect("batches of one class", m.single_class_batches(r), 0.7)],
    "samples_mix": lambda r: [
        Effect("change by other rows", m.change_by_other_rows(r, r.model.eval()), 0.01)
    ],
    "updates_lost": _rounded_away,
    "cannot_overfit": lambda r: [
        Effect("loss left on one batch", m.loss_left_on_one_batch(r), 0.2)
    ],
    "no_better_than_baseline": lambda r: [Effect("loss over baseline", m.late_loss(r), 0.95, 1.1)],
    "device_mismatch": lambda r: [_raises(r, "device")],
    "replica_drift": lambda r: [Effect("gap between ranks", m.gap_between_ranks(r), 1e-3)],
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
}


def _health(run: ProgramRun) -> list[Effect]:
    effects = [
        Effect("held-out loss over baseline", m.held_out_loss(run), most=0.9),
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
