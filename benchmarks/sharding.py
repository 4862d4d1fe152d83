"""Under FSDP2, the memory that Cockpit adds to each rank, and the bytes that a rank sends.

python -m benchmarks.sharding --ranks 2 4 8      (Linux)
"""

import argparse
import ctypes
import gc
import re
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch._dynamo  # once, and not on each rank
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

from benchmarks.forks import on_ranks
from cockpit import Cockpit
from cockpit import quantities as q
from cockpit.capture import shards
from cockpit.memory import trim
from cockpit.threads import replaced

_MIB, _M_MMAP_THRESHOLD = 2**20, -3
_BATCH, _LENGTH, _CLASSES = 4, 8, 10
# The steps up to one are tracked. The last is only inspected, by diagnosis.
_LAST_TRACKED, _STEPS = 1, 5
# Beside the economy configuration: further quantities, and whether a rank may hold all weights.
_SETTINGS = {
    "Economy, weights held whole": ((), True),
    "Economy, weights by layer": ((), False),
    "With CABS and BatchSharpness, by layer": ((q.CABS, q.BatchSharpness), False),
}


class Result(NamedTuple):
    """In bytes."""

    peak: int
    tracked: int
    ordinary: int


def _transformer(width: int, layers: int) -> nn.Sequential:
    torch.manual_seed(0)
    layer = partial(nn.TransformerEncoderLayer, width, 4, 4 * width, 0.0, batch_first=True)
    return nn.Sequential(*(layer() for _ in range(layers)), nn.Linear(width, _CLASSES))


def _resident(field: str) -> int:
    status = Path("/proc/self/status").read_text()
    return 1024 * int(re.findall(rf"{field}:\s*(\d+)", status)[0])


def _train(mesh: Any, width: int, layers: int, setting: str | None) -> Result:
    gc.collect()
    trim()
    before, model = _resident("VmRSS"), _transformer(width, layers)
    for unit in (*model[:-1], model):
        fully_shard(unit, mesh=mesh)
    optimizer, cockpit, sent = torch.optim.AdamW(model.parameters(), 1e-4), None, [0]
    trim()
    Path("/proc/self/clear_refs").write_text("5")  # The peak starts here.
    if setting is not None:
        quantities = [*q.configuration("economy"), *(kind() for kind in _SETTINGS[setting][0])]
        for quantity in quantities:
            quantity.schedule = lambda step: step <= _LAST_TRACKED
        cockpit = Cockpit(model, quantities=quantities, optimizer=optimizer, strict=True)
    torch.manual_seed(dist.get_rank())
    for step in range(_STEPS):
        optimizer.zero_grad()
        logits = model(torch.randn(_BATCH, _LENGTH, width)).mean(1)
        loss = F.cross_entropy(logits, torch.randint(_CLASSES, (_BATCH,)))
        with cockpit(step) if cockpit else nullcontext():
            loss.backward()
        optimizer.step()
        sent.append(cockpit._ranks.link.sent if cockpit and cockpit._ranks.link else 0)
    if cockpit:
        cockpit.close()
    tracked = sent[_LAST_TRACKED + 1] - sent[_LAST_TRACKED]
    return Result(_resident("VmHWM") - before, tracked, sent[-1] - sent[-2])


def _on_a_rank(width: int, layers: int) -> dict[Any, Result]:
    # So that the memory of a freed tensor leaves the process at once.
    ctypes.CDLL(None).mallopt(_M_MMAP_THRESHOLD, 2**14)
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    _train(mesh, 8, 1, [*_SETTINGS][-1])  # which loads the code
    found: dict[Any, Result] = {None: _train(mesh, width, layers, None)}
    for setting, (_, is_whole) in _SETTINGS.items():
        with replaced(shards, "LARGEST_WHOLE", shards.LARGEST_WHOLE * is_whole):
            found[setting] = _train(mesh, width, layers, setting)
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--ranks", type=int, nargs="+", default=[2, 4, 8])
    parser.add_argument("--width", type=int, default=384)
    parser.add_argument("--layers", type=int, default=4)
    options = parser.parse_args()
    with torch.device("meta"):
        weights = sum(p.nbytes for p in _transformer(options.width, options.layers).parameters())
    print(
        f"The weights take {weights / _MIB:.0f} MiB. Each figure is the largest over the ranks.\n"
    )
    print("| Ranks | Setting | Plain peak | Added | Sent, tracked | Sent, inspected |")
    print("|---" * 6 + "|")
    for size in options.ranks:
        by_rank = on_ranks(size, partial(_on_a_rank, options.width, options.layers), 600, 3600)
        plain = max(found[None].peak for found in by_rank)
        for key in filter(None, by_rank[0]):
            added = max(found[key].peak - found[None].peak for found in by_rank)
            _, tracked, ordinary = map(max, zip(*(found[key] for found in by_rank), strict=True))
            sizes = (f"{size / _MIB:.0f} MiB" for size in (plain, added, tracked))
            cells = str(size), key, *sizes, f"{ordinary / 1024:.1f} KiB"
            print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
