"""The largest attention logit by layer, against logits that are written out in float64."""

import copy
import math
import warnings
from contextlib import nullcontext

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.functional import scaled_dot_product_attention as imported_by_name
from torch.utils.checkpoint import checkpoint

from cockpit import Cockpit
from cockpit.capture import attention
from cockpit.quantities import AttentionLogits, Loss
from tests.harness import assert_identical, training_state

KEY = "attention_logits"
B, H, T, D = 3, 4, 7, 6
CAUSAL = torch.ones(T, T, dtype=torch.bool).tril()
SOME = (torch.arange(B * T * T).reshape(B, 1, T, T) % 3 == 0) | torch.eye(T, dtype=torch.bool)
BIAS = torch.linspace(-2, 2, H * T * T, dtype=torch.float64).reshape(H, T, T)


def brute_force(q, k, allowed=None, bias=0.0, scale=D**-0.5):
    k = k.repeat_interleave(q.shape[1] // k.shape[1], 1)
    logits = (q.double()[..., None, :] * k.double()[..., None, :, :]).sum(-1) * scale + bias
    return (logits if allowed is None else logits[allowed.expand(logits.shape)]).max().item()


class Attention(nn.Module):
    def __init__(self, attend, key_heads=H):
        super().__init__()
        self.attend, self.heads = attend, [H, key_heads, key_heads]
        self.qkv, self.out = nn.Linear(8, sum(self.heads) * D), nn.Linear(H * D, 8)

    def split(self, x):
        return self.qkv(x).unflatten(-1, (-1, D)).transpose(1, 2).split(self.heads, 1)

    def forward(self, x):
        return x + self.out(self.attend(*self.split(x)).transpose(1, 2).flatten(2))


class Net(nn.Module):
    def __init__(self, attend=F.scaled_dot_product_attention, key_heads=H, run=None):
        super().__init__()
        self.embed, self.run = nn.Linear(8, 8), run or (lambda layer, x: layer(x))
        self.layers = nn.ModuleList(Attention(attend, key_heads) for _ in range(2))

    def forward(self, x):
        x = self.embed(x)
        for layer in self.layers:
            x = self.run(layer, x)
        return x

    def expected(self, x, **definition):
        found, x = {}, self.embed(x)
        for index, layer in enumerate(self.layers):
            found[f"layers.{index}"] = brute_force(*layer.split(x)[:2], **definition)
            x = layer(x)
        return found


def squares(model, x):
    return model(x).square().mean()


def batches(count):
    return list(3 * torch.randn(count, B, T, 8, generator=torch.Generator().manual_seed(1)))


def train(model, steps, loss_of=squares, tracked=True, interval=1, **options):
    """`steps` lists the micro-batches of each. Returns the Cockpit, and the model before each."""
    options = {"quantities": [AttentionLogits], "strict": True, "diagnosis": False, **options}
    cockpit = Cockpit(model, None, interval, **options) if tracked else None
    optimizer, before = torch.optim.SGD(model.parameters(), 0.01), []
    for step, parts in enumerate(steps):
        before.append(copy.deepcopy(model))
        optimizer.zero_grad()
        for x in parts:
            loss = loss_of(model, x)
            with cockpit(step, last=x is parts[-1]) if cockpit else nullcontext():
                loss.backward()
        optimizer.step()
    if cockpit:
        cockpit.close()
    return cockpit, before


def check(make, expected, data=None, loss_of=squares, tolerance=1e-5):
    data, states = data or batches(2), []
    for tracked in (False, True):
        torch.manual_seed(0)
        cockpit, before = train(model := make(), [[x] for x in data], loss_of, tracked)
        states.append(training_state(model))
    assert_identical(*states)
    for step, (then, x) in enumerate(zip(before, data, strict=True)):
        assert cockpit.output[step][KEY] == pytest.approx(expected(then, x), rel=tolerance)
    assert not cockpit.notes


def fused(**options):
    return lambda q, k, v: imported_by_name(q, k, v, **options)


def masked_in_place(q, k, v):
    scores = q @ k.mT
    scores /= D**0.5
    return scores.masked_fill_(~CAUSAL, -math.inf).softmax(-1) @ v


def stabilised(q, k, v):
    scores = torch.einsum("bhid,bhjd->bhij", q, k) * D**-0.5 / 32
    scores = (scores - scores.amax(-1, keepdim=True).detach()) * 32
    return torch.einsum("bhij,bhjd->bhid", scores.masked_fill(~SOME, -1e9).softmax(-1), v)


def heads_flattened(q, k, v):
    bias = BIAS.repeat(B, 1, 1)
    scores = torch.baddbmm(bias, q.flatten(0, 1), k.flatten(0, 1).mT, alpha=D**-0.5)
    return torch.bmm(F.softmax(scores, -1), v.flatten(0, 1)).unflatten(0, (B, H))


def keys_first(q, k, v):
    return (torch.where(CAUSAL.T, k @ q.mT / D**0.5, -1e4).softmax(-2)).mT @ v


FORMS = {
    "fused": (fused(), {}),
    "causal": (fused(is_causal=True), {"allowed": CAUSAL}),
    "boolean mask": (fused(attn_mask=SOME), {"allowed": SOME}),
    "bias": (fused(attn_mask=BIAS[None]), {"bias": BIAS}),
    "scale": (fused(scale=-0.7), {"scale": -0.7}),
    "by hand": (lambda q, k, v: (q @ k.mT / D**0.5).softmax(-1) @ v, {}),
    "masked in place": (masked_in_place, {"allowed": CAUSAL}),
    "stabilised": (stabilised, {"allowed": SOME}),
    "heads flattened": (heads_flattened, {"bias": BIAS}),
    "keys first": (keys_first, {"allowed": CAUSAL}),
}


@pytest.mark.parametrize("form", FORMS)
def test_each_way_to_write_attention(form):
    attend, definition = FORMS[form]
    check(lambda: Net(attend), lambda net, x: net.expected(x, **definition))


@pytest.mark.parametrize("most", [1, 20, 120, 300])
@pytest.mark.parametrize("is_causal", [False, True])
def test_slices_cover_grouped_heads_and_stay_small(monkeypatch, most, is_causal):
    sizes, scores = [], attention.attention_scores
    monkeypatch.setattr(attention, "SLICE", most)
    monkeypatch.setattr(
        attention, "attention_scores", lambda *a: sizes.append((s := scores(*a)).numel()) or s
    )
    generator = torch.Generator().manual_seed(most)
    for _ in range(4):
        q, k = (torch.randn(B, heads, T, D, generator=generator) for heads in (H, 2))
        found = attention.largest_logit(q, k, SOME, is_causal, None)
        assert found == pytest.approx(brute_force(q, k, SOME & CAUSAL if is_causal else SOME))
    assert max(sizes) <= max(most, T)


def test_grouped_queries():
    attend = fused(is_causal=True, enable_gqa=True)
    check(lambda: Net(attend, key_heads=2), lambda net, x: net.expected(x, allowed=CAUSAL))


def test_dropout_takes_the_unfused_kernel_and_is_repeated():
    def make():
        net = Net(fused(is_causal=True, dropout_p=0.3))
        del net.layers[1]
        return net

    check(make, lambda net, x: net.expected(x, allowed=CAUSAL))


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointed_layers(reentrant):
    def run(layer, x):
        return checkpoint(layer, x, use_reentrant=reentrant)

    check(lambda: Net(run=run), Net.expected)


def test_autocast():
    def loss_of(model, x):
        with torch.autocast("cpu", torch.bfloat16):
            return squares(model, x)

    def expected(net, x):
        with torch.autocast("cpu", torch.bfloat16):
            return net.expected(x)

    check(lambda: Net().float(), expected, [x.float() for x in batches(2)], loss_of)


@pytest.mark.parametrize("need_weights", [False, True])
def test_multihead_attention_leaves_out_padding(need_weights):
    padding = torch.arange(T) >= torch.tensor([[2], [3], [1]])

    class Padded(nn.Module):
        def __init__(self):
            super().__init__()
            self.attention = nn.MultiheadAttention(8, 2, batch_first=True)

        def forward(self, x):
            return self.attention(x, x, x, padding, need_weights)[0]

    def expected(net, x):
        return {"attention": multihead(net.attention, x, x, ~padding[:, None, None])}

    check(Padded, expected)


def multihead(layer, x, memory, allowed=None):
    weights, biases = layer.in_proj_weight.chunk(3), layer.in_proj_bias.chunk(3)
    q, k = (
        F.linear(*each).unflatten(-1, (layer.num_heads, -1)).transpose(1, 2)
        for each in zip((x, memory), weights, biases, strict=False)
    )
    return brute_force(q, k, allowed, scale=layer.head_dim**-0.5)


def test_a_transformer_has_its_three_kinds():
    def run(model, x):
        return model(x, x.flip(1), tgt_mask=~CAUSAL, tgt_is_causal=True)

    def expected(model, x):
        found = {}
        for name, layer in model.named_modules():
            if isinstance(layer, nn.MultiheadAttention):
                allowed = CAUSAL if name == "decoder.layers.0.self_attn" else None
                layer.register_forward_pre_hook(
                    lambda m, a, n=name, w=allowed: found.update({n: multihead(m, *a[:2], w)})
                )
        run(model, x)
        assert len(found) == 3
        return found

    check(
        lambda: nn.Transformer(8, 2, 1, 1, 16, dropout=0.0, batch_first=True),
        expected,
        loss_of=lambda model, x: F.mse_loss(run(model, x), x),
    )


@pytest.mark.slow
@pytest.mark.parametrize("implementation", ["sdpa", "eager"])
@pytest.mark.parametrize("family", ["llama", "gpt2", "bert"])
def test_hugging_face(family, implementation):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 24, "num_hidden_layers": 2, "num_attention_heads": H, "vocab_size": 20}
    sizes |= {"initializer_range": 0.3, "bos_token_id": 1, "eos_token_id": 1}
    sizes |= {"num_key_value_heads": 2, "intermediate_size": 16}
    kept = torch.arange(T) < torch.tensor([[3], [T], [2]])
    kind = (
        transformers.AutoModelForMaskedLM if family == "bert" else transformers.AutoModelForCausalLM
    )

    def make():
        config = transformers.AutoConfig.for_model(family, **sizes)
        return kind.from_config(config, attn_implementation=implementation).eval()

    def expected(model, x):
        found, names = {}, {module: name for name, module in model.named_modules()}
        allowed = kept[:, None, None] & (True if family == "bert" else CAUSAL)

        def attend(module, q, k, v, *_, **__):
            found[names[module]] = brute_force(q, k, allowed)
            return imported_by_name(q, k, v, allowed, enable_gqa=True).transpose(1, 2), None

        transformers.AttentionInterface.register("brute_force", attend)
        model.set_attn_implementation("brute_force")
        model(x)
        assert len(found) == 2
        return found

    data = list(torch.randint(20, (2, B, T), generator=torch.Generator().manual_seed(0)))
    check(make, expected, data, lambda m, x: m(x, attention_mask=kept, labels=x).loss, 1e-4)


