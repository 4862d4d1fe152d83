"""The body of the training loop, as people write it and as they get it wrong."""

import torch
from torch import nn

from benchmarks.corpus.program import ordinary
from benchmarks.corpus.run import ProgramRun

MICRO_BATCHES = 3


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


def mixed_precision(run: ProgramRun) -> None:
    assert run.scaler is not None
    run.optimizer.zero_grad()
    with torch.autocast("cpu", torch.float16):
        loss = run.next_loss()
    run.backward(run.scaler.scale(loss))
    run.scaler.step(run.optimizer)
    run.scaler.update()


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
