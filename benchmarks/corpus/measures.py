"""Numbers about a finished run, taken with plain PyTorch."""

import copy
import math
from statistics import fmean

import torch
from torch import Tensor, distributed, nn
from torch.nn import functional as F
from torch.nn.utils import parameters_to_vector

from benchmarks.corpus import steps
from benchmarks.corpus.datasets import CONTEXT, IGNORED, PAD
from benchmarks.corpus.program import Batch
from benchmarks.corpus.run import ProgramRun

_WINDOW = 25


def baseline(run: ProgramRun) -> float:
    """The loss of a constant prediction: the labels' entropy, or the target's variance."""
    y = run.program.collate(*run.data.train)[-1]
    if not y.is_floating_point():
        y = y[y != getattr(run.program.lossfunc, "ignore_index", IGNORED)]
        shares = y.bincount() / y.numel()
        return -torch.xlogy(shares, shares).sum().item()
    if set(y.unique().tolist()) == {0, 1}:
        return F.binary_cross_entropy(y.mean().expand_as(y), y).item()
    return run.program.lossfunc(y.mean(0).expand_as(y), y).item()


def mean_loss(run: ProgramRun, since: int = 0) -> float:
    """In units of the baseline, as are the other losses. Infinite after a divergence."""
    loss = fmean(run.losses[since:])
    return loss / baseline(run) if math.isfinite(loss) else math.inf


def late_loss(run: ProgramRun) -> float:
    return mean_loss(run, -_WINDOW)


def _held_out(run: ProgramRun, rows: slice = slice(None)) -> Batch:
    return run.program.collate(*(part[rows] for part in run.data.held_out))


@torch.no_grad()
def loss_on_the_task(run: ProgramRun, task: ProgramRun) -> float:
    """Of this run's model, on the held-out data and with the loss of the other."""
    loss = task.loss_on(_held_out(task), _in_eval_mode(run)).item()
    return loss if math.isfinite(loss) else math.inf


def held_out_loss(run: ProgramRun) -> float:
    return loss_on_the_task(run, run) / baseline(run)


def loss_over_chance(run: ProgramRun) -> float:
    """For a loss that picks each row's partner from the batch."""
    return loss_on_the_task(run, run) / math.log(len(_held_out(run)[-1]))


@torch.no_grad()
def reconstruction_error(run: ProgramRun) -> float:
    """Over that of the mean image."""
    x, y = _held_out(run)
    return (F.mse_loss(_in_eval_mode(run)(x)[0], y) / y.var(0).mean()).item()


def peak_over_start(run: ProgramRun) -> float:
    return max(loss for loss in run.losses if not math.isnan(loss)) / run.losses[0]


def highest_rise(run: ProgramRun) -> float:
    """In deviations of the 50 losses before it."""
    windows = torch.tensor(run.losses).unfold(0, 51, 1)
    spread, mean = torch.std_mean(windows[:, :-1], 1)
    return ((windows[:, -1] - mean) / spread).max().item()


def largest_attention_logit(run: ProgramRun) -> float:
    """Of the written-out GPT, on its last batch."""
    joined: list[Tensor] = []
    for name, layer in run.model.named_modules():
        if name.endswith("qkv"):
            layer.register_forward_hook(lambda _layer, _input, output: joined.append(output))
    run.model(*run.seen[-1][:-1])
    parts = (each.chunk(3, -1) for each in joined)
    return max((q @ k.mT / q.shape[-1] ** 0.5).tril().max().item() for q, k, _ in parts)


def steps_at_the_baseline(run: ProgramRun) -> int:
    bar = 0.97 * baseline(run)
    windows = range(len(run.losses) - _WINDOW)
    return next((i for i in windows if fmean(run.losses[i : i + _WINDOW]) < bar), len(run.losses))


def weights(run: ProgramRun) -> Tensor:
    return parameters_to_vector(run.model.parameters()).detach()


def distance(run: ProgramRun, other: ProgramRun) -> float:
    return ((weights(run) - weights(other)).norm() / weights(other).norm()).item()


def first_over_last_gradient(run: ProgramRun) -> float:
    first, *_, last = (p.grad.norm().item() for p in run.model.parameters() if p.ndim > 1)
    return first / last


def _in_eval_mode(run: ProgramRun) -> nn.Module:
    return copy.deepcopy(getattr(run.model, "module", run.model)).eval()


def activations(run: ProgramRun, *kinds: type[nn.Module]) -> list[Tensor]:
    """Those of each layer of these kinds, as (units, values)."""
    found: list[Tensor] = []
    model = _in_eval_mode(run)
    for layer in model.modules():
        if isinstance(layer, kinds):
            layer.register_forward_hook(
                lambda _m, _x, y: found.append(y.transpose(0, 1).flatten(1))
            )
    with torch.no_grad():
        model(run.data.held_out[0])
    return found


def dead_share(run: ProgramRun) -> float:
    return max((layer == 0).all(1).float().mean().item() for layer in activations(run, nn.ReLU))


