"""Programs with one planted fault each."""

import torch
from torch import nn
from torch.nn import functional as F
from torch.optim import lr_scheduler as schedules

from benchmarks.corpus import datasets, steps
from benchmarks.corpus.datasets import Data
from benchmarks.corpus.models import (
    Apply,
    PlainList,
    Transformer,
    cnn,
    filled,
    initialised,
    inserted,
    mlp,
    with_lora,
)
from benchmarks.corpus.program import adam, faulty, nothing, sgd
from benchmarks.corpus.recipes import (
    DIGITS_CNN,
    DIGITS_MLP,
    FASHION_MLP,
    INPAINTING,
    LINE_CLASSIFIER,
    TABLE_CLASSIFIER,
    TABLE_REGRESSION,
    TEXT_ENCODER,
    TEXT_GPT,
    pretrained,
    replace_head,
    stored_as,
    with_fast_attention,
)


def with_a_missing_value() -> Data:
    data = datasets.table().first(3000)
    data.train[0][1234, 4] = torch.nan
    return data


def oversampled_before_the_split() -> Data:
    x, y = datasets.digits().train
    rows = torch.cat([torch.arange(len(y)), (y < 4).nonzero().flatten()])
    return datasets.split(x[rows], y[rows])


def validated_on_its_first_rows() -> Data:
    x, y = datasets.table().first(2000).train
    return Data((x, y), (x[:256], y[:256]))


def with_the_target_in_other_units() -> Data:
    rounded = datasets.raw_table().rows(lambda x, y: (torch.cat([x, (y / 255).round()], 1), y))
    return rounded.standard_inputs().standard_targets()


def shuffled_apart() -> Data:
    return datasets.fashion().rows(lambda x, y: (x[torch.randperm(len(x))], y))


