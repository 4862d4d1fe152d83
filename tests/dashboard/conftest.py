import pytest

from cockpit.dashboard import serve
from tests.dashboard.browser import browser, page  # noqa: F401
from tests.dashboard.runs import Training


@pytest.fixture
def training(tmp_path):
    """Forty steps of a run that can go on."""
    run = Training(tmp_path / "runs" / "a")
    run.train(40)
    yield run
    run.close()


@pytest.fixture
def served():
    """`served(path)` starts a server on a free loopback port, until the end of the test."""
    servers = []

    def start(path, **options):
        servers.append(serve(path, **options))
        return servers[-1]

    yield start
    for server in servers:
        server.stop()
