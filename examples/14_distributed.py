"""Data-parallel training: `torchrun --nproc-per-node 2 examples/14_distributed.py`."""

import argparse
import os
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

from cockpit import Cockpit
from cockpit.data import load_digits
from cockpit.demo import digits_cnn

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--steps", type=int, default=200)
parser.add_argument("--fsdp", action="store_true", help="shard the parameters with FSDP2")
parser.add_argument("--out", type=Path, default="runs/distributed")
args = parser.parse_args()
if "RANK" not in os.environ:
    parser.error("start this with: torchrun --nproc-per-node 2 examples/14_distributed.py")

dist.init_process_group("gloo")
torch.manual_seed(0)
data, network, lossfunc = load_digits(), digits_cnn(), nn.CrossEntropyLoss()
if args.fsdp:
    model = fully_shard(network, mesh=dist.init_device_mesh("cpu", (dist.get_world_size(),)))
else:
    model = DistributedDataParallel(network)
optimizer = torch.optim.SGD(model.parameters(), lr=0.15)

# Every rank makes one. Together they measure the global batch, and rank 0 writes the log.
cockpit = Cockpit([model, lossfunc], args.out / "digits", track_interval=5, optimizer=optimizer)

torch.manual_seed(1 + dist.get_rank())  # each rank draws samples of its own
for step in range(args.steps):
    images, labels = data.train.sample(32)
    optimizer.zero_grad()
    loss = lossfunc(model(images), labels)
    with cockpit(step):
        loss.backward()
    optimizer.step()

cockpit.close()
cockpit.plot(show_plot=False, save_plot=True)
if dist.get_rank() == 0:
    print(f"Wrote digits.json and its panel to {args.out}")
dist.destroy_process_group()
