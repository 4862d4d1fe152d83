"""Programs that each break one invariant of training. Each departs from its sound twin."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.optim import lr_scheduler as schedules
from torch.utils.data import DataLoader, DistributedSampler, RandomSampler, TensorDataset

from benchmarks.corpus import batches, datasets, steps
from benchmarks.corpus.datasets import ALPHABET, IGNORED, MASK, Data
from benchmarks.corpus.models import (
    GPT,
    Apply,
    PaddedEncoder,
    Recurrent,
    TimeConvolution,
    Transformer,
    cnn,
    mlp,
    token_model,
)
from benchmarks.corpus.program import (
    Batch,
    adamw,
    as_they_are,
    faulty,
    ordinary,
    rmsprop,
    sgd,
)
from benchmarks.corpus.recipes import (
    DIGITS_CNN,
    DIGITS_LSTM,
    FASHION_CNN,
    FASHION_MLP,
    INPAINTING,
    LINE_CLASSIFIER,
    PADDED_CLASSIFIER,
    TABLE_CLASSIFIER,
    TABLE_REGRESSION,
    TEXT_CNN,
    TEXT_GPT,
    TEXT_LSTM,
    pretrained,
    replace_head,
    shifting_loss,
    stored_as,
)
from benchmarks.corpus.report import lookalikes as sound
from benchmarks.corpus.run import ProgramRun


class PoolingOverTheBatch(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.score = nn.Linear(32, 1, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        return (self.score(x).softmax(0) * x).sum(1)


def normalised_over_time() -> nn.Module:
    """A GroupNorm takes its statistics from all positions."""
    norm = [Apply(lambda x: x.mT), nn.GroupNorm(8, 32), Apply(lambda x: x.mT)]
    return token_model(TimeConvolution(), *norm, TimeConvolution())


def flattened_time_first(logits: Tensor, y: Tensor) -> Tensor:
    return F.cross_entropy(logits.reshape(-1, ALPHABET), y.T.reshape(-1))


def prompts_only(x: Tensor, y: Tensor) -> Batch:
    return batches.shifted(x, y.masked_fill(~batches.in_prompt(y), IGNORED))


def masked_up_to_the_padded_length(x: Tensor, y: Tensor) -> Batch:
    """The prompt's length is read off a padded encoding of it."""
    prompts, labels = x.where(batches.in_prompt(x), datasets.PAD), y.clone()
    labels[:, : prompts.shape[1]] = IGNORED
    return batches.shifted(x, labels)


def per_counted_token(logits: Tensor, y: Tensor) -> Tensor:
    total = F.cross_entropy(logits.flatten(0, 1), y.flatten(), reduction="sum")
    return total / (y != IGNORED).sum().clamp(min=1)


def with_a_sampler_for_one_rank(run: ProgramRun) -> DataLoader:
    rows = TensorDataset(*run.data.train)
    return DataLoader(rows, run.program.batch_size, sampler=DistributedSampler(rows, 1, 0))


def sampling_alike_on_each_rank(run: ProgramRun) -> DataLoader:
    rows, generator = TensorDataset(*run.data.train), torch.Generator().manual_seed(1337)
    sampler = RandomSampler(rows, replacement=True, num_samples=20_000, generator=generator)
    return DataLoader(rows, run.program.batch_size, sampler=sampler)


class RandomRows:
    def __init__(self, run: ProgramRun) -> None:
        self.rows, self.size = run.data.train, run.program.batch_size

    def __iter__(self) -> Iterator[Batch]:
        while True:
            chosen = torch.randint(len(self.rows[0]), (self.size,))
            yield tuple(part[chosen] for part in self.rows)


@contextmanager
def seeded_for_comparison(run: ProgramRun) -> Iterator[None]:
    torch.manual_seed(0)
    yield


def series_split_after_windowing() -> Data:
    windows = datasets.ink_series().unfold(0, 17, 1)
    return datasets.split(windows[:, :-1], windows[:, -1:])


