"""Run a micro-batch again, and trust the result only if it is what the user computed."""

import copy
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import cached_property, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.autograd.graph import GradientEdge

from cockpit import limits
from cockpit.capture.backward_code import hooks_sandboxed
from cockpit.capture.calls import Call, Output, autocast
from cockpit.capture.differences import by_differences
from cockpit.capture.fsdp import is_fsdp
from cockpit.capture.graph import (
    OR_A_CLOSURE,
    Edge,
    Leaves,
    Node,
    anchor,
    edge_of,
    leading_to,
    walk,
)
from cockpit.capture.groups import RowSource
from cockpit.capture.micro_batch import MicroBatch
from cockpit.capture.objective import OpaqueCode, Source, Weight
from cockpit.capture.precision import differing_sketches, sketch, tolerance
from cockpit.capture.reachable import FORWARD_HOOKS
from cockpit.capture.reader import find_rows
from cockpit.capture.recompute import in_slices
from cockpit.capture.sandbox import Sandbox, around_modules, is_the_users
from cockpit.capture.segments import Segment, is_worth_it
from cockpit.capture.snapshot import Snapshot
from cockpit.capture.step import CapturedStep
from cockpit.capture.streaming import Digest, digested, hollow
from cockpit.capture.trees import lengths_in, map_tensors, tensors_in
from cockpit.capture.unfused import unfused_attention
from cockpit.capture.wrappers import unwrap
from cockpit.errors import Skip, raise_if_exhausted, reason_of, without_frames
from cockpit.memory import release_free_memory
from cockpit.threads import patched, replaced
from cockpit.vectors import floats


@contextmanager
def _running(second_order: bool, differenced: Collection[type], sandbox: Sandbox) -> Iterator[None]:
    with sandbox, hooks_sandboxed(), ExitStack() as stack:
        if second_order:
            stack.enter_context(in_slices())
            stack.enter_context(by_differences(differenced))
            if sandbox.alone:
                stack.enter_context(unfused_attention(sandbox))
        yield


class Row(NamedTuple):
    """A tensor in which the loss splits into samples, and its shape as the user sees it."""

    edge: Edge
    shape: tuple[int, ...]


