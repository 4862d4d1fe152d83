"""`cockpit.watch()` finds the steps of any program, and measures what the block would."""

import gc
import logging
import threading
import weakref

import pytest
import torch
import torch.nn.functional as F

import cockpit
from cockpit import Cockpit, LogError, read_log
from cockpit.integrations.watch.discovery import Census
from tests.diagnosis.training import Apply
from tests.harness import assert_identical
from tests.integrations.runs import codes, events, hooks_on, quantities
from tests.measuring.loops import Run, everything, plain_step
from tests.watch import programs
from tests.watch.programs import PROGRAMS, batch, loss_of, net, sgd, train

pytestmark = pytest.mark.filterwarnings("error::cockpit.CockpitWarning")


@pytest.fixture(autouse=True)
def in_float64():
    torch.manual_seed(0)
    torch.set_default_dtype(torch.float64)
    yield
    torch.set_default_dtype(torch.float32)


@pytest.fixture(autouse=True)
def in_a_process_of_its_own():
    """`watch` searches the heap, where other tests may have left their optimizers."""
    gc.collect()
    gc.freeze()


def logs_in(folder):
    return {path.stem: read_log(path) for path in folder.glob("*.json")}


def outcome(program):
    torch.manual_seed(0)
    modules, losses = program()
    return modules, losses, [*(p for m in modules for p in m.parameters()), torch.get_rng_state()]


@pytest.mark.sampled(5)
@pytest.mark.parametrize("program", PROGRAMS)
def test_each_loss_gets_a_log_of_all_its_steps_and_training_is_unchanged(program, tmp_path):
    *_, untouched = outcome(program)
    with cockpit.watch(tmp_path, track_interval=1, quantities="economy", strict=True):
        modules, losses, state = outcome(program)
    assert_identical(state, untouched)
    assert not any(map(hooks_on, modules))
    logs = logs_in(tmp_path)
    assert logs.keys() == losses.keys()
    for name, log in logs.items():
        assert log.vitals["loss"].steps == list(range(len(losses[name])))
        assert log.vitals["loss"].values == pytest.approx(losses[name], rel=1e-6)
        assert log.series("norm_test").steps[-3:] == log.vitals["loss"].steps[-3:]
        assert log.series("alpha").steps
        assert not codes(cockpit.diagnose(log))


def accumulating_step(model, optimizer, _block, x, y):
    optimizer.zero_grad()
    for part in slice(0, 8), slice(8, None):
        (F.cross_entropy(model(x[part]), y[part], reduction="sum") / len(x)).backward()
    optimizer.step()


def step_by_hand(model, _optimizer, _block, x, y):
    model.zero_grad()
    F.cross_entropy(model(x), y).backward()
    for weight in model.parameters():
        weight.data.sub_(0.3 * weight.grad)


@pytest.mark.sampled(3)
@pytest.mark.parametrize("take_step", [plain_step, accumulating_step, step_by_hand])
def test_the_values_equal_the_brute_force(take_step, tmp_path):
    with cockpit.watch(tmp_path, track_interval=1, quantities=everything()) as watch:
        run = Run(take_step, steps=range(4))
        (run.cockpit,) = watch.cockpits.values()
    run.check()


def test_an_earlier_cells_optimizer_does_not_cost_the_first_step(tmp_path):
    earlier = Run(plain_step, steps=range(2))
    with cockpit.watch(tmp_path, track_interval=1, quantities=everything()) as watch:
        run = Run(plain_step, steps=range(2))
        (run.cockpit,) = watch.cockpits.values()
    run.check()
    assert earlier.optimizer in Census().optimizers


def test_nor_does_it_get_the_passes_that_hide_their_weights(tmp_path):
    earlier = Run(plain_step, steps=range(2))
    with cockpit.watch(tmp_path):
        _, losses = programs.reentrant_checkpoints_that_hide_every_weight()
    logged = {name: log.vitals["loss"].values for name, log in logs_in(tmp_path).items()}
    assert logged == {"Hidden": pytest.approx(losses["Hidden"], rel=1e-6)}
    assert earlier.optimizer in Census().optimizers


