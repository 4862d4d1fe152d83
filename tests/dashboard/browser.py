"""Headless Chromium as fixtures. Import `browser` and `page` into a conftest.py."""

import shutil
from urllib.parse import urlsplit

import pytest

_NAMES = ("chromium", "chromium-browser", "google-chrome")
_FLAGS = [
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
]
PATIENCE_MS = 60_000


def find_chromium():
    return next(filter(None, map(shutil.which, _NAMES)), None)


def launch(playwright):
    return playwright.chromium.launch(executable_path=find_chromium(), args=_FLAGS)


# Not for the session: Playwright keeps an event loop running, which `asyncio.run` would trip on.
@pytest.fixture(scope="module")
def browser():
    api = pytest.importorskip("playwright.sync_api")
    if find_chromium() is None:
        pytest.skip("there is no chromium on PATH")
    api.expect.set_options(timeout=PATIENCE_MS)
    with api.sync_playwright() as playwright:
        chromium = launch(playwright)
        yield chromium
        chromium.close()


@pytest.fixture
def page(browser):
    """A laptop's window. Script errors, dialogs and requests to other hosts fail the test."""
    context = browser.new_context(viewport={"width": 1280, "height": 720})
    context.set_default_timeout(PATIENCE_MS)
    page, troubles = context.new_page(), []

    def on_console(message):
        # Failed connections are part of a server restart.
        is_network = "net::ERR_" in message.text or "WebSocket" in message.text
        if message.type == "error" and not is_network:
            troubles.append(message.text)

    def on_request(request):
        url = urlsplit(request.url)
        if url.scheme in ("http", "https") and url.hostname not in ("127.0.0.1", "localhost"):
            troubles.append(f"a request to {request.url}")

    def on_dialog(dialog):
        troubles.append(f"a dialog: {dialog.message}")
        dialog.dismiss()

    page.on("pageerror", lambda error: troubles.append(error.stack or str(error)))
    page.on("console", on_console)
    page.on("request", on_request)
    page.on("dialog", on_dialog)
    yield page
    context.close()
    assert not troubles
