"""What the page shows, as the browser has it."""

import pytest

expect = pytest.importorskip("playwright.sync_api").expect


def card(page, name):
    return page.locator(f'.row [data-name="{name}"]')


def figure(page, name):
    """The traces and the layout that Plotly has drawn in an instrument's last chart."""
    plot = card(page, name).locator(".plot").last
    plot.scroll_into_view_if_needed()
    expect(plot).to_have_attribute("aria-busy", "false")
    return plot.locator(".figure").evaluate("({data, layout}) => ({data, layout})")


def drawn_losses(page):
    drawn = figure(page, "gauge:mini_batch_loss")
    dots = next(trace for trace in drawn["data"] if trace["mode"] == "markers")
    is_log = card(page, "gauge:mini_batch_loss").get_by_text("log", exact=True)
    power = is_log.get_attribute("aria-pressed") == "true"
    return dots["x"], [10**y if power else y for y in dots["y"]]


def expect_steps(page, first, last):
    expect(page.locator("#window")).to_contain_text(f"Steps {first:,} to {last:,}")


def open_view(page, name):
    page.get_by_role("tab", name=name).click()
    expect(page.locator("#view")).to_have_attribute("aria-busy", "false")


def listing(page, name):
    return page.locator(f'[data-listing="{name}"]')


def rows_of(page, name):
    """The text of each cell of a table."""
    rows = listing(page, name).locator("tbody tr")
    expect(rows.first).to_be_visible()
    return rows.evaluate_all("rows => rows.map(row => [...row.cells].map(c => c.textContent))")


def fact(page, label):
    return page.locator(".facts > div", has=page.get_by_text(label, exact=True)).locator("dd")
