"""What the log knows about the keys of Cockpit's own quantities."""

import math
import re
from collections.abc import Callable

TOTALS: dict[str, tuple[str, Callable[[list[float]], float]]] = {
    "trace": ("sum", lambda parts: sum(parts, 0.0)),
    **dict.fromkeys(("grad_norm", "d2init", "update_size"), ("norm", lambda x: math.hypot(*x))),
}
"""What makes the total of a list by tensor, and its name."""

BY_TENSOR = frozenset({*TOTALS, "update_ratio"})
"""Lists with one number for each tracked tensor."""

NOT_BY_TENSOR = re.compile(r"(param_\d+_)?(hist_1d|(x_|y_)?edges)|top_samples")
"""Lists that have as many items as there are tensors only by chance."""

NUMERIC = BY_TENSOR | {
    *("mini_batch_loss", "time", "alpha", "noise_scale"),
    *("norm_test", "inner_product_test", "orthogonality_test"),
    *("hist_1d", "edges", "hist_2d", "x_edges", "y_edges"),
    *("max_ev", "tic_diag", "tic_trace", "mean_gsnr", "cabs", "early_stopping"),
    *("batch_sharpness", "stability"),
}
"""Numbers, or lists of numbers."""
