"""Spikes, advice and attention logits in the panel."""

import numpy as np
import pytest

from cockpit import advise
from cockpit.display.figure import draw_screen
from cockpit.instruments import Heatmap, Readings, Rule, prepare_frames, prepare_screen
from tests.plotting.runs import full_run, spiky_run, with_attention


def panels(log, screen="primary", **options):
    return {panel.title: panel for panel in prepare_screen(screen, Readings(log, **options)).panels}


def spikes_on(panel):
    marks = (m for m in panel.charts[0].marks if m.label.startswith("spike"))
    return {mark.label: list(zip(mark.x, mark.y, strict=True)) for mark in marks}


def test_every_spike_of_a_long_run_is_on_the_curve_by_its_cause():
    causes = {7001: "data", 7002: "data", 7003: "optimizer", 15000: "unknown", 16000: ["odd"]}
    log = spiky_run(20_000, causes)
    for title, vital in (("Loss", "loss"), ("Gradient norm", "grad_norm")):
        values = log.vitals[vital][1]
        assert spikes_on(panels(log)[title]) == {
            "spike: data": [(7001, values[7001]), (7002, values[7002])],
            "spike: optimizer": [(7003, values[7003])],
            "spike: unknown": [(15000, values[15000]), (16000, values[16000])],
        }
    assert list(spikes_on(panels(log, discard=8000)["Loss"])) == ["spike: unknown"]


def test_a_frame_shows_neither_spikes_nor_advice_that_are_yet_to_come():
    run = Readings(spiky_run(300, {100: "data", 200: "optimizer"}))
    early, last = prepare_frames("primary", run, [run.until(150), run.until(299)])
    loss = next(panel for panel in early.panels if panel.title == "Loss")
    assert list(spikes_on(loss)) == ["spike: data"]
    assert [each.is_shown for each in (*early.advice, *last.advice)] == [False, False, True, True]
    assert [each.why for each in last.advice] == [own["why"] for own in advise(run.log).values()]


def test_the_page_gives_the_factor_and_the_reason_as_text(monkeypatch):
    advice = {
        "learning_rate": {"verdict": "lower", "factor": 0.25, "why": "$x^2$ is\n<b>high</b>."},
        "batch_size": {"verdict": "raise", "factor": 2.0, "why": "It is noisy."},
    }
    monkeypatch.setattr("cockpit.instruments.advice.advise", lambda log: advice)
    figure = draw_screen(prepare_screen("primary", Readings(spiky_run(30, {}))))
    assert {
        "Advice on the learning rate: divide by 4",
        "$x^2$ is <b>high</b>.",
        "Advice on the batch size: multiply by 2",
        "It is noisy.",
    } <= {text.get_text() for text in figure.texts}


def test_advice_that_fails_costs_no_instrument(monkeypatch):
    monkeypatch.setattr("cockpit.instruments.advice.advise", lambda log: 1 / 0)
    screen = prepare_screen("primary", Readings(spiky_run(30, {})))
    assert [each.verdict for each in screen.advice] == ["unknown", "unknown"]
    assert "ZeroDivisionError" in screen.advice[0].why


def test_a_model_without_attention_hears_nothing_of_it():
    for name in ("primary", "secondary"):
        screen = prepare_screen(name, Readings(full_run(3)))
        texts = [*screen.footnotes, *(panel.title for panel in screen.panels)]
        assert not any("attention" in text.lower() for text in texts)


@pytest.mark.parametrize("layers", [3, 12])
def test_the_largest_logit_names_its_layer(layers):
    log = with_attention(spiky_run(300, {}), layers, last=2e4)
    largest = panels(log)["Largest attention logit"]
    assert largest.readout == "20,000 in blocks.1.attention"
    rule, line, *_ = largest.charts[0].marks
    assert (type(rule), rule.y) == (Rule, 1000)
    np.testing.assert_allclose(line.y, [max(v.values()) for v in log.series("attention_logits")[1]])
    (chart,) = panels(log, "secondary")["Attention logits"].charts
    assert isinstance(chart.marks[0], Heatmap) == (layers == 12)
    assert len(chart.y.names or {mark.label for mark in chart.marks[1:]} - {""}) == layers
