import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, Dataset, Subset

from cockpit.checks.preflight import (
    check_data_leakage,
    check_missing_values,
    check_scaling,
    check_target_leakage,
)
from tests.preflight.programs import Apply, alarms, batches, digits, loader, mlp, table, tokens

NAMES = ["age", "height", "income", "score"]


def seen(result):
    return [(finding.code, finding.severity, finding.where) for finding in result.findings]


def test_each_column_outside_the_band_is_named_and_a_far_one_warns():
    x, y = table()
    x = x * torch.tensor([1, 2.1, 3e4, 0.51]) + torch.tensor([0.11, 0, 5e4, 0.09])
    result = check_scaling(loader(x, y), NAMES)
    assert seen(result) == [
        ("input_scale", "warning", "income"),
        ("input_scale", "info", "age"),
        ("input_scale", "info", "height"),
    ]
    column, evidence = x[:, 2].numpy().astype(np.float64), result.findings[0].evidence
    assert evidence["mean"] == pytest.approx(column.mean(), rel=1e-12)
    assert evidence["std"] == pytest.approx(column.std(ddof=1), rel=1e-12)


@pytest.mark.parametrize(
    "inputs",
    [
        lambda: torch.rand(256, 3, 8, 8),
        lambda: torch.rand(256, 784) * (torch.rand(784) > 0.3),
        lambda: torch.randint(50_000, (256, 16)),
        lambda: F.one_hot(torch.randint(5, (256,))).float(),
        lambda: torch.rand(256, 2000) * (torch.rand(256, 2000) < 1e-4),
        lambda: digits()[0][:256],
    ],
    ids=["pixels", "flat pixels", "token ids", "one-hot", "sparse", "standard pixels"],
)
def test_usual_inputs_get_no_remark(inputs):
    result = check_scaling(batches(inputs(), torch.randint(1000, (256,))))
    assert result.findings == [] and result.ok


@pytest.mark.parametrize("shape", [(3, 8, 8), (192,)])
@pytest.mark.parametrize(("factor", "hint"), [(1.0, "divided by 255."), (255**-2, "twice")])
def test_pixels_off_scale_get_one_warning(shape, factor, hint):
    result = check_scaling(batches(factor * torch.randint(256, (256, *shape)), table()[1]))
    assert seen(result) == [("input_scale", "warning", "input")]
    assert hint in result.findings[0].fix


def test_features_of_a_sequence_and_of_a_dict_are_named():
    x = torch.randn(64, 30, 4) * torch.tensor([1, 1, 500, 1])
    data = [{"series": x, "labels": 1e4 * table(64)[1]}]
    assert seen(check_scaling(data, NAMES)) == [
        ("input_scale", "warning", "income"),
        ("target_scale", "warning", "labels"),
    ]


@pytest.mark.parametrize(("factor", "severity"), [(1 / 255, "info"), (2.0, "warning")])
def test_a_model_may_scale_its_own_input(factor, severity):
    model = mlp(64, 1).insert(0, Apply(lambda x: x * factor))
    data = batches(255 * torch.rand(256, 64), table()[1])
    assert seen(check_scaling(data, model=model, lossfunc=F.mse_loss))[0][1] == severity


def test_a_target_that_the_loss_scales_is_no_warning():
    x, y = table()
    data, model = batches(x, (y + 10).exp()), mlp(4, 1)
    assert alarms(check_scaling(data, model=model, lossfunc=F.mse_loss))
    assert check_scaling(data, model=model, lossfunc=lambda o, y: F.mse_loss(o, y.log() - 10)).ok


def test_a_missing_value_is_named_unless_it_is_masked():
    x, y = table()
    x[200, 1] = torch.inf
    result = check_missing_values(mlp(4, 1), nn.MSELoss(), batches(x, y), NAMES)
    assert seen(result) == [("non_finite", "error", "height")]
    assert result.findings[0].evidence["batch"] == 6
    masking = mlp(4, 1).insert(0, Apply(lambda x: x.nan_to_num(0, 0)))
    assert check_missing_values(masking, nn.MSELoss(), batches(x, y)).ok


def test_a_missing_target_that_is_masked_too_late_spoils_the_gradient():
    x, y = table()
    y[3] = torch.nan
    result = check_missing_values(mlp(4, 1), lambda o, y: (o - y).square().nanmean(), [(x, y)])
    assert seen(result) == [("non_finite", "error", "target")]


@pytest.mark.parametrize(("shared", "is_leak"), [(0, False), (3, False), (12, True), (100, True)])
def test_shared_rows_are_counted(shared, is_leak):
    x, y = table(600)
    rows = slice(500 - shared, 600 - shared)
    result = check_data_leakage(loader(x[:500], y[:500]), loader(x[rows], y[rows], size=7))
    assert (result.values["shared"], result.values["validation_rows"]) == (shared, 100)
    assert seen(result) == [("data_leakage", "error", None)] * is_leak


def test_repeats_of_few_possible_inputs_are_natural():
    x, y = torch.randint(4, (1200, 5)), torch.randint(2, (1200,))
    result = check_data_leakage(batches(x[:1000], y[:1000]), batches(x[1000:], y[1000:]))
    assert result.values["share"] > 0.5 and result.ok


