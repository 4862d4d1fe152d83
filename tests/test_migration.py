"""The forms of cockpit-for-pytorch 1.0, as docs/migration.md lists them."""

from pathlib import Path

import pytest
import torch
from torch import nn

from cockpit import Cockpit, CockpitPlotter, read_log

LOG = Path(__file__).parent / "log" / "fixtures" / "version_1.json"


@pytest.fixture
def model():
    return nn.Linear(3, 2)


@pytest.mark.parametrize("given", [iter, list, tuple])
def test_parameters_in_place_of_the_model(model, given):
    with pytest.raises(TypeError, match=r"Write `Cockpit\(model, "):
        Cockpit(given(model.parameters()), quantities="economy")


def test_create_graph_is_false_and_a_call_of_it_says_what_to_write(model):
    cockpit = Cockpit(model, track_interval=1, quantities="economy")
    with pytest.raises(TypeError, match=r"Write `with cockpit\(step\): loss.backward\(\)`"):
        cockpit.create_graph(0)
    assert not cockpit.create_graph and f"{cockpit.create_graph}" == "False"

    losses = model(torch.randn(4, 3)).square().mean(1)
    loss = losses.mean()
    info = {"batch_size": 4, "individual_losses": losses, "loss": loss}
    info["optimizer"] = torch.optim.SGD(model.parameters(), lr=0.1)
    with cockpit(0, info=info):
        loss.backward(create_graph=cockpit.create_graph)
    cockpit.close()
    assert "norm_test" in cockpit.output[0] and not model.weight.grad.requires_grad

    loss = model(torch.randn(4, 3)).square().mean()
    (gradient,) = torch.autograd.grad(loss, model.bias, create_graph=cockpit.create_graph)
    assert not gradient.requires_grad


def test_a_plotter_without_a_log():
    with pytest.raises(TypeError, match=r"Write `cockpit.plot\(\)`"):
        CockpitPlotter(secondary_screen=True)


def test_the_run_as_an_argument_of_plot(model):
    cockpit = Cockpit(model)
    cockpit.close()
    for run in (cockpit, "runs/a", LOG, read_log(LOG)):
        with pytest.raises(TypeError, match=r"Write `cockpit.plot\(\)`"):
            CockpitPlotter(LOG).plot(run)


@pytest.mark.parametrize("yes", [True, 1])
def test_plot_still_takes_show_plot_first(yes, monkeypatch):
    shown = []
    monkeypatch.setattr(CockpitPlotter, "_show_in_window", lambda *_, **__: shown.append(None))
    CockpitPlotter(LOG).plot(yes)
    assert len(shown) == 1
