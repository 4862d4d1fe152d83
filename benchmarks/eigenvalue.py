"""The Hessian's top eigenvalue, beside other tools: `python -m benchmarks.eigenvalue`.

Each tool gets a row for its defaults, and one for the cheapest of its settings that reaches the
accuracy from every random start. None starts from an earlier eigenvector, as Cockpit does in a run.
"""

import argparse
import statistics
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from time import perf_counter
from typing import Any, NamedTuple

import numpy as np
import torch
from scipy.sparse.linalg import LinearOperator, eigsh
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.utils import parameters_to_vector

from benchmarks import peers
from benchmarks.workloads import WORKLOADS, Workload
from cockpit import Cockpit
from cockpit.engines.curvature import Hessian
from cockpit.quantities import HessMaxEV
from cockpit.threads import replaced

_TRAINING_STEPS = 20
_TOLERANCES = (0.3, 0.1, 0.03, 0.01, 3e-3, 1e-3, 1e-4)


class Problem(NamedTuple):
    workload: Workload
    x: Tensor
    y: Tensor

    def loss(self) -> Tensor:
        return self.workload.loss(self.x, self.y)


def trained(name: str) -> Problem:
    torch.manual_seed(0)
    workload = WORKLOADS[name](1, 1)
    optimizer = torch.optim.Adam(workload.model.parameters(), 3e-4)
    for _ in range(_TRAINING_STEPS):
        workload.loss(*workload.draw_batch()).backward()
        optimizer.step()
        optimizer.zero_grad()
    workload.model.eval()  # the peers would draw new dropout masks for each product
    return Problem(workload, *workload.draw_batch())


def _by_arpack(operator: Any, seed: int, **options: Any) -> float:
    start = np.random.default_rng(seed).standard_normal(operator.shape[0], np.float32)
    return float(eigsh(operator, 1, which="LA", v0=start, return_eigenvectors=False, **options)[0])


def converged(problem: Problem) -> float:
    """Shares no code with any of the tools but ARPACK, which it runs to a residual of 1e-5."""
    weights = list(problem.workload.model.parameters())
    gradient = torch.autograd.grad(problem.loss(), weights, create_graph=True)
    flat = parameters_to_vector(part.contiguous() for part in gradient)

    def product(vector: np.ndarray) -> np.ndarray:
        parts = torch.autograd.grad(flat, weights, torch.from_numpy(vector), retain_graph=True)
        return parameters_to_vector(part.contiguous() for part in parts).numpy()

    return _by_arpack(LinearOperator((len(flat),) * 2, product, dtype=np.float32), 0, tol=1e-5)


@contextmanager
def _counted(owner: Any, name: str, calls: list[None]) -> Iterator[None]:
    original = getattr(owner, name)
    with replaced(owner, name, lambda *args: calls.append(None) or original(*args)):
        yield


def cockpit(problem: Problem, seed: int, products: list[None], **options: Any) -> float:
    """Its time includes the training step's own forward and backward pass."""
    model, lossfunc, _ = problem.workload
    quantities = [HessMaxEV(1, **options)]
    watcher = Cockpit([model, lossfunc], quantities=quantities, diagnosis=False, strict=True)
    loss = problem.loss()
    with _counted(Hessian, "__call__", products), watcher(seed):
        loss.backward()
    watcher.close()
    model.zero_grad()
    return watcher.output[seed]["max_ev"]


class _NextTokenLogits(torch.nn.Module):
    def __init__(self, model: torch.nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, tokens: Tensor) -> Tensor:
        return self.model(tokens).logits[:, :-1].mT


def curvlinops(problem: Problem, seed: int, products: list[None], **options: Any) -> float:
    """With SciPy's `eigsh`, as its documentation shows, and without its test for determinism."""
    from curvlinops import HessianLinearOperator

    (model, lossfunc, _), x, y = problem
    if lossfunc is None:
        model, y = _NextTokenLogits(model), y[:, 1:]
    hessian = HessianLinearOperator(
        model,
        lossfunc or torch.nn.CrossEntropyLoss(),
        list(model.parameters()),
        [(x, y)],
        check_deterministic=False,
    )
    with _counted(hessian, "_matmat_batch", products):
        return _by_arpack(hessian.to_scipy(np.float32), seed, **options)


def eigenthings(problem: Problem, seed: int, products: list[None], **options: Any) -> float:
    from hessian_eigenthings import HessianOperator, lanczos

    batches = [(problem.x, problem.y)]
    hessian = HessianOperator(problem.workload.model, batches, lambda *_: problem.loss())
    with _counted(hessian, "matvec", products):
        return float(lanczos(hessian, k=1, which="LA", seed=seed, **options).eigenvalues[0])


Tool = Callable[..., float]
# The cheapest first. ARPACK's default basis of 20 vectors would make that the least it can take.
SETTINGS: dict[Tool, Sequence[dict[str, Any]]] = {
    cockpit: [{"tolerance": tolerance} for tolerance in _TOLERANCES],
    curvlinops: [{"tol": tolerance, "ncv": 8} for tolerance in _TOLERANCES],
    eigenthings: [{"max_iter": steps} for steps in (6, 8, 10, 12, 14, 17, 20, 25, 30, 40, 50)],
}


class Result(NamedTuple):
    seconds: float
    products: float
    error: float  # the worst


def measure(tool: Tool, problem: Problem, truth: float, starts: int, **options: Any) -> Result:
    runs = []
    for seed in range(starts):
        products: list[None] = []
        start = perf_counter()
        value = tool(problem, seed, products, **options)
        runs.append((perf_counter() - start, len(products), abs(value / truth - 1)))
    seconds, counts, errors = zip(*runs, strict=True)
    return Result(statistics.median(seconds), statistics.median(counts), max(errors))


def report(name: str, accuracy: float, starts: int) -> Iterator[str]:
    problem = trained(name)
    truth = converged(problem)
    for tool, settings in SETTINGS.items():
        rows = [("defaults", measure(tool, problem, truth, starts))]
        for options in settings:
            found = measure(tool, problem, truth, starts, **options)
            if found.error <= accuracy:
                break
        rows.append((", ".join(f"{key}={value}" for key, value in options.items()), found))
        for label, (seconds, products, error) in rows:
            figures = f"{seconds:8.2f} {products:9g} {error:8.1e}"
            yield f"{name:5} {tool.__name__:12} {label:18} {figures}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--accuracy", type=float, default=1e-3, help="a relative error")
    parser.add_argument("--starts", type=int, default=3)
    parser.add_argument("--peers", type=Path, default=Path("build/peers"), help="their folder")
    options = parser.parse_args()
    sys.path.append(str(peers.installed(options.peers)))  # last, since one is called cockpit too

    print(f"{'':37} {'seconds':>8} {'products':>9} {'error':>8}")
    with sdpa_kernel(SDPBackend.MATH):  # the fused kernels have no second derivative
        for name in options.workloads:
            for line in report(name, options.accuracy, options.starts):
                print(line, flush=True)


if __name__ == "__main__":
    main()
