import csv
import json

import pytest

from cockpit.log import read_log
from cockpit.log.export import export_csv
from tests.log.samples import VERSION_1, log_of


@pytest.fixture
def exported(tmp_path):
    def exported(log):
        path = tmp_path / "tables/run.csv"
        export_csv(log, path)
        with path.open(encoding="utf-8", newline="") as file:
            return list(csv.DictReader(file))

    return exported


def test_holds_values_metrics_and_notes(exported):
    first, second, resumed, last = exported(read_log(VERSION_1))
    assert (first["step"], first["alpha"], first["grad_norm/0.weight"]) == ("0", "-0.5", "3.0")
    assert (first["trace:method"], first["trace:stderr"]) == ("estimate", "0.75")
    assert json.loads(first["edges"]) == [-1.0, 0.0, 1.0]
    assert (second["mini_batch_loss"], second["alpha"]) == ("NaN", "-inf")
    assert second["max_ev:skipped"] == "the loss is not finite"
    assert (resumed["grad_norm/0.weight"], resumed["grad_norm/0.bias"]) == ("", "0.25")
    assert (last["step"], last["valid_loss"]) == ("25", "1.5")


@pytest.mark.parametrize(
    ("text", "cell"),
    [
        ("=1+1", "'=1+1"),
        ("+A1", "'+A1"),
        ("-A1", "'-A1"),
        (" @A1", "' @A1"),
        ("\t=A1", "\\t=A1"),
        ("a;=A1", "a;'=A1"),
        ('größe, "a=1"', 'größe, "a=1"'),
    ],
)
def test_names_and_text_are_no_formulas(exported, text, cell):
    log = log_of({"step": 0, "metrics": {text: text}, "notes": {text: {"skipped": text}}})
    assert exported(log) == [{"step": "0", cell: cell, f"{cell}:skipped": cell}]


def test_equal_names_get_columns_of_their_own(exported):
    log = log_of({"step": 0, "values": {"alpha": 1}, "metrics": {"alpha": 2, "step": 3}})
    assert exported(log) == [{"step": "0", "alpha": "1", "metrics/alpha": "2", "metrics/step": "3"}]
