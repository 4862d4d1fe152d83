import math
import statistics
from collections import namedtuple
from dataclasses import dataclass

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from cockpit import probes
from cockpit.checks import moments
from tests.probes.samples import odd_tensors

LINES = {
    "empty": "float32[0, 3] cpu | empty",
    "scalar": "float32[] cpu | 2.5",
    "integer": "int64[2, 3] cpu | min -2, max 4, mean 0.5, std 1.8, 50% zero",
    "unsigned": "uint16[2, 3] cpu | min 0, max 4, mean 1.17, std 1.46, 50% zero",
    "bool": "bool[2, 3] cpu | 2 of 6 true",
    "complex": "complex64[2, 3] cpu | magnitude min 1.5, max 4, mean 2.5, std 1.08",
    "conjugate": "complex64[2, 3] cpu | magnitude min 1.5, max 4, mean 2.5, std 1.08",
    "coo": "float32[2, 3] cpu sparse_coo | min -2, max 4, mean 0.583, std 1.84, 50% zero",
    "csr": "float32[2, 3] cpu sparse_csr | min -2, max 4, mean 0.583, std 1.84, 50% zero",
    "half": "float16[2, 3] cpu | min -2, max 4, mean 0.583, std 1.84, 50% zero",
    "bfloat16": "bfloat16[2, 3] cpu | min -2, max 4, mean 0.583, std 1.84, 50% zero",
    "float8": "float8_e4m3fn[2, 3] cpu | min -2, max 4, mean 0.583, std 1.84, 50% zero",
    "meta": "float32[2, 3] meta | no values",
    "expanded": "float32[4, 3] cpu | min 0, max 1.5, mean 0.5, std 0.707, 67% zero",
    "jagged": "float32[2, ?, 3] cpu jagged | min -2, max 4, mean 0.556, std 1.55, 56% zero",
}


@pytest.mark.parametrize("kind", odd_tensors())
def test_every_kind_of_tensor_has_its_line(kind):
    assert repr(probes.summary(odd_tensors()[kind])) == LINES[kind]


@settings(max_examples=150, deadline=None)
@given(st.lists(st.floats(), min_size=1, max_size=12))
def test_the_numbers_equal_those_of_exact_arithmetic(values):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(moments, "_PIECE", 5)
        found = probes.summary(torch.tensor(values, dtype=torch.float64), quiet=True)
    finite = [value for value in values if math.isfinite(value)]
    assert (found.nans, found.infs) == tuple(sum(map(f, values)) for f in (math.isnan, math.isinf))
    assert found.zeros == finite.count(0)
    assert found.ok == (finite == values)
    assert (found.min, found.max) == (min(finite, default=None), max(finite, default=None))
    if finite:
        rounding = 1e-14 * max(map(abs, finite)) + 1e-320
        assert found.mean == pytest.approx(statistics.mean(finite), rel=0, abs=rounding)
        halved = statistics.pstdev([value / 2**600 for value in finite]) * 2**600
        exact = halved if rounding > 1e100 else statistics.pstdev(finite)
        assert found.std == pytest.approx(exact, rel=0, abs=rounding)


def test_nan_and_inf_are_counted_and_left_out_of_the_moments():
    found = probes.summary(torch.tensor([1, math.nan, 3, -math.inf, math.nan]), "x")
    assert repr(found) == "x: float32[5] cpu | min 1, max 3, mean 2, std 1 | 2 NaN | 1 Inf"
    assert repr(probes.summary(torch.full((2,), math.nan))) == "float32[2] cpu | 2 NaN"


def test_half_precision_does_not_overflow():
    found = probes.summary(torch.tensor([60000.0, -60000.0] * 100).half())
    assert (found.mean, found.std, found.ok) == (0, 60000, True)


def test_large_integers_stay_exact():
    found = probes.summary(torch.tensor([2**63 - 1, 2**62 + 1]))
    assert (found.min, found.max) == (2**62 + 1, 2**63 - 1)


def test_a_sparse_tensor_adds_its_duplicates_and_is_never_made_dense():
    indices = [[0, 0, 5], [1, 1, 5]]
    tensor = torch.sparse_coo_tensor(
        indices, [1.0, 2.0, 2.0], (10**6, 10**6), check_invariants=True
    )
    found = probes.summary(tensor)
    assert (found.max, found.zeros, found.mean) == (
        3,
        10**12 - 2,
        pytest.approx(5e-12, abs=0, rel=1e-12),
    )
    assert ">99% zero" in repr(found)
    assert not tensor.is_coalesced()


def test_a_batch_gets_a_line_for_each_tensor():
    @dataclass
    class Target:
        boxes: torch.Tensor

    pair = namedtuple("pair", "ids mask")(torch.ones(2), torch.zeros(2))
    found = probes.summary({"text": pair, "targets": [Target(torch.ones(1) / 0)], "id": "a"})
    assert list(found) == ["text.ids", "text.mask", "targets[0].boxes"]
    assert repr(found).splitlines()[1] == "text.mask: float32[2] cpu | all 0"
    assert not found.ok


def test_arrays_and_lazy_parameters():
    assert probes.summary(np.arange(4, dtype=">i4")[::-1]).mean == 1.5
    lazy = probes.summary(nn.LazyLinear(3).weight)
    assert repr(lazy) == "float32[?] cpu requires_grad | no values"


@pytest.mark.parametrize(
    ("value", "cause"), [("text", "in this str"), (nn.Linear(1, 1), "state_dict")]
)
def test_a_value_without_tensors_is_refused(value, cause):
    with pytest.raises(TypeError, match=cause):
        probes.summary(value)
