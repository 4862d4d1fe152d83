"""Real training under default settings, as headless Chromium shows it."""

import math

import pytest
import torch
import torch.nn.functional as F

from cockpit import Cockpit, read_log
from cockpit.cli import main
from tests.dashboard import programs
from tests.dashboard.reading import (
    card,
    drawn_losses,
    expect,
    expect_steps,
    fact,
    figure,
    open_view,
    rows_of,
)
from tests.distributed.torchrun import torchrun

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::cockpit.errors.CockpitWarning")]

# The page has three digits.
SHOWN = 5e-3


def expect_brute_force(page, url, rounding):
    """The losses, the norms of the whole gradient, and the layers' table and map."""
    losses, gradients, weights = programs.brute_force()
    page.goto(url)
    expect(fact(page, "Step").locator("b")).to_have_text(str(programs.STEPS - 1))
    expect(page.locator(".all-clear")).to_contain_text("No findings")
    assert drawn_losses(page) == ([*range(programs.STEPS)], pytest.approx(losses, rel=rounding))
    norm = float(fact(page, "Gradient norm").locator("b").text_content())
    assert norm == pytest.approx(math.hypot(*gradients[-1]), rel=SHOWN + rounding)
    for view in ("Instruments", "Details", "Events", "Summary", "Layers"):
        open_view(page, view)
        expect(page.locator("#view")).not_to_contain_text("Failed with")

    rows = rows_of(page, "layers")
    titles = page.locator("th").all_text_contents()
    until = [int(titles[i].rstrip(")").split()[-1]) for i in (2, 4)]
    expected = gradients[0], gradients[until[0]], weights[0], weights[until[1]]
    assert min(until) > 0 and [(row[0], row[-1]) for row in rows] == [(n, "") for n in "024"]
    for row, norms in zip(rows, zip(*expected, strict=True), strict=True):
        assert [*map(float, row[1:5])] == pytest.approx(norms, rel=SHOWN + rounding)

    figure(page, "layers:gradient")
    chart = card(page, "layers:gradient").locator(".plot").evaluate("node => node.plot.drawn")
    cells = chart["marks"][0]
    # A cell reaches halfway to the steps beside it.
    steps = [round(cells["x_edges"][0] + 0.5)]
    for edge in cells["x_edges"][1:-1]:
        steps.append(round(2 * edge - steps[-1]))
    assert len(steps) > 3
    for step, norms in zip(steps, cells["values"], strict=True):
        assert norms == pytest.approx(gradients[step], rel=rounding)


def test_layers_under_accumulation(page, tmp_path, served):
    log = programs.train(tmp_path / "run", programs.network(), parts=4)
    expect_brute_force(page, served(log).url, rounding=1e-5)


@pytest.mark.parametrize("precision", [torch.float16, torch.bfloat16], ids=str)
def test_mixed_precision_shows_no_loss_scale(page, tmp_path, served, precision):
    log = programs.train(tmp_path / "run", programs.network(), precision=precision)
    expect_brute_force(page, served(log).url, rounding=4 * torch.finfo(precision).eps)


def test_two_ranks_show_as_one_run_on_the_whole_batch(page, tmp_path, served):
    torchrun("-m", "tests.dashboard.programs", tmp_path / "runs" / "run")
    expect_brute_force(page, served(tmp_path / "runs").url, rounding=1e-5)
    expect(page.locator("#run-choice option")).to_have_text(["run"])


def test_a_diverging_run_says_when_also_on_a_phone(page, tmp_path, served):
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(6, 16), torch.nn.ReLU(), torch.nn.Linear(16, 3))
    optimizer, losses = torch.optim.SGD(model.parameters(), 1.5), []
    page.set_viewport_size({"width": 320, "height": 700})
    page.goto(served(tmp_path / "run").url)
    cockpit = Cockpit(model, tmp_path / "run")
    for step in range(47):
        inputs, _ = programs.batch(step)
        loss = F.mse_loss(model(inputs), 2 * inputs[:, :3])
        optimizer.zero_grad()
        with cockpit(step):
            loss.backward()
        optimizer.step()
        losses.append(loss.item())
    cockpit.close()
    broken = next(step for step, loss in enumerate(losses) if not math.isfinite(loss))
    peak = losses.index(max(losses[:broken]))

    expect_steps(page, 0, 46)
    expect(fact(page, "Step").locator("b")).to_have_text("46")
    expect(fact(page, "Mini-batch loss")).to_have_text(f"NaNnot finite since step {broken}")
    title = page.locator(".finding-title")
    expect(title).to_have_text("Learning rate too high")
    assert title.evaluate("node => node.scrollWidth <= node.clientWidth")
    assert page.evaluate("document.documentElement.scrollWidth <= innerWidth")
    expect(page.locator(".account > p").first).to_contain_text(f"to NaN at step {broken}.")
    expect(page.locator(".symptom")).to_have_text(f"NaN or Inf at step {broken}")
    dated = page.locator(".evidence dt").all_text_contents()
    assert dated[:2] == ["first loss · step 0", f"highest loss · step {peak}"]


def test_a_runners_evaluations_are_events_and_the_summary_has_the_history(page, tmp_path, served):
    command = "run digits_mlp --optimizer SGD --lr 0.1 -N 2 --quantities economy --device cpu"
    assert main([*command.split(), "--output-dir", str(tmp_path)]) == 0
    (log,) = tmp_path.rglob("*__log.json")
    steps = max(read_log(log).metrics)
    page.goto(served(tmp_path).url + "#view=events")
    expect(page.get_by_role("button", name="evaluation: validation · 3")).to_be_visible()
    open_view(page, "Summary")
    batches = {phase: int(count) for phase, count, _ in rows_of(page, "Batches per phase")}
    assert batches.keys() == {"training", "train", "validation", "test"}
    assert batches["training"] == steps


def test_the_summary_has_checkpoints_and_early_stopping(page, tmp_path, served):
    cockpit = Cockpit(programs.network(), tmp_path / "run")
    for epoch, score in enumerate((0.5, 0.25, 0.75)):
        cockpit.log(10 * epoch, epoch_count=epoch)
        if epoch < 2:
            cockpit.events.checkpoint(10 * epoch, f"{epoch}.pt", monitor="valid_loss", score=score)
        state = {"current": score, "best": 0.25, "wait": epoch // 2, "stopped": epoch == 2}
        cockpit.events.early_stopping(10 * epoch, monitor="valid_loss", patience=1, **state)
    cockpit.close()
    page.goto(served(tmp_path / "run").url + "#view=summary")
    assert rows_of(page, "Early stopping") == [
        ["valid_loss", "20", "0.75", "0.25", "1", "1", "yes"]
    ]
    assert rows_of(page, "Checkpoints") == [
        ["1.pt", "10", "1", "0.25", "valid_loss"],
        ["0.pt", "0", "0", "0.5", "valid_loss"],
    ]
