"""What the ranks of a job settle at the start of a step."""

from collections.abc import Callable, Hashable, Mapping
from contextlib import AbstractContextManager, nullcontext, suppress
from typing import TypeVar

from torch import Tensor, nn

from cockpit.capture.parameters import TrackedParameters
from cockpit.capture.precision import fingerprint
from cockpit.capture.wrappers import unwrap
from cockpit.errors import Skip
from cockpit.ranks import Ranks, connect
from cockpit.tracking.live_shards import LiveShards
from cockpit.tracking.log_sink import LogSink
from cockpit.tracking.mail import Mail
from cockpit.tracking.scheduler import Due, Scheduler
from cockpit.vectors import real, wide

T = TypeVar("T")
_CLOSING_PATIENCE, _BATCHES_COMPARED = 10.0, 8


def drifted(ranks: Ranks, parameters: Mapping[str, Tensor]) -> dict[str, float]:
    """Per parameter that differs, the largest difference. Only those are compared by element."""
    by_rank = ranks.gather("replicas", lambda: fingerprint(parameters.values()))
    found = {}
    for name, prints in zip(parameters, zip(*by_rank, strict=True), strict=True):
        if len(set(prints)) > 1:
            values = wide(real(parameters[name]))
            highest, lowest_negated = values.clone(), -values
            ranks.total(name, [highest, lowest_negated], largest=True)
            found[name] = float((highest + lowest_negated).max())
    return {name: difference for name, difference in found.items() if difference != 0}


class RankAgreement:
    """One for each Cockpit.

    Attributes:
        batch_print: Gives a number that is equal on ranks that have the same batch, if it is known.
    """

    def __init__(
        self, ranks: Ranks, model: nn.Module, parameters: TrackedParameters, sink: LogSink
    ) -> None:
        self.ranks = ranks
        self._model, self._parameters, self._sink = model, parameters, sink
        self._steps = 0
        self.batch_print: Callable[[], int | None] = lambda: None
        self.mail = Mail(ranks)
        self.live = LiveShards(ranks, unwrap(model), parameters)

    def due(self, scheduler: Scheduler, step: int) -> Due:
        due = scheduler.due(step)
        if obstacle := connect(self.ranks, self._model):
            self._warn_of_going_alone(obstacle)
        self.live.refresh()
        return self._gather("due", due)[0]

    def foresee(self, needs_a_replay: bool) -> bool:
        """The last message of a step."""
        return self.with_the_mail("foreseen", needs_a_replay)

    def with_the_mail(self, topic: Hashable, own: T) -> T:
        """Send a message that carries the unsent letters. Returns rank 0's."""
        by_rank = self._gather(topic, (own, self.mail.take_unsent()))
        self.mail.deliver([letters for _, letters in by_rank])
        return by_rank[0][0]

    def closing(self, needs_ranks: bool, reason: str) -> AbstractContextManager[None]:
        """A program may close on one rank only, so nothing is sent unless all are seen to."""
        link = self.ranks.link
        with suppress(RuntimeError):  # The store ends with the rank that serves it.
            if link is None or (
                needs_ranks and link.is_open and link.meet("close", _CLOSING_PATIENCE)
            ):
                return nullcontext()
        return self.ranks.silent(reason)

    def share_origin(self) -> None:
        """After resuming, distances count from the start only if every shard's start is known."""
        parameters = self._parameters
        if self.ranks.link is None or not parameters.sharded:
            return
        own = parameters.from_the_start, bool(parameters.state_dict())
        with suppress(Skip):
            if len(set(self.ranks.gather("origin", lambda: own))) > 1:
                parameters.load_state_dict({})
                parameters.from_the_start = False

    def compare_replicas(self, step: int, tracked: bool) -> None:
        """On tracked steps, and ever more rarely on others."""
        self._steps += 1
        if self.ranks.link is None or not (tracked or self._steps.bit_count() == 1):
            return
        ranks, parameters = self.ranks, self._parameters
        try:
            batch = self.batch_print() if self._steps <= _BATCHES_COMPARED else None
            gathered = ranks.gather("parameters", lambda: (parameters.describe(), batch))
            described, batches = zip(*gathered, strict=True)
            if any(other != described[0] for other in described):
                ranks.go_alone()
                raise Skip("the ranks track different parameters")
            if parameters.sharded:
                return
            found = ranks.section("replicas", lambda: drifted(ranks, parameters.by_name))
        except Skip as skip:
            if ranks.link is None:
                self._warn_of_going_alone(str(skip))
            return
        if None not in batches:
            seen = {"world_size": ranks.size, "distinct": len(set(batches))}
            self._sink.add({"step": step, "observations": {"batches_of_ranks": seen}})
        if found or ranks.drifted or self._steps == 1:
            replicas = {"world_size": ranks.size, "drifted": found}
            self._sink.add({"step": step, "observations": {"replicas": replicas}})
        ranks.drifted = bool(found)

    def _gather(self, topic: Hashable, own: T) -> list[T]:
        """Of a choice, rank 0's counts. Clocks differ, and so would the budgets."""
        if self.ranks.link is None or self.ranks.is_silent:
            return [own]
        try:
            return self.ranks.gather(topic, lambda: own)
        except Skip as skip:
            self._warn_of_going_alone(str(skip))
            return [own]

    def _warn_of_going_alone(self, obstacle: str) -> None:
        self._sink.warn(
            "alone",
            f"Cockpit measures this rank's batch alone, and marks its values as partial: "
            f"{obstacle}. If that is what you want, pass distributed=False.",
        )
