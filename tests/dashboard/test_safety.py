"""Every server here listens on loopback. The rules for other addresses are tried in memory."""

import asyncio
import json
import threading

import httpx
import pytest
from starlette.responses import PlainTextResponse
from starlette.testclient import TestClient
from websockets.exceptions import ConnectionClosed, InvalidStatus

from cockpit.dashboard import serve
from cockpit.dashboard.app import dashboard_app
from cockpit.dashboard.guard import MESSAGE_LIMIT, Access, Guard
from cockpit.dashboard.hosting import Server
from cockpit.dashboard.run_registry import RunRegistry
from tests.dashboard.runs import client_of


def get(server, path="/", **headers):
    return httpx.get(f"http://127.0.0.1:{server.port}{path}", headers=headers, trust_env=False)


def test_by_default_every_route_needs_a_token_of_that_server(training, served):
    server, other = served(training.path), served(training.path)
    assert server.url == f"http://127.0.0.1:{server.port}/?token={server.token}"
    assert len(server.token) >= 32 and server.token != other.token
    routes = [route.path for route in dashboard_app(RunRegistry(training.path, 0)).routes]
    assert {"/", "/ws", "/static/main.js"} < set(routes)
    with httpx.Client(base_url=f"http://127.0.0.1:{server.port}", trust_env=False) as web:
        for route in routes:
            for path in (route, f"{route}?token={other.token}", f"/token={other.token}{route}"):
                assert web.get(path).status_code == 401, path
    for query in ("", f"?token={other.token}"):
        with pytest.raises(InvalidStatus, match="403"), client_of(server, query):
            pass
    answer = get(server, f"/?token={server.token}")
    assert (answer.status_code, answer.headers["referrer-policy"]) == (200, "no-referrer")


def test_the_token_can_be_turned_off_on_loopback_alone(training, served):
    for address, proxies in (("192.0.2.7", []), ("127.0.0.1", ["proxy.example"])):
        with pytest.raises(ValueError, match="cannot go without a token"):
            Access(address, address, False, proxies)
    assert Access("127.0.0.1", "127.0.0.1").token is None, "as the drills have it"
    server = served(training.path, token=False)
    assert (server.url, server.token) == (f"http://127.0.0.1:{server.port}/", None)
    answer = get(server)
    assert answer.status_code == 200
    assert "script-src 'self';" in answer.headers["content-security-policy"]
    assert "frame-ancestors 'none'" in answer.headers["content-security-policy"]


@pytest.mark.parametrize("address", ["0.0.0.0", "::", "192.0.2.7"])
def test_any_other_address_needs_a_token(address):
    access = Access(address, address)
    assert len(access.token) >= 32 and access.token != Access(address, address).token
    client = TestClient(Guard(PlainTextResponse("inside"), access), "http://192.0.2.7:8765")
    assert client.get("/").status_code == 401
    assert client.get("/?token=wrong").status_code == 401
    assert client.get(f"/?token={access.token}").text == "inside"
    assert client.get("/").text == "inside", "the cookie takes over"
    assert client.get("/", headers={"host": "other.example"}).status_code == 403


def test_a_proxy_needs_a_token_too():
    access = Access("127.0.0.1", "127.0.0.1", allow_hosts=["proxy.example"])
    assert access.token and access.knows_host("proxy.example:443")
    assert access.trusts_origin("https://proxy.example", "127.0.0.1:8765")
    assert not access.trusts_origin("https://other.example", "proxy.example")


def test_a_token_guards_files_and_socket(training, served):
    server = served(training.path, token="sesame")
    assert server.url.endswith("/?token=sesame")
    assert get(server, "/static/main.js").status_code == 401
    assert get(server, "/?token=s%C3%A9same").status_code == 401
    assert get(server, authorization="Bearer sesame").status_code == 200
    with pytest.raises(InvalidStatus, match="403"), client_of(server, ""):
        pass
    with client_of(server, "?token=sesame") as client:
        assert client.watch().until_step(39)


