"""A table of the inspected examples with their targets."""

from contextlib import suppress
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from cockpit.capture.criteria import Criterion
from cockpit.checks.relation import explained_shares, is_window, likeness
from cockpit.checks.row_hashes import hash_rows, some_columns
from cockpit.errors import Skip

_MOST_ROWS, _MOST_COLUMNS, _MOST_TARGETS = 1024, 512, 64
_FEWEST_ROWS, _ROWS_PER_CLASS, _WORDS = 96, 10, 251


def _features(inputs: Tensor) -> Tensor:
    """A row of tokens becomes the set of its words."""
    if inputs.is_floating_point():
        return some_columns(inputs, _MOST_COLUMNS).to("cpu", torch.float32, copy=True)
    words = inputs.reshape(len(inputs), -1).cpu().long() % _WORDS
    return F.normalize(torch.zeros(len(inputs), _WORDS, device="cpu").scatter_(1, words, 1.0))


class Examples:
    """Each input once, since its copies would agree with it whatever its label."""

    def __init__(self) -> None:
        self.rows, self._reported = 0, 0
        self._features: list[Tensor] = []
        self._targets: list[Tensor] = []
        self._hashes: set[int] = set()
        self._kind: Any = None
        self._shape: tuple[int, ...] = ()

    def add_scored(self, inputs: Tensor, term: Criterion) -> None:
        target = term.target
        if len(target) == len(inputs) and target[0].numel() <= _MOST_TARGETS:
            self.add(inputs, target)

    def add(self, inputs: Tensor, targets: Tensor) -> None:
        if not (room := _MOST_ROWS - self.rows):
            return
        features, targets = _features(inputs[:room]), targets[:room].detach().cpu()
        targets = targets.reshape(len(features), -1)
        kind = features.shape[1], targets.shape[1], targets.is_floating_point()
        if kind != (self._kind or kind):
            return
        self._kind, self._shape = kind, tuple(inputs.shape[1:]) * inputs.is_floating_point()
        places = {value: place for place, value in enumerate(hash_rows([features]).tolist())}
        is_finite = (features.isfinite().all(1) & targets.isfinite().all(1)).tolist()
        new = [p for value, p in places.items() if value not in self._hashes and is_finite[p]]
        self._hashes.update(places)
        self._features.append(features[new])
        self._targets.append(targets[new])
        self.rows += len(new)

    def _table(self) -> tuple[Tensor, Tensor]:
        return torch.cat(self._features), torch.cat(self._targets)

    def observe(self, has_others: bool) -> dict[str, Any] | None:
        """Whenever the table has doubled. `has_others`: the model gets further inputs."""
        if self.rows < max(_FEWEST_ROWS, min(2 * self._reported, _MOST_ROWS), self._reported + 1):
            return None
        self._reported, (features, targets) = self.rows, self._table()
        found: dict[str, Any] = {"rows": self.rows, "likeness": None, "error": None, "best": None}
        columns = _as_columns(targets)
        if self.rows >= _ROWS_PER_CLASS * columns.shape[1] and columns.var(0).sum() > 0:
            found["likeness"], found["error"] = likeness(features, columns)
        # Of several targets, as an autoencoder has, one feature cannot give away all.
        if self._shape and targets.shape[1] == 1 and (features.shape[1] > 1 or has_others):
            with suppress(Skip):
                found["best"] = self._best_column(features.double(), targets)
        return found | {"is_whole_input": not has_others}

    def _best_column(self, features: Tensor, targets: Tensor) -> dict[str, Any]:
        has_classes, count = not targets.is_floating_point(), features.shape[1]
        shares, _ = explained_shares(features, targets.double(), has_classes, [False] * count)
        best = max(range(count), key=shares.__getitem__)
        is_whole = count == torch.Size(self._shape).numel()
        return {
            "column": best if is_whole else None,
            "explained": shares[best],
            "is_series": len(self._shape) > 1 or is_window(features),
        }

    def likeness_of(self, held_out: "Examples") -> dict[str, float] | None:
        """How well these examples foretell the classes of the others, and each other's."""
        if self._kind != held_out._kind or min(self.rows, 2 * held_out.rows) < _FEWEST_ROWS:
            return None
        (features, labels), (rows, asked) = self._table(), held_out._table()
        if 2 * len(asked.unique()) < len(labels.unique()):
            return None  # A few classes may be the hard ones.
        columns = _as_columns(torch.cat([labels, asked]))
        ours, theirs = columns[: len(labels)], columns[len(labels) :]
        if not ours.var(0).sum() > 0:
            return None
        across, error = likeness(features, ours, (rows, theirs))
        return {"training": likeness(features, ours)[0], "held_out": across, "error": error}


def _as_columns(targets: Tensor) -> Tensor:
    if targets.is_floating_point():
        return targets.float()
    return F.one_hot(targets[:, 0].unique(return_inverse=True)[1]).float()
