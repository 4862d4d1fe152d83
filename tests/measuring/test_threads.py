"""Other threads keep their random numbers, their state and their PyTorch."""

import asyncio
import queue
import random
import subprocess
import sys
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, nullcontext
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from cockpit import Cockpit, CockpitWarning, preflight, probes
from cockpit import quantities as q
from tests.diagnosis.training import Apply
from tests.harness import assert_identical
from tests.measuring.test_program_state import gained

DRAWS = {
    "python": random.random,
    "numpy": lambda: np.random.rand(),
    "torch": lambda: torch.rand(()).item(),
}


def seed():
    torch.manual_seed(0), random.seed(0), np.random.seed(0)


@contextmanager
def beside(work):
    """Another thread calls `work` over and over. Yields the list of its results."""
    results, stop = [], threading.Event()

    def loop():
        while not stop.wait(0.0002):
            results.append(work())

    thread = threading.Thread(target=loop)
    thread.start()
    try:
        yield results
    finally:
        stop.set()
        thread.join()


def fit(model, watched=True, steps=3, **options):
    """It draws nothing from a global generator."""
    own, optimizer = torch.Generator().manual_seed(0), torch.optim.SGD(model.parameters(), 0.1)
    cockpit = Cockpit(model, None, 1, optimizer=optimizer, **options) if watched else None
    for step in range(steps):
        x = torch.randn(6, 4, generator=own)
        optimizer.zero_grad()
        loss = F.cross_entropy(model(x), x[:, :3].argmax(1))
        with cockpit(step) if watched else nullcontext():
            loss.backward()
        optimizer.step()
    if watched:
        cockpit.close()
    return cockpit


def batches():
    x = torch.randn(64, 4, generator=torch.Generator().manual_seed(0))
    return [(part, part[:, :3].argmax(1)) for part in x.split(16)]


def draw_from_all():
    return [random.random(), np.random.rand(), torch.rand(()).item()]


class Drawing(q.Quantity):
    key = "drawn"

    def compute(self, step):
        return draw_from_all()


USES = {
    "tracking": lambda model: fit(model, strict=True),
    "sampled curvature": lambda model: fit(model, strict=True, curvature="diag_ggn_mc"),
    "exact curvature": lambda model: fit(model, strict=True, quantities=[q.TICDiag]),
    "a quantity": lambda model: fit(model, strict=True, quantities=[Drawing]),
    "a sink": lambda model: fit(model, sinks=lambda report: draw_from_all()),
    "a probe": lambda model: probes.find_nan(model, torch.ones(2, 4), quiet=True),
    "preflight": lambda model: preflight(
        model, F.cross_entropy, batches(), torch.optim.SGD(model.parameters(), 0.1), max_seconds=1
    ),
}


@pytest.mark.parametrize("use", USES)
def test_a_loader_thread_gets_the_numbers_that_it_would_have(use):
    pooling = nn.Unflatten(1, (1, 10)), nn.AvgPool1d(2), nn.Flatten()
    model = nn.Sequential(nn.Linear(4, 10), nn.ReLU(), *pooling, nn.Linear(5, 3))
    seed()
    with beside(draw_from_all) as drawn:
        while not drawn:
            pass
        USES[use](model)
    following = draw_from_all()
    seed()
    assert [*drawn, following] == [draw_from_all() for _ in range(len(drawn) + 1)]


def in_an_event_loop(work):
    async def load():
        while work():
            await asyncio.sleep(0.0002)

    threading.Thread(target=asyncio.run, args=[load()]).start()


def in_timers(work):
    if work():
        threading.Timer(0.002, in_timers, [work]).start()


@pytest.mark.parametrize("start", [in_an_event_loop, in_timers])
def test_so_does_a_loader_that_waits_in_the_standard_library(start):
    drawn, stop, stopped = [], threading.Event(), threading.Event()

    def draw():
        drawn.append(random.random())
        return stopped.set() if stop.is_set() else True

    seed()
    start(draw)
    try:
        fit(gained())
    finally:
        stop.set()
        stopped.wait()
    seed()
    assert drawn == [random.random() for _ in drawn]


@pytest.mark.parametrize("own", DRAWS)
def test_a_model_that_draws_is_replayed_beside_a_thread_that_draws_elsewhere(own):
    other = next(draw for name, draw in DRAWS.items() if name != own)

    def run(watched):
        seed()
        model = gained(DRAWS[own])
        with beside(other):
            cockpit = fit(model, watched, **({"strict": True} if watched else {}))
        return cockpit, [*model.parameters(), torch.tensor(DRAWS[own]())]

    cockpit, end = run(True)
    assert_identical(end, run(False)[1])
    assert "norm_test" in cockpit.output[2]


