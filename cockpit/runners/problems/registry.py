"""Problems by name."""

import difflib
import importlib
import importlib.util
from dataclasses import replace
from operator import attrgetter
from typing import Any, NamedTuple, TypeVar

from cockpit.errors import reason_of
from cockpit.runners.problems.catalogue import BUILT_IN
from cockpit.runners.problems.deepobs_style import DeepOBSProblem
from cockpit.runners.problems.problem import Problem, check_name

_Given = TypeVar("_Given")
AnyProblem = Problem | DeepOBSProblem

_built_in = {problem.name: problem for problem in BUILT_IN}
_registered: dict[str, AnyProblem] = {}


class ProblemDescription(NamedTuple):
    """None stands for no default, and for a count that is not known without the data."""

    name: str
    dataset: str
    parameters: int | None
    batch_size: int | None
    num_epochs: int | None
    description: str


def describe_problems() -> list[ProblemDescription]:
    """The built-in and the registered problems. No network is built and no data is read."""
    fields = attrgetter(*ProblemDescription._fields)
    return [ProblemDescription(*fields(problem)) for problem in (_built_in | _registered).values()]


def register_problem(problem: _Given, name: str | None = None) -> _Given:
    """Make a `Problem` or a DeepOBS-style class known by name, in this process.

    It returns the problem, so it also decorates a class. Registering a name again replaces its
    problem, as when a notebook cell runs twice. A built-in name is refused.
    """
    found = find_problem(problem)
    if name is not None:
        found = replace(found, name=check_name(name))
    if found.name in _built_in:
        raise ValueError(f"{found.name} is a built-in problem; give yours another name")
    _registered[found.name] = found
    return problem


def get_problem(name: str) -> Problem:
    """The `Problem` of that name, say to make a variant with `dataclasses.replace`."""
    if not isinstance(problem := find_problem(name), Problem):
        raise TypeError(f"{name} is written in DeepOBS's style, so it is not a Problem")
    return problem


def find_problem(given: Any) -> AnyProblem:
    """What `testproblem=` stands for. Either kind has `name`, `batch_size` and `num_epochs`."""
    if isinstance(given, AnyProblem):
        return given
    if not isinstance(given, str):
        return DeepOBSProblem.of(given)
    known = _built_in | _registered
    if given in known:
        return known[given]
    module, colon, attribute = given.partition(":")
    if colon:
        return find_problem(imported(module, attribute, "problem"))
    # DeepOBS's way: a module that holds a class of its own name.
    if given.isidentifier() and given != "__main__" and importlib.util.find_spec(given):
        return find_problem(imported(given, given, "problem"))
    close = difflib.get_close_matches(given.lower(), known)
    hint = f"did you mean {' or '.join(close)}?" if close else f"there are {', '.join(known)}"
    raise ValueError(f"unknown problem {given!r}; {hint}")


def imported(module: str, attribute: str, kind: str) -> Any:
    """What `module:attribute` names. `kind` is for the messages."""
    try:
        found = getattr(importlib.import_module(module), attribute, None)
    except Exception as error:  # Importing runs the user's code.
        hint = "; write the module's name, without .py" if module.endswith(".py") else ""
        raise ValueError(
            f"the {kind}'s module {module!r} cannot be imported: {reason_of(error)}{hint}"
        ) from error
    if found is None:
        raise ValueError(f"the module {module!r} has no {kind} named {attribute!r}")
    return found
