"""Lists of images, and language models that are tuned through adapters and a fused last layer."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import parameters_to_vector
from torch.utils.checkpoint import checkpoint

from cockpit import Cockpit, CockpitWarning
from cockpit.engines import planner
from cockpit.quantities import NormTest
from tests.harness import PAIR, Case, check_case
from tests.measuring.cases.parts import Net


def _pictures(count):
    def batch():
        images, targets = [torch.rand(3, 16, 12 + 2 * n) for n in range(count)], []
        for n in range(count):
            corners = 4 * torch.rand(1 + n % 3, 2)
            boxes = torch.cat([corners, corners + 4 + 4 * torch.rand_like(corners)], 1)
            targets.append({"boxes": boxes, "labels": torch.randint(1, 3, (len(boxes),))})
        return images, targets

    return batch


def _detector(kind, count, heads, curvature_of, **parts):
    """An image's share is what flows through its part of the outputs of `heads`."""
    from torchvision.models.detection.anchor_utils import AnchorGenerator

    def loss(model, images, targets):
        return sum(model(images, targets).values())

    def losses(model, images, targets):
        outputs, boxes = [], []
        modules = dict(model.named_modules())
        hooks = [
            modules[name].register_forward_hook(lambda _, __, output: outputs.append(output))
            for name in heads
        ]
        if pool := modules.get("roi_heads.box_roi_pool"):
            hooks.append(pool.register_forward_pre_hook(lambda _, args: boxes.extend(args[1])))
        total = loss(model, images, targets)
        for hook in hooks:
            hook.remove()
        shares = 0
        for output, flow in zip(
            outputs, torch.autograd.grad(total, outputs, retain_graph=True), strict=True
        ):
            through = (output * flow).flatten(1).sum(1)
            runs = through.split([len(some) for some in boxes] if output.ndim == 2 else 1)
            shares = shares + torch.stack([run.sum() for run in runs])
        counts.add(tuple(map(len, boxes)))
        return total + count * shares - shares.sum()

    backbone = nn.Sequential(nn.Conv2d(3, 2, 4, 4), nn.Tanh())
    backbone.out_channels, counts = 2, set()
    anchors = {
        "rpn_" * ("box_head" in parts) + "anchor_generator": AnchorGenerator(((6,),), ((1,),))
    }
    model = kind(backbone, min_size=16, max_size=24, size_divisible=4, **anchors, **parts)
    case = Case(model, _pictures(count), losses, loss, reveals_losses=False)
    case.curvature_of, case.counts = curvature_of, counts
    return case


def _as_a_matrix(pool):
    """The same linear map, in operations that have a second derivative."""

    def forward(features, boxes, sizes):
        (maps,) = features.values()
        units = torch.eye(maps[0, 0].numel()).view(1, -1, *maps.shape[2:])
        matrices = type(pool).forward(pool, {"0": units.repeat(len(maps), 1, 1, 1)}, boxes, sizes)
        owners = torch.arange(len(maps)).repeat_interleave(torch.tensor(list(map(len, boxes))))
        return torch.einsum("kcp,kpyx->kcyx", maps.flatten(2)[owners], matrices)

    return forward


def faster_rcnn(count):
    from torchvision.models.detection import faster_rcnn
    from torchvision.ops import MultiScaleRoIAlign

    def plain(model):
        model.roi_heads.box_roi_pool.forward = _as_a_matrix(model.roi_heads.box_roi_pool)
        return model

    heads = ["rpn.head.cls_logits", "rpn.head.bbox_pred"]
    heads += ["roi_heads.box_predictor.cls_score", "roi_heads.box_predictor.bbox_pred"]
    case = _detector(
        faster_rcnn.FasterRCNN,
        count,
        heads,
        ["backbone"],
        box_roi_pool=MultiScaleRoIAlign(["0"], 2, 2),
        box_head=faster_rcnn.TwoMLPHead(8, 8),
        box_predictor=faster_rcnn.FastRCNNPredictor(8, 3),
    )
    case.plain = plain
    return case


@pytest.mark.parametrize("count", [3, pytest.param(6, marks=pytest.mark.slow)])
def test_an_image_is_a_sample_with_all_of_its_regions(count):
    cases = []
    check_case(lambda: cases.append(faster_rcnn(count)) or cases[-1])
    assert any(len(set(regions)) > 1 for case in cases for regions in case.counts)


@pytest.mark.slow
def test_the_three_channels_of_an_image_are_not_taken_for_samples():
    from torchvision.models.detection import RetinaNet

    heads = ["head.classification_head.cls_logits", "head.regression_head.bbox_reg"]
    check_case(lambda: _detector(RetinaNet, 6, heads, [*heads[1:]], num_classes=3))


class LogChances(torch.autograd.Function):
    """Of the targets, without a graph of the logits. Its backward refuses to be differentiated."""

    @staticmethod
    def forward(ctx, hidden, table, targets):
        logits = hidden @ table.T
        totals = logits.logsumexp(1, keepdim=True)
        ctx.save_for_backward(hidden, table, targets, totals)
        is_best = logits.argmax(1) == targets
        ctx.mark_non_differentiable(is_best)
        return (logits.gather(1, targets[:, None]) - totals)[:, 0], None, is_best

    @staticmethod
    def backward(ctx, seed, *_):
        hidden, table, targets, totals = ctx.saved_tensors
        logits = torch.mm(hidden, table.T, out=hidden.new_empty(len(hidden), len(table)))
        slopes = F.one_hot(targets, len(table)) - (logits - totals).exp()
        return seed[:, None] * slopes @ table, None, None


