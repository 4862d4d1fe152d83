"""Programs that each break one invariant of training. Each departs from its sound twin."""

import math
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.optim import lr_scheduler as schedules
from torch.utils.data import DataLoader, IterableDataset, Sampler

from benchmarks.corpus import batches, datasets, steps
from benchmarks.corpus.datasets import ALPHABET, CONTEXT, EOS, PAD, Data, Rows
from benchmarks.corpus.models import (
    Apply,
    LoRA,
    PaddedEncoder,
    Recurrent,
    TimeConvolution,
    Transformer,
    mlp,
    token_model,
)
from benchmarks.corpus.program import Batch, adam, as_they_are, faulty, ordinary, sgd
from benchmarks.corpus.recipes import (
    DIGITS_CNN,
    DIGITS_LSTM,
    DIGITS_MLP,
    FASHION_CNN,
    FASHION_MLP,
    LINE_CLASSIFIER,
    PADDED_CLASSIFIER,
    PHRASE_GPT,
    TABLE_CLASSIFIER,
    TEXT_CNN,
    TEXT_ENCODER,
    TEXT_GPT,
    TEXT_LSTM,
    next_token_loss,
    pretrained,
    replace_head,
    shifting_loss,
    stored_as,
)
from benchmarks.corpus.run import ProgramRun, loader_of
from benchmarks.corpus.tune import lookalikes as sound


class PositionsForTimeFirst(Transformer):
    """The table of sinusoids comes from a model whose batches had time first."""

    def __init__(self) -> None:
        super().__init__(outputs=1)
        del self.position
        angles = torch.arange(512).view(-1, 1, 1) / 10_000 ** (torch.arange(16) / 16)
        self.register_buffer("sinusoids", torch.cat([angles.sin(), angles.cos()], -1))

    def forward(self, tokens: Tensor) -> Tensor:
        x = self.embedding(tokens)
        return self.head(self.encoder(x + self.sinusoids[: x.size(0)]).mean(1))


class LastState(nn.Module):
    def __init__(self, by_length: bool) -> None:
        super().__init__()
        self.by_length, self.embedding = by_length, nn.Embedding(ALPHABET, 32, padding_idx=PAD)
        self.lstm, self.head = nn.LSTM(32, 32, batch_first=True), nn.Linear(32, 1)

    def forward(self, tokens: Tensor) -> Tensor:
        states = self.lstm(self.embedding(tokens))[0]
        last = (tokens != PAD).sum(1) - 1 if self.by_length else -1
        return self.head(states[torch.arange(len(states)), last])


class WithoutCausalMask(Transformer):
    def forward(self, tokens: Tensor) -> Tensor:
        return self.head(self.encoder(self.embedding(tokens) + self.position))


def with_the_source_tagged() -> Data:
    """The export put a mark before each line, which differs between the two files."""
    return datasets.code_or_prose().rows(lambda x, y: (torch.cat([y.long() + 3, x[:, :-1]], 1), y))


def classes_viewed_first(logits: Tensor, y: Tensor) -> Tensor:
    return F.cross_entropy(logits.view(len(y), ALPHABET, -1), y)


def padded_with_eos(x: Tensor, _: Tensor) -> Batch:
    x = x.masked_fill(x == PAD, EOS)
    return x, x.masked_fill(x == EOS, datasets.IGNORED)


def with_a_marker_that_is_never_found(x: Tensor, y: Tensor) -> Batch:
    """All up to the marker is prompt, and the data has another marker."""
    return x, y.masked_fill((y == datasets.MASK).cumsum(1) == 0, datasets.IGNORED)


class TwoLoaders:
    """One for the images and one for the labels, each shuffling by itself."""

    def __init__(self, run: ProgramRun) -> None:
        self.loaders = [DataLoader(t, run.program.batch_size, shuffle=True) for t in run.data.train]

    def __len__(self) -> int:
        return len(self.loaders[0])

    def __iter__(self) -> Iterator[Batch]:
        return zip(*self.loaders, strict=True)