def saturated_share(run: ProgramRun) -> float:
    centred = activations(run, nn.Tanh) + [2 * y - 1 for y in activations(run, nn.Sigmoid)]
    return max((layer.abs() > 0.97).float().mean().item() for layer in centred)


def twin_share(run: ProgramRun) -> float:
    """Of the units of the worst layer, those that are alike up to rounding."""
    shares = []
    for weight in (p.detach().flatten(1) for p in run.model.parameters() if p.ndim > 1):
        apart = (weight[:, None] - weight).norm(dim=2)
        alike = (apart <= 1e-3 * weight.norm(dim=1)).sum(1) > 1
        shares.append(alike.float().mean().item())
    return max(shares)


def shared_rows(run: ProgramRun) -> float:
    """The share of the held-out rows that are training rows too."""
    seen = {row.tobytes() for row in run.data.train[0].float().numpy()}
    return fmean(row.tobytes() in seen for row in run.data.held_out[0].float().numpy())


def shifted_rows(run: ProgramRun) -> float:
    """The share of the held-out rows that are a training row moved by up to four places."""
    train, held_out = (rows[0].flatten(1).float() for rows in (run.data.train, run.data.held_out))
    width = train.shape[1] - 4
    seen = {part.tobytes() for row in train.unfold(1, width, 1).numpy() for part in row}
    return fmean(
        any(part.tobytes() in seen for part in row) for row in held_out.unfold(1, width, 1).numpy()
    )


def near_rows(run: ProgramRun) -> float:
    """The share of the held-out rows within a tenth of the usual distance of a training row."""
    apart = torch.cdist(
        *(rows[0].flatten(1).float() for rows in (run.data.held_out, run.data.train))
    )
    return (apart.amin(1) < 0.1 * apart.median()).float().mean().item()


def repeated_batches(run: ProgramRun) -> float:
    """The share of the batches that an earlier step or another rank had too."""
    ranks = [[batch[0].numpy().tobytes() for batch in run.seen]] * run.program.replicas
    if run.program.replicas > 1:
        distributed.all_gather_object(ranks, ranks[0])
    batches = [batch for rank in ranks for batch in rank]
    return 1 - len(set(batches)) / len(batches)


def counted(run: ProgramRun) -> Tensor:
    """Which of the predictions for the held-out rows the loss depends on."""
    *inputs, y = _held_out(run)
    output = torch.randn_like(run.model(*inputs)).requires_grad_()
    return torch.autograd.grad(run.program.lossfunc(output, y), output)[0].ne(0).any(-1)


def unevenness(run: ProgramRun) -> float:
    """In the median step, the tokens of the largest micro-batch over those of the smallest."""
    counts = torch.stack([(batch[-1] != IGNORED).sum() for batch in run.seen])
    counts = counts.view(-1, steps.MICRO_BATCHES)
    return (counts.amax(1) / counts.amin(1)).median().item()


@torch.no_grad()
def log_of_total_probability(run: ProgramRun) -> float:
    """Its mean size, which is 0 for log-probabilities."""
    return _in_eval_mode(run)(run.data.held_out[0]).logsumexp(-1).abs().mean().item()


def gap_between_rates(run: ProgramRun, other: ProgramRun) -> float:
    """The largest at any step, over the other's peak."""
    return max(abs(a - b) for a, b in zip(run.rates, other.rates, strict=True)) / max(other.rates)


def tensors_that_never_moved(run: ProgramRun) -> int:
    """Of those with a gradient."""
    start = ProgramRun(run.program, run.seed).model.parameters()
    pairs = zip(run.model.parameters(), start, strict=True)
    return sum(p.grad is not None and bool(p.grad.any()) and p.equal(first) for p, first in pairs)


def pruned_share(run: ProgramRun) -> float:
    layers = (layer for layer in run.model.modules() if isinstance(layer, nn.Linear))
    return torch.cat([layer.weight.flatten() == 0 for layer in layers]).float().mean().item()


def best_single_feature(run: ProgramRun) -> float:
    return torch.corrcoef(torch.cat(run.data.train, 1).T)[-1, :-1].square().max().item()


def decades_from_unit_scale(values: Tensor) -> float:
    return abs(values.square().mean().sqrt().log10().item())


def single_class_batches(run: ProgramRun) -> float:
    return fmean(len(y.unique()) == 1 for _, y in run.train_loader)


def _relative_change(one: Tensor, other: Tensor) -> float:
    return ((one - other).norm() / one.norm()).item()


def _change(model: nn.Module, x: Tensor, other_model: nn.Module, other_x: Tensor) -> float:
    """Of every second row of the output."""
    with torch.no_grad():
        return _relative_change(model(x)[1::2], other_model(other_x)[1::2])


def change_in_train_mode(run: ProgramRun) -> float:
    x = run.data.held_out[0][:32]
    return _change(copy.deepcopy(run.model), x, copy.deepcopy(run.model).train(), x)


