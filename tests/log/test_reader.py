import gc
import gzip
import json
import math
import warnings
from pathlib import Path

import pytest

from cockpit.log import LogError, LogWarning, log_path, log_stem, read_log
from tests.log.samples import HEADER, VERSION_1, contents, log_text, loss

TEXT = VERSION_1.read_text()
RECORDS = json.loads(TEXT)


@pytest.fixture
def read(tmp_path):
    def read(data):
        path = tmp_path / "run.json"
        path.write_bytes(data.encode() if isinstance(data, str) else data)
        return read_log(path)

    return read


def test_version_1_stays_readable():
    log = read_log(VERSION_1)
    steps, (first, not_finite, resumed) = log.series("mini_batch_loss")
    assert (steps, first, resumed) == ([0, 10, 20], 2.25, 1.25)
    assert math.isnan(not_finite)
    assert log.series("alpha").values == [-0.5, -math.inf]
    assert log.series("grad_norm").values == [[3.0, 4.0], [math.inf, 0.5], [0.25]]
    assert log.notes == {
        0: {"trace": {"method": ["estimate"], "stderr": 0.75}},
        10: {"max_ev": {"skipped": "the loss is not finite"}},
    }
    assert log.metrics == {0: {"valid_loss": 2.5, "phase": "warm-up"}, 25: {"valid_loss": 1.5}}
    assert log.events == [{"step": 10, "event": "checkpoint", "data": {"path": "a.pt"}}]
    assert [len(log.parameters_at(step)) for step in steps] == [2, 2, 1]
    assert log.path == VERSION_1


@pytest.mark.parametrize(
    ("given", "file", "stem"),
    [
        ("runs/lr0.1", "runs/lr0.1.json", "lr0.1"),
        ("a.json", "a.json", "a"),
        ("~no one", "~no one.json", "~no one"),
        ("a.json.gz", "a.json.gz", "a"),
    ],
)
def test_path_rule(given, file, stem):
    assert (log_path(given), log_stem(given)) == (Path(file), stem)


def test_finds_a_packed_log_by_its_bare_name(tmp_path):
    (tmp_path / "lr0.1").mkdir()
    (tmp_path / "lr0.1.json.gz").write_bytes(gzip.compress(TEXT.encode()))
    assert contents(read_log(str(tmp_path / "lr0.1"))) == contents(read_log(VERSION_1))


def test_a_missing_log_is_both_kinds_of_error(tmp_path):
    with pytest.raises(FileNotFoundError, match=r"run\.json: no such log") as caught:
        read_log(tmp_path / "run")
    assert isinstance(caught.value, LogError)


def test_a_folder_is_named(tmp_path):
    with pytest.raises(LogError, match="is a folder"):
        read_log(tmp_path)


EDITS = {
    "bom": TEXT.encode("utf-8-sig"),
    "utf-16": TEXT.encode("utf-16"),
    "utf-16 without bom": TEXT.encode("utf-16-be"),
    "crlf": TEXT.replace("\n", "\r\n"),
    "re-indented": json.dumps(RECORDS, indent="\t"),
    "one line": json.dumps(RECORDS, separators=(",", ":")),
    "keys sorted": json.dumps(RECORDS, sort_keys=True, indent=2),
    "trailing comma": TEXT.replace("}\n]", "},\n]"),
    "bare NaN": TEXT.replace('"NaN"', "NaN"),
    "whole numbers with a point": TEXT.replace(": 10,", ": 10.0,").replace("[2]", "[2.0]"),
}


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("edit", EDITS)
def test_an_edited_log_reads_the_same(read, edit):
    assert contents(read(EDITS[edit])) == contents(read_log(VERSION_1))


@pytest.mark.parametrize("indent", [None, 2])
def test_a_cut_at_any_byte_costs_only_the_torn_record(read, indent):
    extra = {"flag": True, "none": None, "text": 'ü"\\\x1b', "numbers": [-1.5e-7, {"a": -math.inf}]}
    records = [HEADER, *({"step": step, "values": extra} for step in range(2))]
    pieces = [json.dumps(record, indent=indent, ensure_ascii=False).encode() for record in records]
    data = b"[\n" + b",\n".join(pieces) + b"\n]\n"
    header_end, *ends = [data.index(piece) + len(piece) for piece in pieces]
    for cut in range(1, header_end):
        with pytest.raises(LogError, match="cut off"):
            read(data[:cut])
    for cut in range(header_end, len(data) - 1):
        with pytest.warns(LogWarning, match="cut off") as caught:
            log = read(data[:cut])
        assert len(caught) == 1
        assert log.steps == {step: extra for step, end in enumerate(ends) if end <= cut}


