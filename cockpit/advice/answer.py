"""The advice on one setting, as plain data and as text."""

from collections.abc import Mapping
from textwrap import fill
from typing import Literal, TypedDict

from cockpit.text import printable


class Advice(TypedDict):
    """What to do with one setting in the next run of the same length.

    Attributes:
        verdict: "raise", "lower", "keep" or "unknown".
        factor: What to multiply the setting by. It is 1 for "keep" and "unknown".
        why: The evidence, or what is lacking.
    """

    verdict: Literal["raise", "lower", "keep", "unknown"]
    factor: float
    why: str


def times(factor: float, why: str) -> Advice:
    if factor == 1:
        return Advice(verdict="keep", factor=1.0, why=why)
    return Advice(verdict="raise" if factor > 1 else "lower", factor=float(factor), why=why)


def unknown(why: str) -> Advice:
    return Advice(verdict="unknown", factor=1.0, why=why)


def as_text(advice: Mapping[str, Advice]) -> str:
    """A paragraph for each setting of what `advise` returns."""
    paragraphs = []
    for setting, own in advice.items():
        factor = f" (multiply by {own['factor']:.2g})" * (own["factor"] != 1)
        why = fill(printable(own["why"]), 100, initial_indent="  ", subsequent_indent="  ")
        paragraphs += [f"{setting.replace('_', ' ').capitalize()}: {own['verdict']}{factor}\n{why}"]
    return "\n\n".join(paragraphs)
