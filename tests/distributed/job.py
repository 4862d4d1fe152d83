"""Run by torchrun on two ranks. Each scenario leaves a log and what each rank saw in a folder."""

import sys
import time
import warnings
from functools import partial
from pathlib import Path
from unittest.mock import Mock

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.join import Join
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

from cockpit import Cockpit, ranks
from cockpit import quantities as q
from cockpit.threads import replaced
from cockpit.tracking import rank_agreement
from tests.distributed import training as t

SCENARIOS = {}


def scenario(function):
    SCENARIOS[function.__name__] = function
    return function


def own_batch(sizes=t.EQUAL):
    return lambda step: [t.batch(step, dist.get_rank(), sizes)]


def data_parallel(
    path,
    make=t.cnn,
    batches=None,
    loss_of=t.cross_entropy,
    bare=False,
    wrap=DistributedDataParallel,
):
    def run(tracked):
        model = wrap(t.seeded(make))
        optimizer, target = t.adam(model), model.module if bare else model
        options = {"quantities": t.every_quantity(), "optimizer": optimizer}
        cockpit = Cockpit(target, path, 1, **options) if tracked else None
        t.train(model, optimizer, cockpit, batches or own_batch(), loss_of)
        return cockpit, list(model.state_dict().values())

    (_, untouched), (cockpit, weights) = run(False), run(True)
    cockpit.close()
    return {"output": cockpit.output, "identical": all(map(torch.equal, weights, untouched))}


def with_option(name):
    return partial(DistributedDataParallel, **{name: True})


def compiled(model):
    return torch.compile(model, backend="aot_eager")


def accumulated(step):
    return t.halves(*t.batch(step, dist.get_rank(), t.EQUAL))


SCENARIOS |= {
    "equal": data_parallel,
    "unequal": partial(data_parallel, batches=own_batch(t.UNEQUAL)),
    "accumulated": partial(data_parallel, batches=accumulated),
    "penalised": partial(data_parallel, loss_of=t.penalised, bare=True),
    "normalised": partial(data_parallel, make=t.normalised),
    "unused": partial(data_parallel, make=t.Tagger, wrap=with_option("find_unused_parameters")),
    "static": partial(data_parallel, wrap=with_option("static_graph")),
    "compiled_inside": partial(data_parallel, wrap=lambda m: DistributedDataParallel(compiled(m))),
    "compiled_outside": partial(data_parallel, wrap=lambda m: compiled(DistributedDataParallel(m))),
}


def simple(path, quantities, make=t.cnn, steps=range(t.STEPS), interval=1, **options):
    model = DistributedDataParallel(t.seeded(make))
    cockpit = Cockpit(model, path, interval, quantities=quantities, **options)
    t.train(model, t.adam(model), cockpit, own_batch(), steps=steps)
    cockpit.close()
    return {"output": cockpit.output, "notes": cockpit.notes}


@scenario
def attending(path):
    return simple(path, [q.AttentionLogits], t.attentive)


@scenario
def spiking(path):
    """Rank 1 gets bad rows at step 70, and the rate jumps at step 100. Example 5 is mislabelled."""
    model, rank = DistributedDataParallel(t.seeded(partial(nn.Linear, 8, 2))), dist.get_rank()
    x = torch.randn(256, 8, dtype=model.module.weight.dtype)
    y = (x[:, 0] > 0).long()
    x[5, 0], y[5] = 3, 0
    optimizer = torch.optim.SGD(model.parameters())
    cockpit = Cockpit(model, path, quantities=[], optimizer=optimizer, strict=True)
    for step in range(113):
        ids = torch.randperm(256)[rank:128:2]
        labels = 1 - y[ids] if (step, rank) == (70, 1) else y[ids]
        optimizer.param_groups[0]["lr"] = 2000 if step == 100 else 0.5
        optimizer.zero_grad()
        loss = nn.functional.cross_entropy(model(x[ids]), labels)
        with cockpit(step, {"sample_ids": ids}):
            loss.backward()
        optimizer.step()
    cockpit.close()
    return {}


class FailsOnOneRank(q.Quantity):
    key = "flaky"
    needs = (q.HessianProducts,)

    def compute(self, step):
        if dist.get_rank() == step.number:
            raise ValueError("out of luck")
        return step[q.HessianProducts](step.grad).norm


@scenario
def failing(path):
    return simple(path, [FailsOnOneRank, q.NormTest, q.HessMaxEV])


@scenario
def other_schedules(path):
    return simple(path, [q.NormTest(lambda step: step % 2 == dist.get_rank()), q.Loss])


class SlowOnRankOne(q.NormTest):
    def compute(self, step):
        time.sleep(0.01 * dist.get_rank())
        return super().compute(step)


