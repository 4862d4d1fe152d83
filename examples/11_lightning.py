"""Track a Lightning module with one callback. It needs the `lightning` extra."""

import argparse
from pathlib import Path

import lightning as L
import torch
import torch.nn.functional as F
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint
from torch.utils.data import DataLoader, TensorDataset

from cockpit.data import load_digits
from cockpit.demo import digits_cnn
from cockpit.integrations.lightning import CockpitCallback


class Digits(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = digits_cnn()

    def forward(self, images):
        return self.net(images)

    def score(self, batch, split):
        images, labels = batch
        logits = self(images)
        loss, accuracy = (
            F.cross_entropy(logits, labels),
            (logits.argmax(1) == labels).float().mean(),
        )
        self.log_dict(
            {f"{split}_loss": loss, f"{split}_acc": accuracy}, on_step=False, on_epoch=True
        )
        return loss

    def training_step(self, batch, batch_idx):
        return self.score(batch, "train")

    def validation_step(self, batch, batch_idx):
        self.score(batch, "val")

    def test_step(self, batch, batch_idx):
        self.score(batch, "test")

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.05, momentum=0.9)


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--epochs", type=int, default=12)
parser.add_argument("--out", type=Path, default="runs/lightning")
args = parser.parse_args()

L.seed_everything(0)
train, valid, test = (
    DataLoader(TensorDataset(split.images, split.labels), 32, shuffle=index == 0)
    for index, split in enumerate(load_digits())
)
callback = CockpitCallback(args.out / "digits", track_interval=5)
trainer = L.Trainer(
    max_epochs=args.epochs,
    accumulate_grad_batches=2,
    gradient_clip_val=1.0,
    callbacks=[callback, EarlyStopping("val_loss"), ModelCheckpoint(args.out, monitor="val_loss")],
    logger=False,
    devices=1,
)
trainer.fit(Digits(), train, valid)
trainer.test(dataloaders=test, ckpt_path="best")

cockpit = callback.cockpit
print("Batches:", cockpit.history.batches_seen())
print(*cockpit.diagnose() or ["No findings."], sep="\n")
cockpit.plot(show_plot=False, save_plot=True)
print(f"Wrote digits.json and digits__primary.png to {args.out}")
