"""What differs between runs: settings, the step at which they part, quantities and layers."""

import json
import math

import numpy as np
import pytest
import torch
from torch import nn

from cockpit import Cockpit, read_log
from cockpit.cli import main
from cockpit.comparison import compare
from cockpit.dashboard.overlay import Overlaid, overlay_json, zoomed_overlay_json
from cockpit.instruments import Readings
from cockpit.log import LogWriter, header
from cockpit.quantities import UpdateRatio, UpdateSize
from tests.comparison.test_screen import assert_clean
from tests.comparison.trees import result, save

pytestmark = pytest.mark.filterwarnings("error")

STEPS = np.arange(1000)
CURVE = 2 / (1 + STEPS / 50) + 0.3
RECORDED = {"versions": {"torch": "2.9"}}


def noisy(curve, seed):
    return curve * np.random.default_rng(seed).lognormal(0, 0.1, len(curve))


def write(file, *records, **vitals):
    writer = LogWriter(file, header([]))
    columns = {key: list(map(float, values)) for key, values in vitals.items()}
    for record in ({"step": 0, "vitals": columns or {"loss": [1.0]}}, *records):
        writer.append(record)
    writer.close()
    return file


def settings(step=0, **values):
    return {"step": step, "settings": RECORDED | values}


def optimizer(*groups, kind="AdamW"):
    return [{"kind": kind, "groups": list(groups)}]


def differences(*paths):
    return compare(paths)[0].differences


def parting(tmp_path, reference, own):
    logs = write(tmp_path / "a", loss=reference), write(tmp_path / "b", loss=own)
    return differences(*logs).contrasts[0].parting


def train(file, decay, steps=range(60), seed=0, width=8, **options):
    """Returns the weight norms by layer before each step."""
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, width), nn.Linear(width, 1))
    groups = [{"params": model[0].parameters(), "weight_decay": decay}]
    adam = torch.optim.AdamW([*groups, {"params": model[2:].parameters()}], 0.01, weight_decay=0.1)
    cockpit, norms = Cockpit(model, file, **{"quantities": [], **options}), {}
    for step in steps:
        norms[step] = float(
            nn.utils.parameters_to_vector(model[0].parameters()).detach().double().norm()
        )
        adam.zero_grad()
        loss = (model(x := torch.randn(16, 4)) - x[:, :1]).square().mean()
        with cockpit(step):
            loss.backward()
        adam.step()
    cockpit.close()
    return norms


@pytest.fixture(scope="module")
def decays(tmp_path_factory):
    folder = tmp_path_factory.mktemp("decays")
    return folder, train(folder / "a", 0.1), train(folder / "b", 10)


def test_a_weight_decay_of_10_against_a_tenth(decays, capsys):
    folder, good, bad = decays
    found = differences(folder / "a", folder / "b")
    assert found.settings == {"weight_decay, group 0": ["0.1", "10"]}
    (contrast,) = found.contrasts
    assert contrast.parting.step == 1
    gap = contrast.weights[0]
    step = gap.steps[1]
    assert (gap.title, step > 45) == ("Weight norm of layer 0", True)
    assert [gap.reference, gap.value] == pytest.approx([good[step], bad[step]], rel=1e-5)
    inspected = [
        [
            step
            for step, row in read_log(folder / name).observations.items()
            if "weight_norms" in row
        ]
        for name in "ab"
    ]
    assert inspected[0] == inspected[1]
    assert main(["compare", str(folder / "a"), str(folder / "b"), "--no-plot"]) == 0
    printed = " ".join(capsys.readouterr().out.split())
    assert "weight_decay, group 0 0.1 10" in printed and "They part at step 1:" in printed
    assert f"Weight norm of layer 0 {good[step]:.3g} {bad[step]:.3g}" in printed


def test_the_picture_and_the_page_have_the_same_tables_and_layers(decays):
    (comparison,) = compare(decays[0])
    screen = comparison.screen()
    texts = assert_clean(screen)
    assert {"weight_decay, group 0", "Weight norm of layer 0", "first difference"} <= set(texts)
    shown = [Overlaid(i, s, (Readings(s.runs[0].log),)) for i, s in enumerate(comparison.shown)]
    sheet = overlay_json(shown, (), False)
    rows = [[list(row) for row in table.rows] for table in screen.tables]
    assert [table["rows"] for table in sheet["differences"]] == rows
    zoomed = zoomed_overlay_json(shown, (2, 6), False)["overlay:Weight norm of layer 0"]
    assert max(zoomed["charts"][0]["marks"][0]["x"]) == 7


