"""Which edits make other code, and which do not."""

import importlib
import os
import subprocess
import sys

import cloudpickle
import pytest
import torch

from cockpit.runners.fingerprints import fingerprint

CELL = '''
import argparse, dataclasses, enum, functools, logging, pathlib
import numpy as np
import torch
import my_helpers

SCALE, UNUSED = 2.0, 1
CONFIG = {"decay": 0.9, "seed": 1}
MASK, TABLE = torch.tensor([1.0, 0.0]), np.array([3, 4])
args = argparse.Namespace(width=8, random_seed=1)
logger = logging.getLogger("one")
WEIGHTS = pathlib.Path("/here/a.pt")
lr = 0.25

class Kind(enum.Enum):
    PLAIN = "plain"

@dataclasses.dataclass
class Options:
    floor: float = 1e-8

OPTIONS = Options(floor=1e-7)

def closing_over(factor):
    return lambda x: x * factor

halve, root = closing_over(0.5), functools.partial(pow, exp=0.75)

@functools.lru_cache
def cached(n):
    return n + 11 if n < 1 else cached(n - 1)

def twice(function):
    @functools.wraps(function)
    def wrapper(x):
        return function(function(x))
    return wrapper

@twice
def decorated(x):
    return x + 12

class Base(torch.optim.SGD):
    power = 3

    @property
    def shift(self):
        return 13

class Mine(Base):
    """A docstring."""
    power = 3

    @torch.no_grad()
    def update(self, x, lr, eps=1e-3):
        """Another."""
        from my_lazy import late
        logger.debug("%s", [lr for _ in x])
        if x in {"a", "b", "c"}:
            pass
        used = MASK, TABLE, WEIGHTS, Kind.PLAIN, OPTIONS.floor, halve, root, cached, decorated
        return my_helpers.clip(x) * SCALE - CONFIG["decay"] * args.width + late(used)
'''
HELPERS = """
LIMIT = 5
def inner(x):
    return min(x, LIMIT)
def clip(x):
    return inner(x)
def unrelated():
    return 14
"""
LAZY = "def late(x):\n    return 15\n"


@pytest.fixture
def define(tmp_path, monkeypatch):
    """Runs the cell, as a notebook does, with its modules in a new folder each time."""

    def run(old="", new=""):
        assert not old or (CELL + HELPERS + LAZY).count(old) == 1
        folder = tmp_path / str(len(list(tmp_path.iterdir())))
        folder.mkdir()
        for name, text in (("my_helpers", HELPERS), ("my_lazy", LAZY)):
            (folder / f"{name}.py").write_text(text.replace(old, new))
            sys.modules.pop(name, None)
        monkeypatch.syspath_prepend(folder)
        importlib.invalidate_caches()
        variables = {"__name__": "__main__"}
        exec(compile(CELL.replace(old, new), f"<cell {folder.name}>", "exec"), variables)
        return variables["Mine"]

    yield run
    sys.modules.pop("my_helpers"), sys.modules.pop("my_lazy", None)


@pytest.mark.parametrize(
    "edit",
    [
        ("* SCALE -", "* SCALE +"),
        ("2.0, 1", "3.0, 1"),
        ("0.9", "0.8"),
        ("[1.0, 0.0]", "[0.0, 1.0]"),
        ("[3, 4]", "[3, 5]"),
        ("width=8", "width=9"),
        ("a.pt", "b.pt"),
        ('"plain"', '"other"'),
        ("1e-7", "1e-6"),
        ("(0.5)", "(0.6)"),
        ("0.75", "0.7"),
        ("n + 11", "n + 1"),
        ("x + 12", "x + 1"),
        ("function(function(x))", "function(x)"),
        ("optim.SGD", "optim.Adam"),
        ('"""\n    power = 3', '"""\n    power = 4'),
        ("return 13", "return 1"),
        ("1e-3", "1e-4"),
        ('"c"', '"d"'),
        ("LIMIT = 5", "LIMIT = 6"),
        ("min(x", "max(x"),
        ("return 15", "return 1"),
    ],
    ids=lambda edit: edit[1],
)
def test_an_edit_of_anything_that_the_code_reaches_shows(define, edit):
    assert fingerprint(define()) != fingerprint(define(*edit))


@pytest.mark.parametrize(
    "edit",
    [
        ("", ""),
        ("        used =", "        # A comment.\n\n        used ="),
        ("A docstring.", "Other words."),
        ('"""Another."""', ""),
        ("clip(x) * SCALE", "clip(\n x,\n) * SCALE"),
        ("import my_helpers", "my_helpers = __import__('my_helpers')"),
        ("2.0, 1", "2.0, 2"),
        ('"seed": 1', '"seed": 2'),
        ("random_seed=1", "random_seed=2"),
        ('"one"', '"two"'),
        ("/here", "/there"),
        ("lr = 0.25", "lr = 0.5"),
        ("return 14", "return 1"),
    ],
    ids=lambda edit: edit[1],
)
def test_comments_layout_paths_and_what_it_does_not_read_do_not(define, edit):
    assert fingerprint(define()) == fingerprint(define(*edit))


def test_building_an_optimizer_changes_nothing(define):
    before = fingerprint(kind := define())
    kind([torch.zeros(1, requires_grad=True)], 0.1)
    assert fingerprint(kind) == before


@pytest.mark.slow
def test_another_process_finds_the_same(define, tmp_path):
    kind = define("@functools.lru_cache", "")  # That cannot be pickled.
    kind([torch.zeros(1, requires_grad=True)], 0.1)
    code = "import pickle, sys; from cockpit.runners.fingerprints import fingerprint as f; "
    code += "print(f(pickle.load(sys.stdin.buffer)))"
    environment = os.environ | {"PYTHONHASHSEED": "1", "PYTHONPATH": os.pathsep.join(sys.path)}
    found = subprocess.check_output(
        [sys.executable, "-c", code], input=cloudpickle.dumps(kind), env=environment
    )
    assert found.decode().strip() == fingerprint(kind)
