"""Brute force in float64: one backward pass per sample, a dense Hessian, the formulas as written.

It shares no code with Cockpit.
"""

import numpy as np
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel


def flat(tensors):
    return np.concatenate([t.detach().to_dense().cpu().double().flatten() for t in tensors])


def gradient(scalar, parameters, **options):
    if not scalar.requires_grad:
        return [torch.zeros_like(p) for p in parameters]
    return torch.autograd.grad(
        scalar, parameters, retain_graph=True, materialize_grads=True, **options
    )


def sample_gradients(losses, parameters):
    return np.stack([flat(gradient(loss, parameters)) for loss in losses])


def row_shares(model, compute_loss, parameters):
    """Under BatchNorm: per layer, B times the gradient through each row of its output."""
    calls = []

    def keep(layer, args, output):
        calls.append((layer, args[0].detach().clone(), output))
        return output.clone()

    layers = [m for m in model.modules() if list(m.parameters(recurse=False))]
    handles = [layer.register_forward_hook(keep) for layer in layers]
    loss = compute_loss()
    for handle in handles:
        handle.remove()
    flows = torch.autograd.grad(loss, [output for _, _, output in calls], retain_graph=True)
    size = len(flows[0])
    rows = [{id(p): torch.zeros_like(p) for p in parameters} for _ in range(size)]
    for (layer, inputs, _), flow in zip(calls, flows, strict=True):
        own = [p for p in layer.parameters() if id(p) in rows[0]]
        output = layer(inputs)
        for n in range(size if own else 0):
            for p, part in zip(own, gradient((output[n] * flow[n]).sum(), own), strict=True):
                rows[n][id(p)] += size * part
    return np.stack([flat(row.values()) for row in rows])


def dense_hessian(compute_loss, parameters):
    with sdpa_kernel(SDPBackend.MATH):
        first = gradient(compute_loss(), parameters, create_graph=True)
    return sample_gradients(torch.cat([g.flatten() for g in first]), parameters)


def sharpness(compute_loss, parameters):
    with sdpa_kernel(SDPBackend.MATH):
        first = gradient(compute_loss(), parameters, create_graph=True)
    along = sum((g.to_dense() * g.to_dense().detach()).sum() for g in first)
    return flat(gradient(along, parameters)) @ flat(first) / (flat(first) @ flat(first))


def per_tensor(vector, sizes):
    return np.split(vector, np.cumsum(sizes)[:-1])


def norms(vector, sizes):
    return [np.linalg.norm(part) for part in per_tensor(vector, sizes)]


def first_order(gn, loss, sizes, lr=None, epsilon=None):
    b, g, m = len(gn), gn.mean(0), (gn**2).mean(0)
    q, squares, along = g @ g, (gn**2).sum(1), gn @ g
    if epsilon is None:
        epsilon = np.concatenate([np.full(len(p), 1e-5 * p.mean()) for p in per_tensor(m, sizes)])

    def mean_ratio(noise):
        return np.divide(g**2, noise + epsilon, out=np.zeros_like(g), where=g != 0).mean()

    found = {
        "mini_batch_loss": loss,
        "grad_norm": norms(g, sizes),
        "norm_test": np.sqrt((squares.sum() / q - b) / (b * (b - 1))),
        "inner_product_test": np.sqrt(((along**2).sum() / q**2 - b) / (b * (b - 1))),
        "orthogonality_test": np.sqrt((squares / q - along**2 / q**2).sum() / (b * (b - 1))),
        "mean_gsnr": mean_ratio(m - g**2),
        "early_stopping": 1 - b * mean_ratio(b / (b - 1) * (m - g**2)),
    }
    return found if lr is None else {**found, "cabs": lr * (m - g**2).sum() / loss}


def second_order(hessian, gn, sizes):
    g, m, diagonal = gn.mean(0), (gn**2).mean(0), np.diag(hessian)
    return {
        "trace": [part.sum() for part in per_tensor(diagonal, sizes)],
        "max_ev": np.linalg.eigvalsh(hessian)[-1],
        "tic_diag": (m / (diagonal + 1e-7)).sum(),
        "tic_trace": m.sum() / (diagonal.sum() + 1e-7),
        "batch_sharpness": g @ hessian @ g / (g @ g),
    }


def alpha(update, start, end):
    """Each end is (ℓₙ or None, gₙ). The fit is a general weighted least squares."""
    t = np.linalg.norm(update)
    rows, observed, weights = [], [], []
    for tau, (losses, gn) in ((0, start), (t, end)):
        measurements = [([0, 1, 2 * tau], gn @ update / t)]
        if losses is not None:
            measurements.append(([1, tau, tau**2], losses))
        for row, values in measurements:
            rows.append(row)
            observed.append(values.mean())
            weights.append(1 / values.std(ddof=1))
    weights = np.array(weights)
    _, b, c = np.linalg.lstsq(weights[:, None] * rows, weights * observed, rcond=None)[0]
    return -1.0 if c <= 0 else t / (-b / (2 * c)) - 1


def histogram(gn, edges):
    return np.histogram(np.clip(gn, edges[0], edges[-1]), edges)[0]


def histogram_2d(gn, weights, x_edges, y_edges):
    x = np.clip(gn, x_edges[0], x_edges[-1]).ravel()
    y = np.tile(np.clip(weights, y_edges[0], y_edges[-1]), len(gn))
    return np.histogram2d(x, y, [x_edges, y_edges])[0]
