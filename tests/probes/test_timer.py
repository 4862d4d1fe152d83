import asyncio
from types import SimpleNamespace

import pytest
import torch

from cockpit import probes
from cockpit.probes import timing


@pytest.fixture(autouse=True)
def clock(monkeypatch):
    clock = SimpleNamespace(now=0.0, perf_counter=lambda: clock.now)
    monkeypatch.setattr(timing, "time", clock)
    return clock


def test_a_block_may_be_timed_again(clock, caplog):
    watch = probes.timer("load")
    assert repr(watch) == "load: nothing timed yet"
    for seconds in (0.25, 2.75):
        with watch:
            clock.now += seconds
    assert (watch.seconds, watch.total, watch.count) == (2.75, 3, 2)
    assert caplog.messages == ["load: 250 ms", "load: 2.75 s (mean of 2: 1.50 s)"]


@pytest.mark.parametrize("decorator", [lambda f: probes.timer(f), lambda f: probes.timer()(f)])
def test_a_function_keeps_its_name_and_result_and_may_recurse(clock, decorator):
    @decorator
    def depth(n):
        clock.now += 1
        return 0 if n == 0 else 1 + depth(n - 1)

    assert (depth(2), depth.__name__) == (2, "depth")
    assert (depth.timer.seconds, depth.timer.total) == (3, 6)
    assert depth.timer.name.endswith("depth")


def test_a_coroutine_is_timed_to_its_end(clock):
    @probes.timer
    async def fetch():
        await asyncio.sleep(0)
        clock.now += 4
        return "batch"

    assert (asyncio.run(fetch()), fetch.timer.seconds) == ("batch", 4)


def test_an_exception_passes_through(clock, caplog):
    with pytest.raises(KeyError), probes.timer("step"):
        clock.now += 1
        raise KeyError
    assert caplog.messages == ["step: 1.00 s, ended by KeyError"]


@pytest.mark.parametrize(("in_use", "seconds"), [(True, 2), (False, 0)])
def test_it_waits_for_its_own_kernels_and_starts_no_device(clock, monkeypatch, in_use, seconds):
    queue = [100.0]  # from before the block

    def synchronize():
        while queue:
            clock.now += queue.pop()

    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: in_use)
    monkeypatch.setattr(torch.cuda, "synchronize", synchronize)
    with probes.timer() as watch:
        queue.append(2.0)
    assert watch.seconds == seconds


def test_what_cannot_be_timed():
    with pytest.raises(TypeError, match="generator"):
        probes.timer(lambda: (yield))
    with pytest.raises(TypeError, match="a name or a function"):
        probes.timer(3)
