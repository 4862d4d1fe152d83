import inspect
import tracemalloc

import pytest
import torch
from torch import nn

from cockpit import probes
from tests.probes.samples import odd_tensors


def test_a_storage_counts_once_and_a_gradient_counts():
    with probes.memory_growth() as grown:
        layer = nn.Linear(301, 203, bias=False)
        layer.weight.sum().backward()
        views = layer.weight.data[:5], layer.weight.data.flatten()[1:]
    assert len(views) == 2
    assert grown.tensors == [("cpu", "float32[203, 301]", 2, 2 * 4 * 203 * 301)]
    assert "+477.4 KiB  +2 x float32[203, 301]" in repr(grown)


def test_a_list_of_losses_shows_as_graphs_kept_alive():
    layer = nn.Linear(2, 1)
    with probes.memory_growth() as grown:
        losses = [layer(torch.ones(2)).sum() for _ in range(7)]
    assert grown.with_graph == len(losses)


def test_pythons_allocations_are_given_by_line_and_tracing_ends():
    with probes.memory_growth() as grown:
        kept, line = bytearray(3_000_000), inspect.currentframe().f_lineno
    assert grown.python[0].line == f"{__file__}:{line}"
    assert len(kept) <= grown.python[0].bytes < len(kept) + 1000
    assert not tracemalloc.is_tracing()


@pytest.mark.slow
def test_the_users_own_tracing_goes_on():
    tracemalloc.start()
    try:
        kept = bytearray(3_000_000)
        assert probes.memory().python[0].bytes >= len(kept)
        with probes.memory_growth() as grown:
            del kept
        assert grown.python[0].bytes <= -3_000_000 and tracemalloc.is_tracing()
    finally:
        tracemalloc.stop()


def test_every_kind_of_tensor_may_be_alive():
    alive = odd_tensors(), nn.LazyLinear(2), torch.ones(10**6, 10**6, device="meta")
    sparse = torch.eye(1001).to_sparse()
    found = probes.memory(top=1)
    assert alive and sparse.is_sparse and found.python is None
    assert [g.bytes for g in found.tensors if g.outline == "float32[1001, 1001]"] == [
        1001 * (16 + 4)
    ]
    assert list(found.tensor_bytes) == ["cpu"] and found.process > 10**7
    assert len(found.tensors) > repr(found).count(" x ") == 1
    with pytest.raises(ValueError, match="top"):
        probes.memory(-1)


def test_cuda_is_read_for_the_devices_in_use(monkeypatch):
    answers = {
        "memory_allocated": 2**30,
        "memory_reserved": 2**31,
        "max_memory_allocated": 3 * 2**29,
        "max_memory_reserved": 2**31,
    }
    for name, answer in answers.items():
        monkeypatch.setattr(torch.cuda, name, lambda index, answer=answer: index * answer)
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    found = probes.memory()
    assert list(found.cuda) == ["cuda:1"]
    assert "1.0 GiB  allocated, 2.0 GiB reserved, peak 1.5 GiB" in repr(found)