def test_weight_norms_without_diagnosis_and_at_other_steps(decays, tmp_path):
    folder, good, _ = decays
    options = {"diagnosis": False, "track_interval": 17, "quantities": [UpdateSize, UpdateRatio]}
    bad = train(tmp_path / "c", 10, **options)
    gap = differences(folder / "a", tmp_path / "c").contrasts[0].weights[0]
    assert gap.steps == (51, 51) and gap.value == pytest.approx(bad[51], rel=1e-5)
    assert gap.reference == pytest.approx(good[51], rel=0.01)


def test_another_model_of_another_length(decays, tmp_path):
    train(tmp_path / "c", 10, range(30), seed=1, width=3)
    found = differences(decays[0] / "a", tmp_path / "c")
    assert found.settings["trainable"] == ["121", "71"]
    assert found.settings["last step"] == ["59", "29"]
    (contrast,) = found.contrasts
    assert contrast.unlike_layers == ["2", "3"] and not contrast.parting.starts_alike
    assert [(gap.title, gap.steps[1] < 30) for gap in contrast.weights] == [
        ("Weight norm of layer 0", True)
    ]


def test_one_seed_parts_at_the_exact_step(tmp_path):
    own = (reference := noisy(CURVE, 0)).copy()
    own[417] = np.nextafter(own[417], 9)
    own[600:] *= 2
    found = parting(tmp_path, reference, own)
    first = found.first_difference
    assert (found.step, first.same_until, first.visible_from) == (417, 416, 600)
    assert found.separation[1:] == (600, None, True)


def test_identical_runs_of_different_lengths_do_not_part(tmp_path):
    found = parting(tmp_path, noisy(CURVE, 0), noisy(CURVE, 0)[:300])
    assert (found.is_identical, found.step, found.shared) == (True, None, (0, 299))


@pytest.mark.parametrize("seed", range(1, 6))
def test_noise_and_a_slight_delay_are_no_parting(tmp_path, seed):
    later = np.interp(STEPS / 1.25, STEPS, CURVE)
    found = parting(tmp_path, *[noisy(CURVE, 0), noisy(later, seed)][:: (-1) ** seed])
    assert (found.step, found.can_tell) == (None, True)


@pytest.mark.parametrize("change", [np.negative, np.positive, lambda x: x - 0.6, lambda x: 1e6 * x])
def test_other_seeds_part_where_the_change_is_whatever_the_scale(tmp_path, change):
    own = noisy(CURVE * np.where(STEPS < 613, 1, 1.8), 1)
    found = parting(tmp_path, change(noisy(CURVE, 0)), change(own))
    assert abs(found.step - 613) <= 2 and found.separation.until is None
    assert found.separation.is_higher == (change is not np.negative)


def test_runs_that_meet_again(tmp_path):
    own = noisy(CURVE * np.where((STEPS >= 400) & (STEPS < 600), 3, 1), 1)
    apart = parting(tmp_path, noisy(CURVE, 0), own).separation
    assert apart.step == 400 and 590 <= apart.until <= 700


def test_a_diverged_run_a_short_one_and_one_that_comes_later(tmp_path):
    write(tmp_path / "a", loss=noisy(CURVE, 0))
    write(tmp_path / "b", loss=np.where(STEPS < 200, noisy(CURVE, 1), math.nan))
    write(tmp_path / "c", loss=noisy(CURVE, 2)[:9])
    write(tmp_path / "d", {"step": 2000, "vitals": {"loss": [1.0]}}, grad_norm=[1])
    text = str(compare(tmp_path)[0])
    steps = {c.label: c.parting.step for c in differences(tmp_path).contrasts}
    assert steps == {"b": 200, "c": None, "d": None}
    assert "not finite from step 200" in text and "too few steps" in text and "no loss at" in text


def test_a_schedule_that_parts(tmp_path):
    for name, late in (("a", 0.1), ("b", 0.01)):
        write(tmp_path / name, loss=CURVE, learning_rate=np.where(STEPS < 70, 0.1, late))
    assert "The learning rate differs from step 70: 0.01 against 0.1." in str(compare(tmp_path)[0])


def test_a_gap_must_exceed_the_spread_of_the_seeds(tmp_path):
    levels = {"a": (1, 9), "b": (2, 3), "c": (40, 60)}
    for name, seeds in levels.items():
        for seed, level in enumerate(seeds):
            write(tmp_path / f"{name}_seed{seed}", loss=CURVE, grad_norm=np.full(1000, level))
    b, c = differences(tmp_path).contrasts
    assert b.quantities == []
    assert [(g.title, g.factor) for g in c.quantities] == [("Gradient norm", pytest.approx(10))]
    assert differences(tmp_path / "c_seed0", tmp_path / "c_seed1").labels == ["seed 0", "seed 1"]


