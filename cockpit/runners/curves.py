"""The losses and accuracies of a run, under DeepOBS's keys."""

from collections import defaultdict
from collections.abc import Mapping

SPLITS = ("train", "valid", "test")


class Curves:
    """Holds what was measured and nothing else, so a diverged run has shorter lists."""

    def __init__(self) -> None:
        # One entry before the first epoch and one after each, with keys like `valid_loss`.
        self.evaluations: list[dict[str, float]] = []
        self.batch_losses: list[float] = []

    def state_dict(self) -> dict[str, list]:
        return {"evaluations": self.evaluations, "batch_losses": self.batch_losses}

    def load_state_dict(self, state: Mapping[str, list]) -> None:
        self.evaluations, self.batch_losses = state["evaluations"], state["batch_losses"]

    def latest(self) -> dict[str, float]:
        return {
            key: value
            for key, value in self.evaluations[-1].items()
            if key.endswith("_loss") or self._has_accuracy()
        }

    def as_result(self) -> dict[str, list[float]]:
        series = defaultdict(list)
        for evaluation in self.evaluations:
            for key, value in evaluation.items():
                series[key].append(value)
        result = {f"{split}_losses": series[f"{split}_loss"] for split in SPLITS}
        result["minibatch_train_losses"] = self.batch_losses
        if self._has_accuracy():
            result |= {f"{split}_accuracies": series[f"{split}_accuracy"] for split in SPLITS}
        return result

    def _has_accuracy(self) -> bool:
        # A problem without one reports 0, as in DeepOBS.
        return any(e[f"{split}_accuracy"] for e in self.evaluations for split in SPLITS)
