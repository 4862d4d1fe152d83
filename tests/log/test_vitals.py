"""The record of every step's loss, rate and gradient norm, and the tables made of it."""

import csv
import json
import math
from copy import copy

import numpy as np
import pytest

from cockpit.log import LogError, LogWriter, read_log
from cockpit.log.export import export_csv
from cockpit.log.summary import summarize
from cockpit.log.vitals import as_records
from tests.log.samples import HEADER, log_of, vitals


def written(path, *records):
    writer = LogWriter(path, HEADER)
    for record in records:
        writer.append(record)
    writer.close()
    return writer.path


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("odd", [[], [math.nan], [math.inf, -math.inf]])
def test_values_come_back_bit_for_bit(tmp_path, dtype, odd):
    random, limits = np.random.default_rng(0), np.finfo(dtype)
    drawn = random.normal(size=500) * 10 ** random.uniform(-30, 30, 500)
    values = np.array([*drawn, 0, -0.0, limits.max, limits.smallest_subnormal, *odd], dtype)
    found = read_log(written(tmp_path / "a", vitals(7, loss=values.tolist()))).vitals["loss"]
    assert found.steps == list(range(7, 7 + len(values)))
    assert np.array(found.values).tobytes() == values.astype(float).tobytes()


def test_a_step_takes_about_30_bytes(tmp_path):
    losses, norms = np.random.default_rng(0).uniform(0.1, 3, (2, 1000)).astype(np.float32).tolist()
    records = (
        vitals(n, loss=losses[n : n + 100], grad_norm=norms[n : n + 100], learning_rate=[0.1] * 100)
        for n in range(0, 1000, 100)
    )
    assert written(tmp_path / "a", *records).stat().st_size < 32 * 1000


def test_rows_become_a_record_for_each_run_of_steps():
    rows = {9: {"loss": 3.0}, 4: {"loss": 1.0}, 5: {"grad_norm": 2.0}}
    assert list(as_records(rows)) == [
        vitals(4, loss=[1.0, None], grad_norm=[None, 2.0]),
        vitals(9, loss=[3.0]),
    ]


def test_later_values_replace_earlier_ones_and_tracked_steps_fill_gaps():
    tracked = {"values": {"mini_batch_loss": 9.0, "grad_norm": [3.0, 4.0]}}
    log = log_of(
        *({"step": step, **tracked} for step in (0, 1)),
        vitals(0, loss=[1.0, None, 3.0]),
        vitals(2, loss=[4.0], learning_rate_1=[0.5]),
    )
    assert log.vitals == {
        "loss": ([0, 1, 2], [1.0, 9.0, 4.0]),
        "learning_rate": ([], []),
        "grad_norm": ([0, 1], [5.0, 5.0]),
        "learning_rate_1": ([2], [0.5]),
    }
    assert log.series("mini_batch_loss") == ([0, 1], [9.0, 9.0])


def test_resuming_voids_part_of_a_record(tmp_path):
    records = vitals(0, loss=[1.0] * 5), {"step": 2, "resume": True}, vitals(2, loss=[7.0])
    assert read_log(written(tmp_path / "a", *records)).vitals["loss"] == ([0, 1, 2], [1, 1, 7])


def test_a_copy_stays_as_it_was():
    log = log_of(vitals(0, loss=[1.0]))
    still = copy(log)
    log.add(vitals(0, loss=[2.0, 3.0]))
    assert still.vitals["loss"] == ([0], [1.0])


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"step": 0, "vitals": [1]}, '"vitals" must be an object'),
        (vitals(0, loss=1), 'the vital "loss" must be a list'),
        (vitals(0, loss=[1, "high"]), 'each item of the vital "loss" must be a number'),
        (vitals(0, loss=[[1]]), 'each item of the vital "loss" must be a number'),
        (vitals(0, loss=[1]) | {"float32": "loss"}, '"float32" must be a list'),
        ({"vitals": {}}, 'has no "step"'),
    ],
)
def test_a_wrong_field_is_refused_with_its_line(tmp_path, fields, cause):
    path = tmp_path / "a.json"
    path.write_text(f"[\n{json.dumps(HEADER)},\n{json.dumps(fields)}\n]")
    with pytest.raises(LogError, match=f"line 3.*{cause}"):
        read_log(path)


def test_the_summary_tells_of_a_nan_after_the_last_tracked_step():
    losses = [2.0, math.nan, 1.0, math.inf, math.nan]
    log = log_of({"step": 0, "values": {"mini_batch_loss": 2.0}}, vitals(0, loss=losses))
    lines = [" ".join(line.split()) for line in summarize(log).splitlines()]
    assert lines[:2] == ["Steps 0 to 4", "Loss not finite since step 3"]
    assert "loss 5 2 nan 1 2 3 not finite" in lines


def test_tables_have_a_row_for_every_step_and_lose_no_metric(tmp_path):
    metrics = {"learning_rate": 0.5, "loss": 8.0}
    log = log_of(
        {"step": 1, "values": {"grad_norm": [3.0, 4.0]}, "metrics": metrics},
        vitals(0, loss=[3.0, 2.0, math.nan], learning_rate=[0.25, 0.5, 0.75]),
    )
    export_csv(log, tmp_path / "a.csv")
    titles, *rows = csv.reader((tmp_path / "a.csv").read_text().splitlines())
    assert titles[3:] == ["metrics/loss", "loss", "learning_rate", "grad_norm"]
    assert rows == [
        ["0", "", "", "", "3.0", "0.25", ""],
        ["1", "3.0", "4.0", "8.0", "2.0", "0.5", "5.0"],
        ["2", "", "", "", "NaN", "0.75", ""],
    ]
    pytest.importorskip("pandas")
    frame = log.to_pandas()
    assert list(frame.columns) == titles[1:]
    assert frame["learning_rate"].to_dict() == {0: 0.25, 1: 0.5, 2: 0.75}
