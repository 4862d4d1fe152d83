"""The form of each observation. One that has another form is passed over, as if it were absent."""

from types import GenericAlias
from typing import Annotated, Any, Literal

import msgspec


def _fields(**forms: Any) -> Any:
    """A dict with at least these keys. One that may be absent is a pair of form and default."""
    fields: Any = [(k, *form) if type(form) is tuple else (k, form) for k, form in forms.items()]
    return msgspec.defstruct("Fields", fields, kw_only=True)


def _by_name(form: Any) -> Any:
    return GenericAlias(dict, (str, form))


_Count = Annotated[int, msgspec.Meta(ge=0, le=2**63 - 1)]


def _counts(*names: str) -> dict[str, Any]:
    return dict.fromkeys(names, _Count)


def _optional(**forms: Any) -> dict[str, Any]:
    return {name: (form | None, None) for name, form in forms.items()}


_Numbers = list[float | None]
_MOMENTS = dict.fromkeys(("mean", "rms", "min", "max", "column_rms"), float)
_moments = _fields(**_MOMENTS, column=_Count | None) | None
_finding_of_a_rank = _fields(
    rank=_Count,
    step=_Count | None,
    severity=Literal["error", "warning", "info"],
    where=str | None,
    evidence=dict[str, Any],
    **dict.fromkeys(("code", "message", "fix"), str),
)
_TENSORS = {
    "names": list[str],
    "shapes": list[list[_Count]],
    "dtypes": list[str],
    "depths": list[_Count | None],
    "in_layer": list[bool],
    "registered": list[bool],
    "optimized": list[bool | None],
}
_units = _fields(kind=str, units=_Count, rows=_Count, dead=(float, 0), saturated=(float, 0))
_evaluation = _fields(live=dict[str, str], scored=bool, gap=int | None)
# Older logs lack the fields that have a default.
_overlap = _fields(
    **_counts("rows", "distinct", "equal_pairs", "shared", "training_rows"),
    coverage=float,
    repeated=(float, 1),
    bits=float | None,
    one_batch=bool,
)
_Weight = Annotated[float, msgspec.Meta(gt=0)]
_scheduler = _fields(
    kind=str,
    optimizer=_Count | None,
    position=int,
    length=int | None,
    absolute=bool,
    overridden=bool,
)
_loaders = _fields(workers=_Count, batches=_Count | None, shuffled=list[_Count], is_running=bool)
_flow = _fields(
    skipped=dict[str, str],
    **_optional(
        head=_fields(name=str, frozen=bool, untrained=bool, trainable=float),
        sight=_fields(
            offset=int, ahead=int, where=str | None, context=bool, bottleneck=bool, tokens=bool
        ),
        neighbours=_fields(**_counts("rows", "kept", "moved"), where=str | None),
        place=float,
        order=bool,
        unused=list[str],
        modes=float,
        documents=bool,
        distinct=_fields(**_counts("inputs", "outputs")),
        overflow=_fields(where=str | None, operation=str | None),
        padding=_fields(**_counts("cut", "length"), change=float, told=bool, attends=bool),
    ),
)
_tokens = _fields(
    **_counts("real", "counted", "padding", "untagged", "rows", "empty_rows", "cut_rows"),
    source=_Count | None,
    offset=int | None,
    scrambled=bool,
    pad=int | None,
    unseen=_fields(token=int, times=_Count, ends=bool) | None,
)
_resemblance = _fields(
    rows=_Count,
    batches=tuple[_Count, _Count],
    lacks=list[str],
    **dict.fromkeys(("shifted", "near", "column_shift"), (float, 0)),
    **_optional(
        moments=_fields(training=tuple[float, float], held_out=tuple[float, float]),
        steps=tuple[float, float],
        window=_Count,
        probabilities=bool,
        tokens=_tokens,
        likeness=_fields(training=float, held_out=float, error=float),
    ),
)

