"""Wrong labels are ranked and flagged, and the ranking reaches the log and the command."""

import csv
import json
from itertools import islice

import pytest
import torch
from torch.nn import functional as F

from cockpit import Cockpit, LogError, read_log, row_ids
from cockpit.checks.batches import ledger
from cockpit.cli import main
from tests.diagnosis.training import digits, mlp

WRONG = set(range(0, 400, 20))


def data(flipped=WRONG):
    x, y = (part[:400].clone() for part in digits()[:2])
    y[list(flipped)] = (y[list(flipped)] + 3) % 10
    return x, y


class Loop:
    def __init__(
        self, x, y, path=None, ids=lambda rows: rows, lossfunc=F.cross_entropy, outputs=10
    ):
        torch.manual_seed(0)
        self.x, self.y, self.ids, self.lossfunc, self.step = x, y, ids, lossfunc, 0
        self.model = mlp(outputs=outputs)
        self.optimizer = torch.optim.Adam(self.model.parameters(), 0.01)
        self.cockpit = Cockpit(self.model, path, quantities=[], strict=True)

    def train(self, epochs=6, parts=1, change=lambda x: x):
        for _ in range(epochs):
            for batch in torch.randperm(len(self.x)).split(50):
                self.optimizer.zero_grad()
                for part, rows in enumerate(batch.chunk(parts), 1):
                    loss = self.lossfunc(self.model(change(self.x[rows])), self.y[rows])
                    with self.cockpit(self.step, {"sample_ids": self.ids(rows)}, part == parts):
                        loss.backward()
                self.optimizer.step()
                self.step += 1
        return self

    def suspects(self):
        self.cockpit.close()
        return self.cockpit.history.suspects()


def flagged(suspects):
    return {row["id"] for row in suspects if row["flagged"]}


def f1(found, wrong):
    return 2 * len(found & wrong) / (len(found) + len(wrong))


@pytest.mark.parametrize("parts", [1, 2])
def test_flipped_labels_come_first_with_their_true_class(parts):
    suspects = Loop(*data()).train(parts=parts).suspects()
    assert len(suspects) == 400 and {row["seen"] for row in suspects} == {6}
    assert f1(flagged(suspects), WRONG) >= 0.7
    assert [row["score"] for row in suspects] == sorted(
        (r["score"] for r in suspects), reverse=True
    )
    assert all(row["label"] == data()[1][row["id"]] for row in suspects[:10])
    assert sum(row["predicted"] == digits()[1][row["id"]] for row in suspects[:10]) >= 9


def test_they_stay_flagged_once_the_model_has_memorised_them():
    x, y = data()
    loop = Loop(x, y).train(50)
    assert (loop.model(x).argmax(1) == y).all()
    assert f1(flagged(loop.suspects()), WRONG) >= 0.7


def test_clean_labels_are_not_flagged_nor_those_that_nothing_predicts():
    assert len(flagged(Loop(*data(())).train().suspects())) < 0.03 * 400
    assert not flagged(Loop(data()[0], torch.arange(400) * 7 % 10).train(2).suspects())


def test_a_blow_up_of_the_model_casts_no_suspicion():
    loop = Loop(*data(())).train(8)
    for rate, epochs in ((1.0, 1), (0.01, 3)):
        loop.optimizer.param_groups[0]["lr"] = rate
        loop.train(epochs)
    assert len(flagged(loop.suspects())) < 0.03 * 400


def test_wrong_targets_of_a_regression():
    x = data()[0]
    y = x[:, 20:30].mean(1, keepdim=True)
    y[list(WRONG)] += 5
    suspects = Loop(x, y, lossfunc=F.mse_loss, outputs=1).train().suspects()
    assert flagged(suspects) == WRONG and "label" not in suspects[0]


@pytest.mark.filterwarnings("error::RuntimeWarning")
def test_losses_near_the_largest_float_give_no_warning():
    x = data()[0]
    loop = Loop(x, torch.full((400, 1), 2e18), lossfunc=F.mse_loss, outputs=1)
    assert len(loop.train(2).suspects()) == 400


