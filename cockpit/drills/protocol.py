"""One client's conversation: from the text of a message to the messages that answer it."""

import json
import logging
from collections.abc import Iterator
from typing import Any

from cockpit.dashboard.guard import error_message
from cockpit.drills.baseline import play_baseline
from cockpit.drills.drill import Drill
from cockpit.drills.errors import DrillError, choice, only_fields, quoted

Message = dict[str, Any]

_logger = logging.getLogger(__name__)


class Conversation:
    def __init__(self) -> None:
        self._drill = Drill()

    def answers(self, text: str | bytes) -> Iterator[Message]:
        """One answer, or one per move of the baseline. An error is an answer too, and the last."""
        try:
            for result in self._results(*_read(text)):
                yield {"type": "observation", "data": result}
        except DrillError as error:
            yield error_message(error.code, str(error))
        except Exception:
            _logger.exception("A drill failed")
            yield error_message("internal", "the drill failed; the server's output says why")

    def _results(self, kind: str, data: Message) -> Iterator[Message]:
        if kind == "step":
            yield self._drill.step(data)
            return
        only_fields(data, ("task_id", "seed"), kind)
        yield self._drill.reset(**{name: v for name, v in data.items() if v is not None})
        if kind == "baseline":
            yield from play_baseline(self._drill)


def _read(text: str | bytes) -> tuple[str, Message]:
    try:
        message = json.loads(text)
    except (ValueError, RecursionError) as error:
        cause = "it is nested too deeply" if isinstance(error, RecursionError) else error
        raise DrillError(f"the message is not JSON: {cause}", "malformed") from None
    if not isinstance(message, dict):
        raise DrillError(f"a message is a JSON object; got {quoted(message)}", "malformed")
    kind = choice(message.get("type"), "type", ("reset", "step", "baseline"))
    data = {} if message.get("data") is None else message["data"]
    if not isinstance(data, dict):
        raise DrillError(f"data is a JSON object; got {quoted(data)}", "malformed")
    return kind, data
