"""A few numbers for each example, summed over the times that it was trained on."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from cockpit.checks.batches.identity import Keys, id_of_hash, with_labels
from cockpit.log.suspects import MOST_SUSPECTS

MOST_EXAMPLES = 2**21
_ENTRY = np.dtype(
    [
        *((name, np.float32) for name in ("weight", "loss", "score", "lead")),
        *((name, np.int32) for name in ("seen", "label", "rival", "row")),
        ("step", np.int64),
    ]
)
# An example is flagged below all three: so many interquartile ranges of the positive margins, so
# many deviations below the median, and a fixed margin. See `benchmarks.suspects`.
_RANGES, _DEVIATIONS, _LEAST_MARGIN = 0.6, 1.65, 0.7
_WILD_MARGIN = 5.0
_QUARTILES, _FEWEST_FOR_A_CUT, _LEAST_WEIGHT, _RECURRING = 7, 20, 1e-5, 0.1


class Sightings(NamedTuple):
    """Examples in the order of training. Margins are NaN, and labels -1, without classes."""

    keys: Keys
    names: list[str] | None
    is_hashed: bool
    steps: NDArray[Any]
    rows: NDArray[Any]
    losses: NDArray[Any]
    margins: NDArray[Any]
    labels: NDArray[Any]
    rivals: NDArray[Any]

    @property
    def kind(self) -> list[bool]:
        return [self.is_hashed, self.names is not None, bool(self.labels[0] >= 0)]


class Ledger:
    """Sorted by key. It holds examples of the first kind that comes, or of one with ids.

    Args:
        has_room: Whether it may grow to so many bytes.

    Attributes:
        seen: How many sightings it has taken in.
        left_out: Those of examples for which there was no room.
    """

    def __init__(self, has_room: Callable[[int], bool]) -> None:
        self._has_room = has_room
        self._start([])

    def _start(self, kind: list[bool]) -> None:
        self._kind, self.seen, self.left_out = kind, 0, 0
        self._keys: Keys = np.zeros(0, np.int64)
        self._entries: NDArray[Any] = np.zeros(0, _ENTRY)
        self._names: NDArray[Any] = np.zeros(0, object)
        self._granted = 0

    def __len__(self) -> int:
        return len(self._keys)

    @property
    def is_futile(self) -> bool:
        """Whether it is full of rows that do not come again, as under augmentation."""
        return self.left_out > len(self) and not self._is_telling

    @property
    def _is_telling(self) -> bool:
        is_hashed = self._kind[:1] == [True]
        return bool(len(self)) and (not is_hashed or self.seen >= (1 + _RECURRING) * len(self))

    # The losses of a run that diverges overflow their sums.
    @np.errstate(all="ignore")
    def add(self, new: Sightings) -> None:
        if not self._kind or (self._kind[0] and not new.is_hashed):
            self._start(new.kind)
        if new.kind != self._kind:
            return
        self._admit(new)
        places = np.searchsorted(self._keys, new.keys).clip(max=max(len(self) - 1, 0))
        known = self._keys[places] == new.keys if len(self) else np.zeros(len(places), bool)
        self.seen, self.left_out = self.seen + int(known.sum()), self.left_out + int((~known).sum())
        entries, places, losses, margins = (
            self._entries,
            places[known],
            *(values[known] for values in (new.losses, new.margins)),
        )
        np.add.at(entries["seen"], places, 1)
        if not self._kind[2]:
            np.add.at(entries["loss"], places, losses)
            # An example is judged against its contemporaries, since all losses fall.
            np.add.at(entries["score"], places, losses / _usual(losses))
            np.add.at(entries["weight"], places, 1)
            return
        # Margins say little before the model has learned or after a blow-up, and nothing once it
        # has memorised.
        accuracy = _by_stretch(margins > 0, np.mean)
        skill = accuracy**2 * _by_stretch(margins, _composure)
        weights = skill * (1 - accuracy) + _LEAST_WEIGHT
        for name, values in (("weight", weights), ("score", -weights * margins), ("loss", losses)):
            np.add.at(entries[name], places, values.astype(np.float32))
        entries["label"][places] = new.labels[known]
        self._vote(places, new.rivals[known], skill * (margins < 0))

    def _vote(self, places: NDArray[Any], rivals: NDArray[Any], weights: NDArray[Any]) -> None:
        """Each example keeps one rival and its `lead`, which finds a majority (Boyer and Moore)."""
        pairs, inverse = np.unique(places.astype(np.int64) << 32 | rivals, return_inverse=True)
        votes, owners = np.bincount(inverse, weights), pairs >> 32
        # The last of each example, in this order, has its most votes.
        order = np.lexsort((votes, owners))
        best = order[np.diff(owners[order], append=-1) != 0]
        totals = np.bincount(np.unique(owners, return_inverse=True)[1], votes)
        leads, winners = np.maximum(2 * votes[best] - totals, 0), pairs[best] & (2**32 - 1)
        kept = self._entries[owners[best]]
        lead = kept["lead"] + np.where(kept["rival"] == winners, leads, -leads)
        is_replaced = (lead <= 0) & (votes[best] > 0)
        self._entries["rival"][owners[best]] = np.where(is_replaced, winners, kept["rival"])
        self._entries["lead"][owners[best]] = abs(lead)

    def _admit(self, new: Sightings) -> None:
        keys, first = np.unique(new.keys, return_index=True)
        places = np.searchsorted(self._keys, keys)
        is_new = np.searchsorted(self._keys, keys, "right") == places
        first, places = (values[is_new][: MOST_EXAMPLES - len(self)] for values in (first, places))
        if (count := len(self) + len(first)) > self._granted:
            # Inserting makes a copy.
            if not self._has_room(4 * count * (_ENTRY.itemsize + 8 + 80 * bool(new.names))):
                return
            self._granted = 2 * count
        if len(first):
            entries = np.zeros(len(first), _ENTRY)
            entries["step"], entries["row"] = new.steps[first], new.rows[first]
            entries["rival"] = new.rivals[first]
            self._entries = np.insert(self._entries, places, entries)
            self._keys = np.insert(self._keys, places, new.keys[first])
            if new.names is not None:
                self._names = np.insert(self._names, places, np.array(new.names, object)[first])

    @np.errstate(all="ignore")
    def ranking(self, most: int = MOST_SUSPECTS) -> dict[str, Any] | None:
        """The content of a `suspects` record. Those that are flagged come beyond `most`."""
        if not self._is_telling:
            return None
        is_hashed, has_names, has_classes = self._kind
        scores = self._entries["score"] / self._entries["weight"]
        cut = _cut_of_margins(-scores) if has_classes else _cut_of_losses(scores)
        flagged = 0 if cut is None else int((scores > cut).sum())
        count = min(max(most, flagged), MOST_SUSPECTS, len(self))
        order = np.argpartition(-scores, count - 1)[:count]
        order = order[np.lexsort((order, -scores[order]))]
        entries, keys = self._entries[order], self._keys[order]
        columns = {
            "id": (self._names[order] if has_names else keys).tolist(),
            "score": _rounded(scores[order]),
            "loss": _rounded(entries["loss"] / entries["seen"]),
            "seen": entries["seen"].tolist(),
        }
        if has_classes:
            predicted = np.where(scores[order] > 0, entries["rival"], entries["label"])
            columns |= {"label": entries["label"].tolist(), "predicted": predicted.tolist()}
        if is_hashed:
            hashes = with_labels(keys, entries["label"], -1) if has_classes else keys
            columns["id"] = list(map(id_of_hash, hashes.tolist()))
            columns |= {name: entries[name].tolist() for name in ("step", "row")}
        totals = {"examples": len(self), "flagged": flagged, "left_out": self.left_out}
        return {**totals, "cut": cut, **columns}

    def state_dict(self) -> dict[str, Any]:
        entries = {
            name: torch.from_numpy(self._entries[name].copy()) for name in _ENTRY.names or ()
        }
        own = {"keys": torch.from_numpy(self._keys.copy()), "names": self._names.tolist()}
        return {"kind": self._kind, "counts": [self.seen, self.left_out], **own, **entries}

    def load_state_dict(self, state: Mapping[str, Any] | None) -> None:
        self._start(list(state["kind"]) if state else [])
        if state:
            self.seen, self.left_out = state["counts"]
            self._keys, self._names = (
                state["keys"].cpu().numpy().copy(),
                np.array(state["names"], object),
            )
            self._entries = np.zeros(len(self._keys), _ENTRY)
            for name in _ENTRY.names or ():
                self._entries[name] = state[name].cpu().numpy()


def _by_stretch(values: NDArray[Any], statistic: Callable[[Any], Any]) -> NDArray[Any]:
    """For each, that of the few hundred that were trained on about the same time."""
    parts = np.array_split(values, max(1, len(values) // 256)) if len(values) else []
    return np.repeat([statistic(part) for part in parts], [len(part) for part in parts] or 0)


def _composure(margins: NDArray[Any]) -> float:
    """1, unless the model's mistakes are far more confident than those of a sound one."""
    mistakes = margins[margins < 0].astype(float)
    square = float(np.mean(mistakes**2)) if len(mistakes) else 0.0
    return (_WILD_MARGIN**2 / max(square, _WILD_MARGIN**2)) ** 2