def test_rows_without_ids_are_known_by_a_hash(tmp_path):
    x, y = data()
    by_id = Loop(x, y).train().suspects()
    by_hash = Loop(x, y, tmp_path / "run", ids=lambda rows: None).train().suspects()
    names = row_ids(x)
    assert [row["id"] for row in by_hash[:30]] == [names[row["id"]] for row in by_id[:30]]
    torch.manual_seed(0)
    mlp()
    first_epoch = torch.randperm(400).split(50)
    assert all(names[first_epoch[row["step"]][row["row"]]] == row["id"] for row in by_hash)
    assert read_log(tmp_path / "run").suspects() == by_hash


def test_rows_that_never_recur_give_no_ranking():
    loop = Loop(*data(), ids=lambda rows: None).train(3, change=lambda x: x + torch.rand_like(x))
    assert loop.suspects() == []


def test_padding_does_not_change_an_id():
    short, long = torch.tensor([[5, 6, 9]]), torch.tensor([[5, 6, 9, 9, 9]])
    ids = [row_ids(tokens, attention_mask=tokens != 9) for tokens in (short, long)]
    assert ids[0] == ids[1] != row_ids(short)
    with pytest.raises(TypeError, match="input tensors"):
        row_ids([1, 2])


def test_memory_is_bounded(monkeypatch):
    monkeypatch.setattr(ledger, "MOST_EXAMPLES", 100)
    loop = Loop(*data()).train(2)
    assert len(loop.suspects()) == 100
    assert loop.cockpit.history.suspect_totals["left_out"] == 600


def test_a_checkpoint_carries_the_sums(tmp_path):
    names = lambda rows: [f"image {row}" for row in rows.tolist()]  # noqa: E731
    loop = Loop(*data(), ids=names).train(3)
    torch.save(loop.cockpit.state_dict(), tmp_path / "state.pt")
    loop.cockpit.close()
    loop.cockpit = Cockpit(loop.model, quantities=[], strict=True)
    loop.cockpit.load_state_dict(torch.load(tmp_path / "state.pt", weights_only=True))
    suspects = loop.train(3).suspects()
    assert {row["seen"] for row in suspects} == {6}
    assert f1(flagged(suspects), set(names(torch.tensor(list(WRONG))))) >= 0.7


def test_asking_at_every_epoch_is_current_and_keeps_the_file_small(tmp_path):
    loop = Loop(*data(), tmp_path / "run")
    for epoch in range(1, 13):
        assert loop.train(1).cockpit.history.suspects()[0]["seen"] == epoch
    loop.cockpit.close()
    assert (tmp_path / "run.json").read_text().count('"suspects"') <= 6


def test_the_command_prints_and_exports_ids_as_text(tmp_path, capsys):
    odd = {0: "=cmd()", 20: "NaN", 40: "two\nlines\x1b[31m"}
    loop = Loop(
        *data(), tmp_path / "run", ids=lambda rows: [odd.get(r, f"{r}.png") for r in rows.tolist()]
    )
    suspects = loop.train().suspects()
    assert read_log(tmp_path / "run").suspects() == suspects and set(odd.values()) <= flagged(
        suspects
    )
    assert (
        main(["suspects", str(tmp_path / "run"), "-n", "25", "--csv", str(tmp_path / "s.csv")]) == 0
    )
    printed = capsys.readouterr().out
    assert f"{len(flagged(suspects))} of 400 examples flagged" in printed and "\x1b" not in printed
    assert len(printed.splitlines()) == 2 + 1 + 25 + 1
    with (tmp_path / "s.csv").open(newline="") as file:
        rows = list(csv.DictReader(file))
    assert len(rows) == 400 and "'=cmd()" in {row["id"] for row in islice(rows, 25)}
    assert float(rows[0]["score"]) == suspects[0]["score"]


def test_the_command_says_why_there_are_none(tmp_path, capsys):
    Loop(*data(), tmp_path / "run", ids=lambda rows: None).train(1).suspects()
    assert main(["suspects", str(tmp_path / "run")]) == 0
    assert "sample_ids" in capsys.readouterr().out


@pytest.mark.parametrize(
    "ranking", [[], {"id": [1]}, {"id": [1], "score": [1, 2]}, {"id": [[1]], "score": [1]}]
)
def test_a_damaged_ranking_is_refused(ranking, tmp_path):
    records = [{"format": "cockpit-log", "version": 1}, {"step": 0, "suspects": ranking}]
    (tmp_path / "run.json").write_text(json.dumps(records))
    with pytest.raises(LogError, match="suspect"):
        read_log(tmp_path / "run")
