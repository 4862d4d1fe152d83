import pytest
import torch
import torch.nn.functional as F

pytest.importorskip("transformers")
pytest.importorskip("accelerate")

import transformers as hf

from cockpit import read_log
from cockpit.errors import CockpitWarning
from cockpit.integrations.transformers import CockpitCallback
from tests.distributed.torchrun import torchrun
from tests.harness import assert_identical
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

SIZE = {"vocab_size": 40, "hidden_size": 8, "intermediate_size": 16, "num_hidden_layers": 1}
SIZE |= {"num_attention_heads": 2, "max_position_embeddings": 8}
LR, CLIP = 0.01, 0.05


@pytest.fixture
def path(tmp_path):
    return tmp_path / "run"


def llama():
    torch.manual_seed(0)
    return hf.LlamaForCausalLM(hf.LlamaConfig(**SIZE, use_cache=False))


def bert(dropout=0.0):
    torch.manual_seed(0)
    rates = {"hidden_dropout_prob": dropout, "attention_probs_dropout_prob": dropout}
    model = hf.BertForSequenceClassification(hf.BertConfig(**SIZE, **rates))
    # Its gradient is zero but for rounding, which no two orders of summation agree on.
    model.bert.encoder.layer[0].attention.self.key.bias.requires_grad_(False)
    return model


def examples(model, count=18, seed=0):
    """Sequences of different lengths, so that micro-batches differ in their number of labels."""
    generator, rows = torch.Generator().manual_seed(seed), []
    for _ in range(count):
        tokens = torch.randint(1, 40, (8,), generator=generator)
        mask = (torch.arange(8) < torch.randint(4, 9, (), generator=generator)).long()
        predicts_tokens = isinstance(model, hf.LlamaForCausalLM)
        labels = tokens.masked_fill(mask == 0, -100) if predicts_tokens else tokens[0] % 2
        rows.append({"input_ids": tokens * mask, "attention_mask": mask, "labels": labels})
    return rows


class InOrder(hf.Trainer):
    def _get_train_sampler(self, *args):
        return torch.utils.data.SequentialSampler(self.train_dataset)


def trainer_for(model, folder, *callbacks, valid=None, trainer=None, **options):
    """Five batches an epoch, the last one short, in windows of two, two and one."""
    usual = {
        "per_device_train_batch_size": 4,
        "per_device_eval_batch_size": 4,
        "gradient_accumulation_steps": 2,
        "num_train_epochs": 2,
        "learning_rate": LR,
        "max_grad_norm": CLIP,
        "optim": "adamw_torch",
        "save_strategy": "no",
        "eval_strategy": "epoch",
        "logging_steps": 2,
    }
    quiet = {"use_cpu": True, "report_to": "none", "disable_tqdm": True}
    args = hf.TrainingArguments(str(folder), **usual | quiet | options)
    data = {"train_dataset": examples(model), "eval_dataset": valid or examples(model, 10, 1)}
    made = InOrder(model, args, callbacks=list(callbacks), **data, **trainer or {})
    if isinstance(model, hf.BertForSequenceClassification) and made.compute_loss_func is None:
        made.loss_is_scaled_for_ga = False  # it takes `num_items_in_batch` and ignores it
    return made


def train(model, folder, *callbacks, resume=None, **options):
    trainer = trainer_for(model, folder, *callbacks, **options)
    trainer.train(resume_from_checkpoint=resume and str(resume))
    return trainer


def outcome(trainer):
    logged = [entry[key] for entry in trainer.state.log_history for key in entry if "loss" in key]
    return [*trainer.model.state_dict().values(), torch.get_rng_state(), torch.tensor(logged)]


def tracking(path, **options):
    return CockpitCallback(path, 1, **{"quantities": quantities(False), "strict": True} | options)


def light(path, **options):
    return CockpitCallback(path, 5, quantities="economy", **options)


