"""How well one run with default settings finds labels that were flipped on purpose."""

import argparse
from importlib.util import find_spec
from itertools import islice

import numpy as np
import torch
from torch import Tensor

from benchmarks.small_runs import REPORT, TUNE, Run
from cockpit import Cockpit, row_ids

_RUNS = {
    "report": {name: REPORT[name] for name in ("garments_mlp", "garments_cnn")},
    "tune": {name: TUNE[name] for name in ("digits_mlp", "garments_wide", "garments_sgd")},
}
_EPOCHS, _FOLDS, _CLASSES = 8, 5, 10


def _flipped(labels: Tensor, share: float) -> tuple[Tensor, set[int]]:
    chosen, labels = torch.randperm(len(labels))[: round(share * len(labels))], labels.clone()
    labels[chosen] = (labels[chosen] + torch.randint(1, _CLASSES, chosen.shape)) % _CLASSES
    return labels, set(chosen.tolist())


def _train(
    run: Run, x: Tensor, y: Tensor, info: str | None
) -> tuple[torch.nn.Module, Cockpit | None]:
    model = run.model()
    optimizer = run.optimizer(model.parameters())
    cockpit = Cockpit(model, optimizer=optimizer) if info else None
    steps = _EPOCHS * -(-len(x) // run.batch_size)
    for step, rows in enumerate(islice(run.batches(len(x)), steps)):
        optimizer.zero_grad()
        loss = run.lossfunc(model(x[rows]), y[rows])
        if cockpit is None:
            loss.backward()
        else:
            with cockpit(step, {"sample_ids": rows} if info == "ids" else None):
                loss.backward()
        optimizer.step()
    return model, cockpit


def by_cockpit(run: Run, x: Tensor, y: Tensor, info: str) -> tuple[list[int], set[int]]:
    """The ranking, and those that are flagged."""
    _, cockpit = _train(run, x, y, info)
    assert cockpit is not None
    cockpit.close()
    index = {name: row for row, name in enumerate(range(len(x)) if info == "ids" else row_ids(x))}
    suspects = cockpit.history.suspects()
    return [index[s["id"]] for s in suspects], {index[s["id"]] for s in suspects if s["flagged"]}


def by_cleanlab(run: Run, x: Tensor, y: Tensor) -> tuple[list[int], set[int]]:
    """From the predictions of five models for the fifth that each has not seen."""
    from cleanlab.filter import find_label_issues
    from cleanlab.rank import get_label_quality_scores

    folds, predicted = torch.randperm(len(x)) % _FOLDS, torch.zeros(len(x), _CLASSES)
    for fold in range(_FOLDS):
        model, _ = _train(run, x[folds != fold], y[folds != fold], None)
        predicted[folds == fold] = model.eval()(x[folds == fold]).detach().softmax(1)
    given = y.numpy(), predicted.numpy()
    flags = find_label_issues(*given, n_jobs=1)
    return np.argsort(get_label_quality_scores(*given)).tolist(), set(flags.nonzero()[0].tolist())


def _line(ranking: list[int], flagged: set[int], wrong: set[int], count: int) -> str:
    text = f"{len(flagged) / count:5.1%} flagged"
    if wrong:
        hits, f1 = len(wrong & {*ranking[: len(wrong)]}), 2 * len(wrong & flagged)
        text += f", F1 {f1 / (len(wrong) + len(flagged)):.2f}, {hits} among the first {len(wrong)}"
    return text


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.suspects", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME")
    parser.add_argument("--half", choices=list(_RUNS), default="report")
    parser.add_argument("--by", choices=("ids", "hash"), default="ids")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    torch.set_num_threads(1)
    for name in options.names or _RUNS[options.half]:
        run = _RUNS[options.half][name]
        x, clean = run.data()
        for share in (0, 0.02, 0.1):
            torch.manual_seed(options.seed)
            y, wrong = _flipped(clean, share)
            found = {"Cockpit": by_cockpit(run, x, y, options.by)}
            found |= {"cleanlab": by_cleanlab(run, x, y)} if find_spec("cleanlab") else {}
            for tool, (ranking, flagged) in found.items():
                line = _line(ranking, flagged, wrong, len(x))
                print(f"{name:14} {share:3.0%} flipped  {tool:8} {line}", flush=True)


if __name__ == "__main__":
    main()
