"""The size of each layer's gradient and weights by step, from observations and quantities."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from cockpit.diagnosis.sizes import tensor_sizes
from cockpit.instruments.layers import named_series, tensor_stretches
from cockpit.instruments.marks import Array
from cockpit.instruments.readings import Readings

Curves = Mapping[str, tuple[Array, Array]]


@dataclass(frozen=True, eq=False)
class LayerNorms:
    """`norms[i, j]` is that of layer j at step i: NaN if not measured, and ∞ if not finite."""

    steps: Array
    layers: tuple[str, ...]
    norms: Array

    @classmethod
    def of(cls, tensors: Curves) -> "LayerNorms":
        """A layer is the tensors of one module, such as `fc.weight` and `fc.bias`."""
        members = defaultdict(list)
        for name, curve in tensors.items():
            members[name.rpartition(".")[0] or name].append(curve)
        steps = np.unique(np.concatenate([np.empty(0), *(at for at, _ in tensors.values())]))
        norms = np.full((len(steps), len(members)), np.nan)
        for layer, curves in enumerate(members.values()):
            for at, values in curves:
                rows = np.searchsorted(steps, at)
                so_far = np.where(np.isnan(norms[rows, layer]), 0, norms[rows, layer])
                norms[rows, layer] = np.hypot(so_far, np.where(np.isnan(values), np.inf, values))
        return cls(steps, tuple(members), norms)

    def relative(self) -> "LayerNorms":
        """Each layer over its first norm that is not zero."""
        is_usable = np.isfinite(self.norms) & (self.norms > 0)
        firsts = self.norms[is_usable.argmax(axis=0), np.arange(len(self.layers))]
        return replace(self, norms=self.norms / np.where(is_usable.any(axis=0), firsts, 1))


class Layers:
    """The layers of a whole run."""

    def __init__(self, run: Readings) -> None:
        self._run = run

    @cached_property
    def gradients(self) -> LayerNorms:
        observed, tracked = self._observed("gradient_norms"), self._tracked("grad_norm")
        if not observed.keys() <= tracked.keys():  # Part of a layer would pass for all of it.
            return LayerNorms.of(observed)
        return LayerNorms.of({n: _joined(c, observed.get(n)) for n, c in tracked.items()})

    @cached_property
    def weights(self) -> LayerNorms:
        return LayerNorms.of(self._observed("weight_norms"))

    @cached_property
    def distances(self) -> LayerNorms:
        """From the initial weights, for a log that does not hold their size."""
        return LayerNorms.of(self._tracked("d2init"))

    @cached_property
    def tracked_weights(self) -> LayerNorms:
        """‖θ‖ = ‖u‖ / (‖u‖ / ‖θ‖), for a log without diagnosis or of a sharded model."""
        sizes, ratios, tensors = self._tracked("update_size"), self._tracked("update_ratio"), {}
        for name in filter(ratios.__contains__, sizes):
            steps, *places = np.intersect1d(sizes[name][0], ratios[name][0], return_indices=True)
            size, ratio = sizes[name][1][places[0]], ratios[name][1][places[1]]
            known = np.isfinite(size) & (ratio > 0)
            tensors[name] = steps[known], size[known] / ratio[known]
        return LayerNorms.of(tensors)

    @cached_property
    def _sizes(self) -> Mapping[str, Mapping[str, Mapping[int, float]]]:
        return tensor_sizes(self._run.log)

    def _observed(self, key: str) -> Curves:
        return {
            name: (np.array(list(sizes), dtype=float), np.array(list(sizes.values()), dtype=float))
            for name, sizes in self._sizes.get(key, {}).items()
            if sizes
        }

    def _tracked(self, key: str) -> Curves:
        tensors = named_series(self._run, tensor_stretches(self._run, key))
        return {name: (series.steps, series.values) for name, series in tensors.items()}


def _joined(curve: tuple[Array, Array], other: tuple[Array, Array] | None) -> tuple[Array, Array]:
    """`curve`, and `other` at the steps that it lacks."""
    if other is None:
        return curve
    steps, firsts = np.unique(np.concatenate([curve[0], other[0]]), return_index=True)
    return steps, np.concatenate([curve[1], other[1]])[firsts]
