import gzip
import unicodedata

import pytest
import torch

from cockpit import CockpitWarning
from cockpit.data import DataError
from cockpit.runners.problems.batches import Windows
from cockpit.runners.problems.text import any_text, read_text, tokenise, tolstoi
from tests.runners.data_files import write_text

TEXT = "Eh bien, mon prince.\nGênes et Lucques\n"


@pytest.mark.parametrize(
    "content",
    [
        *(TEXT.encode(encoding) for encoding in ("utf-8", "utf-8-sig", "utf-16", "utf-32")),
        f"\ufeff{TEXT}".encode("utf-16-be"),
        TEXT.encode("utf-16-le"),
        TEXT.replace("\n", "\r\n").encode(),
        TEXT.replace("\n", "\r").encode(),
        unicodedata.normalize("NFD", TEXT).encode(),
        gzip.compress(TEXT.encode(), mtime=0),
    ],
    ids=[
        "utf-8",
        "mark",
        "utf-16",
        "utf-32",
        "big-endian",
        "unmarked",
        "crlf",
        "cr",
        "decomposed",
        "gzip",
    ],
)
def test_the_way_of_saving_does_not_change_the_text(tmp_path, content):
    (file := tmp_path / "a.txt").write_bytes(content)
    assert read_text(file) == TEXT


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (TEXT.encode("cp1252"), "line 2 has the byte 0xea, which is not UTF-8"),
        (TEXT.encode("utf-8-sig") + b"\xff", "line 3 has the byte 0xff, which is not UTF-8"),
        (TEXT.encode("utf-16") + b"x", "line 3 has the byte 0x78, which is not UTF-16"),
        ("война и мир".encode("utf-16-le"), "has NUL bytes"),
        (gzip.compress(TEXT.encode(), mtime=0)[:20], "damaged gzip"),
        (b"", "has 0 characters"),
    ],
    ids=["cp1252", "after a mark", "odd length", "unmarked", "cut", "empty"],
)
def test_unusable_files_are_named(tmp_path, content, message):
    (tmp_path / "a.txt").write_bytes(content)
    with pytest.raises(DataError, match=f"a.txt: .*{message}"):
        any_text(tmp_path)


def test_characters_are_numbered_by_falling_frequency():
    assert tokenise("b€a€€ac").tolist() == [2, 0, 1, 0, 0, 1, 3]


def test_the_first_fifth_validates_and_the_last_tests(tmp_path):
    (file := tmp_path / "book").write_text("v" * 60 + "a" * 180 + "z" * 60)
    data = any_text(file)
    splits = [split.tokens.tolist() for split in (data.train, data.valid, data.test)]
    assert splits == [[0] * 180, [1] * 60, [2] * 60]
    assert data.network_arguments == {"vocabulary": 3}


def test_each_row_goes_on_where_it_stopped():
    batches = [[part.tolist() for part in b] for b in Windows(torch.arange(10), 2).batches(2)]
    assert batches == [
        [[[0, 1], [4, 5]], [[1, 2], [5, 6]]],
        [[[2, 3], [6, 7]], [[3, 4], [7, 8]]],
    ]


def test_no_text_is_guessed_or_stands_in_for_tolstoi(tmp_path):
    write_text(tmp_path / "a.txt")
    with pytest.raises(DataError, match=r"Put War and Peace at .*tolstoi.input\.txt"):
        tolstoi(tmp_path)
    (tmp_path / "b.txt").write_text("ab" * 200)
    with pytest.raises(DataError, match=r"several texts, such as a\.txt and b\.txt"):
        any_text(tmp_path)
    with pytest.warns(CockpitWarning, match="2 distinct characters"):
        tolstoi(tmp_path / "b.txt")
