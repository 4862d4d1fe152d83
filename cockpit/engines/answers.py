"""Answer the needs of one step, each once."""

import math
import zlib
from collections.abc import Hashable, Iterable
from contextlib import nullcontext
from dataclasses import dataclass
from functools import cached_property, partial
from operator import or_
from typing import Any, ClassVar

import torch

from cockpit import limits
from cockpit.arguments import one_of
from cockpit.capture.step import CapturedStep, CaptureNeeds
from cockpit.engines.blocks import Piece
from cockpit.engines.notes import Answer
from cockpit.engines.planner import EngineChoice, Planner, release_large_observations
from cockpit.engines.samples import Samples
from cockpit.errors import OutOfTime, Skip, exhaustion, without_frames
from cockpit.memory import release_free_memory
from cockpit.meter import SAMPLES, Meter
from cockpit.vectors import Vector

ENGINES = ("auto", "backpack", "layers", "autograd")
CURVATURES = ("auto", "diag_h", "diag_ggn_exact", "diag_ggn_mc", "hutchinson")
PER_SAMPLE = CaptureNeeds(replay=True, sample_gradients=True)


@dataclass(frozen=True)
class Need:
    """Equal to any other of its class. One that has arguments is a frozen dataclass again."""

    wants: ClassVar[CaptureNeeds] = CaptureNeeds()
    # Whether it is skipped once the loss or the gradient is NaN or infinite.
    finite_only: ClassVar[bool] = True
    # Where only some models have an answer: a function from a graph's nodes to whether it may.
    applies_to: ClassVar[Any] = None

    @property
    def account(self) -> Hashable:
        """Under which name a budget books the time that the answer takes."""
        return type(self).__name__

    def answer(self, answers: "Answers") -> Answer:
        raise NotImplementedError


class Statistic(Need):
    """A reduction of the per-sample gradients. All that a step needs share one sweep."""

    wants = PER_SAMPLE
    account: ClassVar[Hashable] = SAMPLES
    # Whether it calls `squares` or `peak`, which most factors cannot give.
    needs_rows: ClassVar[bool] = False
    # Whether it needs more of a block than `project`.
    needs_pieces: ClassVar[bool] = True

    def start(self, answers: "Answers") -> Any:
        """The state before any sample."""
        raise NotImplementedError

    def add(self, state: Any, position: int, rows: slice, piece: Piece) -> None:
        """Take in some samples' shares of one parameter's gradient."""
        raise NotImplementedError

    def send(self, state: Any) -> Any:
        """The state for `finish`. What it puts in a `Reading` takes one wait with the others'."""
        return state

    def finish(self, state: Any, answers: "Answers") -> Answer:
        """The answer. gₙ is a share times `answers.samples.factor`."""
        raise NotImplementedError


class Engines:
    """The user's choices, and what the engines keep from step to step."""

    def __init__(self, engine: str, curvature: str) -> None:
        self.engine = one_of(engine, "engine", ENGINES)
        self.curvature = one_of(curvature, "curvature", CURVATURES)
        self.meter = Meter()
        self.planner = Planner(engine, self.meter)
        # Who served the curvature needs, and each parameter by name, when last asked.
        self.services: dict[str, EngineChoice] = {}
        self.parameter_services: dict[str, EngineChoice] = {}
        # The last self-check was abandoned at its deadline.
        self.is_check_too_long = False
        # The last step whose samples were told apart, and how many this rank had.
        self.counted: tuple[int, int] | None = None


