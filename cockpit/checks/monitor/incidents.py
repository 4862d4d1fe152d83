"""The first NaN, and a backward pass that fails."""

import re
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from cockpit.capture.calls import Call
from cockpit.capture.graph import walk
from cockpit.capture.snapshot import StandIns
from cockpit.checks.monitor.nan_case import NanCase, nan_origin, place
from cockpit.checks.monitor.sharding import Sharding
from cockpit.checks.monitor.step_graph import StepGraph
from cockpit.checks.rerun import ModuleStack, rerun
from cockpit.errors import reason_of
from cockpit.tracking.footprint import Footprint

_RISKY = ("Log", "Sqrt", "Rsqrt", "Div", "Pow", "Exp", "Reciprocal", "Acos", "Asin", "Std", "Norm")
_SAFE = ("LogSoftmax", "LogSigmoid", "Expand")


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
    """

    def __init__(
        self, model: nn.Module, shards: Sharding, log_path: Path | None, footprint: Footprint
    ) -> None:
        self.first_nan: NanCase | None = None
        self.met_nan = False
        self._model, self._shards, self._log_path = model, shards, log_path
        self._footprint = footprint
        self._risky: list[str] = []
        self._errors: set[str] = set()

    def note_risks(self, graph: StepGraph) -> None:
        """The operations between the model and the loss that can make NaN of finite numbers."""
        inside = set(walk(graph.outputs))
        names = (
            node.name() for node in graph.data if graph.depth[node] == 0 and node not in inside
        )
        risky = (name for name in names if name.startswith(_RISKY) and not name.startswith(_SAFE))
        self._risky = list(dict.fromkeys(risky))

    def non_finite(
        self,
        step: int,
        what: str,
        calls: Sequence[Call],
        graph: StepGraph | None,
        target: Tensor | None = None,
        weights: StandIns | None = None,
    ) -> dict[str, Any]:
        """`what` is "loss" or "gradient". The `target` and `weights` are for a past step."""
        self.met_nan = True
        record = {"what": what, **place("unknown"), "file": None, "problem": None}
        terms = [] if graph is None else _tried(lambda: graph.terms, record) or []
        record["no_labels"] = any(term.kind == "classes" and not term.rows for term in terms)
        target = terms[0].target if len(terms) == 1 else target
        # The weights of a past step are shards, and the present ones would mislead.
        if calls and not (self._shards.is_sharded and step != self._shards.step):
            self._shards.with_whole_weights(
                partial(self._trace, step, calls, target, weights, record)
            )
        return record

    def _trace(
        self,
        step: int,
        calls: Sequence[Call],
        target: Tensor | None,
        weights: StandIns | None,
        record: dict[str, Any],
    ) -> dict[str, Any]:
        """Completes the record. Tracing a gradient takes all of it on this rank."""
        what = record["what"]
        if self._can_rerun(record) and (what == "loss" or self._shards.fits):
            origin = _tried(lambda: self._origin(what, calls, target, weights), record)
            guilty, found = origin or (calls[-1], {})
            record |= found
            if not self._shards.is_sharded:
                capture = partial(NanCase.capture, step, self._model, guilty, target, weights)
                _tried(lambda: self._keep(capture(), record), record)
        return {"non_finite": record}

    def _can_rerun(self, record: dict[str, Any]) -> bool:
        _tried(self._footprint.require_room_for_a_rerun, record)
        return self._shards.may_rerun and record["problem"] is None

    def _origin(
        self, what: str, calls: Sequence[Call], target: Tensor | None, weights: StandIns | None
    ) -> tuple[Call, dict[str, Any]]:
        for call in calls:
            if found := nan_origin(self._model, call, what == "gradient", weights):
                return call, found
        if target is not None and not target.isfinite().all():
            return calls[-1], place("target", "target")
        return calls[-1], place("loss", "loss", " or ".join(self._risky) or None)

    def _keep(self, case: NanCase, record: dict[str, Any]) -> None:
        self.first_nan = case
        if self._log_path is not None:
            record["file"] = self.first_nan.save_beside(self._log_path).name

    def failure(self, error: RuntimeError, calls: Sequence[Call]) -> dict[str, Any]:
        """The observations of an error of autograd's, if it is a known one, and new."""
        text = str(error)
        if "modified by an inplace operation" in text and "inplace" not in self._errors:
            self._errors.add("inplace")
            sizes, operation = (
                re.search(r"Tensor \[([\d, ]*)\]", text),
                re.search(r"output \d+ of (\w+)", text),
            )
            shape = sizes and [int(size) for size in re.findall(r"\d+", sizes[1])]
            record: dict[str, Any] = dict.fromkeys(("module", "saved_by", "problem"))
            record |= {"shape": shape, "operation": operation and operation[1]}
            for call in calls if self._can_rerun(record) else ():
                record |= _tried(partial(self._overwriter, call, shape), record) or {}
                if record["module"] is not None:
                    break
            return {"inplace_error": record}
        if "does not require grad" in text and "no graph" not in self._errors:
            self._errors.add("no graph")
            return {"loss_without_graph": True}
        return {}

    def _overwriter(self, call: Call, shape: Any) -> dict[str, Any]:
        watch = _SavedTensors(shape, type(self._model).__name__)
        with (
            torch.enable_grad(),
            rerun(self._model, call) as again,
            torch.autograd.graph.saved_tensors_hooks(watch.pack, lambda tensor: tensor),
        ):
            again.call(watch)
        return watch.found or (
            {"saved_by": watch.kept[-1][2]} if watch.kept and shape is not None else {}
        )


class _SavedTensors(ModuleStack):
    """Finds the module in which a saved tensor changes, and the one that had saved it."""

    def __init__(self, shape: list[int] | None, root: str) -> None:
        super().__init__()
        self.kept: list[tuple[Tensor, int, str]] = []
        self.found: dict[str, Any] = {}
        self._shape, self._root = shape, root

    def pack(self, tensor: Tensor) -> Tensor:
        if self.running and self._shape in (None, list(tensor.shape)):
            self.kept.append((tensor.detach(), tensor._version, self.running[-1]))
        return tensor.detach()

    def enter(self, name: str, module: nn.Module, args: Any, kwargs: Any) -> None:
        self.returned(None)
        super().enter(name or self._root, module, args, kwargs)

    def returned(self, output: Any) -> None:
        savers = (name for tensor, version, name in self.kept if tensor._version != version)
        if self.running and not self.found and (saver := next(savers, None)) is not None:
            self.found = {"module": self.running[-1], "saved_by": saver}
