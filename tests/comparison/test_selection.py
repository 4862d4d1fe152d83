import csv

import pytest

from cockpit.comparison import compare, write_csv
from tests.comparison.trees import padded, result, save, without

TABLE = """\
toy: 5 runs of 3 settings

Run           Seeds  Train loss   Valid loss  Test loss       Valid acc.     Test acc.
SGD lr=0.1 *  2      0.01005 ± 0  0.1054 ± 0  0.2899 ± 0.094  90.00% ± 0.00  75.00% ± 7.07
Adam lr=0.1   1      0.01005      0.5108      0.2231          60.00%         80.00%

Final values: mean ± standard deviation over the seeds that did not diverge.
* Chosen on the final validation accuracy."""


@pytest.fixture
def compared(tmp_path):
    def compared(*results, **options):
        for content in results:
            save(tmp_path, content)
        return compare(tmp_path, **options)[0]

    return compared


def chosen(comparison):
    return [setting.label for setting in comparison.chosen]


def test_validation_data_chooses_and_ranks_where_test_data_disagrees(compared):
    comparison = compared(
        result("SGD", 0.1, valid=0.9, test=0.5),
        result("SGD", 0.2, valid=0.8, test=0.99),
        result("Adam", 0.1, valid=0.7, test=0.6),
        result("Adam", 0.2, valid=0.6, test=0.98),
    )
    assert chosen(comparison) == ["SGD lr=0.1", "Adam lr=0.1"]
    assert "99.00%" not in str(comparison)


def test_the_final_value_counts_and_not_the_best(compared):
    peaked = result(lr=0.2, valid_accuracies=[0.1, 0.99, 0.9, 0.8, 0.7])
    assert chosen(compared(result(valid=0.8), peaked)) == ["SGD lr=0.1"]


def test_by_loss(compared):
    runs = result(valid=0.9), result(lr=0.2, valid=0.8, valid_losses=[2, 1, 1, 1, 0.01])
    assert chosen(compared(*runs)) == ["SGD lr=0.1"]
    assert chosen(compared(by="loss")) == ["SGD lr=0.2"]
    assert chosen(compared(*(without(run, "accuracies") for run in runs))) == ["SGD lr=0.2"]


def test_the_validation_loss_breaks_a_tie(compared):
    assert chosen(compared(result(), result(lr=0.2, valid_losses=[2, 1, 1, 1, 0]))) == [
        "SGD lr=0.2"
    ]


def test_without_validation_data_nothing_is_chosen(compared):
    comparison = compared(*(without(result(lr=lr, test=lr), "valid") for lr in (0.5, 0.9)))
    assert (chosen(comparison), len(comparison.shown)) == ([], 2)
    assert "no validation loss, so no setting is chosen" in str(comparison)


def test_padding_does_not_win_over_a_run_that_got_worse(compared):
    assert chosen(compared(padded(result(), 3), result(lr=0.2, valid=0.05))) == ["SGD lr=0.2"]


def test_a_setting_that_sometimes_diverges_loses(compared):
    risky = result(seed=1, valid=0.99), padded(result(seed=2), 2)
    comparison = compared(*risky, *(result(lr=0.01, seed=seed) for seed in (1, 2)))
    assert chosen(comparison) == ["SGD lr=0.01"]
    assert comparison.shown[1].finals("valid_accuracy") == [0.99]
    assert "2 (1 diverged)" in str(comparison)


def test_if_all_diverged_nothing_is_chosen(compared):
    comparison = compared(*(padded(result(lr=lr), 2) for lr in (1, 2)))
    assert chosen(comparison) == []
    assert "every setting diverged" in str(comparison)


def test_one_lucky_seed_does_not_beat_a_setting_that_was_run_again(compared):
    tuned = [result(seed=seed, valid=valid) for seed, valid in ((42, 0.9), (43, 0.8), (44, 0.8))]
    comparison = compared(*tuned, result(lr=0.2, valid=0.89))
    assert chosen(comparison) == ["SGD lr=0.1"]
    assert "chosen on the 1 seed that all settings share" in str(comparison)


def test_a_best_rate_at_the_edge_of_the_grid_is_pointed_out(compared):
    text = str(compared(*(result(lr=lr, valid=lr) for lr in (0.2, 0.4, 0.8))))
    assert "SGD: the best learning rate is the largest that was tried." in text
    assert "that was tried" not in str(compared(result(lr=1.6, valid=0.3)))


def test_losers_are_shown_on_request_or_by_name(tmp_path, compared):
    loser = save(tmp_path, result(lr=0.2, valid=0.5))
    assert len(compared(result(), result("Adam")).shown) == 2
    assert len(compared(every_setting=True).shown) == 3
    assert len(compare([tmp_path, loser.parent])[0].shown) == 3


def test_labels_hold_what_differs(compared):
    comparison = compared(
        result(optimizer_hyperparams={"lr": 0.10001, "momentum": 0.9, "nesterov": False}),
        result(optimizer_hyperparams={"lr": 0.10002, "momentum": 0.0, "nesterov": False}),
        result("Adam", lr=10**-1.8, batch_size=64),
    )
    assert [setting.label for setting in comparison.settings] == [
        "Adam lr=0.0158, batch_size=64",
        "SGD lr=0.10001, momentum=0.9, batch_size=128",
        "SGD lr=0.10002, momentum=0, batch_size=128",
    ]


def test_schedules_that_share_a_folder_stay_apart(tmp_path):
    for time, middle in (("1", 0.5), ("2", 0.9)):
        schedule = {"lr_schedule": [1.0, middle, 1 / 3, 0.1]}
        save(tmp_path, result(training_params=schedule), time)
    assert [setting.label for setting in compare(tmp_path)[0].settings] == [
        f"SGD lr=0.1, lr_schedule=[1 … 0.1]#{number}" for number in (1, 2)
    ]


def test_the_table(compared):
    seeds = [result(seed=seed, valid=0.9, test=test) for seed, test in ((1, 0.7), (2, 0.8))]
    others = [result(lr=0.2, seed=seed, valid=0.5) for seed in (1, 2)]
    text = str(compared(*seeds, *others, result("Adam", valid=0.6)))
    assert text == TABLE


def test_the_csv_has_every_setting(compared, tmp_path):
    comparison = compared(result(), padded(result(lr=9), 2), result("Adam"))
    with write_csv([comparison], tmp_path / "out" / "a.csv").open() as file:
        keys = ("name", "setting/lr", "chosen", "diverged", "test_accuracy")
        assert [[row[key] for key in keys] for row in csv.DictReader(file)] == [
            ["Adam", "0.1", "True", "0", "0.8"],
            ["SGD", "0.1", "True", "0", "0.8"],
            ["SGD", "9", "False", "1", ""],
        ]


def test_names_stay_text_in_the_terminal_and_the_csv(compared, tmp_path):
    content = result("=1+1\x1b[2J", problem="@x\ny", optimizer_hyperparams={"lr": -1, "a": "+b"})
    comparison = compared(content)
    assert "=1+1\\x1b[2J" in str(comparison) and "\x1b" not in str(comparison)
    row = write_csv([comparison], tmp_path / "a.csv").read_text().splitlines()[1]
    assert row.startswith("'@x\\ny,'=1+1\\x1b[2J,True,1,0,-1,'+b,")