def change_by_other_rows(run: ProgramRun, model: nn.Module) -> float:
    x, other = run.data.held_out[0][:32], run.data.held_out[0][32:64].clone()
    other[1::2] = x[1::2]
    return _change(model, x, model, other)


@torch.no_grad()
def change_by_place(run: ProgramRun) -> float:
    model, x = _in_eval_mode(run), run.data.held_out[0][:16]
    return _relative_change(model(x), model(x.flip(0)).flip(0))


@torch.no_grad()
def change_by_padding(run: ProgramRun) -> float:
    """Between rows in a padded batch, and each alone without its padding."""
    model, (x, y) = _in_eval_mode(run), (part[:32] for part in run.data.held_out)
    alone = [
        model(*run.program.collate(row[row != PAD][None], target[None])[:-1])
        for row, target in zip(x, y, strict=True)
    ]
    return _relative_change(torch.cat(alone), model(*run.program.collate(x, y)[:-1]))


@torch.no_grad()
def change_by_later_tokens(run: ProgramRun) -> float:
    model, x, half = _in_eval_mode(run), run.data.held_out[0][:32], CONTEXT // 2
    other = torch.cat([x[:, :half], x[:, half:].roll(1, 0)], 1)
    return _relative_change(model(x)[:, :half], model(other)[:, :half])


@torch.no_grad()
def change_by_the_input(run: ProgramRun) -> float:
    output = _in_eval_mode(run)(run.data.held_out[0][:32])
    return _relative_change(output, output.roll(1, 0))


@torch.no_grad()
def change_by_reversal(run: ProgramRun) -> float:
    model, x = _in_eval_mode(run), run.data.held_out[0][:32]
    return _relative_change(model(x), model(x.flip(1)))


@torch.no_grad()
def wiped_rows(run: ProgramRun) -> float:
    """The share of the rows for which the last layer of a sequence gets only zeros."""
    return (run.model[:-1](run.data.held_out[0]) == 0).all(1).float().mean().item()


def size_left(run: ProgramRun) -> float:
    return (weights(run).norm() / weights(ProgramRun(run.program, run.seed)).norm()).item()


def change_in_evaluation(run: ProgramRun) -> float:
    """Other rows, or another draw, change nothing in a sound evaluation."""
    model = copy.deepcopy(run.model)
    run.program.before_evaluation(model)
    return change_by_other_rows(run, model)


def tensors_outside_the_optimizer(run: ProgramRun) -> int:
    held = {p for group in run.optimizer.param_groups for p in group["params"]}
    nodes, pending = set(), [run.loss_on(next(iter(run.train_loader))).grad_fn]
    while pending:
        if (node := pending.pop()) is not None and node not in nodes:
            nodes.add(node)
            pending += [following for following, _ in node.next_functions]
    return sum(node.variable not in held for node in nodes if hasattr(node, "variable"))


def lost_updates(run: ProgramRun) -> float:
    """Of the weights with a gradient, the share that one more step leaves where they are."""
    before = weights(run)
    run.program.step(run)
    pushed = parameters_to_vector(p.grad for p in run.model.parameters()) != 0
    return (weights(run) == before)[pushed].float().mean().item()


def loss_left_on_one_batch(run: ProgramRun) -> float:
    batch = next(iter(run.train_loader))
    optimizer = torch.optim.Adam(run.model.parameters(), 1e-2)
    for _ in range(500):
        optimizer.zero_grad()
        run.loss_on(batch).backward()
        optimizer.step()
    return run.loss_on(batch).item() / baseline(run)


def gap_between_ranks(run: ProgramRun) -> float:
    first = weights(run)
    gathered = [torch.empty_like(first) for _ in range(run.program.replicas)]
    distributed.all_gather(gathered, first)
    return ((gathered[0] - gathered[1]).norm() / gathered[0].norm()).item()


def _full_gradient(run: ProgramRun) -> Tensor:
    loss, parameters = run.loss_on(run.data.train), list(run.model.parameters())
    return parameters_to_vector(torch.autograd.grad(loss, parameters, create_graph=True))


def sharpness_over_limit(run: ProgramRun) -> float:
    """The Hessian's top eigenvalue, by power iteration, over gradient descent's limit of 2 / lr."""
    gradient, parameters = _full_gradient(run), list(run.model.parameters())
    vector = torch.randn_like(gradient)
    for _ in range(100):
        products = torch.autograd.grad(gradient, parameters, vector / vector.norm(), True)
        vector = torch.cat([product.flatten() for product in products])
    return vector.norm().item() * run.optimizer.param_groups[0]["lr"] / 2


def slope_after_a_step(run: ProgramRun) -> float:
    """Along the step, with -1 at its start. Above 0, the step has crossed the valley."""
    before = _full_gradient(run).detach()
    run.program.step(run)
    return -(before @ _full_gradient(run) / (before @ before)).item()
