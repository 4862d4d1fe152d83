"""Tell a layer that is cut off from the loss from one that the loss does not use."""

from collections import Counter

import torch
from torch import Tensor, nn

from cockpit.capture.calls import Call
from cockpit.capture.trees import tensors_in
from cockpit.checks.moments import is_plain
from cockpit.checks.rerun import ModuleStack, rerun
from cockpit.diagnosis.rules.wording import layer_of

_MOST_PROBES = 8
# A zero last layer hides all influence at first, so a set is probed twice.
_PROBED_AT = (1, 5)


class Cuts:
    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._seen: Counter[frozenset[str]] = Counter()
        self._known: dict[frozenset[str], list[str]] = {}
        self._probes = _MOST_PROBES

    def observe(self, missing: dict[nn.Parameter, str], used: dict[Call, set[int]]) -> list[str]:
        """Those of the tensors without a gradient that shape the output, in the order of use.

        `used` has the positions of each pass's outputs that are in the graph of the loss.
        """
        key = frozenset(missing.values())
        self._seen[key] += 1
        if self._seen[key] in _PROBED_AT and self._probes and not self._known.get(key):
            self._probes -= 1
            found = (_cut(self._model, call, missing, used[call]) for call in used)
            self._known[key] = list(dict.fromkeys(name for names in found for name in names))
        return self._known.get(key, [])


def _cut(
    model: nn.Module, call: Call, missing: dict[nn.Parameter, str], used: set[int]
) -> list[str]:
    own = set(call.module.parameters())
    missing = {p: name for p, name in missing.items() if p in own}
    if not missing:
        return []
    ran = (stack := ModuleStack()).ran
    with rerun(model, call) as again:
        before = tensors_in(again.call(stack))
    with rerun(model, call, {id(p): nn.Parameter(_shaken(p)) for p in missing}) as again:
        after = tensors_in(again.call())
    pairs = enumerate(zip(before, after, strict=False))
    if not any(_differ(a, b) for position, (a, b) in pairs if position in used or not used):
        return []
    # A tensor may also be used without a call of the module that owns it.
    running = [name for name in missing.values() if layer_of(name) in ran or "." not in name]
    return sorted(running or missing.values(), key=lambda name: ran.get(layer_of(name), -1))


def _shaken(parameter: Tensor) -> Tensor:
    noise = torch.randn(parameter.shape, generator=torch.Generator().manual_seed(0), device="cpu")
    weights = parameter.detach()
    return weights + noise.to(weights) * (weights.abs().mean() + 0.1)


def _differ(a: Tensor, b: Tensor) -> bool:
    if a.shape != b.shape or not is_plain(a):
        return a.is_nested or a.shape != b.shape
    return not torch.allclose(a, b, rtol=1e-3, atol=0, equal_nan=True)
