"""The test problems, and what it takes to add one. See docs/problems.md."""

from cockpit.runners.problems.batches import Data, Samples
from cockpit.runners.problems.problem import Problem
from cockpit.runners.problems.registry import (
    ProblemDescription,
    describe_problems,
    find_problem,
    get_problem,
    register_problem,
)

__all__ = [
    "Data",
    "Problem",
    "ProblemDescription",
    "Samples",
    "describe_problems",
    "find_problem",
    "get_problem",
    "register_problem",
]
