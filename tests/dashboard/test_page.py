"""The page in headless Chromium."""

import re

import pytest

from cockpit.dashboard import prepared_run, write_report
from cockpit.diagnosis import Check, Finding
from tests.dashboard.network import Proxy, site_with
from tests.dashboard.reading import (
    card,
    drawn_losses,
    expect,
    expect_steps,
    figure,
    listing,
    open_view,
    rows_of,
)
from tests.dashboard.runs import Training, loss_at

pytestmark = pytest.mark.slow

MARKUP = '<img src=x onerror=alert(1)><a href="https://example.com">a</a>&amp;%{x}$x$</script><!--'


def test_a_live_run_grows_and_a_server_restart_is_survived(page, training, served):
    server = served(training.path)
    page.goto(server.url)
    expect(page.locator("#connection")).to_have_text("Live")
    expect_steps(page, 0, 39)
    training.train(20)
    expect_steps(page, 0, 59)
    assert drawn_losses(page) == (list(range(60)), pytest.approx([loss_at(s) for s in range(60)]))

    page.evaluate("window.wasNotReloaded = true")
    server.stop()
    expect(page.locator("#connection")).to_have_text("Reconnecting…")
    training.train(30)
    served(training.path, port=server.port, token=server.token)
    expect_steps(page, 0, 89)
    expect(page.locator("#connection")).to_have_text("Live")
    assert drawn_losses(page) == (list(range(90)), pytest.approx([loss_at(s) for s in range(90)]))
    assert page.evaluate("window.wasNotReloaded")

    page.keyboard.press("+")
    training.close()
    training.path.unlink()
    expect(page.locator("#notice")).to_contain_text("The log is gone")
    Training(training.path).train(30).close()
    expect_steps(page, 0, 29)
    expect(page.locator("#notice")).to_be_hidden()


def test_real_training_is_followed_to_its_fault(page, tmp_path, served):
    import torch

    from cockpit import Cockpit

    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.Tanh(), torch.nn.Linear(8, 1))
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    page.goto(served(tmp_path / "run").url)
    expect(page.locator("#notice")).to_contain_text("Waiting for the log")
    cockpit = Cockpit(model, tmp_path / "run", 1, quantities="economy", optimizer=optimizer)
    for step in range(15):
        inputs = torch.randn(16, 4)
        loss = torch.nn.functional.mse_loss(model(inputs), inputs[:, :1])
        with cockpit(step):
            loss.backward()
        optimizer.step()
    cockpit.close()
    expect_steps(page, 0, 14)
    expect(page.locator(".finding-title").first).to_have_text("zero_grad missing")
    expect(page.locator(".finding .fix")).to_contain_text("zero_grad")
    expect(page.locator(".finding .plot").first).to_have_attribute("aria-busy", "false")
    open_view(page, "Layers")
    assert figure(page, "layers:weight")["layout"]["yaxis"]["ticktext"] == ["0", "2"]


def test_zoom_is_linked_and_the_slider_moves_the_histograms(page, training, served):
    page.goto(served(training.train(1960).path).url + "#view=primary")
    expect_steps(page, 0, 1999)
    figure(page, "gauge:max_ev")
    box = card(page, "gauge:max_ev").locator(".surface").bounding_box()
    page.mouse.move(box["x"] + 0.5 * box["width"], box["y"] + 20)
    expect(page.locator("#tooltip")).to_contain_text("average")
    page.mouse.down()
    page.mouse.move(box["x"] + 0.6 * box["width"], box["y"] + 20)
    page.mouse.up()
    limits = figure(page, "gauge:max_ev")["layout"]["xaxis"]["range"]
    first, last = map(int, re.search(r"from=(\d+)&to=(\d+)", page.url).groups())
    assert limits == pytest.approx([first - 0.02 * (last - first), last + 0.02 * (last - first)])
    assert (first, last) == pytest.approx((1000, 1208), abs=8)
    expect(page.locator("#slider")).to_have_attribute("max", str(last - first))
    assert figure(page, "gauge:grad_norm")["layout"]["xaxis"]["range"] == limits
    assert drawn_losses(page)[0] == list(range(first - 1, last + 2))

    page.locator("#slider").focus()
    page.keyboard.press("Home")
    page.keyboard.press("ArrowRight")
    expect(card(page, "gauge:hist_1d").locator(".readout")).to_have_text(f"step {first + 1:,}")
    assert 10 ** max(figure(page, "gauge:hist_1d")["data"][0]["y"]) == pytest.approx(101 + first)
    page.reload()
    expect_steps(page, first, last)
    expect(card(page, "gauge:hist_2d").locator(".readout")).to_have_text(f"step {first + 1:,}")


