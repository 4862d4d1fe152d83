"""The page, in headless Chromium."""

import pytest

pytest.importorskip("fastapi")
expect = pytest.importorskip("playwright.sync_api").expect

from cockpit.dashboard.hosting import Server  # noqa: E402
from cockpit.drills.app import drill_app  # noqa: E402
from tests.drills.playing import NO_ZERO_GRAD  # noqa: E402

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("remembered_runs")]


@pytest.fixture(scope="module")
def server():
    with Server(drill_app(), token="sesame") as server:
        yield server


def press(page, name):
    page.get_by_role("button", name=name).click()


def start(page, server, task_id, seed=0, button="Start"):
    page.goto(server.url)
    page.get_by_label("Task").select_option(task_id)
    page.get_by_label("Seed").fill(str(seed))
    press(page, button)


def diagnose(page, diagnosis):
    page.get_by_label("Diagnosis").select_option(diagnosis)
    press(page, "Submit")


def test_a_person_plays_a_drill(page, server):
    page.goto(server.url)
    press(page, "Task 1 easy")
    press(page, "Inspect gradients")
    expect(page.locator("#gradients")).to_contain_text("exploding")
    page.get_by_label("Value").fill("0.01")
    press(page, "Set")
    press(page, "Restart run")
    expect(page.locator("#timeline")).to_contain_text("The run is repaired")
    expect(page.locator("#gradients")).not_to_contain_text("exploding")
    before, after = page.evaluate("document.getElementById('accuracy').data.map(t => t.y.at(-1))")
    assert before < 0.5 and after > 0.85

    diagnose(page, "lr_too_high")
    expect(page.locator("#summary h2")).to_have_text("Solved · Learning rate too high")
    expect(page.locator("#timeline .badge")).to_have_text(["+0.05", "0.00", "+0.40", "+0.40"])
    expect(page.locator("#figures")).to_contain_text("+0.85")

    press(page, "Next drill")
    expect(page.locator("#figures")).to_contain_text("Task 2")
    expect(page.locator("#summary")).to_be_hidden()
    expect(page.locator("#timeline .badge")).to_have_count(0)


def test_code_is_edited_by_keyboard_and_stays_text(page, server):
    def edit(replacement):
        page.get_by_role("button", name="optimizer.step()").press("Enter")
        page.keyboard.press("Control+a")
        page.keyboard.type(replacement)
        page.keyboard.press("Control+Enter")

    start(page, server, "task_006", NO_ZERO_GRAD)
    page.get_by_role("button", name="Inspect code").press("Enter")
    edit("'<img src=x>'")
    expect(page.locator("#timeline")).to_contain_text("<img src=x>")
    expect(page.locator("#timeline img")).to_have_count(0)
    edit("optimizer.step()\nmodel.zero_grad()")
    expect(page.locator("#code")).to_contain_text("optimizer.zero_grad()")
    press(page, "Restart run")
    diagnose(page, "overfitting")
    expect(page.locator("#summary h2")).to_have_text("Half solved · Code bug")


def test_the_baseline_plays_and_the_theme_changes(page, server):
    start(page, server, "task_003", button="Run baseline")
    expect(page.locator("#summary h2")).to_have_text("Solved · Data leakage")
    expect(page.locator("#summary .finding").first).to_have_text("data_leakage")
    expect(page.locator("#timeline .badge")).to_have_count(7)
    expect(page.locator("#data canvas")).to_have_count(24)
    ink = "document.getElementById('loss').layout.font.color"
    light = page.evaluate(ink)
    press(page, "Light / dark")
    assert page.evaluate(ink) != light


def test_an_episode_survives_a_restart_of_the_server(page):
    with Server(drill_app()) as server:
        start(page, server, "task_003")
        press(page, "Inspect data batch")
        press(page, "Patch data loader")
        expect(page.locator("#timeline .badge")).to_have_count(2)
    expect(page.locator("#connection")).to_have_text("Reconnecting")
    page.get_by_role("button", name="Restart run").dblclick()
    with Server(drill_app(), port=server.port):
        expect(page.locator("#connection")).to_have_text("Connected")
        expect(page.locator("#timeline .badge")).to_have_text(["+0.05", "0.00", "+0.40"])
