"""What ranks tell each other without a message of its own: it goes with a step's last one."""

from typing import Any

from cockpit.ranks import Ranks

Letter = tuple[str, Any]


class Mail:
    """Every rank gets every letter, also its own. In a single process that is at once."""

    def __init__(self, ranks: Ranks) -> None:
        self.ranks = ranks
        self._unsent: list[Letter] = []
        self._received: dict[str, list[tuple[int, Any]]] = {}

    def post(self, topic: str, content: Any) -> None:
        self._unsent.append((topic, content))
        if self.ranks.link is None:
            self.deliver([self.take_unsent()])

    def take_unsent(self) -> list[Letter]:
        letters, self._unsent = self._unsent, []
        return letters

    def deliver(self, by_rank: list[list[Letter]]) -> None:
        """A single list is this rank's own."""
        first = self.ranks.rank if len(by_rank) == 1 else 0
        for rank, letters in enumerate(by_rank, first):
            for topic, content in letters:
                self._received.setdefault(topic, []).append((rank, content))

    def collect(self, topic: str) -> list[tuple[int, Any]]:
        """Each with the rank that posted it."""
        return self._received.pop(topic, [])
