"""Logs and records that several test files share."""

import json
from pathlib import Path

from cockpit.log import Log, header

FIXTURES = Path(__file__).parent / "fixtures"
VERSION_1 = FIXTURES / "version_1.json"
HEADER = header([{"name": "weight", "shape": [2, 3]}, {"name": "bias", "shape": [2]}])


def loss(step):
    return {"step": step, "values": {"mini_batch_loss": 1 / (step + 1)}}


def log_text(*records):
    return "[\n" + ",\n".join(map(json.dumps, (HEADER, *records))) + "\n]\n"


def log_of(*records):
    log = Log()
    for record in (HEADER, *records):
        log.add(record)
    return log


def contents(log):
    """All that a log says, in a form in which NaN equals NaN."""
    return json.dumps([log.steps, log.notes, log.metrics, log.events, log.meta], sort_keys=True)


def strict_json(path):
    def refuse(constant):
        raise AssertionError(f"{constant} is not JSON")

    return json.loads(path.read_text(encoding="ascii"), parse_constant=refuse)


def vitals(first, **columns):
    return {"step": first, "vitals": columns}
