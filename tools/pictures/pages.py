"""The pages in a browser. They need the `web` extra, and Chromium on the path."""

from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path

from playwright.sync_api import Page, expect, sync_playwright

from cockpit.dashboard import serve
from cockpit.dashboard.hosting import Server
from cockpit.drills.app import drill_app
from tests.dashboard.browser import launch
from tools.pictures.files import write_png
from tools.pictures.instruments import log_of

_PATIENCE_MS, _DRAWING_MS = 240_000, 8_000


@contextmanager
def _photographed(url: str, path: Path, height: int) -> Iterator[Page]:
    with sync_playwright() as playwright, closing(launch(playwright)) as browser:
        page = browser.new_page(viewport={"width": 1440, "height": height})
        page.set_default_timeout(_PATIENCE_MS)
        page.goto(url)
        yield page
        page.wait_for_timeout(_DRAWING_MS)
        write_png(path, page.screenshot())


def draw_dashboard(path: Path) -> None:
    server = serve(log_of("climbing_rate"), port=0)
    try:
        with _photographed(server.url, path, 1235) as page:
            page.locator(".js-plotly-plot").nth(5).wait_for()
    finally:
        server.stop()


def draw_drills(path: Path) -> None:
    with Server(drill_app()) as server, _photographed(server.url, path, 820) as page:
        page.get_by_role("button", name="Task 1 easy").click()
        page.get_by_role("button", name="Inspect gradients").click()
        page.get_by_label("Value").fill("0.01")
        page.get_by_role("button", name="Set").click()
        page.get_by_role("button", name="Restart run").click()
        expect(page.locator("#timeline")).to_contain_text("repaired", timeout=_PATIENCE_MS)
        page.get_by_label("Diagnosis").select_option("lr_too_high")
        page.get_by_role("button", name="Submit").click()
        page.locator("#summary h2").wait_for()