def _usual(losses: NDArray[Any]) -> NDArray[Any]:
    return np.maximum(_by_stretch(abs(losses), np.mean), 1e-30)


def _cut_of_margins(margins: NDArray[Any]) -> float | None:
    """Where the scatter of the examples that the model agrees with ends."""
    agreed = margins[margins > 0]
    if len(agreed) < max(_FEWEST_FOR_A_CUT, len(margins) / 2):
        return None
    (low, high), (middle, upper) = (
        np.quantile(agreed, [0.25, 0.75]),
        np.quantile(margins, [0.5, 0.84]),
    )
    return -float(
        min(_RANGES * (low - high), middle - _DEVIATIONS * (upper - middle), -_LEAST_MARGIN)
    )


def _cut_of_losses(losses: NDArray[Any]) -> float | None:
    """Their roots scatter about as errors do. For normal errors, it lies at four deviations."""
    if len(losses) < _FEWEST_FOR_A_CUT:
        return None
    middle, upper = np.quantile(np.sqrt(losses.clip(min=0)), [0.5, 0.75])
    return float(middle + _QUARTILES * (upper - middle)) ** 2 if upper > middle else None


def _rounded(values: NDArray[Any]) -> list[float]:
    return [float(f"{value:.5g}") for value in values.tolist()]
