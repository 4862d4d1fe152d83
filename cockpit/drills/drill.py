"""The drills as a Python class."""

import hashlib
from collections.abc import Mapping
from typing import Any

from cockpit.drills.actions import complete
from cockpit.drills.episode import Episode
from cockpit.drills.errors import DrillError, choice, quoted
from cockpit.drills.observation import observe
from cockpit.drills.recipe import Number
from cockpit.drills.tasks import TASKS
from cockpit.log import Log

SEEDS = Number(0, 2**32 - 1, whole=True)


class Drill:
    """A broken training run to inspect, repair and diagnose.

    `reset` and `step` return `{"observation": ..., "reward": ..., "done": ...}`, as plain data.
    Either raises `DrillError` for a bad request, and then the episode is as it was.

    Example:
        drill = Drill()
        drill.reset("task_001", seed=3)
        drill.step({"action_type": "inspect_gradients"})
        drill.step("modify_config", target="learning_rate", value=0.02)
        drill.step("restart_run")
        result = drill.step("mark_diagnosed", diagnosis="lr_too_high")
    """

    def __init__(self) -> None:
        self._episode: Episode | None = None

    def reset(self, task_id: str = "random", seed: int = 0) -> dict[str, Any]:
        """Train a task's broken run. With "random" the seed picks the task, and does not tell."""
        task_id = choice(task_id, "task_id", (*TASKS, "random"))
        seed = SEEDS.checked(seed, "seed")
        if task_id == "random":
            task_id = list(TASKS)[hashlib.sha256(b"%d" % seed).digest()[0] % len(TASKS)]
        self._episode = Episode(task_id, seed)
        return self._result(0.0)

    def step(self, action: Mapping[str, Any] | str = "", /, **fields: Any) -> dict[str, Any]:
        """Take an action, given as the protocol's mapping or as its type and fields."""
        episode = self._started()
        if episode.done:
            raise DrillError("the episode is over; reset starts another", "out_of_order")
        if isinstance(action, str):
            action = {"action_type": action or None}
        if not isinstance(action, Mapping):
            raise DrillError(f"an action is a mapping with an action_type; got {quoted(action)}")
        return self._result(episode.take(complete({**action, **fields})))

    @property
    def log(self) -> Log:
        """Cockpit's log of the latest run. It does not name the task."""
        return self._started().run.log

    def _started(self) -> Episode:
        if self._episode is None:
            raise DrillError("there is no episode yet; reset starts one", "out_of_order")
        return self._episode

    def _result(self, reward: float) -> dict[str, Any]:
        episode = self._started()
        return {"observation": observe(episode), "reward": reward, "done": episode.done}
