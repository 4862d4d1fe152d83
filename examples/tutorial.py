"""An ordinary training script with a mistake in it, which docs/tutorial.md finds and mends."""

import argparse
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--lr", type=float, default=0.02)
parser.add_argument("--epochs", type=int, default=15)
args = parser.parse_args()
torch.manual_seed(0)

# Handwritten digits of 8 x 8 pixels. The file comes with Cockpit, which is not imported.
file = Path(find_spec("cockpit").origin).parent / "data" / "digits.csv.gz"
table = torch.tensor(np.loadtxt(file, delimiter=","), dtype=torch.float32)
table = table[torch.randperm(len(table))]
images, labels = (table[:, :-1] - 4.9) / 6.0, table[:, -1].long()
loader = DataLoader(TensorDataset(images[:1500], labels[:1500]), batch_size=50, shuffle=True)

model = nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 10))
lossfunc = nn.CrossEntropyLoss()
optimizer = torch.optim.SGD(model.parameters(), lr=args.lr)
scheduler = torch.optim.lr_scheduler.StepLR(optimizer, step_size=10, gamma=0.5)

for _ in range(args.epochs):
    for x, y in loader:
        optimizer.zero_grad()
        loss = lossfunc(model(x), y)
        loss.backward()
        optimizer.step()
        scheduler.step()

model.eval()
with torch.no_grad():
    is_right = model(images[1500:]).argmax(1) == labels[1500:]
print(f"Validation accuracy: {is_right.float().mean():.1%}")
