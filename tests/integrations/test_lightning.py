import copy
import pickle
import subprocess
import sys
from contextlib import nullcontext
from pathlib import Path

import pytest
import torch

pytest.importorskip("lightning")

from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint, WeightAveraging
from lightning.pytorch.loggers import CSVLogger
from lightning.pytorch.plugins import MixedPrecision
from lightning.pytorch.tuner import Tuner

from cockpit import read_log
from cockpit.integrations.lightning import CockpitCallback
from tests.harness import assert_identical
from tests.integrations import lit
from tests.integrations.lit import CallsItsParts, Classifier, LogsInForward, Manual, loader
from tests.integrations.runs import (
    assert_same_values,
    codes,
    events,
    hooks_on,
    in_windows,
    plain_loop,
    quantities,
)

pytestmark = pytest.mark.filterwarnings("ignore", "error::cockpit.errors.CockpitWarning")


@pytest.fixture
def path(tmp_path):
    return tmp_path / "run"


def tracking(path, **options):
    return CockpitCallback(path, 1, **{"quantities": quantities(), "strict": True} | options)


def light(path, interval=5, **options):
    return CockpitCallback(path, interval, quantities="economy", **options)


def fit(module, folder, *callbacks, valid=None, ckpt_path=None, **options):
    dtype = next(module.parameters()).dtype
    trainer = lit.trainer(folder, *callbacks, **options)
    trainer.fit(module, loader(dtype=dtype), valid or loader(20, 1, dtype), ckpt_path=ckpt_path)
    return trainer


def outcome(trainer):
    metrics = [value for _, value in sorted(trainer.callback_metrics.items())]
    return [*trainer.lightning_module.state_dict().values(), torch.get_rng_state(), *metrics]


def by_hand(module, count, autocast=None, **options):
    def loss_of(batch, window):
        with torch.autocast("cpu", autocast, enabled=autocast is not None, cache_enabled=False):
            return module.loss(batch) / count  # also in a short window, as Lightning does it

    batches = list(loader(dtype=next(module.parameters()).dtype))
    windows = in_windows(batches, count, epochs=2)
    return plain_loop(module, module.configure_optimizers(), windows, loss_of, **options)


@pytest.mark.sampled(3)
@pytest.mark.parametrize(
    ("kind", "count"), [(Classifier, 1), (Classifier, 2), (CallsItsParts, 2), (LogsInForward, 3)]
)
def test_it_logs_what_the_plain_loop_logs_and_changes_nothing(kind, count, path):
    options = {"accumulate_grad_batches": count, "gradient_clip_val": 0.2}
    untouched = outcome(fit(kind(), path.parent, **options))
    trainer = fit(module := kind(), path.parent, callback := tracking(path), **options)
    assert_identical(outcome(trainer), untouched)
    assert module.training_steps == 10
    log = read_log(path)
    assert_same_values(log, by_hand(kind(), count, clip=0.2))
    assert {"alpha", "max_ev", "trace", "norm_test"} <= set(log.steps[0])
    assert sum(norm**2 for norm in log.steps[0]["grad_norm"]) > 0.2**2  # before clipping
    assert codes(callback.cockpit.diagnose()) == []
    assert hooks_on(module) == [] and "save_checkpoint" not in vars(trainer)


@pytest.mark.slow
def test_dropout_draws_what_it_would_have_drawn(path):
    untouched = outcome(fit(Classifier(0.3), path.parent, accumulate_grad_batches=2))
    trainer = fit(Classifier(0.3), path.parent, tracking(path), accumulate_grad_batches=2)
    assert_identical(outcome(trainer), untouched)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_mixed_precision(dtype, path):
    def scaler():
        # The first steps overflow, and then the scale keeps changing.
        options = {"init_scale": 2.0**21, "growth_interval": 2}
        return torch.amp.GradScaler("cpu", **options) if dtype == torch.float16 else None

    def train(*callbacks):
        plugin = MixedPrecision("16-mixed" if scaler() else "bf16-mixed", "cpu", scaler())
        options = {"accumulate_grad_batches": 2, "gradient_clip_val": 0.2, "plugins": [plugin]}
        return outcome(fit(Classifier(dtype=torch.float32), path.parent, *callbacks, **options))

    untouched = train()
    callback = tracking(path, quantities=quantities(False), strict=False)
    assert_identical(train(callback), untouched)
    options = {"clip": 0.2, "scaler": scaler(), "quantities": quantities(False)}
    log = read_log(path)
    assert_same_values(log, by_hand(Classifier(dtype=torch.float32), 2, dtype, **options))
    assert all(0.3 < loss < 1.5 for loss in log.series("mini_batch_loss").values)
    assert len(log.series("norm_test").steps) in ([2, 3, 4, 5] if scaler() else [6])
    assert codes(callback.cockpit.diagnose()) == []