def by_hand(model, loss_of=None, autocast=False, rows=18, **options):
    def usual_loss(batch, window):
        with torch.autocast("cpu", torch.bfloat16, enabled=autocast):
            if isinstance(model, hf.LlamaForCausalLM):
                count = sum((part["labels"][:, 1:] != -100).sum() for part in window)
                return model(**batch, num_items_in_batch=count).loss
            return model(**batch).loss / len(window)

    batches = list(torch.utils.data.DataLoader(examples(model, rows), 4))
    optimizer = torch.optim.AdamW(model.train().parameters(), LR, weight_decay=0)
    options = {"quantities": quantities(False), "clip": CLIP} | options
    options["scheduler"] = hf.get_linear_schedule_with_warmup(optimizer, 0, 6)
    windows = in_windows(batches, 2, epochs=2)
    return plain_loop(model, optimizer, windows, loss_of or usual_loss, **options)


@pytest.mark.slow
@pytest.mark.parametrize("make", [llama, pytest.param(bert, marks=pytest.mark.slow)])
def test_it_logs_what_the_plain_loop_logs_and_changes_nothing(make, path):
    untouched = outcome(train(make(), path.parent))
    trainer = train(make(), path.parent, callback := tracking(path, quantities=quantities()))
    assert_identical(outcome(trainer), untouched)
    log = read_log(path)
    assert_same_values(log, by_hand(make(), quantities=quantities()))
    assert {"alpha", "max_ev", "trace", "norm_test"} <= set(log.steps[0])
    # The trainer's own figures: the mean loss of two steps, and the norm before clipping.
    entry = trainer.state.log_history[0]
    losses = log.series("mini_batch_loss").values
    assert sum(losses[:2]) / 2 == pytest.approx(entry["loss"], rel=1e-5)
    norm = sum(part**2 for part in log.steps[1]["grad_norm"]) ** 0.5
    assert norm == pytest.approx(entry["grad_norm"], rel=1e-5) and norm > CLIP
    assert codes(callback.cockpit.diagnose()) == []
    assert "backward" not in vars(trainer.accelerator)
    assert not any("cockpit" in type(hook).__module__ for hook in hooks_on(trainer.model))


@pytest.mark.parametrize("options", [{}, {"activation_checkpointing": True}], ids=str)
@pytest.mark.slow
def test_dropout_draws_what_it_would_have_drawn(options, path):
    untouched = outcome(train(bert(0.2), path.parent, **options))
    assert_identical(outcome(train(bert(0.2), path.parent, tracking(path), **options)), untouched)
    assert read_log(path).series("alpha").steps == [0, 1, 2, 3, 4]


@pytest.mark.slow
def test_mixed_precision(path):
    untouched = outcome(train(llama(), path.parent, bf16=True))
    assert_identical(outcome(train(llama(), path.parent, tracking(path), bf16=True)), untouched)
    assert_same_values(read_log(path), by_hand(llama(), autocast=True))


@pytest.mark.slow
def test_the_loss_scale_is_left_out(path):
    def scaled(*callbacks):
        trainer = trainer_for(bert(), path.parent, *callbacks)
        trainer.accelerator.scaler = torch.amp.GradScaler("cpu", 2.0**8, growth_interval=2)
        trainer.accelerator.unscale_gradients = lambda: trainer.accelerator.scaler.unscale_(
            trainer.optimizer.optimizer
        )
        trainer.train()
        return outcome(trainer)

    untouched = scaled()
    assert_identical(scaled(tracking(path)), untouched)
    assert_same_values(read_log(path), by_hand(bert()))


def summed(outputs, labels, num_items_in_batch):
    return F.cross_entropy(outputs.logits, labels, reduction="sum") / num_items_in_batch


def summed_by_hand(model, **options):
    def loss_of(batch, window):
        outputs = model(batch["input_ids"], batch["attention_mask"])
        return summed(outputs, batch["labels"], sum(len(part["labels"]) for part in window))

    return by_hand(model, loss_of, **options)


@pytest.mark.slow
def test_a_loss_function_of_the_users(path):
    train(bert(), path.parent, tracking(path), trainer={"compute_loss_func": summed})
    assert_same_values(read_log(path), summed_by_hand(bert()))


