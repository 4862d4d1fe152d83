"""Programs that learn, most with a trait that could pass for a fault."""

import torch
from torch import nn
from torch.nn import functional as F
from torch.optim import lr_scheduler as schedules

from benchmarks.corpus import datasets, steps
from benchmarks.corpus.datasets import Data
from benchmarks.corpus.models import (
    Apply,
    cnn,
    filled,
    mlp,
    resnet,
    with_lora,
)
from benchmarks.corpus.program import adam, adamw, healthy, nothing, sgd
from benchmarks.corpus.recipes import (
    DIGITS_CNN,
    DIGITS_MLP,
    FASHION_CNN,
    FASHION_MLP,
    INPAINTING,
    LINE_CLASSIFIER,
    TABLE_CLASSIFIER,
    TABLE_REGRESSION,
    TEXT_GPT,
    pretrained,
    train_only_the_head,
    with_new_head,
)


def short_contexts() -> Data:
    """Twelve characters, of which a few runs come up twice in any text."""
    return datasets.characters().first(1500).rows(lambda x, y: (x[:, :12], y[:, :12]))


def warm_up_then_cosine(optimizer: torch.optim.Optimizer) -> schedules.LRScheduler:
    stages = [
        schedules.LinearLR(optimizer, 1e-3, total_iters=30),
        schedules.CosineAnnealingLR(optimizer, 170),
    ]
    return schedules.SequentialLR(optimizer, stages, [30])


