"""Per-sample gradients from BackPACK's BatchGrad, a few samples at a time."""

import copy
from collections import OrderedDict
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from cockpit.capture.micro_batch import MicroBatch
from cockpit.capture.replay import Replay, replay
from cockpit.capture.step import CapturedStep
from cockpit.capture.trees import map_tensors
from cockpit.engines.backpack.twin import extended, quietly
from cockpit.engines.blocks import Block, Dense, chunks

# Each chunk costs a backward pass, so they are larger than the cache.
_CHUNK = 2**24
# BackPACK matches layers by their exact class.
_LAYERS = (
    *(nn.Linear, nn.Embedding, nn.RNN, nn.LSTM),
    *(nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d),
    *(nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d),
)


def _rerun_on_twin(layer: nn.Module, args: tuple[Any, ...], _output: Any) -> Any:
    if type(layer) not in _LAYERS or "_is_twin" in vars(layer):
        return None
    twin = copy.copy(layer)
    for name in ("_forward_pre_hooks", "_forward_hooks", "_backward_hooks"):
        vars(twin)[name] = OrderedDict()
    vars(twin)["_is_twin"] = True
    # The clone lets the model change the output in place, which BackPACK's hook forbids.
    return map_tensors(extended(twin)(*args), Tensor.clone)


@contextmanager
def _through_twins(again: Replay) -> Iterator[None]:
    again.forward_hooks.append(_rerun_on_twin)
    yield


def sample_shares(
    step: CapturedStep, batch: MicroBatch, batch_size: int
) -> Iterator[tuple[int, slice, Block | None]]:
    from backpack import backpack
    from backpack.extensions import BatchGrad

    def keeping_inputs(_: Replay) -> Any:
        return backpack(retain_graph=True)

    with quietly():
        again = replay(step, batch, during_forward=_through_twins, during_backward=keeping_inputs)
    seed = torch.full_like(again.loss, step.scale)
    for rows in chunks(batch_size, step.weights.size, _CHUNK):
        extension = BatchGrad(subsampling=list(range(batch_size)[rows]))
        with quietly(), backpack(extension, retain_graph=True):
            again.differentiate([again.loss], [seed])
        for position in again.active:
            found = vars(again.weights[position]).pop("grad_batch", None)
            yield position, rows, None if found is None else Dense(found.detach())