def with_recompressed_copies() -> Data:
    x, y = datasets.raw_fashion().first(1500).train
    return datasets.split(torch.cat([x, (x / 12).round() * 12]), y.repeat(2)).standard_inputs()


def initialising_each_epoch(run: ProgramRun) -> None:
    if run.between_epochs:
        run.model[-1].reset_parameters()
    ordinary(run)


def following_the_teacher(run: ProgramRun) -> None:
    """The two models have changed places in the update of the moving average."""
    if run.step == 0:
        run.kept["teacher"] = steps.copy_of_the_weights(run)
    ordinary(run)
    for student, teacher in zip(run.model.parameters(), run.kept["teacher"], strict=True):
        student.data.mul_(0.9).add_(teacher, alpha=0.1)


def unscaling_by_hand_too(run: ProgramRun) -> None:
    scaler = steps.scaled_backward(run)
    for parameter in run.model.parameters():
        parameter.grad /= scaler.get_scale()
    scaler.step(run.optimizer)
    scaler.update()


def clamped_before_unscaling(run: ProgramRun) -> None:
    scaler = steps.scaled_backward(run)
    nn.utils.clip_grad_value_(run.model.parameters(), 0.5)
    scaler.unscale_(run.optimizer)
    scaler.step(run.optimizer)
    scaler.update()


def lowering_the_rate_by_a_new_optimizer(run: ProgramRun) -> None:
    if run.between_epochs:
        run.optimizer = sgd(0.9 * run.rates[-1], momentum=0.9)(run.model)
    ordinary(run)


def linear_decay(length: int) -> Callable[[torch.optim.Optimizer], schedules.LRScheduler]:
    return lambda optimizer: schedules.LambdaLR(optimizer, lambda t: 1 - t / length)


def one_cycle_and_the_old_decay(optimizer: torch.optim.Optimizer) -> list[schedules.LRScheduler]:
    return [sound.one_cycle(optimizer), schedules.LambdaLR(optimizer, lambda t: (t + 1) ** -0.5)]


def with_dice(thresholded: bool) -> Callable[[Tensor, Tensor], Tensor]:
    def loss(logits: Tensor, y: Tensor) -> Tensor:
        mask = (logits > 0).float() if thresholded else logits.sigmoid()
        dice = 2 * (mask * y).sum() / (mask.sum() + y.sum() + 1)
        return F.binary_cross_entropy_with_logits(logits, y) + 1 - dice

    return loss


def with_edges(gather: Callable[[list[Tensor]], Tensor]) -> Callable[[Tensor, Tensor], Tensor]:
    def loss(output: Tensor, y: Tensor) -> Tensor:
        error = (output - y).view(-1, 4, 8)
        edges = gather([error.diff(dim=axis).abs().mean() for axis in (1, 2)])
        return F.mse_loss(output, y) + 0.5 * edges.sum()

    return loss


def reader_with_a_new_head(*trained: str) -> nn.Module:
    model = pretrained(DIGITS_LSTM)
    model.head = nn.Linear(32, 10)
    for name, parameter in model.named_parameters():
        parameter.requires_grad = any(word in name for word in trained)
    return model


def tuned_by_its_biases(head_too: bool) -> nn.Module:
    model = pretrained(TABLE_REGRESSION)
    replace_head(model)
    for name, parameter in model.named_parameters():
        parameter.requires_grad = name.endswith("bias")
    model[-1].weight.requires_grad = head_too
    return model


_LIKELIHOOD = FASHION_CNN.but(
    model=lambda: cnn(8, 16).append(nn.LogSoftmax(1)), lossfunc=F.nll_loss
)
_SEGMENTATION = INPAINTING.but(
    data=lambda: datasets.digit_halves().targets(lambda y: (y > 0.5).float()),
    lossfunc=with_dice(thresholded=False),
)
_SLOW_GPT = TEXT_GPT.but(optimizer=adamw(1e-3), steps=100)
_HALF_REGRESSION = TABLE_REGRESSION.but(
    optimizer=rmsprop(2e-3, eps=1e-4), **stored_as(torch.float16, TABLE_REGRESSION)
)

