"""What caused that spike? One batch has wrong labels, and later the learning rate jumps."""

import argparse
from pathlib import Path

import torch
from torch import nn

from cockpit import Cockpit
from cockpit.data import load_digits

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--steps", type=int, default=300)
parser.add_argument("--out", type=Path, default="runs/spikes")
args = parser.parse_args()

torch.manual_seed(0)
data = load_digits().train
model = nn.Sequential(nn.Flatten(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 10))
optimizer = torch.optim.Adam(model.parameters())

cockpit = Cockpit(model, args.out / "run", optimizer=optimizer)
for step in range(args.steps):
    index = torch.randint(len(data.labels), (64,))
    images, labels = data.images[index], data.labels[index]
    if step == args.steps // 2:
        labels[:12] = (labels[:12] + 1) % 10
        print(f"Step {step} has wrong labels for {sorted(index[:12].tolist())}")
    optimizer.param_groups[0]["lr"] = 0.5 if step == 3 * args.steps // 4 else 0.005

    optimizer.zero_grad()
    loss = nn.functional.cross_entropy(model(images), labels)
    with cockpit(step, info={"sample_ids": index}):
        loss.backward()
    optimizer.step()
cockpit.close()

for event in cockpit.history.events:
    spike = event["data"]
    print(f"\nStep {event['step']}: the {spike['cause']}. {spike['why']}")
    print(f"  Examples: {sorted(spike['ids'])}\n  Layers: {spike['layers']}")
print(f"\nThe same from the saved log: cockpit diagnose {args.out / 'run'}")