def test_the_keyboard_reaches_views_axes_and_themes(page, training, served):
    page.goto(served(training.train(961).path, token="sesame").url)
    expect_steps(page, 0, 1000)
    assert "sesame" not in page.url
    page.keyboard.press("Tab")
    page.keyboard.press("ArrowRight")
    expect(page.get_by_role("tab", name="Instruments")).to_be_focused()
    for key, steps in (("+", (250, 750)), ("d", (450, 950)), ("d", (500, 1000)), ("0", (0, 1000))):
        page.keyboard.press(key)
        expect_steps(page, *steps)

    linear = figure(page, "gauge:max_ev")["data"][-1]["y"]
    card(page, "gauge:max_ev").get_by_label("Logarithmic values").press("Enter")
    assert [10**y for y in figure(page, "gauge:max_ev")["data"][-1]["y"]] == pytest.approx(linear)
    page.keyboard.press("x")
    expect(card(page, "gauge:max_ev").locator(".xtick text")).to_have_text(
        ["0", "1", "10", "100", "1,000"]
    )

    light = figure(page, "gauge:max_ev")["data"][-1]["line"]["color"]
    page.keyboard.press("t")
    expect(page.locator("html")).to_have_attribute("data-theme", "dark")
    assert figure(page, "gauge:max_ev")["data"][-1]["line"]["color"] != light
    page.keyboard.press("5")
    page.get_by_role("button", name="checkpoint · 101").press("Enter")
    expect(page.get_by_role("button", name="checkpoint · 101")).to_be_focused()
    expect(page.locator("tbody tr").first).to_contain_text("1000.pt")


def test_a_new_token_is_asked_for(browser, training, served):
    server = served(training.path, token="first")
    with browser.new_context() as context:  # Not `page`, which takes the refusal for an error.
        page = context.new_page()
        page.goto(server.url)
        expect_steps(page, 0, 39)
        server.stop()
        served(training.path, port=server.port, token="second")
        expect(page.locator("#connection")).to_have_text("Token needed")


def test_two_servers_keep_their_tokens_apart_and_out_of_sight(page, training, served):
    other = Training(training.path.with_name("b")).train(7)
    other.close()
    servers, addresses, requests = {39: served(training.path), 6: served(other.path)}, {}, []
    page.on("request", lambda request: requests.append(request))
    for last, server in servers.items():
        page.goto(server.url)
        expect_steps(page, 0, last)
        addresses[last] = page.url
        assert "token" not in page.url + page.evaluate("document.cookie")
        assert not [request.url for request in requests if "referer" in request.all_headers()]
        requests.clear()
    for last, address in addresses.items():
        page.goto(address)
        expect_steps(page, 0, last)


def test_a_notebook_of_another_site_shows_the_page(page, training, served, monkeypatch):
    monkeypatch.setattr("cockpit.display.notebook.running_kernel", object)
    server = served(training.path)
    with site_with(server._repr_html_()) as port:
        page.goto(f"http://localhost:{port}/")
        frame = page.frames[1]
        expect_steps(frame, 0, 39)
        training.train(5)
        expect_steps(frame, 0, 44)
        with frame.expect_navigation():
            frame.evaluate("location.reload()")
        expect_steps(frame, 0, 44)
    page.goto(frame.url)  # As "open the frame in a new tab" does.
    expect_steps(page, 0, 44)
    assert server.token not in page.url


def test_runs_of_a_folder_are_chosen_and_overlaid(page, training, served):
    page.goto(served(training.path.parent).url)
    expect_steps(page, 0, 39)
    Training(training.path.with_name("b")).train(70).close()
    expect(page.locator("#run-choice option")).to_have_text(["a", "b"])
    expect(page.locator("#run-choice")).to_have_value("a")
    open_view(page, "Compare")
    expect(page.locator(".pinned .key")).to_have_text(["b", "a"])
    traces = figure(page, "overlay:Mini-batch loss")["data"]
    assert sorted(trace["x"][-1] for trace in traces if "fill" not in trace) == [39, 69]
    assert sorted(max(trace["x"]) for trace in traces if "fill" in trace) == [39, 69]
    page.get_by_role("checkbox", name="a", exact=True).uncheck()
    expect(page.locator(".pinned .key")).to_have_text(["b"])
    page.locator("#run-choice").select_option("b")
    open_view(page, "Overview")
    expect_steps(page, 0, 69)


