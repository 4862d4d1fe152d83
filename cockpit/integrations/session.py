"""The Cockpits of one callback. A trainer fits, tests and fits again, all into one log."""

import copy
import inspect
import os
import re
import warnings
import weakref
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from numbers import Real
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from cockpit.arguments import one_of
from cockpit.cockpit import Cockpit
from cockpit.errors import CockpitWarning
from cockpit.ranks import is_in_a_job
from cockpit.sinks import Sinks
from cockpit.sinks.choice import listed

SPLITS = {"train": "train", "validation": "valid", "test": "test"}

_SPLIT_WORDS = {
    **dict.fromkeys(("train", "training", "trn"), "train"),
    **dict.fromkeys(("val", "valid", "validation", "eval", "dev"), "valid"),
    **dict.fromkeys(("test", "testing"), "test"),
}
_KINDS = {"loss": "loss", "acc": "accuracy", "accuracy": "accuracy"}
# The first two are no curves, and Cockpit logs the others itself.
_RESERVED = re.compile(r"step|epoch|epoch_count|learning_rate(_\d+)?")


def numbers(metrics: Any) -> dict[str, float]:
    """The entries that are single real numbers."""
    if not isinstance(metrics, Mapping):
        return {}
    return {str(name): float(value) for name, value in metrics.items() if _is_number(value)}


def _is_number(value: Any) -> bool:
    if isinstance(value, Tensor):
        return value.numel() == 1 and not value.is_complex()
    return isinstance(value, Real)


def curves(metrics: Mapping[str, float], phase: str, per_batch: bool = False) -> dict[str, float]:
    """`val_loss`, `loss/val` and a `loss` in validation all become `valid_loss`.

    Other names stay, but that evaluation adds its split to those that name none. A single
    batch's value is never passed off as that of a split.
    """
    renamed: dict[str, float] = {}
    for name, value in metrics.items():
        if _RESERVED.fullmatch(name):
            continue
        words = re.split(r"[\s_/.-]+", name.lower().removesuffix("/dataloader_idx_0"))
        splits = [_SPLIT_WORDS[word] for word in words if word in _SPLIT_WORDS]
        rest = [word for word in words if word not in _SPLIT_WORDS and word != "epoch"]
        key = name if splits or phase == "train" else f"{SPLITS[phase]}_{name}"
        if len(rest) == 1 and rest[0] in _KINDS and len(splits) <= 1:
            # A step that validation and test share calls both its results `val_loss`.
            split = splits[0] if splits and phase != "test" else SPLITS[phase]
            usual = f"{name}_step" if per_batch else f"{split}_{_KINDS[rest[0]]}"
            key = key if usual in renamed else usual
        renamed.setdefault(key, value)
    return renamed


LOGGER = "logger"
"""In `sinks=`, whatever the trainer logs to."""

State = dict[str, Any]

# Evaluation needs only what diagnosis remembers. The last update would be reported twice.
_FOR_EVALUATION: State = {"update": None, "initial_parameters": {}}
_HISTORY_ONLY: State = {"quantities": [], "diagnosis": False, "on_finding": None}