def test_host_and_origin_are_checked(training, served):
    server = served(training.path, token=False)
    for host in (
        "other.example",
        "127.0.0.1.other.example",
        "localhost@other.example",
        "192.0.2.7",
    ):
        assert get(server, host=host).status_code == 403
    for host in ("localhost:9000", "[::1]:9000"):  # As through a tunnel.
        assert get(server, host=host).status_code == 200
    for origin in ("http://other.example", "null", "http://127.0.0.1:1"):
        assert get(server, origin=origin).status_code == 403
        with pytest.raises(InvalidStatus, match="403"), client_of(server, origin=origin):
            pass
    with client_of(server, origin=server.url.rstrip("/")) as client:
        assert client.watch().until_step(39)


def test_no_file_is_served_by_its_path(training, served):
    server = served(training.path.parent, token=False)
    for path in ("/a.json", "/static/%2e%2e/app.py", "/static/..%2fapp.py", "/docs", "/static/"):
        assert get(server, path).status_code == 404


def test_bad_messages_get_an_error_and_the_connection_carries_on(training, served):
    def watch(**data):
        return json.dumps({"type": "watch", "data": data})

    cases = [
        ("{", "malformed"),
        (b"\xff", "malformed"),
        ("[" * 50_000, "malformed"),
        ("[]", "unknown_type"),
        ('{"type": ["watch"]}', "unknown_type"),
        ('{"type": "watch", "data": 3}', "invalid"),
        (watch(path="/"), "invalid"),
        (watch(view=["primary"]), "invalid"),
        (watch(window=[5, 5]), "invalid"),
        (watch(window=[0, float("nan")]), "invalid"),
        (watch(step=10**400), "invalid"),
        (watch(step=True), "invalid"),
        (watch(view="\ud800"), "invalid"),
        (watch(window=[0, 10**400]), "invalid"),
        (watch(compared=["a"] * 13), "invalid"),
        (watch(run="a" * MESSAGE_LIMIT), "too_large"),
    ]
    with client_of(served(training.path)) as client:
        for message, code in cases:
            client.socket.send(message)
            answer = client.receive()
            assert (answer["type"], answer["data"]["code"]) == ("error", code)
        assert client.watch().until_step(39)


def test_a_huge_message_closes_only_its_own_connection(training, served):
    server = served(training.path)
    with client_of(server) as sender, client_of(server) as other:
        with pytest.raises(ConnectionClosed):
            sender.socket.send(" " * (16 * 2**20 + 1))
            sender.receive()
        assert other.watch().until_step(39)


def test_a_client_that_takes_nothing_holds_up_nobody_and_builds_no_queue(training):
    app = dashboard_app(RunRegistry(training.path, rest=0))
    is_stuck, offered = threading.Event(), []

    async def with_one_full_buffer(scope, receive, send):
        async def send_slowly(message):
            if message["type"] == "websocket.send":
                offered.append(message)
                while is_stuck.is_set():
                    await asyncio.sleep(0.01)
            await send(message)

        await app(scope, receive, send_slowly if scope.get("query_string") else send)

    with (
        Server(with_one_full_buffer) as server,
        client_of(server, "?slow") as slow,
        client_of(server) as other,
    ):
        slow.watch(view="primary").until_step(39)
        is_stuck.set()
        offered.clear()
        other.watch(view="primary")
        for _ in range(4):
            other.until_step(training.train(5).step - 1)
        assert len(offered) == 1
        is_stuck.clear()
        assert slow.until_step(59)["sheet"] == other.state["sheet"]


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"port": 70000}, "0 to 65535"),
        ({"port": "80"}, "0 to 65535"),
        ({"host": ""}, "a host is"),
        ({"token": ""}, "a token is"),
        ({"allow_hosts": ["https://proxy.example"]}, "no host name"),
    ],
)
def test_wrong_arguments_raise_at_once(tmp_path, options, cause):
    with pytest.raises(ValueError, match=cause):
        serve(tmp_path, **options)


def test_a_port_is_named_when_taken_and_free_after_a_stop(tmp_path, served):
    first = served(tmp_path)
    with pytest.raises(OSError, match=f"port {first.port} is in use"):
        serve(tmp_path, port=first.port)
    first.stop()
    assert get(served(tmp_path, port=first.port, token=False)).status_code == 200
