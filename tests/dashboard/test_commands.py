import json
import re
import signal
import subprocess
import sys
from types import SimpleNamespace

import httpx
import pytest

from cockpit.cli import main
from cockpit.dashboard import extra, write_report
from tests.dashboard.runs import PATIENCE, client_of, log_of


def test_serve_prints_its_address_and_ends_on_ctrl_c(training):
    command = [sys.executable, "-m", "cockpit", "serve", str(training.path), "--port", "0"]
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True
    ) as run:
        try:
            address = re.search(r"http://127\.0\.0\.1:(\d+)/\?token=(\S+) ", run.stdout.readline())
            with client_of(SimpleNamespace(port=address[1], token=address[2])) as client:
                client.watch().until_step(39)
                run.send_signal(signal.SIGINT)
                assert run.communicate(timeout=PATIENCE) == ("", "")
        finally:
            run.kill()
    assert run.returncode == 130


@pytest.mark.parametrize(
    ("command", "variable", "query"),
    [
        ("serve runs", "", r"\?token=[\w-]{32}"),
        ("serve runs", "sesame", r"\?token=sesame"),
        ("serve runs --token mine", "sesame", r"\?token=mine"),
        ("serve runs --no-token", "sesame", ""),
    ],
)
def test_the_printed_address_has_the_token(tmp_path, monkeypatch, capsys, command, variable, query):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("COCKPIT_TOKEN", variable)
    monkeypatch.setattr("cockpit.dashboard.hosting.Server.wait", lambda server: None)
    assert main([*command.split(), "--port", "0"]) == 0
    assert re.search(rf"http://127\.0\.0\.1:\d+/{query} ", capsys.readouterr().out)


def test_a_script_ends_while_it_serves_and_loads_no_torch(training):
    script = f"""
import atexit, sys
from cockpit.dashboard import serve
from tests.dashboard.runs import client_of
still_open = client_of(serve({str(training.path.parent)!r}))
still_open.__enter__().watch(view="compare", compared=["a"]).until(lambda state: "sheet" in state)
atexit.register(still_open.__exit__, None, None, None)
print("torch" in sys.modules)
"""
    run = subprocess.run([sys.executable, "-c", script], capture_output=True, timeout=2 * PATIENCE)
    assert (run.returncode, run.stdout.strip(), run.stderr) == (0, b"False", b"")


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        ("serve config.json --port 0", "not a Cockpit log"),
        ("serve no/such/place --port 0", "no such folder"),
        ("report missing", "no such log"),
        ("report config.json", "not a Cockpit log"),
        ("report runs/a -o runs/a.json", "ends in .html"),
        ("report runs/a -o config.json/a.html", "cannot be written"),
    ],
)
def test_bad_input_gets_one_line(training, tmp_path, monkeypatch, capsys, command, cause):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "config.json").write_text(json.dumps({"lr": 0.1}))
    before = training.path.read_bytes()
    assert main(command.split()) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert cause in line
    assert training.path.read_bytes() == before


def test_a_report_goes_beside_its_log_and_is_the_same_each_time(training, tmp_path):
    assert main(["report", str(training.path)]) == 0
    page = training.path.with_name("a__report.html").read_bytes()
    assert page == write_report(training.path, tmp_path / "new" / "b.html").read_bytes()
    assert [path.name for path in (tmp_path / "new").iterdir()] == ["b.html"]


def test_a_log_in_memory_has_a_report(tmp_path):
    page = write_report(log_of(range(3)), tmp_path / "a.html").read_text(encoding="utf-8")
    assert "<title>cockpit · Cockpit</title>" in page


def test_a_notebook_shows_the_page_in_a_frame(training, served, monkeypatch):
    monkeypatch.setattr("cockpit.display.notebook.running_kernel", object)
    server = served(training.path)
    assert f'<iframe src="{server.url}"' in server._repr_html_()
    policy = httpx.get(server.url, trust_env=False).headers["content-security-policy"]
    assert "frame-ancestors" not in policy


def test_a_missing_extra_is_named(training, monkeypatch, capsys):
    monkeypatch.setattr(extra, "find_spec", lambda name: None)
    for command in ("serve", "report"):
        assert main([command, str(training.path)]) == 1
        assert "pip install 'fastapi>=" in capsys.readouterr().err