def test_manual_optimization(path):
    untouched = outcome(fit(Manual(), path.parent))
    assert_identical(outcome(fit(Manual(), path.parent, callback := tracking(path))), untouched)
    assert_same_values(read_log(path), by_hand(Classifier(), 2))
    assert codes(callback.cockpit.diagnose()) == []


def test_a_window_whose_last_batch_gives_no_loss(path):
    class Skips(Classifier):
        def training_step(self, batch, batch_idx):
            return None if batch_idx == 1 else super().training_step(batch, batch_idx)

    fit(Skips(), path.parent, tracking(path), accumulate_grad_batches=2, max_epochs=1)
    module, batches = Classifier(), list(loader())
    windows = [batches[:1], batches[2:4], batches[4:]]
    optimizer = module.configure_optimizers()
    expected = plain_loop(module, optimizer, windows, lambda batch, _: module.loss(batch) / 2)
    assert_same_values(read_log(path), expected)


class TwoOptimizers(Manual):
    def configure_optimizers(self):
        return [torch.optim.SGD(self.net[i].parameters(), lit.LR, momentum=0.5) for i in (0, 3)]

    def training_step(self, batch, batch_idx):
        self.zero_grad()
        self.manual_backward(self.loss(batch))
        for optimizer in self.optimizers():
            optimizer.step()


def test_two_optimizers_on_one_loss_share_the_log(path):
    fit(TwoOptimizers(), path.parent, tracking(path))
    assert_same_values(log := read_log(path), by_hand(Classifier(), 1))
    assert log.series("valid_loss").steps == [5, 10]
    assert set(log.vitals["learning_rate_1"].values) == {lit.LR}


class TwoPlayers(TwoOptimizers):
    def __init__(self, toggles):
        super().__init__()
        self.toggles, self.losses = toggles, ([], [])

    def training_step(self, batch, batch_idx):
        for optimizer, losses in zip(self.optimizers(), self.losses, strict=True):
            with self.toggled_optimizer(optimizer) if self.toggles else nullcontext():
                self.zero_grad()
                self.manual_backward(loss := self.loss(batch))
                optimizer.step()
                losses.append(loss.item())


@pytest.mark.sampled(2)
@pytest.mark.parametrize("toggles", [True, False])
def test_models_with_a_loss_each_get_a_log_each_which_a_checkpoint_continues(path, toggles):
    saver, module = ModelCheckpoint(path.parent), TwoPlayers(toggles)
    fit(module, path.parent, saver, light(path, 4), max_epochs=1)
    trainer = fit(module, path.parent, callback := light(path, 4), ckpt_path=saver.best_model_path)
    assert_identical(outcome(trainer)[:4], outcome(fit(TwoPlayers(toggles), path.parent))[:4])
    assert read_log(path).series("valid_loss").steps == [5, 10]
    logs = [callback.cockpits[name].history for name in ("net_0", "net_3")]
    # Without toggling, the very first pass reaches both models, and is in the callback's own log.
    first = 0 if toggles else 1
    assert logs[0].vitals["loss"] == ([*range(first, 10)], module.losses[0][first:])
    assert logs[1].vitals["loss"] == ([*range(10)], module.losses[1])
    assert all({4, 8} <= set(log.series("norm_test").steps) for log in logs)
    assert not hooks_on(module)


@pytest.mark.slow
def test_averaged_weights_are_not_taken_for_the_last_update(path):
    fit(Classifier(), path.parent, WeightAveraging(), tracking(path))
    assert_same_values(read_log(path), by_hand(Classifier(), 1))