class Stream(IterableDataset[Rows]):
    """It never asks which worker it is in."""

    def __init__(self, rows: Rows) -> None:
        self.rows = rows

    def __iter__(self) -> Iterator[Rows]:
        return zip(*self.rows, strict=True)


class SeededSampler(Sampler[int]):
    def __init__(self, count: int) -> None:
        self.count = count

    def __len__(self) -> int:
        return self.count

    def __iter__(self) -> Iterator[int]:
        generator = torch.Generator().manual_seed(42)
        return iter(torch.randperm(self.count, generator=generator).tolist())


def with_a_new_iterator(run: ProgramRun) -> None:
    run.batches = iter(run.train_loader)
    ordinary(run)


def windows_split_at_random() -> Data:
    windows = datasets.text()[:9000].unfold(0, CONTEXT + 1, 3)
    return datasets.split(windows[:, :-1], windows[:, 1:])


def augmented_before_the_split() -> Data:
    x, y = datasets.digits().train
    x = x.repeat(3, 1, 1, 1)
    return datasets.split(x + 0.03 * torch.randn_like(x), y.repeat(3))


def normalised(x: Tensor, y: Tensor) -> Batch:
    return (x - 0.287) / 0.33, y


@contextmanager
def keeping_the_average(run: ProgramRun) -> Iterator[None]:
    """The backup shares its memory with the weights, so loading it restores nothing."""
    backup = run.model.state_dict()
    steps.load_the_weights(run, run.kept["average"])
    yield
    run.model.load_state_dict(backup)


def loading_the_checkpoint_each_epoch(run: ProgramRun) -> None:
    if run.step == 0:
        run.kept["checkpoint"] = {k: v.clone() for k, v in run.model.state_dict().items()}
    if run.between_epochs:
        run.model.load_state_dict(run.kept["checkpoint"])
    ordinary(run)


def clipped_before_unscaling(run: ProgramRun) -> None:
    scaler = steps.scaled_backward(run)
    nn.utils.clip_grad_norm_(run.model.parameters(), 1.0)
    scaler.step(run.optimizer)
    scaler.update()


def stepping_past_the_scaler(run: ProgramRun) -> None:
    steps.scaled_backward(run)
    run.optimizer.step()


def with_an_optimizer_for_each_epoch(run: ProgramRun) -> None:
    if run.between_epochs:
        run.optimizer = run.program.optimizer(run.model)
    ordinary(run)


def warm_up(optimizer: torch.optim.Optimizer) -> schedules.LRScheduler:
    return schedules.LambdaLR(optimizer, lambda t: min((t + 1) / 100, 1))


def warm_up_and_cosine(optimizer: torch.optim.Optimizer) -> list[schedules.LRScheduler]:
    return [schedules.CosineAnnealingLR(optimizer, 200), warm_up(optimizer)]


class Penalised(nn.Module):
    """It returns its logits and the size of its weights."""

    def __init__(self, through_data: bool) -> None:
        super().__init__()
        self.layers, self.through_data = mlp(64, 64, 32, 10), through_data

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        sizes = ((p.data if self.through_data else p).abs().sum() for p in self.parameters())
        return self.layers(x), sum(sizes)


def fine_tuned(head_too: bool) -> nn.Module:
    """The head is replaced first, and then all is frozen but the last block."""
    model = pretrained(FASHION_CNN)
    replace_head(model)
    model.requires_grad_(False)[3 : None if head_too else 6].requires_grad_()
    return model


def adapted(head_too: bool) -> nn.Module:
    model = pretrained(FASHION_MLP)
    replace_head(model)
    model.requires_grad_(False)[-1].requires_grad_(head_too)
    model[1], model[3] = LoRA(model[1], 0.1), LoRA(model[3], 0.1)
    return model


