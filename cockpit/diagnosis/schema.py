"""The form of each observation. One that has another form is passed over, as if it were absent."""

from collections.abc import Callable
from typing import Any

Check = Callable[[Any], bool]


def _of(*kinds: type) -> Check:
    return lambda value: type(value) in kinds


def _list(*kinds: type) -> Check:
    allowed = frozenset(kinds)
    return lambda value: type(value) is list and allowed.issuperset(map(type, value))


def _each(check: Check) -> Check:
    return lambda value: type(value) is list and all(map(check, value))


def _by_name(check: Check) -> Check:
    return lambda value: type(value) is dict and all(map(check, value.values()))


def _fields(**checks: Check) -> Check:
    return lambda value: (
        type(value) is dict
        and all(name in value and check(value[name]) for name, check in checks.items())
    )


def _columns(**checks: Check) -> Check:
    """Lists of one length."""
    has_fields = _fields(**checks)
    return lambda value: has_fields(value) and len({len(value[name]) for name in checks}) == 1


def _optional(check: Check) -> Check:
    return lambda value: value is None or check(value)


def _with_defaults(check: Check, **defaults: Any) -> Check:
    """For fields that older logs lack."""
    return lambda value: type(value) is dict and check(defaults | value)


def _count(value: Any) -> bool:
    return type(value) is int and 0 <= value < 2**63


_NONE = type(None)
_number, _text, _flag = _of(int, float), _of(str), _of(bool)
_maybe_text, _numbers = _of(str, _NONE), _list(int, float, _NONE)
_MOMENTS = {
    **dict.fromkeys(("mean", "rms", "min", "max", "column_rms"), _number),
    "column": _optional(_count),
}
_moments = _optional(_fields(**_MOMENTS))
_evaluation = _fields(live=_by_name(_text), scored=_flag, gap=_of(int, _NONE))
_dead, _saturated = (
    _fields(kind=_text, units=_count, rows=_count, **{share: _number})
    for share in ("dead", "saturated")
)
_overlap = _fields(
    **dict.fromkeys(("rows", "distinct", "equal_pairs", "shared", "training_rows"), _count),
    coverage=_number,
    repeated=_number,
    bits=_optional(_number),
    one_batch=_flag,
)
_fit = _fields(
    **dict.fromkeys(("loss", "baseline", "floor"), _number),
    kind=_text,
    weight=lambda weight: _number(weight) and weight > 0,
    rows=_count,
)

FORMS: dict[str, Check] = {
    "losses": _columns(steps=_list(int), values=_list(int, float), rates=_numbers),
    "tensors": _columns(
        names=_list(str),
        shapes=_each(_each(_count)),
        dtypes=_list(str),
        depths=_each(_optional(_count)),
        in_layer=_list(bool),
        registered=_list(bool),
        optimized=_list(bool, _NONE),
    ),
    **dict.fromkeys(("gradient_norms", "weight_norms", "update_ratios"), _numbers),
    "unchanged_shares": _numbers,
    "still": _list(str),
    "cut_off": _list(str),
    "alignment": _number,
    "identical_units": _by_name(_number),
    "update": _fields(
        passes=_count,
        optimizer_steps=_optional(_count),
        moved=_flag,
        discarded=_count,
        stepped_without_gradient=_flag,
        survived=_flag,
    ),
    "units": _by_name(lambda layer: _dead(layer) != _saturated(layer) and len(layer) == 4),
    "inputs": _fields(
        rows=_optional(_count), batch=_moments, first_layers=_by_name(_moments), frozen_layers=_flag
    ),
    "targets": _fields(**_MOMENTS, prediction_rms=_number),
    "labels": _fields(count=_count, classes=_count, commonest=_by_name(_count)),
    "fit": _with_defaults(_fit, floor=0, weight=1),
    "probabilities_as_logits": _fields(loss=_text, given=_text),
    "broadcast": _fields(prediction=_list(int), result=_list(int)),
    "in_eval": _by_name(_text),
    **{f"evaluation_{phase}": _evaluation for phase in ("validation", "test", "sanity", "unnamed")},
    **dict.fromkeys(("overlap_validation", "overlap_test"), _with_defaults(_overlap, repeated=1)),
    "non_finite": _fields(
        what=_text, kind=_text, where=_maybe_text, operation=_maybe_text, file=_maybe_text
    ),
    "inplace_error": _fields(module=_maybe_text, saved_by=_maybe_text, operation=_maybe_text),
    "loss_without_graph": _flag,
    "replicas": _fields(world_size=_count, drifted=_by_name(_number)),
}


def in_form(key: str, value: Any) -> Any:
    """The value, or None if it has the wrong form. Some JSON tools write 3.0 for 3."""
    if FORMS[key](value):
        return value
    value = _with_integers(value)
    return value if FORMS[key](value) else None


def _with_integers(value: Any) -> Any:
    if type(value) is dict:
        return {name: _with_integers(item) for name, item in value.items()}
    if type(value) is list:
        return [_with_integers(item) for item in value]
    return (
        int(value) if type(value) is float and value.is_integer() and abs(value) < 2**53 else value
    )
