"""Check the corpus's labels without Cockpit: each fault shows, and each healthy program learns."""

import argparse
import sys

import torch

from benchmarks.corpus import HALVES, select
from benchmarks.corpus.effects import measure
from benchmarks.corpus.replicas import on_every_rank


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.corpus", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help="a program, a code or a pattern")
    parser.add_argument("--half", choices=HALVES, required=True)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    try:
        programs = select(options.half, options.names)
    except ValueError as error:
        parser.error(str(error))
    torch.set_num_threads(1)
    confirmed = 0
    for program in programs:
        effects = on_every_rank(measure, program, options.seed)
        holds = all(effect.holds for effect in effects)
        confirmed += holds
        print(f"{'ok' if holds else 'NO'}  {program.name:46}", *effects, sep="  ", flush=True)
    print(f"{confirmed} of {len(programs)} labels confirmed")
    return int(confirmed < len(programs))


if __name__ == "__main__":
    sys.exit(main())
