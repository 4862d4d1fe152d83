"""Lightning's `ddp` strategy on two processes: without the callback, and then with it."""

import os
import sys
import warnings
from pathlib import Path

import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from torch.utils.data import DataLoader, Subset

from cockpit.errors import CockpitWarning
from cockpit.integrations.lightning import CockpitCallback
from tests.integrations import lit
from tests.integrations.runs import quantities


def train(kind, path, *callbacks):
    class Module(getattr(lit, kind)):
        def train_dataloader(self):
            return DataLoader(Subset(lit.data(48, 0), range(self.global_rank, 48, 2)), 8)

    options = {"strategy": "ddp", "devices": 2, "use_distributed_sampler": False}
    trainer = lit.trainer(path.parent, *callbacks, accumulate_grad_batches=2, **options)
    trainer.fit(module := Module(), val_dataloaders=lit.loader(16, 1))
    assert module.training_steps == 6
    return {**module.state_dict(), **trainer.callback_metrics, "random": torch.get_rng_state()}


if __name__ == "__main__":
    os.environ |= {"MASTER_ADDR": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo"}
    warnings.simplefilter("error", CockpitWarning)
    for kind in ("Classifier", "CallsItsParts"):
        path = Path(sys.argv[1], kind)
        untouched = train(kind, path)
        callback = CockpitCallback(path, 1, quantities=quantities(), strict=True)
        watched = train(kind, path, callback, ModelCheckpoint(path))
        torch.testing.assert_close(watched, untouched, rtol=0, atol=0)
