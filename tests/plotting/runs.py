"""Made-up logs, from a healthy run to ones that no instrument should meet."""

import math

import numpy as np

from cockpit.log import Log, header

NAN, INF = math.nan, math.inf


def log_of(values=None, metrics=None, notes=None, names=()):
    """A log from tables of the form {step: {key: value}}."""
    log = Log()
    log.add(header([]) | {"parameters": described(names)})
    for kind, table in (("values", values), ("metrics", metrics), ("notes", notes)):
        for step, row in (table or {}).items():
            log.add({"step": step, kind: row})
    return log


def series_log(key, values):
    return log_of({step: {key: value} for step, value in enumerate(values)})


def described(names):
    return [{"name": name, "shape": [8, 8]} for name in names]


def tensor_names(count):
    kinds = ("attention.weight", "attention.bias", "mlp.weight", "mlp.bias")
    return [f"encoder.blocks.{index // 4}.{kinds[index % 4]}" for index in range(count)]


def full_run(steps=60, tensors=4, layers=3):
    """Every quantity that has an instrument, with an estimated trace."""
    rng = np.random.default_rng(0)
    log = log_of(names=tensor_names(tensors))
    for index in range(steps):
        values = _values(rng, index / steps, tensors, layers)
        notes = {"trace": {"method": ["estimate"], "stderr": 0.1 * sum(values["trace"])}}
        metrics = {"learning_rate": 0.05 * (1 + math.cos(math.pi * index / steps))}
        if index % 6 == 0:
            for offset, split in enumerate(("train", "valid", "test")):
                metrics[f"{split}_loss"] = 2.2 * math.exp(-4 * index / steps) + 0.1 * offset
                metrics[f"{split}_accuracy"] = 0.97 - 0.3 * metrics[f"{split}_loss"]
        log.add({"step": 10 * index, "values": values, "notes": notes, "metrics": metrics})
    return log


def _values(rng, progress, tensors, layers):
    def noisy(level):
        return (level * np.exp(0.2 * rng.standard_normal(np.shape(level)))).tolist()

    decay, depth = math.exp(-4 * progress), np.logspace(-3, 0, tensors)
    gradients, weights = rng.laplace(0, 0.01 + decay, 2000), rng.normal(0, 0.1, 2000)
    counts, edges = np.histogram(gradients, 100)
    joint, x_edges, y_edges = np.histogram2d(gradients, weights, (40, 50))
    inner, ortho = noisy(0.1 + 0.2 * progress), noisy(0.5 + progress)
    nodes = np.append(rng.normal(0, 0.3, 20), [2.5, 4, 9])
    activations = {
        f"features.{layer}": {
            "mean": noisy(0.3) - 0.1 * layer,
            "std": noisy(1 / (1 + layer)),
            "dead": progress * layer / layers,
        }
        for layer in range(layers)
    }
    return {
        "mini_batch_loss": noisy(2.2 * decay),
        "alpha": rng.normal(progress - 0.6, 0.2),
        "d2init": (depth * progress**0.5).tolist(),
        "update_size": noisy(0.02 * depth * decay),
        "update_ratio": noisy(0.002 * depth[::-1] * decay),
        "grad_norm": noisy(depth * decay),
        "trace": noisy(30 * depth * (1 + progress)),
        "norm_test": math.hypot(inner, ortho),
        "inner_product_test": inner,
        "orthogonality_test": ortho,
        "hist_1d": counts.tolist(),
        "edges": edges.tolist(),
        "hist_2d": joint.tolist(),
        "x_edges": x_edges.tolist(),
        "y_edges": y_edges.tolist(),
        "max_ev": noisy(20 - 15 * decay),
        "tic_diag": noisy(3000 * decay),
        "mean_gsnr": noisy(0.2 * decay),
        "cabs": noisy(2 + 30 * progress),
        "early_stopping": 1.1 - noisy(25 * decay),
        "noise_scale": noisy(10 / decay),
        "batch_sharpness": noisy(15 - 10 * decay),
        "stability": noisy(1 - 0.8 * decay),
        "top_samples": {"rows": [17, 3, 40, 9], "norms": [9.0, 4.5, 4.1, 3.0], "median_norm": 0.5},
        "activations": activations,
        "spectrum": {"nodes": nodes.tolist(), "weights": np.exp(-np.abs(nodes)).tolist()},
    }


