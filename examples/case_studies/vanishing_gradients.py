"""With sigmoids the gradient fades on its way to the first layers; per-layer histograms show it.

After the case study on vanishing gradients in Schneider, Dangel and Hennig, Cockpit (2021).
"""

from itertools import pairwise

import torch
from torch import nn
from training import start, train

from cockpit.display.files import save_screen
from cockpit.instruments import Readings, Screen
from cockpit.instruments.charts import Heading, Row
from cockpit.instruments.histograms import JointHistogram
from cockpit.instruments.palette import BLUE, PURPLE
from cockpit.instruments.performance import AccuracyGauge
from cockpit.instruments.settling import settle
from cockpit.quantities import GradHist2d, GradNorm, Loss

HIDDEN = (64,) * 7
SHOWN_LAYERS = {0: "First layer", 4: "Fifth layer", 7: "Last layer"}

args, data, data_name = start(__doc__, steps=600, out="runs/vanishing_gradients")
widths = (data.train.images[0].numel(), *HIDDEN, data.classes)

panels, share, accuracy = {}, {}, {}
for activation in (nn.ReLU, nn.Sigmoid):
    torch.manual_seed(0)
    layers = [nn.Linear(before, after) for before, after in pairwise(widths)]
    for layer in layers:
        nn.init.kaiming_normal_(layer.weight)
        nn.init.zeros_(layer.bias)
    hidden = [module for layer in layers[:-1] for module in (layer, activation())]
    model = nn.Sequential(nn.Flatten(), *hidden, layers[-1])

    # One range for every layer of both networks, with a bin in the middle for zero.
    histogram = GradHist2d(200, bins=(41, 40), range=((-2, 2), None), exact=True, per_tensor=True)
    name, quantities = activation.__name__, [Loss(), GradNorm(20), histogram]
    log = train(model, data, args.out / name, quantities, 0.03, args.steps, evaluations=6)

    run = Readings(log)
    # The tensors are each layer's weight and then its bias.
    gauges = [
        JointHistogram(2 * layer, f"{title}, at step 0") for layer, title in SHOWN_LAYERS.items()
    ]
    panels[name] = [*(gauge.panel(run.until(0)) for gauge in gauges), AccuracyGauge().panel(run)]
    norms = log.steps[0]["grad_norm"]
    share[name] = norms[0] / norms[-2]
    accuracy[name] = log.metrics[args.steps]["valid_accuracy"]

# Settled together, the panels of a column get the same axes.
columns = [settle(column) for column in zip(*panels.values(), strict=True)]
rows = tuple(
    Row(row, (1,) * len(row), (Heading(name, color, len(row)),))
    for name, color, row in zip(panels, (BLUE, PURPLE), zip(*columns, strict=True), strict=True)
)
finding = (
    f"At the start, the first layer's gradient norm is {share['Sigmoid']:.2g} times the last "
    f"layer's with sigmoids and {share['ReLU']:.2g} times with ReLUs; the runs end at "
    f"{accuracy['Sigmoid']:.1%} and {accuracy['ReLU']:.1%} validation accuracy."
)
screen = Screen("vanishing_gradients", "Vanishing gradients", data_name, rows, (finding,))
print(finding)
print(f"Wrote {save_screen(screen, args.out / 'vanishing_gradients.png')}")