HEALTHY = [
    healthy("fashion_mlp", FASHION_MLP),
    healthy("digits_cnn", DIGITS_CNN, "half_of_relu_zero"),
    healthy("text_gpt", TEXT_GPT, "token_ids"),
    healthy("inpainting", INPAINTING, phases=()),
    healthy("line_classifier", LINE_CLASSIFIER, "token_ids"),
    healthy(
        "fashion_resnet",
        FASHION_CNN,
        model=resnet,
        lossfunc=nn.CrossEntropyLoss(label_smoothing=0.1),
        phases=("test",),
    ),
    healthy(
        "log_softmax_cnn",
        DIGITS_CNN,
        "log_softmax",
        model=lambda: cnn(8, 16).append(Apply(lambda x: F.log_softmax(x, dim=1))),
    ),
    healthy(
        "lora_gpt",
        TEXT_GPT,
        "one_zero_lora_factor",
        "token_ids",
        data=lambda: datasets.characters().rows(lambda x, y: (y.flip(1), x.flip(1))),
        model=lambda: with_lora(pretrained(TEXT_GPT)),
    ),
    healthy(
        "zero_head_regression",
        TABLE_REGRESSION,
        "zero_last_layer",
        model=lambda: filled(mlp(9, 32, 32, 1), {"5.weight": 0, "5.bias": 0}),
        optimizer=sgd(0.02, momentum=0.9),
    ),
    healthy(
        "frozen_resnet",
        FASHION_CNN,
        "frozen_backbone",
        model=lambda: with_new_head(pretrained(DIGITS_CNN.but(model=resnet))),
        optimizer=sgd(0.003, momentum=0.9),
        before_training=train_only_the_head,
    ),
    healthy(
        "eval_mode_gpt",
        TEXT_GPT,
        "eval_mode_without_effect",
        "token_ids",
        after_optimizer=nn.Module.eval,
        before_training=nothing,
    ),
    healthy(
        "accumulating_cnn",
        FASHION_CNN,
        "accumulation",
        step=steps.accumulating,
        steps=100,
        batch_size=16,
    ),
    healthy(
        "scaled_regression",
        TABLE_REGRESSION,
        "early_overflow",
        step=steps.mixed_precision,
        loss_scale=2.0**20,
    ),
    healthy(
        "warm_up_cosine_gpt",
        TEXT_GPT,
        "warm_up",
        "cosine_to_zero",
        "token_ids",
        schedule=warm_up_then_cosine,
        steps=200,
    ),
    healthy(
        "restarts_regression",
        TABLE_REGRESSION,
        "cyclic",
        "warm_restarts",
        schedule=lambda o: schedules.CosineAnnealingWarmRestarts(o, 50),
        steps=300,
    ),
    healthy(
        "one_cycle_cnn",
        FASHION_CNN,
        "warm_up",
        schedule=lambda o: schedules.OneCycleLR(o, 0.1, 150),
    ),
    healthy(
        "slow_start_sigmoid",
        DIGITS_MLP,
        "plateau",
        model=lambda: mlp(64, 32, 32, 10, activation=nn.Sigmoid),
        optimizer=sgd(0.25),
        steps=900,
    ),
    healthy(
        "full_batch_classifier",
        FASHION_MLP,
        "sharpness_at_limit",
        "alpha_above_zero",
        "full_batch",
        data=lambda: datasets.fashion().first(512),
        model=lambda: mlp(196, 16, 10, activation=nn.Tanh),
        optimizer=sgd(0.5),
        batch_size=512,
        shuffle=False,
        steps=100,
    ),
    healthy(
        "unit_pixels_cnn",
        FASHION_CNN,
        "unit_pixels",
        data=datasets.unit_fashion,
        model=lambda: cnn(8, 16, batch_norm=False),
        optimizer=adam(5e-3),
    ),
    healthy(
        "one_hot_linear",
        FASHION_MLP,
        "one_hot",
        data=datasets.one_hot_characters,
        model=lambda: mlp(1152, 96),
        optimizer=sgd(0.5, momentum=0.9),
        steps=300,
    ),
    healthy(
        "heavy_dropout_regression",
        TABLE_REGRESSION,
        "validation_below_training",
        model=lambda: mlp(9, 32, 32, 1, dropout=0.4),
    ),
    healthy(
        "converged_softmax",
        DIGITS_MLP,
        "converged",
        model=lambda: mlp(64, 10),
        optimizer=adam(2e-2, weight_decay=1e-2),
        steps=600,
    ),
    healthy(
        "evaluated_on_training_rows",
        TABLE_REGRESSION,
        "training_set_evaluated",
        data=lambda: datasets.table().first(1500),
        phases=("train", "validation"),
        evaluations=5,
    ),
    healthy("short_contexts", TEXT_GPT, "repeated_rows", "token_ids", data=short_contexts),
    healthy(
        "autoencoder",
        INPAINTING,
        "image_autoencoder",
        "unit_pixels",
        data=lambda: datasets.unit_fashion().rows(lambda x, _: (x, x.flatten(1))),
        model=lambda: mlp(196, 32, 196).append(nn.Sigmoid()),
        optimizer=adam(3e-3),
    ),
    healthy(
        "huber_batch_norm",
        TABLE_REGRESSION,
        model=lambda: mlp(9, 32, 32, 1, batch_norm=True, activation=nn.SiLU),
        lossfunc=nn.HuberLoss(),
        optimizer=adamw(3e-3),
        step=steps.clearing_last,
    ),
    healthy("replicated_regression", TABLE_REGRESSION, replicas=2),
    healthy(
        "one_against_the_rest",
        TABLE_CLASSIFIER,
        data=lambda: datasets.digits().targets(lambda y: (y == 3).float().unsqueeze(1)),
        model=lambda: mlp(64, 32, 1),
        optimizer=adam(2e-3),
        batch_size=8,
        steps=300,
    ),
    healthy(
        "unfrozen_halfway",
        FASHION_MLP,
        "frozen_backbone",
        model=lambda: with_new_head(pretrained(FASHION_MLP)),
        optimizer=lambda model: torch.optim.Adam(model.parameters(), 1e-3),
        step=steps.unfreezing_halfway,
    ),
    healthy("clamped_weights", DIGITS_MLP, "clamping", step=steps.clamping_the_weights),
    healthy("linear_decay", INPAINTING, schedule=lambda o: schedules.PolynomialLR(o, 200)),
    healthy(
        "likelihood_loss",
        FASHION_MLP,
        model=lambda: mlp(196, 64, 10, activation=nn.LeakyReLU).append(nn.LogSoftmax(1)),
        lossfunc=nn.NLLLoss(),
        optimizer=sgd(0.02, momentum=0.9, nesterov=True),
    ),
    healthy(
        "absolute_error",
        TABLE_REGRESSION,
        lossfunc=nn.L1Loss(),
        model=lambda: mlp(9, 32, 32, 1, activation=nn.Tanh),
    ),
]