class Replay(Leaves):
    """A forward pass that was run again. `replay()` builds one and checks it against the user's."""

    def __init__(self, step: CapturedStep, batch: MicroBatch, second_order: bool) -> None:
        self.batch, self.second_order = batch, second_order
        self.weights, self.stand_ins = step.stand_ins(batch.sketches)
        # What is kept of each weight's gradient as it arrives, if not all of it.
        self.digest: Digest | None = None
        self.is_lean = False  # `gradient` has no values
        for parameter, weight in zip(step.parameters, self.weights, strict=True):
            vars(weight).update(vars(parameter))
        self.active = sorted(batch.sketches)
        self.loss = step.weights[0].new_zeros(())
        self.rows: list[Row] = []
        self.tops: list[Edge] = []
        self.has_penalty = self.entangled = self.resampled = self.drew_randomness = False
        self.gradient: dict[int, Tensor] = {}
        self.row_gradients: list[Tensor] = []
        # Forward hooks for every module, which an engine may add before the pass.
        self.forward_hooks: list[Callable[..., Any]] = []
        # The custom Functions whose second derivative is to come from differences.
        self.differenced: Collection[type] = ()
        # The lengths of the tensors in each list that a module took, such as each image's boxes.
        # With each, the node of the innermost one's result, if that has a row for every entry.
        self.runs: dict[tuple[int, ...], Node | None] = {}
        super().__init__(self.weights)
        self._module_outputs: dict[Edge, tuple[int, ...]] = {}
        self._segments: list[Segment] = []
        # For each of the objective's rows, its top and where its own rows are among `rows`.
        self._by_source: dict[RowSource, tuple[Edge, list[int]]] = {}
        self._places: dict[Edge, int] = {}

    @cached_property
    def nodes(self) -> list[Node]:
        """The model's part of the graph, as far as it leads to a tracked parameter."""
        return leading_to(walk(self.tops), self.is_parameter)

    @cached_property
    def tolerance(self) -> float:
        return tolerance(walk([edge_of(self.loss)]))

    def of(self, part: MicroBatch) -> "Replay":
        """The same graph, with the rows of one part of the batch only."""
        if part.focus is None:
            return self
        if not self._by_source:
            raise Skip(
                "`closure` hides which call each sample belongs to; give each call a loss and a "
                "`with cockpit(step, info, last=False)` of its own"
            )
        view, own = copy.copy(self), [self._by_source[source] for source in part.rows]
        places = list(dict.fromkeys(place for _, some in own for place in some))
        view.batch, view.tops, view.tolerance = part, [top for top, _ in own], self.tolerance
        view.rows = [self.rows[place] for place in places]
        view.row_gradients = [self.row_gradients[p] for p in places if self.row_gradients]
        vars(view).pop("nodes", None)
        return view

    def runs_of(self, row: Row) -> list[tuple[int, ...]]:
        """Those that the row comes from, or else any that cannot be mistaken for a batch."""
        below = set(walk([row.edge])) if self.runs else ()
        own = [lengths for lengths, node in self.runs.items() if node in below]
        return own + [lengths for lengths in self.runs if sum(lengths) != len(lengths)]

    def before(self, node: Node, hook: Callable[..., Any]) -> AbstractContextManager[Any]:
        return node.register_prehook(hook)

    def after(self, node: Node, hook: Callable[..., Any]) -> AbstractContextManager[Any]:
        return node.register_hook(hook)

    def grad(
        self,
        outputs: Sequence[Any],
        inputs: Sequence[Any],
        seeds: Sequence[Tensor],
        **options: bool,
    ) -> Sequence[Tensor | None]:
        options = {"retain_graph": True, "allow_unused": True, **options}
        return torch.autograd.grad(outputs, inputs, seeds, **options)

    def differentiate(
        self,
        outputs: Sequence[Any],
        seeds: Sequence[Tensor],
        *,
        create_graph: bool = False,
        last: bool = False,
        rows: bool = True,
    ) -> tuple[dict[int, Tensor], list[Tensor]]:
        """The gradients of the parameters that get one, and those of the rows."""
        limits.check()
        wanted = self.rows if rows else []
        inputs: list[Any] = [self.weights[i] for i in self.active]
        inputs += [GradientEdge(*row.edge) for row in wanted]
        with digested(self.digest, {i: self.weights[i] for i in self.active}) as digests:
            found = self.grad(
                outputs, inputs, seeds, retain_graph=not last, create_graph=create_graph
            )
        by_weight = digests.items() if self.digest else zip(self.active, found, strict=False)
        by_row = zip(wanted, found[len(self.active) :], strict=True)
        return (
            {i: g.to_dense() for i, g in by_weight if g is not None},
            [row.edge.filled(0) if g is None else g for row, g in by_row],
        )

    @contextmanager
    def running(
        self, state: Snapshot, call: Call | None, user_hooks: bool = False
    ) -> Iterator[Sandbox]:
        """Put the program and the generators as they were at the start of a call."""
        random = None if call is None else call.random
        sandbox = Sandbox(state, self.stand_ins, random, user_hooks=user_hooks)
        listening = around_modules(partial(self._call_module, sandbox))
        with _running(self.second_order, self.differenced, sandbox), listening:
            yield sandbox
        self.drew_randomness |= sandbox.drew

    def _call_module(
        self, sandbox: Sandbox, call: Any, module: nn.Module, /, *args: Any, **kwargs: Any
    ) -> Any:
        if self.second_order and sandbox.in_a_checkpoint and is_worth_it(module, (args, kwargs)):
            running = partial(_running, True, self.differenced)
            segment = Segment(module, (args, kwargs), sandbox, running)
            self._segments.append(segment)
            with replaced(sandbox, "in_a_checkpoint", False):
                result = segment.without_its_graph(call(module, *args, **kwargs))
        else:
            result = call(module, *args, **kwargs)
        for lengths in filter(None, map(lengths_in, (*args, *kwargs.values()))):
            is_joined = isinstance(result, Tensor) and result.shape[:1] == (sum(lengths),)
            self.runs.setdefault(lengths, result.grad_fn if is_joined else None)
        for hook in (*self.forward_hooks, self._note_outputs):
            changed = hook(module, args, result)
            result = result if changed is None else changed
        return result

    def _note_outputs(self, module: nn.Module, _args: Any, result: Any) -> None:
        if next(module.parameters(), None) is not None:
            for tensor in tensors_in(result):
                if tensor.grad_fn is not None and not (edge := edge_of(anchor(tensor))).is_scalar:
                    self._module_outputs[edge] = tuple(tensor.shape)

    def find_rows_below(self, scalar: Tensor) -> None:
        """For a loss that was computed where Cockpit cannot see: in the model or a closure."""
        cut = find_rows([edge_of(scalar)], self._module_outputs.__contains__, self.is_parameter)
        for edge in cut.rows:
            self.add_row(Row(edge, self._module_outputs.get(edge, edge.shape)))
        if not cut.rows and any(shape[0] == 1 for shape in self.batch.input_shapes[:1]):
            self.add_row(Row(edge_of(scalar), (1,)))  # one sample, with one output
        else:
            self.has_penalty |= bool(cut.shared)
            self.entangled |= cut.entangled

    def add_top(self, source: RowSource, edge: Edge) -> None:
        """The rows that are added next belong to it."""
        self.tops.append(edge)
        self._by_source[source] = edge, []

    def add_row(self, row: Row) -> None:
        place = self._places.setdefault(row.edge, len(self.rows))
        self.rows += [row] if place == len(self.rows) else []
        if self._by_source:
            next(reversed(self._by_source.values()))[1].append(place)

    def forget_modules(self) -> None:
        self._module_outputs.clear()
        self.forward_hooks.clear()


