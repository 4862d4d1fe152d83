"""Small LightningModules, and a trainer that prints nothing."""

import lightning as L
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

LR = 0.1


def data(rows, seed, dtype=torch.float64):
    x = torch.randn(rows, 5, generator=torch.Generator().manual_seed(seed), dtype=dtype)
    return TensorDataset(x, x[:, :3].argmax(1))


def loader(rows=38, seed=0, dtype=torch.float64, size=8):
    """By default five batches, the last one short."""
    return DataLoader(data(rows, seed, dtype), size)


class Classifier(L.LightningModule):
    def __init__(self, dropout=0.0, dtype=torch.float64):
        super().__init__()
        torch.manual_seed(0)
        layers = nn.Linear(5, 8), nn.Tanh(), nn.Dropout(dropout), nn.Linear(8, 3)
        self.net = nn.Sequential(*layers).to(dtype)
        self.training_steps = 0

    def forward(self, x):
        return self.net(x)

    def loss(self, batch):
        return F.cross_entropy(self(batch[0]), batch[1])

    def training_step(self, batch, batch_idx):
        self.training_steps += 1
        loss = self.loss(batch)
        self.log("train_loss", loss, on_step=True, on_epoch=True, prog_bar=True)
        return loss

    def validation_step(self, batch, batch_idx, dataloader_idx=0):
        logits = self(batch[0])
        self.log("val_loss", F.cross_entropy(logits, batch[1]), prog_bar=True)
        self.log("val/acc", (logits.argmax(1) == batch[1]).double().mean())

    def test_step(self, batch, batch_idx):
        self.log("loss", self.loss(batch))

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), LR, momentum=0.5)


class CallsItsParts(Classifier):
    """Training never calls `forward`, though validation does. A metric keeps count on the way."""

    def __init__(self, **options):
        from torchmetrics.classification import MulticlassAccuracy

        super().__init__(**options)
        self.criterion, self.accuracy = (
            nn.CrossEntropyLoss(),
            MulticlassAccuracy(3, average="micro"),
        )

    def loss(self, batch):
        logits = self.net(batch[0])
        if self.training and self._trainer is not None:
            self.accuracy(logits, batch[1])
            self.log("train_acc", self.accuracy, on_step=False, on_epoch=True)
        return self.criterion(logits, batch[1])


class LogsInForward(Classifier):
    def forward(self, x):
        if self.training and self._trainer is not None:
            self.log("forward_passes", 1.0, on_step=False, on_epoch=True, reduce_fx="sum")
        return self.net(x)


class Manual(Classifier):
    """Accumulates two batches by hand."""

    def __init__(self, **options):
        super().__init__(**options)
        self.automatic_optimization = False

    def training_step(self, batch, batch_idx):
        self.manual_backward(self.loss(batch) / 2)
        if batch_idx % 2 or self.trainer.is_last_batch:
            self.optimizers().step()
            self.optimizers().zero_grad()


def trainer(folder, *callbacks, **options):
    saves = any(isinstance(callback, L.pytorch.callbacks.Checkpoint) for callback in callbacks)
    usual = {"max_epochs": 2, "logger": False, "enable_checkpointing": saves, "accelerator": "cpu"}
    quiet = {"enable_progress_bar": False, "enable_model_summary": False}
    return L.Trainer(default_root_dir=folder, callbacks=list(callbacks), **usual | quiet | options)
