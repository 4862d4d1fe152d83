"""What the page is sent, against the screens that matplotlib draws and against known numbers."""

import json
import math
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from cockpit.comparison import compare
from cockpit.dashboard import prepared_run
from cockpit.dashboard.captions import OWN
from cockpit.dashboard.overlay import overlay_json
from cockpit.dashboard.prepared_run import PreparedRun
from cockpit.dashboard.wire import VIEWS, difference, dumps
from cockpit.diagnosis import Finding
from cockpit.instruments import Line, Readings, prepare_screen
from cockpit.instruments.screens import long_remarks
from cockpit.log import Log, read_log
from tests.dashboard.runs import Training, client_of, log_of, loss_at, overlaid, patched
from tests.plotting.runs import TOO_DEAR, budgeted_run

OLDER_LOGS = sorted(Path(__file__).parents[3].glob("shared/logs/*.json.gz"))
LOSS = "gauge:mini_batch_loss"


def sent(data):
    return json.loads(dumps(data))


def assert_same_as_matplotlib(log):
    prepared = PreparedRun(log)
    for name in ("primary", "secondary"):
        sheet, screen = sent(prepared.view(name, False)), prepare_screen(name, prepared.readings())
        names = [name for row in sheet["rows"] for name in row["panels"]]
        # A card has room for its remarks.
        assert (*sheet["footnotes"], *long_remarks(screen.panels)) == screen.footnotes
        for panel, expected in zip(map(sheet["panels"].get, names), screen.panels, strict=True):
            texts = expected.title, expected.readout, expected.message, list(expected.remarks)
            assert tuple(map(panel.get, ("title", "readout", "message", "remarks"))) == texts
            for chart, drawn in zip(panel["charts"], expected.charts, strict=True):
                assert (chart["y"]["scale"], *chart["y"]["limits"]) == (
                    drawn.y.scale,
                    *drawn.y.limits,
                )
                # Matplotlib's first marks are the upright lines of the milestones.
                marks = drawn.marks[len(drawn.marks) - len(chart["marks"]) :]
                assert len(marks) == len(drawn.marks) or chart["milestones"]
                for mark, original in zip(chart["marks"], marks, strict=True):
                    for field, value in vars(original).items():
                        received = mark[field]
                        if isinstance(value, np.ndarray):
                            received = np.array(received, dtype=float).reshape(value.shape)
                        np.testing.assert_array_equal(received, value)


@pytest.mark.parametrize("steps", [1, 30, 900])
def test_both_screens_hold_the_numbers_that_matplotlib_draws(steps):
    def odd_values(step):
        broken = {"max_ev": math.nan, "grad_norm": [math.inf] * 8, "noise_scale": -1.0}
        return {"mine": step**2, **(broken if step == 20 else {})}

    assert_same_as_matplotlib(log_of(range(steps), odd_values))


@pytest.mark.slow
@pytest.mark.parametrize("path", OLDER_LOGS, ids=lambda path: path.name)
def test_older_logs_too(path):
    log = read_log(path)
    assert_same_as_matplotlib(log)
    panels = [
        p for view in VIEWS[:-1] for p in PreparedRun(log).view(view, False)["panels"].values()
    ]
    assert not [panel["message"] for panel in panels if "Failed" in panel["message"]]


def test_every_built_in_instrument_has_its_own_sentence():
    keys = ["mean_gsnr", "cabs", "early_stopping", "batch_sharpness", "stability", "tic_diag"]
    values = dict.fromkeys(keys, 1.0) | {"top_samples": {}, "spectrum": {}, "params": [[1.0]]}
    values |= {key: [1.0] * 8 for key in ("update_ratio", "trace")}
    values |= {"activations": {"fc": dict.fromkeys(["mean", "std", "dead", "saturated"], 0.5)}}
    prepared = PreparedRun(
        log_of(range(2), lambda _: values | {"param_0_hist_2d": [[1]], "mine": 1})
    )
    panels = {n: p for view in VIEWS[:-1] for n, p in prepared.view(view, False)["panels"].items()}
    assert len(panels) == 33
    assert [name for name, panel in panels.items() if panel["caption"] == OWN] == ["gauge:mine"]


def test_spikes_survive_thinning_and_zooming_brings_back_every_step():
    spikes = {1234: {"mini_batch_loss": 500.0}, 2345: {"mini_batch_loss": 1e-4}}
    prepared = PreparedRun(log_of(range(4000), lambda step: spikes.get(step, {})))
    (chart,) = prepared.view("primary", False)["panels"][LOSS]["charts"]
    band = next(mark for mark in chart["marks"] if mark["kind"] == "band")
    assert (max(band["high"]), min(band["low"])) == (500.0, 1e-4)
    assert len(band["x"]) <= 250

    zoomed = prepared.zoomed("primary", (1231, 1239), False)
    marks = zoomed["panels"][LOSS]["charts"][0]["marks"]
    lines = {mark["label"]: mark for mark in marks if mark["kind"] == "line"}
    assert lines["mini-batch"]["y"] == [
        500.0 if s == 1234 else loss_at(s) for s in range(1230, 1241)
    ]
    assert lines["validation"]["x"] == [1230, 1240], "a sparse line still crosses the window"
    assert 1234 in zoomed["stops"]


