"""Programs that run alike under FSDP2 on any number of ranks, and in one process."""

import warnings
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass, field
from functools import partial

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import Shard
from torch.utils.checkpoint import checkpoint

from cockpit import Cockpit
from cockpit import quantities as q
from cockpit.capture import shards
from cockpit.capture.parameters import local_part
from cockpit.threads import replaced
from tests.distributed import training as t

WORDS, WIDTH, LENGTH = 7, 4, 3


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.attention = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 3 * WIDTH, bias=False)
        self.out = nn.Linear(WIDTH, WIDTH)

    def forward(self, x):
        parts = self.attention(self.norm(x))[:, None].chunk(3, -1)
        return x + self.out(F.scaled_dot_product_attention(*parts, is_causal=True)[:, 0]).tanh()


class Transformer(nn.Module):
    """With tied weights."""

    def __init__(self, call=lambda block, x: block(x), wrap=lambda block: block):
        super().__init__()
        self.words, self.call = nn.Embedding(WORDS, WIDTH), call
        self.places = nn.Parameter(torch.randn(LENGTH + 2, WIDTH))
        self.blocks = nn.ModuleList([wrap(Block()), wrap(Block())])
        self.head = nn.Linear(WIDTH, WORDS, bias=False)
        self.head.weight = self.words.weight

    def forward(self, ids):
        x = self.words(ids) + self.places[: ids.shape[1]]
        for block in self.blocks:
            x = self.call(block, x)
        return self.head(x).mT.clone()


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.cell, self.head = nn.LSTM(4, 2, batch_first=True), nn.Linear(2, 3)
        self.gain = nn.Parameter(torch.ones(1))  # which leaves most ranks an empty shard

    def forward(self, x):
        return self.gain * self.head(self.cell(x[:, 0])[0][:, -1])


def adapted():
    model = Transformer()
    for name, parameter in model.named_parameters():
        parameter.requires_grad_(".out." in name)
    return model


def square():
    return nn.Sequential(nn.Flatten(), nn.Linear(16, 16), nn.Tanh())


def images(step, rank, size):
    return t.batch(step, rank, {rank: size})


def texts(step, rank, size):
    generator = torch.Generator().manual_seed(100 * step + rank)
    ids = torch.randint(WORDS, (size, LENGTH + 1), generator=generator)
    return ids[:, :-1], ids[:, 1:], [1000 * rank + row for row in range(size)]


def twice(model, x, y):
    return F.cross_entropy(model(model(x) / 2), y)


class Reads(q.UpdateQuantity):
    """It reads the elements of its vectors, and knows nothing of shards."""

    key = "reads"
    needs = (q.HessianProducts,)

    def compute_update(self, step, update):
        vectors = update, step.weights, step[q.HessianProducts](update)
        return [float(vector[0].flatten()[-1]) for vector in vectors]


class OwnNorms(q.Quantity):
    key = "own_norms"
    works_on_shards = True

    def compute(self, step):
        by_hand = [float(tensor.norm()) for tensor in step.grad]
        return step.whole_norms(by_hand) + step.whole_norms(step.grad.norms)


class ReadsMoments(q.Quantity):
    key, needs = "moments", (q.SecondMoment,)

    def compute(self, step):
        return [float(vector[-1].max()) for vector in (step.grad, step[q.SecondMoment])]


def first_order():
    return [quantity for quantity in t.every_quantity() if not wants_curvature(quantity)]


def wants_curvature(quantity):
    return (quantity() if isinstance(quantity, type) else quantity).wants.curvature


def cheap():
    """Each need once, with few Hessian products."""
    others = [q.BatchSharpness, q.HessTrace(probes=2), q.HessSpectrum(nodes=3)]
    return [*first_order(), *others]


def layers_of(model):
    if isinstance(model, Transformer):
        return list(model.blocks)
    return [layer for layer in model.children() if list(layer.parameters())][:-1]