def test_the_history(path):
    saver = ModelCheckpoint(path.parent, monitor="val_loss/dataloader_idx_0", save_top_k=-1)
    stopper = EarlyStopping("val_loss/dataloader_idx_0", min_delta=10, patience=2)
    valid, module = [loader(20, 1), loader(8, 2)], Classifier()
    options = {"accumulate_grad_batches": 2, "max_epochs": 9, "log_every_n_steps": 2}
    trainer = fit(module, path.parent, stopper, saver, light(path), valid=valid, **options)
    (tested,) = trainer.test(module, loader(30, 3), verbose=False)
    log, scores = read_log(path), [float(score) for score in saver.best_k_models.values()]

    assert log.batches_seen() == {"sanity": 3, "training": 15, "validation": 12, "test": 4}
    assert log.batches_seen(loader=1) == {"sanity": 1, "validation": 3}
    assert log.series("valid_loss") == ([3, 6, 9], scores)
    assert log.series("valid_accuracy").steps == log.series("train_loss").steps == [3, 6, 9]
    assert log.series("val_loss/dataloader_idx_1").steps == [3, 6, 9]
    assert log.series("train_loss_step").steps == [1, 3, 5, 7]
    assert log.series("test_loss") == ([9], [tested["loss"]])
    assert log.series("epoch_count") == ([0, 3, 6], [0, 1, 2])

    checks = [tuple(e.values()) for e in events(log, "early_stopping")]
    assert checks == [
        (3 * (n + 1), n, 0, stopper.monitor, scores[n], scores[0], n, 2, n == 2) for n in range(3)
    ]
    saved = [(e["step"], e["epoch"], e["path"], e["score"]) for e in events(log, "checkpoint")]
    assert saved == [(3 * (n + 1), n, p, scores[n]) for n, p in enumerate(saver.best_k_models)]
    bar = [e["metrics"] for e in events(log, "metrics") if e["source"] == "progress_bar"]
    assert bar[-1]["val_loss/dataloader_idx_0"] == scores[-1]
    assert not any("acc" in name for shown in bar for name in shown)
    assert events(log, "evaluation_batch") == []


def test_single_batches_on_request(path, monkeypatch):
    monkeypatch.setenv("COCKPIT_DEBUG", "1")
    fit(Classifier(), path.parent, light(path), accumulate_grad_batches=5, max_epochs=1)
    log, untrained = read_log(path), Classifier()
    losses = [untrained.loss(batch).item() for batch in loader()]
    assert [e["loss"] for e in events(log, "training_loss")] == pytest.approx(losses)
    batches = [(e["phase"], e["batch"]) for e in events(log, "evaluation_batch")]
    assert batches == [("sanity", 0), ("sanity", 1), *(("validation", n) for n in range(3))]


@pytest.mark.parametrize("how", ["checkpoint", "same trainer"])
def test_resuming_gives_the_log_of_one_run(how, path):
    options = {"accumulate_grad_batches": 2}
    saver = ModelCheckpoint(path.parent / "whole", save_top_k=-1)
    fit(Classifier(), path.parent, tracking(path.parent / "whole"), saver, max_epochs=3, **options)
    saver = ModelCheckpoint(path.parent / "parts", "{epoch}", save_top_k=-1)
    first = fit(module := Classifier(), path.parent, tracking(path), saver, **options)
    if how == "checkpoint":  # from before the end, so that the log is ahead of it
        options |= {"max_epochs": 3, "ckpt_path": path.parent / "parts" / "epoch=0.ckpt"}
        saver = ModelCheckpoint(path.parent / "parts", "{epoch}", save_top_k=-1)
        fit(Classifier(), path.parent, tracking(path), saver, **options)
    else:
        module.configure_optimizers = lambda kept=first.optimizers[0]: kept
        first.fit_loop.max_epochs = 3
        first.fit(module, loader(), loader(20, 1))
    log, whole = read_log(path), read_log(path.parent / "whole")
    assert_same_values(log, whole, but=["max_ev"])
    assert log.series("max_ev").values == pytest.approx(whole.series("max_ev").values, rel=0.02)
    for key in ("valid_loss", "train_loss", "epoch_count"):
        assert log.series(key) == whole.series(key)
    assert [e["step"] for e in events(log, "checkpoint")] == [3, 6, 9]
    assert log.batches_seen()["training"] == 15 and log.batches_seen()["validation"] == 9
    assert sorted(p.name for p in path.parent.glob("run*.json")) == ["run.json"]


