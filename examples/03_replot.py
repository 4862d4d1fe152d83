"""Read a saved log and draw it again, with neither the model nor torch."""

import argparse
import sys
from pathlib import Path

from cockpit import CockpitPlotter, LogError, read_log

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("log", nargs="?", default="cockpit-demo/digits.json")
parser.add_argument("--discard", type=int, default=100, help="the first step of the late view")
parser.add_argument("--frames", type=int, default=12, help="of the animation")
parser.add_argument("--out", type=Path, default="runs/replot")
args = parser.parse_args()

try:
    log = read_log(args.log)
except LogError as error:
    sys.exit(f"error: {error}\nName a log, or make one with `cockpit demo`.")

steps, losses = log.series("mini_batch_loss")
if steps:
    print(f"The loss went from {losses[0]:.3g} to {losses[-1]:.3g} at step {steps[-1]}.")

plotter = CockpitPlotter(log)
files = [
    plotter.save(args.out / "early.png", show_log_iter=True),
    plotter.save(args.out / "late.pdf", discard=args.discard),
    plotter.save(args.out / "secondary.svg", screen="secondary"),
    plotter.build_animation(args.out / "run.gif", frames=args.frames),
]
print(f"Wrote {', '.join(file.name for file in files)} to {args.out}")
