"""The Trainer on each of torchrun's processes: without the callback, and then with it."""

import sys
import warnings
from pathlib import Path

from cockpit.errors import CockpitWarning
from tests.harness import assert_identical
from tests.integrations.test_transformers import (
    bert,
    examples,
    outcome,
    summed,
    tracking,
    trainer_for,
)


def train(folder, *callbacks):
    options = {"per_device_train_batch_size": 2, "ddp_backend": "gloo", "save_strategy": "epoch"}
    options["trainer"] = {"compute_loss_func": summed}
    trainer = trainer_for(model := bert().double(), folder, *callbacks, **options)
    trainer.train_dataset = examples(model, 20)
    trainer.train()
    return outcome(trainer)


if __name__ == "__main__":
    warnings.simplefilter("error", CockpitWarning)
    path = Path(sys.argv[1])
    untouched = train(path.parent / "plain")
    assert_identical(train(path.parent, tracking(path)), untouched)
