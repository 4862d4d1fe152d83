"""What a budget really costs over a run: `python -m benchmarks.budget`."""

import argparse

from benchmarks.processes import Job, Worker
from benchmarks.workloads import WORKLOADS

_TURN_SECONDS = 0.5


def overhead(workload: str, budget: float, seconds: float, device: str) -> str:
    """The same steps with and without Cockpit, in turns. Its first step and imports count."""
    tracked = Job(workload, "ours", {"quantities": "full", "budget": budget}, device)
    with Worker(Job(workload, device=device)) as plain, Worker(tracked) as ours:
        for worker in (plain, ours):
            worker.train(0, 0)  # both have started
        without = with_cockpit = steps = 0.0
        while with_cockpit < seconds:
            turn = plain.train(_TURN_SECONDS)
            without += turn.seconds
            with_cockpit += ours.train(0, turn.steps).seconds
            steps += turn.steps
    return f"{with_cockpit / without - 1:.1%} over {steps:.0f} steps and {with_cockpit:.0f} s"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--budget", type=float, default=0.05)
    parser.add_argument("--seconds", type=float, default=180)
    parser.add_argument("--device", default="cpu")
    options = parser.parse_args()
    for name in options.workloads:
        print(name, overhead(name, options.budget, options.seconds, options.device), flush=True)


if __name__ == "__main__":
    main()