def _tuned(rows, losses, **options):
    """Only adapters train, in a checkpoint. The model gives each token's log-probability."""

    def block(m, h):
        query = m.query(h) + m.up(m.down(F.dropout(h, 0.1)))
        return h + F.scaled_dot_product_attention(query, h, query, is_causal=True).tanh()

    def forward(m, ids, labels):
        h = m.table(ids)
        h = checkpoint(m.block, h, use_reentrant=False) if m.is_fused else m.block(h)
        h, targets = h[:, :-1].flatten(0, 1), labels[:, 1:].clamp(min=0).flatten()
        if m.is_fused:
            chances = LogChances.apply(h, m.table.weight, targets)[0]
        else:
            chances = -F.cross_entropy(h @ m.table.weight.T, targets, reduction="none")
        return {"log_probs": chances.view(len(ids), -1).masked_fill(labels[:, 1:] < 0, 0)}

    def batch():
        ids = torch.randint(9, (rows, 5))
        return ids, ids.masked_fill(torch.arange(5) > 1 + torch.arange(rows)[:, None], -100)

    def plain(model):
        model.is_fused = False
        return model

    adapters = {"down": nn.Linear(6, 3, bias=False), "up": nn.Linear(3, 6, bias=False)}
    adapted = Net(block, query=nn.Linear(6, 6).requires_grad_(False), **adapters)
    table = nn.Embedding(9, 6).requires_grad_(False)
    model = Net(forward, table=table, block=adapted, is_fused=True)
    return Case(model, batch, losses, plain=plain, reveals_losses=False, **options)


def test_supervised_fine_tuning():
    def losses(m, ids, labels):
        chances = m(ids=ids, labels=labels)["log_probs"]
        return -chances.sum(1) * len(ids) / (labels[:, 1:] >= 0).sum()

    check_case(lambda: _tuned(3, losses))


def test_a_loss_that_packs_its_tokens_below_a_frozen_head_needs_one_self_check(monkeypatch):
    def forward(m, ids, labels):
        hidden, targets = m.block(m.table(ids)).flatten(0, 1), labels.flatten()
        order = (targets < 0).to(torch.int8).argsort(stable=True)
        return F.cross_entropy(hidden[order] @ m.head.weight.T, targets[order])

    def batch():
        ids = torch.randint(9, (3, 5))
        return ids, ids.masked_fill(torch.arange(5) > torch.randint(5, (3, 1)), -100)

    checks, check = [], planner.check
    monkeypatch.setattr(planner, "check", lambda *a: checks.append(0) or check(*a))
    head = nn.Linear(6, 9, bias=False).requires_grad_(False)
    model = Net(forward, table=nn.Embedding(9, 6), block=nn.Linear(6, 6), head=head)
    cockpit = Cockpit(model, quantities=[NormTest], track_interval=1, strict=True, diagnosis=False)
    for step in range(4):
        ids, labels = batch()
        loss = model(ids, labels)
        logits = model.head(model.block(model.table(ids))).transpose(1, 2)
        losses = F.cross_entropy(logits, labels, reduction="none").sum(1)
        weights = [p for p in model.parameters() if p.requires_grad]
        gradients = (torch.autograd.grad(x, weights, retain_graph=True) for x in losses)
        each = torch.stack(list(map(parameters_to_vector, gradients)))
        with cockpit(step):
            loss.backward()
        expected = (each.var(0).sum() / 3).sqrt() / each.mean(0).norm()
        assert cockpit.output[step]["norm_test"] == pytest.approx(float(expected))
    assert len(checks) == 1


@pytest.mark.parametrize("picks", [False, True])
def test_runs_of_sorted_tokens_are_not_taken_for_samples(picks):
    def forward(m, ids, labels):
        hidden, targets = m.block(m.table(ids)).flatten(0, 1), labels.flatten()
        order = (targets < 0).to(torch.int8).argsort(stable=True)[: 9 if picks else None]
        return F.cross_entropy(m.head(hidden[order]), targets[order])

    model = Net(forward, table=nn.Embedding(9, 6), block=nn.Linear(6, 6), head=nn.Linear(6, 9))
    cockpit = Cockpit(model, quantities=[NormTest], track_interval=1, diagnosis=False)
    ids = torch.randint(9, (3, 5))
    loss = model(ids, ids.masked_fill(torch.arange(5) > torch.tensor([[0], [4], [2]]), -100))
    with pytest.warns(CockpitWarning, match="leave that layer out"), cockpit(0):
        loss.backward()
    assert "norm_test" not in cockpit.output.get(0, {})


def test_a_chosen_and_a_rejected_answer_are_one_sample():
    def losses(m, ids, labels):
        chances = m(ids=ids, labels=labels)["log_probs"].sum(1)
        with torch.no_grad():
            of_reference = m(ids=ids, labels=labels)["log_probs"].sum(1) / 2
        chosen, rejected = (chances - of_reference).chunk(2)
        return -F.logsigmoid(0.1 * (chosen - rejected))

    check_case(lambda: _tuned(6, losses, sample=PAIR))
