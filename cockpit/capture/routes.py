"""The two ways to run a micro-batch again: from its objective, or through the user's closure."""

from typing import Any

from torch import Tensor

from cockpit.capture.calls import Call, Output
from cockpit.capture.closure import run_closure
from cockpit.capture.graph import anchor, edge_of
from cockpit.capture.objective import Glue, Source, Weight
from cockpit.capture.replayed import Replay, Row
from cockpit.capture.step import CapturedStep
from cockpit.capture.trees import map_tensors, tensors_in


class _Values:
    """The tensors of a replay that stand for the objective's sources."""

    def __init__(self, replay: Replay) -> None:
        self._weights, self._inputs = replay.weights, replay.batch.objective.inputs
        self.results: dict[Call, list[Tensor]] = {}
        self._glues: dict[Glue, Tensor] = {}
        self._copies: dict[Output, Tensor] = {}

    def __call__(self, source: Source) -> Tensor:
        if isinstance(source, Weight):
            return self._weights[source.position]
        if isinstance(source, Output):
            return self._output(source)
        if source not in self._glues:
            self._glues[source] = source.expansion(map(self, source.sources))
        return self._glues[source]

    def _output(self, output: Output) -> Tensor:
        results = self.results[output.call]
        if output.copied and output not in self._copies:
            self._copies[output] = results[output.position].clone()
        return self._copies[output] if output.copied else anchor(results[output.position])

    def arguments_of(self, call: Call) -> Any:
        links = iter(zip(self._inputs[call], call.edges, strict=True))

        def rebuild(recorded: Tensor) -> Tensor:
            link, edge = next(links)
            if link is None:
                return recorded.detach().requires_grad_(edge is not None).clone()
            chain, source = link
            linked = chain(self(source))
            return recorded + linked if isinstance(source, Glue) else linked.clone()

        return map_tensors(call.arguments, rebuild)


def from_objective(replay: Replay) -> bool:
    """Rerun the recorded calls. Returns whether the terms of the loss came out as before."""
    objective, value = replay.batch.objective, _Values(replay)
    if replay.batch.problem is not None:
        raise replay.batch.problem
    for call in objective.calls:
        args, kwargs = value.arguments_of(call)
        with replay.running(call.preserve(), call):
            value.results[call] = tensors_in(call.function(*args, **kwargs))

    replay.has_penalty, replay.entangled = objective.has_penalty, objective.entangled
    own = replay.batch.rows
    # Those of other calls come first, and are then set aside.
    for source in sorted(objective.rows, key=own.__contains__):
        if own and source is own[0]:
            replay.other_rows, replay.rows, replay.tops = replay.rows, [], []
        edge = edge_of(value(source))
        replay.tops.append(edge)
        if edge.is_scalar:
            replay.find_rows_below(value(source))
        else:
            replay.add_row(Row(edge, source.shape if isinstance(source, Output) else edge.shape))

    if replay.batch.focus not in (None, objective.calls[0] if objective.calls else None):
        replay.has_penalty = False  # it is counted with the first call
    terms = [
        (known, known.term.value(known.chain(value(known.output)))) for known in objective.terms
    ]
    parts = [known.weight * term for known, term in terms]
    parts += [weight * value(output).sum() for weight, output in objective.returned]
    replay.loss = sum([*parts, *map(value, objective.remainders)], replay.loss)
    return all(
        abs(float(term.detach()) - known.value) <= replay.tolerance * max(abs(known.value), 1e-3)
        for known, term in terms
    )


def from_closure(step: CapturedStep, user_hooks: bool, replay: Replay) -> bool:
    batch = replay.batch
    assert batch.closure is not None
    closure, state = batch.closure
    first = next(iter(batch.objective.calls), None)
    if first is not None and first.module is step.model:
        state = first.preserve()
    parameters = list(step.model.parameters())
    with replay.running(state, first, user_hooks=user_hooks):
        loss = run_closure(closure, replay.stand_ins, parameters)
    replay.tops.append(edge_of(loss))
    replay.find_rows_below(loss)
    # Under accumulation a closure may leave out the division by the number of micro-batches.
    ratio = float(loss.detach()) / batch.loss if batch.loss else 1
    replay.loss = loss / round(ratio) if ratio > 1.5 else loss
    return True
