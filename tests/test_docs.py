"""The docs say what the code says, and their code blocks run.

A page's blocks run in order, in a folder of their own, with the names of tests/docs/prelude.py.
One that cannot has `<!-- not run: the reason -->` in the line before it, and is only parsed.
"""

import configparser
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from cockpit import Cockpit, CockpitPlotter, cli, read_log
from cockpit.instruments import Readings
from cockpit.runners.problems import registry
from tests.docs import prelude
from tools import texts
from tools.blocks import blocks
from tools.pictures.instruments import PAIRS, instruments_of
from tools.pictures.runs import Digits
from tools.public import ROOT

# The blocks of the API reference are signatures.
PAGES = [ROOT / "README.md", *sorted(set(ROOT.glob("docs/*.md")) - {ROOT / "docs" / "api.md"})]
BLOCKS = [block for page in PAGES for block in blocks(page)]
# Servers run until they are stopped, and tests/test_demo.py runs the demo.
ONLY_PARSED = ("serve", "drill", "demo")


def commands(block):
    """Cockpit's own and those on the reader's script, but not pip, make or the benchmarks."""
    return [
        words
        for words in block.commands()
        if (words[0] == "cockpit" and words[1] not in ONLY_PARSED)
        or (words[0] in ("cp", "python") and "train.py" in words)
    ]


def is_run(block):
    return not block.reason and (block.language in ("python", "diff") or commands(block))


def test_the_texts_of_the_code_are_in_the_docs():
    for page, text in texts.pages().items():
        assert page.read_text(encoding="utf-8") == text, f"{page.name} is stale: run `make api`"


def test_every_block_names_its_language():
    """Or a command could hide from these tests."""
    known = ("python", "sh", "diff", "text", "json")
    assert [f"{b.page.name}:{b.line}" for b in BLOCKS if b.language not in known] == []


def test_every_block_parses():
    for block in BLOCKS:
        if block.language == "python":
            compile(block.code, f"{block.page}:{block.line}", "exec")
        for program, *arguments in block.commands():
            if program == "cockpit":
                cli._parse(arguments)


def test_no_install_command_names_cockpit_or_an_extra_that_it_lacks():
    config = configparser.ConfigParser()
    config.read(ROOT / "setup.cfg", encoding="utf-8")
    files = [*PAGES, *ROOT.glob("examples/*.*"), *ROOT.glob("cockpit/**/*.py")]
    for file in files:
        for wanted in re.findall(r"pip install ([^`\n#]*)", file.read_text(encoding="utf-8")):
            assert not re.match(r"""['"]?cockpit""", wanted), file
            for extras in re.findall(r"\.\[([\w,]+)\]", wanted):
                assert set(extras.split(",")) <= set(config["options.extras_require"]), file


@pytest.fixture(scope="module")
def saved_run(tmp_path_factory):
    prelude.save_run(folder := tmp_path_factory.mktemp("saved"))
    return folder / "runs"


@pytest.mark.slow
@pytest.mark.parametrize(
    "page", [page for page in PAGES if any(map(is_run, blocks(page)))], ids=lambda page: page.name
)
def test_the_blocks_run(page, saved_run, tmp_path, monkeypatch, capfd):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(CockpitPlotter, "_show_in_window", lambda *_, **__: None)
    monkeypatch.setattr("cockpit.display.animation.moments", lambda run, frames: [run])
    monkeypatch.setattr(registry, "_registered", {})
    monkeypatch.setattr(sys, "argv", ["script.py", "--lr", "0.1", "--num_epochs", "1"])
    shutil.copytree(saved_run, "runs")
    Path("examples").symlink_to(ROOT / "examples")
    names, printed = {}, ""
    for block in blocks(page):
        if is_run(block):
            names |= (common := prelude.common())
            names |= prelude.BY_PAGE.get(page.name, lambda _: {})(names)
            try:
                run(block, names)
            finally:
                for made in (common["cockpit"], names["cockpit"]):
                    if isinstance(made, Cockpit):
                        made.close()
            printed = "".join(capfd.readouterr())
        elif page.name == "tutorial.md" and block.language == "text":
            assert_shows(block, printed)


def run(block, names):
    if block.language == "python":
        # The empty lines make a traceback name the line of the page.
        exec(compile("\n" * (block.line - 1) + block.code, str(block.page), "exec"), names)
    elif block.language == "diff":
        block.apply_to(Path("train.py"))
    for program, *arguments in commands(block):
        if program == "cp":
            shutil.copy(*arguments)
        elif program == "python":
            subprocess.run([sys.executable, *arguments], check=True)
        elif arguments[0] == "watch":
            # It replaces its process. With an interval, the output does not depend on the clock.
            options = ["--track-interval=30", "--quantities=economy"]
            watch = [sys.executable, "-m", "cockpit", "watch", *options]
            subprocess.run([*watch, *arguments[1:]], check=True)
        else:
            status = cli.main(arguments)
            assert status == 0 or (arguments[0], status) == ("diagnose", 1), arguments


def assert_shows(block, printed):
    """The same words. Numbers differ a little between machines, and `...` leaves something out."""

    def words(text):
        return " ".join(re.sub(r"\d(?:[\d.,]*\d)?(?:e-?\d+)?", "0", text).split())

    def accuracies(text):
        return [float(found) for found in re.findall(r"accuracy: ([\d.]+)%", text)]

    for part in re.split(r"\.\.\.|\n", block.code):
        assert words(part) in words(printed), f"{block.page.name}:{block.line}\n{printed}"
    assert accuracies(printed) == pytest.approx(accuracies(block.code), abs=2)


def test_every_instrument_has_its_caption_and_pictures_in_the_manual(tmp_path):
    Digits(steps=2).train(mlp := tmp_path / "mlp.json")
    Digits(steps=1, attention="plain").train(transformer := tmp_path / "transformer.json")
    shown = {name for log in (mlp, transformer) for name in instruments_of(Readings(read_log(log)))}
    text = (ROOT / "docs" / "instruments.md").read_text(encoding="utf-8")
    described = dict(re.findall(r"<!-- caption: (\S+) -->\n.+\n\n!.*\(pictures/(.+)\.png\)", text))
    assert described == {pair.instrument: name for name, pair in PAIRS.items()}
    assert {re.sub(r"param_\d+", "param_0", name) for name in shown} <= set(described)


def test_every_picture_can_be_redrawn():
    pytest.importorskip("playwright")
    from tools.pictures.__main__ import PICTURES

    assert set(ROOT.glob("docs/**/*.png")) == set(PICTURES)
