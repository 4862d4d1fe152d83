import os
import shutil
import subprocess
import sys
from pathlib import Path
from unittest.mock import MagicMock

import pytest

from cockpit import __version__
from cockpit.cli import main
from tests.comparison.trees import norms, result, save
from tests.log.samples import VERSION_1, log_text

COMMANDS = [["summary"], ["plot"], ["export", "-o", "run.csv"]]


@pytest.fixture(autouse=True)
def log(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return Path(shutil.copy(VERSION_1, "lr0.1.json"))


@pytest.fixture
def plotter(monkeypatch):
    module = MagicMock()
    module.CockpitPlotter.return_value.save.side_effect = lambda file, **_: file
    monkeypatch.setitem(sys.modules, "cockpit.plotter", module)
    return module.CockpitPlotter


def python(*arguments, **environment):
    command, env = [sys.executable, *arguments], {**os.environ, **environment}
    return subprocess.run(command, capture_output=True, text=True, env=env, check=False)


def test_version():
    assert python("-m", "cockpit", "--version").stdout == f"cockpit {__version__}\n"


@pytest.mark.parametrize("arguments", [[], ["fly"], ["export", "a"], ["plot", "a", "--discard=-1"]])
def test_wrong_usage(arguments, capsys):
    assert main(arguments) == 2
    assert "usage: cockpit" in capsys.readouterr().err


@pytest.mark.parametrize("command", COMMANDS)
@pytest.mark.parametrize(
    ("text", "cause"), [(None, "no such log"), ("", "is empty"), ("[1]", "not a Cockpit log")]
)
def test_a_bad_log_gets_one_line(command, text, cause, capsys):
    if text is not None:
        Path("bad.json").write_text(text)
    assert main([*command, "bad"]) == 1
    out, err = capsys.readouterr()
    assert (out, err.count("\n")) == ("", 1)
    assert err.startswith(f"cockpit: error: bad.json: {cause}")


def test_a_cut_off_log_is_summarized_with_one_warning(log, capsys):
    log.write_text(log.read_text()[:-10])
    assert main(["summary", "lr0.1"]) == 0
    out, err = capsys.readouterr()
    assert "3 tracked steps" in out
    assert err.splitlines() == [
        "cockpit: warning: lr0.1.json: is cut off; read the 9 whole records before the cut"
    ]


def test_summary_suits_an_ascii_console(log):
    log.write_text(log_text({"step": 0, "metrics": {"β": 0.9}}))
    assert "\\u03b2" in python("-m", "cockpit", "summary", log, PYTHONIOENCODING="ascii").stdout


def test_summary_and_export_load_no_heavy_library():
    script = """
import sys
from cockpit.cli import main
assert main(["summary", "lr0.1"]) == main(["export", "lr0.1", "-o", "run.csv"]) == 0
print({"torch", "matplotlib", "pandas", "numpy"} & sys.modules.keys())
"""
    assert python("-c", script).stdout.endswith("Wrote run.csv\nset()\n")
    assert Path("run.csv").read_text().startswith("step,time,mini_batch_loss,")


@pytest.mark.parametrize(
    ("output", "cause"),
    [
        ("./lr0.1.json", "is the log itself"),
        ("link.csv", "is the log itself"),
        ("other.json", "must end in .csv"),
        ("lr0.1.json/run.csv", "cannot be written"),
    ],
)
def test_export_refuses(log, output, cause, capsys):
    os.link(log, "link.csv")
    assert main(["export", "lr0.1", "-o", output]) == 1
    assert cause in capsys.readouterr().err
    assert log.read_bytes() == VERSION_1.read_bytes()


@pytest.mark.parametrize(
    ("flags", "file", "screen", "log_iter", "discard"),
    [
        ([], "lr0.1__primary.png", "primary", False, None),
        (["--secondary"], "lr0.1__secondary.png", "secondary", False, None),
        (["-o", "a.pdf", "--log-iter", "--discard", "5"], "a.pdf", "primary", True, 5),
    ],
)
def test_plot_passes_its_options_on(plotter, capsys, flags, file, screen, log_iter, discard):
    assert main(["plot", "lr0.1", *flags]) == 0
    plotter.return_value.save.assert_called_once_with(
        Path(file), screen=screen, show_log_iter=log_iter, discard=discard
    )
    assert capsys.readouterr().out == f"Wrote {file}\n"


def test_plot_draws_without_torch():
    script = """
import sys
from cockpit.cli import main
print(main(["plot", "lr0.1"]), "torch" in sys.modules)
"""
    assert python("-c", script).stdout == "Wrote lr0.1__primary.png\n0 False\n"
    assert Path("lr0.1__primary.png").read_bytes().startswith(b"\x89PNG")


def test_plot_names_the_formats_it_knows(capsys):
    assert main(["plot", "lr0.1", "-o", "panel.txt"]) == 1
    assert "pdf" in capsys.readouterr().err


def test_plot_shows_instead_of_saving(plotter):
    assert main(["plot", "lr0.1", "--show", "--secondary"]) == 0
    assert plotter.call_args.kwargs == {"secondary_screen": True}
    plotter.return_value.save.assert_not_called()
    plotter.return_value.plot.assert_called_once_with(
        show_plot=True, block=True, show_log_iter=False, discard=None
    )


def test_demo_says_where_its_files_are(monkeypatch, capsys):
    demo = MagicMock(run_demo=lambda out: [out / "log.json", out / "panel.png"])
    monkeypatch.setitem(sys.modules, "cockpit.demo", demo)
    assert main(["demo"]) == 0
    assert capsys.readouterr().out.split() == [
        *("Log:", str(Path("cockpit-demo/log.json"))),
        *("Picture:", str(Path("cockpit-demo/panel.png"))),
    ]


def test_help_and_compare_load_no_torch(tmp_path):
    save(tmp_path / "results", result(), log=norms(2, 1))
    script = """
import sys
from cockpit.cli import main
assert main(["--help"]) == main(["compare", "results", "lr0.1", "--csv", "a.csv"]) == 0
print("torch" in sys.modules)
"""
    out = python("-c", script).stdout
    assert "toy: 2 runs of 2 settings" in out
    assert out.endswith("Wrote a.csv\nWrote comparison.png\nFalse\n")
    assert Path("comparison.png").read_bytes().startswith(b"\x89PNG")


def test_compare_draws_each_problem_inside_the_folder_of_the_picture(tmp_path):
    for number, problem in enumerate(("../up", ".._up")):
        file = save(tmp_path / "results", result(seed=number))
        file.write_text(file.read_text().replace('"toy"', f'"{problem}"'))
    assert main(["compare", "results", "-o", "out/c.svg"]) == 0
    assert sorted(os.listdir("out")) == ["c__1_.._up.svg", "c__2_.._up.svg"]  # noqa: PTH208


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["missing"], "missing.json: no such log"),
        (["empty"], "empty: holds no log and no result file"),
        (["config.json"], "config.json: not a Cockpit log"),
        (["torn"], "random_seed__1.json: line 1: is cut off"),
        (["lr0.1", "-o", "a.gif"], "must end in one of .png, .pdf, .svg"),
        (["lr0.1", "--csv", "a.json"], "must end in .csv"),
        (["lr0.1", "--csv", "link.csv"], "is the log itself"),
    ],
)
def test_compare_refuses_in_one_line(log, arguments, cause, capsys):
    for folder in ("empty", "torn"):
        Path(folder).mkdir()
    Path("torn/random_seed__1.json").write_text('{"test')
    Path("config.json").write_text('{"lr": 1}')
    os.link(log, "link.csv")
    assert main(["compare", *arguments]) == 1
    out, err = capsys.readouterr()
    assert (out, err.count("\n")) == ("", 1)
    assert cause in err