def test_the_history(path):
    def accuracy(result):
        return {"accuracy": (result.predictions.argmax(1) == result.label_ids).mean()}

    model, stopper = bert(), hf.EarlyStoppingCallback(2, early_stopping_threshold=10)
    valid = {"near": examples(model, 10, 1), "far": examples(model, 4, 2)}
    options = {
        "num_train_epochs": 9,
        "save_strategy": "epoch",
        "metric_for_best_model": "near_loss",
    }
    options |= {"valid": valid, "trainer": {"compute_metrics": accuracy}, "eval_on_start": True}
    trainer = train(model, path.parent, light(path), stopper, **options)
    predicted = trainer.predict(examples(model, 7, 3))
    log, history = read_log(path), trainer.state.log_history
    end = trainer.state.global_step
    steps, epochs = list(range(0, end + 1, 3)), end // 3

    def logged(key):
        entries = [entry for entry in history if key in entry]
        return [entry["step"] for entry in entries], [entry[key] for entry in entries]

    assert end < 27 and logged("eval_near_loss")[0] == steps
    assert log.series("valid_loss") == logged("eval_near_loss")
    assert log.series("valid_accuracy") == logged("eval_near_accuracy")
    assert log.series("eval_far_loss") == logged("eval_far_loss")
    assert log.series("train_loss") == logged("loss")
    assert log.series("test_loss") == ([end], [predicted.metrics["test_loss"]])
    assert log.batches_seen() == {"training": 5 * epochs, "validation": 4 * len(steps), "test": 2}
    assert log.batches_seen("far") == {"validation": len(steps)}
    assert len(events(log, "metrics")) == len(history) + 1

    first = events(log, "training_loss")[0]
    assert (first["batches"], first["loss"]) == (4, pytest.approx(logged("loss")[1][0]))
    checks = events(log, "early_stopping")
    assert [e["current"] for e in checks] == logged("eval_near_loss")[1]
    assert [(e["wait"], e["stopped"]) for e in checks[-2:]] == [(1, False), (2, True)]
    assert checks[-1]["best"] == trainer.state.best_metric
    saved = [(e["step"], e["epoch"], e["path"]) for e in events(log, "checkpoint")]
    assert saved == [(s, s // 3 - 1, str(path.parent / f"checkpoint-{s}")) for s in steps[1:]]


@pytest.mark.slow
def test_going_back_to_the_best_checkpoint_is_no_update(path):
    options = {"save_strategy": "epoch", "load_best_model_at_end": True}
    options |= {"metric_for_best_model": "loss", "greater_is_better": True}
    trainer = train(model := llama(), path.parent, tracking(path), valid=examples(model), **options)
    assert trainer.state.best_global_step == 3
    before = read_log(path)
    assert_same_values(before, by_hand(llama()))
    trainer.evaluate()
    assert read_log(path).series("valid_loss") == before.series("valid_loss")
    assert events(read_log(path), "evaluation")[-1]["step"] == 3


@pytest.mark.parametrize("restores_callbacks", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_resuming_gives_the_log_of_one_run(restores_callbacks, path):
    options = {"eval_strategy": "steps", "eval_steps": 2, "save_strategy": "steps", "save_steps": 2}
    train(bert(0.1), path.parent / "first", tracking(path), **options)
    whole = read_log(path)
    options |= {"restore_callback_states_from_checkpoint": restores_callbacks}
    checkpoint = path.parent / "first" / "checkpoint-2"
    train(bert(0.1), path.parent / "second", tracking(path), resume=checkpoint, **options)
    log = read_log(path)
    assert '"resume": true' in log.path.read_text()
    assert_same_values(log, whole)
    assert log.notes == whole.notes and log.batches_seen() == whole.batches_seen()
    for key in ("valid_loss", "train_loss"):
        assert log.series(key) == whole.series(key)
    assert [e["step"] for e in events(log, "checkpoint")] == [2, 4, 6]


@pytest.mark.slow
def test_a_damaged_state_costs_the_distance_and_not_the_run(path):
    train(bert(), path.parent, tracking(path), save_strategy="epoch")
    (path.parent / "checkpoint-3" / "cockpit.pt").write_bytes(b"torn")
    with pytest.warns(CockpitWarning, match="cockpit.pt is unreadable"):
        train(bert(), path.parent, tracking(path), resume=path.parent / "checkpoint-3")
    log = read_log(path)
    assert sorted(log.steps) == list(range(6))
    assert log.notes[3]["d2init"] == {"method": ["partial"]}


def test_a_leak_is_found_but_not_in_a_pass_over_the_training_set(path):
    trainer = train(model := bert(), path.parent, callback := light(path))
    trainer.predict(trainer.train_dataset)
    trainer.evaluate(examples(model), metric_key_prefix="train")
    assert codes(callback.cockpit.diagnose()) == []
    assert read_log(path).batches_seen()["train"] == 10
    train(model := bert(), path.parent, callback := light(path), valid=examples(model))
    assert codes(callback.cockpit.diagnose()) == ["data_leakage"]


@pytest.mark.slow
def test_it_can_be_added_later_and_removed(path):
    trainer = trainer_for(bert(), path.parent)
    trainer.add_callback(light(path))
    trainer.train()
    trainer.remove_callback(CockpitCallback)
    trainer.evaluate()
    assert read_log(path).batches_seen() == {"training": 10, "validation": 6}


@pytest.mark.slow
def test_an_interruption_passes_through_and_frees_everything(path):
    class Interrupts(hf.TrainerCallback):
        def on_substep_end(self, args, state, control, **_):
            if state.global_step == 3:
                raise KeyboardInterrupt

    trainer = trainer_for(bert(), path.parent, tracking(path), Interrupts())
    with pytest.raises(KeyboardInterrupt):
        trainer.train()
    assert "backward" not in vars(trainer.accelerator)
    assert {0, 1, 2} <= set(read_log(path).steps)
    train(bert(), path.parent, light(path))
    assert len(list(path.parent.glob("run*.json"))) == 2


@pytest.mark.slow
def test_the_trainers_tensorboard_as_a_sink(path, monkeypatch):
    pytest.importorskip("tensorboard")
    from cockpit.sinks import dispatch
    from tests.sinks.readers import tensorboard_scalars

    monkeypatch.setattr(dispatch, "_draw_panel", lambda log: None)
    trainer = train(bert(), path.parent, light(path, sinks="logger"), report_to="tensorboard")
    trainer.predict(trainer.eval_dataset)
    (folder,) = {file.parent for file in path.parent.rglob("events.out.*")}
    scalars, (steps, values) = tensorboard_scalars(folder), read_log(path).series("norm_test")
    assert scalars["cockpit/norm_test"] == pytest.approx(dict(zip(steps, values, strict=True)))
    assert "train/loss" in scalars


@pytest.mark.slow
def test_two_processes_log_what_one_logs_on_the_joined_batches(path):
    torchrun("-m", "tests.integrations.hf_ddp", str(path))
    log = read_log(path)
    assert_same_values(log, summed_by_hand(bert().double(), rows=20), 1e-6)
    assert [e["step"] for e in events(log, "checkpoint")] == [3, 6] and log.findings == []
    assert (path.parent / "checkpoint-3" / "cockpit.pt").exists()


def test_the_log_has_the_trainers_settings(path):
    callback = CockpitCallback(path, quantities=[], settings={"depth": 1})
    train(llama().float(), path.parent, callback, weight_decay=0.3, warmup_steps=2, bf16=True)
    settings = read_log(path).settings
    keys = "batch_size", "accumulation", "clipping", "precision", "own"
    assert [settings[key] for key in keys] == [4, 2, CLIP, "bfloat16", {"depth": 1}]
    groups = settings["optimizers"][0]["groups"]
    assert [(group["lr"], group["weight_decay"]) for group in groups] == [(LR, 0.3), (LR, 0)]
    assert settings["versions"]["transformers"] == hf.__version__
