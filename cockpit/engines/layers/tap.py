"""Apply the rules while a backward pass runs: the user's own, or a replay's."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import partial
from typing import Any

from torch import Tensor

from cockpit.capture.graph import Node, operand
from cockpit.engines.blocks import Block, Dense, added
from cockpit.engines.layers.rules import RULES, Site, by_masking
from cockpit.engines.layers.sites import Position, SitePlan, survives_backward, to_parameters


class Tap:
    """Gathers a block per parameter. It changes no gradient and raises nothing into the pass."""

    def __init__(
        self,
        sites: Sequence[SitePlan],
        batch_size: int,
        timed: Callable[[], AbstractContextManager[None]] = nullcontext,
    ) -> None:
        self._sites, self._batch_size, self._timed = sites, batch_size, timed
        self._uses: dict[int, list[Block]] = defaultdict(list)
        self.operations: dict[int, set[str]] = defaultdict(set)
        self.failures: dict[int, Exception] = {}
        # Whether a block will call nodes that the user's backward pass would have freed.
        self.needs_live_graph = False

    @contextmanager
    def attached(self, nodes: Sequence[Node], position: Position) -> Iterator[None]:
        with ExitStack() as stack:
            for site in self._sites:
                node = nodes[site.node]
                hook = partial(self._at_site, node, site, position)
                stack.enter_context(node.register_prehook(hook))
            yield

    def block(self, parameter: int) -> Block | None:
        if parameter in self.failures:
            raise self.failures[parameter]
        return added(self._uses[parameter]) if parameter in self._uses else None

    def _at_site(self, node: Node, site: SitePlan, position: Position, gradients: Any) -> None:
        if all(gradient is None for gradient in gradients):
            return
        try:
            detached = [None if g is None else g.detach() for g in gradients]
            with self._timed():
                block, rule = self._apply_rule(node, site, detached)
            weight = operand(node, site.operand)
            self.needs_live_graph |= not survives_backward(weight)
            for parameter, use in to_parameters(weight, block, position):
                self._uses[parameter].append(use)
                self.operations[parameter].add(rule)
        except Exception as error:
            self.failures |= dict.fromkeys(site.parameters, error.with_traceback(None))

    def _apply_rule(
        self, node: Node, site: SitePlan, gradients: list[Tensor | None]
    ) -> tuple[Block, str]:
        name = node.name()
        operation = name.partition("Backward")[0]
        if name in RULES and list(site.layouts) == [0] and gradients[0] is not None:
            try:
                given = Site(node, site.operand, gradients[0], site.layouts[0], self._batch_size)
                found = RULES[name](given)
            except NotImplementedError:
                pass
            else:
                block = Dense(found.detach()) if isinstance(found, Tensor) else found
                return block, f"the rule for {operation}"
        self.needs_live_graph = True
        block = by_masking(node, site.operand, gradients, site.layouts, self._batch_size)
        return block, f"the generic rule on {operation}"
