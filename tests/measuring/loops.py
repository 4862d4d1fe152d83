"""Training loops of any shape on one small problem, each checked against the plain one."""

import copy
from contextlib import nullcontext

import torch
import torch.nn.functional as F
from torch import nn

from cockpit import Cockpit
from cockpit import quantities as q
from tests import reference
from tests.harness import assert_close, assert_identical, cross_entropies, training_state

STEPS, SIZE = 3, 12


def network():
    return nn.Sequential(nn.Linear(4, 6), nn.Tanh(), nn.Linear(6, 3))


def plain_step(model, optimizer, block, x, y):
    optimizer.zero_grad()
    loss = F.cross_entropy(model(x), y)
    with block():
        loss.backward()
    optimizer.step()


def sgd(parameters):
    return torch.optim.SGD(parameters, 0.3)


class Run:
    """`take_step(model, optimizer, block, x, y)` is the user's loop; `block(...)` is Cockpit's."""

    def __init__(
        self, take_step=plain_step, *, build=network, optimizer=sgd, steps=range(STEPS), **options
    ):
        torch.manual_seed(0)
        self.model, self.cockpit, self.moments = build(), None, {}
        pristine, self.optimizer = copy.deepcopy(self.model), optimizer(self.model.parameters())
        if options.get("quantities") is not None:
            options = {"track_interval": 1, "optimizer": self.optimizer, **options}
            if options.pop("hide_optimizer", False):
                del options["optimizer"]
            self.cockpit = Cockpit(self.model, **options)
        for step in steps:
            x, y = torch.randn(SIZE, 4), torch.randint(3, (SIZE,))
            pristine.load_state_dict(self.model.state_dict())
            self.moments[step] = copy.deepcopy(pristine).double(), x.double(), y

            def block(info=None, last=True, step=step):
                return self.cockpit(step, info, last) if self.cockpit else nullcontext()

            take_step(self.model, self.optimizer, block, x, y)
        if self.cockpit:
            self.cockpit.close()
        self.state = training_state(self.model)

    def truth(self, step, losses=cross_entropies):
        model, x, y = self.moments[step]
        parameters, each = list(model.parameters()), losses(model, x, y)
        gn = reference.sample_gradients(each, parameters)
        return each.detach().numpy(), gn, reference.flat(parameters)

    def expected(self, step, losses=cross_entropies):
        model, x, y = self.moments[step]
        sizes = [p.numel() for p in model.parameters()]
        each, gn, weights = self.truth(step, losses)
        hessian = reference.dense_hessian(lambda: losses(model, x, y).mean(), [*model.parameters()])
        found = reference.first_order(gn, each.mean(), sizes)
        found |= reference.second_order(hessian, gn, sizes)
        if step + 1 in self.moments:
            *end, later = self.truth(step + 1, losses)
            found["update_size"] = reference.norms(later - weights, sizes)
            if (later != weights).any():
                found["alpha"] = reference.alpha(later - weights, (each, gn), end)
        return found

    def check(self, tolerance=1e-6, losses=cross_entropies, steps=None, keys=None):
        for step in steps or self.moments:
            logged, notes = self.cockpit.output[step], self.cockpit.notes.get(step, {})
            for key, value in self.expected(step, losses).items():
                if keys is not None and key not in keys:
                    continue
                assert key in logged, f"{key} at step {step}: {notes.get(key)}"
                close = max(tolerance, 0.01) if key == "max_ev" else tolerance
                assert_close(logged[key], value, close, f"{key} at step {step}")


def everything():
    return [*q.configuration("full"), q.EarlyStopping, q.TICTrace, q.BatchSharpness]


def observed(take_step=plain_step, *, build=network, optimizer=sgd, steps=range(STEPS), **options):
    """A run with Cockpit, which has ended bit for bit like the same run without."""
    shared = {"build": build, "optimizer": optimizer, "steps": steps}
    untouched = Run(take_step, **shared)
    run = Run(take_step, **shared, **{"quantities": everything(), "strict": True, **options})
    assert_identical(run.state, untouched.state)
    return run