_LSTM_CLASSIFIER = LINE_CLASSIFIER.but(
    data=datasets.padded_code_or_prose,
    model=lambda: LastState(by_length=True),
    collate=lambda x, y: (batches.trimmed(x), y),
    optimizer=adam(5e-3),
)
_LIKELIHOOD = DIGITS_MLP.but(
    model=lambda: mlp(64, 64, 10).append(nn.LogSoftmax(1)),
    lossfunc=nn.NLLLoss(),
    optimizer=adam(1e-3),
)
_TEXT_LIKELIHOOD = TEXT_LSTM.but(
    model=lambda: TEXT_LSTM.model().append(nn.LogSoftmax(-1)),
    lossfunc=lambda output, y: F.nll_loss(output.flatten(0, 1), y.flatten()),
)
_NORMALISED = FASHION_MLP.but(data=datasets.unit_fashion, collate=normalised)
_DIGITS_ADAM = DIGITS_MLP.but(optimizer=adam(2e-3))
_PENALISED = DIGITS_MLP.but(
    model=lambda: Penalised(through_data=False),
    lossfunc=lambda output, y: F.cross_entropy(output[0], y) + 1e-3 * output[1],
)
_NORMED = FASHION_MLP.but(
    model=lambda: mlp(
        196, 64, 64, 10, activation=lambda: nn.Sequential(nn.LayerNorm(64), nn.ReLU())
    )
)
_HALF = _DIGITS_ADAM.but(optimizer=adam(2e-3, eps=1e-4), **stored_as(torch.float16, DIGITS_MLP))

_FLOW = [
    faulty("samples_mix.positions_by_row", LINE_CLASSIFIER, model=PositionsForTimeFirst),
    faulty(
        "padding_leaks.mean_over_padding",
        PADDED_CLASSIFIER,
        model=lambda: PaddedEncoder(in_pooling=False),
    ),
    faulty("padding_leaks.last_state", _LSTM_CLASSIFIER, model=lambda: LastState(by_length=False)),
    faulty("future_leakage.no_causal_mask", TEXT_ENCODER, model=WithoutCausalMask),
    faulty(
        "future_leakage.centred_convolution",
        TEXT_CNN,
        model=lambda: token_model(TimeConvolution(), TimeConvolution(ahead=2)),
    ),
    faulty("target_leakage.tag_in_the_text", LINE_CLASSIFIER, data=with_the_source_tagged),
]

_LABELS = [
    faulty("labels_misaligned.shifted_twice", TEXT_GPT, lossfunc=shifting_loss),
    faulty("labels_misaligned.not_shifted", PHRASE_GPT, lossfunc=next_token_loss),
    faulty("labels_misaligned.view_for_transpose", TEXT_LSTM, lossfunc=classes_viewed_first),
    faulty("labels_ignored.eos_is_pad", PHRASE_GPT, collate=padded_with_eos),
    faulty("labels_ignored.class_zero", DIGITS_MLP, lossfunc=nn.CrossEntropyLoss(ignore_index=0)),
    faulty(
        "labels_ignored.marker_never_found",
        sound.INSTRUCTED,
        collate=with_a_marker_that_is_never_found,
    ),
    faulty("padding_in_loss.labels_copied", PHRASE_GPT, collate=as_they_are),
    faulty("labels_unrelated.two_loaders", FASHION_MLP, loader=TwoLoaders, steps=300),
    faulty("uneven_accumulation.one_phrase_each", sound.BY_TOKENS, step=steps.accumulating),
    faulty("not_log_probabilities.raw_logits", _LIKELIHOOD, model=lambda: mlp(64, 64, 10)),
    faulty(
        "not_log_probabilities.over_time",
        _TEXT_LIKELIHOOD,
        model=lambda: TEXT_LSTM.model().append(nn.LogSoftmax(1)),
    ),
]