def test_a_model_without_an_optimizer_is_found_at_its_first_backward_pass(tmp_path):
    with cockpit.watch(tmp_path, track_interval=1, quantities=everything()) as watch:
        run = Run(step_by_hand, steps=range(4), optimizer=lambda _: None)
        (run.cockpit,) = watch.cockpits.values()
    run.check(steps=[1, 2, 3])
    run.check(steps=[0], keys={"mini_batch_loss", "grad_norm", "update_size"})
    assert "found only at this step" in run.cockpit.notes[0]["norm_test"]["skipped"]


def test_a_nan_at_the_very_first_step_is_traced_to_its_layer(tmp_path):
    model = net().insert(1, Apply(torch.log))
    optimizer = sgd(model)
    with cockpit.watch(tmp_path):
        train(model, optimizer, steps=2)
    (finding,) = cockpit.diagnose(read_log(tmp_path / "Net"))
    assert (finding.code, finding.step, finding.where) == ("non_finite", 0, "1")


def test_pytorch_is_left_as_it_was(tmp_path):
    def patchable():
        return torch.nn.Module._call_impl, torch.optim.Optimizer.__init__, torch.compile

    before = patchable()
    with cockpit.watch(tmp_path):
        programs.plain()
        unused = sgd(model := net())
        loss_of(model)
    assert patchable() == before
    assert list(logs_in(tmp_path)) == ["Net"]
    del unused


@pytest.mark.sampled(3)
@pytest.mark.parametrize(("generator_first", "detaches"), [(0, 1), (1, 1), (0, 0)])
def test_a_gan_gets_what_a_cockpit_for_each_model_gives(
    generator_first, detaches, tmp_path, monkeypatch
):
    def play(block):
        torch.manual_seed(0)
        models = {"Generator": net("Generator", 2, 4), "Critic": net("Critic", 4, 1)}
        generator, critic = models.values()
        optimizers = {name: sgd(model) for name, model in models.items()}
        blocks = {name: block(models[name], optimizers[name]) for name in models}
        for step in range(5):
            for name in list(models)[:: 1 if generator_first else -1]:
                optimizers[name].zero_grad()
                made = generator(torch.randn(10, 2))
                if name == "Generator":
                    loss = F.softplus(-critic(made)).mean()
                    with blocks[name](step):
                        loss.backward()
                else:
                    both = torch.cat([-batch()[0], made.detach() if detaches else made])
                    loss = F.softplus(critic(both)).mean()
                    with blocks[name](step):
                        loss.backward()
                optimizers[name].step()
        return blocks

    with cockpit.watch(tmp_path, track_interval=1, quantities=quantities(False)):
        play(lambda *_: lambda _: torch.enable_grad())
    by_hand = play(lambda m, o: Cockpit(m, None, 1, optimizer=o, quantities=quantities(False)))
    for name, expected in by_hand.items():
        expected.close()
        log = read_log(tmp_path / name)
        for key, series in expected.history.vitals.items():
            assert log.vitals[key].values == pytest.approx(series.values), (name, key)
        for step in 2, 3:
            for key in "alpha", "norm_test", "d2init", "grad_norm":
                assert log.steps[step][key] == pytest.approx(expected.output[step][key]), key
        assert "d2init" not in log.notes.get(3, {})


def test_evaluation_is_counted(tmp_path):
    model = net()
    optimizer = sgd(model)
    with cockpit.watch(tmp_path):
        for _ in range(2):
            train(model.train(), optimizer, steps=4)
            with torch.no_grad():
                loss_of(model)  # as for pseudo-labels
                for _ in range(3):
                    loss_of(model.eval())
    counted = events(read_log(tmp_path / "Net"), "evaluation")
    assert [(event["step"], event["batches"]) for event in counted] == [(4, 3), (8, 3)]


def forgets_zero_grad(model, optimizer):
    loss_of(model).backward()
    optimizer.step()


def forgets_the_step(model, optimizer):
    optimizer.zero_grad()
    loss_of(model).backward()


