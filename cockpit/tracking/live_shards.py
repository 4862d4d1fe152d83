"""What a rank may ask the others of a sharded model as it stands, at the end of a step.

Every rank sends a message there before its update, so one can ask without the others knowing.
"""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from cockpit.capture import fsdp
from cockpit.capture.gathered import on_demand
from cockpit.capture.parameters import TrackedParameters, lasting_parameters, local_part, part_count
from cockpit.capture.shards import Division, Shards, fits_on_a_rank
from cockpit.errors import Skip
from cockpit.ranks import Ranks, Transfer
from cockpit.vectors import floats, squared_norms

_WEIGHTS, _SQUARES = "live weights", "live squares"


class LiveShards:
    """Attributes:
    gradient_squares: Gives those of the vitals, whose mean over the ranks is the whole's.
    is_in_reach: The model is sharded by FSDP2 alone, over ranks that are connected.
    """

    def __init__(self, ranks: Ranks, model: nn.Module, parameters: TrackedParameters) -> None:
        self.gradient_squares: Callable[[], Mapping[Tensor, Any]] = dict
        self._ranks, self._model, self._tracked = ranks, model, parameters
        self._known: object = None
        self._parameters: list[Tensor] = []
        self._shards: Shards | None = None
        self._wholes: Any = None
        self._table = torch.empty(0)
        ranks.shared[_SQUARES] = self

    @property
    def is_in_reach(self) -> bool:
        return self._shards is not None and not self._ranks.partial

    @property
    def fits(self) -> bool:
        return self._shards is not None and fits_on_a_rank(self._shards.division)

    def refresh(self) -> None:
        """At the start of each step."""
        if not self._tracked.sharded or self._known is self._tracked.trainable:
            return
        self._known, self._holders = self._tracked.trainable, fsdp.holders(self._model)
        self._parameters = list(lasting_parameters(self._model).values())
        division = Division(self._parameters, self._model, self._ranks)
        try:
            division.require_cuts()
            self._shards = Shards.of(division, map(local_part, self._parameters), _WEIGHTS)
        except Skip:
            self._shards = None

    def stand_ins(self, own: Mapping[int, Tensor]) -> dict[int, Tensor]:
        """Whole weights by the id of each parameter, but for those that the caller has."""
        assert self._shards is not None
        if self._wholes is None:
            self._wholes = self._shards.all_whole() if self.fits else on_demand(self._shards)
        found = dict(own)
        for parameter, whole in zip(self._parameters, self._wholes, strict=True):
            held = self._holders.get(parameter)
            weight = own.get(id(parameter))
            if weight is None:
                weight = nn.Parameter(fsdp.as_computed(held, whole), parameter.requires_grad)
            found |= dict.fromkeys(map(id, fsdp.forms_of(held) if held else [parameter]), weight)
        return found

    def release(self) -> None:
        self._wholes = None
        if self._shards is not None:
            self._shards.release()

    def squares(self) -> tuple[dict[Tensor, float], dict[Tensor, float]]:
        """The squared norms of the whole gradients, as far as there are any, and of the weights."""
        self._ranks.request(_SQUARES, None)
        rows = list(zip(self._parameters, self._table.mean(0).T.tolist(), strict=True))
        return {p: row[1] for p, row in rows if row[0]}, {p: row[2] for p, row in rows}

    def transfer(self, wish: None, askers: list[int]) -> Transfer:
        parameters, rank, squares = self._parameters, self._ranks.rank, self.gradient_squares()
        weights = floats(squared_norms(list(map(local_part, parameters))))
        rows = [
            [parameter in squares for parameter in parameters],
            floats(squares.get(parameter, 0.0) for parameter in parameters),
            [square * part_count(p) for square, p in zip(weights, parameters, strict=True)],
        ]
        own = torch.tensor(rows, dtype=torch.float64, device="cpu")
        self._table = own.repeat(self._ranks.size if rank in askers else 0, 1, 1)
        receives = [(other, part) for other, part in enumerate(self._table) if other != rank]
        return Transfer([(asker, own) for asker in askers if asker != rank], receives, lambda: None)
