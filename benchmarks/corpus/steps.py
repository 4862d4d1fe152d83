"""The body of the training loop, as people write it and as they get it wrong."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from benchmarks.corpus.datasets import IGNORED
from benchmarks.corpus.program import ordinary
from benchmarks.corpus.run import ProgramRun

MICRO_BATCHES = 3

Step = Callable[[ProgramRun], None]


def clearing_last(run: ProgramRun) -> None:
    run.backward(run.next_loss())
    run.optimizer.step()
    run.model.zero_grad(set_to_none=False)


def clipped(run: ProgramRun) -> None:
    loss = run.next_loss()
    run.optimizer.zero_grad()
    run.backward(loss)
    nn.utils.clip_grad_norm_(run.model.parameters(), 1.0)
    run.optimizer.step()


def accumulating(run: ProgramRun) -> None:
    for index in range(MICRO_BATCHES):
        run.backward(run.next_loss() / MICRO_BATCHES, last=index == MICRO_BATCHES - 1)
    run.optimizer.step()
    run.optimizer.zero_grad()


def accumulating_by_tokens(run: ProgramRun) -> None:
    batches = [run.next_batch() for _ in range(MICRO_BATCHES)]
    counts = [(batch[-1] != IGNORED).sum().item() for batch in batches]
    for batch, count in zip(batches, counts, strict=True):
        loss = run.recorded(run.loss_on(batch))
        run.backward(loss * (count / sum(counts)), last=batch is batches[-1])
    run.optimizer.step()
    run.optimizer.zero_grad()


def scaled_backward(run: ProgramRun) -> torch.amp.GradScaler:
    assert run.scaler is not None
    run.optimizer.zero_grad()
    with torch.autocast("cpu", torch.float16):
        loss = run.next_loss()
    run.backward(run.scaler.scale(loss))
    return run.scaler


def mixed_precision(run: ProgramRun) -> None:
    scaler = scaled_backward(run)
    scaler.step(run.optimizer)
    scaler.update()


def clipped_after_unscaling(run: ProgramRun) -> None:
    scaler = scaled_backward(run)
    scaler.unscale_(run.optimizer)
    nn.utils.clip_grad_norm_(run.model.parameters(), 1.0)
    scaler.step(run.optimizer)
    scaler.update()


def in_bfloat16(run: ProgramRun) -> None:
    run.optimizer.zero_grad()
    with torch.autocast("cpu", torch.bfloat16):
        loss = run.next_loss()
    run.backward(loss)
    run.optimizer.step()


def unfreezing_halfway(run: ProgramRun) -> None:
    if run.step == run.program.steps // 2:
        run.model.requires_grad_()
    ordinary(run)


def clamping_the_weights(run: ProgramRun) -> None:
    ordinary(run)
    for parameter in run.model.parameters():
        parameter.data.clamp_(-0.15, 0.15)


def resuming_halfway(step: Step = ordinary, **restored: bool) -> Step:
    def resuming(run: ProgramRun) -> None:
        if run.step == run.program.steps // 2:
            run.resume(**restored)
        step(run)

    return resuming


def copy_of_the_weights(run: ProgramRun) -> list[Tensor]:
    return [parameter.detach().clone() for parameter in run.model.parameters()]


@torch.no_grad()
def load_the_weights(run: ProgramRun, weights: list[Tensor]) -> None:
    for parameter, weight in zip(run.model.parameters(), weights, strict=True):
        parameter.copy_(weight)


def move_the_average(run: ProgramRun, share: float) -> None:
    for mean, parameter in zip(run.kept["average"], run.model.parameters(), strict=True):
        mean.lerp_(parameter.detach(), share)


def averaging(decay: float) -> Step:
    def step(run: ProgramRun) -> None:
        if run.step == 0:
            run.kept["average"] = copy_of_the_weights(run)
        ordinary(run)
        move_the_average(run, 1 - decay)

    return step


@contextmanager
def with_the_average(run: ProgramRun) -> Iterator[None]:
    trained = copy_of_the_weights(run)
    load_the_weights(run, run.kept["average"])
    yield
    load_the_weights(run, trained)


def with_junk_targets(run: ProgramRun) -> None:
    """Two batches get the targets of other rows."""
    *inputs, y = run.next_batch()
    y = y.roll(1, 0) if run.step in (100, 130) else y
    run.optimizer.zero_grad()
    run.backward(run.recorded(run.loss_on((*inputs, y))))
    run.optimizer.step()


def with_a_mistyped_rate(run: ProgramRun) -> None:
    """For one step, it is a hundred times as high."""
    run.optimizer.param_groups[0]["lr"] *= {100: 100, 101: 0.01}.get(run.step, 1)
    ordinary(run)


def never_clearing(run: ProgramRun) -> None:
    run.backward(run.next_loss())
    run.optimizer.step()


def clearing_once_an_epoch(run: ProgramRun) -> None:
    if run.step % len(run.train_loader) == 0:
        run.optimizer.zero_grad()
    never_clearing(run)


def clearing_before_the_step(run: ProgramRun) -> None:
    run.backward(run.next_loss())
    run.optimizer.zero_grad()
    run.optimizer.step()


def clearing_each_micro_batch(run: ProgramRun) -> None:
    for index in range(MICRO_BATCHES):
        run.optimizer.zero_grad()
        run.backward(run.next_loss() / MICRO_BATCHES, last=index == MICRO_BATCHES - 1)
    run.optimizer.step()


def never_stepping(run: ProgramRun) -> None:
    run.optimizer.zero_grad()
    run.backward(run.next_loss())


def around_the_wrapper(run: ProgramRun) -> None:
    run.optimizer.zero_grad()
    run.backward(run.next_loss(run.model.module))
    run.optimizer.step()


def clipped_on_the_first_rank(run: ProgramRun) -> None:
    run.optimizer.zero_grad()
    run.backward(run.next_loss())
    if run.rank == 0:
        nn.utils.clip_grad_norm_(run.model.parameters(), 0.5)
    run.optimizer.step()
