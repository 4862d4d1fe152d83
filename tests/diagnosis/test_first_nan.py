"""The first NaN is blamed on what made it, and its batch is kept in whatever form it came."""

import enum
import shutil
from collections import namedtuple
from dataclasses import dataclass
from types import MappingProxyType, SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn

from cockpit import Cockpit
from cockpit.checks.monitor import NanCase
from cockpit.quantities import Loss
from tests.diagnosis.training import Apply


def first_step(model, batch, logpath=None):
    cockpit = Cockpit(model, logpath, quantities=[Loss])
    loss = model(batch).square().mean()
    with cockpit(0):
        loss.backward()
    cockpit.close()
    return cockpit


def holed():
    x = torch.randn(8, 4, generator=torch.Generator().manual_seed(0))
    x[0, 2] = torch.nan
    return x


MASKS = {
    "nan_to_num": torch.nan_to_num,
    "where": lambda x: torch.where(x.isnan(), 0, x),
    "masked_fill_": lambda x: x.clone().masked_fill_(x.isnan(), 0),
    "another row": lambda x: x[1:],
}


@pytest.mark.parametrize("mask", MASKS.values(), ids=MASKS)
def test_a_masked_nan_in_the_input_is_not_blamed(mask):
    (finding,) = first_step(
        nn.Sequential(Apply(mask), nn.Linear(4, 4), Apply(torch.sqrt)), holed()
    ).diagnose()
    assert (finding.where, finding.evidence["origin"]) == ("2", "forward")
    assert "sqrt" in finding.message


def test_a_masked_nan_is_not_blamed_for_the_losss_own():
    model = nn.Sequential(Apply(torch.nan_to_num), nn.Linear(4, 4))
    cockpit = Cockpit(model, quantities=[Loss])
    loss = model(holed()).log().mean()
    with cockpit(0):
        loss.backward()
    assert [finding.where for finding in cockpit.diagnose()] == ["loss"]


def test_one_that_is_masked_too_late_is_blamed_for_the_gradient():
    (finding,) = first_step(
        nn.Sequential(nn.Linear(4, 4), Apply(torch.nan_to_num)), holed()
    ).diagnose()
    assert (finding.evidence["origin"], finding.where) == ("input", "input column 2")


class Split(enum.Enum):
    TRAIN = 1


@dataclass
class Fields:
    features: torch.Tensor
    split: Split = Split.TRAIN


@dataclass(frozen=True, slots=True)
class Slots:
    features: torch.Tensor


class WithMethods:
    def __init__(self, x):
        self._parts = {"x": x, "order": np.arange(len(x))}

    @property
    def features(self):
        return self._parts["x"][self._parts["order"]]


FORMS = [Fields, Slots, WithMethods, namedtuple("Named", ["features"])]


@pytest.mark.parametrize("form", FORMS)
def test_the_batch_keeps_its_class(form, tmp_path):
    model = nn.Sequential(Apply(lambda batch: batch.features), nn.Linear(4, 4), Apply(torch.sqrt))
    x = holed().nan_to_num()
    cockpit = first_step(model, form(x), tmp_path / "run")
    for case in (cockpit.first_nan, NanCase.load(tmp_path / "run.nan.pt")):
        assert type(case.args[0]) is form
        assert torch.equal(case.args[0].features, x)
        assert getattr(case.args[0], "split", Split.TRAIN) is Split.TRAIN
        assert case.origin(model)["where"] == "2"
        assert case.replay(model).isnan().any()


def test_a_read_only_mapping_comes_back_as_a_dict():
    model = nn.Sequential(Apply(lambda batch: batch["x"]), nn.Linear(4, 4))
    case = first_step(model, MappingProxyType({"x": holed()})).first_nan
    assert case.origin(model)["where"] == "input column 2"


def test_a_class_that_is_unknown_or_has_a_finaliser_is_not_made(tmp_path):
    class Closing(Fields):
        def __del__(self): ...

    model = nn.Sequential(Apply(lambda batch: batch.features), nn.Linear(4, 4))
    assert (
        type(first_step(model, Closing(holed()), tmp_path / "run").first_nan.args[0])
        is SimpleNamespace
    )
    data = torch.load(tmp_path / "run.nan.pt", weights_only=True)
    data["args"][0]["__cockpit_class__"] = "not_loaded:Batch"
    torch.save(data, tmp_path / "other.pt")
    assert NanCase.load(tmp_path / "other.pt").replay(model).isnan().any()


@pytest.mark.filterwarnings("ignore:.*written again")
def test_the_case_is_saved_though_the_folder_of_the_log_has_just_been_removed(tmp_path):
    model = nn.Linear(2, 1)
    cockpit = Cockpit(model, tmp_path / "runs" / "a", quantities=[], strict=True)
    shutil.rmtree(tmp_path / "runs")
    with cockpit(0):
        model(torch.full((3, 2), torch.nan)).sum().backward()
    cockpit.close()
    assert sorted(path.name for path in (tmp_path / "runs").iterdir()) == ["a.json", "a.nan.pt"]