def test_micro_batches_merge_by_their_maximum():
    torch.manual_seed(0)
    parts = [x * factor for x, factor in zip(batches(3), (1, 3, 1), strict=True)]
    cockpit, (net,) = train(Net(), [parts])
    assert cockpit.output[0][KEY] == pytest.approx(net.expected(parts[1]), rel=1e-5)


def test_layers_without_a_module_are_numbered():
    class Flat(Net):
        def forward(self, x):
            return self.layers[1].forward(self.layers[0].forward(self.embed(x)))

    check(Flat, lambda net, x: dict(zip(("Flat", "Flat#2"), net.expected(x).values(), strict=True)))


class Routed(nn.Module):
    """Has softmaxes that are no attention: a router's, a soft look-up's and a contrastive one."""

    def __init__(self):
        super().__init__()
        self.router, self.experts = nn.Linear(8, 2), nn.Linear(8, 16)
        self.codes = nn.Parameter(torch.randn(5, 8))

    def forward(self, x):
        x = x.flatten(0, 1)
        x = (self.router(x).softmax(-1)[:, None] @ self.experts(x).view(-1, 2, 8))[:, 0]
        x = (x @ self.codes.T).softmax(-1) @ self.codes
        return (x @ x.T).softmax(-1).log()


def test_a_model_without_attention_is_not_replayed_and_nothing_is_said(sandboxes):
    for interval in (1, None):
        steps = [[x] for x in batches(10)]
        cockpit, _ = train(Routed(), steps, interval=interval, quantities=[Loss, AttentionLogits])
        assert all(KEY not in row for row in (*cockpit.output.values(), *cockpit.notes.values()))
    assert not sandboxes
    assert not train(Routed(), steps)[0].output


def test_a_graph_that_hides_its_layers_is_replayed_ever_more_rarely(sandboxes):
    net = Net(lambda q, k, v: q * k * v / 9, run=lambda *a: checkpoint(*a, use_reentrant=True))
    cockpit, _ = train(net, [[x] for x in batches(16)])
    assert not cockpit.output
    assert not cockpit.notes
    assert 0 < len(sandboxes) < 16


def test_attention_is_measured_once_it_is_unfrozen():
    def loss_of(model, x):
        model.body.requires_grad_(len(seen) >= 11)
        seen.append(x)
        return squares(model, x)

    seen, model = [], nn.Sequential()
    model.body, model.head = Net(), nn.Linear(8, 1)
    cockpit, _ = train(model, [[x] for x in batches(14)], loss_of)
    assert list(cockpit.output) == [12, 13]


def test_default_settings_measure_it():
    torch.manual_seed(0)
    data = batches(12)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        cockpit, before = train(Net(), [[x] for x in data], interval=None, quantities="full")
    steps, values = cockpit.history.series(KEY)
    assert values[0] == pytest.approx(before[steps[0]].expected(data[steps[0]]), rel=1e-5)
