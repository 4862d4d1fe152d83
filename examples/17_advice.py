"""Start from a learning rate that is far too low, and follow the advice until it is to keep it."""

import argparse
from pathlib import Path

import torch
from torch import nn

from cockpit import Cockpit, advise
from cockpit.advice import as_text
from cockpit.data import load_digits

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--lr", type=float, default=1e-4)
parser.add_argument("--steps", type=int, default=200)
parser.add_argument("--rounds", type=int, default=4)
parser.add_argument("--out", type=Path, default="runs/advice")
args = parser.parse_args()
data, rate = load_digits(), args.lr

for attempt in range(args.rounds):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Flatten(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 10))
    optimizer = torch.optim.Adam(model.parameters(), lr=rate)
    cockpit = Cockpit(model, args.out / f"round_{attempt}", optimizer=optimizer)
    for step in range(args.steps):
        images, labels = data.train.sample(32)
        optimizer.zero_grad()
        loss = nn.functional.cross_entropy(model(images), labels)
        with cockpit(step):
            loss.backward()
        optimizer.step()
    cockpit.close()

    with torch.no_grad():
        valid_loss = nn.functional.cross_entropy(model(data.valid.images), data.valid.labels)
    advice = advise(cockpit.history)
    print(f"--- rate {rate:.2g}: validation loss {valid_loss:.3f}\n{as_text(advice)}\n")
    if advice["learning_rate"]["factor"] == 1:
        break
    rate *= advice["learning_rate"]["factor"]
print(f"The same from the saved log: cockpit advise {cockpit.history.path}")