class Answers:
    def __init__(self, step: CapturedStep, engines: Engines) -> None:
        self.step, self.engines, self.ranks = step, engines, step.ranks
        self._answers: dict[Need, Answer | Exception] = {}
        self._samples: Samples | Exception | None = None
        self._gradient: Vector | None = None
        self._rested = False

    @cached_property
    def loss(self) -> float:
        """The mean over the ranks, which is what averaging their gradients trains."""
        return sum(self.ranks.gather("loss", self._own_loss)) / self.ranks.size

    @property
    def gradient(self) -> Vector:
        loss = self.loss
        if self._rested:
            raise Skip("a step's gradient is not kept until the update; read it at the step itself")
        if self._gradient is None:
            self._gradient = self.step.take_gradient()
        overflowed = not math.isfinite(self._gradient.squared_norm) and math.isfinite(loss)
        if overflowed and self.step.scaler_in_use:
            raise Skip(
                "the scaled gradient overflowed, so GradScaler skips the step", expected=True
            )
        return self._gradient

    @property
    def samples(self) -> Samples:
        if self._samples is None:
            try:
                gather = partial(Samples, self.step, self.engines.planner)
                self._samples = self.ranks.section("samples", gather)
                self.engines.parameter_services = self._samples.services()
                self.engines.counted = self.step.number, self._samples.own_count
            except Exception as error:
                self._samples = self._lasting(error)
            self.engines.is_check_too_long = isinstance(self._samples, OutOfTime)
        if isinstance(self._samples, Exception):
            raise self._samples
        return self._samples

    def seed(self, purpose: str) -> int:
        """The same for a step however often, and after whatever, it is run."""
        return zlib.crc32(f"{purpose} {self.step.number}".encode())

    def generator(self, purpose: str) -> torch.Generator:
        return torch.Generator().manual_seed(self.seed(purpose))

    def __getitem__(self, need: Need) -> Answer:
        self.prepare([need])
        if need not in self._answers:
            try:
                if need.finite_only and self._fault is not None:
                    raise self._fault
                with self.engines.meter(need.account):
                    work = partial(self._answer, need)
                    self._answers[need] = self.ranks.section(type(need).__name__, work)
            except Exception as error:
                self._answers[need] = self._lasting(error)
                if isinstance(error, Skip):
                    without_frames(error)
        found = self._answers[need]
        if isinstance(found, Exception):
            raise found
        return found

    def prepare(self, needs: Iterable[Need]) -> None:
        """Take all the statistics among these in one sweep. A failure is raised on reading."""
        open_needs = dict.fromkeys(need for need in needs if need not in self._answers)
        statistics = [need for need in open_needs if isinstance(need, Statistic)]
        if statistics:
            try:
                if self._fault is not None:
                    raise self._fault
                self.ranks.section("sweep", partial(self._sweep, statistics))
            except Exception as error:
                self._answers |= dict.fromkeys(statistics, self._lasting(error))

    def rest(self) -> None:
        """Keep only what a later projection on the update needs."""
        # Reading `_fault` also settles it while the gradient is still here.
        fault = self._fault if self.step.wanted.replay else None
        for kept in (*self._answers.values(), self._samples, fault):
            if isinstance(kept, Skip):
                without_frames(kept)
        self._answers.clear()
        self._gradient, self._rested = None, True
        release_large_observations(self.step)
        self.step.release()
        release_free_memory(self.step.weights)

    def _lasting(self, error: Exception) -> Exception:
        """The error, if it is the answer. If the other ranks just did not join in, it is raised."""
        if self.ranks.is_silent:
            raise error
        # Its frames hold the memory that has just run out.
        return without_frames(error) if exhaustion(error) else error

    def _answer(self, need: Need) -> Answer:
        if need.wants.replay:
            limits.check()
        value, note = need.answer(self)
        return Answer(value, self.ranks.merge("note", note, or_))

    def _sweep(self, statistics: list[Statistic]) -> None:
        samples, meter = self.samples, self.engines.meter
        dear = {statistic: statistic.account != SAMPLES for statistic in statistics}
        states = {statistic: statistic.start(self) for statistic in statistics}
        uses = math.inf if any(s.needs_rows for s in statistics) else len(statistics) - 1
        only_projections = not any(statistic.needs_pieces for statistic in statistics)
        for position, rows, block in samples.blocks():
            pieces = [(slice(0, block.count), block)] if only_projections else block.pieces(uses)
            for part, piece in pieces:
                limits.check()
                where = slice(rows.start + part.start, rows.start + part.stop)
                for statistic, state in states.items():
                    with meter(statistic.account) if dear[statistic] else nullcontext():
                        statistic.add(state, position, where, piece)  # type: ignore[arg-type]
            block = pieces = piece = None  # type: ignore[assignment]  # gone before the next replay
        states = {statistic: statistic.send(state) for statistic, state in states.items()}
        shared_note = self.ranks.merge("note", samples.note, or_)
        for statistic, state in states.items():
            try:
                value, note = statistic.finish(state, self)
                self._answers[statistic] = Answer(value, note | shared_note)
            except Skip as skip:
                self._answers[statistic] = self._lasting(skip)

    def _own_loss(self) -> float:
        if self.step.problem is not None:
            raise self.step.problem
        if not self.step.batches:
            raise Skip(
                "no backward pass ran inside `with cockpit(step):`; it sees `backward`, not `grad`"
            )
        return sum(batch.loss for batch in self.step.batches)

    @cached_property
    def _fault(self) -> Exception | None:
        try:
            if not math.isfinite(self.loss):
                return Skip("the loss is not finite")
            if not math.isfinite(self.gradient.squared_norm):
                return Skip("the gradient is not finite")
        except Exception as error:
            return self._lasting(error)
        return None