class _Values:
    """The tensors of a replay that stand for the objective's sources."""

    def __init__(self, replay: Replay) -> None:
        self._weights, self._inputs = replay.weights, replay.batch.objective.inputs
        self.results: dict[Call, list[Tensor]] = {}
        self._opaque_results: dict[OpaqueCode, Tensor] = {}
        self._copies: dict[Output, Tensor] = {}

    def __call__(self, source: Source) -> Tensor:
        if isinstance(source, Weight):
            return self._weights[source.position]
        if isinstance(source, Output):
            return self._output(source)
        if source not in self._opaque_results:
            self._opaque_results[source] = source.expansion(map(self, source.sources))
        return self._opaque_results[source]

    def _output(self, output: Output) -> Tensor:
        results = self.results[output.call]
        if output.copied and output not in self._copies:
            self._copies[output] = results[output.position].clone()
        return self._copies[output] if output.copied else anchor(results[output.position])

    def arguments_of(self, call: Call, sandbox: Sandbox) -> Any:
        links = iter(zip(self._inputs[call], call.edges, strict=True))

        def rebuild(recorded: Tensor) -> Tensor:
            link, edge = next(links)
            if link is None:
                return recorded.detach().requires_grad_(edge is not None).clone()
            chain, source = link
            linked = chain(self(source))
            return recorded + linked if isinstance(source, OpaqueCode) else linked.clone()

        return map_tensors(sandbox.copies(call.arguments), rebuild)


def _hooks_inside(call: Call) -> list[Any]:
    """The user's forward hooks that ran during the call."""
    states = (
        state for module, state in call.preserve().modules.values() if module is not call.module
    )
    registries = (state[name] or {} for state in states for name in FORWARD_HOOKS)
    return [hook for hooks in registries for hook in hooks.values() if is_the_users(hook)]


