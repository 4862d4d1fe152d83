import logging
import runpy
import subprocess
import sys
from pathlib import Path
from unittest.mock import Mock
from urllib.error import URLError

import pytest
from PIL import Image

from cockpit import read_log
from tests.data.idx_samples import write_folder
from tests.data.panels import empty_instruments, is_drawn, skipped

EXAMPLES = Path(__file__).parents[1] / "examples"
FASHION_MNIST = Path("/usr/share/datasets/fashion-mnist")
SAVED_LOG = Path(__file__).parent / "log" / "fixtures" / "version_1.json"

pytestmark = pytest.mark.filterwarnings("error::cockpit.errors.CockpitWarning")


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    """Run an example as a script, offline and in an empty folder. Returns its log and output."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("urllib.request.urlopen", Mock(side_effect=URLError("offline")))

    def run_example(name, options, *paths):
        monkeypatch.setattr(sys, "argv", [name, *options.split(), *map(str, paths)])
        runpy.run_path(str(EXAMPLES / name), run_name="__main__")
        (log,) = Path("runs").glob("*/*.json")
        printed = capsys.readouterr().out
        assert log.name in printed and str(log.parent) in printed
        assert is_drawn(log.with_name(f"{log.stem}__primary.png"))
        return read_log(log), printed

    return run_example


def test_the_readme_lists_every_example():
    readme = (EXAMPLES / "README.md").read_text(encoding="utf-8")
    assert [path.name for path in EXAMPLES.glob("*.py") if f"({path.name})" not in readme] == []


def test_mnist_falls_back_on_the_digits_without_a_network(run):
    log, printed = run("00_mnist.py", "--steps 12")
    assert "MNIST cannot be downloaded" in printed and "embedded 8 x 8 digits" in printed
    assert log.series("alpha").steps == [0, 5, 10]
    assert empty_instruments(log) == {}


def test_mnist_fits_its_network_to_a_folder_of_idx_files(run, tmp_path):
    log, printed = run("00_mnist.py", "--steps 3 --idx", write_folder(tmp_path / "idx"))
    assert "embedded" not in printed
    assert log.meta["parameters"][-1]["shape"] == [3]
    assert empty_instruments(log) == {}


def test_mnist_stops_at_a_folder_that_it_cannot_read(run):
    with pytest.raises(SystemExit, match="typo: no such folder"):
        run("00_mnist.py", "--idx typo")


@pytest.mark.slow
@pytest.mark.skipif(not FASHION_MNIST.is_dir(), reason="needs Debian's dataset-fashion-mnist")
def test_mnist_learns_fashion_mnist_with_every_instrument(run):
    log, _ = run("00_mnist.py", "--steps 100 --track-interval 10 --idx", FASHION_MNIST)
    assert log.metrics[100]["test_accuracy"] > 0.65
    assert skipped(log) == set()
    assert empty_instruments(log) == {}


def test_each_quantity_follows_its_schedule(run):
    log, _ = run("02_schedules.py", "--steps 12")
    assert log.series("mini_batch_loss").steps == list(range(12))
    assert log.series("grad_norm").steps == [0, 5, 10]
    assert log.series("norm_test").steps == [10]
    assert log.series("max_ev").steps == [0, 1, 2, 3, 4, 5, 7, 9, 11]
    assert log.series("hist_1d").steps == [11]


def test_replot_writes_each_format_without_torch(tmp_path):
    options = [SAVED_LOG, "--discard", "1", "--frames", "2", "--out", tmp_path]
    command = [sys.executable, "-X", "importtime", EXAMPLES / "03_replot.py", *options]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "matplotlib" in imported and "torch" not in imported
    assert str(tmp_path) in done.stdout
    assert is_drawn(tmp_path / "early.png")
    assert (tmp_path / "late.pdf").read_bytes().startswith(b"%PDF")
    assert b"<svg" in (tmp_path / "secondary.svg").read_bytes()
    with Image.open(tmp_path / "run.gif") as animation:
        assert animation.n_frames == 2


def test_replot_says_how_to_get_a_log(run):
    with pytest.raises(SystemExit, match="cockpit demo"):
        run("03_replot.py", "")


def test_the_custom_quantity_is_logged_and_its_gauge_drawn(run, monkeypatch):
    from cockpit.display import figure

    monkeypatch.setattr(figure, "draw_screen", draw := Mock(wraps=figure.draw_screen))
    log, _ = run("04_custom_quantity.py", "--steps 6")
    steps, shares = log.series("dissent")
    assert steps == [0, 2, 4]
    assert all(0 < share < 1 and (64 * share).is_integer() for share in shares)
    gauge = draw.call_args.args[0].rows[0].panels[0]
    assert (gauge.title, gauge.readout) == ("Samples against the gradient", f"{shares[-1]:.0%}")
    assert is_drawn("runs/custom_quantity/dissent__secondary.png")


def test_the_batch_grows_just_when_the_norm_test_fails(run):
    log, _ = run("05_adaptive_batch_size.py", "--steps 40")
    sizes, tests = log.series("batch_size").values, log.series("norm_test")
    grew = [step for step in range(39) if sizes[step + 1] > sizes[step]]
    assert grew == [step for step, noise in zip(*tests, strict=True) if noise > 0.9]
    assert 0 < len(grew) < len(tests.steps)


@pytest.mark.slow
def test_resnet18_fills_the_panel_and_marks_its_coupling(run):
    log, _ = run("06_resnet18.py", "--steps 2 --batch-size 4 --probes 2 --device cpu")
    assert len(log.steps[0]["grad_norm"]) == 62
    assert "coupled" in log.notes[0]["norm_test"]["method"]
    assert skipped(log) == set()
    assert empty_instruments(log) == {}


def test_the_language_model_fills_the_panel(run):
    pytest.importorskip("transformers")
    options = "--tiny --steps 4 --micro-batches 2 --batch-size 3 --probes 2 --device cpu"
    log, _ = run("07_distilgpt2.py", options)
    assert log.series("norm_test").steps == [0, 2]
    assert log.series("max_ev").steps == [0]
    # An untrained model guesses evenly among 259 tokens, if the micro-batches add up to a mean.
    assert log.steps[0]["mini_batch_loss"] == pytest.approx(5.56, abs=0.1)
    assert sum(log.steps[0]["hist_1d"]) == 2 * 3 * 35_808
    assert skipped(log) == set()
    assert empty_instruments(log) == {}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "options", "phases"),
    [
        ("11_lightning.py", "--epochs 1", {"sanity", "training", "validation", "test"}),
        ("12_transformers.py", "--steps 2", {"training", "validation"}),
        ("13_sinks.py", "--steps 20", set()),
    ],
)
def test_the_ecosystem_examples_track_and_keep_a_history(run, name, options, phases):
    log, _ = run(name, options)
    assert "norm_test" in log.steps[0]
    assert log.batches_seen().keys() == phases


def test_the_diagnosis_example_names_each_mistake(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["08", "--steps", "25", "--out", str(tmp_path)])
    monkeypatch.setattr(logging.getLogger("cockpit.diagnosis"), "disabled", False)
    runpy.run_path(str(EXAMPLES / "08_diagnosis.py"), run_name="__main__")
    verdicts = capsys.readouterr().out.split("--- ")[1:]
    expected = ["No findings", "zero_grad_missing", "eval_mode", "not_in_optimizer"]
    for verdict, words in zip(verdicts, expected, strict=True):
        assert words in verdict.splitlines()[1]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("15_spikes.py", ["Step 150: the data", "Step 226: the optimizer"]),
        ("16_suspects.py", ["labelled 4, predicted 2, truly 2", "of the 40"]),
    ],
)
def test_the_answers_of_the_examples(name, words, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", [name, "--out", str(tmp_path)])
    runpy.run_path(str(EXAMPLES / name), run_name="__main__")
    printed = capsys.readouterr().out
    assert all(phrase in printed for phrase in words), printed


@pytest.mark.slow
def test_the_advice_example_ends_at_a_lower_loss(tmp_path, monkeypatch, capsys):
    options = ["--steps", "120", "--rounds", "2", "--out", str(tmp_path)]
    monkeypatch.setattr(sys, "argv", ["17", *options])
    runpy.run_path(str(EXAMPLES / "17_advice.py"), run_name="__main__")
    rounds = capsys.readouterr().out.split("--- ")[1:]
    first, second = (float(text.splitlines()[0].split()[-1]) for text in rounds)
    assert "Learning rate: raise" in rounds[0] and second < first / 2


def test_the_language_model_reads_a_text_from_windows(run, tmp_path):
    pytest.importorskip("transformers")
    text = "\r\n\r\n".join(f"Größe {n}:\r\nit is{' very' * n} large." for n in range(10))
    (tmp_path / "text.txt").write_bytes(text.encode("utf-8-sig"))
    log, _ = run("07_distilgpt2.py", "--tiny --steps 2 --curvature-interval 0 --text text.txt")
    # Nine paragraphs are left to train on, in micro-batches of eight and one.
    assert sum(log.steps[0]["hist_1d"]) == 9 * 35_808
    assert "max_ev" not in log.steps[0]


@pytest.mark.parametrize(
    ("content", "cause"), [(b"a b\n\nc d", "needs 10 paragraphs"), (b"\xff\xfe", "as UTF-8")]
)
def test_the_language_model_refuses_an_unusable_text(run, tmp_path, content, cause):
    pytest.importorskip("transformers")
    (tmp_path / "text.txt").write_bytes(content)
    with pytest.raises(SystemExit, match=cause):
        run("07_distilgpt2.py", "--tiny --text text.txt")


@pytest.mark.slow
def test_the_comparison_example_names_the_weight_decay(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["18", "--steps", "40", "--out", str(tmp_path)])
    runpy.run_path(str(EXAMPLES / "18_compare.py"), run_name="__main__")
    printed = " ".join(capsys.readouterr().out.split())
    assert "weight_decay 0.1 10" in printed and "Weight norm of layer" in printed
    assert is_drawn(tmp_path / "comparison.png")
