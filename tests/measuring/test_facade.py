"""Arguments, schedules, accidents, the log on disk, and resuming."""

import copy
import gc
import io
import itertools
import json
import math
import pickle
import random
import weakref
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from cockpit import Cockpit, CockpitWarning, LogError, read_log, schedules
from cockpit import quantities as q
from tests.harness import assert_identical, training_state
from tests.measuring.cases import CASES
from tests.measuring.cases.parts import Net
from tests.measuring.loops import Run, network, observed, plain_step

pytestmark = pytest.mark.filterwarnings("error::cockpit.CockpitWarning")


def batch(step=0):
    generator = torch.Generator().manual_seed(step)
    return torch.randn(8, 4, generator=generator), torch.randint(3, (8,), generator=generator)


def take_steps(model, optimizer, cockpit, steps):
    for step in steps:
        plain_step(model, optimizer, lambda step=step: cockpit(step), *batch(step))


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"quantities": "first"}, ValueError, "economy, business, full"),
        ({"quantities": ["NormTest"]}, TypeError, "subclasses of Quantity"),
        ({"quantities": [q.Loss, q.Loss()]}, ValueError, "mini_batch_loss"),
        ({"engine": "fast"}, ValueError, "auto, backpack, layers, autograd"),
        ({"curvature": "kfac"}, ValueError, "diag_ggn_mc"),
        ({"track_interval": 0}, ValueError, "track_interval"),
        ({"track_interval": 2.5}, TypeError, "track_interval"),
        ({"parameters": "encoder.*"}, ValueError, "matches none of the model's: 0.weight"),
        ({"parameters": [nn.Linear(1, 1)]}, ValueError, "matches none"),
        ({"optimizer": "adam"}, TypeError, "optimizer="),
        ({"scaler": 1024}, TypeError, "scaler="),
    ],
)
def test_a_wrong_argument_raises_before_anything_is_touched(options, error, message, tmp_path):
    model = network()
    with pytest.raises(error, match=message):
        Cockpit(model, tmp_path / "run", **options)
    assert not list(tmp_path.iterdir())
    assert not model._forward_hooks


def test_wrong_arguments_of_a_step():
    with pytest.raises(TypeError, match=r"\[model, lossfunc\]"):
        Cockpit(network().parameters())
    cockpit = Cockpit(network())
    with pytest.raises(TypeError, match="step"):
        cockpit(1.5)
    with pytest.raises(ValueError, match=r"batchsize.*batch_size"):
        cockpit(0, {"batchsize": 3})
    with pytest.raises(ValueError, match="reduction='none'"):
        cockpit(0, {"individual_losses": torch.tensor(1.0)})
    with pytest.raises(TypeError):
        cockpit.log(0, model=object())
    cockpit.close()
    with pytest.raises(RuntimeError, match="closed"):
        cockpit(0)


def test_each_quantity_follows_its_own_schedule():
    quantities = [
        *(q.Loss, q.GradNorm(schedules.linear(5, offset=2)), q.NormTest(7)),
        *(q.Distance(schedules.logarithmic(0, 4, 5, base=2)), q.Alpha(lambda step: step == 12)),
    ]
    run = observed(steps=range(18), quantities=quantities, track_interval=4)
    keys = ("mini_batch_loss", "grad_norm", "norm_test", "d2init", "alpha")
    assert [run.cockpit.history.series(key).steps for key in keys] == [
        *([0, 4, 8, 12, 16], [2, 7, 12, 17], [0, 7, 14], [0, 1, 2, 4, 8, 16], [12]),
    ]
    run.check(steps=[12], keys=["alpha", "grad_norm"])


def test_logarithmic_takes_exponents():
    with pytest.raises(ValueError, match="exponents"):
        schedules.logarithmic(1, 10_000)


def test_a_step_is_complete_at_its_exit_and_its_update_at_the_next():
    model = network()
    optimizer, cockpit = torch.optim.SGD(model.parameters(), 0.1), Cockpit(model, None, 5)
    take_steps(model, optimizer, cockpit, [0])
    assert "norm_test" in cockpit.output[0]
    assert "alpha" not in cockpit.output[0]
    take_steps(model, optimizer, cockpit, range(1, 6))
    assert {"alpha", "update_size"} <= cockpit.output[0].keys()
    assert list(cockpit.output) == [0, 5]
    cockpit.close()
    assert cockpit.output[5]["update_size"] == pytest.approx(
        0.1 * np.array(cockpit.output[5]["grad_norm"])
    )
    assert "training ended" in cockpit.notes[5]["alpha"]["skipped"]


