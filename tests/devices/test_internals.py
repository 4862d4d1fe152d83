"""A private name that PyTorch drops costs a feature and gives one warning."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from cockpit.internals import NAMES, Absent, Feature, internal
from tests.devices.without_a_name import train

ROOT = Path(__file__).parents[2]
FEATURES = {name: feature for feature, names in NAMES.items() for name in names}
KEPT = {
    Feature.STEPS: (),
    Feature.REPLAYS: ("grad_norm", "update_size"),
    Feature.SAVED_TENSORS: ("grad_norm", "update_size"),
}


def test_this_release_of_torch_has_them_all():
    assert [name for name in FEATURES if internal(name) is Absent] == []


def test_the_architecture_lists_each_name():
    page = (ROOT / "docs" / "architecture.md").read_text(encoding="utf-8")
    assert [name for name in FEATURES if f"`{name.rpartition('.')[2]}`" not in page] == []


@pytest.fixture(scope="module")
def outcomes():
    command = [sys.executable, "-m", "tests.devices.without_a_name", *FEATURES]
    printed = subprocess.run(command, cwd=ROOT, check=True, stdout=subprocess.PIPE, text=True)
    return {k: v for line in printed.stdout.splitlines() for k, v in json.loads(line).items()}


@pytest.fixture(scope="module")
def whole():
    return train(tracked=True)[0].output[1]


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="each case is forked")
@pytest.mark.parametrize("name", FEATURES)
def test_training_goes_on_without(name, outcomes, whole):
    found, feature = outcomes[name], FEATURES[name]
    assert "error" not in found, found["error"]
    (warning,) = found["warnings"]
    assert feature.value in warning
    assert name in warning
    assert found["is_untouched"]
    assert found["metrics"] == {"valid_loss": 1.0}
    assert found["values"] == {key: whole[key] for key in KEPT.get(feature, whole)}