def test_a_model_with_a_read_only_array_is_replayed_beside_a_thread():
    missing = np.ma.masked  # It refuses even to be turned into bytes.
    model = nn.Sequential(nn.Linear(4, 3), Apply(lambda x: x * (1 + (missing is np.ma.masked))))
    with beside(lambda: None):
        cockpit = fit(model, strict=True, quantities=[q.BatchSharpness])
    assert all("batch_sharpness" in cockpit.output[step] for step in range(3))


def test_state_that_a_loader_shares_with_the_model_is_not_rewound():
    shared = SimpleNamespace(loaded=0, calls=0)

    def load():
        shared.loaded += 1

    def count():
        shared.calls += 1
        return 0

    with beside(load) as loads, pytest.warns(CockpitWarning, match="another thread uses too"):
        fit(gained(count))
    assert (shared.loaded, shared.calls) == (len(loads), 3)


def test_nor_are_the_records_in_a_long_list():
    records = [{"drawn": 0} for _ in range(1000)]

    def load():
        for record in records:
            record["drawn"] += 1

    with beside(load) as loads, warnings.catch_warnings():
        warnings.simplefilter("ignore", CockpitWarning)
        fit(gained(lambda: 0 * records[0]["drawn"]))
    assert {record["drawn"] for record in records} == {len(loads)}


def test_a_lock_that_the_loop_holds_is_not_waited_for():
    lock = threading.Lock()

    def count():
        with lock:
            return 0

    cockpit = Cockpit(model := gained(count), None, 1)
    loss = model(torch.randn(6, 4)).square().mean()
    with lock, cockpit(0):
        loss.backward()
    assert "norm_test" in cockpit.output[0]


def test_a_model_that_another_thread_calls_is_not_replayed():
    model = gained()

    def evaluate():
        with torch.no_grad():
            return model(torch.ones(1, 4))

    cockpit = Cockpit(model, None, 1)
    with (
        beside(evaluate) as outputs,
        pytest.warns(CockpitWarning, match="another thread uses the model"),
    ):
        count = len(outputs)
        while len(outputs) < count + 2:
            pass
        with cockpit(0):
            model(torch.randn(6, 4)).square().mean().backward()
    assert "grad_norm" in cockpit.output[0]


@pytest.mark.slow
def test_cockpits_in_several_threads_measure_as_alone_and_leave_pytorch_whole():
    def model():
        torch.manual_seed(0)
        return nn.Sequential(nn.Linear(4, 5), nn.BatchNorm1d(5), nn.Tanh(), nn.Linear(5, 3))

    def pytorch():
        return (
            torch.autograd._engine_run_backward,
            nn.Module._call_impl,
            torch.manual_seed,
            random.random,
            open,
            list(warnings.filters),
        )

    alone, models = model(), [model() for _ in range(3)]
    expected = fit(alone, steps=6, strict=True).history
    before = pytorch()
    with ThreadPoolExecutor(3) as pool:
        cockpits = list(pool.map(lambda one: fit(one, steps=6, strict=True), models))
    assert pytorch() == before
    for trained, cockpit in zip(models, cockpits, strict=True):
        assert_identical([*trained.state_dict().values()], [*alone.state_dict().values()])
        assert cockpit.history.vitals == expected.vitals
        for key in ("norm_test", "alpha", "max_ev"):
            assert cockpit.history.series(key) == expected.series(key)


def test_blocks_of_two_threads_may_end_in_any_order():
    engine, entered, left = torch.autograd._engine_run_backward, queue.Queue(), threading.Event()

    def train_second():
        cockpit = Cockpit(model := nn.Linear(1, 1), quantities=[q.Loss])
        with cockpit(0):
            entered.put(None)
            left.wait()
            (model.bias * 0 + 2).sum().backward()
        return cockpit.history.vitals["loss"].values

    first = Cockpit(model := nn.Linear(1, 1), quantities=[q.Loss])
    with ThreadPoolExecutor(1) as pool:
        with first(0):
            second = pool.submit(train_second)
            entered.get()
            (model.bias * 0 + 1).sum().backward()
        left.set()
    assert (first.history.vitals["loss"].values, second.result()) == ([1], [2])
    assert torch.autograd._engine_run_backward is engine


def test_a_collection_while_the_threads_are_read_does_not_deadlock():
    program = """
import gc, threading
from cockpit.threads import other_threads

for threshold in range(1, 40):
    gc.collect()
    gc.set_threshold(threshold)
    cycle = [threading.local()]
    cycle.append(cycle)
    del cycle
    other_threads()
assert gc.isenabled()
"""
    assert subprocess.run([sys.executable, "-c", program], timeout=60).returncode == 0
