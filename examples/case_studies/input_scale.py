"""Pixels left at 0..255 look like pixels at 0..1 in any image viewer, but not in the gradients.

After the case study on incorrectly scaled data in Schneider, Dangel and Hennig, Cockpit (2021).
"""

import torch
from torch import nn
from training import rescaled, start, train

from cockpit.display.files import save_screen
from cockpit.instruments import Readings, Screen
from cockpit.instruments.charts import Heading, Row
from cockpit.instruments.histograms import GradientHistogram
from cockpit.instruments.palette import BLUE, PURPLE
from cockpit.instruments.performance import AccuracyGauge, LossGauge
from cockpit.instruments.settling import settle
from cockpit.quantities import GradHist1d, Loss

args, data, data_name = start(__doc__, steps=400, out="runs/input_scale")
height, width = data.train.images.shape[2:]

panels, reach, accuracy = {}, {}, {}
for white in (1, 255):
    torch.manual_seed(0)
    model = nn.Sequential(
        *(nn.Conv2d(1, 8, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Conv2d(8, 16, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Flatten(), nn.Linear(16 * (height // 4) * (width // 4), data.classes)),
    )
    quantities = [Loss(), GradHist1d(50, exact=True)]
    logpath = args.out / f"pixels_0_to_{white}"
    log = train(model, rescaled(data, white), logpath, quantities, 0.1, args.steps, evaluations=4)

    run = Readings(log)
    histogram = GradientHistogram().panel(run.until(0))
    panels[white] = [histogram, LossGauge().panel(run), AccuracyGauge().panel(run)]

    counts, edges = log.steps[0]["hist_1d"], log.steps[0]["edges"]
    reach[white] = max(max(-edges[i], edges[i + 1]) for i, count in enumerate(counts) if count)
    accuracy[white] = log.metrics[args.steps]["valid_accuracy"]

# Settled together, the accuracies share an axis. The other scales are too far apart for that.
accuracies = settle([row[-1] for row in panels.values()])
rows = [
    Row(
        (*(settle([panel])[0] for panel in row[:-1]), shared),
        (1, 1, 1),
        (Heading(f"Pixels from 0 to {white}", color, 3),),
    )
    for (white, row), shared, color in zip(panels.items(), accuracies, (BLUE, PURPLE), strict=True)
]
finding = (
    f"Before the first update, the gradient histogram reaches {reach[255]:.3g} with pixels in "
    f"0..255 and {reach[1]:.3g} with pixels in 0..1; at the same learning rate the runs end at "
    f"{accuracy[255]:.1%} and {accuracy[1]:.1%} validation accuracy."
)
screen = Screen("input_scale", "The scale of the inputs", data_name, tuple(rows), (finding,))
print(finding)
print(f"Wrote {save_screen(screen, args.out / 'input_scale.png')}")
