"""The life of a step as diagnosis sees it. Most steps give their loss and nothing else."""

import math
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from cockpit.checks.monitor.evaluations import Evaluations
from cockpit.checks.monitor.following import Follower
from cockpit.checks.monitor.forward import ForwardWatcher, Pass
from cockpit.checks.monitor.guard import Guard
from cockpit.checks.monitor.incidents import Incidents, risky_operations
from cockpit.checks.monitor.looks import Looks, Observations, all_finite, steps_to_next_look
from cockpit.checks.monitor.losses import LossTrace
from cockpit.checks.monitor.modes import Modes
from cockpit.checks.monitor.rows import Rows, version_of
from cockpit.checks.monitor.step_graph import StepGraph
from cockpit.checks.monitor.subject import is_sharded, unwrapped


class Observer:
    """Listens to the forward and backward passes, and writes observations.

    Args:
        model: With or without wrappers.
        write: Takes a step and its observations.
        guard: Runs all work but the few lines of an ordinary step.
        losses: Where each step's loss goes.
        log_path: The first NaN is saved beside it.

    Attributes:
        step: The number of the present step, or -1.
        steps: How many there have been.
    """

    def __init__(
        self,
        model: nn.Module,
        write: Callable[[int, Observations], None],
        guard: Guard,
        losses: LossTrace,
        log_path: Path | None,
    ) -> None:
        self.optimizer: Any = None
        self.step, self.steps, self.may_be_compiled = -1, 0, True
        self._write_record, self._guard, self._losses = write, guard, losses
        sharded = is_sharded(unwrapped(model))
        self._watcher = ForwardWatcher(model, self._training_pass, self._evaluation_pass)
        self._modes, self.rows = Modes(self._watcher.model, not sharded), Rows()
        self._evaluations = Evaluations(self._watcher, self._modes, self.rows, guard)
        self._looks = Looks(self._watcher, self._modes, sharded, guard)
        self._follower = Follower(guard)
        self.incidents = Incidents(self._watcher.model, not sharded, log_path)
        self._next_look = self._passes = 0
        self._second_looks = 4
        self._is_open = self._looking = False
        self._found: Observations = {}
        self._sentinel: nn.Parameter | None = None

    def enter(self, step: int) -> None:
        if step == self.step and self._is_open:
            return
        # The forward pass has run already, so it is too late to change that decision.
        looking = self._watcher.armed
        if self._is_open:
            self.end_step()
        if self._evaluations.pending:
            self.end_evaluation(step, scored=False)
        if step > self.step:
            self.step, self._passes = step, 0
            self._is_open, self._looking = True, looking

    def end_step(self) -> None:
        if not self._is_open:
            return
        self._is_open = False
        self.steps += 1
        if self._looking and self._passes:
            self._looking = False
            size = sum(p.numel() for p in self._watcher.model.parameters() if not is_lazy(p))
            self._next_look = self.steps - 1 + steps_to_next_look(self.steps - 1, size)
            self._guard("gradients", self._end_look)
            if "in_eval" in self._found or "cut_off" in self._found:
                self._look_again()
            self.flush()
        self._watcher.armed = self.steps >= self._next_look

    def before_backward(self, roots: Sequence[Tensor]) -> None:
        is_first = self._is_open and not self._passes
        begins_look = is_first and self._looking
        if self._follower.trail is not None:
            ended = self._guard("update", lambda: self._follower.next_pass(is_first, begins_look))
            if ended is not None:
                self._write(*ended)
                if ended[1]["update"]["survived"] or ended[1]["update"]["discarded"]:
                    self._look_again()
        graph = self._guard("graph", lambda: self._begin_look(roots)) if begins_look else None
        if is_first:
            self.rows.batches += 1
        try:
            if len(roots) == 1 and self._losses.scale is None and roots[0].is_cpu:
                loss: Any = roots[0].item()
            else:
                loss = self._losses.read(roots, now=self._looking)
        except Exception:
            loss = None  # such as several losses in one tensor, or an edge in place of a tensor
        if is_first and len(self.rows.held) < self.rows.room:
            self._keep_batch()
        if loss is not None and self._is_open and not isinstance(loss, complex):
            self._losses.add(self.step, loss, self.optimizer)
        if isinstance(loss, float) and not math.isfinite(loss) and not self.incidents.met_nan:
            self._guard("NaN", lambda: self._meet_nan("loss", graph or self._graph(roots)))

    def after_backward(self) -> None:
        self._passes += 1
        if self._follower.trail is not None:
            self._guard("update", self._follower.trail.after_backward)
        if self._looking and self._passes == 1:
            self._found |= self._guard("gradients", self._read_gradients) or {}
        gradient = None if self._sentinel is None else self._sentinel.grad
        # The cheapest test for NaN that there is.
        if gradient is not None and not gradient.is_sparse and not gradient.equal(gradient):
            self._meet_bad_gradient()
        self._watcher.let_go()

    def backward_failed(self, error: RuntimeError) -> None:
        passes = self._watcher.passes
        found = self._guard("error", lambda: self.incidents.failure(error, passes)) or {}
        self._watcher.let_go()
        self._follower.drop()
        self._losses.withdraw(self.step)
        self._write(self.step, found)

    def name_passes(self, named: tuple[int, str] | None) -> tuple[int, str] | None:
        """Set the step and phase of the passes to come, and return the earlier ones."""
        earlier, self._evaluations.named = self._evaluations.named, named
        self._watcher.evaluating = named is not None
        return earlier

    def end_evaluation(self, step: int, scored: bool) -> None:
        for record in self._guard("evaluation", lambda: self._evaluations.take(step, scored)) or ():
            self._write(*record)
        if self.rows.changed:
            self._guard("batches", self.rows.hash_held)
            self._write(
                max(self.step, self.rows.evaluated_at),
                self._guard("batches", self.rows.overlap) or {},
            )

    def flush(self) -> None:
        """Write what has gathered since the last look."""
        found, self._found = self._found, {}
        found["losses"] = self._guard("losses", self._losses.take)
        self._guard("batches", self.rows.hash_held)
        found |= self._guard("batches", self.rows.overlap) or {}
        found["unobserved"], self._guard.failures = self._guard.failures or None, {}
        self._write(self.step, found)

    def state_dict(self) -> dict[str, Any]:
        part = self._watcher.first_part
        names = (name for name, module in self._watcher.model.named_modules() if module is part)
        return {
            "steps": self.steps,
            "rows": self.rows.state_dict(),
            "first_part": next(names, None),
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Continue from a checkpoint, with a look."""
        self.rows.load_state_dict(state["rows"])
        self._watcher.first_part = dict(self._watcher.model.named_modules()).get(
            state["first_part"]
        )
        self.step, self.steps, self._next_look = -1, state["steps"], 0
        self._is_open = self._looking = self.incidents.met_nan = False
        self._watcher.armed, self._found = True, {}
        self._losses.forget()
        self._follower.forget()
        self._looks.start_again()

    def close(self) -> None:
        self._watcher.close()
        self._follower.forget()
        self.rows.held.clear()
        self._looks.tensors = self._sentinel = None

    def _write(self, step: int, found: Observations) -> None:
        if found := {key: value for key, value in found.items() if value is not None}:
            self._write_record(max(step, 0), found)

    def _look_again(self) -> None:
        """The rules want to see a fault more than once, and the next look may be far off."""
        if self._second_looks and self._next_look > self.steps + 1:
            self._second_looks, self._next_look = self._second_looks - 1, 0

    def _graph(self, roots: Sequence[Tensor]) -> StepGraph:
        return StepGraph(roots, self._watcher.take_results)

    def _keep_batch(self) -> None:
        latest = self._watcher.latest
        if latest is None and (call := self._watcher.batch_pass()) is not None:
            latest = call.args, call.kwargs, call.random
        if latest is not None:
            args, kwargs, _ = latest
            first = args[0] if args else next(iter(kwargs.values()), None)
            self.rows.held.append((args, kwargs, first, version_of(first)))

    def _begin_look(self, roots: Sequence[Tensor]) -> StepGraph:
        self._watcher.find_devices()
        self._losses.find_scale(roots)
        graph = self._graph(roots)
        self.may_be_compiled = graph.compiled or self._watcher.usual is None
        self.incidents.risky = risky_operations(graph)
        self._found = self._looks.before_backward(graph, self.optimizer)
        if (tensors := self._looks.tensors) is not None:
            self._follower.begin(self.step, tensors, self.optimizer)
            sentinel = tensors.sentinel()
            may_read = sentinel is not None and (sentinel.is_cpu or self._losses.waits)
            self._sentinel = sentinel if may_read and not self._tolerates_overflow else None
        return graph

    @property
    def _tolerates_overflow(self) -> bool:
        """A GradScaler skips such steps, until its scale has fallen to no avail."""
        return self._losses.scale is not None and self._losses.scale > 1

    def _read_gradients(self) -> Observations:
        found = self._looks.after_backward(self._losses.scale or 1.0)
        if not all_finite(found.get("gradient_norms", [])):
            self._meet_bad_gradient()
        return found

    def _meet_bad_gradient(self) -> None:
        self._follower.drop()
        if not (self._tolerates_overflow or self.incidents.met_nan):
            self._guard("NaN", lambda: self._meet_nan("gradient", None))

    def _meet_nan(self, what: str, graph: StepGraph | None) -> None:
        passes = (graph and graph.passes()) or self._watcher.passes
        record = self.incidents.non_finite(self.step, what, passes, graph)
        self._write(self.step, {"non_finite": record})

    def _end_look(self) -> None:
        self._found |= self._follower.complete_gradient()
        self._found["loss_scale"] = self._losses.scale
        self._modes.refresh()

    def _training_pass(self, call: Pass) -> None:
        self._guard("modes", lambda: self._modes.note_training_pass(call))

    def _evaluation_pass(self, call: Pass, is_over: bool) -> None:
        evaluations = self._evaluations
        self._guard(
            "evaluation", lambda: (evaluations.after if is_over else evaluations.before)(call)
        )
