from functools import cache

import pytest

from cockpit.drills import episode
from cockpit.drills.training import train
from tests.dashboard.browser import browser, page

__all__ = ["browser", "page"]

_train_once = cache(train)


@pytest.fixture
def remembered_runs(monkeypatch):
    """Each recipe trains once for all tests. That it would give the same run has its own tests."""
    monkeypatch.setattr(episode, "train", _train_once)