def test_a_checkpoint_without_its_state_marks_the_distance_as_partial(path):
    fit(Classifier(), path.parent, saver := ModelCheckpoint(path.parent), max_epochs=1)
    fit(Classifier(), path.parent, tracking(path), ckpt_path=saver.best_model_path)
    assert read_log(path).notes[5]["d2init"] == {"method": ["partial"]}


def test_a_test_of_a_checkpoint_joins_the_log_at_that_step(path):
    fit(
        Classifier(),
        path.parent,
        light(path),
        ModelCheckpoint(path.parent, "{epoch}", save_top_k=-1),
    )
    before = read_log(path).steps
    trainer = lit.trainer(path.parent, light(path))
    trainer.test(Classifier(), loader(8, 3), path.parent / "epoch=0.ckpt", verbose=False)
    assert read_log(path).series("test_loss").steps == [5]
    assert read_log(path).steps == before


def test_a_validation_before_training_stays_in_the_log(path):
    trainer, module = lit.trainer(path.parent, light(path)), Classifier()
    trainer.validate(module, loader(20, 1), verbose=False)
    trainer.fit(module, loader(), loader(20, 1))
    assert read_log(path).series("valid_loss").steps == [0, 5, 10]
    assert read_log(path).batches_seen()["validation"] == 9
    assert "d2init" not in read_log(path).notes.get(5, {})


def test_another_model_gets_a_log_of_its_own(path):
    callback = light(path)
    fit(Classifier(), path.parent, callback)
    fit(Classifier(), path.parent, callback, max_epochs=1)
    logs = sorted(path.parent.glob("run*.json"))
    assert [read_log(log).batches_seen()["training"] for log in logs] == [5, 10]


def test_a_checkpoint_after_the_end_is_recorded_and_holds_the_state(path):
    saver = ModelCheckpoint(path.parent, save_last=True, every_n_epochs=9)
    fit(Classifier(), path.parent, light(path), saver)
    assert [e["path"] for e in events(read_log(path), "checkpoint")] == [saver.last_model_path]
    saved = torch.load(saver.last_model_path, weights_only=True)["callbacks"]["CockpitCallback"]
    assert saved["step"] == 10 and len(saved["cockpit"]["initial_parameters"]) == 4


@pytest.mark.slow
def test_the_tuner_leaves_no_trace(path):
    module, trainer = Classifier(), lit.trainer(path.parent, light(path))
    Tuner(trainer).lr_find(module, loader(), num_training=12, update_attr=False)
    assert list(path.parent.glob("run*")) == []
    trainer.fit(module, loader(), loader(20, 1))
    assert sorted(read_log(path).steps) == [0, 5]


@pytest.mark.parametrize("kind", [Classifier, CallsItsParts])
def test_a_leak_into_validation_is_found(kind, path):
    fit(kind(), path.parent, callback := light(path), valid=loader(24, 0))
    assert codes(callback.cockpit.diagnose()) == ["data_leakage"]


@pytest.mark.parametrize("kind", [Classifier, CallsItsParts])
def test_a_leak_into_the_test_is_found(kind, path):
    trainer = fit(module := kind(), path.parent, callback := light(path))
    assert codes(callback.cockpit.diagnose()) == []
    trainer.test(module, loader(), verbose=False)
    assert [(f["code"], f["where"]) for f in read_log(path).findings] == [("data_leakage", "test")]
    assert codes(callback.cockpit.diagnose()) == ["data_leakage"]


def test_a_finding_can_stop_training(path):
    from cockpit.diagnosis import FindingError

    class Twice(Classifier):
        def forward(self, x):
            return self.net(x).softmax(1)

    with pytest.raises(FindingError, match="double_softmax"):
        fit(module := Twice(), path.parent, light(path, on_finding="raise"), max_epochs=4)
    assert [finding["code"] for finding in read_log(path).findings] == ["double_softmax"]
    assert hooks_on(module) == []


@pytest.mark.parametrize("hook", ["on_train_batch_start", "backward", "validation_step"])
def test_an_exception_passes_through_and_frees_everything(hook, path):
    def failing(self, *args, **kwargs):
        if self.global_step >= 3:
            raise KeyError("mine")
        return getattr(Classifier, hook)(self, *args, **kwargs)

    engine = torch.autograd._engine_run_backward
    module = type("Failing", (Classifier,), {hook: failing})()
    with pytest.raises(KeyError, match="mine") as caught:
        fit(module, path.parent, tracking(path))
    assert caught.value.__context__ is None
    assert torch.autograd._engine_run_backward is engine and hooks_on(module) == []
    assert {0, 1, 2} <= set(read_log(path).steps)
    fit(Classifier(), path.parent, light(path), max_epochs=1)


