"""`cockpit demo`: train a small CNN on the embedded digits, and draw its panel."""

from collections import OrderedDict
from contextlib import ExitStack, closing
from pathlib import Path

import torch
from torch import nn
from torch.nn.functional import cross_entropy
from tqdm import tqdm

from cockpit.cockpit import Cockpit
from cockpit.data import Splits, load_digits
from cockpit.plotter import CockpitPlotter

_BATCH_SIZE = 64
_PEAK_LEARNING_RATE = 0.3
_EVALUATION_BATCH_SIZE = 500


def run_demo(out: Path, epochs: int = 24) -> list[Path]:
    """Write the log and both screens into `out`. Returns their paths, the log first."""
    out.mkdir(parents=True, exist_ok=True)
    log = out / "digits.json"
    with torch.random.fork_rng(devices=[]), ExitStack() as stack:
        # On tensors this small, threads mostly wait for each other, and long if a core is busy.
        stack.callback(torch.set_num_threads, torch.get_num_threads())
        torch.set_num_threads(1)
        torch.default_generator.manual_seed(0)
        _train(log, epochs)
    plotter = CockpitPlotter(log)
    screens = ("primary", "secondary")
    return [log, *(plotter.save(out / f"digits__{screen}.png", screen) for screen in screens)]


def digits_cnn() -> nn.Module:
    """A classifier for images of 8 x 8 pixels."""
    layers: OrderedDict[str, nn.Module] = OrderedDict(
        conv1=nn.Conv2d(1, 8, 3, padding=1),
        relu1=nn.ReLU(),
        pool1=nn.MaxPool2d(2),
        conv2=nn.Conv2d(8, 16, 3, padding=1),
        relu2=nn.ReLU(),
        pool2=nn.MaxPool2d(2),
        flatten=nn.Flatten(),
        head=nn.Linear(64, 10),
    )
    return nn.Sequential(layers)


@torch.no_grad()
def evaluate(model: nn.Module, data: Splits) -> dict[str, float]:
    """A classifier's loss and accuracy on each split, under the names that the panel shows."""
    was_training = model.training
    model.eval()
    metrics = {}
    for name, split in data._asdict().items():
        logits = torch.cat([model(part) for part in split.images.split(_EVALUATION_BATCH_SIZE)])
        metrics[f"{name}_loss"] = cross_entropy(logits, split.labels).item()
        metrics[f"{name}_accuracy"] = (logits.argmax(1) == split.labels).float().mean().item()
    model.train(was_training)
    return metrics


def _train(log: Path, epochs: int) -> None:
    data, model, lossfunc = load_digits(), digits_cnn(), nn.CrossEntropyLoss()
    steps = epochs * (len(data.train) // _BATCH_SIZE)
    optimizer = torch.optim.SGD(model.parameters(), lr=_PEAK_LEARNING_RATE)
    scheduler = torch.optim.lr_scheduler.OneCycleLR(
        optimizer,
        _PEAK_LEARNING_RATE,
        steps,
        pct_start=0.15,
        div_factor=5,
        final_div_factor=5,
        cycle_momentum=False,
    )
    cockpit = Cockpit([model, lossfunc], log, optimizer=optimizer)

    step = 0
    with closing(cockpit), tqdm(total=steps, desc="Training", unit="step") as progress:
        cockpit.log(step, epoch_count=0, **evaluate(model, data))
        for epoch in range(1, epochs + 1):
            for images, labels in data.train.epoch(_BATCH_SIZE):
                optimizer.zero_grad()
                loss = lossfunc(model(images), labels)
                with cockpit(step):
                    loss.backward()
                optimizer.step()
                scheduler.step()
                step += 1
                progress.update()
            metrics = evaluate(model, data)
            cockpit.log(step, epoch_count=epoch, **metrics)
            progress.set_postfix_str(f"validation accuracy {metrics['valid_accuracy']:.1%}")
