"""Track down five small faults with the probes. They log what they find; this writes no file."""

import argparse

import torch
from torch import nn

from cockpit import probes
from cockpit.data import load_digits

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--stop", action="store_true", help="open the debugger at the first NaN")
args = parser.parse_args()


class Net(nn.Module):
    def __init__(self, features: int) -> None:
        super().__init__()
        self.conv, self.head = nn.Conv2d(1, 4, 3), nn.Linear(features, 10)
        self.gain = torch.ones(4, 1, 1)

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        h = self.gain * self.conv(images)
        h = torch.where(h > 0, h.sqrt(), 0)
        return self.head(h.flatten(1))


def heading(text: str) -> None:
    print(f"\n# {text}", flush=True)


torch.manual_seed(0)
lossfunc = nn.CrossEntropyLoss()

heading("What is in the batch?")
with probes.timer("loading"):
    images, labels = load_digits().train.sample(32)
probes.summary({"images": images, "labels": labels})

heading("Which layer does not fit?")
probes.shapes(Net(features=256), images)

heading("What did model.to() leave behind? The meta device stands in for a GPU.")
probes.devices(Net(features=144).to("meta"), images.to("meta"))

heading("The loss is finite. Why are the gradients not?")
model = Net(features=144)
lossfunc(model(images), labels).backward()
probes.break_if(args.stop and model.conv.weight.grad.isnan().any(), "NaN in conv")
probes.gradients(model)
probes.find_nan(model, images, loss=lambda output: lossfunc(output, labels))

heading("Why does this one not learn?")
hidden = [layer for _ in range(8) for layer in (nn.Linear(64, 64), nn.Sigmoid())]
deep = nn.Sequential(nn.Flatten(), *hidden, nn.Linear(64, 10))
probes.gradients(deep, images, loss=lambda output: lossfunc(output, labels))

heading("Why does the memory grow?")
with probes.memory_growth(top=2):
    losses = [lossfunc(deep(images), labels) for _ in range(20)]  # each keeps its graph
