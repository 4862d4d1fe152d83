"""A made-up sweep in the runner's layout, whose logs agree with their result files."""

from tests.comparison.trees import EPOCHS, STEPS_PER_EPOCH, result, save, save_log

# The final validation accuracy, around which the seeds lie.
ACCURACIES = {
    ("SGD", 0.001): 0.3,
    ("SGD", 0.01): 0.6,
    ("SGD", 0.1): 0.9,
    ("SGD", 0.3): 0.8,
    ("SGD", 1.0): 0.2,
    ("Adam", 0.0001): 0.5,
    ("Adam", 0.001): 0.95,
    ("Adam", 0.01): 0.7,
    ("Adam", 0.1): 0.4,
}
RANKED = [f"{name} lr={lr:g}" for name, lr in sorted(ACCURACIES, key=ACCURACIES.get, reverse=True)]


def save_run(root, content, **options):
    """The result file and the log."""
    file = save(root, content, **options)
    curves = {"valid_accuracy": content["valid_accuracies"], "valid_loss": content["valid_losses"]}
    metrics = {
        STEPS_PER_EPOCH * n: {"epoch_count": n} | {key: curve[n] for key, curve in curves.items()}
        for n in range(EPOCHS + 1)
    }
    return file, save_log(file.parent / "cockpit" / f"{file.stem}__log.json", None, metrics)


def save_sweep(root):
    for (name, lr), accuracy in ACCURACIES.items():
        for seed, offset in ((1, -0.01), (2, 0.01)):
            save_run(root, result(name, lr, seed, valid=accuracy + offset))
    return root
