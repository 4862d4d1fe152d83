"""Why is one run worse than another? Train twice, and let Cockpit say what differs, and where."""

import argparse
from pathlib import Path

import torch
from torch import nn

from cockpit import Cockpit
from cockpit.comparison import compare
from cockpit.data import load_digits

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--steps", type=int, default=300)
parser.add_argument("--out", type=Path, default="runs/compare")
args = parser.parse_args()
data = load_digits()


def train(name: str, weight_decay: float, dropout: float = 0.1) -> Path:
    torch.manual_seed(0)
    model = nn.Sequential(nn.Flatten(), nn.Linear(64, 64), nn.ReLU(), nn.Dropout(dropout))
    model.append(nn.Linear(64, 10))
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.003, weight_decay=weight_decay)

    # Cockpit sees the optimizer's hyperparameters and the batches by itself.
    cockpit = Cockpit(model, args.out / name, optimizer=optimizer, settings={"dropout": dropout})
    for step in range(args.steps):
        images, labels = data.train.sample(64)
        optimizer.zero_grad()
        loss = nn.functional.cross_entropy(model(images), labels)
        with cockpit(step):
            loss.backward()
        optimizer.step()

    with torch.no_grad():
        scores = model.eval()(data.valid.images)
    cockpit.log(args.steps, valid_loss=nn.functional.cross_entropy(scores, data.valid.labels))
    cockpit.close()
    return args.out / name


logs = train("good", weight_decay=0.1), train("bad", weight_decay=10)
(comparison,) = compare(logs)
print(comparison)
print(f"\nWrote {comparison.save(args.out / 'comparison.png')}")
print(f"The same from the saved logs: cockpit compare {logs[0]} {logs[1]}")
