"""An evaluation of a Hugging Face trainer: its phase, its batches and its curves."""

import re
from typing import Any

from cockpit.cockpit import Cockpit
from cockpit.integrations.curves import SPLITS, curves

_TIMING = re.compile(r"runtime|\w+_per_second|model_preparation_time|jit_compilation_time")
LOOP_ARGUMENTS = (
    "dataloader",
    "description",
    "prediction_loss_only",
    "ignore_keys",
    "metric_key_prefix",
)


class Evaluation:
    """One pass over one dataset, which the prefix of its metrics names."""

    def __init__(self, cockpit: Cockpit, step: int, trainer: Any, given: dict[str, Any]) -> None:
        self._cockpit, self.step, self._batches = cockpit, step, 0
        self._prefix = given.get("metric_key_prefix", "eval")
        head, _, name = self._prefix.partition("_")
        predicts = given.get("description") == "Prediction"
        dataset = getattr(given["dataloader"], "dataset", None)
        is_training_data = predicts and dataset is not None and dataset is trainer.train_dataset
        if head == "train" or name in ("train", "training") or is_training_data:
            self.phase = "train"
        elif "test" in (head, name) or head == "predict" or (predicts and head != "eval"):
            self.phase = "test"
        else:
            self.phase = "validation"
        self.loader: int | str = name or 0
        # Of several validation sets, the first gives the curve that the panel shows.
        named = trainer.eval_dataset if isinstance(trainer.eval_dataset, dict) else ()
        others = [key for key in named if key not in ("train", "training", "test")][1:]
        self._is_main = name not in others

    def count_batch(self) -> None:
        self._cockpit.events.evaluation_batch(self.step, self.phase, self._batches, self.loader)
        self._batches += 1

    def curves(self, metrics: dict[str, float]) -> dict[str, float]:
        start = f"{self._prefix}_"
        own = {k.removeprefix(start): v for k, v in metrics.items() if k.startswith(start)}
        own = {name: value for name, value in own.items() if not _TIMING.fullmatch(name)}
        if self._is_main:
            return curves({f"{SPLITS[self.phase]}_{k}": v for k, v in own.items()}, self.phase)
        return {f"{start}{name}": value for name, value in own.items()}
