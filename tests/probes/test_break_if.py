import io
import math
import sys
from unittest.mock import Mock

import numpy as np
import pytest
import torch

from cockpit import probes
from tests.probes.samples import odd_tensors


@pytest.fixture
def hook(monkeypatch):
    monkeypatch.delenv("PYTHONBREAKPOINT", raising=False)
    monkeypatch.setattr(sys, "breakpointhook", hook := Mock())
    return hook


@pytest.fixture
def plain_python(monkeypatch):
    monkeypatch.delenv("PYTHONBREAKPOINT", raising=False)
    monkeypatch.setattr(sys, "breakpointhook", sys.__breakpointhook__)


class Terminal(io.StringIO):
    def isatty(self):
        return True


@pytest.mark.parametrize(
    ("condition", "holds"),
    [
        (True, True),
        (0, False),
        (torch.tensor([1, math.nan]).isnan(), True),
        (torch.zeros(3) > 0, False),
        (np.array([False, True]), True),
        (lambda: torch.tensor(False), False),
        *((tensor, kind not in ("empty", "meta")) for kind, tensor in odd_tensors().items()),
    ],
)
def test_it_stops_just_when_the_condition_holds(hook, condition, holds):
    assert probes.break_if(condition) is holds
    assert hook.called == holds


def test_once_is_per_line(hook):
    for _ in range(3):
        probes.break_if(True, once=True)
        probes.break_if(True, once=True)
    assert hook.call_count == 2


def test_pdb_opens_in_the_callers_frame(plain_python, monkeypatch, capsys, caplog):
    monkeypatch.setattr(sys, "stdin", Terminal("p 2 * loss\ncontinue\n"))
    monkeypatch.setitem(sys.modules, "readline", None)
    loss = 21
    probes.break_if(loss > 20, "the loss is high")
    assert "(Pdb) 42" in capsys.readouterr().out
    assert caplog.messages[0].endswith(": the loss is high")


def test_a_job_without_a_terminal_goes_on(plain_python, monkeypatch, caplog):
    monkeypatch.setattr(sys, "stdin", io.StringIO())
    assert probes.break_if(True)
    assert "no terminal" in caplog.text and "test_a_job_without" in caplog.records[0].stack_info


def test_pythonbreakpoint_turns_it_off(plain_python, monkeypatch, capsys):
    monkeypatch.setattr(sys, "stdin", Terminal("continue\n"))
    monkeypatch.setenv("PYTHONBREAKPOINT", "0")
    assert probes.break_if(True)
    assert "(Pdb)" not in capsys.readouterr().out