def clears_too_early(model, optimizer):
    loss_of(model).backward()
    optimizer.zero_grad()
    optimizer.step()


def meets_nan(model, optimizer):
    optimizer.zero_grad()
    loss_of(lambda x: model(x.log())).backward()
    optimizer.step()


@pytest.mark.sampled(3)
@pytest.mark.parametrize(
    ("take_step", "code"),
    [
        (forgets_zero_grad, "zero_grad_missing"),
        (forgets_the_step, "not_updating"),
        (clears_too_early, "gradients_discarded"),
        (meets_nan, "non_finite"),
    ],
)
@pytest.mark.filterwarnings("ignore:After .* backward passes")
def test_a_fault_goes_to_standard_error_wherever_the_script_logs(
    take_step, code, tmp_path, capsys, caplog
):
    model = net()
    optimizer = sgd(model)
    with cockpit.watch(tmp_path, quantities=[]):
        for _ in range(80):
            take_step(model, optimizer)
    out, error = capsys.readouterr()
    assert code in error and not out and not caplog.records
    assert error.splitlines()[-1].startswith(f"cockpit: the log is {tmp_path / 'Net.json'};")
    assert logging.getLogger("cockpit").propagate


def test_passes_that_no_update_ever_follows_are_reported(tmp_path):
    model = net()
    optimizer = sgd(model)
    with pytest.warns(match="After 5 backward passes, no optimizer has stepped Net"):  # noqa: SIM117
        with cockpit.watch(tmp_path):
            for _ in range(5):
                loss_of(model).backward()
    del optimizer


@pytest.mark.slow
def test_saliency_and_an_optimized_input_are_no_training(tmp_path, capsys):
    model, image = net(), torch.nn.Parameter(torch.randn(1, 4))
    with cockpit.watch(tmp_path):
        for _ in range(3):
            loss_of(model).backward()
        optimizer = torch.optim.Adam([image])
        for _ in range(3):
            model(image).sum().backward()
            optimizer.step()
    assert not list(tmp_path.iterdir())
    assert "nothing was trained" in capsys.readouterr().err


@pytest.mark.slow
def test_a_model_that_the_program_is_done_with_is_freed_at_once(tmp_path):
    def fold():
        model = net()
        train(model, sgd(model))
        return weakref.ref(model[0].weight)

    with cockpit.watch(tmp_path, track_interval=2):
        fold()  # What is imported on first use keeps its importer's frames.
        gc.disable()
        try:
            assert fold()() is None
        finally:
            gc.enable()


def test_training_in_another_thread_is_found(tmp_path):
    with cockpit.watch(tmp_path):
        (thread := threading.Thread(target=programs.plain)).start()
        thread.join()
    assert len(read_log(tmp_path / "Net").vitals["loss"].steps) == programs.STEPS


def test_a_cockpit_of_the_scripts_own_and_preflight_are_left_alone(tmp_path):
    with cockpit.watch(tmp_path):
        model = net()
        cockpit.preflight(model, F.cross_entropy, [batch(), batch()], sgd(model))
        assert len(Run(quantities="economy").cockpit.output) == 3
    assert not list(tmp_path.iterdir())


@pytest.mark.slow
def test_a_cell_that_is_run_again_ends_the_earlier_watch_and_keeps_its_log(tmp_path):
    for _ in range(2):
        watch, model = cockpit.watch(tmp_path), net()
        train(model, optimizer := sgd(model))
    watch.close()
    train(model, optimizer)
    steps = {name: len(log.vitals["loss"].steps) for name, log in logs_in(tmp_path).items()}
    assert steps == {"Net": programs.STEPS, "Net.old1": programs.STEPS}


def test_wrong_arguments_raise_at_once(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(LogError, match="is a file"):
        cockpit.watch(tmp_path / "file" / "below")
    with pytest.raises(ValueError, match="budget"):
        cockpit.watch(tmp_path, budget=2)
    with pytest.raises(TypeError, match="intervall"):
        cockpit.watch(tmp_path, intervall=2)
    with pytest.raises(TypeError, match="finds the training by itself"):
        cockpit.watch(tmp_path, resume=True)
