"""Peak memory of fine-tuning with and without Cockpit: `python -m benchmarks.large_models`.

Downloads distilbert/distilgpt2. Each run is a process of its own.
"""

import argparse
import json
import resource
import subprocess
import sys
import time
from collections import Counter
from collections.abc import Callable
from contextlib import nullcontext, redirect_stdout

import torch
from torch import Tensor, nn

from cockpit import Cockpit

Problem = tuple[nn.Module, Callable[[], Tensor], int]


def distilgpt2() -> Problem:
    """8 micro-batches of 8 x 64 tokens, padded."""
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2").train()

    def loss() -> Tensor:
        ids, mask = torch.randint(50257, (8, 64)), torch.arange(64) < torch.randint(32, 65, (8, 1))
        return model(ids, attention_mask=mask, labels=ids.masked_fill(~mask, -100)).loss

    return model, loss, 8


def vit() -> Problem:
    """timm's vit_base_patch32_224 (88M parameters), 8 micro-batches of 8 images."""
    import timm

    model = timm.create_model("vit_base_patch32_224", num_classes=10)

    def loss() -> Tensor:
        return nn.functional.cross_entropy(
            model(torch.randn(8, 3, 224, 224)), torch.randint(10, (8,))
        )

    return model, loss, 8


PROBLEMS = {"distilgpt2": distilgpt2, "vit": vit}


def train(name: str, tracked: bool, steps: int) -> dict[str, object]:
    torch.manual_seed(0)
    model, loss_of, micro_batches = PROBLEMS[name]()
    optimizer = torch.optim.AdamW(model.parameters(), 5e-5)
    cockpit = Cockpit(model, None, 1, quantities="economy", strict=True) if tracked else None
    for step in range(steps):
        start = time.perf_counter()
        optimizer.zero_grad()
        for index in range(micro_batches):
            loss = loss_of() / micro_batches
            with cockpit(step, last=index == micro_batches - 1) if cockpit else nullcontext():
                loss.backward()
        optimizer.step()
    found: dict[str, object] = {"last step (s)": round(time.perf_counter() - start, 1)}
    found["peak (MB)"] = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 // 10**6
    if cockpit:
        with redirect_stdout(None):
            rows = cockpit.explain().splitlines()[1:]
        found["engines"] = Counter(row.split()[1] for row in rows)
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=PROBLEMS, default=list(PROBLEMS))
    parser.add_argument("--steps", type=int, default=3)
    parser.add_argument("--only", choices=["plain", "economy"], help="run here, and print JSON")
    options = parser.parse_args()
    for name in options.models:
        if options.only:
            print(json.dumps(train(name, options.only == "economy", options.steps)))
            continue
        for mode in ("plain", "economy"):
            command = [sys.executable, "-m", __spec__.name, "--models", name, "--only", mode]
            output = subprocess.check_output([*command, "--steps", str(options.steps)], text=True)
            print(name, mode, output.strip(), flush=True)


if __name__ == "__main__":
    main()
