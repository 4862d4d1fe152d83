import gzip
import json
import math

import pytest

from cockpit.comparison.run import ResultError, read_result
from tests.comparison.trees import padded, result, save, without


@pytest.fixture
def read(tmp_path):
    def read(content):
        file = tmp_path / "result.json"
        file.write_bytes(content if isinstance(content, bytes) else json.dumps(content).encode())
        return read_result(file)

    return read


def test_a_finished_run(tmp_path):
    run = read_result(save(tmp_path, result("Adam", lr=0.01, seed=7)))
    assert (run.problem, run.name, run.seed, run.diverged) == ("toy", "Adam", 7, False)
    assert run.hyperparameters == {"lr": 0.01, "batch_size": 128, "num_epochs": 4}
    assert (run.final["valid_accuracy"], run.final["test_loss"]) == (0.9, -math.log(0.8))


@pytest.mark.parametrize("real", [1, 2, 4])
def test_the_padding_of_deepobs_is_cut_off(read, real):
    run = read(padded(result(), real))
    assert run.diverged
    assert run.by_epoch["valid_loss"].tolist() == result()["valid_losses"][:real]


def test_one_loss_that_stands_still_is_no_padding(read):
    assert not read(result(test_losses=[2.0] * 5)).diverged


def test_the_mark_of_cockpits_runner_decides(read):
    assert not read(padded(result(), 1) | {"diverged": False}).diverged
    short = {key: value[:2] for key, value in result().items() if isinstance(value, list)}
    assert read(result(**short, diverged=True)).diverged


@pytest.mark.parametrize("last", [math.nan, math.inf, "NaN", "Infinity", None])
def test_a_last_loss_that_is_not_finite_is_divergence(read, last):
    assert read(result(train_losses=[3, 2, 5, 1e9, last])).diverged


def test_names_that_look_alike_are_one(read):
    assert read(result(" Ada\u0308m ")).name == "Ad\u00e4m"


def test_accuracies_of_zero_are_none(read):
    zeros = {f"{split}_accuracies": [0.0] * 5 for split in ("train", "valid", "test")}
    assert set(read(result(**zeros)).final) == {"train_loss", "valid_loss", "test_loss"}


def test_what_only_watches_a_run_is_no_hyperparameter(read):
    training = {"track_interval": 5, "lr_sched_epochs": [2], "lr_sched_factors": None}
    run = read(without(result(training_params=training, weight_decay=0.1), "l2_reg"))
    expected = {"lr": 0.1, "lr_sched_epochs": [2], "l2_reg": 0.1}
    assert run.hyperparameters == expected | {"batch_size": 128, "num_epochs": 4}


@pytest.mark.parametrize(
    "encode",
    [
        lambda t: t.encode("utf-8-sig"),
        lambda t: t.encode("utf-16"),
        lambda t: gzip.compress(t.encode()),
    ],
)
def test_other_encodings(read, encode):
    assert read(encode(json.dumps(result("Adäm"), ensure_ascii=False))).name == "Adäm"


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "is empty"),
        (json.dumps(result(), indent=4).encode()[:90], "line 5: is cut off or not JSON"),
        (b"[" * 100_000, "too deep"),
        ([result()], "not one JSON object"),
        (without(result(), "testproblem"), 'it has no "testproblem"'),
        (without(result(), "losses"), "has no train_losses"),
        (result(random_seed="42"), '"random_seed" must be a whole number'),
        (result(diverged="false"), '"diverged" must be true or false'),
        (result(num_epochs=9), "hold 5 values, where 9 epochs give 10"),
        (result(test_losses=[1.0]), "differ in length: 1 and 5"),
        (result(test_losses=[3, 2, "1,5", 1, 1]), 'holds "1,5", which is not a number'),
        (result(test_losses=[3, 2, 10**400, 1, 1]), "too large"),
        (result(test_accuracies=[10, 50, 60, 70, 80]), "holds 10, which is not a fraction"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_file_is_named_with_the_cause(read, content, cause):
    with pytest.raises(ResultError, match=r"result\.json: ") as caught:
        read(content)
    assert cause in str(caught.value)
