"""Spikes, advice and suspects: what the page is sent, and what headless Chromium makes of it."""

import math

import pytest

from cockpit import advise
from cockpit.dashboard import spikes, write_report
from cockpit.dashboard.prepared_run import PreparedRun
from cockpit.dashboard.wire import dumps
from tests.dashboard.reading import card, expect, expect_steps, figure, open_view, rows_of
from tests.plotting.runs import spiky_run

LOSS, MARKUP = "gauge:mini_batch_loss", "<img src=x onerror=alert(1)>"
EVIDENCE = {"rows": [5, 2], "ids": [123456, MARKUP], "row_losses": [9.5, 7.25], "layers": ["fc"]}


@pytest.mark.parametrize("odd", [None, "x", 3, math.nan, [[None]], {"a": [math.inf]}])
def test_a_programs_own_spike_events_may_hold_anything(odd):
    keys = ("cause", "why", "rows", "ids", "row_losses", "layers", "loss", "usual_loss", "rank")
    prepared = PreparedRun(spiky_run(40, {10: "data", 20: "data"}, **dict.fromkeys(keys, odd)))
    assert [(s["step"], s["cause"]) for s in prepared.head["spikes"]] == [
        (10, "unknown"),
        (20, "unknown"),
    ]
    assert "spike: unknown" in dumps([prepared.head, prepared.view("events", False)])


def test_of_very_many_spikes_all_are_marked_and_the_highest_explained(monkeypatch):
    monkeypatch.setattr(spikes, "MOST_SPIKES", 2)
    prepared = PreparedRun(spiky_run(3000, dict.fromkeys((2000, 50, 900, 10), "data")))
    assert [spike["step"] for spike in prepared.head["spikes"]] == [10, 50]
    (chart,) = prepared.view("primary", False)["panels"][LOSS]["charts"]
    assert chart["marks"][-1]["x"] == [10, 50, 900, 2000]


def test_the_finding_and_the_events_name_a_spike_once_and_its_ids_as_written():
    prepared = PreparedRun(spiky_run(300, {200: "data"}, **EVIDENCE))
    (finding,) = prepared.head["findings"]
    assert ["ids", f"123456, {MARKUP}", ""] in finding["evidence"]
    rows = prepared.view("events", False)["events"]["rows"].values()
    assert {row["lane"]: row["details"] for row in rows} == {
        f"finding: {finding['severity']}": [["code", "loss_spikes"]],
        "spike: data": [["why", "The loss tripled at step 200."]],
    }


def click_on_spike(page, name, index):
    """On one of the red marks, which are the optimizer's."""
    figure(page, name)
    box = card(page, name).locator('.point[style*="fill: rgb(178, 24, 43)"]').nth(index)
    box = box.bounding_box()
    page.mouse.click(box["x"] + box["width"] / 2, box["y"] + box["height"] / 2)


@pytest.mark.slow
def test_a_click_on_a_spike_of_a_report_shows_its_evidence(page, tmp_path):
    log = spiky_run(5000, {1200: "data", 3100: "optimizer", 4000: "optimizer"}, **EVIDENCE)
    page.goto(write_report(log, tmp_path / "r.html").as_uri())
    reasons = [own["why"].replace("`", "") for own in advise(log).values()]
    expect(page.locator(".advice .why")).to_have_text(reasons)

    dialog = page.get_by_role("dialog")
    open_view(page, "Instruments")
    click_on_spike(page, LOSS, 0)
    expect(dialog).to_contain_text("Spike at step 3,100■Caused by the optimizer")
    dialog.get_by_role("button", name="Earlier").click()
    expect(dialog).to_contain_text("Caused by the dataThe loss tripled at step 1200.")
    expect(dialog.locator("td")).to_have_text(["123456", "5", "9.5", MARKUP, "2", "7.25"])
    expect(dialog.get_by_role("button", name="Earlier")).to_be_disabled()
    dialog.get_by_role("button", name="Zoom to it").click()
    expect_steps(page, 950, 1450)

    page.keyboard.press("0")
    open_view(page, "Events")
    assert [row[5][1:] for row in rows_of(page, "spikes")] == ["data", "optimizer", "optimizer"]
    click_on_spike(page, "events:timeline", 1)
    expect(dialog).to_contain_text("Spike at step 4,000")
    page.keyboard.press("Escape")
    page.get_by_role("button", name="Step 3,100").press("Enter")
    expect(dialog).to_contain_text("Spike at step 3,100")


@pytest.mark.slow
def test_a_spike_shows_as_it_happens(page, training, served):
    page.goto(served(training.path).url)
    expect_steps(page, 0, 39)
    training.train(1, mini_batch_loss=9.0)
    training.append({"step": 40, "event": "spike", "data": {"cause": "data", **EVIDENCE}})
    training.train(5)
    expect_steps(page, 0, 45)
    expect(page.locator(f'[data-name="{LOSS}"] .legend')).to_contain_text("spike: data")


def with_suspects(log, **columns):
    ranking = {"id": [123456, MARKUP, 7], "score": [3.5, 1.25, -2.0], "examples": 50, "flagged": 2}
    log.add({"step": 29, "suspects": {**ranking, "cut": 1.0, **columns}})
    return log


def test_examples_without_ids_or_classes_are_named_by_where_they_came():
    log = with_suspects(spiky_run(30, {}), step=[1200, 0, 3], row=[4, 0, 1], seen=[2, 2, 3])
    table = PreparedRun(log).view("examples", False)["suspects"]
    assert table["columns"] == ["Example", "Rank", "Score", "Times seen", "Flag"]
    assert table["rows"][:2] == [
        ["row 4 of step 1200", "1", "3.5", "2", True],
        ["row 0 of step 0", "2", "1.25", "2", True],
    ]


def test_an_empty_ranking_says_what_to_do():
    view = PreparedRun(spiky_run(30, {})).view("examples", False)
    assert (view["panels"], view["suspects"]["rows"]) == ({}, [])
    assert "sample_ids" in view["suspects"]["headline"]


@pytest.mark.slow
def test_a_report_ranks_the_examples(page, tmp_path):
    log = with_suspects(spiky_run(30, {}), label=[1000, 2, 3], predicted=[8, 9, 3])
    page.goto(write_report(log, tmp_path / "r.html").as_uri())
    open_view(page, "Examples")
    expect(page.locator("#view .notice")).to_contain_text("2 of 50 examples flagged")
    assert rows_of(page, "examples") == [
        ["123456", "1", "3.5", "1000", "8", "flagged"],
        [MARKUP, "2", "1.25", "2", "9", "flagged"],
        ["7", "3", "−2", "3", "3", ""],
    ]
    cut, others, flagged = figure(page, "examples:scores")["data"]
    assert (cut["y"], others["y"], flagged["y"]) == ([1, 1], [-2], [3.5, 1.25])