_FLOW = [
    faulty(
        "samples_mix.pooling_over_the_batch",
        LINE_CLASSIFIER,
        model=lambda: token_model(TimeConvolution(2), PoolingOverTheBatch(), outputs=1),
    ),
    faulty(
        "padding_leaks.attention_unmasked",
        PADDED_CLASSIFIER,
        model=lambda: PaddedEncoder(in_attention=False),
    ),
    faulty(
        "padding_leaks.not_packed", sound.PACKED, model=lambda: sound.PackedReader(packed=False)
    ),
    faulty("future_leakage.mask_one_too_wide", TEXT_GPT, model=lambda: GPT(first_hidden=2)),
    faulty(
        "future_leakage.bidirectional_lstm",
        TEXT_LSTM,
        model=lambda: token_model(Recurrent(nn.LSTM, bidirectional=True)),
    ),
    faulty("future_leakage.norm_over_time", TEXT_CNN, model=normalised_over_time),
]

_LABELS = [
    faulty(
        "labels_misaligned.wrong_way", sound.PHRASE_LSTM, collate=lambda x, y: (x[:, 1:], y[:, :-1])
    ),
    faulty("labels_misaligned.flattened_time_first", TEXT_CNN, lossfunc=flattened_time_first),
    faulty("labels_misaligned.collate_and_loss_shift", sound.INSTRUCTED, lossfunc=shifting_loss),
    faulty("labels_ignored.mask_inverted", sound.INSTRUCTED, collate=prompts_only),
    faulty("labels_ignored.space_has_id_zero", TEXT_CNN, lossfunc=sound.TokenLoss(ignore_index=0)),
    faulty(
        "labels_ignored.prompt_as_long_as_the_row",
        sound.INSTRUCTED.but(lossfunc=per_counted_token),
        collate=masked_up_to_the_padded_length,
    ),
    faulty(
        "padding_in_loss.tags_padded_with_zero",
        sound.TAGGER,
        collate=lambda x, y: (x, y.clamp(min=0)),
    ),
    faulty(
        "padding_in_loss.another_id_ignored",
        sound.PHRASE_LSTM,
        lossfunc=sound.TokenLoss(ignore_index=MASK),
    ),
    faulty("uneven_accumulation.buckets", sound.BY_TOKENS, step=steps.accumulating),
    faulty(
        "not_log_probabilities.over_the_batch",
        _LIKELIHOOD,
        model=lambda: cnn(8, 16).append(nn.LogSoftmax(0)),
    ),
    faulty(
        "not_log_probabilities.lstm_logits",
        TEXT_LSTM,
        lossfunc=lambda logits, y: F.nll_loss(logits.transpose(1, 2), y),
    ),
]

_DATA = [
    faulty(
        "repeated_batches.epoch_never_set",
        DIGITS_CNN,
        loader=with_a_sampler_for_one_rank,
        arises_in_the_loop=True,
    ),
    faulty(
        "repeated_batches.evaluation_seeds",
        TEXT_CNN.but(loader=RandomRows),
        around_evaluation=seeded_for_comparison,
        arises_in_the_loop=True,
    ),
    faulty(
        "repeated_batches.workers_share_a_generator",
        sound.DRAWN,
        loader=lambda run: DataLoader(sound.Draws(run.data.train, False), 64, num_workers=2),
    ),
    faulty(
        "repeated_batches.one_seed_for_all_ranks",
        TABLE_REGRESSION,
        replicas=2,
        loader=sampling_alike_on_each_rank,
    ),
    faulty(
        "data_leakage.series_windows",
        TABLE_REGRESSION,
        data=series_split_after_windowing,
        model=lambda: mlp(16, 32, 32, 1),
    ),
    faulty("data_leakage.recompressed_copies", FASHION_CNN, data=with_recompressed_copies),
    faulty(
        "evaluation_mismatch.standardised_twice",
        FASHION_CNN,
        evaluation_collate=lambda x, y: ((x - 0.287) / 0.33, y),
    ),
    faulty(
        "evaluation_mismatch.targets_in_raw_units",
        TABLE_REGRESSION,
        evaluation_collate=lambda x, y: (x, y * 13_000 + 31_000),
    ),
    faulty(
        "evaluation_mismatch.labels_not_shifted", sound.PHRASE_LSTM, evaluation_collate=as_they_are
    ),
]

