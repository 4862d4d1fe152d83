"""Programs that learn, most with a trait that could pass for a fault."""

import torch
from torch import nn
from torch.optim import lr_scheduler as schedules

from benchmarks.corpus import datasets, steps
from benchmarks.corpus.models import (
    Checkpointed,
    cnn,
    filled,
    initialised,
    mlp,
    with_lora,
)
from benchmarks.corpus.program import adam, healthy, nothing, rmsprop, sgd
from benchmarks.corpus.recipes import (
    DIGITS_CNN,
    DIGITS_LSTM,
    DIGITS_MLP,
    FASHION_CNN,
    FASHION_MLP,
    INPAINTING,
    TABLE_CLASSIFIER,
    TABLE_REGRESSION,
    TEXT_ENCODER,
    pretrained,
    train_only_the_head,
    with_new_head,
)


def with_few_shoes() -> datasets.Data:
    """One row in twenty is a shoe, so that a shuffled batch often holds one class."""

    def thin_out(x: torch.Tensor, y: torch.Tensor) -> datasets.Rows:
        kept = (y.flatten() == 0) | (torch.arange(len(y)) % 8 == 0)
        return x[kept], y[kept]

    return datasets.footwear().rows(thin_out)


def slow_backbone(model: nn.Sequential) -> torch.optim.Optimizer:
    backbone = {"params": model[:-1].parameters(), "lr": 1e-5}
    return torch.optim.AdamW([backbone, {"params": model[-1].parameters()}], 1e-2)


HEALTHY = [
    healthy("digits_mlp", DIGITS_MLP),
    healthy("fashion_cnn", FASHION_CNN, "half_of_relu_zero"),
    healthy("text_encoder", TEXT_ENCODER, "token_ids"),
    healthy("table_regression", TABLE_REGRESSION),
    healthy("digits_lstm", DIGITS_LSTM, phases=()),
    healthy(
        "log_softmax_mlp",
        FASHION_MLP,
        "log_softmax",
        model=lambda: mlp(196, 64, 10).append(nn.LogSoftmax(1)),
    ),
    healthy(
        "lora_mlp",
        FASHION_MLP,
        "one_zero_lora_factor",
        data=lambda: datasets.fashion().inputs(lambda x: x.mT),
        model=lambda: with_lora(pretrained(FASHION_MLP)),
        optimizer=adam(1e-2),
    ),
    healthy(
        "zero_head_cnn",
        DIGITS_CNN,
        "zero_last_layer",
        model=lambda: filled(cnn(8, 16), {"8.weight": 0, "8.bias": 0}),
    ),
    healthy(
        "frozen_cnn",
        DIGITS_CNN,
        "frozen_backbone",
        model=lambda: with_new_head(pretrained(FASHION_CNN)),
        optimizer=adam(2e-2),
        before_training=train_only_the_head,
    ),
    healthy("eval_mode_mlp", DIGITS_MLP, "eval_mode_without_effect", before_training=nothing),
    healthy(
        "accumulating_encoder",
        TEXT_ENCODER,
        "accumulation",
        "token_ids",
        step=steps.accumulating,
        steps=120,
        batch_size=6,
    ),
    healthy(
        "scaled_mlp", DIGITS_MLP, "early_overflow", step=steps.mixed_precision, loss_scale=2.0**24
    ),
    healthy(
        "warm_up_encoder",
        TEXT_ENCODER,
        "warm_up",
        "token_ids",
        schedule=lambda o: schedules.LambdaLR(o, lambda t: min(t / 60, 1)),
    ),
    healthy(
        "cosine_mlp",
        FASHION_MLP,
        "cosine_to_zero",
        schedule=lambda o: schedules.CosineAnnealingLR(o, 300),
        steps=300,
    ),
    healthy(
        "triangular_cnn",
        FASHION_CNN,
        "cyclic",
        schedule=lambda o: schedules.CyclicLR(o, 1e-4, 0.05, 25),
    ),
    healthy(
        "step_decay_mlp",
        DIGITS_MLP,
        optimizer=sgd(0.05, momentum=0.9, weight_decay=5e-4),
        schedule=lambda o: schedules.MultiStepLR(o, [150, 225]),
        steps=300,
    ),
    healthy(
        "small_start_tanh",
        DIGITS_MLP,
        "plateau",
        model=lambda: initialised(
            mlp(64, 32, 32, 10, activation=nn.Tanh), lambda w: w.normal_(std=0.02)
        ),
        steps=500,
    ),
    healthy(
        "full_batch_tanh",
        INPAINTING,
        "sharpness_at_limit",
        "alpha_above_zero",
        "full_batch",
        data=lambda: datasets.digit_halves().first(400),
        model=lambda: mlp(32, 16, 32, activation=nn.Tanh),
        optimizer=sgd(2.0),
        batch_size=400,
        shuffle=False,
    ),
    healthy(
        "unit_pixels_mlp",
        FASHION_MLP,
        "unit_pixels",
        data=datasets.unit_fashion,
        optimizer=sgd(0.05, momentum=0.9),
    ),
    healthy(
        "one_hot_mlp",
        FASHION_MLP,
        "one_hot",
        data=datasets.one_hot_characters,
        model=lambda: mlp(1152, 32, 96),
        optimizer=adam(5e-3),
        steps=300,
    ),
    healthy(
        "heavy_dropout_mlp",
        FASHION_MLP,
        "validation_below_training",
        model=lambda: mlp(196, 64, 64, 10, dropout=0.5),
    ),
    healthy(
        "converged_linear",
        TABLE_REGRESSION,
        "converged",
        model=lambda: mlp(9, 1),
        optimizer=sgd(0.02, momentum=0.9),
        steps=600,
    ),
    healthy(
        "evaluated_on_training_set",
        DIGITS_CNN,
        "training_set_evaluated",
        phases=("train", "validation"),
        evaluations=5,
    ),
    healthy(
        "binary_pixels",
        DIGITS_MLP,
        "repeated_rows",
        data=lambda: datasets.unit_digits().inputs(lambda x: (x > 0.5).float()),
        steps=300,
    ),
    healthy(
        "rmsprop_classifier", TABLE_CLASSIFIER, optimizer=rmsprop(3e-3), step=steps.clearing_last
    ),
    healthy(
        "small_batch_sigmoid",
        DIGITS_MLP,
        model=lambda: mlp(64, 32, 10, activation=nn.Sigmoid),
        optimizer=sgd(0.2),
        batch_size=4,
        steps=500,
    ),
    healthy("replicated_mlp", DIGITS_MLP, replicas=2),
    healthy(
        "rare_class",
        TABLE_CLASSIFIER,
        data=with_few_shoes,
        optimizer=adam(2e-3),
        batch_size=16,
        steps=400,
    ),
    healthy(
        "two_rates",
        FASHION_MLP,
        model=lambda: with_new_head(pretrained(FASHION_MLP)).requires_grad_(),
        optimizer=slow_backbone,
    ),
    healthy("bfloat16_autocast", DIGITS_MLP, step=steps.in_bfloat16),
    healthy(
        "reduced_on_plateau",
        TABLE_REGRESSION,
        schedule=lambda o: schedules.ReduceLROnPlateau(o, patience=40),
        steps=500,
    ),
    healthy(
        "checkpointed", DIGITS_MLP, model=lambda: Checkpointed(*mlp(64, 64, 32, 10, dropout=0.1))
    ),
    healthy("one_row_a_step", DIGITS_MLP, optimizer=sgd(0.01), batch_size=1, steps=600),
]
