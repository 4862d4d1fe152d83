"""One model's steps, told from its backward passes and its updates."""

import weakref
from collections import deque
from collections.abc import Callable
from typing import Any

from torch.optim import Optimizer

from cockpit.capture.backward import Backward
from cockpit.capture.parameters import lasting_parameters
from cockpit.capture.wrappers import learning_rates, parameters_of
from cockpit.integrations.session import Session
from cockpit.integrations.watch.discovery import Trainee
from cockpit.log.vitals import as_records, rate_key
from cockpit.meter import FIXED
from cockpit.vectors import floats

Site = int
"""Where a backward pass comes from: a hash of the lines that led to it, and the last layer."""

# After so many passes whose gradient was cleared unused, no update is waited for any more.
_MOST_DISCARDED = 32
_STEPS_REMEMBERED, _STEPS_PER_EVALUATION = 20, 20


class Run:
    """Numbers the steps, and foresees which pass is a step's last.

    Attributes:
        weights: Those that it trains.
        optimizers: They are held weakly, since their end shows that the program is done with them.
        stepped: Those of them that have stepped since the last pass.
        has_trained: An update was seen.
        is_by_hand: It has never had an optimizer.
    """

    def __init__(self, trainee: Trainee, session: Session, number: int, is_late: bool) -> None:
        self.session, self.number, self.name = session, number, trainee.name
        self._tracker = session.current._tracker
        self._tracker.recorder.is_late, self._tracker.is_guided = is_late, False
        self.meter, self.is_sharded = self._tracker.meter, self._tracker.parameters.sharded
        self.weights = set(trainee.selection or lasting_parameters(trainee.model).values())
        self.optimizers = weakref.WeakKeyDictionary[Optimizer, None]()
        self.optimizers.update(dict.fromkeys(trainee.optimizers))
        self._tracker.optimizers = self.optimizers
        self._held = [list(parameters_of([each])) for each in trainee.optimizers]
        self.stepped = weakref.WeakSet[Optimizer]()
        self.passes, self.has_trained, self.is_by_hand = 0, False, not trainee.optimizers
        self._sees_updates = self._in_a_closure = False
        # The sites of this step's passes, and of those in the steps before.
        self._sites: list[Site] = []
        self._earlier: deque[tuple[Site, int]] = deque(maxlen=_STEPS_REMEMBERED)
        self._counts = dict[Site, int]()
        # Sites whose gradient was applied, whose gradient is cleared unused, and those in doubt.
        self._applied, self._unused, self._doubted = set[Site](), set[Site](), set[Site]()
        self._evaluated, self._evaluated_at, self._was_evaluated = 0, number, False

    def takes(self, site: Site, is_shared: bool) -> bool:
        """Whether the pass is this model's own, and does not just go through it.

        That is doubted where it reaches another model too, and this one trains on other passes.
        """
        if site in self._applied:
            return True
        if is_shared and self.has_trained and site not in self._unused:
            self._doubted.add(site)
            return False
        return site not in self._unused

    def was_called(self) -> bool:
        return self._tracker.recorder.saw_model

    def is_cleared(self) -> bool:
        return self._tracker.is_cleared(self.weights)

    def backward(self, site: Site, run: Callable[[], Any], roots: Any, *others: Any) -> Any:
        with self.meter(FIXED):
            if self._doubted:
                (self._unused if self.is_cleared() else self._applied).update(self._doubted)
                self._doubted.clear()
            if self._is_over(site, roots):
                self._next_step()
            self._note_evaluation()
            self.passes += 1
            self._counts[site] = self._counts.get(site, 0) + 1
            block = self.session.block(self.number, self._is_last(site))
        with block:
            result = self._tracker.backward(run, roots, *others)
        assert self._tracker.step is not None
        if self._tracker.step.role == "replaces" and self._sites:
            self._unused |= set(self._sites) - self._applied - {site}
            self._sites = []
        self._sites.append(site)
        return result

    def before_update(self, optimizer: Optimizer, has_closure: bool) -> None:
        if optimizer not in self.optimizers:
            self._change_to(optimizer)
        if has_closure and self.stepped:
            self._next_step()
        self._in_a_closure |= has_closure
        if not (has_closure or self._sites):
            # Its passes were taken for another model's.
            self._applied |= self._doubted
            self._doubted, self._unused = set(), set()
        elif not has_closure:
            self._end_step()

    def after_update(self, optimizer: Optimizer) -> None:
        self._in_a_closure = False
        if self._sites:
            self._end_step()
            self.stepped.add(optimizer)
            self._applied.update(self._sites)
            self.has_trained = self._sees_updates = True

    def has_two_models(self) -> bool:
        """Whether the first pass reached an optimizer's weights, only to be cleared unused."""
        if self._earlier or not self.stepped:
            return False
        applied = set(parameters_of(self.stepped))
        return any(
            applied.isdisjoint(held) and self._tracker.is_cleared(held) for held in self._held
        )

    def take_over(self, wider: "Run") -> None:
        """The first step of a run that had this model in it, and another."""
        self._applied, self.has_trained, self._sees_updates = wider._applied, True, True
        own, theirs = self._tracker.parameters, wider._tracker.parameters
        names, start = theirs.trainable, theirs.state_dict()
        if not own.state_dict():  # from a checkpoint
            kept = {n: start[names[p]] for p, n in own.trainable.items() if names.get(p) in start}
            own.load_state_dict(kept)
            own.from_the_start = theirs.from_the_start
        both = wider.session.current
        self.session.current._measurement.rewind(None)
        self._tracker.sink.begin(wider.number)
        squares = floats([both._vitals.squares.get(p, 0.0) for p in own.trainable])
        scale = wider._tracker.sink.log.observations.get(wider.number, {}).get("loss_scale") or 1
        row = {
            rate_key(i): rate and float(rate)
            for i, rate in enumerate(learning_rates(*self.optimizers))
        }
        row |= {
            "loss": both.history.vitals["loss"].values[-1],
            "grad_norm": sum(squares) ** 0.5 / scale,
        }
        self._tracker.sink.add(*as_records({wider.number: row}))

    def finish(self) -> None:
        """Go on to the step that would come next."""
        has_moved = bool(self._sites) and self._tracker.has_moved()
        self.has_trained |= has_moved
        if self.stepped or has_moved:
            self._next_step()
        self._note_evaluation(final=True)

    def _is_over(self, site: Site, roots: Any) -> bool:
        if self._in_a_closure or not self._sites:
            return False
        if self.stepped:
            return True
        comes_again = site in self._sites or self.is_by_hand
        # By hand, or by an optimizer that shows no step, as when that is compiled.
        if comes_again and not self._sees_updates and self._tracker.has_moved():
            self._applied.update(self._sites)
            self.has_trained = True
            return True
        if not (comes_again and self._tracker.was_cleared()) or self.is_by_hand:
            return False
        # A GradScaler has skipped the update, or the program has forgotten it.
        is_scaled = Backward(roots, (), None).scale is not None
        return is_scaled or site in self._applied or self.passes >= _MOST_DISCARDED

    def _is_last(self, site: Site) -> bool:
        """If it is not foreseen, the step ends at its update all the same, with more to replay."""
        counts = [count for last, count in set(self._earlier) if last == site]
        return bool(counts) and self._earlier[-1][0] == site and self._counts[site] >= max(counts)

    def _end_step(self) -> None:
        if (step := self._tracker.step) is not None and not step.has_ended:
            with self.session.block(self.number, last=True):
                pass

    def _next_step(self) -> None:
        if self._sites:
            self._earlier.append((self._sites[-1], self._counts[self._sites[-1]]))
        self.number, self._sites, self._counts = self.number + 1, [], {}
        self.stepped.clear()

    def _change_to(self, optimizer: Optimizer) -> None:
        """It takes the place of those with the same weights, unless it only wraps one."""
        if all(optimizer.param_groups is not known.param_groups for known in self.optimizers):
            held = set(parameters_of([optimizer]))
            for known in [o for o in self.optimizers if not held.isdisjoint(parameters_of([o]))]:
                del self.optimizers[known]
            self.optimizers[optimizer], self.is_by_hand = None, False

    def _note_evaluation(self, final: bool = False) -> None:
        """Where some follow every step, a record sums up those of several."""
        calls = self._tracker.recorder.calls_in_eval_mode
        if not (calls or self._evaluated or self._was_evaluated):
            return
        self._evaluated += max(calls.values(), default=0)
        is_due = self.number - self._evaluated_at >= _STEPS_PER_EVALUATION
        if self._evaluated and (final or is_due or not (calls and self._was_evaluated)):
            data = {"phase": "unnamed", "loader": 0, "batches": self._evaluated}
            self.session.current.event(self.number, "evaluation", **data)
            self._evaluated, self._evaluated_at = 0, self.number
        self._was_evaluated = bool(calls)
        calls.clear()
