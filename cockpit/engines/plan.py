"""What the self-check found out about one kind of graph."""

from dataclasses import dataclass, field
from typing import NamedTuple

from cockpit.capture.calls import Output
from cockpit.capture.micro_batch import MicroBatch
from cockpit.engines.layers.sites import SitePlan
from cockpit.engines.layout import Layout


class EngineChoice(NamedTuple):
    """Which engine serves something, and why."""

    engine: str
    reason: str


@dataclass
class Plan:
    # Which entry of `size_candidates` is the batch size. None if the loss has no samples.
    size_source: int | None
    time_first: bool = False
    operations: tuple[str, ...] = ()
    row_layouts: list[Layout] = field(default_factory=list)
    norms: dict[int, Layout] = field(default_factory=dict)
    sites: list[SitePlan] = field(default_factory=list)
    services: dict[int, EngineChoice] = field(default_factory=dict)
    coupled: bool = False
    # Nothing in the model tells its samples from its positions.
    guessed: bool = False
    has_penalty: bool = False
    # Some rule or engine calls on the graph after the backward pass.
    needs_live_graph: bool = True
    # It holds for the batch that was checked, and the next one needs a check of its own.
    provisional: bool = False
    # The size of that batch, if only a replay could tell it.
    replayed_size: int | None = None
    # Why BackPACK cannot give the diagonal for graphs like this.
    no_diagonal: str | None = None

    @property
    def observable(self) -> bool:
        """Whether the user's own backward pass gives all that is needed."""
        return not (self.needs_live_graph or self.has_penalty or self.provisional)

    def batch_size(self, batch: MicroBatch) -> int:
        if self.replayed_size is not None:
            return self.replayed_size
        return 0 if self.size_source is None else size_candidates(batch)[self.size_source]

    def served_by(self, engine: str) -> list[int]:
        return [position for position, service in self.services.items() if service.engine == engine]


def size_candidates(batch: MicroBatch) -> list[int]:
    """Lengths that may be the batch size, the most likely first. Zero marks one that is absent."""
    first, *others = batch.input_shapes or [()]
    outputs = [row.shape for row in batch.rows if isinstance(row, Output)]
    return [
        batch.stated_size or 0,
        *(*first, 0, 0)[:2],
        *(shape[0] for shape in (*others, *outputs) if shape),
    ]


def plan_key(batch: MicroBatch) -> tuple[object, ...]:
    """Batches share a plan if their graphs are alike, and the same lengths happen to be equal."""
    sizes = size_candidates(batch)
    coincidences = tuple((sizes.index(size), min(size, 2)) for size in sizes)
    lengths = [n for row in batch.rows if isinstance(row, Output) for n in row.shape[:2]]
    fits = tuple(n == size or n == sizes[1] * sizes[2] for n in lengths for size in sizes[:3])
    return batch.signature, coincidences, fits
