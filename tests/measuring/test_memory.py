"""A job that fits without Cockpit ends with it."""

import gc
import warnings
import weakref
from contextlib import nullcontext

import numpy as np
import pytest
import torch
from torch import nn
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode

from benchmarks import defaults
from cockpit import Cockpit, CockpitWarning, limits, memory
from cockpit import quantities as q
from cockpit.capture.trees import tensors_in
from cockpit.errors import OutOfMemory, is_failed_allocation
from cockpit.vectors import squared_norms
from tests.harness import assert_identical, training_state
from tests.measuring.loops import Run

MB = 10**6


class Allocator(TorchDispatchMode):
    """Counts the bytes of all tensors, and refuses an operation that exceeds its capacity."""

    def __init__(self, capacity=np.inf):
        super().__init__()
        self.capacity, self.highest, self.refusals, self.held = capacity, 0, 0, {}

    @property
    def used(self):
        self.held = {ref: size for ref, size in self.held.items() if not ref.expired()}
        return sum(self.held.values())

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        storages = [tensor.untyped_storage() for tensor in tensors_in(result)]
        if new := {StorageWeakRef(s): s.nbytes() for s in storages if s.nbytes() > 2**14}:
            if (
                used := self.used + sum(new[ref] for ref in new.keys() - self.held)
            ) > self.capacity:
                self.refusals += 1
                del result, storages
                raise torch.OutOfMemoryError("the simulated device is full")
            self.held, self.highest = self.held | new, max(self.highest, used)
        return result


def heavy_weights():
    layers = [layer for _ in range(3) for layer in (nn.Linear(1024, 1024), nn.GELU())]
    return nn.Sequential(*layers, nn.Linear(1024, 3)), (4, 1024), 3


def heavy_logits():
    return nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 8000)), (512, 8), 8000


def mostly_frozen():
    model, *rest = heavy_weights()
    model[:-1].requires_grad_(False)
    return model, *rest


def train(build, steps=5, after=lambda model, step: None, **options):
    """Without options, no Cockpit is made."""
    torch.manual_seed(0)
    model, shape, classes = build()
    model, lossfunc = model.float(), nn.CrossEntropyLoss()
    optimizer = torch.optim.AdamW(model.parameters())
    cockpit = Cockpit([model, lossfunc], optimizer=optimizer, **options) if options else None
    for step in range(steps):
        optimizer.zero_grad()
        x, y = torch.randn(shape, dtype=torch.float32), torch.randint(classes, shape[:1])
        loss = lossfunc(model(x), y)
        with cockpit(step) if cockpit else nullcontext():
            loss.backward()
        optimizer.step()
        after(model, step)
    if cockpit:
        cockpit.close()
    return cockpit, training_state(model)


@pytest.fixture
def device(monkeypatch, float32):
    """Makes an `Allocator` the memory that Cockpit sees."""

    def install(capacity=np.inf, tells=True):
        gc.collect()
        allocator = Allocator(capacity)
        monkeypatch.setattr(memory, "used", lambda _: allocator.used)
        monkeypatch.setattr(memory, "peak", lambda _: allocator.highest)
        monkeypatch.setattr(
            memory, "free", lambda _: capacity - allocator.used if tells else np.inf
        )
        return allocator

    return install


@pytest.mark.sampled(5)
@pytest.mark.parametrize("tells", [True, False], ids=["tells", "only refuses"])
@pytest.mark.parametrize("interval", [None, 1])
@pytest.mark.parametrize("build", [heavy_weights, heavy_logits, mostly_frozen])
def test_with_little_to_spare_the_job_ends_and_keeps_its_vitals(device, build, interval, tells):
    with device() as plain:
        untouched = train(build, 8)[1]
    with (
        device(1.05 * plain.highest + 5 * MB, tells) as allocator,
        warnings.catch_warnings(record=True) as caught,
    ):
        warnings.simplefilter("always")
        cockpit, state = train(build, 8, track_interval=interval)
    assert cockpit.history.vitals["grad_norm"].steps == list(range(8))
    assert allocator.refusals <= 3 * (not tells)
    (message,) = (str(warning.message) for warning in caught)
    assert "Cockpit leaves out" in message
    assert "it needs about" in message
    assert_identical(state, untouched)


