"""Keep a trail going from one look to the update that ends it."""

from typing import Any

from cockpit.checks.monitor.looks import Attempt, Observations
from cockpit.checks.monitor.tensors import Tensors
from cockpit.checks.monitor.updates import OptimizerHooks, Trail


class Follower:
    """`trail` is None on an ordinary step."""

    def __init__(self, attempt: Attempt) -> None:
        self.trail: Trail | None = None
        self._attempt = attempt
        self._earlier: Trail | None = None
        self._hooks: OptimizerHooks | None = None

    def begin(self, step: int, tensors: Tensors, optimizer: Any) -> None:
        self.trail = Trail(step, tensors)
        self._hooks = OptimizerHooks(optimizer, self._before_step, self._after_step)

    def complete_gradient(self) -> Observations:
        """At the end of the look."""
        if self.trail is None:
            return {}
        self.trail.keep_gradients()
        earlier, self._earlier = self._earlier, self.trail
        return {} if earlier is None else self.trail.compared_with(earlier)

    def next_pass(self, in_a_new_step: bool, must_end: bool) -> tuple[int, Observations] | None:
        """The record of the trail, if it ends here."""
        trail = self.trail
        if trail is None or not (trail.has_ended(in_a_new_step) or must_end):
            return None
        sees_optimizer = bool(self._hooks)
        self.drop()
        return trail.step, trail.result(sees_optimizer)

    def drop(self) -> None:
        if self._hooks is not None:
            self._hooks.remove()
        self.trail = self._hooks = None

    def forget(self) -> None:
        self.drop()
        self._earlier = None

    def _before_step(self, _optimizer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        # With a closure, the backward pass is yet to come.
        if self.trail is not None and not any(map(callable, (*args[1:], *kwargs.values()))):
            self._attempt("update", self.trail.before_optimizer_step)

    def _after_step(self, *_: Any) -> None:
        if self.trail is not None:
            self._attempt("update", self.trail.after_optimizer_step)