def test_oversampling_before_the_split_leaks():
    x, y = digits()
    rows = torch.randint(len(x), (1500,))
    train, valid = (batches(x[part], y[part]) for part in rows.split(1200))
    assert not check_data_leakage(train, valid).ok


def test_overlapping_subsets_are_found_under_augmentation():
    class Noisy(Dataset):
        def __len__(self):
            return 100

        def __getitem__(self, index):
            return torch.randn(4), 0

    data = Noisy()
    train = DataLoader(Subset(data, range(80)), 8, shuffle=True)
    assert (
        check_data_leakage(train, DataLoader(Subset(data, range(70, 100)))).values["shared"] == 10
    )
    assert check_data_leakage(train, DataLoader(Subset(data, range(80, 100)))).ok


def test_a_text_is_the_same_under_other_padding():
    def padded(ids, extra):
        return {
            "input_ids": F.pad(ids, (0, extra)),
            "attention_mask": F.pad(ids * 0 + 1, (0, extra)),
        }

    ids = torch.randint(1, 1000, (40, 12))
    assert check_data_leakage([padded(ids, 2)], [padded(ids[:10], 5)]).values["shared"] == 10


@pytest.mark.parametrize(("noise", "is_leak"), [(0.2, True), (0.26, False)])
def test_the_share_is_the_squared_correlation(noise, is_leak):
    x, y = table(2000)
    x[:, 3] = 7 - 3 * (y[:, 0] + noise * torch.randn(2000))
    result = check_target_leakage(loader(x, y), feature_names=NAMES)
    expected = np.corrcoef(torch.cat([x, y], 1).double().numpy().T)[-1, :-1] ** 2
    assert list(result.values["explained"].values()) == pytest.approx(expected, rel=1e-9)
    assert seen(result) == [("target_leakage", "warning", "score")] * is_leak


def test_a_class_under_another_code_leaks():
    x, y = table()[0], torch.randint(5, (256,))
    x[:, 1] = torch.tensor([0.3, -1.0, 1.2, 0.0, -0.4])[y]
    assert seen(check_target_leakage(batches(x, y))) == [("target_leakage", "warning", "input[1]")]


@pytest.mark.parametrize(
    ("data", "reason"),
    [
        (lambda: [table(5)], "too few"),
        (lambda: [(table()[0], torch.zeros(256))], "hardly varies"),
        (lambda: [tokens()[0]], "no target"),
    ],
)
def test_a_leak_that_cannot_be_judged_is_skipped(data, reason):
    result = check_target_leakage(data())
    assert result.status == "skipped" and not result.ok and reason in result.summary


@pytest.fixture
def frame():
    pandas = pytest.importorskip("pandas")
    x, y = table()
    frame = pandas.DataFrame(x.numpy(), columns=NAMES).assign(price=y.numpy())
    dates = pandas.date_range("2020-01-01", periods=256)
    return frame.assign(id=[f"row {i}" for i in range(256)], date=dates, constant=1)


def test_a_frame_with_text_dates_and_gaps(frame):
    assert check_target_leakage(frame, "price").ok
    frame["tax"] = (0.2 * frame["price"]).where(frame.index % 3 > 0)
    frame["band"] = (frame["price"] * 3).round().map(lambda value: f"band {value + 0.0}")
    result = check_target_leakage(frame, "price")
    assert [finding.where for finding in alarms(result)] == ["tax", "band"]
    means = frame["price"].astype(float).groupby(frame["band"]).transform("mean")
    assert result.values["explained"]["band"] == pytest.approx(means.var() / frame["price"].var())
    apart = check_target_leakage(frame.drop(columns="price"), frame["price"].to_numpy())
    assert apart.values == result.values
    assert check_target_leakage(frame, "price", NAMES).ok


def test_a_frame_with_a_target_of_words(frame):
    frame["kind"] = np.array(["cat", "dog", "eel"])[frame.index % 3]
    frame["legs"] = frame["kind"].map({"cat": 4, "dog": 0, "eel": 2})
    assert [finding.where for finding in check_target_leakage(frame, "kind").findings] == ["legs"]


def test_two_frames_that_overlap(frame):
    assert check_data_leakage(frame[:200], frame[200:]).ok
    assert check_data_leakage(frame[:200], frame[180:][NAMES]).values["shared"] == 20


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["prize"], "must name one of the columns age, "),
        ([], "must name one of"),
        ([[1, 2]], "target has 2 rows"),
        (["price", ["ages"]], "no column is called 'ages'"),
    ],
)
def test_a_frame_with_a_wrong_argument(frame, arguments, cause):
    with pytest.raises(ValueError, match=cause):
        check_target_leakage(frame, *arguments)


def test_a_leak_is_found_in_the_part_of_a_large_data_set_that_is_read(monkeypatch):
    monkeypatch.setattr("cockpit.checks.preflight.sample._MOST_BATCHES", 25)
    x, y = table(4100)
    result = check_data_leakage(loader(x[:3200], y[:3200]), loader(x[3100:], y[3100:], size=100))
    assert 10 < result.values["shared"] < 50 and not result.ok
    assert "as far as the loaders were read" in result.summary