def test_quantities_rank_by_their_factor_and_name_their_steps(tmp_path):
    for name, trace, top, alpha in (("a", 1, 1, -0.9), ("b", 30, 0.2, 0.1)):
        values = {"trace": [trace], "max_ev": top, "alpha": alpha, "cabs": 5}
        notes = {"trace": {"method": ["estimate"]}}
        rows = [{"step": s, "values": values, "notes": notes} for s in (0, 100, 400)]
        write(tmp_path / name, *rows, loss=CURVE)
    assert differences(tmp_path).tables[2].rows == (
        ("Hessian trace (few values)", "~1", "~30", "30", "400"),
        ("Top eigenvalue (few values)", "1", "0.2", "0.2", "400"),
        ("Alpha (few values)", "-0.9", "0.1", "-", "400"),
    )


def test_settings_by_name_with_their_changes(tmp_path):
    adam = {"lr": 0.001, "eps": 1e-8, "betas": [0.9, 0.999]}
    own = {"data": {"crop": 224}, "lr": "high"}
    write(
        tmp_path / "a", settings(optimizers=optimizer(adam), batch_size=32, clipping=1.0, own=own)
    )
    write(
        tmp_path / "b",
        settings(optimizers=optimizer(adam | {"lr": 0.0010001}), batch_size=32, clipping=None),
        *(settings(40, batch_size=5), settings(41, batch_size=32), settings(90, batch_size=64)),
    )
    sgd = optimizer({"lr": 1, "momentum": 0.9}, kind="SGD")
    write(tmp_path / "c", settings(optimizers=sgd, clipping=1, versions={"torch": "2.10"}))
    assert differences(tmp_path).settings == {
        "optimizer": ["AdamW", "AdamW", "SGD"],
        "lr": ["0.001", "0.0010001", "1"],
        "batch_size": ["32", "32, 64 from step 90", "?"],
        "clipping": ["1", "none", "1"],
        "data.crop": ["224", "-", "-"],
        "lr (own)": ["high", "-", "-"],
        "torch version": ["2.9", "2.9", "2.10"],
    }


def test_the_spelling_of_json_is_no_difference(tmp_path):
    write(tmp_path / "a", settings(input_shape=[4], own={"stages": [{"a": 1, "b": 2}]}))
    write(tmp_path / "b", settings(input_shape=[4.0], own={"stages": [{"b": 2.0, "a": 1}]}))
    assert differences(tmp_path).settings == {}


def test_what_an_older_log_does_not_know_is_no_difference(tmp_path):
    write(tmp_path / "a", settings(clipping=1.0, batch_size=8))
    write(tmp_path / "old", {"step": 0, "observations": {"inputs": {"rows": 16}}})
    found = differences(tmp_path)
    assert (found.settings, found.older) == ({"batch_size": ["8", "16"]}, ["old"])


def test_result_files_join_their_logs(tmp_path):
    for lr in range(1, 9):
        save(tmp_path, result(lr=lr, valid=lr / 10), log={0: {"mini_batch_loss": lr}})
    table = differences(tmp_path).tables[0]
    assert (table.columns, table.rows[0]) == (("Run", "lr"), ("SGD lr=8", "8"))


@pytest.mark.parametrize(
    "odd", [None, 3, "NaN", [], {}, [[1]], [{"groups": [{"lr": {}}, 4, {"parameters": "x"}]}]]
)
def test_settings_of_any_form_are_read(tmp_path, odd):
    keys = ("optimizers", "own", "versions", "batch_size")
    seen = {
        "schedule": {"schedulers": odd},
        "tensors": {"shapes": odd, "dtypes": odd},
        "inputs": odd,
    }
    write(tmp_path / "a", settings(batch_size=8, optimizers=optimizer({"lr": 1}, {"lr": 2})))
    write(tmp_path / "b", {"step": 0, "settings": dict.fromkeys(keys, odd)})
    write(tmp_path / "c", {"step": 0, "observations": seen})
    assert "batch_size" in differences(tmp_path).settings and str(compare(tmp_path)[0])


def test_settings_that_are_no_object_name_their_line(tmp_path):
    (tmp_path / "a.json").write_text(json.dumps([header([]), {"step": 0, "settings": [1]}]))
    with pytest.raises(ValueError, match='line 1: "settings" must be an object, not a list'):
        compare(tmp_path / "a.json")


def test_long_and_odd_names_stay_text_on_the_page(tmp_path):
    for name in "abc":
        own = {f"$\\frac{{{name}\x1b[31m": "<b>" + name * 300, "list": [name] * 99}
        write(tmp_path / (name * 90), settings(own=own), loss=noisy(CURVE, ord(name)))
    (comparison,) = compare(tmp_path)
    assert "\x1b" not in str(comparison)
    assert "Settings that differ" in assert_clean(comparison.screen())