def test_the_slider_shows_the_histograms_of_its_step():
    prepared = PreparedRun(log_of(range(0, 3000, 3)), most_stops=100)
    stops = prepared.view("primary", False)["stops"]
    assert (stops[0], stops[-1]) == (0, 2997) and 50 <= len(stops) <= 101
    panels = prepared.moment("primary", 301)
    assert panels["gauge:hist_1d"]["readout"] == "step 300"
    assert panels["gauge:hist_1d"]["charts"][0]["marks"][0]["heights"] == [1, 400, 50, 2]
    assert panels["gauge:hist_2d"]["charts"][0]["marks"][0]["values"][1] == [None, 310, 9, None]


def test_a_finding_leads_to_the_instruments_that_have_data(monkeypatch):
    symptom = Finding("non_finite", "error", message="NaN").as_dict()
    findings = [
        Finding(
            "dead_units", "warning", 7, "fc2", evidence={"dead_share": 0.9, "symptoms": [symptom]}
        ),
        Finding("my_rule", "info", evidence={"keys": ["absent", "max_ev"]}),
    ]
    monkeypatch.setattr(prepared_run, "diagnose", lambda log: findings)
    prepared = PreparedRun(log_of(range(20)))
    dead, mine = prepared.head["findings"]
    assert dead["instruments"] == ["layers:gradient", LOSS]
    assert (dead["evidence"], dead["symptoms"]) == (
        [["dead share", "0.9", ""]],
        [["non_finite", "NaN", ""]],
    )
    assert mine["instruments"] == ["gauge:max_ev", LOSS]
    panels = prepared.view("overview", False)["panels"]
    assert "gauge:max_ev" in panels
    milestones = {kind["label"]: kind["steps"] for kind in panels[LOSS]["charts"][0]["milestones"]}
    assert milestones == {"checkpoint": [0, 10], "dead_units": [7]}


def test_a_failing_diagnosis_is_said_and_costs_no_instrument(monkeypatch):
    monkeypatch.setattr(prepared_run, "diagnose", lambda log: 1 / 0)
    prepared = PreparedRun(log_of(range(20)))
    assert "ZeroDivisionError" in prepared.head["remark"]
    assert prepared.view("overview", False)["panels"][LOSS]["charts"]


def test_the_summary_has_the_figures_of_the_run():
    prepared = PreparedRun(log_of(range(41)))
    facts = {label: rest for label, *rest in prepared.head["facts"]}
    assert facts["Validation accuracy"] == ["97.6%", "highest 97.6% at 40"]
    assert facts["Duration"] == ["10 s", "4 steps a second"]
    assert facts["Parameters"] == ["32", "in 8 tensors"]
    rows = {row[0]: row[1:] for row in prepared.view("summary", False)["tables"][1]["rows"]}
    assert rows["d2init"] == ["41", "0", "1.131", "0", "1.131", "norm over all tensors"]


def test_the_step_is_the_last_with_any_record_and_a_pause_takes_no_time():
    log = log_of(range(21))
    log.add({"step": 21, "resume": True})
    for step in range(21, 42):
        log.add({"step": step, "values": {"time": 86_400 + step / 4}})
    log.add({"step": 42, "vitals": {"loss": [1.0] * 8}})
    log.add({"step": 55, "event": "training_loss", "data": {"loss": 1.0, "batches": 6}})
    facts = {label: rest for label, *rest in PreparedRun(log).head["facts"]}
    assert facts["Step"][0] == "55"
    assert facts["Duration"] == ["10 s", "4 steps a second, to step 41, without pauses"]


def test_a_lone_event_outlives_thinning():
    log = log_of(range(5))
    for step in [*range(5000), 90_000]:
        log.add({"step": step, "event": "training_loss", "data": {"loss": 1.0}})
    prepared = PreparedRun(log)
    sheet = prepared.view("events", False)
    (chart,) = sheet["panels"]["events:timeline"]["charts"]
    steps = chart["marks"][chart["y"]["names"].index("training loss")]["x"]
    assert len(steps) < 300 and steps[-1] == 90_000 < chart["x"]["limits"][1]
    assert sheet["events"]["counts"] == [["checkpoint", 1], ["training loss", 5001]]
    early = prepared.zoomed("events", (10, 12), False)["events"]["rows"]
    assert [row["step"] for row in early.values()] == [10, 11, 12]


