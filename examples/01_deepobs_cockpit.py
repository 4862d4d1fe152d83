"""Track SGD on a DeepOBS test problem.

    python examples/01_deepobs_cockpit.py --lr 0.1

What `run` is not given here becomes a flag: try --help, or --num_epochs 20.
"""

from torch.optim import SGD

from cockpit.runners.scheduled_runner import ScheduleCockpitRunner

hyperparameters = {
    "lr": {"type": float, "default": 0.1},
    "momentum": {"type": float, "default": 0.0},
    "nesterov": {"type": bool, "default": False},
}

runner = ScheduleCockpitRunner(SGD, hyperparameters)
result = runner.run(
    testproblem="quadratic_deep",
    track_interval=1,
    plot_interval=10,  # In epochs. A live window opens where there is a display.
    lr_schedule=lambda num_epochs: lambda epoch: 0.95**epoch,
)

losses = result["test_losses"]
print(f"The test loss went from {losses[0]:.4f} to {losses[-1]:.4f}.")
