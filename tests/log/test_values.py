import enum
import math
from pathlib import PurePosixPath

import numpy as np
import pytest

from cockpit.log import header, plain


class Phase(str, enum.Enum):
    TRAIN = "train"


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        (np.float32(0.5), 0.5),
        (np.float64(0.5), 0.5),
        (np.longdouble(0.5), 0.5),
        (np.int64(3), 3),
        (np.bool_(True), True),
        (np.str_("a"), "a"),
        (np.arange(4).reshape(2, 2), [[0, 1], [2, 3]]),
        ((1, [np.float64(2), None]), [1, [2.0, None]]),
        ({np.int64(1): PurePosixPath("a/b")}, {"1": "a/b"}),
        (Phase.TRAIN, "train"),
        ([math.nan, -math.inf], [math.nan, -math.inf]),
    ],
)
def test_plain_gives_built_in_types(value, expected):
    assert repr(plain(value)) == repr(expected)


def test_plain_takes_tensors():
    import torch

    assert plain(torch.ones(2, dtype=torch.bfloat16, requires_grad=True)) == [1.0, 1.0]
    assert plain(torch.Size([2, 3])) == [2, 3]
    with pytest.raises(TypeError, match="Tensor"):
        plain(torch.ones(2, device="meta"))


def test_plain_copies():
    numbers = [1.0]
    assert plain({"a": numbers})["a"] is not numbers


@pytest.mark.parametrize(
    ("value", "cause"),
    [([object()], "object"), (np.array([1j]), "complex"), (b"", "bytes"), ({0.5: 1}, "key")],
)
def test_plain_names_what_it_refuses(value, cause):
    with pytest.raises(TypeError, match=cause):
        plain(value)


def test_plain_refuses_a_cycle():
    cycle = []
    cycle.append(cycle)
    with pytest.raises(TypeError, match="contains itself"):
        plain(cycle)


def test_header_is_plain_data():
    assert header([{"name": "w", "shape": (2, 3)}], seed=np.int64(1)) == {
        "format": "cockpit-log",
        "version": 1,
        "parameters": [{"name": "w", "shape": [2, 3]}],
        "seed": 1,
    }
