"""Attention logits that run away."""

import math

from cockpit.diagnosis.finding import Finding
from cockpit.diagnosis.progress import progress
from cockpit.diagnosis.rules.wording import Dated, finding
from cockpit.diagnosis.run import Run, curve
from cockpit.diagnosis.thresholds import RISKY_LOGIT
from cockpit.text import number

# Some pretrained models work well with logits in the thousands, so only growth counts.
_GROWTH = 10


def attention_growth(run: Run) -> Finding | None:
    """A remark while the model learns all the same, unless the logits are ten times as far out."""
    logged = zip(*run.log.series("attention_logits"), strict=True)
    rows = {s: row for s, row in logged if isinstance(row, dict) and s < run.first_nan}
    layers = {
        name: points
        for name in (rows[max(rows)] if rows else ())
        if len((points := curve({s: row.get(name) for s, row in rows.items()}).finite()).steps) > 1
        and points.values[-1] > max(RISKY_LOGIT, _GROWTH * points.values[0])
    }
    if not layers:
        return None
    names = sorted(layers, key=lambda name: -layers[name].values[-1])
    steps, logits = layers[names[0]]
    has_harmed = math.isfinite(run.first_nan) or progress(run).is_stalled(0.9)
    return finding(
        "attention_growth",
        "warning" if has_harmed or logits[-1] > 10 * RISKY_LOGIT else "info",
        steps[logits > RISKY_LOGIT][0],
        names[0],
        f"The largest attention logit of {names[0]} grew from {number(logits[0])} to "
        f"{number(logits[-1])} by step {steps[-1]:.0f}. Its softmax then picks one key and passes "
        "no gradient, which comes before a stall or a divergence.",
        first_logit=Dated(logits[0], steps[:1]),
        latest_logit=Dated(logits[-1], steps[-1:]),
        layers=names,
        keys=["attention_logits", "mini_batch_loss"],
    )
