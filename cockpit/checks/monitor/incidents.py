"""The first NaN, and a backward pass that fails."""

import re
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from cockpit.capture.graph import walk
from cockpit.checks.monitor.fit import terms_of
from cockpit.checks.monitor.forward import Pass
from cockpit.checks.monitor.nan_case import NanCase
from cockpit.checks.monitor.origins import (
    inplace_culprit,
    non_finite_origin,
    origin,
    overwritten_shape,
)
from cockpit.checks.monitor.rerun import Rerun
from cockpit.checks.monitor.step_graph import StepGraph
from cockpit.errors import reason_of

_RISKY = ("Log", "Sqrt", "Rsqrt", "Div", "Pow", "Exp", "Reciprocal", "Acos", "Asin", "Std", "Norm")
_SAFE = ("LogSoftmax", "LogSigmoid", "Expand")


def risky_operations(graph: StepGraph) -> list[str]:
    """Those between the model's output and the loss that can make NaN of finite numbers."""
    inside = set(walk(graph.results))
    names = (node.name() for node in graph.data if graph.depth[node] == 0 and node not in inside)
    return list(dict.fromkeys(n for n in names if n.startswith(_RISKY) and not n.startswith(_SAFE)))


def _tried(work: Callable[[], Any], record: dict[str, Any]) -> Any:
    """The incident is recorded even if the model cannot be run again."""
    try:
        return work()
    except Exception as error:
        record["problem"] = reason_of(error)
        return None


class Incidents:
    """Each kind is looked into once.

    Attributes:
        first_nan: The batch and weights that made it, if they could be kept.
        risky: The result of `risky_operations` at the last look.
    """

    def __init__(self, model: nn.Module, may_rerun: bool, log_path: Path | None) -> None:
        self.first_nan: NanCase | None = None
        self.risky: list[str] = []
        self.met_nan = False
        self._model, self._may_rerun, self._log_path = model, may_rerun, log_path
        self._errors: set[str] = set()

    def non_finite(
        self, step: int, what: str, passes: Sequence[Pass], graph: StepGraph | None
    ) -> dict[str, Any]:
        """`what` is "loss", with the intact graph, or "gradient"."""
        self.met_nan = True
        record = {"what": what, **origin("unknown"), "file": None, "problem": None}
        if not self._may_rerun or not passes:
            return record
        terms = [] if graph is None else _tried(lambda: terms_of(graph), record) or []
        target = terms[0].target if len(terms) == 1 else None
        guilty, found = _tried(lambda: self._origin(what, passes, target), record) or (
            passes[-1],
            {},
        )
        record |= found
        _tried(lambda: self._keep(step, guilty, target, record), record)
        return record

    def _origin(
        self, what: str, passes: Sequence[Pass], target: Tensor | None
    ) -> tuple[Pass, dict[str, Any]]:
        for call in passes:
            found = non_finite_origin(Rerun(self._model, call), backward=what == "gradient")
            if found is not None:
                return call, found
        if target is not None and not target.isfinite().all():
            return passes[-1], origin("target", "target")
        return passes[-1], origin("loss", "loss", " or ".join(self.risky) or None)

    def _keep(self, step: int, call: Pass, target: Tensor | None, record: dict[str, Any]) -> None:
        self.first_nan = NanCase.capture(step, self._model, call, target)
        if self._log_path is not None:
            record["file"] = self.first_nan.save_beside(self._log_path).name

    def failure(self, error: RuntimeError, passes: Sequence[Pass]) -> dict[str, Any]:
        """The observations of an error of autograd's, if it is a known one, and new."""
        text = str(error)
        if "modified by an inplace operation" in text and "inplace" not in self._errors:
            self._errors.add("inplace")
            shape, operation = overwritten_shape(text), re.search(r"output \d+ of (\w+)", text)
            record: dict[str, Any] = {
                "module": None,
                "saved_by": None,
                "problem": None,
                "shape": shape,
            }
            record["operation"] = operation and operation[1]
            for call in passes if self._may_rerun else ():
                rerun = Rerun(self._model, call)
                if found := _tried(partial(inplace_culprit, rerun, shape), record):
                    record |= found
                    if found["module"] is not None:
                        break
            return {"inplace_error": record}
        if "does not require grad" in text and "no graph" not in self._errors:
            self._errors.add("no graph")
            return {"loss_without_graph": True}
        return {}