FORMS: dict[str, Any] = {
    "tensors": _fields(**_TENSORS),
    **dict.fromkeys(("gradient_norms", "weight_norms", "update_ratios"), _Numbers),
    "unchanged_shares": _Numbers,
    "still": list[str],
    "cut_off": list[str],
    "alignment": float,
    "identical_units": dict[str, float],
    "update": _fields(
        passes=_Count,
        optimizer_steps=_Count | None,
        moved=bool,
        discarded=_Count,
        stepped_without_gradient=bool,
        survived=bool,
        reapplied=(bool, False),
    ),
    "applied": _fields(factor=float, cosine=float),
    "micro_batches": _fields(kind=str, rows=list[_Count], weights=list[float]),
    "overwritten": _fields(
        tensor=str, share=float, back_to=int | None, new_optimizer=(bool, False)
    ),
    "averaged": bool,
    "optimizer_reset": _fields(kind=str, is_new=bool),
    "optimizer": _fields(kind=str, dtype=str, decays=bool, lost=dict[str, float]),
    "schedule": _fields(
        updates=_Count, peak=float, schedulers=GenericAlias(list, _scheduler), final=(bool, False)
    ),
    "clipping": _fields(max_norm=float, in_time=bool),
    "target_range": tuple[float, float],
    "silent": list[str],
    **_counts("unused_calls", "rows_scored", "dropout_seed"),
    "bounded": _fields(activation=str, outside=float | None),
    "replayed": _fields(rows=_Count),
    **dict.fromkeys(("resumed", "reloaded"), bool),
    "loss_scale": float,
    "flow": _flow,
    "tokens": _tokens,
    "ignored": _fields(count=_Count, counted=_Count, index=int | None),
    "relation": _fields(
        rows=_Count,
        likeness=float | None,
        error=float | None,
        best=_fields(column=_Count | None, explained=float, is_series=bool) | None,
        is_whole_input=bool,
    ),
    "terms": _fields(
        count=_Count,
        without_gradient=_Count,
        values=list[float],
        **_optional(positive=_fields(loss=str, largest=float)),
    ),
    "loss_functions": _Count,
    "not_log_probabilities": _fields(total=float, axis=int | None),
    "reshaped": _fields(layer=list[int], loss=list[int]),
    "repeats": _fields(
        **_counts("rows", "distinct"),
        again=float,
        later=float | None,
        reused=bool,
        period=_Count | None,
        loaders=_loaders | None,
    ),
    "batches_of_ranks": _fields(**_counts("world_size", "distinct")),
    **dict.fromkeys(("resemblance_validation", "resemblance_test"), _resemblance),
    "unobserved": dict[str, str],
    "units": _by_name(_units),
    "inputs": _fields(
        rows=_Count | None,
        length=(_Count | None, None),
        batch=_moments,
        first_layers=_by_name(_moments),
        frozen_layers=bool,
    ),
    "targets": _fields(**_MOMENTS, column=_Count | None, prediction_rms=float),
    "labels": _fields(count=_Count, classes=_Count, commonest=dict[str, _Count]),
    "fit": _fields(
        kind=str, loss=float, baseline=float, rows=_Count, floor=(float, 0), weight=(_Weight, 1)
    ),
    "probabilities_as_logits": _fields(loss=str, given=str),
    "broadcast": _fields(prediction=list[int], result=list[int]),
    "in_eval": dict[str, str],
    **{f"evaluation_{phase}": _evaluation for phase in ("validation", "test", "sanity", "unnamed")},
    **dict.fromkeys(("overlap_validation", "overlap_test"), _overlap),
    "non_finite": _fields(
        what=str,
        kind=str,
        where=str | None,
        operation=str | None,
        file=str | None,
        **_optional(ranks=list[_Count]),
    ),
    "non_finite_ranks": list[_Count],
    "faults_of_ranks": _fields(world_size=_Count, findings=list[_finding_of_a_rank]),  # type: ignore[valid-type]
    "inplace_error": _fields(module=str | None, saved_by=str | None, operation=str | None),
    "loss_without_graph": bool,
    "spike_case": _fields(file=str | None, has_its_weights=bool),
    # The data of that event.
    "spike": _fields(
        cause=Literal["data", "optimizer", "unknown"],
        **dict.fromkeys(("loss", "usual_loss"), float),
        **dict.fromkeys(("size", "rate", "highest_rate"), (float, 0)),
        **_optional(rows=list[_Count], ids=list[Any], layers=list[str], why=str, rank=_Count),
    ),
    "calls": _Count,
    "replicas": _fields(world_size=_Count, drifted=dict[str, float]),
}


def has_form(key: str, value: Any) -> bool:
    try:
        msgspec.convert(value, FORMS[key])
    except msgspec.ValidationError:
        return False
    if key == "units":
        return all(("dead" in v) != ("saturated" in v) and len(v) == 4 for v in value.values())
    return key != "tensors" or len({len(value[column]) for column in _TENSORS}) == 1


def in_form(key: str, value: Any) -> Any:
    """The value, or None if it has the wrong form. Some JSON tools write 3.0 for 3."""
    if has_form(key, value):
        return value
    value = _with_integers(value)
    return value if has_form(key, value) else None


def _with_integers(value: Any) -> Any:
    if type(value) is dict:
        return {name: _with_integers(item) for name, item in value.items()}
    if type(value) is list:
        return [_with_integers(item) for item in value]
    return (
        int(value) if type(value) is float and value.is_integer() and abs(value) < 2**53 else value
    )