def test_zeros_after_a_power_cut_are_a_cut(read):
    with pytest.warns(LogWarning, match="1 whole record "):
        assert list(read(log_text(loss(0), loss(1))[:-9] + "\0" * 99).steps) == [0]


def test_a_cut_off_gzip_gives_its_whole_records(read):
    packed = gzip.compress(log_text(*map(loss, range(1000))).encode())
    with pytest.warns(LogWarning, match="cut off"):
        steps = list(read(packed[: len(packed) // 2]).steps)
    assert len(steps) > 400
    assert steps == list(range(len(steps)))


def test_no_lost_character_drops_a_record_in_silence(read):
    text = log_text({"step": 0, "values": {"trace": [1, 2]}}, loss(1), loss(2))
    line = text.splitlines()[2]
    for position in range(text.index(line), text.index(line) + len(line)):
        for length in (1, 3):
            with warnings.catch_warnings():
                warnings.simplefilter("error")
                try:
                    log = read(text[:position] + text[position + length :])
                except LogError:
                    continue
            assert {1, 2} <= log.steps.keys()


def nested(depth):
    return json.loads("[" * depth + "]" * depth)


GOOD = log_text(loss(0), loss(1), loss(2))
PACKED = gzip.compress(GOOD.encode())
REFUSED = [
    ("", "is empty"),
    (" [ ]\n", "is empty"),
    ("step,loss\n0,1\n", "not a Cockpit log"),
    (b"\x89PNG\r\n\x1a\n", "not a Cockpit log"),
    ("[1, 2]", "not a Cockpit log"),
    ('{"name": "package"}', "not a Cockpit log"),
    ('{"1": {"name": "someone"}}', "not a Cockpit log"),
    ("// my run\n" + GOOD, "comment"),
    (GOOD.replace('"version": 1', '"version": 2'), "format version 2.*upgrade"),
    (GOOD.replace("0.5}}", "0.5,}}"), "line 4.*trailing comma"),
    (GOOD.replace("0.5}},", "0.5}}"), "line 5.*expecting ','"),
    (GOOD.replace("0.5}},", "["), "line 4.*never closed"),
    (GOOD.replace("0.5", "\0\0\0"), "line 4"),
    (GOOD.replace("0.5", '0.5, "mini_batch_loss": 1'), "line 4.*twice"),
    (GOOD.replace("0.5", '"é"').encode("latin-1"), "line 4.*UTF-8"),
    (GOOD.replace("0.5", "9" * 400), "line 4.*too large"),
    (GOOD.replace("0.5", "[" * 100_000), "line 4.*nested more than 32"),
    (GOOD + GOOD, "line 7.*after the closing"),
    (PACKED[:-8] + bytes(8), "gzip data is damaged"),
    (log_text(HEADER), "line 3.*second header"),
    (log_text([0]), "line 3: a record must be an object, not a list"),
    (log_text({"values": {}}), 'no "step"'),
    (log_text({"step": "0", "values": {}}), '"step" must be an integer, not "0"'),
    (log_text({"step": True, "values": {}}), '"step" must be an integer, not true'),
    (log_text({"step": 0, "values": [1]}), '"values" must be an object'),
    (log_text({"step": 0, "values": {"trace": [1, "2"]}}), '"trace" must be a number, not "2"'),
    (log_text({"step": 0, "values": {"mine": nested(33)}}), "nested more than 32"),
    (log_text({"step": 0, "notes": {"a": {"method": "ggn"}}}), '"a": "method" must be a list'),
    (log_text({"step": 0, "notes": {"\x9b\n": 1}}), "must be an object"),
    (log_text({"step": 0, "event": 1}), '"event" must be a string'),
    (log_text({"step": 0, "resume": "no"}), '"resume" must be true or false'),
    (log_text({"step": 0, "parameters": [{"name": "w"}]}), '"shape" of "w" must be a list'),
]


@pytest.mark.parametrize(("data", "cause"), REFUSED, ids=[cause for _, cause in REFUSED])
def test_bad_input_gets_one_line_with_file_and_cause(read, data, cause):
    with pytest.raises(LogError, match=rf"run\.json: .*{cause}") as caught:
        read(data)
    assert str(caught.value).isprintable()
    assert gc.isenabled()


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
def test_the_size_limit_counts_unpacked_bytes_and_can_be_raised(read, monkeypatch, pack):
    data = pack((GOOD + " " * 10**6).encode())
    monkeypatch.setenv("COCKPIT_MAX_LOG_MB", "1")
    with pytest.raises(LogError, match="limit of 1 MB; set COCKPIT_MAX_LOG_MB"):
        read(data)
    monkeypatch.setenv("COCKPIT_MAX_LOG_MB", "2")
    assert len(read(data).steps) == 3
