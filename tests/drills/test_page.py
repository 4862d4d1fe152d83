"""The page, in headless Chromium."""

import threading

import pytest

pytest.importorskip("fastapi")
expect = pytest.importorskip("playwright.sync_api").expect

from cockpit.dashboard.hosting import Server  # noqa: E402
from cockpit.drills import episode  # noqa: E402
from cockpit.drills.app import drill_app  # noqa: E402
from tests.drills.playing import DETACHED, NO_ZERO_GRAD  # noqa: E402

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


def rewards(page):
    return page.locator("#timeline .badge")


def test_a_reload_keeps_the_episode(page, server):
    start(page, server, "task_001", seed=3)
    press(page, "Inspect gradients")
    page.get_by_label("Value").fill("0.01")
    press(page, "Set")
    press(page, "Restart run")
    expect(rewards(page)).to_have_count(3)
    before = page.locator("#episode").inner_text()
    page.reload()
    expect(rewards(page)).to_have_text(["+0.05", "0.00", "+0.40"])
    expect(page.locator("#episode")).to_have_text(before, use_inner_text=True)
    expect(page.get_by_label("Task")).to_have_value("task_001")
    expect(page.get_by_label("Seed")).to_have_value("3")
    diagnose(page, "lr_too_high")
    expect(page.locator("#summary h2")).to_have_text("Solved · Learning rate too high")
    page.reload()
    press(page, "Next drill")
    expect(page.locator("#figures")).to_contain_text("Task 2")
    page.reload()
    expect(page.locator("#figures")).to_contain_text("Task 2")
    expect(rewards(page)).to_have_count(0)


@pytest.mark.parametrize("button", ["Start", "Run baseline"])
def test_reloads_while_a_run_trains_lose_nothing(page, server, monkeypatch, button):
    train, go_on = episode.train, threading.Event()
    monkeypatch.setattr(episode, "train", lambda recipe: go_on.wait(60) and train(recipe))
    start(page, server, "task_003", button=button)
    for _ in range(2):
        expect(page.locator("body")).to_have_class("training")
        page.reload()
    go_on.set()
    expect(page.locator("#figures")).to_contain_text("Task 3")
    expect(page.locator("#connection")).to_have_text("Connected")
    expect(rewards(page)).to_have_count(0 if button == "Start" else 7)


def test_a_double_click_acts_once_though_the_answer_comes_between(page, server):
    start(page, server, "task_003")
    names = ("Inspect code", "Patch data loader", "Add callback", "Restart run", "Submit")
    page.get_by_label("Diagnosis").select_option("data_leakage")
    for count, name in enumerate(names, 1):
        press(page, name)
        expect(rewards(page)).to_have_count(count)
        page.mouse.down(click_count=2)
        page.mouse.up(click_count=2)
        expect(page.locator("#connection")).to_have_text("Connected")
        expect(rewards(page)).to_have_count(count)
        expect(page.locator("#refusal, .editor").locator("visible=true")).to_have_count(0)


def test_a_key_pressed_twice_acts_once(page, server):
    start(page, server, "task_003")
    press(page, "Inspect code")
    expect(rewards(page)).to_have_count(1)
    page.get_by_label("Value").fill("0.01")
    page.keyboard.press("Enter")
    expect(rewards(page)).to_have_count(2)
    page.keyboard.press("Enter")
    expect(page.locator("#refusal")).to_contain_text("same as your last action")
    press(page, "optimizer.step()")
    page.keyboard.type("nonsense")
    for _ in range(2):
        page.keyboard.press("Control+Enter")
        expect(rewards(page)).to_have_count(3)
    press(page, "Patch data loader")
    expect(page.locator("#timeline b").last).to_have_text("Patch data loader")
    expect(rewards(page)).to_have_count(4)


def test_the_summary_says_why_a_run_is_not_repaired(page, server):
    start(page, server, "task_006", DETACHED)
    press(page, "Inspect gradients")
    expect(page.locator("#gradients .badge")).to_have_text(["missing"] * 4)
    press(page, "Fix model mode")
    diagnose(page, "code_bug")
    expect(page.locator("#summary")).to_contain_text("never run")


def test_the_token_leaves_the_address_and_the_page_goes_on_without_it(page, server):
    start(page, server, "task_003")
    expect(page.locator("#figures")).to_contain_text("Task 3")
    assert "sesame" in server.url and "sesame" not in page.url
    page.reload()
    press(page, "Inspect code")
    expect(rewards(page)).to_have_text(["+0.05"])