@pytest.mark.sampled(3)
@pytest.mark.parametrize("spare", [60, 150, 340, 1500])
def test_it_takes_at_most_half_of_what_is_left(device, monkeypatch, spare):
    monkeypatch.setattr(torch, "are_deterministic_algorithms_enabled", lambda: True)  # no trial
    with device() as plain:
        untouched = train(heavy_weights, 4)[1]
    with device(plain.highest + spare * MB) as allocator, warnings.catch_warnings():
        warnings.simplefilter("ignore", CockpitWarning)
        cockpit, state = train(heavy_weights, 4, track_interval=2, quantities=ALL_KINDS)
    assert allocator.highest <= plain.highest + spare * MB / 2
    assert_identical(state, untouched)
    measured = {key for values in cockpit.output.values() for key in values}
    assert len(measured) == {60: 0, 150: 2, 340: 4, 1500: 5}[spare]


ALL_KINDS = [q.Distance, q.UpdateSize, q.NormTest, q.Alpha, q.BatchSharpness]


def too_much():
    return torch.empty(2**60, dtype=torch.uint8)


def test_the_hosts_refusal_is_known_for_what_it_is():
    with pytest.raises(RuntimeError) as caught:
        too_much()
    assert is_failed_allocation(caught.value)
    assert not is_failed_allocation(RuntimeError("the shapes cannot be multiplied"))


class Greedy(nn.Linear):
    """Asks for too much in a replay, where its weight is a stand-in."""

    def __init__(self):
        super().__init__(4, 3)
        self.own = id(self.weight)

    def forward(self, x):
        if id(self.weight) != self.own:
            too_much()
        return super().forward(x)


@pytest.mark.parametrize("quantity", [q.NormTest, q.HessTrace, q.HessMaxEV])
def test_a_failed_allocation_is_reported_as_one_and_not_tried_again(quantity, sandboxes):
    with pytest.warns(CockpitWarning, match="an allocation failed for lack of memory") as caught:
        cockpit = Run(build=Greedy, quantities=[q.GradNorm, quantity], diagnosis=False).cockpit
    assert len(caught) == len(sandboxes) == 1
    assert "not tried again" in cockpit.notes[2][quantity.key]["skipped"]
    assert cockpit.history.series("grad_norm").steps == [0, 1, 2]


def test_work_that_outgrows_its_forecast_is_abandoned_before_the_host_kills(device):
    class Growing(q.Quantity):
        key = "growing"

        def compute(self, step):
            kept = []
            for _ in range(1000):
                kept.append(torch.empty(MB, dtype=torch.uint8))
                references.append(weakref.ref(kept[-1]))
                limits.current().watch()

    references = []
    with device(100 * MB) as allocator, pytest.warns(CockpitWarning, match="outgrew"):
        cockpit = Run(quantities=[Growing]).cockpit
    assert not allocator.refusals
    assert 50 < len(references) < 90
    assert not any(reference() is not None for reference in references)
    assert "not tried again" in cockpit.notes[1]["growing"]["skipped"]


def test_a_large_start_is_sampled_and_its_distance_noted(monkeypatch):
    exact = train(heavy_weights, 3, track_interval=2, quantities=[q.Distance])[0]
    monkeypatch.setattr("cockpit.tracking.scheduler.Scheduler.largest_copy", lambda *_: 0)
    rough = train(heavy_weights, 3, track_interval=2, quantities=[q.Distance])[0]
    assert not exact.notes
    assert rough.notes[2]["d2init"] == {"method": ["estimate"]}
    np.testing.assert_allclose(rough.output[2]["d2init"], exact.output[2]["d2init"], rtol=0.03)
    state = rough.state_dict()
    assert sum(start.nbytes for start in state["initial_parameters"].values()) < MB

    model = heavy_weights()[0].float()
    resumed = Cockpit(model, None, 1, quantities=[q.Distance])
    resumed.load_state_dict(state)
    with resumed(3):
        model(torch.ones(2, 1024, dtype=torch.float32)).sum().backward()
    assert resumed.notes[3]["d2init"] == {"method": ["estimate"]}
    assert resumed.output[3]["d2init"][0] > 10


