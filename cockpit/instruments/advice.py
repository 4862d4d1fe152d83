"""The advice on the learning rate and the batch size, as plain text."""

from cockpit.advice import Advice, advise
from cockpit.advice.answer import unknown
from cockpit.errors import reason_of
from cockpit.instruments.charts import Recommendation
from cockpit.instruments.readings import Readings
from cockpit.text import one_line, typeset

_LONGEST = 1000


def recommendations(run: Readings) -> tuple[Recommendation, ...]:
    """They are about the whole run, whichever steps are on display."""
    if not run.steps:
        return ()
    try:
        advice = advise(run.log)
    except Exception as error:  # The instruments are worth seeing all the same.
        failed = unknown(f"The advice failed with {reason_of(error)}")
        advice = dict.fromkeys(("learning_rate", "batch_size"), failed)
    return tuple(
        Recommendation(
            setting.replace("_", " "),
            own["verdict"],
            _action(own),
            one_line(own["why"], _LONGEST),
        )
        for setting, own in advice.items()
    )


def _action(advice: Advice) -> str:
    if advice["verdict"] == "raise":
        return f"multiply by {typeset(advice['factor'])}"
    if advice["verdict"] == "lower":
        return f"divide by {typeset(1 / advice['factor'])}"
    return advice["verdict"]