@dataclass
class Case:
    """Attributes:
    sizes: Of the batch on each rank, in turn.
    fits: Whether a rank may hold the whole model.
    same_masks: Whether one process draws the ranks' random numbers.
    """

    make: Callable = t.cnn
    data: Callable = images
    loss_of: Callable = t.cross_entropy
    sizes: tuple = (2,)
    micro_batches: int = 1
    fits: bool = True
    quantities: Callable = cheap
    options: dict = field(default_factory=dict)
    sharding: dict = field(default_factory=dict)
    units: Callable = layers_of
    replicas: int = 1
    adds_up: bool = False
    dtype: torch.dtype = torch.float64
    steps: int = 2

    def batches(self, step, rank):
        size = self.sizes[rank % len(self.sizes)]
        return [self.data(10 * step + i, rank, size) for i in range(self.micro_batches)]

    def shard(self, model):
        shape = self.replicas, dist.get_world_size() // self.replicas
        mesh = mesh_of(shape if self.replicas > 1 else shape[1:])
        for unit in (*self.units(model), model):
            fully_shard(unit, mesh=mesh, **self.sharding)
        for unit in (*self.units(model), model) if self.adds_up else ():
            unit.set_gradient_divide_factor(1.0)
            unit.set_force_sum_reduction_for_comms(True)

    def train(self, batches, tracked, world=1):
        """Returns the model and the closed Cockpit. `world` multiplies the loss."""
        model = t.seeded(self.make).to(self.dtype)
        if dist.is_initialized():
            self.shard(model)
        optimizer = t.adam(model)
        options = {"track_interval": 1, "quantities": self.quantities(), **self.options}
        cockpit = Cockpit(model, optimizer=optimizer, **options) if tracked else None
        for step in range(self.steps):
            optimizer.zero_grad()
            parts = batches(step)
            for index, (x, y, ids) in enumerate(parts):
                last = index == len(parts) - 1
                if dist.is_initialized():
                    model.set_requires_gradient_sync(last or step % 2 == 1)
                x = x.to(self.dtype) if x.is_floating_point() else x
                loss = self.loss_of(model, x, y) * world / len(parts)
                with cockpit(step, {"sample_ids": ids}, last) if cockpit else nullcontext():
                    loss.backward()
            optimizer.step()
        if cockpit:
            cockpit.close()
        return model, cockpit

    def on_a_rank(self):
        own = partial(self.batches, rank=dist.get_rank())
        untouched, _ = self.train(own, False)
        random = torch.get_rng_state()
        with (
            replaced(shards, "LARGEST_WHOLE", shards.LARGEST_WHOLE if self.fits else 0),
            replaced(shards, "BUCKET", shards.BUCKET if self.fits else 48),
            warnings.catch_warnings(record=True) as caught,
        ):
            warnings.simplefilter("always")
            model, cockpit = self.train(own, True)
        states = ([*map(local_part, m.state_dict().values())] for m in (model, untouched))
        return {
            **contents(cockpit),
            "identical": all(map(torch.equal, *states)) and random.equal(torch.get_rng_state()),
            "warnings": [str(w.message) for w in caught if "Cockpit" in w.category.__name__],
        }

    def in_one_process(self, world):
        def joined(step):
            parts = [part for rank in range(world) for part in self.batches(step, rank)]
            if len(set(self.sizes)) > 1:
                return parts
            xs, ys, ids = zip(*parts, strict=True)
            return [(torch.cat(xs), torch.cat(ys), [one for some in ids for one in some])]

        return contents(self.train(joined, True, world if self.adds_up else 1)[1])


MESHES = {}


def mesh_of(shape):
    if shape not in MESHES:
        names = ("copies", "shards")[-len(shape) :]
        MESHES[shape] = init_device_mesh("cpu", shape, mesh_dim_names=names)
    return MESHES[shape]


def contents(cockpit):
    log = cockpit.history
    return {
        "steps": log.steps,
        "notes": log.notes,
        "vitals": log.vitals,
        "parameters": log.meta["parameters"],
        "engines": {name: c.engine for name, c in cockpit._engines.parameter_services.items()},
    }