def test_the_report_works_offline(page, training, tmp_path):
    report = write_report(training.train(1560).path, tmp_path / "report.html")
    training.path.unlink()
    requests = []
    page.on("request", lambda request: requests.append(request.url))
    page.context.set_offline(True)
    page.goto(report.as_uri())
    expect(page.locator("#connection")).to_have_text("Report")
    expect_steps(page, 0, 1599)
    for view in ("Details", "Layers", "Events", "Instruments"):
        open_view(page, view)
        expect(page.locator(".plot .main-svg").first).to_be_visible()
    page.locator("#slider").press("Home")
    expect(card(page, "gauge:hist_1d").locator(".readout")).to_have_text("step 0")
    for _ in range(3):
        page.keyboard.press("+")
    expect_steps(page, 0, 200)
    expect(card(page, "gauge:mini_batch_loss").locator(".plot")).to_be_attached()
    steps, losses = drawn_losses(page)
    assert (steps[:201], losses[:201]) == (
        [*range(201)],
        pytest.approx([*map(loss_at, range(201))]),
    )
    assert [url for url in requests if not url.startswith("data:")] == [report.as_uri()]


@pytest.mark.parametrize("way", ["server", "report"])
def test_text_from_a_log_stays_text(page, tmp_path, served, monkeypatch, way):
    finding = Finding(MARKUP, "error", 3, MARKUP, MARKUP, {MARKUP: MARKUP}, f"`{MARKUP}`")
    monkeypatch.setattr(prepared_run, "diagnose", lambda log: [finding])
    check = Check(MARKUP, MARKUP, "failed", MARKUP, (MARKUP,))
    monkeypatch.setattr(prepared_run, "checklist", lambda log: [check])
    name = "<img src=x onerror=alert(1)>"
    run = Training(tmp_path / "runs" / name, layers=("<b>a</b>", "&lt;", "\ud800", MARKUP))
    run.train(5, **{MARKUP: 1.0, "__proto__": 2.0})
    run.append({"step": 2, "event": "<i>kind</i>", "data": {MARKUP: MARKUP}})
    run.append({"step": 2, "notes": {"cabs": {"skipped": MARKUP}}})
    run.close()
    is_live = way == "server"
    page.goto(
        served(run.path).url if is_live else write_report(run.path, tmp_path / "r.html").as_uri()
    )
    expect(page).to_have_title(f"{name} · Cockpit")
    expect(page.locator(".account > p").first).to_have_text(MARKUP)
    expect(page.locator(".account code")).to_have_text(MARKUP)
    page.keyboard.press("c")
    expect(page.locator(".checks tbody :is(th, p)")).to_have_text([MARKUP] * 3)
    for view in ("Overview", "Details", "Summary", "Events", "Layers"):
        open_view(page, view)
        expect(page.locator("#view")).to_contain_text(MARKUP)
        if view == "Events":
            expect(page.locator(".ytick text").last).to_have_text("<i>kind</i>")
        assert page.locator("#view :is(img, a, i, script)").count() == 0
    ticks = card(page, "layers:gradient").locator(".ytick text")
    expect(ticks).to_have_count(4)
    assert ticks.all_text_contents()[:2] == ["<b>a</b>", "&lt;"]
    surface = card(page, "layers:gradient").locator(".surface")
    surface.hover(position={"x": 50, "y": surface.bounding_box()["height"] - 5})
    expect(page.locator("#tooltip .name")).to_have_text(MARKUP)


def test_a_folder_that_comes_later_is_shown(page, tmp_path, served):
    page.goto(served(tmp_path / "runs").url + "#view=compare")
    expect(page.locator("#notice")).to_contain_text("Waiting for")
    Training(tmp_path / "runs" / "a").train(12).close()
    expect(page.locator(".pinned .key")).to_have_text(["a"])
    open_view(page, "Overview")
    expect_steps(page, 0, 11)
    page.reload()
    expect_steps(page, 0, 11)
    expect(page.locator("#run-choice option")).to_have_text(["a"])


def test_a_proxy_that_drops_or_swallows_the_connection_costs_no_step(page, training, served):
    server = served(training.path)
    page.clock.install()
    with Proxy(server.port) as proxy:
        page.goto(f"http://localhost:{proxy.port}/?token={server.token}#view=primary")
        expect_steps(page, 0, 39)
        proxy.drop()
        expect(page.locator("#connection")).to_have_text("Reconnecting…")
        training.train(10)
        expect_steps(page, 0, 39)
        proxy.is_down = False
        expect_steps(page, 0, 49)

        proxy.stall()
        training.train(10)
        for _ in range(2):  # One ping goes out, and has no answer by the next.
            page.clock.fast_forward(10_000)
        expect_steps(page, 0, 59)
        assert drawn_losses(page) == ([*range(60)], pytest.approx([*map(loss_at, range(60))]))


