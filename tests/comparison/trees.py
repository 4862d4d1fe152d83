"""Made-up result trees, in the layouts of Cockpit's runner and of DeepOBS."""

import json

import numpy as np

from cockpit.log import LogWriter, header

EPOCHS = 4
STEPS_PER_EPOCH = 10


def result(optimizer="SGD", lr=0.1, seed=42, valid=0.9, test=0.8, problem="toy", **changes):
    """A run that moves in a straight line from 10% to the given accuracies."""
    content = {
        "testproblem": problem,
        "batch_size": 128,
        "num_epochs": EPOCHS,
        "random_seed": seed,
        "l2_reg": None,
        "optimizer_name": optimizer,
        "optimizer_hyperparams": {"lr": lr},
        "training_params": {},
        "minibatch_train_losses": [2.3, 1.0],
    }
    for split, final in (("train", 0.99), ("valid", valid), ("test", test)):
        accuracies = np.linspace(0.1, final, EPOCHS + 1)
        content[f"{split}_accuracies"] = accuracies.tolist()
        content[f"{split}_losses"] = (-np.log(accuracies)).tolist()
    return content | changes


def without(content, *parts):
    return {key: value for key, value in content.items() if not any(p in key for p in parts)}


def padded(content, real):
    """As DeepOBS leaves a run that diverged after `real` evaluations."""
    lists = [key for key in content if key.startswith(("train_", "valid_", "test_"))]
    return content | {k: content[k][:real] + content[k][:1] * (EPOCHS + 1 - real) for k in lists}


def save(root, content, time="2020-01-01-00-00-00", log=None):
    """Write a result file, and `log`, a table of the form {step: {key: value}}, below it."""
    values = "__".join(f"{k}__{v}" for k, v in content["optimizer_hyperparams"].items())
    folder = root / content["testproblem"] / content["optimizer_name"] / f"num_epochs__4__{values}"
    folder.mkdir(parents=True, exist_ok=True)
    file = folder / f"random_seed__{content['random_seed']}__{time}.json"
    file.write_text(json.dumps(content, indent=4))
    if log is not None:
        epochs = {STEPS_PER_EPOCH * n: {"epoch_count": n} for n in range(EPOCHS + 1)}
        save_log(folder / "cockpit" / f"{file.stem}__log.json", log, epochs)
    return file


def save_log(file, values=None, metrics=None, notes=None):
    writer = LogWriter(file, header([]))
    for kind, table in (("values", values), ("metrics", metrics), ("notes", notes)):
        for step, row in (table or {}).items():
            writer.append({"step": step, kind: row})
    writer.close()
    return file


def norms(*values):
    """A log's table with a gradient norm for each epoch."""
    return {STEPS_PER_EPOCH * n: {"grad_norm": [value]} for n, value in enumerate(values)}
