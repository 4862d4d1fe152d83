"""How long a long run takes to open in the dashboard. docs/performance.md has the figures.

python -m benchmarks.dashboard [--steps N] [--repeats N] [--log FILE]
"""

import argparse
import shutil
import statistics
import tempfile
import time
from collections import defaultdict
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import psutil
from playwright.sync_api import sync_playwright

from cockpit.dashboard.app import dashboard_app
from cockpit.dashboard.hosting import Server
from cockpit.dashboard.prepared_run import PreparedRun
from cockpit.dashboard.run_registry import RunRegistry
from cockpit.dashboard.wire import difference, dumps
from cockpit.log import LogWriter, header, plain, read_log

TENSORS = [f"fc{layer}.{kind}" for layer in (1, 2, 3) for kind in ("weight", "bias")]
SPIKE = 1000.0
WINDOW = {"width": 1280, "height": 720}
IS_DRAWN = """() => {
    const plots = [...document.querySelectorAll("#view[aria-busy=false] .plot")];
    const inSight = plots.filter((plot) => plot.getBoundingClientRect().top < innerHeight);
    return inSight.length && inSight.every((plot) => plot.ariaBusy === "false");
}"""
HIGHEST_LOSS = """() => {
    const { data } = document.querySelector('[data-name="gauge:mini_batch_loss"] .figure');
    return 10 ** Math.max(...data.find((trace) => trace.fill).y);
}"""


def write_log(path, steps):
    """The economy quantities of six tensors at every step, with one spike in the loss."""
    random = np.random.default_rng(0)
    writer = LogWriter(path, header([{"name": name, "shape": [100]} for name in TENSORS]))
    for step in range(steps):
        writer.append(record(step, random, is_spike=step == steps // 3))
        if step % 1000 == 0:
            metrics = {"valid_loss": 0.2 + 2 / (1 + step / 1000), "learning_rate": 0.1}
            writer.append({"step": step, "metrics": metrics})
            writer.append({"step": step, "event": "checkpoint", "data": {"path": f"{step}.pt"}})
    writer.close()


def record(step, random, is_spike=False):
    level = 0.1 + 2 / (1 + step / 1000)
    noise = random.lognormal(0, 0.2, (4, len(TENSORS)))
    values = {
        "mini_batch_loss": SPIKE if is_spike else level * noise[0, 0],
        "time": step / 20,
        "alpha": noise[0, 1] - 1,
        "norm_test": noise[0, 2],
        "inner_product_test": noise[0, 3] / 2,
        "orthogonality_test": noise[0, 4] / 1.2,
        "grad_norm": level * noise[1],
        "update_size": level * noise[2] / 10,
        "d2init": np.log1p(step) + noise[3] / 100,
        "hist_1d": random.poisson(1e4 * np.exp(-np.abs(np.linspace(-9, 9, 100)))),
        "edges": np.linspace(-level, level, 101),
    }
    return {"step": step, "values": values}


def wait_until_idle():
    """Chromium goes on starting up for a while after it has opened a tab."""
    used, now = -1.0, 0.0
    while now - used > 0.03:
        time.sleep(1)
        processes = psutil.Process().children(recursive=True)
        used, now = now, sum(sum(process.cpu_times()[:2]) for process in processes)


@contextmanager
def timed(results, label, page_seconds=lambda: 0.0):
    """On the clock, in the server, which is this process, and in the page's main thread."""

    def clocks():
        return np.array([time.perf_counter(), time.process_time(), page_seconds()])

    started = clocks()
    yield
    results[label].append(clocks() - started)


def measure(browser, path, results):
    registry = RunRegistry(path, rest=0)
    with timed(results, "Read the log"):
        registry.load_named_log()
    with timed(results, "Diagnose it, and prepare the overview"):
        registry.prepare_overviews()
    with Server(dashboard_app(registry)) as server, browser.new_context(viewport=WINDOW) as context:
        context.set_default_timeout(300_000)
        page = context.new_page()
        tools = context.new_cdp_session(page)
        tools.send("Performance.enable", {"timeDomain": "threadTicks"})

        def page_seconds():
            metrics = tools.send("Performance.getMetrics")["metrics"]
            return next(metric["value"] for metric in metrics if metric["name"] == "TaskDuration")

        wait_until_idle()
        with timed(results, "Open the page", page_seconds):
            page.goto(server.url, wait_until="commit")
            page.wait_for_function(IS_DRAWN, polling=25)
        assert np.isclose(page.evaluate(HIGHEST_LOSS), SPIKE), "thinning lost the spike"
        with timed(results, "Switch to Instruments", page_seconds):
            page.keyboard.press("2")
            page.wait_for_function(IS_DRAWN, polling=25)


def bytes_sent(path):
    """For the overview, and for one more step, before the WebSocket's compression."""
    log, random = read_log(path), np.random.default_rng(1)
    before = PreparedRun(log).view("overview", False)
    log.add(plain(record(max(log.steps) + 1, random)))
    change = difference(before, PreparedRun(log).view("overview", False))
    return len(dumps(before)), len(dumps(change))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=100_000)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--log", type=Path, help="keep the log here, and use it if it exists")
    arguments = parser.parse_args()
    results = defaultdict(list)
    with tempfile.TemporaryDirectory() as folder, sync_playwright() as playwright:
        path = arguments.log or Path(folder, "long.json")
        if not path.exists():
            write_log(path, arguments.steps)
        print(f"{path.stat().st_size / 1e6:.0f} MB; medians of {arguments.repeats}, in seconds")
        flags = ["--disable-gpu", "--disable-background-networking", "--disable-component-update"]
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=flags)
        for _ in range(arguments.repeats):
            measure(browser, path, results)
        whole, change = bytes_sent(path)
    print(f"The overview takes {whole / 1e3:.0f} kB, and one more step {change / 1e3:.0f} kB")
    print("| | Clock | Server's CPU | Page's CPU |\n|---|---|---|---|")
    for label, rows in results.items():
        medians = (f"{statistics.median(column):.2f}" for column in zip(*rows, strict=True))
        print(f"| {label} | {' | '.join(medians)} |")


if __name__ == "__main__":
    main()