@scenario
def budgeted(path):
    quantities = [q.Loss, SlowOnRankOne, q.Alpha, q.HessMaxEV]
    return simple(path, quantities, steps=range(150), interval=None)


class Centred(nn.Linear):
    def forward(self, x):
        centre = x.mean(0)
        dist.all_reduce(centre)
        return super().forward((x - centre / dist.get_world_size()).flatten(1))


@scenario
def talking(path):
    return simple(path, [q.Loss, q.GradNorm, q.NormTest], partial(Centred, 16, 3))


@scenario
def apart(path):
    return simple(f"{path}{dist.get_rank()}", [q.Loss], distributed=False)


@scenario
def drifting(path):
    model = DistributedDataParallel(t.seeded(t.cnn))
    cockpit, optimizer = Cockpit(model, path, 1, quantities=[q.Loss, q.Distance]), t.adam(model)
    t.train(model, optimizer, cockpit, own_batch(), steps=range(2))
    with torch.no_grad():
        model.module[3].bias[2] += 0.25 * dist.get_rank()
    t.train(model, optimizer, cockpit, own_batch(), steps=range(2, 4))
    cockpit.close()


@scenario
def only_rank_zero(path):
    model = DistributedDataParallel(t.seeded(t.cnn))
    patience, ranks.PATIENCE = ranks.PATIENCE, 0.3
    cockpit = Cockpit(model, path, 1, quantities=[q.Loss, q.Distance])
    t.train(model, t.adam(model), None if dist.get_rank() else cockpit, own_batch())
    cockpit.close()
    ranks.PATIENCE = patience


@scenario
def closed_alone(path):
    """Rank 1 closes only once the store has gone, as it does when rank 0 serves it and ends."""
    model = DistributedDataParallel(t.seeded(t.cnn))
    cockpit = Cockpit(model, path, 1, quantities=[q.Loss], strict=True)
    t.train(model, t.adam(model), cockpit, own_batch())
    if dist.get_rank():
        dist.barrier()
        cockpit._ranks.link._store = Mock(**{"add.side_effect": dist.DistNetworkError})
    with replaced(rank_agreement, "_CLOSING_PATIENCE", 0.3):
        cockpit.close()
    if not dist.get_rank():
        dist.barrier()
    return {"examples": sum(row["seen"] for row in cockpit.history.suspects())}


@scenario
def joined(path):
    model = DistributedDataParallel(t.seeded(t.cnn))
    cockpit = Cockpit(model, path, 1, quantities=[q.Loss])
    with Join([model]):
        t.train(model, t.adam(model), cockpit, own_batch(), steps=range(3 - dist.get_rank()))
    cockpit.close()


@scenario
def resumed(path):
    """Rank 0 alone saves at every step, and both ranks go on from its state after step 0."""
    model = DistributedDataParallel(t.seeded(t.cnn))
    optimizer, states = t.adam(model), [None]
    options = {"quantities": [q.Alpha, q.Distance, q.UpdateSize], "resume": True}
    for steps in ([0], [1, 2]):
        cockpit = Cockpit(model, path, 1, **options)
        if states[0] is not None:
            cockpit.load_state_dict(states[0])
        for step in steps:
            t.train(model, optimizer, cockpit, own_batch(), steps=[step])
            states = [None if dist.get_rank() else cockpit.state_dict()]
        cockpit.plot(show_plot=False) if dist.get_rank() else None
        cockpit.close()
        dist.broadcast_object_list(states)


def sharded_model():
    model, mesh = t.seeded(t.cnn), init_device_mesh("cpu", (2,))
    for part in (model[0], model[3], model):
        fully_shard(part, mesh=mesh)
    return model


@scenario
def sharded_resumed(path):
    """A part of the model goes on from each rank's own state, and then from rank 0's."""
    model = sharded_model()
    optimizer, states = t.adam(model), [None]
    options = {"quantities": [q.Distance], "parameters": [model[3], "5.*"], "resume": True}
    for step in range(t.STEPS):
        cockpit = Cockpit(model, path, 1, **options)
        if step:
            cockpit.load_state_dict(states[0])
        t.train(model, optimizer, cockpit, own_batch(), steps=[step])
        states = [cockpit.state_dict()]
        cockpit.close()
        if step:
            dist.broadcast_object_list(states)


def main(folder, names):
    dist.init_process_group("gloo")
    for name in names or SCENARIOS:
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            seen = SCENARIOS[name](folder / name) or {}
        seen["warnings"] = [str(w.message) for w in caught if "Cockpit" in w.category.__name__]
        torch.save(seen, folder / f"{name}.{dist.get_rank()}.pt")
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2:])