def test_an_update_over_unseen_steps_is_not_logged_as_one():
    with pytest.warns(CockpitWarning, match="did not see"):
        run = observed(steps=[0, 10], quantities="economy", strict=False)
    assert not {"alpha", "update_size"} & run.cockpit.output[0].keys()


def test_steps_that_start_again_each_epoch_are_warned_of():
    with pytest.warns(CockpitWarning, match="whole run"):
        run = Run(steps=[0, 1, 2, 0, 1], quantities=[q.Loss])
    assert len(run.cockpit.output) == 3


def test_a_block_without_a_backward_pass():
    cockpit = Cockpit(network(), quantities=[q.Loss, q.GradNorm])
    with pytest.warns(CockpitWarning, match="no backward pass"), cockpit(0):
        pass
    cockpit.track(0, torch.tensor(2.5))
    assert cockpit.output == {0: {"mini_batch_loss": 2.5}}


def test_the_log_on_disk_is_strict_json_and_equals_the_one_in_memory(tmp_path):
    model = network()
    groups = [{"params": model[0].parameters()}, {"params": model[2].parameters(), "lr": 0.01}]
    optimizer = torch.optim.SGD(groups, 0.1)
    cockpit = Cockpit(model, tmp_path / "no" / "folder" / "lr0.1", 2, optimizer=optimizer)
    take_steps(model, optimizer, cockpit, range(4))
    cockpit.log(2, valid_loss=torch.tensor(math.nan), epoch_count=np.int64(1))
    cockpit.write()
    path = tmp_path / "no" / "folder" / "lr0.1.json"
    assert json.loads(path.read_text(), parse_constant=pytest.fail)[0]["parameters"][0] == {
        "name": "0.weight",
        "shape": [6, 4],
    }
    log = read_log(path)
    assert (log.steps, log.notes) == (cockpit.output, cockpit.notes)
    assert log.metrics[0] == {"learning_rate": 0.1, "learning_rate_1": 0.01}
    assert math.isnan(log.metrics[2]["valid_loss"])
    cockpit.close()


@pytest.mark.parametrize("resume", [False, True])
def test_a_cell_that_is_run_again_closes_the_cockpit_that_it_made(tmp_path, monkeypatch, resume):
    monkeypatch.chdir(tmp_path)
    model = network()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    earlier = Cockpit(model, "run")
    take_steps(model, optimizer, earlier, range(3))
    with pytest.raises(ValueError, match="budget"):
        Cockpit(model, "run", budget=2)
    take_steps(model, optimizer, earlier, range(3, 4))
    later = Cockpit(model, tmp_path / "run.json", resume=resume)
    take_steps(model, optimizer, later, range(4, 6))
    later.close()
    assert not hooks_on(model)
    steps = {path.name: read_log(path).vitals["loss"].steps for path in tmp_path.iterdir()}
    apart = {"run.old1.json": [0, 1, 2, 3], "run.json": [4, 5]}
    assert steps == ({"run.json": [*range(6)]} if resume else apart)
    with pytest.raises(RuntimeError, match="another was made with its logpath"):
        earlier(4)


def test_no_thread_closes_the_cockpit_of_another(tmp_path):
    cockpit = Cockpit(network(), tmp_path / "run")
    with ThreadPoolExecutor(1) as pool, pytest.raises(LogError, match="close"):
        pool.submit(Cockpit, network(), tmp_path / "run").result()
    cockpit.close()


def test_a_closed_cockpit_frees_its_model_without_the_garbage_collector():
    observed()  # What is imported on first use keeps its importer's frames.
    gc.disable()
    try:
        weight = weakref.ref(observed().model[0].weight)
        assert weight() is None
    finally:
        gc.enable()


