"""Train four times, three of them with a silent fault, and let Cockpit name it."""

import argparse
import logging
from pathlib import Path

import torch
from torch import nn

from cockpit import Cockpit
from cockpit.data import load_digits
from cockpit.diagnosis.report import as_text

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--steps", type=int, default=60)
parser.add_argument("--out", type=Path, default="runs/diagnosis")
args = parser.parse_args()

# Findings are announced while training too. Here the verdict at the end is enough.
logging.getLogger("cockpit.diagnosis").disabled = True
data = load_digits()


def train(mistake: str) -> None:
    torch.manual_seed(0)
    model = nn.Sequential(nn.Flatten(), nn.Linear(64, 64), nn.ReLU(), nn.Dropout(0.2))
    model.append(nn.Linear(64, 10))
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    if mistake == "new_head":
        model[-1] = nn.Linear(64, 10)

    cockpit = Cockpit(model, args.out / mistake, quantities="economy", optimizer=optimizer)
    for step in range(args.steps):
        images, labels = data.train.sample(64)
        if mistake != "no_zero_grad":
            optimizer.zero_grad()
        loss = nn.functional.cross_entropy(model(images), labels)
        with cockpit(step):
            loss.backward()
        optimizer.step()

        if step % 10 == 0:
            model.eval()
            with cockpit.evaluating(step, "validation"), torch.no_grad():
                scores = model(data.valid.images)
            cockpit.log(step, valid_loss=nn.functional.cross_entropy(scores, data.valid.labels))
            if mistake != "no_train_call":
                model.train()
    cockpit.close()
    print(f"--- {mistake}\n{as_text(cockpit.diagnose())}\n")


for mistake in ("sound", "no_zero_grad", "no_train_call", "new_head"):
    train(mistake)
print(f"The same from the saved log: cockpit diagnose {args.out / 'new_head'}")