VALUES = st.recursive(
    st.none() | st.booleans() | st.floats() | st.integers(-9, 9) | st.text(max_size=3),
    lambda inner: (
        st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=2), inner, max_size=3)
    ),
    max_leaves=6,
)
KEYS = ["valid_loss", "valid_accuracy", "learning_rate", "epoch_count", "time", "grad_norm", "mine"]


@settings(max_examples=40, deadline=None, derandomize=True, database=None)
@given(st.lists(st.tuples(st.integers(-2, 5), st.sampled_from(KEYS), VALUES), max_size=6))
def test_any_metrics_and_events_give_every_view(entries):
    log = Log()
    for step, key, value in entries:
        log.add({"step": step, "metrics": {key: value}})
        log.add({"step": step, "event": "evaluation", "data": {"phase": value, "epoch": value}})
    prepared = PreparedRun(log)
    for view in VIEWS[:-1]:
        parts = prepared.head, prepared.view(view, True), prepared.zoomed(view, (1, 3), False)
        assert "Failed with" not in dumps([*parts, prepared.moment(view, 1)])


@settings(max_examples=150, deadline=None, derandomize=True, database=None)
@given(st.data())
def test_a_patch_turns_the_old_state_into_the_new(data):
    states = st.recursive(
        st.none() | st.integers(2, 3),
        lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from("ab"), inner),
        max_leaves=8,
    )
    old, new = data.draw(states), data.draw(states)
    patch = difference(old, new)
    assert (old if patch is None else patched(old, sent(patch))) == new


def test_growth_sends_a_small_change_that_gives_the_whole_state(training, served):
    server = served(training.train(360).path)
    with client_of(server) as client:
        client.watch(view="primary").until_step(399)
        first, client.received = client.received, 0
        training.train(1)
        whole = sent(PreparedRun(read_log(training.path)).view("primary", False))
        state = client.until(lambda state: state["sheet"] == whole)
        assert client.received < first / 5
        assert state["status"]["is_growing"]


def test_runs_are_overlaid_as_cockpit_compare_draws_them(training, served):
    other = Training(training.path.with_name("b")).train(30, max_ev=2.0)
    other.close()
    with client_of(served(training.path.parent)) as client:
        client.watch(run="a", view="compare", compared=["a", "b"])
        sheet = client.until(lambda state: "sheet" in state)["sheet"]
    screen = compare([training.path, other.path])[0].screen()
    assert [key["label"] for key in sheet["legend"]] == ["a", "b"]
    assert [p["title"] for p in sheet["panels"].values()] == [p.title for p in screen.panels]
    for panel, drawn in zip(sheet["panels"].values(), screen.panels, strict=True):
        lines = [m["y"] for m in panel["charts"][0]["marks"] if m["kind"] == "line"]
        expected = [m.y.tolist() for m in drawn.charts[0].marks if isinstance(m, Line)]
        assert sorted(lines) == sorted(expected)
        assert panel["caption"] != OWN


@pytest.mark.filterwarnings("error")
def test_a_budgeted_run_is_shown_with_its_ages_bounds_and_reasons():
    log = budgeted_run()
    assert_same_as_matplotlib(log)
    run = PreparedRun(log)
    views = {view: sent(run.view(view, False)) for view in VIEWS[:-1]}
    messages = {p["message"] for view in views.values() for p in view["panels"].values()}
    assert {m for m in messages if m.startswith(("Skipped", "Failed"))} == {f"Skipped: {TOO_DEAR}"}
    tiles = {label: remark for label, _, remark in run.head["facts"]}
    assert tiles["Validation loss"].startswith("as of step 0;")
    assert "as of" not in tiles["Mini-batch loss"]
    notes = {row[0]: row[-1] for row in views["summary"]["tables"][1]["rows"]}
    assert notes["trace"] == "sum over all tensors; last as of step 910; estimate"
    assert notes["tic_diag"] == f"last as of step 62; postponed: {TOO_DEAR}"


@pytest.mark.filterwarnings("error")
def test_compared_runs_show_few_values_and_bounds_as_points():
    few = Log()
    few.add({"step": 4, "values": {"alpha": 0.25}})
    runs = overlaid(few=Readings(few), many=Readings(budgeted_run()))
    panels = sent(overlay_json(runs, (), False))["panels"]
    alpha = panels["overlay:Alpha"]["charts"][0]["marks"]
    assert [mark["kind"] for mark in alpha] == ["points", "points", "line", "points"]
    assert alpha[0]["x"] == [0.25]
    noise = panels["overlay:Noise scale"]
    assert ([key["label"] for key in noise["legend"]], noise["charts"][0]["flags"]) == (
        ["at least"],
        [],
    )
    lines = [mark for mark in noise["charts"][0]["marks"] if mark["kind"] == "line"]
    finite = [
        step
        for step, row in budgeted_run().steps.items()
        if row.get("noise_scale", math.inf) < math.inf
    ]
    assert [step for line in lines for step in line["x"]] == finite
    assert panels["overlay:Gradient elements"]["readout"] == "step 958"
