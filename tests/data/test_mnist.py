import gzip
import hashlib
import io
import threading
from concurrent.futures import wait
from unittest.mock import Mock
from urllib.error import URLError

import pytest
from torchvision.datasets import MNIST

from cockpit.data import DataError, load_mnist
from tests.data.idx_samples import ARRAYS, TEST_IMAGES, encode, write_folder

FILES = {f"{name}.gz": gzip.compress(encode(array)) for name, array in ARRAYS.items()}


def respond(request):
    content = FILES[request.full_url.rpartition("/")[2]]
    response = io.BytesIO(content)
    response.url, response.length = request.full_url, len(content)
    return response


@pytest.fixture(autouse=True)
def urlopen(monkeypatch):
    """The network, as far as torchvision sees it."""
    checksums = [(name, hashlib.md5(content).hexdigest()) for name, content in FILES.items()]
    monkeypatch.setattr(MNIST, "resources", checksums)
    monkeypatch.setattr("urllib.request.urlopen", mock := Mock(side_effect=respond))
    return mock


def test_it_downloads_once(tmp_path, urlopen):
    assert len(load_mnist(tmp_path, patience=60).train) == 20
    urlopen.reset_mock()
    assert len(load_mnist(tmp_path).train) == 20
    urlopen.assert_not_called()


def test_a_failed_download_gives_its_cause(tmp_path, urlopen):
    urlopen.side_effect = URLError("no route")
    with pytest.raises(DataError, match=r"^MNIST cannot be downloaded: .*no route.*$"):
        load_mnist(tmp_path, patience=60)
    assert not list(tmp_path.iterdir())


def test_archives_that_were_put_there_need_no_network(tmp_path, urlopen):
    (raw := tmp_path / "MNIST/raw").mkdir(parents=True)
    for name, content in FILES.items():
        (raw / name).write_bytes(content)
    assert len(load_mnist(tmp_path).train) == 20
    urlopen.assert_not_called()


def test_a_network_that_hangs_is_given_up_on(tmp_path, urlopen):
    released = threading.Event()

    def hang(request):
        released.wait()
        raise ConnectionResetError  # torchvision tries no further mirror after this one.

    urlopen.side_effect = hang
    others = set(threading.enumerate())
    with pytest.raises(DataError, match=r"no data came for 0\.05 s"):
        load_mnist(tmp_path, patience=0.05)
    (download,) = set(threading.enumerate()) - others
    released.set()
    download.join()
    assert download.daemon


def test_a_slow_download_goes_on_while_data_comes(tmp_path, monkeypatch):
    timeouts = iter(range(3))

    def wait_on_a_trickle(futures, patience):
        if (count := next(timeouts, None)) is None:
            return wait(futures)
        (staging,) = tmp_path.iterdir()
        (staging / "part").write_bytes(bytes(count))
        return Mock(done=set())

    monkeypatch.setattr("cockpit.data.download.wait", wait_on_a_trickle)
    assert len(load_mnist(tmp_path).train) == 20


def test_a_damaged_earlier_download_is_named(tmp_path):
    (write_folder(tmp_path / "MNIST/raw") / TEST_IMAGES).write_bytes(b"")
    with pytest.raises(DataError, match=f"{TEST_IMAGES}: is cut off"):
        load_mnist(tmp_path)