@pytest.mark.sampled(2)
@pytest.mark.parametrize("interval", [None, 1])
def test_the_jobs_peak_may_come_late_in_an_evaluation(device, interval):
    def evaluate(model, step):
        with torch.no_grad():
            model(torch.zeros(20_000 * (step == 4), 1024))

    def train_and_evaluate(**options):
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", CockpitWarning)
            return train(heavy_weights, 6, evaluate, **options)[0]

    with device() as plain:
        train_and_evaluate()
    with device(1.02 * plain.highest):
        cockpit = train_and_evaluate(track_interval=interval)
    assert cockpit.history.series("update_size").steps[0] < 4
    assert len(cockpit.history.vitals["loss"].steps) == 6


def test_the_vitals_make_no_copy_of_a_gradient_in_half_precision(device):
    gradient = torch.ones(2**23, dtype=torch.bfloat16)
    with device(gradient.nbytes + 2 * MB):
        assert squared_norms([gradient]) == [2**23]


def test_a_nan_is_reported_without_the_copies_that_do_not_fit(device):
    def broken():
        model, *rest = heavy_weights()
        nn.init.constant_(model[2].bias, torch.nan)
        return model, *rest

    with device() as plain:
        train(broken, 3)
    with device(1.05 * plain.highest + 5 * MB):
        cockpit, _ = train(broken, 3, quantities=[])
    assert cockpit.first_nan is None
    assert "memory" in cockpit.history.observations[0]["non_finite"]["problem"]
    assert cockpit.diagnose()[0].code == "non_finite"


def test_strict_raises_what_was_left_out(device):
    with device(120 * MB), pytest.raises(OutOfMemory, match="it needs about"):
        train(heavy_weights, track_interval=1, strict=True)


@pytest.mark.parametrize(
    ("controller", "files"),
    [
        ("", ("memory.max", "memory.current", "inactive_file")),
        ("memory", ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file")),
    ],
)
def test_the_limit_of_a_container_counts_without_its_cache(
    tmp_path, monkeypatch, controller, files
):
    limit, usage, cached = files
    (inner := tmp_path / "pod" / "job").mkdir(parents=True)
    (inner / limit).write_text("max\n")
    (inner.parent / limit).write_text(f"{90 * MB}\n")
    (inner.parent / usage).write_text(f"{80 * MB}\n")
    (inner.parent / "memory.stat").write_text(f"anon 5\n{cached} {20 * MB}\n")
    (tmp_path / "own").write_text(f"3:cpu:/\n0:{controller}:/pod/job\n")
    monkeypatch.setattr(memory, "_OWN_CGROUPS", tmp_path / "own")
    monkeypatch.setitem(memory._CGROUPS, controller, (tmp_path, *memory._CGROUPS[controller][1:]))
    monkeypatch.setattr(memory, "_cgroup_limits", memory._cgroup_limits.__wrapped__)
    assert memory.free(memory.HOST) == 30 * MB


@pytest.mark.slow
@pytest.mark.parametrize("job", ["resnet18", "embedding", "vocabulary-50000"])
def test_under_a_limit_of_the_process(job, tmp_path):
    allocated, resident, _ = defaults.alone(defaults.peaks, job, 4, None, None)
    cap = round(1.05 * allocated + 50 * MB)
    _, peak, _ = defaults.alone(defaults.peaks, job, 4, tmp_path, cap, track_interval=1)
    assert peak <= 1.05 * resident + 50 * MB
