"""Findings stand above the panel, and are marked on the loss together with the checkpoints."""

import numpy as np
import pytest

from cockpit.display.figure import draw_screen
from cockpit.instruments import Line, Readings, prepare_frames, prepare_screen
from tests.plotting.runs import full_run, troubled_run, with_history


def primary(log, **options):
    return prepare_screen("primary", Readings(log, **options))


def loss_chart(screen):
    return next(panel for panel in screen.panels if panel.title == "Loss").charts[0]


def marked(screen):
    return {flag.label: flag.x.tolist() for flag in loss_chart(screen).flags}


def texts(screen):
    return [text.get_text() for text in draw_screen(screen).texts]


def test_a_healthy_run_has_neither_list_nor_marks():
    screen = primary(full_run(8))
    assert (screen.notices, marked(screen)) == ((), {})


def test_the_gravest_come_first_and_otherwise_the_order_stays():
    codes = [notice.code for notice in primary(troubled_run()).notices]
    assert codes == ["zero_grad_missing", "dead_units", "overfitting", "input_scale"]
    assert prepare_screen("secondary", Readings(troubled_run())).notices == ()


def test_the_page_names_the_fault_the_place_and_the_fix():
    assert {
        "Findings: 1 error, 2 warnings, 1 remark",
        "dead_units",
        "warning at step 210, encoder.blocks.0.mlp",
        "93% of the units of encoder.blocks.0.mlp have not fired for 120 steps.",
        "Fix: Lower the learning rate, or use an activation with a slope below zero.",
    } <= set(texts(primary(troubled_run())))


def test_a_long_list_ends_in_a_count():
    findings = [(n, "dead_units", "warning", {"where": f"layer{n}"}) for n in range(7)]
    screen = primary(with_history(full_run(3), findings))
    assert "`cockpit diagnose` also lists 3 more: dead_units (3)" in texts(screen)


def test_marks_stand_at_their_steps_and_leave_the_height_of_the_axis_alone():
    screen = primary(troubled_run())
    assert marked(screen) == {
        "checkpoint": [100, 200, 300, 400, 500, 600],
        "input_scale": [40],
        "warnings": [210, 480],
        "zero_grad_missing": [330],
    }
    chart = loss_chart(screen)
    assert chart.y.limits == loss_chart(primary(full_run())).y.limits
    assert chart.x.limits[1] > 600  # the last checkpoint follows the last value
    uprights = [m for m in chart.marks if isinstance(m, Line) and np.isnan(m.y).any()]
    assert sorted({x for line in uprights for x in line.x}) == [40, 210, 330, 480]


def test_discarded_steps_lose_their_marks_but_keep_their_findings():
    screen = primary(troubled_run(), discard=400)
    assert marked(screen) == {"checkpoint": [400, 500, 600], "warnings": [480]}
    assert len(screen.notices) == 4


def test_a_finding_without_a_step_is_listed_and_not_marked():
    screen = primary(with_history(full_run(3), [(None, "not_in_optimizer", "error")]))
    assert marked(screen) == {}
    assert {"not_in_optimizer", "error"} <= set(texts(screen))


@pytest.mark.parametrize(
    "record",
    [
        {"step": 20, "finding": {"code": "lr_too_low", "where": None, "withdrawn": True}},
        {"step": 5, "resume": True},
    ],
)
def test_what_no_longer_holds_is_gone(record):
    log = with_history(full_run(3), [(10, "lr_too_low", "warning")])
    log.add(record)
    assert (primary(log).notices, marked(primary(log))) == ((), {})


def test_an_animation_shows_them_as_they_come_on_a_page_of_one_size():
    run = Readings(troubled_run())
    frames = prepare_frames("primary", run, [run.until(step) for step in (10, 250, 590)])
    assert [sum(n.is_shown for n in frame.notices) for frame in frames] == [0, 2, 4]
    assert [len(marked(frame).get("checkpoint", ())) for frame in frames] == [0, 2, 6]
    assert len({tuple(draw_screen(frame).get_size_inches()) for frame in frames[::2]}) == 1
