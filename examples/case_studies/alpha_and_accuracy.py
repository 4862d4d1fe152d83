"""Is the best learning rate the one that steps to the local minimum, where alpha is 0?

After the case study on tuning learning rates in Schneider, Dangel and Hennig, Cockpit (2021).
"""

import numpy as np
import torch
from torch import nn
from tqdm import tqdm
from training import start, train

from cockpit.display.files import save_screen
from cockpit.instruments import Axis, Chart, Line, Panel, Points, Readings, Rule, Screen
from cockpit.instruments.charts import Row
from cockpit.instruments.palette import BLUE, GREY, ORANGE
from cockpit.instruments.settling import settle
from cockpit.quantities import Alpha, Loss

RATES = np.array([0.001, 0.003, 0.01, 0.03, 0.1, 0.2, 0.4])
SEEDS = (0, 1)

args, data, data_name = start(__doc__, steps=400, out="runs/alpha_and_accuracy")

alpha, valid, test = np.zeros((3, len(RATES), len(SEEDS)))
for at in tqdm(list(np.ndindex(alpha.shape)), unit="run", disable=None):
    lr, seed = float(RATES[at[0]]), SEEDS[at[1]]
    torch.manual_seed(seed)
    model = nn.Sequential(
        *(nn.Flatten(), nn.Linear(data.train.images[0].numel(), 64), nn.ReLU()),
        *(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, data.classes)),
    )
    log = train(model, data, args.out / f"lr{lr:g}_seed{seed}", [Loss(), Alpha()], lr, args.steps)
    alpha[at] = np.median(Readings(log).series("alpha").values)
    valid[at], test[at] = (log.metrics[args.steps][f"{s}_accuracy"] for s in ("valid", "test"))

best = valid.mean(axis=1).argmax()
rates = RATES[:, None].repeat(len(SEEDS), axis=1)


def scatter(title: str, x: np.ndarray, y: np.ndarray, *axes: Axis, guide: Line | Rule) -> Panel:
    others = np.arange(len(RATES)) != best
    marks = [
        guide,
        Points(x[others].ravel(), y[others].ravel(), color=BLUE, size=5.5, label="a run"),
        Points(
            x[best], y[best], color=ORANGE, size=6, symbol="diamond", label="best on validation"
        ),
    ]
    return settle([Panel(title, (Chart(marks, *axes),))])[0]


alpha_axis, label = Axis("median α", "linear"), "α = 0: steps to the minimum"
panels = (
    scatter(
        "Alpha against the learning rate",
        *(rates, alpha, Axis("learning rate", "log"), alpha_axis),
        guide=Rule(0, label=label),
    ),
    scatter(
        "Final accuracy against alpha",
        *(alpha, test, alpha_axis, Axis("test accuracy", "linear", ticks="percent")),
        guide=Line(
            [0, 0], [test.min(), test.max()], color=GREY, dash="dashed", width=0.9, label=label
        ),
    ),
)
finding = (
    f"The learning rate that is best on validation data, {RATES[best]:g}, has a median alpha of "
    f"{alpha[best].mean():+.2f} and {test[best].mean():.1%} test accuracy; the smallest has "
    f"{alpha[0].mean():+.2f} and {test[0].mean():.1%}, and the largest {alpha[-1].mean():+.2f} and "
    f"{test[-1].mean():.1%}."
)
row = Row(panels, (1, 1), height=1.8)
screen = Screen("alpha", "Alpha over a learning-rate sweep", data_name, (row,), (finding,))
print(finding)
print(f"Wrote {save_screen(screen, args.out / 'alpha_and_accuracy.png')}")
