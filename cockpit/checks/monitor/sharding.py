"""On a sharded model, what needs whole weights or whole norms waits for the end of the step.

Before that, the other ranks may be in one of the program's collectives, and would never answer.
"""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from cockpit.capture.fsdp import reduces_gradients
from cockpit.checks.monitor.guard import Guard
from cockpit.checks.rerun import WHOLE_WEIGHTS
from cockpit.limits import Limits
from cockpit.tracking.live_shards import LiveShards
from cockpit.tracking.tracker import Tracker

Work = Callable[..., dict[str, Any]]


class Sharding:
    """For any other model, all is at hand and done at once.

    Attributes:
        has_reduced: Whether `.grad` holds what the last backward pass gave.
    """

    def __init__(self, tracker: Tracker) -> None:
        self.live: LiveShards | None = None
        self.has_reduced, self._is_lent = True, False
        self._tracker, self._waiting = tracker, list[Work]()

    @property
    def is_sharded(self) -> bool:
        return self._tracker.parameters.sharded

    @property
    def step(self) -> int | None:
        return None if self._tracker.step is None else self._tracker.step.number

    @property
    def is_in_reach(self) -> bool:
        return not self.is_sharded or (self.live is not None and self.live.is_in_reach)

    @property
    def may_rerun(self) -> bool:
        return not self.is_sharded or self._is_lent

    @property
    def fits(self) -> bool:
        """Whether a rerun may be differentiated by all weights."""
        return not self.is_sharded or (self._is_lent and self.live is not None and self.live.fits)

    def note_pass(self) -> None:
        self.has_reduced = not self.is_sharded or reduces_gradients(self._tracker.recorder.model)

    def with_whole_weights(self, work: Work) -> dict[str, Any]:
        """Its observations, or none for now."""
        if not (self.is_sharded and self.is_in_reach):
            return work()
        self._waiting.append(work)
        return {}

    def with_norms(self, work: Work) -> None:
        """It gets the squared norms of the gradients and of the weights."""
        assert self.live is not None
        self._waiting.append(partial(lambda live: work(*live.squares()), self.live))

    def catch_up(self, guard: Guard) -> Iterator[dict[str, Any]]:
        """At the end of a step."""
        waiting, self._waiting = self._waiting, []
        if not waiting or self.live is None:
            return
        token, self._is_lent = WHOLE_WEIGHTS.set(self.live.stand_ins), True
        try:
            with Limits(room=self._tracker.footprint.headroom.share()).applied():
                found = [guard("sharded weights", work) for work in waiting]
        finally:
            self._is_lent = False
            WHOLE_WEIGHTS.reset(token)
            self.live.release()
        yield from filter(None, found)
