"""Each instrument twice: on a sound run, and on a sick one."""

from functools import cache
from pathlib import Path
from typing import NamedTuple

from matplotlib.backends.backend_agg import FigureCanvasAgg

from cockpit import read_log
from cockpit.dashboard.captions import name_of
from cockpit.display.figure import PanelFigure
from cockpit.display.page import page_size
from cockpit.instruments import Instrument, Readings, Screen
from cockpit.instruments.charts import Heading, Panel, Row
from cockpit.instruments.palette import ALARM, GREEN
from cockpit.instruments.screens import SCREENS, plan_screen
from cockpit.instruments.settling import settle
from tools.pictures.cache import cached
from tools.pictures.files import write_png
from tools.pictures.runs import RUNS

_WIDTH, _DPI, _BANNER = 10.5, 100, 50


class Pair(NamedTuple):
    """An instrument, by the dashboard's name for it, and the runs to show it on."""

    instrument: str
    sick: str
    sound: str = "sound"
    same_axes: bool = True
    until: int | None = None


_TITLES = {
    "sound": "rate 0.1, batch 64",
    "low_rate": "a rate of 0.001",
    "high_rate": "a rate of 1.2",
    "climbing_rate": "a rate that climbs from 0.1 to 3.3",
    "collapsing_rate": "a schedule for epochs, stepped for each batch",
    "tiny_batch": "a batch of 4",
    "large_batch": "a batch of 256",
    "tiny_batch_start": "a batch of 4",
    "large_batch_start": "a batch of 256",
    "large_inputs": "inputs 100 times too large, rate 0.001",
    "sigmoids": "five sigmoid layers",
    "dead": "a bias that starts at −1",
    "tanh": "tanh, with PyTorch's initialisation",
    "saturated": "tanh, with weights of deviation 1",
    "memorising": "256 examples, 30% wrong labels, rate 0.2",
    "unscaled_images": "3% of the images 20 times too large",
    "left_out": "the optimizer lacks the first layer",
    "attention": "queries and keys normalised",
    "attention_growth": "queries and keys not normalised",
    "valley": "40% of the highest stable rate",
    "zigzag": "97.5% of the highest stable rate",
}

PAIRS = {
    "alpha": Pair("gauge:alpha", "low_rate"),
    "distance": Pair("gauge:d2init", "collapsing_rate"),
    "gradient-norm": Pair("gauge:grad_norm", "climbing_rate"),
    "gradient-tests": Pair("gauge:norm_test", "tiny_batch_start", "large_batch_start"),
    "gradient-elements": Pair("gauge:hist_1d", "large_inputs", same_axes=False),
    "gradient-against-parameter": Pair("gauge:hist_2d", "sigmoids", same_axes=False),
    "top-eigenvalue": Pair("gauge:max_ev", "large_inputs"),
    "trace": Pair("gauge:trace", "high_rate"),
    "tic": Pair("gauge:tic_diag", "high_rate"),
    "learning-rate": Pair("gauge:learning_rate", "collapsing_rate"),
    "loss": Pair("gauge:mini_batch_loss", "memorising", same_axes=False),
    "accuracy": Pair("gauge:train_accuracy", "memorising", same_axes=False),
    "attention": Pair("gauge:attention_logits", "attention_growth", "attention"),
    "gsnr": Pair("gauge:mean_gsnr", "high_rate"),
    "cabs": Pair("gauge:cabs", "tiny_batch"),
    "early-stopping": Pair("gauge:early_stopping", "high_rate"),
    "noise-scale": Pair("gauge:noise_scale", "tiny_batch", "large_batch"),
    "samples": Pair("gauge:top_samples", "unscaled_images", same_axes=False, until=48),
    "batch-sharpness": Pair("gauge:batch_sharpness", "low_rate"),
    "stability": Pair("gauge:stability", "low_rate"),
    "spectrum": Pair("gauge:spectrum", "large_inputs", same_axes=False),
    "parameters": Pair("gauge:params", "zigzag", "valley"),
    "tensor-gradients": Pair("tensors:grad_norm", "sigmoids", same_axes=False),
    "update-ratio": Pair("tensors:update_ratio", "left_out", same_axes=False),
    "tensor-traces": Pair("tensors:trace", "large_inputs"),
    "activation-mean": Pair("activations:mean", "high_rate"),
    "activation-spread": Pair("activations:std", "sigmoids", same_axes=False),
    "dead-units": Pair("activations:dead", "dead"),
    "saturated-units": Pair("activations:saturated", "saturated", "tanh"),
    "attention-layers": Pair("layers:attention", "attention_growth", "attention"),
    "tensor-histogram": Pair("gauge:param_0_hist_2d", "sigmoids", same_axes=False),
}


def log_of(run: str) -> Path:
    name = f"{run}.json"
    return cached(run, RUNS[run], lambda folder: RUNS[run].train(folder / name)) / name


def instruments_of(run: Readings) -> dict[str, Instrument]:
    """Those of both screens."""
    rows = [slots for screen in SCREENS for slots in plan_screen(screen, run)[0]]
    return {name_of(instrument): instrument for slots in rows for instrument in slots.instruments}


@cache
def _readings(run: str) -> Readings:
    return Readings(read_log(log_of(run)))


def _panel(pair: Pair, run: str) -> Panel:
    whole = _readings(run)
    shown = whole if pair.until is None else whole.until(pair.until)
    panel = instruments_of(whole)[pair.instrument].panel(shown)
    if not panel.charts:
        raise RuntimeError(f"{pair.instrument} shows nothing of the run {run}: {panel.message}")
    return panel


def draw_pair(pair: Pair, path: Path) -> None:
    panels = [_panel(pair, run) for run in (pair.sound, pair.sick)]
    panels = settle(panels) if pair.same_axes else [settle([panel])[0] for panel in panels]
    headings = (
        Heading(f"Sound: {_TITLES[pair.sound]}", GREEN),
        Heading(f"Sick: {_TITLES[pair.sick]}", ALARM),
    )
    row = Row(tuple(panels), (1, 1), headings)
    screen = Screen("", "", "", (row,))
    figure = PanelFigure(figsize=(_WIDTH, page_size(screen)[1]))
    FigureCanvasAgg(figure)
    figure.show_screen(screen)
    write_png(path, figure.encode("png", _DPI), top=_BANNER)
