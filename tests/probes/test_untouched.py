"""The probes that run the model leave no trace of it."""

import pickle
import random
from functools import partial

import numpy as np
import pytest
import torch
from torch import nn

from cockpit import Cockpit, probes

RUNNING = {
    "shapes": probes.shapes,
    "find_nan": partial(probes.find_nan, loss=torch.sum),
    "gradients": partial(probes.gradients, loss=torch.sum),
}
pytestmark = pytest.mark.parametrize("probe", RUNNING.values(), ids=RUNNING)


class Restless(nn.Module):
    """Changes all that a forward pass can."""

    def __init__(self):
        super().__init__()
        self.table, self.norm = nn.Embedding(4, 3, max_norm=0.1), nn.BatchNorm1d(3)
        self.linear, self.listed = nn.Linear(3, 3), [nn.BatchNorm1d(3)]
        self.calls, self.history = 0, []

    def forward(self, x):
        self.calls += 1
        self.history.append(random.random() + np.random.rand())
        self.linear.weight.data.mul_(0.9)
        h = self.norm(x.mul_(2) + self.table(torch.arange(4)))
        return self.listed[0](nn.functional.dropout(self.linear(h)))


def state(model, x):
    tensors = [*model.parameters(), *model.buffers(), *model.listed[0].buffers(), x]
    tensors += [p.grad for p in (*model.parameters(), *model.listed[0].parameters())]
    return (
        [(id(t), t._version, t.tolist()) for t in tensors],
        [(m.training, len(m._forward_hooks), len(m._forward_pre_hooks)) for m in model.modules()],
        (model.calls, list(model.history), torch.get_rng_state().tolist()),
        pickle.dumps((random.getstate(), np.random.get_state())),
    )


def test_model_batch_gradients_and_generators_stay(probe):
    model, x = Restless(), torch.randn(4, 3)
    model(x).square().sum().backward()
    before = state(model, x)
    assert probe(model, x) is not None
    assert state(model, x) == before


def test_they_stay_when_the_model_raises(probe):
    model, x = Restless(), torch.randn(4, 3)
    model(x).square().sum().backward()
    model.listed[0].register_forward_hook(lambda *_: 1 / 0)
    before = state(model, x)
    with pytest.raises(ZeroDivisionError):
        raise probe(model, x).error
    assert state(model, x) == before


def test_a_lazy_model_stays_lazy(probe):
    model = nn.Sequential(nn.LazyLinear(4), nn.LazyBatchNorm1d())
    assert getattr(probe(model, torch.randn(2, 7)), "error", None) is None
    assert [type(layer) for layer in model] == [nn.LazyLinear, nn.LazyBatchNorm1d]
    assert model(torch.ones(2, 5)).shape == (2, 4)


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
def test_a_scripted_model_keeps_its_buffers(probe):
    model = torch.jit.script(nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3)))
    probe(model, torch.randn(4, 3))
    assert [buffer.tolist() for buffer in model.buffers()] == [[0, 0, 0], [1, 1, 1], 0]


def test_between_forward_and_backward_under_cockpit(probe):
    def train(probe):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(3, 8), nn.BatchNorm1d(8), nn.Dropout(), nn.Linear(8, 1))
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        cockpit = Cockpit(model, None, 1, quantities="economy", optimizer=optimizer, strict=True)
        for step in range(3):
            optimizer.zero_grad()
            loss = model(x := torch.randn(8, 3)).square().mean()
            probe(model, x)
            with cockpit(step):
                loss.backward()
            optimizer.step()
        cockpit.close()
        return [t.tolist() for t in model.state_dict().values()], cockpit.history.series(
            "norm_test"
        )

    assert train(probe) == train(lambda model, x: None)
