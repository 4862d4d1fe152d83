"""Faulty programs for two ranks, and for one process on their joined batches."""

import warnings
from collections.abc import Callable
from dataclasses import dataclass
from datetime import timedelta

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

from cockpit import Cockpit
from cockpit import quantities as q
from cockpit.capture import shards
from cockpit.threads import replaced
from tests.distributed import sync_norm
from tests.distributed import training as t
from tests.distributed.sharded_cases import contents, first_order, mesh_of


class Net(nn.Module):
    def __init__(self, between):
        super().__init__()
        self.first, self.second, self.head = nn.Linear(6, 8), nn.Linear(8, 8), nn.Linear(8, 3)
        self.dropout, self.between = nn.Dropout(1e-9), between

    def forward(self, x):
        return self.head(self.dropout(self.second(self.between(self.first(x))).tanh()))


def batch(step, rank):
    x = torch.randn(8, 6, generator=torch.Generator().manual_seed(100 * step + rank)).double()
    return x, x[:, :3].argmax(1)


@dataclass
class Program:
    between: Callable = torch.tanh
    spoil: Callable = lambda x, step, rank: x
    is_sharded: bool = True
    fits: bool = True
    clears: bool = True
    trains: bool = True
    optimized: slice | None = None
    micro_batches: int = 1
    steps: int = 9

    def run(self, ranks):
        model = t.seeded(lambda: Net(self.between)).train(self.trains)
        if dist.is_initialized() and self.is_sharded:
            for unit in (model.first, model.second, model):
                fully_shard(unit, mesh=mesh_of((2,)))
        elif dist.is_initialized():
            model = DistributedDataParallel(model)
        optimizer = torch.optim.SGD(list(model.parameters())[self.optimized or slice(None)], 0.1)
        cockpit = Cockpit(model, None, 100, quantities=[q.Loss], optimizer=optimizer)
        cockpit._tracker.affords = lambda _: True  # however busy the machine is
        for step in range(self.steps):
            optimizer.zero_grad() if self.clears else None
            for part in range(self.micro_batches):
                last, batches = (
                    part == self.micro_batches - 1,
                    [batch(9 * step + part, r) for r in ranks],
                )
                getattr(model, "set_requires_gradient_sync", bool)(last)
                x = torch.cat(
                    [self.spoil(x, step, r) for r, (x, _) in zip(ranks, batches, strict=True)]
                )
                loss = F.cross_entropy(model(x), torch.cat([y for _, y in batches]))
                with cockpit(step, last=last):
                    (loss / self.micro_batches).backward()
                    if last:  # a collective between the backward pass and the end of the step
                        nn.utils.clip_grad_norm_(model.parameters(), 1e3)
            optimizer.step()
        cockpit.close()
        return {
            "findings": [finding.as_dict() for finding in cockpit.diagnose()],
            "announced": cockpit.history.findings,
            "observations": cockpit.history.observations,
        }

    def on_a_rank(self):
        with replaced(shards, "LARGEST_WHOLE", shards.LARGEST_WHOLE * self.fits):
            return self.run([dist.get_rank()])


def times(factor, ranks, from_step=0):
    return lambda x, step, rank: x * factor if rank in ranks and step >= from_step else x


class Root(nn.Module):
    """Its slope is infinite only for a batch that was blown up."""

    def forward(self, x):
        return x.tanh() + (1 - x.tanh() ** 2).sqrt()


# By the code that each is to get.
OF_THE_PROGRAM = {
    None: Program(micro_batches=2),
    "zero_grad_missing": Program(clears=False),
    "not_in_optimizer": Program(optimized=slice(2, None)),
    "detached_graph": Program(torch.detach),
    "samples_mix": Program(lambda x: x.T.reshape(x.shape)),
    "eval_mode": Program(trains=False),
}
NAN = times(torch.nan, [1], 2)
# Each with its code, the ranks that it is to name, and its place.
OF_A_RANK = {
    "NaN": (Program(spoil=NAN, steps=4), "non_finite", [1], "input column 0"),
    "NaN, too large": (
        Program(spoil=NAN, steps=4, fits=False),
        "non_finite",
        [1],
        "input column 0",
    ),
    "NaN under DDP": (
        Program(spoil=NAN, steps=4, is_sharded=False),
        "non_finite",
        [1],
        "input column 0",
    ),
    "NaN on all": (
        Program(spoil=times(torch.nan, [0, 1]), steps=2),
        "non_finite",
        None,
        "input column 0",
    ),
    "slope": (Program(Root(), times(1e3, [1], 5), steps=6), "non_finite", [1], "between"),
    "scale": (Program(spoil=times(255, [1])), "input_scale", [1], "input"),
    "scale under DDP": (
        Program(spoil=times(255, [0]), is_sharded=False),
        "input_scale",
        [0],
        "input",
    ),
    "scale on all": (Program(spoil=times(255, [0, 1])), "input_scale", None, "input"),
}


def normalised(wrap, batches):
    model = t.seeded(sync_norm.network)
    optimizer = t.adam(model := wrap(model))
    quantities = [*first_order(), q.BatchSharpness]
    cockpit = Cockpit(model, None, 1, quantities=quantities, optimizer=optimizer)
    with sync_norm.kernels(), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        t.train(model, optimizer, cockpit, batches, steps=range(2))
    cockpit.close()
    return contents(cockpit)


def data_parallel(model):
    with replaced(DistributedDataParallel, "_passing_sync_batchnorm_handle", lambda *_: None):
        return DistributedDataParallel(model)


def own_batch(step):
    return [t.batch(step, dist.get_rank(), t.EQUAL)]


def stalled():
    """Rank 1 stops after its first step, and goes on only once rank 0 has ended."""
    group, model = dist.new_group(timeout=timedelta(seconds=5)), t.seeded(t.cnn)
    cockpit = Cockpit(model, None, 1, quantities=[q.Loss], distributed=group)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        t.train(model, t.adam(model), cockpit, own_batch, steps=range(3 - 2 * dist.get_rank()))
    dist.barrier()
    cockpit.close()
    return {"warnings": [str(warning.message) for warning in caught], "notes": cockpit.notes}


SCENARIOS = {
    **{f"fault {code}": program.on_a_rank for code, program in OF_THE_PROGRAM.items()},
    **{name: program.on_a_rank for name, (program, *_) in OF_A_RANK.items()},
    "SyncBatchNorm under DDP": lambda: normalised(data_parallel, own_batch),
    "SyncBatchNorm under FSDP2": lambda: normalised(
        lambda m: fully_shard(m, mesh=mesh_of((2,))), own_batch
    ),
    "stalled": stalled,
}