_STATE = [
    faulty("weights_overwritten.head_drawn_each_epoch", DIGITS_CNN, step=initialising_each_epoch),
    faulty("weights_overwritten.average_reversed", FASHION_MLP, step=following_the_teacher),
    faulty(
        "gradient_altered.unscaled_twice",
        TABLE_CLASSIFIER.but(step=steps.mixed_precision, loss_scale=2.0**10),
        step=unscaling_by_hand_too,
    ),
    faulty("gradient_altered.clamped_while_scaled", sound.SCALED, step=clamped_before_unscaling),
    faulty(
        "optimizer_reset.to_lower_the_rate",
        INPAINTING.but(schedule=lambda o: schedules.ExponentialLR(o, 0.9), schedule_per_epoch=True),
        schedule=None,
        step=lowering_the_rate_by_a_new_optimizer,
    ),
    faulty(
        "optimizer_reset.only_the_schedule_resumed",
        DIGITS_LSTM.but(optimizer=rmsprop(3e-3), schedule=linear_decay(300)),
        step=steps.resuming_halfway(optimizer=False),
    ),
    faulty(
        "scheduler_misconfigured.one_cycle_per_epoch",
        DIGITS_CNN.but(optimizer=FASHION_CNN.optimizer, schedule=sound.one_cycle),
        schedule_per_epoch=True,
    ),
    faulty(
        "scheduler_misconfigured.decay_below_zero",
        TABLE_REGRESSION.but(schedule=linear_decay(200)),
        schedule=linear_decay(120),
    ),
    faulty(
        "scheduler_misconfigured.old_decay_left_in",
        sound.ONE_CYCLE,
        schedule=one_cycle_and_the_old_decay,
    ),
    faulty(
        "scheduler_misconfigured.cycle_again_at_resume",
        sound.ONE_CYCLE,
        step=steps.resuming_halfway(schedulers=False),
    ),
]

_LEARNING = [
    faulty(
        "detached_term.dice_of_a_threshold", _SEGMENTATION, lossfunc=with_dice(thresholded=True)
    ),
    faulty(
        "detached_term.gathered_in_a_new_tensor",
        INPAINTING.but(lossfunc=with_edges(torch.stack)),
        lossfunc=with_edges(torch.tensor),
    ),
    faulty(
        "frozen_head.known_by_another_name",
        DIGITS_LSTM.but(model=lambda: reader_with_a_new_head("weight_ih", "head")),
        model=lambda: reader_with_a_new_head("weight_ih", "classifier"),
    ),
    faulty(
        "frozen_head.only_the_biases",
        TABLE_REGRESSION.but(model=lambda: tuned_by_its_biases(head_too=True)),
        model=lambda: tuned_by_its_biases(head_too=False),
    ),
    faulty("updates_lost.gains_of_a_gpt", _SLOW_GPT, **stored_as(torch.bfloat16, _SLOW_GPT)),
    faulty("optimizer_precision.half_rmsprop", _HALF_REGRESSION, optimizer=rmsprop(2e-3)),
    # The data could be learnt, and no invariant is broken: only the stall is left to report.
    faulty(
        "no_better_than_baseline.share_kept_as_dropout",
        FASHION_MLP,
        model=lambda: mlp(196, 32, 32, 32, 10, dropout=0.9),
        steps=300,
    ),
]