def test_the_trainers_logger_as_a_sink(path):
    pandas = pytest.importorskip("pandas")
    logger = CSVLogger(path.parent)
    fit(Classifier(), path.parent, light(path, sinks="logger"), logger=logger)
    table = pandas.read_csv(f"{logger.log_dir}/metrics.csv")
    rows = table.dropna(subset="cockpit/norm_test")
    steps, values = read_log(path).series("norm_test")
    assert rows["step"].tolist() == steps == [0, 5]
    assert rows["cockpit/norm_test"].tolist() == pytest.approx(values)
    assert table["val_loss"].count() == 2


def test_it_copies_and_pickles_before_and_after_training(path):
    callback = pickle.loads(pickle.dumps(light(path)))
    fit(Classifier(), path.parent, callback, max_epochs=1)
    fit(Classifier(), path.parent, copy.deepcopy(callback))
    assert sorted(read_log(path).steps) == [0, 5]


def test_wrong_arguments(path):
    with pytest.raises(ValueError, match=r"'quantitis'.*quantities"):
        CockpitCallback(path, quantitis="full")
    with pytest.raises(TypeError, match="path of its log first"):
        CockpitCallback(Classifier())
    with pytest.raises(ValueError, match=r"'tensorbord'.*tensorboard"):
        CockpitCallback(path, sinks="tensorbord")
    with pytest.raises(RuntimeError, match="when the trainer starts"):
        light(path).cockpit  # noqa: B018
    with pytest.raises(ValueError, match="engine"):
        fit(Classifier(), path.parent, light(path, engine="steam"))
    assert list(path.parent.glob("run*")) == []


@pytest.mark.slow
def test_lightning_under_its_older_name(path):
    pl = pytest.importorskip("pytorch_lightning")

    class Older(pl.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = Classifier().net

        def training_step(self, batch, batch_idx):
            return torch.nn.functional.cross_entropy(self.net(batch[0]), batch[1])

        configure_optimizers = Classifier.configure_optimizers

    options = {"max_epochs": 2, "enable_progress_bar": False, "default_root_dir": path.parent}
    pl.Trainer(callbacks=[tracking(path)], logger=False, **options).fit(Older(), loader())
    assert_same_values(read_log(path), by_hand(Classifier(), 1))


@pytest.mark.slow
def test_two_processes_log_what_one_logs_on_the_joined_batches(tmp_path):
    command = [sys.executable, "-m", "tests.integrations.lit_ddp", tmp_path]
    subprocess.run(command, cwd=Path(__file__).parents[2], check=True, timeout=500)
    module = Classifier()
    windows = in_windows(list(loader(48, size=16)), 2, epochs=2)
    optimizer = module.configure_optimizers()
    expected = plain_loop(module, optimizer, windows, lambda batch, _: module.loss(batch) / 2)
    sharpness = pytest.approx(expected.series("max_ev").values, rel=0.02)
    for log in (read_log(tmp_path / kind) for kind in ("Classifier", "CallsItsParts")):
        assert_same_values(log, expected, 1e-6, but=["max_ev"])
        assert log.series("max_ev").values == sharpness
        saved = [e["step"] for e in events(log, "checkpoint")]
        assert log.series("valid_loss").steps == saved == [2, 4]
        assert log.findings == []


def test_the_log_has_the_trainers_settings(path):
    callback = CockpitCallback(path, quantities=[], settings={"depth": 2})
    options = {"accumulate_grad_batches": 2, "gradient_clip_val": 0.2, "precision": "bf16-mixed"}
    trainer = fit(Classifier().float(), path.parent, callback, **options)
    settings = read_log(path).settings
    keys = "batch_size", "accumulation", "clipping", "precision", "own"
    rows = trainer.train_dataloader.batch_size
    assert [settings[key] for key in keys] == [rows, 2, 0.2, "bfloat16", {"depth": 2}]
    assert settings["optimizers"][0]["kind"] == type(trainer.optimizers[0]).__name__
