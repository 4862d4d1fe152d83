"""The list of checks in headless Chromium."""

import pytest
import torch
import torch.nn.functional as F

from cockpit import Cockpit
from cockpit.dashboard import write_report
from cockpit.diagnosis import checklist
from tests.dashboard import programs
from tests.dashboard.reading import expect, expect_steps, open_view

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::cockpit.errors.CockpitWarning")]


def expect_checks(page, log):
    checks = checklist(log)
    rows = page.locator(".checks [data-status]:visible")
    expect(rows.locator("th")).to_have_text([check.name for check in checks])
    expect(rows.locator(".status")).to_contain_text([check.status for check in checks])
    expect(rows.locator("p")).to_have_text([check.saw.replace("`", "") for check in checks])
    for status in ("failed", "passed", "not possible"):
        count = sum(check.status == status for check in checks)
        expect(page.locator(".checks header")).to_contain_text(f"{count} {status}")


@pytest.mark.parametrize("diagnosis", [True, False])
def test_a_report_lists_the_checks_of_a_real_run_on_a_phone(page, tmp_path, diagnosis):
    model = programs.network()
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    cockpit = Cockpit(model, tmp_path / "run", optimizer=optimizer, diagnosis=diagnosis)
    for step in range(15):
        inputs, targets = programs.batch(step)
        with cockpit(step):
            F.cross_entropy(model(inputs), targets).backward()
        optimizer.step()
    cockpit.close()
    page.set_viewport_size({"width": 320, "height": 700})
    page.goto(write_report(tmp_path / "run", tmp_path / "r.html").as_uri())
    page.get_by_role("button", name="Show what each saw").click()
    expect_checks(page, tmp_path / "run")
    assert page.evaluate("document.documentElement.scrollWidth <= innerWidth")
    if diagnosis:
        head = page.locator(".finding-head", has_text="zero_grad missing")
        head.click()
        expect(head).to_have_attribute("aria-expanded", "false")
        page.get_by_role("button", name="Finding: zero_grad missing").press("Enter")
        expect(head).to_have_attribute("aria-expanded", "true")
        expect(head).to_be_focused()
        expect(head).to_be_in_viewport()


def test_the_reader_keeps_their_place_while_a_check_fails(page, training, served):
    page.goto(served(training.path).url)
    tile = page.get_by_role("button", name="The run makes progress")
    tile.press("Enter")
    expect(page.locator(".checks tbody:visible")).to_have_count(1)
    open_view(page, "Events")
    open_view(page, "Overview")
    expect(tile).to_have_attribute("aria-expanded", "true")
    page.keyboard.press("c")
    expect_checks(page, training.path)

    tile.focus()
    row = page.locator(".checks [data-status]").nth(12)
    row.evaluate("node => node.scrollIntoView()")
    top = row.bounding_box()["y"]
    training.train(5, mini_batch_loss=float("nan"))
    expect_steps(page, 0, 44)
    expect(page.locator(".finding-title")).to_have_text("NaN or Inf")
    expect_checks(page, training.path)
    expect(tile).to_contain_text("1 failed")
    expect(tile).to_be_focused()
    assert row.bounding_box()["y"] == pytest.approx(top, abs=1)
    page.keyboard.press("c")
    expect(page.locator(".checks table")).to_be_hidden()