class Session:
    """Opens a Cockpit for each stage and closes it after, which frees the model and the log.

    Attributes:
        cockpit: The open one, or else the last.
    """

    def __init__(self, logpath: str | os.PathLike[str], options: dict[str, Any]) -> None:
        if not isinstance(logpath, str | os.PathLike):
            raise TypeError(f"CockpitCallback takes the path of its log first, got {logpath!r}")
        known = list(inspect.signature(Cockpit).parameters)[2:]
        for name in options:
            one_of(name, "CockpitCallback option", known)
        self.logpath, self._options = logpath, dict(options)
        self._sinks = listed(self._options.pop("sinks", None))
        Sinks([sink for sink in self._sinks if not _is_logger(sink)])  # a wrong one raises now
        self.cockpit: Cockpit | None = None
        self.is_open = self._is_training = False
        # How the last training ended, and of which model.
        self._final: State | None = None
        self._model: weakref.ref[nn.Module] | None = None
        self._final_step = 0
        self._carried: list[tuple[str | None, dict[str, Any]]] = []

    @classmethod
    def for_one_model(
        cls, logpath: Path, options: State, is_first: bool, state: State | None = None
    ) -> "Session":
        """Of several with these options. A quantity keeps state, so each gets its own. And their
        curves would mix in any sink but a TensorBoard folder, which goes by the log's name."""
        own = {key: copy.deepcopy(value) for key, value in options.items() if key == "quantities"}
        if not is_first:
            own["sinks"] = [sink for sink in listed(options.get("sinks")) if sink == "tensorboard"]
        session = cls(logpath, options | own)
        session._final = state
        return session

    def __getstate__(self) -> dict[str, Any]:
        """A launcher pickles the callbacks for its processes, which open their own Cockpit."""
        return vars(self) | {"cockpit": None, "is_open": False, "_model": None, "_final": None}

    @property
    def current(self) -> Cockpit:
        if self.cockpit is None:
            raise RuntimeError("the callback makes its Cockpit when the trainer starts")
        return self.cockpit

    def open(
        self,
        model: nn.Module,
        step: int,
        *,
        training: bool,
        restored: State | None = None,
        loggers: list[Any] | None,
        measures: bool = True,
        **found: Any,
    ) -> None:
        """Continue the log if a checkpoint was `restored`, or if this model goes on from it.

        Args:
            loggers: What "logger" stands for among the sinks. With None there are no sinks.
            measures: Otherwise the Cockpit only keeps the history.
            found: Options that the trainer has the answer to, unless the user gave them.
        """
        self.close()
        same_model = self._model is not None and self._model() is model
        if training:
            # A model that has only been evaluated so far keeps those results.
            goes_on = same_model and (step > 0 or self._final is None)
        else:
            goes_on = self.cockpit is not None or step > 0
        state = restored
        if state is None and (not training or (same_model and step == self._final_step > 0)):
            state = self._final
        options = found | self._options | ({} if measures else _HISTORY_ONLY)
        options["resume"] = bool(options.get("resume")) or goes_on or restored is not None
        chosen = [] if loggers is None else self._sinks
        sinks = [sink for s in chosen for sink in (loggers or [] if _is_logger(s) else [s])]
        with torch.inference_mode(False):
            self.cockpit = Cockpit(model, self.logpath, sinks=sinks, **options)
            self.is_open, self._is_training, self._model = True, training, weakref.ref(model)
            self._restore(state, step)
        self._carried = self._recorded_at(step) if training else []

    def _restore(self, state: State | None, step: int) -> None:
        if state:
            try:
                self.current.load_state_dict(state | ({} if self._is_training else _FOR_EVALUATION))
                return
            except ValueError as error:
                warn(f"Cockpit goes on without its state in the checkpoint: {error}.")
        if step > 0 and self._is_training:
            self.current.load_state_dict(self.current.state_dict() | {"from_the_start": False})

    def _recorded_at(self, step: int) -> list[tuple[str | None, dict[str, Any]]]:
        """What the log holds of the time between the last update and `step`, such as the
        validation that led to a checkpoint. Resuming voids it along with the step itself."""
        log = self.current.history
        events = [
            (event["event"], event["data"])
            for event in log.events
            if event["step"] == step
            and event["event"] != "training_loss"
            and not event["data"].get("per_batch")
        ]
        metrics = log.metrics.get(step, {})
        kept = {k: v for k, v in metrics.items() if not k.startswith("learning_rate")}
        return [(None, kept), *events]

    @contextmanager
    def block(self, step: int, last: bool) -> Iterator[None]:
        cockpit = self.current
        with cockpit(step, last=last):
            carried, self._carried = self._carried, []
            for kind, data in carried:
                if kind is None:
                    newer = cockpit.metrics.get(step, {})
                    cockpit.log(step, **{k: v for k, v in data.items() if k not in newer})
                else:
                    cockpit.events.record(step, kind, **data)
            yield

    def record_metrics(
        self,
        step: int,
        metrics: Mapping[str, float],
        *,
        source: str = "logger",
        phase: str | None = None,
        per_batch: bool = False,
    ) -> None:
        """An event with the framework's own names and, given a `phase`, the curves too."""
        if not metrics:
            return
        flag = {"per_batch": True} if per_batch else {}
        self.current.events.record(step, "metrics", source=source, metrics=metrics, **flag)
        if phase is not None:
            self.current.log(step, **curves(metrics, phase, per_batch))

    def state(self) -> State | None:
        """For a checkpoint."""
        if not (self.is_open and self._is_training):
            return self._final
        return self.current.state_dict()

    def close(self, step: int | None = None) -> None:
        """With the `step` at which training ended, it can go on from there."""
        if not self.is_open:
            return
        try:
            if self._is_training:
                self._final, self._final_step = {}, -1
                if step is not None:
                    self._final, self._final_step = self.state(), step
        finally:
            self.is_open = False
            self.current.close()

    def fail(self) -> None:
        """After an exception, which other ranks may not have had: so wait for none of them."""
        if self.is_open and is_in_a_job():
            self.current.write()
        else:
            self.close()


def _is_logger(item: Any) -> bool:
    return isinstance(item, str) and item == LOGGER


def warn(message: str) -> None:
    warnings.warn(message, CockpitWarning, stacklevel=3)


def warn_of_history_only(cause: str) -> None:
    warn(f"Cockpit cannot measure the steps {cause}. It records the metrics and the history only.")