def test_back_returns_and_the_address_holds_the_log_toggles(page, training, served):
    def toggle():
        return card(page, "gauge:max_ev").get_by_label("Logarithmic values")

    page.goto(served(training.path.parent).url)
    expect_steps(page, 0, 39)
    open_view(page, "Instruments")
    expect(toggle()).to_have_attribute("aria-pressed", "false")
    toggle().click()
    page.keyboard.press("x")
    page.reload()
    expect(toggle()).to_have_attribute("aria-pressed", "true")
    expect(page.locator("#log-steps")).to_have_attribute("aria-pressed", "true")
    page.keyboard.press("x")
    page.keyboard.press("+")
    expect_steps(page, 10, 30)
    open_view(page, "Layers")
    for view, steps in (("primary", (10, 30)), ("primary", (0, 39)), ("overview", (0, 39))):
        page.go_back()
        expect(page.locator("#view")).to_have_attribute("data-view", view)
        expect_steps(page, *steps)
    page.go_forward()
    expect(toggle()).to_have_attribute("aria-pressed", "true")


def test_a_click_picks_a_step_and_a_double_click_only_unzooms(page, training, served):
    page.goto(served(training.path).url + "#view=primary&from=10&to=30")
    figure(page, "gauge:max_ev")
    surface = card(page, "gauge:max_ev").locator(".surface")
    surface.dblclick()
    expect_steps(page, 0, 39)
    assert "step=" not in page.url
    page.keyboard.press("+")
    expect_steps(page, 10, 30)
    figure(page, "gauge:max_ev")
    surface.click()
    expect(page.locator("#slider-step")).to_have_text("20")
    surface.dblclick(position={"x": 5, "y": 20})
    expect_steps(page, 0, 39)
    expect(page.locator("#slider-step")).to_have_text("20")


def test_zoom_and_slider_leave_steps_that_are_gone(page, training, served):
    server = served(training.train(60).path)
    page.goto(server.url + "#view=primary&from=50&to=90&step=80")
    expect(page.locator("#slider-step")).to_have_text("80")
    training.append({"step": 70, "resume": True})
    expect_steps(page, 50, 69)
    expect(page.locator("#latest")).to_have_attribute("aria-pressed", "true")
    training.append({"step": 20, "resume": True})
    expect_steps(page, 0, 19)
    page.goto("about:blank")
    page.goto(server.url + "#view=primary&from=50&to=90&step=80")  # As of a run before this one.
    expect_steps(page, 0, 19)
    assert page.url.endswith("#view=primary")


def test_a_zoomed_report_counts_the_events_on_display(page, training, tmp_path):
    page.goto(write_report(training.train(360).path, tmp_path / "r.html").as_uri() + "#view=events")
    expect(page.locator(".chips button")).to_have_text(["checkpoint · 40"])
    for first, last, count in ((100, 299, 20), (95, 131, 4)):
        page.evaluate(f"location.hash = 'view=events&from={first}&to={last}'")
        expect(page.locator(".chips button")).to_have_text([f"checkpoint · {count}"])
        assert len(rows_of(page, "events")) == count
        expect(page.locator("#view")).not_to_contain_text(re.compile("not shown|40 events"))


def test_marked_ones_of_150_tensors_are_named_sorted_and_filtered(page, tmp_path, served):
    layers = [f"blocks.{i}" for i in range(75)]
    sizes = [10 ** -(7 + i / 20) if i in (13, 14, 41, 62) else 1 + i % 7 for i in range(75)]
    run = Training(tmp_path / "deep", layers)
    run.train(5, grad_norm=[part * size for size in sizes for part in (0.6, 0.8)])
    page.goto(served(run.path).url + "#view=layers")
    ticks = figure(page, "layers:gradient")["layout"]["yaxis"]
    labels = dict(zip(ticks["tickvals"], ticks["ticktext"], strict=True))
    assert [labels[row] for row in (13, 41, 62)] == ["blocks.13 +1", "blocks.41", "blocks.62"]
    expect(card(page, "layers:gradient")).to_contain_text("blocks.13, blocks.14, blocks.41 and")

    listing(page, "layers").get_by_role("button", name="Latest ‖g‖").click()
    by_size = [layers[i] for i in sorted(range(75), key=sizes.__getitem__)]
    assert [row[0] for row in rows_of(page, "layers")] == by_size
    page.get_by_label("Filter layers").press_sequentially("vanishing .1")  # Keys of the page too.
    assert [row[0] for row in rows_of(page, "layers")] == ["blocks.14", "blocks.13"]
    run.train(5, grad_norm=[part * size for size in sizes for part in (0.6, 0.8)]).close()
    expect(listing(page, "layers")).to_contain_text("steps 0 to 9")
    expect(page.get_by_label("Filter layers")).to_be_focused()
    assert [row[0] for row in rows_of(page, "layers")] == ["blocks.14", "blocks.13"]
