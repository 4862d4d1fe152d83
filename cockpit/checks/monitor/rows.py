"""The rows that training has seen, and how they compare with each other and with held-out ones."""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from cockpit.capture.calls import Call
from cockpit.checks.monitor.examples import Examples
from cockpit.checks.monitor.held_out import HeldOut, keywords_of
from cockpit.checks.monitor.inputs import OnTheHost, batch_tensors, main_input
from cockpit.checks.monitor.repeats import Repeats, Replay
from cockpit.checks.monitor.sketches import Openings, Sketch
from cockpit.checks.row_hashes import Hashes, hash_batch, overlap

_MOST_TRAINING_ROWS, _SKETCHED = 2**17, 4096
_HELD_BYTES, _HELD_BATCHES = 2**22, 64


def version_of(value: Any) -> int | None:
    return value._version if isinstance(value, Tensor) and not value.is_inference() else None


class _Held(NamedTuple):
    number: int
    arguments: Any
    first: Any
    version: int | None
    is_reused: bool
    brought: OnTheHost | None = None


class Rows:
    """Training batches are held by reference between two inspections, and hashed together.

    Attributes:
        room: How many may be held.
        batches: How many were trained on since the last inspection.
    """

    def __init__(self) -> None:
        self.held: list[_Held] = []
        self.room, self.batches, self._number = 1, 0, 0
        self.changed, self.evaluated_at = False, 0
        self.examples, self._repeats = Examples(), Repeats()
        self._sketch, self._openings = Sketch(_SKETCHED, thins=False), Openings()
        self._training: list[Hashes] = []
        self._hashed = self._trained_on = 0
        self._phases: dict[str, HeldOut] = {}
        self._reported: dict[str, Any] = {}
        self._compared_at: dict[str, tuple[int, int]] = {}
        self._first_batches: set[bytes] = set()
        self._keywords: set[str] | None = None
        self._source: Any = None
        self._replay: Replay | None = None

    @property
    def is_full_batch(self) -> bool:
        return len(self._first_batches) == 1

    def hold(self, call: Call | None, is_first: bool = True) -> None:
        """At each backward pass, with the call that got its batch."""
        if call is None and not is_first:
            return
        source = call and call.source
        is_reused = source is not None and source is self._source
        if is_reused and not is_first:
            return
        self._source, self.batches, self._number = source, self.batches + 1, self._number + 1
        if call is not None and len(self.held) < self.room:
            args, kwargs = call.arguments
            first = args[0] if args else next(iter(kwargs.values()), None)
            self.held.append(
                _Held(self._number, call.arguments, first, version_of(first), is_reused)
            )

    def phase(self, step: int, phase: str) -> HeldOut | None:
        """Only the first evaluation of each is read."""
        if phase not in ("validation", "test"):
            return None
        known = self._phases.get(phase) or self._phases.setdefault(phase, HeldOut(step))
        if not known.rows:
            known.step = step
        return known if known.step == step and not known.is_full else None

    def held_out(self, step: int, phase: str, call: Call) -> None:
        if (known := self.phase(step, phase)) is not None:
            known.add(call)
            self.changed, self.evaluated_at = True, step

    def expect_held(self) -> None:
        """They then come from an accelerator with its next wait."""
        self.held = [
            h if h.brought else h._replace(brought=OnTheHost(h.arguments)) for h in self.held
        ]

    def hash_held(self) -> None:
        held, batches = self.held, self.batches
        self.held, self.batches, self.room = [], 0, 1
        rows = size = 0
        for number, arguments, first, version, is_reused, brought in held:
            arguments = brought.arguments if brought else arguments
            tensors = batch_tensors(*arguments)
            # A buffer that was filled again may now hold anything.
            if tensors and version_of(first) == version:
                self._training.append(hashes := hash_batch(tensors))
                rows, size = rows + len(hashes), max(size, sum(t.nbytes for t in tensors))
                self._add(number, arguments, hashes, is_reused)
        if rows:
            self._hashed, self.changed = self._hashed + rows, bool(self._phases)
            self._trained_on += rows * max(batches, len(held)) // len(held)
            self.room = min(_HELD_BATCHES, max(1, _HELD_BYTES // size))
        if self._hashed >= _MOST_TRAINING_ROWS:
            self.room = 0

    def _add(self, number: int, arguments: Any, hashes: Hashes, is_reused: bool) -> None:
        if len(self._first_batches) < 2:
            self._first_batches.add(hashes.tobytes())
        if self._replay is not None:
            self._replay.add(hashes)
        keywords = keywords_of(arguments)
        self._keywords = keywords if self._keywords is None else self._keywords & keywords
        is_known = self._repeats.add(number, hashes, is_reused)
        if not is_known and (main := main_input(arguments)) is not None:
            self._sketch.add(main)
            self._openings.add(main)

    def observe(self) -> dict[str, Any]:
        """The observations that differ from the last ones."""
        found = {"repeats": self._repeats.observe(self._number)}
        if self._replay is not None and (replayed := self._replay.observe()) is not None:
            found["replayed"], self._replay = replayed, None
        if not (self.changed and self._training):
            return found
        self.changed = False
        self._training = [np.concatenate(self._training)]
        for phase, known in self._phases.items():
            if known.rows:
                found[key := f"overlap_{phase}"] = record = self._overlap(known)
                if record == self._reported.get(key):
                    del found[key]
                self._reported[key] = record
                found[f"resemblance_{phase}"] = self._resemblance(phase, known)
        return found

    def _overlap(self, known: HeldOut) -> dict[str, Any]:
        held_out = np.concatenate(list(known.batches.values()))
        share = self._hashed / self._trained_on
        return {
            **overlap(self._training[0], held_out, share, known.bits(), known.has_floats),
            # As on a graph, where masks in the loss make the split.
            "one_batch": self.is_full_batch and self._first_batches == set(known.batches),
        }

    def _resemblance(self, phase: str, known: HeldOut) -> dict[str, Any] | None:
        """It takes a while, so it waits until either side has three times as many rows."""
        sizes = self._hashed, known.rows
        before = self._compared_at.get(phase, (0, 0))
        if self._keywords is None or all(a < 3 * b for a, b in zip(sizes, before, strict=True)):
            return None
        self._compared_at[phase] = sizes
        return {
            "rows": known.rows,
            "batches": [known.deliveries, len(known.batches)],
            "lacks": sorted(self._keywords - known.keywords) if known.keywords else [],
            **self._sketch.compared_with(known.sketch),
            **self._openings.found_in(known.stream),
            **known.loss_record(self.examples),
        }

    def state_dict(self) -> dict[str, Any]:
        self.hash_held()
        hashes = np.concatenate([np.zeros(0, np.uint64), *self._training])
        return {"hashes": torch.from_numpy(hashes.view(np.int64)), "trained_on": self._trained_on}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        hashes = state["hashes"].cpu().numpy().view(np.uint64)
        self.held, self.batches, self._repeats = [], 0, Repeats()
        self._training = [hashes] if len(hashes) else []
        self._replay = Replay(hashes) if len(hashes) else None
        self._hashed, self._trained_on = len(hashes), state["trained_on"]
        self._reported, self.changed, self._number = {}, True, 0
