"""Whether to change the learning rate or the batch size. See docs/advice.md. It needs no torch."""

from cockpit.advice.adviser import advise
from cockpit.advice.answer import Advice, as_text

__all__ = ["Advice", "advise", "as_text"]
