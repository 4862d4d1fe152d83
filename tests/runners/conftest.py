import io
import pickle

import pytest


@pytest.fixture
def without_processes(monkeypatch):
    """Spare each run the seconds that a new process takes to import torch."""

    def run_here(sent):
        packed = io.BytesIO(sent.packed)
        _, call = pickle.load(packed), pickle.load(packed)
        call()
        return sent.number, None

    monkeypatch.setattr("cockpit.runners.sweep.PackedCall.run", run_here)