def test_nan_is_logged_and_drawn(tmp_path):
    def take_step(model, optimizer, block, x, y):
        plain_step(model, optimizer, block, x * next(factors), y)

    factors = iter([1, math.nan, 1] * 2)
    with pytest.warns(CockpitWarning, match="not finite"):
        run = observed(take_step, quantities="full", strict=False, logpath=tmp_path / "run")
    log = read_log(tmp_path / "run")
    assert math.isnan(log.steps[1]["mini_batch_loss"])
    assert all(map(math.isnan, log.steps[2]["grad_norm"] + log.steps[2]["d2init"]))
    assert log.notes[1]["max_ev"] == {"skipped": "the loss is not finite"}
    run.check(steps=[0], keys=["norm_test", "trace", "update_size"])
    run.cockpit.plot(show_plot=False, save_plot=True)
    assert (tmp_path / "run__primary.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize("error", [ValueError("mine"), KeyboardInterrupt(), StopIteration()])
def test_the_users_exception_passes_unchanged_and_the_step_can_be_tried_again(error):
    def take_step(model, optimizer, block, x, y):
        with pytest.raises(type(error)) as caught, block():
            F.cross_entropy(model(2 * x), y).backward()
            raise error
        assert caught.value is error
        assert error.__context__ is None
        plain_step(model, optimizer, block, x, y)

    observed(take_step).check()


def test_an_error_in_the_users_backward_pass_is_theirs():
    model = network()
    cockpit, out = Cockpit(model), model(batch()[0]).exp()
    out.add_(1)
    with pytest.raises(RuntimeError, match="inplace operation"), cockpit(0):
        out.sum().backward()


def test_the_model_copies_and_pickles_mid_step_and_its_copies_are_silent():
    def take_step(model, optimizer, block, x, y):
        optimizer.zero_grad()
        loss = F.cross_entropy(model(x), y)
        with block():
            saved = pickle.dumps(model)
            assert b"cockpit" not in saved
            for twin in (copy.deepcopy(model), pickle.loads(saved)):
                assert torch.equal(twin(x), model(x))
            loss.backward()
        optimizer.step()

    observed(take_step).check()


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_the_model_is_traced_and_scripted_while_it_is_watched():
    model, x = network(), batch()[0]
    cockpit = Cockpit(model)
    assert not hooks_on(copy.deepcopy(model))
    for exported in (torch.jit.trace(model, x), torch.jit.script(model)):
        assert torch.equal(exported(x), model(x))
    assert hooks_on(model)
    cockpit.close()


def test_a_whole_window_is_tried_again_after_an_exception():
    def take_step(model, optimizer, block, x, y):
        with block(last=False):
            F.cross_entropy(model(x), y).backward()
        with pytest.raises(MemoryError), block():
            raise MemoryError
        plain_step(model, optimizer, block, x, y)

    observed(take_step).check()


def test_alpha_does_not_span_a_replaced_layer():
    def take_step(model, optimizer, block, x, y):
        plain_step(model, optimizer, block, x, y)
        model[2] = nn.Linear(6, 3)

    run = observed(take_step, quantities=[q.Alpha, q.NormTest])
    assert run.cockpit.notes[1]["alpha"] == {"skipped": "the tracked parameters changed"}
    run.check(keys=["norm_test"])


def test_a_forward_pass_inside_the_block_keeps_its_fused_path():
    def build():
        layer = nn.TransformerEncoderLayer(4, 2, 8, batch_first=True).eval().requires_grad_(False)
        return Net(lambda m, x: m.net(m.layer(x[:, None])[:, 0]), layer=layer, net=network())

    def take_step(model, optimizer, block, x, y):
        with block():
            F.cross_entropy(model(x), y).backward()
        optimizer.step()

    assert "norm_test" in observed(take_step, build=build, quantities="economy").cockpit.output[2]


def hooks_on(*modules):
    parts = [part for module in modules for part in module.modules()]
    found = [hook for m in parts for hook in (*m._forward_hooks, *m._forward_pre_hooks)]
    return found + [hook for m in parts for p in m.parameters() for hook in p._backward_hooks or ()]


def test_close_leaves_nothing_on_the_model():
    model, lossfunc = network(), nn.CrossEntropyLoss()
    before = [set(vars(module)) for module in model.modules()]
    cockpit, (x, y) = Cockpit([model, lossfunc]), batch()
    with cockpit(0):
        lossfunc(model(x), y).backward()
    assert hooks_on(model)
    cockpit.close()
    assert not hooks_on(model, lossfunc)
    assert before == [set(vars(module)) for module in model.modules()]


def test_a_cockpit_that_is_dropped_takes_its_hooks_along():
    model = network()
    Cockpit(model)
    gc.collect()
    assert not hooks_on(model)


def test_a_kept_loss_keeps_no_batch_alive():
    model, kept = network(), []
    cockpit = Cockpit(model, None, 100)
    for step in range(3):
        x, y = batch()
        kept.append(F.cross_entropy(model(x), y))
        with cockpit(step):
            kept[-1].backward()
    storage = weakref.ref(x.untyped_storage())
    del x
    assert storage() is None


@pytest.mark.sampled(3)
@pytest.mark.parametrize("name", ["cnn_with_dropout", "hand_written", "batch_norm_in_training"])
def test_no_tensor_waits_for_the_garbage_collector(name):
    def tensors_in_cycles():
        case = CASES[name]()
        cockpit = Cockpit(case.model, None, 1)
        optimizer = case.optimizer(case.model.parameters())
        gc.collect()
        gc.set_debug(gc.DEBUG_SAVEALL)
        try:
            for step, last in itertools.product(range(2), (False, True)):
                with cockpit(step, last=last):
                    case.user_loss(case.model, *case.batch()).backward()
                if last:
                    optimizer.step()
            gc.collect()
            return sum(type(item) in (torch.Tensor, nn.Parameter) for item in gc.garbage)
        finally:
            gc.set_debug(0)
            gc.garbage.clear()

    tensors_in_cycles()  # imports leave cycles of their own
    assert tensors_in_cycles() == 0


def test_shuffling_dropout_and_other_generators_are_left_alone():
    def forward(m, x, generator):
        m.calls += 1
        m.tallies["seen"][0] += len(x)
        noise = random.random() + np.random.rand() + torch.rand((), generator=m.generator)
        noise += torch.rand((), generator=generator)
        return m.net(F.dropout(x * noise, 0.2))

    def run(watch):
        torch.manual_seed(0), random.seed(0), np.random.seed(0)
        model = Net(forward, net=network(), calls=0, generator=torch.Generator().manual_seed(1))
        model.tallies, passed = defaultdict(list, seen=torch.zeros(1)), torch.Generator()
        data = torch.utils.data.TensorDataset(torch.randn(40, 4), torch.randint(3, (40,)))
        loader = torch.utils.data.DataLoader(data, 8, shuffle=True)
        optimizer = torch.optim.Adam(model.parameters(), 0.01)
        cockpit = Cockpit(model, None, 2, strict=True) if watch else lambda _: torch.enable_grad()
        for step, (x, y) in enumerate(pair for _ in range(2) for pair in loader):
            call = partial(model, generator=passed)
            plain_step(call, optimizer, lambda step=step: cockpit(step), x, y)
        others = [
            model.calls,
            *model.tallies["seen"],
            torch.rand((), generator=passed),
            random.random(),
            np.random.rand(),
        ]
        return [*training_state(model), model.generator.get_state(), torch.tensor(others)]

    assert_identical(run(True), run(False))


def resumable(path, **options):
    torch.manual_seed(0)
    model = nn.Sequential(nn.LayerNorm(4), *network())
    optimizer = torch.optim.Adam(model.parameters(), 0.05)
    return model, optimizer, Cockpit(model, path, 2, optimizer=optimizer, strict=True, **options)


def without_time(log):
    return {s: {k: v for k, v in values.items() if k != "time"} for s, values in log.steps.items()}


@pytest.mark.parametrize("stop", [3, 4])
def test_a_resumed_run_logs_what_an_unbroken_one_does(stop, tmp_path):
    parts = resumable(tmp_path / "unbroken")
    take_steps(*parts, range(8))
    parts[2].close()

    parts, checkpoint = resumable(tmp_path / "broken"), io.BytesIO()
    take_steps(*parts, range(stop))
    torch.save([part.state_dict() for part in parts], checkpoint)
    take_steps(*parts, range(stop, 7))
    parts[2].log(6, lost=1)
    parts[2].close()

    parts = resumable(tmp_path / "broken", resume=True)
    states = torch.load(io.BytesIO(checkpoint.getvalue()), weights_only=True)
    for part, state in zip(parts, states, strict=True):
        part.load_state_dict(state)
    parts[2].log(stop, valid_loss=0.5)
    take_steps(*parts, range(stop, 8))
    parts[2].close()

    unbroken, resumed = read_log(tmp_path / "unbroken"), read_log(tmp_path / "broken")
    assert without_time(resumed) == without_time(unbroken)
    assert resumed.notes == unbroken.notes
    assert resumed.series("valid_loss") == ([stop], [0.5])
    assert resumed.series("lost") == ([], [])


def test_resuming_without_the_state_marks_the_distance(tmp_path):
    for steps in (range(4), range(4, 7)):
        parts = resumable(tmp_path / "run", resume=True)
        take_steps(*parts, steps)
        parts[2].close()
    log = read_log(tmp_path / "run")
    assert list(log.steps) == [0, 2, 4, 6]
    assert "d2init" not in log.notes[2]
    assert log.notes[6]["d2init"] == {"method": ["partial"]}


def test_the_state_of_another_model_is_refused():
    parts = resumable(None)
    take_steps(*parts, [0])
    with pytest.raises(ValueError, match="another model"):
        Cockpit(network()).load_state_dict(parts[2].state_dict())
    with pytest.raises(ValueError, match="state_dict"):
        parts[2].load_state_dict(parts[0].state_dict())
