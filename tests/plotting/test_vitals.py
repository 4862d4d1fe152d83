"""The panel, the dashboard and comparisons show the loss, rate and gradient norm of every step."""

import math
from pathlib import Path

import numpy as np
import pytest

from cockpit.comparison import compare
from cockpit.dashboard.follower import Follower
from cockpit.dashboard.overlay import overlay_json, zoomed_overlay_json
from cockpit.dashboard.prepared_run import PreparedRun
from cockpit.instruments import Band, Line, Readings, prepare_screen
from cockpit.log import LogWriter, header, read_log
from tests.dashboard.runs import overlaid
from tests.log.samples import HEADER, log_of, vitals

TRACKED = {"step": 0, "values": {"mini_batch_loss": 2.0, "grad_norm": [0.6, 0.8]}}
SPIKES = {"loss": (1e-4, 500.0), "learning_rate": (1e-5, 3.0), "grad_norm": (1e-3, 9e3)}


def record(steps, nan_from=None, spiked=False):
    at = np.arange(steps)
    columns = {"loss": 1 + 1 / (1 + at), "learning_rate": 0.1 + 0 * at, "grad_norm": 1 + at / steps}
    for key, column in columns.items():
        if spiked:
            column[[steps // 3 + 1, steps // 2 + 1]] = SPIKES[key]
        if nan_from is not None and key != "learning_rate":
            column[nan_from:] = math.nan
    return vitals(0, **{key: column.tolist() for key, column in columns.items()})


def panels_of(screen):
    return {panel.title: panel for panel in screen.panels}


def primary(log, **options):
    return panels_of(prepare_screen("primary", Readings(log, **options)))


def saved(path, *records):
    writer = LogWriter(path, HEADER)
    for each in records:
        writer.append(each)
    writer.close()


def assert_reaches(panel, extremes):
    (chart,) = panel.charts
    # An upright line marks a step, and spans the axis.
    parts = [m.y for m in chart.marks if isinstance(m, Line) and len({*m.x[:2]}) > 1]
    parts += [side for m in chart.marks if isinstance(m, Band) for side in (m.low, m.high)]
    heights = np.concatenate(parts)
    assert (np.nanmin(heights), np.nanmax(heights)) == extremes
    assert chart.y.limits[0] < extremes[0] and extremes[1] < chart.y.limits[1]
    assert len(heights) < 5000


def test_a_log_of_vitals_alone_fills_three_instruments():
    log = log_of(vitals(5, loss=[3.0, 2.0], grad_norm=[4.0, 5.0], learning_rate=[0.1, 0.2]))
    log.add(vitals(5, learning_rate_1=[0.3, 0.4]))
    screen = prepare_screen("primary", Readings(log))
    drawn = {
        panel.title: [m.y.tolist() for m in panel.charts[0].marks if isinstance(m, Line)]
        for panel in screen.panels
        if panel.charts
    }
    assert drawn == {
        "Loss": [[3, 2]],
        "Gradient norm": [[4, 5]],
        "Learning rate": [[0.1, 0.2], [0.3, 0.4]],
    }
    assert screen.subtitle.startswith("steps 5 to 6")
    assert prepare_screen("secondary", Readings(log)).rows == ()


def test_discard_and_earlier_frames_cut_the_vitals_too():
    run = Readings(log_of(TRACKED, record(10, nan_from=8)), discard=3)
    assert run.until(5).vital("loss").steps.tolist() == [3, 4, 5]
    assert (run.until(5).non_finite_since("loss"), run.non_finite_since("loss")) == (None, 8)


@pytest.mark.parametrize("log_steps", [False, True])
def test_one_step_in_100000_is_drawn_at_its_height(tmp_path, log_steps):
    spiked = record(100_000, spiked=True)
    saved(tmp_path / "a_seed1", spiked)
    saved(tmp_path / "a_seed2", record(3000))
    saved(tmp_path / "b", record(3000, nan_from=2000))
    alone = primary(log_of(spiked), log_steps=log_steps)
    overlaid = panels_of(compare(tmp_path)[0].screen(log_steps))
    overlaid["Loss"] = overlaid["Mini-batch loss"]
    for title, key in zip(("Loss", "Learning rate", "Gradient norm"), SPIKES, strict=True):
        assert_reaches(alone[title], SPIKES[key])
        assert_reaches(overlaid[title], SPIKES[key])


def test_an_infinite_neighbour_does_not_hide_a_spike():
    rates = [0.1] * 3000
    rates[1501:1503] = 3.0, math.inf
    assert_reaches(primary(log_of(vitals(0, learning_rate=rates)))["Learning rate"], (0.1, 3.0))


@pytest.mark.parametrize("nan_from", [0, 1500, 2999])
def test_a_nan_after_the_last_tracked_step_shows_everywhere(tmp_path, nan_from):
    records = TRACKED, {"step": 0, "metrics": {"train_loss": 2.0}}, record(3000, nan_from)
    log, said = log_of(*records), f"not finite since step {nan_from:,}"
    panels = primary(log)
    for title in ("Loss", "Gradient norm"):
        assert panels[title].readout.endswith("NaN")
        assert said in [mark.label for mark in panels[title].legend]

    prepared = PreparedRun(log)
    facts = {label: rest for label, *rest in prepared.head["facts"]}
    assert facts["Mini-batch loss"] == facts["Gradient norm"] == ["NaN", said]
    assert (facts["Step"][0], prepared.head["span"]) == ("2,999", [0, 2999])
    (zoomed,) = prepared.zoomed("primary", (2990, 2999), False)["panels"]["gauge:grad_norm"][
        "charts"
    ]
    assert [kind["label"] for kind in zoomed["milestones"]] == [said]

    saved(tmp_path / "broken", *records)
    saved(tmp_path / "sound", record(3000))
    (comparison,) = compare(tmp_path)
    assert {setting.label: setting.diverged for setting in comparison.shown} == {
        "broken": 1,
        "sound": 0,
    }
    assert comparison.chosen[0].mean("mini_batch_loss") == 1 + 1 / 3000
    assert "NaN" in [m.label for m in panels_of(comparison.screen())["Mini-batch loss"].legend]
    (key,) = overlay_json(overlaid(a=prepared.readings()), (), False)["legend"]
    assert key["label"] == "a (diverged)"


def test_zooming_brings_back_every_step():
    spiked = record(3000, spiked=True)
    prepared = PreparedRun(log_of(TRACKED, spiked))
    alone = prepared.zoomed("primary", (1498, 1503), False)["panels"]["gauge:mini_batch_loss"]
    zoomed = zoomed_overlay_json(overlaid(a=prepared.readings()), (1498, 1503), False)
    for panel in (alone, zoomed["overlay:Mini-batch loss"]):
        (line,) = (mark for mark in panel["charts"][0]["marks"] if mark["kind"] == "line")
        assert line["y"] == spiked["vitals"]["loss"][1497:1505]


def test_the_dashboard_follows_vitals_that_come_after_later_steps(tmp_path):
    writer = LogWriter(tmp_path / "a", header([]))
    follower = Follower(lambda: writer.path)
    writer.append({"step": 2, "values": {"mini_batch_loss": 3.0}})
    assert follower.poll()
    before = PreparedRun(follower.log)
    writer.append(vitals(0, loss=[1.0, 2.0, 3.0, 4.0]))
    writer.append(vitals(3, loss=[5.0]))
    writer.close()
    assert follower.poll()
    assert PreparedRun(follower.log).readings().vital("loss").values.tolist() == [1, 2, 3, 5]
    assert before.readings().vital("loss").values.tolist() == [3]


def test_an_older_log_draws_the_losses_that_diagnosis_kept():
    log = read_log(Path(__file__).parents[1] / "fixtures/0.1.0/run.json")
    run = Readings(log)
    np.testing.assert_array_equal(run.vital("loss").values, log.vitals["loss"].values)
    assert len(run.vital("loss")) > len(run.series("mini_batch_loss")) > 0
    assert all(primary(log)[title].charts for title in ("Loss", "Learning rate", "Gradient norm"))


def test_the_loss_of_one_rank_says_so_wherever_it_is_shown():
    log = log_of(record(30), {"step": 0, "notes": {"mini_batch_loss": {"method": ["partial"]}}})
    noted = {title for title, panel in primary(log).items() if panel.remarks == ("partial",)}
    assert noted == {"Loss"}
    panels = overlay_json(overlaid(a=Readings(log)), (), False)["panels"].values()
    noted = {panel["title"] for panel in panels if panel["remarks"] == ["partial"]}
    assert noted == {"Mini-batch loss"}
    (table, *_) = PreparedRun(log).view("summary", False)["tables"]
    assert [row[-1] for row in table["rows"]] == ["partial", "", ""]
