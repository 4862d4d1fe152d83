"""The loss of each sample, read from the user's graph before their backward pass frees it."""

from typing import NamedTuple

from torch import Tensor

from cockpit.capture.chain import Chain, follow
from cockpit.capture.graph import Edge, edge_of
from cockpit.capture.reader import GraphReader, find_rows
from cockpit.capture.terms import summands

_LAYERS = ("AddmmBackward", "MmBackward", "ConvolutionBackward")


class LossParts(NamedTuple):
    """Numbers that sum to one term of the loss, and the way to them from the model's output."""

    values: Tensor
    chain: Chain
    has_class_axis: bool
    output_shape: tuple[int, ...] | None  # if the chain starts at the output of a call
    starts_at_layer: bool


def read_loss_parts(root: Edge, weight: float, reader: GraphReader) -> list[LossParts] | None:
    """The parts of every term that depends on the samples, or None if one of them is unknown."""
    found = []
    for edge, factor in summands(root, weight, reader.is_loss_call):
        recognised = reader.term_at(edge)
        if recognised is None:
            if find_rows([edge], reader.is_batch_output, reader.is_parameter).rows:
                return None
            continue
        term, prediction = recognised
        chain, start = follow(edge_of(prediction), reader.is_output)
        if reader.is_parameter(start):
            continue
        values = term.parts(prediction.detach())
        if values is None:
            return None
        without_classes = (*prediction.shape[:1], *prediction.shape[2:])
        has_class_axis = prediction.ndim > 1 and values.shape == without_classes
        if not has_class_axis and values.shape != prediction.shape[: values.ndim]:
            return None
        output = reader.output_at(start)
        shape, at_layer = output and output.shape, start.node.name().startswith(_LAYERS)
        found.append(LossParts(values * factor, chain, has_class_axis, shape, at_layer))
    return found or None
