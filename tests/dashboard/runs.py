"""Logs made of known numbers, and a client that does what the page does."""

import json
import math
from contextlib import contextmanager
from pathlib import Path

from websockets.sync.client import connect

from cockpit.comparison import Run, Setting
from cockpit.dashboard.overlay import Overlaid
from cockpit.log import Log, LogWriter, header

LAYERS = ("fc1", "fc2", "fc3", "head")
EDGES = [-2.0, -1.0, 0.0, 1.0, 2.0]
PATIENCE = 60


def tensors(layers=LAYERS):
    return [{"name": f"{n}.{kind}", "shape": [4]} for n in layers for kind in ("weight", "bias")]


def loss_at(step):
    return 0.1 + 2 / (1 + step / 10) * (1 + 0.1 * math.sin(step))


def records_at(step, count=8, **values):
    noise = 1 + 0.2 * math.cos(3 * step)
    by_tensor = [noise * (1 + i) / 10 for i in range(count)]
    usual = {
        "mini_batch_loss": loss_at(step),
        "time": step / 4,
        "alpha": noise - 1,
        "norm_test": noise,
        "max_ev": 5 * noise,
        "noise_scale": 50 * noise,
        "grad_norm": by_tensor,
        "d2init": [step / 100] * count,
        "hist_1d": [1, 100 + step, 50, 2],
        "edges": EDGES,
        "hist_2d": [[1, 2, 0, 0], [0, 10 + step, 9, 0], [0, 5, 5, 1], [0, 0, 1, 0]],
        "x_edges": EDGES,
        "y_edges": EDGES,
    }
    yield {"step": step, "values": usual | values, "metrics": {"learning_rate": 0.1}}
    if step % 10 == 0:
        metrics = {"valid_loss": loss_at(step) + 0.1, "valid_accuracy": 1 - 1 / (2 + step)}
        yield {"step": step, "metrics": metrics}
        yield {"step": step, "event": "checkpoint", "data": {"path": f"{step}.pt"}}


def log_of(steps, values=lambda step: {}, layers=LAYERS):
    log = Log()
    log.add(header(tensors(layers)))
    for step in steps:
        for record in records_at(step, 2 * len(layers), **values(step)):
            log.add(record)
    return log


class Training:
    def __init__(self, path, layers=LAYERS, resume=False):
        self.writer = LogWriter(path, header(tensors(layers)), resume)
        self.path, self.step, self.count = self.writer.path, 0, 2 * len(layers)
        self.append, self.close = self.writer.append, self.writer.close

    def train(self, steps, **values):
        for step in range(self.step, self.step + steps):
            for record in records_at(step, self.count, **values):
                self.append(record)
        self.step += steps
        return self


def overlaid(**readings):
    """Each run as a setting of its own."""
    return [
        Overlaid(place, Setting((Run(Path(name), name, {}, log_file=Path(name)),)), (run,))
        for place, (name, run) in enumerate(readings.items())
    ]


def patched(old, patch):
    if "set" in patch:
        return patch["set"]
    if "keep" in patch:
        return old[: patch["keep"]] + patch["append"]
    if "items" in patch:
        items = patch["items"]
        return [patched(x, items[str(i)]) if str(i) in items else x for i, x in enumerate(old)]
    changed = {key: patched(old.get(key), change) for key, change in patch["members"].items()}
    return {key: value for key, value in (old | changed).items() if key not in patch["drop"]}


class Client:
    def __init__(self, socket):
        self.socket, self.state, self.received = socket, None, 0

    def watch(self, **request):
        self.socket.send(json.dumps({"type": "watch", "data": request}))
        return self

    def receive(self):
        text = self.socket.recv(PATIENCE)
        self.received += len(text)
        return json.loads(text)

    def until(self, condition):
        while self.state is None or not condition(self.state):
            message = self.receive()
            assert message["type"] == "patch", message
            self.state = patched(self.state, message["data"])
        return self.state

    def until_step(self, step):
        return self.until(lambda state: "head" in state and state["head"]["span"][1] == step)


@contextmanager
def client_of(server, query=None, **options):
    """With the server's token, unless `query` is given."""
    if query is None:
        query = f"?token={server.token}" if server.token else ""
    address = f"ws://127.0.0.1:{server.port}/ws{query}"
    with connect(address, proxy=None, max_size=None, close_timeout=1, **options) as socket:
        yield Client(socket)
