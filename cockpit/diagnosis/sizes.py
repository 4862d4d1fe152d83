"""The size of each tensor, of its gradient and of its update, over a run."""

import math

from cockpit.diagnosis.run import Run
from cockpit.log import Log

KEYS = ("gradient_norms", "weight_norms", "update_ratios")


def tensor_sizes(log: Log) -> dict[str, dict[str, dict[int, float]]]:
    """`{key: {tensor: {step: value}}}`, on the steps that diagnosis inspected before any NaN."""
    run = Run(log)
    sizes: dict[str, dict[str, dict[int, float]]] = {key: {} for key in KEYS}
    for key, by_tensor in sizes.items():
        for inspection in run.by_tensor(key):
            for name, value in inspection.by_name().items():
                history = by_tensor.setdefault(name, {})
                if not math.isnan(value):
                    history[inspection.step] = value
    return sizes