def everything():
    return [*t.every_quantity(), q.Parameters, Reads, ReadsMoments, OwnNorms]


def checkpointed(reentrant):
    return partial(Transformer, partial(checkpoint, use_reentrant=reentrant))


def by_columns(parameter):
    return Shard(1) if parameter.ndim == 2 else None


PROBES = {"curvature": "hutchinson"}
language = partial(Case, data=texts)

# By the number of ranks. Each logs what one process does.
EXACT = {
    2: {
        "cnn": Case(quantities=everything),
        "tied": language(Transformer, quantities=t.every_quantity),
        "too large": language(checkpointed(False), fits=False),
        "reentrant": language(checkpointed(True)),
        "wrapped": language(partial(Transformer, wrap=checkpoint_wrapper), micro_batches=2),
        "tied in a unit": language(
            Transformer,
            units=lambda model: [*model.blocks, [model.words, model.head]],
            quantities=first_order,
        ),
        "unequal": Case(sizes=(1, 3), fits=False, options=PROBES),
        "slow engine": Case(sizes=(2, 3), fits=False, options=PROBES | {"engine": "autograd"}),
        "frozen": language(adapted, fits=False),
        "selected": Case(options={"parameters": "3"}, sharding={"reshard_after_forward": True}),
        "columns": language(Transformer, sharding={"shard_placement_fn": by_columns}),
        "recurrent": Case(Recurrent, fits=False),
        "called twice": Case(square, loss_of=twice),
        "summed": Case(adds_up=True),
    },
    4: {
        "cnn": Case(quantities=t.every_quantity),
        "too large": language(checkpointed(False), fits=False),
        "replicated": language(Transformer, replicas=2, micro_batches=2),
        "resharded": Case(sharding={"reshard_after_forward": 2}, quantities=first_order),
    },
}

in_bfloat16 = partial(
    Case,
    dtype=torch.float32,
    sharding={"mp_policy": MixedPrecisionPolicy(torch.bfloat16, torch.float32, torch.float32)},
    units=lambda model: [model[0], model[3], model[5]],
    sizes=(8,),
    options=PROBES,
)


def dropped():
    return nn.Sequential(*t.cnn()[:5], nn.Dropout(0.3), t.cnn()[5])


def on_the_shards(model, x, y):
    return t.cross_entropy(model, x, y) + model[3].weight.square().sum().full_tensor()


class FailsOnOneRank(q.Quantity):
    key, needs, works_on_shards = "flaky", (q.HessianProducts,), True

    def compute(self, step):
        if dist.get_rank() == step.number:
            raise ValueError("out of luck")
        return step[q.HessianProducts](step.grad).norm


class Unrepeatable(nn.Tanh):
    """On rank 1 a replay ends here, while rank 0 goes on to ask for the next layer."""

    def __init__(self):
        super().__init__()
        self.factors = iter([1.0] * 100)

    def forward(self, x):
        return super().forward(x) * (next(self.factors) if dist.get_rank() else 1)


def unrepeatable():
    return nn.Sequential(t.cnn()[0], Unrepeatable(), *t.cnn()[2:])


# On two ranks.
OTHERS = {
    "defaults": language(
        checkpointed(False),
        quantities=lambda: "full",
        options={"track_interval": None},
        steps=12,
    ),
    "dropout": Case(dropped, fits=False),
    "bfloat16": in_bfloat16(),
    "bfloat16, too large": in_bfloat16(fits=False),
    "penalty": Case(loss_of=on_the_shards, quantities=lambda: [q.GradNorm, q.NormTest]),
    "failing": Case(
        fits=False, quantities=lambda: [FailsOnOneRank, q.Parameters, q.NormTest], steps=3
    ),
    "unrepeatable": Case(unrepeatable, fits=False, quantities=lambda: [q.NormTest, q.GradNorm]),
}