def from_objective(replay: Replay, user_hooks: bool = False) -> bool:
    """Rerun the recorded calls. Returns whether the terms of the loss came out as before."""
    objective, value = replay.batch.objective, _Values(replay)
    if replay.batch.problem is not None:
        raise replay.batch.problem
    for call in objective.calls:
        state = call.preserve()
        if user_hooks:
            state = Snapshot([call.module, _hooks_inside(call)], hooks=True) | state
        with replay.running(state, call, user_hooks) as sandbox:
            if user_hooks or is_fsdp(
                call.module
            ):  # Those on the module itself are around the call.
                sandbox.drop_hooks(sandbox.copies(call.module))
            args, kwargs = value.arguments_of(call, sandbox)
            with autocast(call.autocast):
                value.results[call] = tensors_in(call.function(*args, **kwargs))

    replay.has_penalty, replay.entangled = objective.has_penalty, objective.entangled
    for source in objective.rows:
        replay.add_top(source, edge := edge_of(value(source)))
        if edge.is_scalar:
            replay.find_rows_below(value(source))
        else:
            replay.add_row(Row(edge, source.shape))

    with in_slices() if replay.second_order else nullcontext():
        terms = [(k, k.function(k.chain(value(k.output)))) for k in objective.terms]
    parts = [known.weight * term for known, term in terms]
    parts += [weight * value(output).sum() for weight, output in objective.returned]
    replay.loss = sum([*parts, *map(value, objective.remainders)], replay.loss)
    values = iter(floats(v.detach() for known, term in terms for v in (term, known.value)))
    pairs = zip(values, values, strict=True)
    return all(abs(now - then) <= replay.tolerance * max(abs(then), 1e-3) for now, then in pairs)


def from_closure(step: CapturedStep, user_hooks: bool, replay: Replay) -> bool:
    batch = replay.batch
    assert batch.closure is not None
    closure, state = batch.closure
    first = next(iter(batch.objective.calls), None)
    if first is not None and first.module is unwrap(step.model):
        state |= first.preserve()
    with (
        replay.running(state, first, user_hooks) as sandbox,
        autocast(first.autocast if first else {}),
        patched(torch.autograd, "backward", lambda *_, **__: None),  # as one for LBFGS calls
    ):
        loss = sandbox.copies(closure)()
    if not isinstance(loss, Tensor) or loss.numel() != 1 or not loss.requires_grad:
        raise Skip("`closure` must rerun the forward pass and return the loss, still attached")
    loss = loss.sum()
    replay.tops.append(edge_of(loss))
    replay.find_rows_below(loss)
    # Under accumulation a closure may leave out the division by the number of micro-batches.
    ratio = float(loss.detach()) / batch.loss if batch.loss else 1
    replay.loss = loss / round(ratio) if ratio > 1.5 else loss
    return True


def _routes(
    step: CapturedStep, batch: MicroBatch, second_order: bool
) -> Iterator[tuple[Callable[[Replay], bool], bool, bool]]:
    """Each with whether it reruns the recorded calls, and whether the user's hooks run in it."""
    if not (batch.closure and second_order and batch.objective.lacks_curvature):
        if not batch.needs_hooks:
            yield from_objective, True, False
        # Most hooks only watch, so they run only where the pass is another without them.
        calls = [call for call in batch.objective.calls if call.state is not None]
        if not batch.problem and any(map(_hooks_inside, calls)):
            yield partial(from_objective, user_hooks=True), True, True
    for user_hooks in (False, True) if batch.closure else ():
        yield partial(from_closure, step, user_hooks), False, user_hooks


