"""Sound programs, from which each entry of the corpus departs in a line or two."""

import copy
from collections.abc import Callable
from functools import cache

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from benchmarks.corpus import batches, control, datasets, steps
from benchmarks.corpus.models import (
    GPT,
    PaddedEncoder,
    Recurrent,
    RowReader,
    TimeConvolution,
    Transformer,
    cnn,
    mlp,
    token_model,
)
from benchmarks.corpus.program import Program, adam, adamw, sgd
from benchmarks.corpus.run import ProgramRun


def next_token_loss(logits: Tensor, targets: Tensor) -> Tensor:
    return F.cross_entropy(logits.flatten(0, 1), targets.flatten())


def shifting_loss(logits: Tensor, labels: Tensor) -> Tensor:
    """For labels that are a copy of the input, as in Hugging Face's models."""
    return next_token_loss(logits[:, :-1], labels[:, 1:])


_CLASSES, _SQUARES, _BINARY = nn.CrossEntropyLoss(), nn.MSELoss(), nn.BCEWithLogitsLoss()

DIGITS_MLP = Program(datasets.digits, lambda: mlp(64, 64, 32, 10), sgd(0.1), _CLASSES)
FASHION_MLP = Program(datasets.fashion, lambda: mlp(196, 64, 64, 10), adam(1e-3), _CLASSES)
DIGITS_CNN = Program(datasets.digits, lambda: cnn(8, 16), adam(3e-3), _CLASSES, 150, 32)
FASHION_CNN = Program(
    datasets.fashion, lambda: cnn(8, 16), sgd(0.03, momentum=0.9), _CLASSES, 150, 32
)
DIGITS_LSTM = Program(datasets.digits, RowReader, adam(1e-2), _CLASSES, 150, 32)
TEXT_ENCODER = Program(datasets.characters, Transformer, adam(3e-3), next_token_loss, 150, 16)
TEXT_GPT = Program(
    datasets.characters, GPT, adamw(3e-3), next_token_loss, 150, 16, step=steps.clipped
)
LINE_CLASSIFIER = Program(
    datasets.code_or_prose, lambda: Transformer(1), adamw(2e-3), _BINARY, 150, 16
)
TABLE_REGRESSION = Program(datasets.table, lambda: mlp(9, 32, 32, 1), adam(3e-3), _SQUARES)
TABLE_CLASSIFIER = Program(
    datasets.footwear, lambda: mlp(9, 32, 1), sgd(0.05, momentum=0.9), _BINARY
)
INPAINTING = Program(
    datasets.digit_halves, lambda: mlp(32, 64, 32), sgd(0.1, momentum=0.9), _SQUARES
)
TEXT_LSTM = Program(
    datasets.characters,
    lambda: token_model(Recurrent(nn.LSTM)),
    adam(1e-2),
    next_token_loss,
    150,
    16,
)
TEXT_CNN = TEXT_LSTM.but(
    model=lambda: token_model(TimeConvolution(), TimeConvolution()), optimizer=adam(5e-3)
)
PHRASE_GPT = TEXT_GPT.but(
    data=datasets.phrases, lossfunc=shifting_loss, collate=batches.without_padding
)
PADDED_CLASSIFIER = LINE_CLASSIFIER.but(
    data=datasets.padded_code_or_prose, model=PaddedEncoder, collate=batches.with_attention_mask
)
PPO = Program(
    control.no_data, control.ActorCritic, adam(3e-3), control.ppo_loss, 400, 128, phases=()
)
Q_LEARNING = Program(
    control.no_data, lambda: mlp(2, 64, 64, 3), adam(2e-3), control.q_loss, 600, phases=()
)


@cache
def _trained(program: Program) -> nn.Module:
    with torch.random.fork_rng([]):
        model = ProgramRun(program.but(phases=())).train().model
    model.zero_grad()
    return model


def pretrained(program: Program) -> nn.Module:
    return copy.deepcopy(_trained(program))


def with_new_head(backbone: nn.Module) -> nn.Module:
    """The backbone frozen, and its last layer replaced."""
    replace_head(backbone.requires_grad_(False))
    return backbone


def replace_head(model: nn.Sequential) -> None:
    model[-1] = nn.Linear(model[-1].in_features, model[-1].out_features)


def train_only_the_head(model: nn.Sequential) -> None:
    model.eval()[-1].train()


def with_fast_attention(rate: float, fast: float) -> Callable[[nn.Module], torch.optim.Optimizer]:
    """The projections to queries, keys and values are in a group with a far higher rate."""

    def recipe(model: nn.Module) -> torch.optim.Optimizer:
        named = list(model.named_parameters())
        others, own = (
            [p for name, p in named if ("qkv" in name) is side] for side in (False, True)
        )
        return torch.optim.Adam([{"params": others}, {"params": own, "lr": fast}], rate)

    return recipe


def stored_as(dtype: torch.dtype, base: Program) -> dict[str, Callable[..., object]]:
    """The changes that keep the weights in `dtype`, and the loss in float32."""
    return {
        "model": lambda: base.model().to(dtype),
        "data": lambda: base.data().inputs(lambda x: x.to(dtype) if x.is_floating_point() else x),
        "lossfunc": lambda output, y: base.lossfunc(output.float(), y),
    }
