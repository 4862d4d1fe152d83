"""Find two faults before training: pixels that were never scaled, and a split that leaks.

python examples/09_preflight.py
"""

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from cockpit import preflight
from cockpit.data import load_digits


def check(images, labels, valid_images, valid_labels):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Flatten(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 10))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    train_loader = DataLoader(TensorDataset(images, labels), batch_size=64, shuffle=True)
    valid_loader = DataLoader(TensorDataset(valid_images, valid_labels), batch_size=64)
    return preflight(model, nn.CrossEntropyLoss(), train_loader, optimizer, valid_loader)


train, valid, _ = load_digits()

low, high = train.images.min(), train.images.max()
raw = (255 * (train.images - low) / (high - low)).round()
print(check(raw, train.labels, raw[:200], train.labels[:200]))

print("\nWith both faults fixed:\n")
report = check(train.images, train.labels, valid.images, valid.labels)
print(report)

report.plot("runs/preflight/range_test.png")
print("\nThe range test's curve is in runs/preflight/range_test.png.")
