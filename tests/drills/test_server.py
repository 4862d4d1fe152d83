"""The protocol, over real sockets on the loopback address."""

import json
import threading
from contextlib import ExitStack

import pytest

pytest.importorskip("fastapi")

import httpx
from websockets.exceptions import InvalidStatus
from websockets.sync.client import connect

from cockpit.cli import main
from cockpit.dashboard.hosting import Server
from cockpit.drills import Drill, episode
from cockpit.drills.app import drill_app
from tests.drills.playing import FAULTS, setting

pytestmark = pytest.mark.usefixtures("remembered_runs")

PATIENCE = 60


@pytest.fixture(scope="module")
def server():
    with Server(drill_app()) as server:
        yield server


def client(server, query="", **options):
    return connect(f"ws://127.0.0.1:{server.port}/ws{query}", proxy=None, **options)


def answer(socket):
    return json.loads(socket.recv(PATIENCE), parse_constant=pytest.fail)


def ask(socket, kind, **data):
    socket.send(json.dumps({"type": kind, "data": data}))
    return answer(socket)


def test_the_protocol_answers_as_the_class_does(server):
    drill = Drill()
    actions = [
        {"action_type": "inspect_gradients"},
        setting("learning_rate", 0.01),
        {"action_type": "restart_run"},
        {"action_type": "mark_diagnosed", "diagnosis": "lr_too_high"},
    ]
    with client(server) as socket:
        answers = [ask(socket, "reset", task_id="task_001", seed=0)]
        answers += [ask(socket, "step", **action) for action in actions]
        assert ask(socket, "step", action_type="inspect_code")["data"]["code"] == "out_of_order"
    results = [drill.reset("task_001", 0), *map(drill.step, actions)]
    assert answers == [{"type": "observation", "data": result} for result in results]


@pytest.mark.slow
def test_the_baseline_sends_each_of_its_moves(server):
    with client(server) as socket:
        results = [ask(socket, "baseline", task_id="task_003", seed=0)["data"]]
        while not results[-1]["done"]:
            results.append(answer(socket)["data"])
    assert [result["reward"] for result in results] == [None, *[0.05] * 4, 0, 0.4, 0.4]


BAD_MESSAGES = [
    ("", "malformed"),
    ("{", "malformed"),
    (b"\xff\xfe\xfd", "malformed"),
    ("[]", "malformed"),
    ("[" * 60_000, "malformed"),
    ("9" * 10_000, "malformed"),
    ('{"type": "step", "data": 3}', "malformed"),
    ("{}", "invalid"),
    ('{"type": {"reset": "\\ud800"}}', "invalid"),
    ('{"type": "step"}', "invalid"),
    ('{"type": "step", "data": {"action_type": "inspect_code", "self": 1}}', "invalid"),
    ('{"type": "reset", "data": {"task": "task_001"}}', "invalid"),
    ('{"type": "reset", "data": {"seed": NaN}}', "invalid"),
    ('{"type": "baseline", "data": {"seed": 1e999}}', "invalid"),
    ("x" * 1_000_000, "too_large"),
]


def test_bad_messages_get_an_error_and_the_episode_goes_on(server):
    with client(server) as socket:
        assert ask(socket, "step", action_type="inspect_code")["data"]["code"] == "out_of_order"
        ask(socket, "reset", task_id="task_001")
        for message, code in BAD_MESSAGES:
            socket.send(message)
            refusal = answer(socket)
            assert (refusal["type"], refusal["data"]["code"]) == ("error", code), message[:80]
        seen = ask(socket, "step", action_type="inspect_code")["data"]["observation"]
    assert seen["episode_state"]["actions_taken"] == ["inspect_code"]


def test_a_failure_in_training_is_an_error_and_costs_no_episode(server, monkeypatch):
    with client(server) as socket:
        ask(socket, "reset", task_id="task_001")
        monkeypatch.setattr(episode, "train", lambda _: 1 / 0)
        assert ask(socket, "reset", task_id="task_002")["data"]["code"] == "internal"
        assert ask(socket, "step", action_type="inspect_code")["data"]["reward"] == 0.05


def test_clients_that_train_hold_up_neither_the_page_nor_another_client(server, monkeypatch):
    train, waiting, go_on = episode.train, threading.Semaphore(0), threading.Event()

    def held(recipe):
        waiting.release()
        go_on.wait(PATIENCE)
        return train(recipe)

    with ExitStack() as stack:
        looker, *trainers = (stack.enter_context(client(server)) for _ in range(41))
        stack.callback(go_on.set)
        first = ask(looker, "reset", task_id="task_001")
        monkeypatch.setattr(episode, "train", held)
        for socket in trainers:
            socket.send(json.dumps({"type": "reset", "data": {"task_id": "task_001"}}))
            assert waiting.acquire(timeout=PATIENCE)
        assert ask(looker, "step", action_type="inspect_code")["data"]["reward"] == 0.05
        assert httpx.get(server.url, trust_env=False).status_code == 200
        trainers.pop().close()
        go_on.set()
        assert [answer(socket) for socket in trainers] == [first] * 39


def test_a_client_that_never_reads_holds_up_no_other(server):
    with client(server, max_queue=1, compression=None, close_timeout=0) as deaf:
        for _ in range(1000):
            deaf.send('{"type": "baseline", "data": {"task_id": "task_003"}}')
        with client(server) as socket:
            assert ask(socket, "reset", task_id="task_003")["type"] == "observation"


def test_one_client_too_many_is_told_so():
    with Server(drill_app(most_clients=1)) as server, client(server) as first:
        assert ask(first, "step")["data"]["code"] == "out_of_order"
        with client(server) as second:
            assert answer(second)["data"]["code"] == "busy"


def test_the_catalogue_labels_the_tasks_and_does_not_pair_them_with_faults(server):
    catalogue = httpx.get(f"{server.url}catalogue", trust_env=False).json()
    difficulties = ["easy"] * 2 + ["medium"] * 2 + ["hard"] * 3
    assert catalogue["tasks"] == [
        {"task_id": task, "difficulty": level}
        for task, level in zip(FAULTS, difficulties, strict=True)
    ]
    assert catalogue["diagnoses"] == sorted(FAULTS.values())


def test_the_command_serves_on_loopback_behind_the_guard(monkeypatch, capsys):
    def visit(server):
        for query, origin in (("", None), ("?token=sesame", "http://other.example")):
            with pytest.raises(InvalidStatus):
                client(server, query, origin=origin)
        with client(server, "?token=sesame") as socket:
            assert ask(socket, "reset", task_id="task_001")["type"] == "observation"
        with httpx.Client(base_url=server.url.partition("?")[0], trust_env=False) as web:
            assert web.get("/").status_code == 401
            assert web.get("/?token=sesame").status_code == 200
            assert web.get("/", headers={"host": "other.example"}).status_code == 403
            assert web.get("/drills/%2e%2e/tasks.py").status_code == 404

    monkeypatch.setattr(Server, "wait", visit)
    assert main(["drill", "--port", "0", "--token", "sesame"]) == 0
    assert "Drills at http://127.0.0.1:" in capsys.readouterr().out