def everywhere(value_at, steps=30):
    """A run in which `value_at(step)` stands in for each number, in lists and dicts too."""

    def replaced(value, number):
        if isinstance(value, dict):
            return {key: replaced(entry, number) for key, entry in value.items()}
        return [replaced(entry, number) for entry in value] if isinstance(value, list) else number

    log = full_run(steps, tensors=8)
    for table in (log.steps, log.metrics):
        for step, row in table.items():
            if (number := value_at(step // 10)) is not None:
                row.update(replaced(row, number))
    return log


def diverging_run():
    log = everywhere(lambda i: None if i < 20 else 10.0 ** (3 * (i - 19)) if i < 25 else INF)
    for step in (280, 290):
        log.steps[step] = everywhere(lambda _: NAN, 1).steps[0]
        del log.steps[step]["max_ev"]
        log.add({"step": step, "notes": {"max_ev": {"skipped": "the loss is not finite"}}})
    return log


def misshapen_run():
    """Each key holds each kind of JSON value in turn."""
    kinds = [None, "text", True, [], {}, [[1], [2, 3]], [1, "a"], {"a": {"mean": "b"}}, [[1.0]], 2]
    kinds += [10**400, [None], [1, 2, 3]]
    keys = [*full_run(1).steps[0], *full_run(1).metrics[0], "params", "epoch_count"]
    keys += ["param_0_hist_2d", "tic_trace"]
    return log_of({step: dict.fromkeys(keys, kind) for step, kind in enumerate(kinds)})


def awkward_names_run():
    names = ["$\\frac{1}{$", "слой.вес", "层.权重", "a\nb\x00\ud800", "very_long_" * 40, "<b>&"]
    values = {step: {"grad_norm": [1.0 + step + n for n in range(6)]} for step in range(3)}
    metrics = {step: dict.fromkeys(names, float(step)) for step in range(3)}
    notes = {0: {key: {"skipped": " ".join(names) * 9} for key in ("max_ev", "grad_norm", "cabs")}}
    return log_of(values, metrics, notes, names)


def with_history(log, findings=(), checkpoints=()):
    """Each finding is (step, code, severity), and perhaps a dict of further fields."""
    for step in checkpoints:
        log.add({"step": step, "event": "checkpoint", "data": {"path": f"{step}.pt"}})
    for step, code, severity, *more in findings:
        finding = {"code": code, "severity": severity, "step": step, "where": None}
        finding |= {"message": f"What {code} looks like.", "fix": "Change it.", **dict(*more)}
        log.add({"step": step or 0, "finding": finding})
    return log


def troubled_run():
    dead = {
        "where": "encoder.blocks.0.mlp",
        "message": "93% of the units of encoder.blocks.0.mlp have not fired for 120 steps.",
        "fix": "Lower the learning rate, or use an activation with a slope below zero.",
    }
    findings = [
        (40, "input_scale", "info"),
        (210, "dead_units", "warning", dead),
        (330, "zero_grad_missing", "error"),
        (480, "overfitting", "warning"),
    ]
    return with_history(full_run(), findings, checkpoints=range(100, 601, 100))


def awkward_findings_run():
    texts = ["$\\frac{1}{$", "слой 层 " * 200, "a\nb\x00\ud800", "very_long_" * 400, ""]
    findings = [
        (step, text, "error", dict.fromkeys(("where", "message", "fix"), text))
        for step, text in zip((10**12, None, 0, 5, 7), texts, strict=True)
    ]
    findings += [(step, f"code_{step}", "unheard of") for step in range(300)]
    return with_history(full_run(3), findings, checkpoints=range(5000))


TOO_DEAR = (
    "one measurement would take about 48 s, and the budget has 3.1 s left after 1,000 steps of "
    "4 ms each; to get it, pass a larger share such as budget=0.5, or give the quantity a "
    "schedule of its own, as in HessMaxEV(500), or track it on fewer tensors with `parameters=`"
)
POSTPONED = {"skipped": TOO_DEAR, "postponed": True}


def bounded(low, high=INF):
    return {"method": ["estimate"], "interval": [low, high]}


def budgeted_run():
    """Vitals at 1,000 steps, and the rest at uneven steps of its own. Some work is postponed."""
    rng, log = np.random.default_rng(0), log_of(names=tensor_names(8))
    losses = (2 * np.exp(-np.arange(1000) / 300 + 0.1 * rng.standard_normal(1000))).tolist()
    vitals = {"loss": losses, "grad_norm": losses, "learning_rate": [0.1] * 1000}
    log.add({"step": 0, "vitals": vitals, "metrics": {"valid_loss": 2.0}})
    log.add({"step": 32, "notes": dict.fromkeys(("trace", "max_ev", "tic_diag"), POSTPONED)})
    for k in range(2, 38):
        step = round(0.7 * k * k)
        values = _values(rng, step / 1000, 8, 3)
        curved = {key: values.pop(key) for key in ("trace", "max_ev", "tic_diag")}
        scale = values["noise_scale"]
        is_open = scale > 100
        values["noise_scale"] = INF if is_open else scale
        notes = {"noise_scale": bounded(scale / 2, INF if is_open else 3 * scale)}
        log.add({"step": step, "values": values, "notes": notes})
        if k > 8 and k % 3 == 0:
            notes = {"trace": {"method": ["estimate"], "stderr": 0.1 * sum(curved["trace"])}}
            log.add({"step": step + 3, "values": {"trace": curved["trace"]}, "notes": notes})
        if k == 9:
            log.add({"step": step + 5, "values": {"tic_diag": curved["tic_diag"]}})
    log.add({"step": 999, "notes": dict.fromkeys(("max_ev", "tic_diag"), POSTPONED)})
    return log


def spiky_run(steps, causes, **evidence):
    """Vitals with a spike, and its event, at each step of `causes`."""
    log, at = Log(), np.arange(steps)
    log.add(header([{"name": "fc.weight", "shape": [4, 4]}]))
    usual = 0.3 + 2 / (1 + at / 40) * (1 + 0.1 * np.sin(at))
    loss = (usual * np.where(np.isin(at, list(causes)), 3, 1)).tolist()
    columns = {"loss": loss, "grad_norm": [value**2 for value in loss]}
    log.add({"step": 0, "vitals": {**columns, "learning_rate": [0.1] * steps}})
    for step, cause in causes.items():
        data = {"cause": cause, "why": f"The loss tripled at step {step}.", "rank": 0}
        data |= {"loss": loss[step], "usual_loss": float(usual[step])}
        log.add({"step": step, "event": "spike", "data": data | evidence})
    return log


def with_attention(log, layers, last, first=2.0):
    """The logits of the second layer go from `first` to `last`, and the others stay."""
    steps = np.linspace(0, log.vitals["loss"][0][-1], 12).astype(int).tolist()
    for step, logit in zip(steps, np.geomspace(first, last, 12).tolist(), strict=True):
        logits = {f"blocks.{i}.attention": logit if i == 1 else 5.0 + i for i in range(layers)}
        log.add({"step": step, "values": {"attention_logits": logits}})
    return log