def replay(
    step: CapturedStep,
    batch: MicroBatch,
    *,
    second_order: bool = False,
    differenced: Collection[type] = (),
    forward_only: bool = False,
    one_pass: bool = False,
    lean: bool = False,
    during_backward: Callable[[Replay], AbstractContextManager[Any]] = nullcontext,
    during_forward: Callable[[Replay], AbstractContextManager[Any]] = nullcontext,
) -> Replay:
    """Rerun the batch and differentiate it. The result has the user's loss and gradient.

    The gradient has the loss scale, which keeps it from vanishing in float16, and with
    `second_order` a graph. With `forward_only`, a caller that checks the gradient itself saves
    the backward pass, unless it takes one to choose a route or to find other masks.
    With `one_pass`, that backward pass is all that is wanted: graph and gradient are not kept.
    With `lean`, the caller does not read the gradient's values, so a sharded step drops them.
    """
    failure: Exception = Skip("nothing to replay")
    for route, is_recorded, has_hooks in _routes(step, batch, second_order):
        release_free_memory(step.weights)
        attempt = Replay(step, batch, second_order)
        attempt.differenced = differenced
        try:
            alone = batch.joined_statistics.replaying(second_order)
            with torch.enable_grad(), during_forward(attempt), alone:
                same_loss = route(attempt)
            attempt.forget_modules()
            if forward_only and same_loss and not batch.closure and not batch.may_be_resampled:
                return attempt
            attempt.is_lean = lean and step.is_sharded
            digest = hollow if attempt.is_lean else None
            with during_backward(attempt), replaced(attempt, "digest", digest):
                _check(attempt, step, same_loss, second_order, is_recorded, one_pass)
            if attempt.resampled and not batch.may_be_resampled:
                # The masks excuse no other difference: with the user's kernels it has to match.
                fused = Replay(step, batch, second_order=False)
                with torch.enable_grad():
                    same_loss = route(fused)
                _check(fused, step, same_loss, False, is_recorded, one_pass=True)
        except Exception as error:
            raise_if_exhausted(failure := without_frames(error))
        else:
            batch.needs_hooks |= is_recorded and has_hooks
            return attempt
    if isinstance(failure, Skip):
        raise failure
    # A closure would run the same model, but spares Cockpit the reading of the loss code.
    advice = f"; compute the loss in the model's `forward`, {OR_A_CLOSURE}"
    advice = advice if batch.problem and not batch.closure else ""
    raise Skip(f"the step could not be replayed ({reason_of(failure)}){advice}") from failure


def _check(
    attempt: Replay,
    step: CapturedStep,
    same_loss: bool,
    second_order: bool,
    recorded: bool,
    one_pass: bool,
) -> None:
    batch = attempt.batch
    found = {i: torch.zeros_like(expected) for i, expected in batch.sketches.items()}

    arrived: dict[Node, Any] = {}

    def note(position: int, gradient: Tensor | None) -> Tensor | None:
        if gradient is None:
            return None
        found[position] = sketch(gradient.detach().to_dense())
        drop = one_pass and not gradient.is_sparse
        return gradient.new_zeros(()).expand_as(gradient) if drop else None

    if attempt.loss.requires_grad:
        seed = torch.full_like(attempt.loss, step.scale)
        with ExitStack() as stack:
            for position in attempt.active:
                stack.enter_context(
                    attempt.weights[position].register_hook(partial(note, position))
                )
            for node in () if one_pass else {row.edge.node for row in attempt.rows}:
                stack.enter_context(attempt.before(node, partial(arrived.__setitem__, node)))
            gradients = attempt.differentiate(
                [attempt.loss], [seed], create_graph=second_order, last=one_pass
            )
        if not one_pass:
            attempt.gradient, attempt.row_gradients = gradients
            # `grad` reports them as they were before the user's hooks.
            for place, ((node, slot), _) in enumerate(attempt.rows):
                if node in arrived and arrived[node][slot] is not None:
                    attempt.row_gradients[place] = arrived[node][slot]
    precision = attempt.tolerance if attempt.loss.requires_grad else 0
    differing = differing_sketches(found, batch.sketches, precision)
    if same_loss and not differing:
        return
    is_unfused = second_order and batch.has_fused_dropout
    other_masks = attempt.drew_randomness and (batch.may_be_resampled or is_unfused)
    # An expansion holds at the user's outputs only, and other masks give other outputs.
    expanded = batch.objective.remainders or batch.objective.opaque_below_rows
    if other_masks and not (recorded and expanded):
        attempt.resampled = True
        return
    what = f"gradient for {step.names[differing[0]]}" if differing else "loss"
    if other_masks:
        raise Skip(
            "a replay draws other dropout masks than a fused or compiled kernel did, and the loss "
            "code cannot be run again on their outputs; compute the loss in the model's "
            f"`forward`, {OR_A_CLOSURE}"
        )
    if not recorded:
        raise Skip(f"`closure` gives another {what} than the step did; it must repeat that pass")
    raise Skip(
        f"a replay gives another {what} than the step did, through randomness that Cockpit cannot "
        "repeat or a hook on a gradient; draw from PyTorch's generator and register such hooks "
        f"in `forward`, {OR_A_CLOSURE}"
    )