_DATA = [
    faulty(
        "repeated_batches.new_iterator",
        FASHION_MLP,
        shuffle=False,
        step=with_a_new_iterator,
        arises_in_the_loop=True,
    ),
    faulty(
        "repeated_batches.stream_in_each_worker",
        FASHION_MLP,
        loader=lambda run: DataLoader(Stream(run.data.train), 64, num_workers=2),
    ),
    faulty(
        "repeated_batches.sampler_seeded_anew",
        DIGITS_MLP,
        loader=lambda run: loader_of(
            run.data.train, 64, as_they_are, sampler=SeededSampler(len(run.data.train[0]))
        ),
    ),
    faulty(
        "repeated_batches.ranks_not_sharded",
        DIGITS_MLP,
        replicas=2,
        loader=lambda run: loader_of(run.data.train, 64, as_they_are, shuffle=True),
    ),
    faulty("data_leakage.text_windows", TEXT_LSTM, data=windows_split_at_random),
    faulty("data_leakage.noise_before_split", DIGITS_MLP, data=augmented_before_the_split),
    faulty("evaluation_mismatch.not_normalised", _NORMALISED, evaluation_collate=as_they_are),
    faulty(
        "evaluation_mismatch.softmax_before_the_loss",
        DIGITS_CNN,
        evaluation_lossfunc=lambda logits, y: F.cross_entropy(logits.softmax(1), y),
    ),
]

_STATE = [
    faulty(
        "weights_overwritten.average_never_swapped_back",
        sound.AVERAGED.but(step=steps.averaging(0.995)),
        around_evaluation=keeping_the_average,
    ),
    faulty(
        "weights_overwritten.checkpoint_each_epoch",
        DIGITS_CNN,
        step=loading_the_checkpoint_each_epoch,
    ),
    faulty("gradient_altered.clipped_while_scaled", sound.SCALED, step=clipped_before_unscaling),
    faulty(
        "gradient_altered.never_unscaled",
        DIGITS_MLP.but(step=steps.mixed_precision, loss_scale=128.0),
        step=stepping_past_the_scaler,
    ),
    faulty("optimizer_reset.each_epoch", _DIGITS_ADAM, step=with_an_optimizer_for_each_epoch),
    faulty(
        "optimizer_reset.weights_only_checkpoint",
        TEXT_GPT,
        step=steps.resuming_halfway(steps.clipped, optimizer=False),
    ),
    faulty(
        "scheduler_misconfigured.warm_up_per_epoch",
        _DIGITS_ADAM.but(schedule=warm_up),
        schedule_per_epoch=True,
    ),
    faulty(
        "scheduler_misconfigured.cosine_past_its_end",
        FASHION_MLP.but(schedule=lambda o: schedules.CosineAnnealingLR(o, 200)),
        schedule=lambda o: schedules.CosineAnnealingLR(o, 40),
    ),
    faulty(
        "scheduler_misconfigured.warm_up_undoes_cosine",
        FASHION_MLP.but(
            schedule=lambda o: schedules.LambdaLR(
                o, lambda t: min((t + 1) / 100, 1) * (1 + math.cos(math.pi * t / 200)) / 2
            )
        ),
        schedule=warm_up_and_cosine,
    ),
    faulty(
        "scheduler_misconfigured.warm_up_again_at_resume",
        sound.SCHEDULED,
        step=steps.resuming_halfway(schedulers=False),
    ),
]

_LEARNING = [
    faulty(
        "detached_term.divergence_as_a_number",
        sound.VAE,
        lossfunc=lambda out, y: sound.squared_error(out[0], y) + sound.divergence(*out[1:]).item(),
    ),
    faulty("detached_term.penalty_on_data", _PENALISED, model=lambda: Penalised(through_data=True)),
    faulty(
        "frozen_head.replaced_before_freezing",
        DIGITS_CNN.but(model=lambda: fine_tuned(head_too=True)),
        model=lambda: fine_tuned(head_too=False),
    ),
    faulty(
        "frozen_head.only_the_adapters",
        FASHION_MLP.but(model=lambda: adapted(head_too=True)),
        model=lambda: adapted(head_too=False),
    ),
    faulty("updates_lost.bfloat16_gains", _NORMED, **stored_as(torch.bfloat16, _NORMED)),
    faulty("optimizer_precision.half_adam", _HALF, optimizer=adam(2e-3)),
    # The data could be learnt, and no invariant is broken: only the stall is left to report.
    faulty("weights_collapse.decay_for_momentum", DIGITS_MLP, optimizer=sgd(0.1, weight_decay=0.9)),
    faulty(
        "no_better_than_baseline.linear_on_either_sign",
        TABLE_CLASSIFIER,
        data=lambda: datasets.footwear().inputs(lambda x: x * torch.randn(len(x), 1).sign()),
        model=lambda: mlp(9, 1),
    ),
]


