"""One way of training one workload, in a process of its own.

It reads a number of seconds per line, trains for that long, and answers with a line of JSON. The
peer's folder can come first on its path.
"""

import json
import resource
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import nullcontext, redirect_stdout
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from benchmarks.workloads import WORKLOADS, Workload

TakeStep = Callable[[int, Tensor, Tensor], None]


class Stopwatch:
    """Runs during steps only. A budget would take the other workers' turns for training time."""

    def __init__(self) -> None:
        self.past = self.started = 0.0

    def __call__(self) -> float:
        return self.past + time.perf_counter() - self.started


STOPWATCH = Stopwatch()


def stepping(workload: Workload, block: Callable[[int], Any], optimizer: Any) -> TakeStep:
    def take_step(step: int, x: Tensor, y: Tensor) -> None:
        optimizer.zero_grad()
        loss = workload.loss(x, y)
        with block(step):
            loss.backward()
        optimizer.step()

    return take_step


def plain(workload: Workload, optimizer: Any, _folder: Path) -> TakeStep:
    return stepping(workload, lambda _: nullcontext(), optimizer)


def ours(workload: Workload, optimizer: Any, folder: Path, **options: Any) -> TakeStep:
    from cockpit import Cockpit, meter, quantities

    meter.now = STOPWATCH
    if options.get("quantities") == "norms":
        options["quantities"] = [quantities.NormTest]
    elif options.get("quantities") == "per-sample":
        further = [quantities.GradHist2d, quantities.MeanGSNR]
        options["quantities"] = [*quantities.configuration("economy"), *further]
    target = [workload.model, workload.lossfunc]
    cockpit = Cockpit(target, folder / "log", optimizer=optimizer, strict=True, **options)
    return stepping(workload, cockpit, optimizer)


def peer(workload: Workload, optimizer: Any, _folder: Path, quantities: str) -> TakeStep:
    """cockpit-for-pytorch, used as its documentation shows."""
    from backpack import extend
    from cockpit.utils.configuration import configuration

    from cockpit import Cockpit

    model, lossfunc = extend(workload.model), extend(workload.lossfunc or nn.CrossEntropyLoss())
    cockpit = Cockpit(model.parameters(), quantities=configuration(quantities))

    def take_step(step: int, x: Tensor, y: Tensor) -> None:
        optimizer.zero_grad()
        outputs = model(x) if workload.lossfunc else model(x).logits.mT
        loss = lossfunc(outputs, y)
        losses = nn.functional.cross_entropy(outputs, y, reduction="none").view(len(x), -1).mean(1)
        info = {"batch_size": len(x), "individual_losses": losses, "loss": loss}
        with cockpit(step, info={**info, "optimizer": optimizer}):
            loss.backward(create_graph=cockpit.create_graph(step))
        optimizer.step()

    return take_step


def opacus(workload: Workload, optimizer: Any, _folder: Path, ghost: bool) -> TakeStep:
    """Per-sample norms alone: from whole per-sample gradients, or by ghost clipping's rules."""
    from opacus.grad_sample import GradSampleModule, GradSampleModuleFastGradientClipping

    kind = GradSampleModuleFastGradientClipping if ghost else GradSampleModule
    model = kind(workload.model)

    def take_step(_step: int, x: Tensor, y: Tensor) -> None:
        model.zero_grad(set_to_none=True)
        workload._replace(model=model).loss(x, y).backward()
        if ghost:
            norms = model.get_norm_sample()
        else:
            norms = sum(p.grad_sample.flatten(1).norm(dim=1).square() for p in model.parameters())
        if norms.shape != (len(x),):
            raise ValueError("no norm per sample")
        optimizer.step()

    return take_step


TOOLS: dict[str, Callable[..., TakeStep]] = {f.__name__: f for f in (plain, ours, peer, opacus)}


def peak_megabytes(device: torch.device) -> float:
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device) / 1e6
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit / 1e6


def serve(job: dict[str, Any], folder: Path, answer: Callable[[dict[str, Any]], None]) -> None:
    torch.manual_seed(0)
    device = torch.device(job["device"])
    workload = WORKLOADS[job["workload"]](job["batch"], job["width"])
    parameters = workload.model.to(device).parameters()
    optimizer = (
        torch.optim.SGD(parameters, 0.01) if job["sgd"] else torch.optim.Adam(parameters, 3e-4)
    )
    take_step, step = TOOLS[job["tool"]](workload, optimizer, folder, **job["options"]), 0
    for line in sys.stdin:
        seconds, fewest_steps = json.loads(line)
        times: list[float] = []
        while sum(times) < seconds or len(times) < fewest_steps:
            x, y = (tensor.to(device) for tensor in workload.draw_batch())
            start = STOPWATCH.started = time.perf_counter()
            take_step(step, x, y)
            if device.type != "cpu":
                torch.accelerator.synchronize(device)
            times.append(time.perf_counter() - start)
            STOPWATCH.past += times[-1]
            step += 1
        answer({"seconds": sum(times), "steps": len(times), "peak": peak_megabytes(device)})


def main() -> None:
    channel = sys.stdout

    def answer(message: dict[str, Any]) -> None:
        print(json.dumps(message), file=channel, flush=True)

    with tempfile.TemporaryDirectory() as folder, redirect_stdout(sys.stderr):
        try:
            serve(json.loads(sys.argv[1]), Path(folder), answer)
        except Exception as error:
            answer({"error": f"{type(error).__name__}: {str(error).strip().splitlines()[0][:70]}"})


if __name__ == "__main__":
    main()
