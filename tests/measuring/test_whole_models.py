"""Stock architectures, built from small configurations."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from tests import reference
from tests.harness import Case, check_case, classes, cross_entropies
from tests.measuring.cases.parts import Net, tokens


def adamw(parameters):
    return torch.optim.AdamW(parameters, 1e-3)


def resnet18():
    from torchvision.models import resnet18

    def shares(model, parameters, x, y):
        return reference.row_shares(model, lambda: cross_entropies(model, x, y).mean(), parameters)

    batch, part = classes(3, 3, 33, 33), ["layer4.1.bn1.bias"]
    return Case(resnet18(num_classes=3), batch, shares=shares, optimizer=adamw, curvature_of=part)


def timm_vit():
    from timm.models import VisionTransformer

    model = VisionTransformer(8, 4, 1, 3, embed_dim=8, depth=2, num_heads=2, drop_path_rate=0.2)
    part = ["cls_token", "pos_embed", "blocks.0.attn.qkv.bias"]
    return Case(model, classes(5, 1, 8, 8), optimizer=adamw, curvature_of=part)


def transformer_encoder():
    def forward(m, x):
        return m.out(
            m.encoder(m.table(x), src_key_padding_mask=(x == 0) & (torch.arange(4) > 0))[:, 0]
        )

    encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(4, 2, 8, batch_first=True), 2)
    model = Net(forward, table=nn.Embedding(7, 4), encoder=encoder, out=nn.Linear(4, 3))
    return Case(model, tokens(), optimizer=adamw)


def padded_text():
    ids, mask = torch.randint(1, 11, (4, 4)), torch.arange(4) < torch.tensor([[4], [2], [3], [4]])
    return ids * mask, mask.long(), ids.masked_fill(~mask, -100)


def language_model(model, shift, part):
    def losses(m, ids, mask, labels):
        logits = m(ids, attention_mask=mask).logits
        logits, labels = (logits[:, :-1], labels[:, 1:]) if shift else (logits, labels)
        each = F.cross_entropy(logits.mT, labels, reduction="none")
        return each.sum(1) * len(ids) / (labels != -100).sum()

    def loss(m, ids, mask, labels):
        return m(input_ids=ids, attention_mask=mask, labels=labels).loss

    # The causal models compute their loss in float32 whatever their own dtype.
    tolerance = 1e-4 if shift else 1e-6
    return Case(
        model, padded_text, losses, loss, optimizer=adamw, curvature_of=part, tolerance=tolerance
    )


SIZES = {"vocab_size": 11, "hidden_size": 8, "num_hidden_layers": 2, "num_attention_heads": 2}
SIZES |= {
    "max_position_embeddings": 6,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "initializer_range": 0.3,
}


def gpt2():
    from transformers import GPT2Config, GPT2LMHeadModel

    return language_model(GPT2LMHeadModel(GPT2Config(**SIZES)), True, ["*.wte", "*.wpe"])


def gpt2_with_a_loss_in_float64():
    case = gpt2()
    case.loss, case.tolerance = None, 1e-6
    return case


def gpt2_with_checkpointing():
    def plain(model):
        model.activation_checkpointing_disable()
        return model

    case = gpt2()
    case.model.config.use_cache, case.plain = False, plain
    case.model.activation_checkpointing_enable()
    return case


def bert():
    from transformers import BertConfig, BertForMaskedLM

    model = BertForMaskedLM(BertConfig(**SIZES, intermediate_size=8))
    for layer in model.bert.encoder.layer:
        # Its gradient is rounding alone, and two roundings share no signal-to-noise ratio.
        layer.attention.self.key.bias.requires_grad_(False)
    return language_model(model, False, ["bert.embeddings"])


def llama():
    from transformers import LlamaConfig, LlamaForCausalLM

    model = LlamaForCausalLM(LlamaConfig(**SIZES, intermediate_size=8, num_key_value_heads=1))
    return language_model(model, True, ["*.0.self_attn.k_proj", "*.norm"])


@pytest.mark.sampled(3)
@pytest.mark.parametrize(
    "make_case",
    [
        pytest.param(resnet18, marks=pytest.mark.slow),
        *(timm_vit, transformer_encoder, bert, llama),
        *(gpt2, gpt2_with_a_loss_in_float64, gpt2_with_checkpointing),
    ],
)
def test_matches_brute_force_and_leaves_training_alone(make_case):
    check_case(make_case)