def clipped_after_the_step(run: ProgramRun) -> None:
    ordinary(run)
    nn.utils.clip_grad_norm_(run.model.parameters(), 1.0)


class AttentionPooling(nn.Module):
    def __init__(self, dim: int) -> None:
        super().__init__()
        self.dim, self.score = dim, nn.Linear(32, 1, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        return (self.score(x).softmax(self.dim) * x).sum(1)


def pooled_by_attention(dim: int) -> nn.Module:
    return token_model(Recurrent(nn.GRU), AttentionPooling(dim), outputs=1)


def read_at(position: int) -> nn.Module:
    """A recurrent classifier of lines that open with a start token."""
    body = token_model(Recurrent(nn.GRU), Apply(lambda x: x[:, position]), outputs=1)
    return body.insert(0, Apply(lambda tokens: F.pad(tokens, (1, 0))))


def preference_loss(logits: Tensor, y: Tensor, is_own_reference: bool = False) -> Tensor:
    """The right class is preferred to the next one, by more than a uniform reference does."""
    margin = logits.gather(1, y[:, None]) - logits.gather(1, (y[:, None] + 1) % 10)
    return -F.logsigmoid(margin - (margin.detach() if is_own_reference else 0)).mean()


class WithoutPositions(Transformer):
    def __init__(self) -> None:
        super().__init__(outputs=1)
        del self.position
        self.position = 0


def with_rms_norm(dtype: torch.dtype) -> nn.Module:
    """Its features are as large as those of a pretrained language model."""

    def norm(x: Tensor) -> Tensor:
        x = (200 * x).to(dtype)
        return (x * x.pow(2).mean(-1, keepdim=True).add(1e-3).rsqrt()).float()

    return mlp(64, 64, 10).insert(3, Apply(norm))


_AUTOCAST = DIGITS_MLP.but(step=steps.mixed_precision, loss_scale=128.0)
_WITHOUT_EFFECT = [
    faulty(
        "clipping_misplaced.after_the_step",
        DIGITS_LSTM.but(optimizer=sgd(1.0), step=steps.clipped),
        step=clipped_after_the_step,
    ),
    faulty(
        "zero_gradient.softmax_over_one_score",
        LINE_CLASSIFIER.but(model=lambda: pooled_by_attention(1)),
        model=lambda: pooled_by_attention(-1),
    ),
    faulty(
        "constant_loss.own_reference",
        _DIGITS_ADAM.but(lossfunc=preference_loss),
        lossfunc=lambda logits, y: preference_loss(logits, y, is_own_reference=True),
    ),
    faulty(
        "input_ignored.state_at_the_start_token",
        LINE_CLASSIFIER.but(model=lambda: read_at(-1), optimizer=adam(1e-2)),
        model=lambda: read_at(0),
    ),
    faulty("order_ignored.no_positions", LINE_CLASSIFIER, model=WithoutPositions),
]

_OUT_OF_RANGE = [
    faulty("weights_collapse.coupled_decay", FASHION_MLP, optimizer=adam(1e-3, weight_decay=1.0)),
    faulty(
        "hidden_overflow.squares_of_a_norm",
        _AUTOCAST.but(model=lambda: with_rms_norm(torch.float32)),
        model=lambda: with_rms_norm(torch.float16),
    ),
    faulty(
        "target_range.signs_for_labels",
        TABLE_CLASSIFIER,
        data=lambda: datasets.footwear().targets(lambda y: 2 * y - 1),
    ),
]

FAULTY = [*_FLOW, *_LABELS, *_DATA, *_STATE, *_LEARNING, *_WITHOUT_EFFECT, *_OUT_OF_RANGE]
