"""The `layers` engine: per-sample gradients from each layer's input and output gradient.

It works on the operations of the autograd graph, not on modules. One rule for the matrix product
thus serves Linear, attention, recurrent cells, `F.linear` and every subclass alike.
"""

from cockpit.engines.layers.rules import Site, register_rule

__all__ = ["Site", "register_rule"]