FAULTY = [
    faulty(
        "non_finite.root_inside_where",
        DIGITS_MLP,
        model=lambda: inserted(
            mlp(64, 64, 32, 10), 2, Apply(lambda x: torch.where(x > 0, x.sqrt(), 0))
        ),
    ),
    faulty("non_finite.missing_value", TABLE_REGRESSION, data=with_a_missing_value),
    faulty(
        "non_finite.log_after_relu",
        DIGITS_CNN,
        model=lambda: inserted(cnn(8, 16), 3, Apply(torch.log)),
    ),
    faulty("lr_too_high.regression_sgd", TABLE_REGRESSION, optimizer=sgd(1.5)),
    faulty("lr_too_high.mlp_adam", FASHION_MLP, optimizer=adam(1.0)),
    faulty("lr_too_high.encoder_sgd", TEXT_ENCODER, optimizer=sgd(10.0, momentum=0.9)),
    faulty("lr_too_low.mlp_sgd", DIGITS_MLP, optimizer=sgd(1e-4)),
    faulty("lr_too_low.encoder_adam", TEXT_ENCODER, optimizer=adam(1e-6)),
    faulty(
        "vanishing_gradients.sigmoid_mlp",
        DIGITS_MLP,
        model=lambda: mlp(64, *[32] * 8, 10, activation=nn.Sigmoid),
    ),
    faulty(
        "vanishing_gradients.deep_relu_regression",
        TABLE_REGRESSION,
        model=lambda: mlp(9, *[32] * 16, 1),
        optimizer=sgd(0.03),
    ),
    faulty(
        "dead_units.negative_bias",
        DIGITS_MLP,
        model=lambda: filled(mlp(64, 64, 32, 10), {"3.bias": -0.8}),
    ),
    faulty(
        "dead_units.negative_norm_shift",
        DIGITS_CNN,
        model=lambda: filled(cnn(8, 16), {"4.bias": -6.0}),
    ),
    faulty(
        "saturated_units.tanh_large_weights",
        DIGITS_MLP,
        model=lambda: inserted(
            mlp(64, 10),
            1,
            initialised(mlp(64, 64, 64, activation=nn.Tanh), lambda w: w.normal_(std=3)),
        ).insert(2, nn.Tanh()),
    ),
    faulty(
        "saturated_units.sigmoid_large_bias",
        TABLE_REGRESSION,
        model=lambda: filled(mlp(9, 32, 32, 1, activation=nn.Sigmoid), {"1.bias": 10.0}),
    ),
    faulty(
        "bad_init.constant_weights",
        DIGITS_MLP,
        model=lambda: initialised(mlp(64, 64, 32, 10), lambda w: w.fill_(0.02)),
    ),
    faulty(
        "bad_init.lora_mlp",
        FASHION_MLP,
        data=lambda: datasets.fashion().inputs(lambda x: x.mT),
        model=lambda: with_lora(pretrained(FASHION_MLP), down_std=0),
    ),
    faulty(
        "overfitting.few_images",
        FASHION_MLP,
        data=lambda: datasets.fashion().first(192),
        optimizer=adam(3e-3),
        steps=400,
        evaluations=20,
    ),
    faulty(
        "overfitting.few_rows",
        TABLE_REGRESSION,
        data=lambda: datasets.table().first(48),
        model=lambda: mlp(9, 128, 128, 1),
        steps=600,
        batch_size=16,
        evaluations=20,
    ),
    faulty("data_leakage.oversampled_before_split", DIGITS_CNN, data=oversampled_before_the_split),
    faulty("data_leakage.first_rows_reused", TABLE_REGRESSION, data=validated_on_its_first_rows),
    faulty(
        "target_leakage.other_units",
        TABLE_REGRESSION,
        data=with_the_target_in_other_units,
        model=lambda: mlp(10, 32, 32, 1),
    ),
    faulty(
        "eval_mode.dropout_after_validation",
        FASHION_MLP,
        model=lambda: mlp(196, 64, 64, 10, dropout=0.3),
        before_training=nothing,
        arises_in_the_loop=True,
    ),
    faulty(
        "eval_mode.batch_norm_from_the_start",
        DIGITS_CNN,
        after_optimizer=nn.Module.eval,
        before_training=nothing,
    ),
    faulty(
        "train_mode_in_eval.dropout_mlp",
        DIGITS_MLP,
        model=lambda: mlp(64, 64, 32, 10, dropout=0.2),
        before_evaluation=nothing,
    ),
    faulty(
        "train_mode_in_eval.batch_norm_regression",
        TABLE_REGRESSION,
        model=lambda: mlp(9, 32, 32, 1, batch_norm=True),
        before_evaluation=nothing,
    ),
    faulty("zero_grad_missing.mlp_sgd", DIGITS_MLP, step=steps.never_clearing),
    faulty("zero_grad_missing.gpt_adamw", TEXT_GPT, step=steps.never_clearing),
    faulty("gradients_discarded.before_the_step", DIGITS_CNN, step=steps.clearing_before_the_step),
    faulty(
        "gradients_discarded.accumulating_regression",
        TABLE_REGRESSION,
        step=steps.clearing_each_micro_batch,
        batch_size=16,
    ),
    faulty("not_updating.mlp", FASHION_MLP, step=steps.never_stepping),
    faulty("not_in_optimizer.replaced_head", DIGITS_CNN, after_optimizer=replace_head),
    faulty(
        "not_in_optimizer.plain_list_mlp",
        DIGITS_MLP,
        model=lambda: inserted(mlp(64, 64, 10), 3, PlainList(nn.Linear(64, 64), nn.ReLU())),
    ),
    faulty(
        "detached_graph.detach",
        FASHION_MLP,
        model=lambda: inserted(mlp(196, 64, 64, 10), 3, Apply(torch.Tensor.detach)),
    ),
    faulty(
        "detached_graph.loss_made_anew",
        TABLE_REGRESSION,
        lossfunc=lambda output, y: F.mse_loss(output, y).detach().requires_grad_(),
    ),
    faulty(
        "inplace_modification.after_sigmoid",
        DIGITS_MLP,
        model=lambda: inserted(
            mlp(64, 64, 10, activation=nn.Sigmoid), 3, Apply(lambda x: x.sub_(0.5))
        ),
    ),
    faulty(
        "scheduler_misconfigured.step_lr_per_batch",
        DIGITS_MLP,
        schedule=lambda o: schedules.StepLR(o, 5, 0.1),
    ),
    faulty(
        "scheduler_misconfigured.decay_over_epochs",
        TEXT_GPT,
        schedule=lambda o: schedules.LambdaLR(o, lambda t: max(0, 1 - t / 10)),
    ),
    faulty(
        "double_softmax.mlp", FASHION_MLP, model=lambda: mlp(196, 64, 64, 10).append(nn.Softmax(1))
    ),
    faulty(
        "double_softmax.sigmoid_table",
        TABLE_CLASSIFIER,
        model=lambda: mlp(9, 32, 1).append(nn.Sigmoid()),
    ),
    faulty(
        "loss_broadcast.mse", TABLE_REGRESSION, data=lambda: datasets.table().targets(torch.flatten)
    ),
    faulty(
        "loss_broadcast.absolute_error",
        TABLE_REGRESSION,
        data=lambda: datasets.table().targets(torch.flatten),
        lossfunc=nn.L1Loss(),
        optimizer=sgd(0.02, momentum=0.9),
    ),
    faulty("input_scale.bytes_mlp", FASHION_MLP, data=datasets.raw_fashion),
    faulty(
        "input_scale.divided_twice_mlp",
        FASHION_MLP,
        data=lambda: datasets.unit_fashion().inputs(lambda x: x / 255),
        optimizer=sgd(0.1),
    ),
    faulty(
        "target_scale.raw_units",
        TABLE_REGRESSION,
        data=lambda: datasets.raw_table().standard_inputs(),
    ),
    faulty(
        "target_scale.tiny_units",
        INPAINTING,
        data=lambda: datasets.digit_halves().targets(lambda y: y * 1e-4),
        optimizer=adam(1e-3),
    ),
    faulty(
        "unshuffled_data.digits_mlp",
        DIGITS_MLP,
        data=lambda: datasets.digits().sorted_by_class(),
        shuffle=False,
        batch_size=32,
    ),
    faulty(
        "samples_mix.encoder_batch_first",
        LINE_CLASSIFIER,
        model=lambda: Transformer(1, batch_first=False),
    ),
    faulty(
        "updates_lost.bfloat16_sgd",
        DIGITS_MLP,
        optimizer=sgd(0.01),
        steps=300,
        **stored_as(torch.bfloat16, DIGITS_MLP),
    ),
    faulty(
        "cannot_overfit.normalised_logits",
        DIGITS_MLP,
        model=lambda: mlp(64, 64, 32, 10).append(Apply(F.normalize)),
    ),
    faulty("labels_unrelated.shuffled_apart", FASHION_MLP, data=shuffled_apart, steps=300),
    faulty(
        "labels_unrelated.pairs_broken",
        INPAINTING,
        data=lambda: datasets.digit_halves().rows(lambda x, y: (x, y[torch.randperm(len(y))])),
        model=lambda: mlp(32, 16, 32),
        steps=300,
    ),
    faulty("loss_spikes.junk_targets", FASHION_MLP, step=steps.with_junk_targets),
    faulty("attention_growth.fast_attention", TEXT_GPT, optimizer=with_fast_attention(3e-3, 0.3)),
    faulty("device_mismatch.model_moved", DIGITS_MLP, model=lambda: mlp(64, 64, 10).to("meta")),
    faulty(
        "replica_drift.around_the_wrapper", DIGITS_MLP, replicas=2, step=steps.around_the_wrapper
    ),
]
