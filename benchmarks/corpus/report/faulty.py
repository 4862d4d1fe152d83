"""Programs with one planted fault each."""

import torch
from torch import nn
from torch.nn import functional as F
from torch.optim import lr_scheduler as schedules

from benchmarks.corpus import datasets, steps
from benchmarks.corpus.datasets import Data
from benchmarks.corpus.models import (
    GPT,
    Apply,
    PlainList,
    Residual,
    RowReader,
    Transformer,
    cnn,
    filled,
    initialised,
    inserted,
    mlp,
    resnet,
    with_lora,
)
from benchmarks.corpus.program import adam, adamw, faulty, nothing, ordinary, sgd
from benchmarks.corpus.recipes import (
    DIGITS_CNN,
    DIGITS_LSTM,
    FASHION_CNN,
    FASHION_MLP,
    INPAINTING,
    LINE_CLASSIFIER,
    TABLE_CLASSIFIER,
    TABLE_REGRESSION,
    TEXT_ENCODER,
    TEXT_GPT,
    pretrained,
    stored_as,
    with_fast_attention,
    with_new_head,
)


def naive_binary_loss(logits: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
    p = logits.sigmoid()
    return -(y * p.log() + (1 - y) * (1 - p).log()).mean()


def with_noisy_labels() -> Data:
    def mislabel(x: torch.Tensor, y: torch.Tensor) -> datasets.Rows:
        return x, torch.where(torch.rand(len(y)) < 0.3, torch.randint_like(y, 10), y)

    return datasets.digits().first(256).training_rows(mislabel)


def with_overlapping_slices() -> Data:
    x, y = datasets.fashion().train
    return Data((x[:2000], y[:2000]), (x[1850:2200], y[1850:2200]))


def drawn_from_one_pool() -> Data:
    x, y = datasets.characters().first(1200).train
    rows = torch.randperm(len(x))[:256]
    return Data((x, y), (x[rows], y[rows]))


def with_a_column_made_from_the_label() -> Data:
    def add_column(x: torch.Tensor, y: torch.Tensor) -> datasets.Rows:
        return torch.cat([x[:, :4], y + 0.05 * x[:, :1], x[:, 4:]], 1), y

    return datasets.footwear().rows(add_column).standard_inputs()


def with_mostly_negative_weights() -> nn.Module:
    model = mlp(196, 64, 64, 10)
    nn.init.uniform_(model[3].weight, -0.2, 0.05)
    return model


def saturated(model: nn.Sequential, std: float) -> nn.Module:
    initialised(model[:-1], lambda weight: weight.normal_(std=std))
    return model


class ResidualAfterReLU(Residual):
    def forward(self, x: torch.Tensor) -> torch.Tensor:
        out = self.relu(self.bn2(self.conv2(self.relu(self.bn1(self.conv1(x))))))
        out += x
        return out


class EncoderWithoutGrad(Transformer):
    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        with torch.no_grad():
            features = self.encoder(self.embedding(tokens) + self.position)
        return self.head(features.mean(1))


def blocks_in_a_list() -> nn.Module:
    model = GPT()
    model.blocks = PlainList(*model.blocks)
    return model


def viewed_as_channels_first(x: torch.Tensor) -> torch.Tensor:
    return x.view(x.shape[1], len(x), -1).mean(0)


FAULTY = [
    faulty("non_finite.row_masked_whole", TEXT_GPT, model=lambda: GPT(first_hidden=0)),
    faulty(
        "non_finite.naive_loss",
        TABLE_CLASSIFIER,
        lossfunc=naive_binary_loss,
        optimizer=adam(0.02),
        steps=300,
        arises_in_the_loop=True,
    ),
    faulty("lr_too_high.gpt_adamw", TEXT_GPT, optimizer=adamw(1.0)),
    faulty("lr_too_high.cnn_sgd", FASHION_CNN, optimizer=sgd(20.0, momentum=0.9)),
    faulty("lr_too_high.inpainting_sgd", INPAINTING, optimizer=sgd(20.0, momentum=0.9)),
    faulty("lr_too_low.cnn_sgd", FASHION_CNN, optimizer=sgd(2e-6, momentum=0.9)),
    faulty("lr_too_low.regression_adam", TABLE_REGRESSION, optimizer=adam(1e-6)),
    faulty(
        "vanishing_gradients.sigmoid_cnn",
        DIGITS_CNN,
        model=lambda: cnn(*[8] * 7, activation=nn.Sigmoid, batch_norm=False),
        optimizer=sgd(0.05, momentum=0.9),
    ),
    faulty(
        "vanishing_gradients.deep_tanh",
        FASHION_MLP,
        model=lambda: mlp(196, *[24] * 20, 10, activation=nn.Tanh),
        optimizer=sgd(0.05),
    ),
    faulty(
        "dead_units.negative_weights",
        FASHION_MLP,
        model=with_mostly_negative_weights,
        optimizer=sgd(0.05),
    ),
    faulty(
        "dead_units.negative_bias_regression",
        TABLE_REGRESSION,
        model=lambda: filled(mlp(9, 64, 32, 1), {"1.bias": -4.0}),
    ),
    faulty(
        "saturated_units.sigmoid_unit_normal",
        FASHION_MLP,
        model=lambda: saturated(mlp(196, 64, 10, activation=nn.Sigmoid), 2.0),
        optimizer=sgd(0.1),
    ),
    faulty(
        "saturated_units.tanh_cnn",
        DIGITS_CNN,
        model=lambda: saturated(cnn(8, 16, activation=nn.Tanh, batch_norm=False), 3.0),
    ),
    faulty(
        "bad_init.all_zero",
        TABLE_REGRESSION,
        model=lambda: initialised(mlp(9, 32, 32, 1), nn.init.zeros_),
    ),
    faulty(
        "bad_init.constant_filters",
        FASHION_CNN,
        model=lambda: initialised(cnn(8, 16), lambda w: w.fill_(0.05)),
    ),
    faulty(
        "bad_init.lora_gpt", TEXT_GPT, model=lambda: with_lora(pretrained(TEXT_GPT), down_std=0)
    ),
    faulty(
        "overfitting.little_text", TEXT_GPT, data=lambda: datasets.characters().first(32), steps=300
    ),
    faulty(
        "overfitting.noisy_labels",
        DIGITS_CNN,
        data=with_noisy_labels,
        model=lambda: cnn(16, 32),
        optimizer=adam(1e-2),
        steps=300,
        evaluations=15,
    ),
    faulty(
        "data_leakage.overlapping_test_slice",
        FASHION_MLP,
        data=with_overlapping_slices,
        phases=("test",),
    ),
    faulty("data_leakage.one_pool_of_text", TEXT_ENCODER, data=drawn_from_one_pool),
    faulty(
        "target_leakage.column_from_label",
        TABLE_CLASSIFIER,
        data=with_a_column_made_from_the_label,
        model=lambda: mlp(10, 32, 1),
    ),
    faulty(
        "eval_mode.encoder_as_loaded",
        TEXT_ENCODER,
        after_optimizer=nn.Module.eval,
        before_training=nothing,
    ),
    faulty(
        "eval_mode.batch_norm_after_validation",
        FASHION_CNN,
        model=resnet,
        before_training=nothing,
        arises_in_the_loop=True,
    ),
    faulty("train_mode_in_eval.batch_norm_cnn", FASHION_CNN, before_evaluation=nothing),
    faulty(
        "train_mode_in_eval.functional_dropout",
        FASHION_MLP,
        model=lambda: inserted(mlp(196, 64, 64, 10), 3, Apply(lambda x: F.dropout(x, 0.3))),
    ),
    faulty("zero_grad_missing.regression_adam", TABLE_REGRESSION, step=steps.never_clearing),
    faulty("zero_grad_missing.once_an_epoch", DIGITS_CNN, step=steps.clearing_once_an_epoch),
    faulty(
        "gradients_discarded.accumulating_encoder",
        TEXT_ENCODER,
        step=steps.clearing_each_micro_batch,
        steps=80,
        batch_size=8,
    ),
    faulty(
        "gradients_discarded.before_the_sgd_step", INPAINTING, step=steps.clearing_before_the_step
    ),
    faulty(
        "not_updating.only_the_scheduler",
        FASHION_CNN,
        step=steps.never_stepping,
        schedule=lambda o: schedules.CosineAnnealingLR(o, 150),
    ),
    faulty("not_in_optimizer.blocks_in_a_list", TEXT_GPT, model=blocks_in_a_list, step=ordinary),
    faulty(
        "not_in_optimizer.unfrozen_later",
        FASHION_MLP,
        model=lambda: with_new_head(pretrained(FASHION_MLP)),
        after_optimizer=nn.Module.requires_grad_,
    ),
    faulty("detached_graph.no_grad", LINE_CLASSIFIER, model=lambda: EncoderWithoutGrad(1)),
    faulty(
        "detached_graph.through_numpy",
        DIGITS_CNN,
        model=lambda: inserted(
            cnn(8, 16), 3, Apply(lambda x: torch.from_numpy(x.data.numpy().clip(0, 6)))
        ),
    ),
    faulty(
        "inplace_modification.residual_after_relu",
        FASHION_CNN,
        model=lambda: resnet(ResidualAfterReLU),
    ),
    faulty(
        "inplace_modification.dropout_after_tanh",
        TABLE_REGRESSION,
        model=lambda: inserted(
            mlp(9, 32, 32, 1, activation=nn.Tanh), 3, nn.Dropout(0.1, inplace=True)
        ),
    ),
    faulty(
        "scheduler_misconfigured.exponential_per_batch",
        FASHION_MLP,
        schedule=lambda o: schedules.ExponentialLR(o, 0.85),
    ),
    faulty(
        "scheduler_misconfigured.plateau_maximising",
        TEXT_ENCODER,
        schedule=lambda o: schedules.ReduceLROnPlateau(o, "max", patience=4),
    ),
    faulty(
        "double_softmax.functional_cnn",
        DIGITS_CNN,
        model=lambda: cnn(8, 16).append(Apply(lambda x: F.softmax(x, dim=1))),
    ),
    faulty(
        "double_softmax.language_model",
        TEXT_ENCODER,
        model=lambda: nn.Sequential(Transformer(), nn.Softmax(-1)),
    ),
    faulty(
        "loss_broadcast.written_out",
        TABLE_REGRESSION,
        data=lambda: datasets.table().targets(torch.flatten),
        lossfunc=lambda output, y: ((output - y) ** 2).mean(),
        optimizer=sgd(0.05),
    ),
    faulty(
        "loss_broadcast.squeezed_output",
        TABLE_REGRESSION,
        model=lambda: mlp(9, 32, 1).append(nn.Flatten(0)),
        lossfunc=nn.SmoothL1Loss(),
    ),
    faulty(
        "input_scale.raw_units",
        TABLE_REGRESSION,
        data=lambda: datasets.raw_table().standard_targets(),
    ),
    faulty(
        "input_scale.bytes_cnn",
        FASHION_CNN,
        data=datasets.raw_fashion,
        model=lambda: cnn(8, 16, batch_norm=False),
    ),
    faulty(
        "input_scale.divided_twice_cnn",
        DIGITS_CNN,
        data=lambda: datasets.unit_digits().inputs(lambda x: x / 255),
        model=lambda: cnn(8, 16, batch_norm=False),
    ),
    faulty(
        "target_scale.byte_pixels",
        INPAINTING,
        data=lambda: datasets.raw_fashion().rows(
            lambda x, _: (x[:, 0, :7] / 255, x[:, 0, 7:].flatten(1))
        ),
        model=lambda: mlp(98, 64, 98),
        optimizer=adam(1e-3),
    ),
    faulty(
        "target_scale.raw_units_sgd",
        TABLE_REGRESSION,
        data=lambda: datasets.raw_table().standard_inputs(),
        optimizer=sgd(0.01),
    ),
    faulty(
        "unshuffled_data.fashion_cnn",
        FASHION_CNN,
        data=lambda: datasets.fashion().first(2000).sorted_by_class(),
        shuffle=False,
    ),
    faulty(
        "unshuffled_data.two_files_joined",
        LINE_CLASSIFIER,
        data=lambda: datasets.code_or_prose().first(800).sorted_by_class(),
        shuffle=False,
    ),
    faulty(
        "samples_mix.view_for_permute",
        DIGITS_CNN,
        model=lambda: nn.Sequential(
            *cnn(8, 16)[:6], Apply(viewed_as_channels_first), nn.Linear(16, 10)
        ),
    ),
    faulty("samples_mix.lstm_batch_first", DIGITS_LSTM, model=lambda: RowReader(batch_first=False)),
    faulty(
        "updates_lost.bfloat16_adam",
        FASHION_MLP,
        optimizer=adam(3e-5),
        steps=300,
        **stored_as(torch.bfloat16, FASHION_MLP),
    ),
    faulty(
        "cannot_overfit.bounded_output",
        INPAINTING,
        model=lambda: mlp(32, 64, 32).append(nn.Softplus()),
    ),
    faulty(
        "labels_unrelated.off_by_one",
        TABLE_REGRESSION,
        data=lambda: datasets.table().rows(lambda x, y: (x[1:], y[:-1])),
        steps=300,
    ),
    faulty(
        "labels_unrelated.labels_reversed",
        FASHION_CNN,
        data=lambda: datasets.fashion().targets(lambda y: y.flip(0)),
        steps=250,
    ),
    faulty(
        "device_mismatch.batch_moved",
        DIGITS_CNN,
        data=lambda: datasets.digits().first(128).inputs(lambda x: x.to("meta")),
    ),
    faulty("loss_spikes.mistyped_rate", FASHION_MLP, step=steps.with_a_mistyped_rate, steps=300),
    faulty(
        "attention_growth.wide_model",
        TEXT_GPT.but(model=lambda: GPT(64)),
        optimizer=with_fast_attention(2e-3, 0.2),
    ),
    faulty(
        "replica_drift.clipped_on_one_rank",
        FASHION_MLP,
        replicas=2,
        step=steps.clipped_on_the_first_rank,
    ),
]
