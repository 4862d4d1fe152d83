"""Which examples are wrong? Flip some labels, train once, and read Cockpit's list."""

import argparse
from pathlib import Path

import torch
from torch import nn

from cockpit import Cockpit
from cockpit.data import load_digits

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--epochs", type=int, default=12)
parser.add_argument("--out", type=Path, default="runs/suspects")
args = parser.parse_args()

torch.manual_seed(0)
data = load_digits().train
flipped, labels = torch.randperm(len(data.labels))[:40], data.labels.clone()
labels[flipped] = (labels[flipped] + torch.randint(1, 10, (40,))) % 10
model = nn.Sequential(nn.Flatten(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 10))
optimizer = torch.optim.Adam(model.parameters(), lr=0.005)

cockpit = Cockpit(model, args.out / "run", optimizer=optimizer)
batches = (index for _ in range(args.epochs) for index in torch.randperm(len(labels)).split(64))
for step, index in enumerate(batches):
    optimizer.zero_grad()
    loss = nn.functional.cross_entropy(model(data.images[index]), labels[index])
    with cockpit(step, info={"sample_ids": index}):
        loss.backward()
    optimizer.step()
cockpit.close()

suspects = cockpit.history.suspects()
for row in suspects[:5]:
    truth = data.labels[row["id"]]
    print(
        f"Image {row['id']}: labelled {row['label']}, predicted {row['predicted']}, truly {truth}"
    )
flagged = {row["id"] for row in suspects if row["flagged"]}
print(f"{len(flagged)} are flagged, among them {len(flagged & {*flipped.tolist()})} of the 40.")
print(f"The same from the saved log: cockpit suspects {args.out / 'run'}")
