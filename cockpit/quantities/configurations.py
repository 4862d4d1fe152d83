"""The named sets of quantities."""

from collections.abc import Iterable

from cockpit.arguments import one_of
from cockpit.quantities.alpha import Alpha
from cockpit.quantities.base import Quantity
from cockpit.quantities.basic import (
    AttentionLogits,
    Distance,
    GradNorm,
    Loss,
    Time,
    UpdateRatio,
    UpdateSize,
)
from cockpit.quantities.curvature import HessMaxEV, HessTrace, TICDiag, TICTrace
from cockpit.quantities.histograms import GradHist1d, GradHist2d
from cockpit.quantities.noise import InnerTest, MeanGSNR, NoiseScale, NormTest, OrthoTest
from cockpit.schedules import Schedule

CONFIGURATIONS = ("economy", "business", "full")
_ECONOMY = (
    *(Loss, Time, GradNorm, Distance, UpdateSize, UpdateRatio, Alpha),
    *(NormTest, InnerTest, OrthoTest, NoiseScale, GradHist1d),
)

Choice = str | Iterable[Quantity | type[Quantity]]


def configuration(name: str, schedule: Schedule | int | None = None) -> list[Quantity]:
    """New instances of a named set, to add to or take from."""
    level = CONFIGURATIONS.index(one_of(name, "configuration", CONFIGURATIONS))
    found: list[Quantity] = [kind(schedule) for kind in _ECONOMY]
    if level >= 1:
        found += [HessTrace(schedule), TICDiag(schedule, fallback=TICTrace())]
    if level >= 2:
        found += [HessMaxEV(schedule), GradHist2d(schedule), MeanGSNR(schedule)]
        found += [AttentionLogits(schedule)]
    return found


def resolve(choice: Choice) -> list[Quantity]:
    """The value of `quantities=` as checked instances."""
    if isinstance(choice, str):
        return configuration(choice)
    if not isinstance(choice, Iterable):
        raise TypeError(f"quantities= takes a configuration's name or a list, got {choice!r}")
    found: dict[str, Quantity] = {}
    for item in choice:
        quantity = item() if isinstance(item, type) and issubclass(item, Quantity) else item
        if not isinstance(quantity, Quantity):
            raise TypeError(
                f"quantities= lists subclasses of Quantity and their instances, got {item!r}; "
                "to extend a named set, start from configuration(name)"
            )
        if not isinstance(getattr(quantity, "key", None), str):
            raise TypeError(f"{type(quantity).__name__} needs a `key`, its name in the log")
        if quantity.key in found:
            raise ValueError(f"two quantities have the key {quantity.key!r}")
        _ = quantity.wants  # raises for a need that is none
        found[quantity.key] = quantity
    return list(found.values())