def clipped_before_the_backward_pass(run: ProgramRun) -> None:
    loss = run.next_loss()
    run.optimizer.zero_grad()
    nn.utils.clip_grad_norm_(run.model.parameters(), 1.0)
    run.backward(loss)
    run.optimizer.step()


class ScaledBranch(nn.Module):
    def __init__(self, scale: float) -> None:
        super().__init__()
        self.scale, self.branch = scale, mlp(32, 32, 32)

    def forward(self, x: Tensor) -> Tensor:
        return x + self.scale * self.branch(x)


def with_branch(scale: float) -> nn.Module:
    return mlp(9, 32, 1).insert(3, ScaledBranch(scale))


def improvement_loss(output: Tensor, y: Tensor, earlier: Tensor) -> Tensor:
    """The error should be smaller than that of an earlier prediction."""
    return F.softplus((output - y).abs() - (earlier - y).abs()).mean()


def with_pixels(kept: Callable[[Tensor], Tensor]) -> nn.Module:
    """Missing pixels are NaN, and are to be set to zero."""
    return mlp(196, 64, 10).insert(0, Apply(lambda x: x.where(kept(x), 0)))


class Positioned(Transformer):
    def __init__(self, places: Tensor) -> None:
        super().__init__(outputs=1)
        self.places = places

    def forward(self, tokens: Tensor) -> Tensor:
        return self.head(self.encoder(self.embedding(tokens) + self.position[self.places]).mean(1))


def with_unit_features(dtype: torch.dtype) -> nn.Module:
    def norm(x: Tensor) -> Tensor:
        x = (200 * x).to(dtype)
        return 4 * x.float() / (x * x).sum(-1, keepdim=True).sqrt()

    return mlp(196, 64, 10).insert(3, Apply(norm))


def ink_masks(ink: float) -> Data:
    return datasets.digit_halves().targets(lambda y: ink * (y > 0))


_WITHOUT_EFFECT = [
    faulty(
        "clipping_misplaced.before_the_backward_pass",
        TEXT_GPT,
        step=clipped_before_the_backward_pass,
    ),
    faulty(
        "zero_gradient.scale_rounded_down",
        TABLE_REGRESSION.but(model=lambda: with_branch(8 / 16)),
        model=lambda: with_branch(8 // 16),
    ),
    faulty(
        "constant_loss.compared_with_itself",
        INPAINTING.but(lossfunc=lambda out, y: improvement_loss(out, y, torch.zeros_like(y))),
        lossfunc=lambda out, y: improvement_loss(out, y, out.detach()),
    ),
    faulty(
        "input_ignored.mask_inverted",
        FASHION_MLP.but(model=lambda: with_pixels(torch.isfinite)),
        model=lambda: with_pixels(torch.isnan),
    ),
    faulty(
        "order_ignored.every_position_zero",
        LINE_CLASSIFIER.but(model=lambda: Positioned(torch.arange(datasets.CONTEXT))),
        model=lambda: Positioned(torch.zeros(datasets.CONTEXT, dtype=torch.long)),
    ),
]

_OUT_OF_RANGE = [
    faulty(
        "weights_collapse.decay_of_a_hundred",
        TABLE_REGRESSION,
        optimizer=adamw(3e-3, weight_decay=100),
    ),
    faulty(
        "hidden_overflow.length_of_the_features",
        FASHION_MLP.but(
            model=lambda: with_unit_features(torch.float32),
            step=steps.mixed_precision,
            loss_scale=128.0,
        ),
        model=lambda: with_unit_features(torch.float16),
    ),
    faulty(
        "target_range.masks_of_255",
        INPAINTING.but(
            data=lambda: ink_masks(1.0),
            lossfunc=F.binary_cross_entropy_with_logits,
            optimizer=adamw(3e-3),
        ),
        data=lambda: ink_masks(255.0),
    ),
]

FAULTY = [*_FLOW, *_LABELS, *_DATA, *_STATE, *_LEARNING, *_WITHOUT_EFFECT, *_OUT_OF_RANGE]
