"""The view "compare" in headless Chromium, on a sweep of nine settings and two seeds."""

import pytest

from cockpit.dashboard import write_report
from tests.comparison.test_differences import train
from tests.comparison.trees import result
from tests.dashboard.reading import card, expect, figure, listing, rows_of
from tests.dashboard.sweeps import ACCURACIES, RANKED, save_run, save_sweep

pytestmark = pytest.mark.slow


@pytest.fixture
def sweep(page, tmp_path, served):
    page.set_viewport_size({"width": 1280, "height": 600})
    page.goto(served(save_sweep(tmp_path)).url + "#view=compare")
    expect(page.locator(".pinned .key")).to_have_count(6)
    return tmp_path


def box(page, label):
    return page.locator(".run", has=page.get_by_text(label, exact=True)).locator("input")


def styles(page):
    return page.locator(".pinned .key").evaluate_all(
        "keys => Object.fromEntries(keys.map(k => [k.textContent, k.firstChild.style.cssText]))"
    )


def test_the_tooltip_gives_each_setting_its_own_accuracy(page, sweep):
    for label in RANKED:
        box(page, label).check()
    expect(page.locator(".pinned .key")).to_have_count(9)
    figure(page, "overlay:Validation accuracy")
    surface = card(page, "overlay:Validation accuracy").locator(".surface")
    surface.evaluate("node => node.scrollIntoView({block: 'center'})")
    surface.hover(position={"x": surface.bounding_box()["width"] - 8, "y": 40})
    expect(page.locator("#tooltip .name")).to_have_text(RANKED)
    accuracies = sorted(ACCURACIES.values(), reverse=True)
    expect(page.locator("#tooltip b")).to_have_text([f"{a:.0%}" for a in accuracies])
    expect(page.locator("#tooltip .muted").first).to_have_text("step 40 · 94% to 96%")


def test_the_table_sorts_and_keeps_its_place_and_the_colours(page, sweep):
    expect(page.locator(".run-label")).to_have_text(RANKED)
    expect(page.locator(".run .badge")).to_have_text(["best", "best SGD"])
    expect(page.locator("#run-choice option").first).to_have_text("Adam lr=0.0001, seed 1")
    listing(page, "runs").get_by_role("button", name="Valid acc.").click()
    expect(page.locator(".run-label")).to_have_text(RANKED[::-1])
    assert rows_of(page, "runs")[-1][1] == "2"

    before, scroller = styles(page), listing(page, "runs").locator(".scroller")
    top = scroller.evaluate("node => (node.scrollTop = 1000, node.scrollTop)")
    assert top > 0
    box(page, "Adam lr=0.001").uncheck()
    expect(page.locator(".pinned .key")).to_have_count(5)
    freed = before.pop("Adam lr=0.001 (2 seeds)")
    assert styles(page) == before
    save_run(sweep, result("SGD", 0.03, 1, valid=0.85))
    box(page, "SGD lr=0.03").check()  # Its log has yet to be read.
    expect(page.locator(".pinned .key")).to_have_count(6)
    assert styles(page) == before | {"SGD lr=0.03": freed}
    assert scroller.evaluate("node => node.scrollTop") == top
    expect(box(page, "SGD lr=0.03")).to_be_focused()
    page.reload()
    expect(page.locator(".pinned .key")).to_have_count(6)
    assert styles(page) == before | {"SGD lr=0.03": freed}


def test_a_report_says_which_run_of_a_sweep_it_is(page, tmp_path):
    _, log = save_run(tmp_path, result("Adam", 0.01, 3))
    page.goto(write_report(log, tmp_path / "report.html").as_uri())
    expect(page.locator("h1")).to_have_text("toy Adam seed 3: lr=0.01, num_epochs=4")
    expect(page).to_have_title("toy Adam seed 3: lr=0.01, num_epochs=4 · Cockpit")


def test_the_page_says_what_differs_and_follows_the_choice(page, tmp_path, served):
    markup = "<img src=x onerror=alert(1)>"
    train(tmp_path / "a", 0.1)
    train(tmp_path / "b", 10, settings={markup: markup})
    page.goto(served(tmp_path).url + "#view=compare")
    assert rows_of(page, "Settings that differ") == [
        ["weight_decay, group 0", "0.1", "10"],
        [markup, "-", markup],
    ]
    assert "They part at step 1:" in rows_of(page, "Where the runs part")[0][1]
    assert "Weight norm of layer 0" in [row[0] for row in rows_of(page, "What differs most")]
    assert len(figure(page, "overlay:Weight norm of layer 0")["data"]) >= 2
    box(page, "b").uncheck()
    expect(page.locator(".differences")).to_have_count(0)
