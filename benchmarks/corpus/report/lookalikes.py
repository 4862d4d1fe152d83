"""Sound programs that seem to break an invariant."""

from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn.utils import rnn
from torch.optim import lr_scheduler as schedules
from torch.optim.swa_utils import AveragedModel
from torch.utils.data import DataLoader, IterableDataset, get_worker_info

from benchmarks.corpus import batches, control, datasets, steps
from benchmarks.corpus.datasets import ALPHABET, IGNORED, MASK, PAD, Rows
from benchmarks.corpus.models import (
    Apply,
    Autoencoder,
    Recurrent,
    TimeConvolution,
    masked_mean,
    mlp,
    token_model,
)
from benchmarks.corpus.program import (
    Batch,
    adam,
    adamw,
    healthy,
    ordinary,
)
from benchmarks.corpus.recipes import (
    DIGITS_CNN,
    FASHION_CNN,
    FASHION_MLP,
    INPAINTING,
    PADDED_CLASSIFIER,
    PPO,
    Q_LEARNING,
    TABLE_REGRESSION,
    TEXT_CNN,
    TEXT_ENCODER,
    TEXT_LSTM,
    pretrained,
)
from benchmarks.corpus.run import ProgramRun


def sparing_the_memory(run: ProgramRun) -> None:
    """A-GEM: the gradient loses the part that would raise the loss on remembered rows."""
    parameters, rows = list(run.model.parameters()), torch.randint(256, (32,))
    run.optimizer.zero_grad()
    run.backward(run.next_loss())
    memory = torch.autograd.grad(run.loss_on(tuple(t[rows] for t in run.data.train)), parameters)
    pairs = list(zip(parameters, memory, strict=True))
    if (overlap := sum((p.grad * g).sum() for p, g in pairs)) < 0:
        share = overlap / sum(g.square().sum() for g in memory)
        for p, g in pairs:
            p.grad -= share * g
    run.optimizer.step()


def pgd(run: ProgramRun) -> None:
    x, y = run.next_batch()
    nudge = torch.empty_like(x).uniform_(-0.1, 0.1).requires_grad_()
    with run.block():
        run.model.eval()
        for _ in range(3):
            run.loss_on((x + nudge, y)).backward()
            nudge.data = (nudge + 0.04 * nudge.grad.sign()).clamp(-0.1, 0.1)
            nudge.grad = None
        run.model.train().zero_grad()
        run.recorded(run.loss_on((x + nudge.detach(), y))).backward()
    run.optimizer.step()


def in_two_stages(run: ProgramRun) -> None:
    """As in a pipeline: first the head, and then the body from the head's gradient."""
    x, y = run.next_batch()
    run.optimizer.zero_grad()
    features = run.model[:-1](x)
    received = features.detach().requires_grad_()
    loss = run.recorded(run.loss_on((received, y), run.model[-1]))
    with run.block():
        loss.backward()
        features.backward(received.grad)
    run.optimizer.step()


def going_on_from_the_average(run: ProgramRun) -> None:
    """SWA, in rounds of 50 steps."""
    ordinary(run)
    if run.step % 50 == 25:
        run.kept["average"] = AveragedModel(run.model)
    if run.step % 50 >= 25:
        run.kept["average"].update_parameters(run.model)
    if run.step % 50 == 49:
        run.model.load_state_dict(run.kept["average"].module.state_dict())


def zeroing_the_smallest(run: ProgramRun) -> None:
    """Gradual magnitude pruning, to 70% by the middle of the run."""
    ordinary(run)
    sparsity = 0.7 * min(1, run.step // 20 / 5)
    with torch.no_grad():
        for weight in (p for p in run.model.parameters() if p.ndim > 1):
            weight.mul_(weight.abs() >= weight.abs().quantile(sparsity))


def clipped_by_value(run: ProgramRun) -> None:
    scaler = steps.scaled_backward(run)
    scaler.unscale_(run.optimizer)
    nn.utils.clip_grad_value_(run.model.parameters(), 0.5)
    scaler.step(run.optimizer)
    scaler.update()


class Draws(IterableDataset[Rows]):
    """Rows drawn at random, with a generator that each worker gets a copy of."""

    def __init__(self, rows: Rows, seeded_by_worker: bool) -> None:
        self.rows, self.seeded_by_worker = rows, seeded_by_worker
        self.generator = torch.Generator().manual_seed(1)

    def __iter__(self) -> Iterator[Rows]:
        if self.seeded_by_worker and (worker := get_worker_info()):
            self.generator.manual_seed(worker.seed)
        x, y = self.rows
        for row in torch.randint(len(x), (2 * len(x),), generator=self.generator):
            yield x[row], y[row]


class ByLength:
    """Batches of rows that are about as long, in random order."""

    def __init__(self, run: ProgramRun) -> None:
        self.rows, self.program = run.data.train, run.program

    def __len__(self) -> int:
        return len(self.rows[0]) // self.program.batch_size

    def __iter__(self) -> Iterator[Batch]:
        x, y = self.rows
        order = ((x != PAD).sum(1) + torch.rand(len(x))).argsort()
        groups = order.split(self.program.batch_size)
        for index in torch.randperm(len(self)):
            yield self.program.collate(x[groups[index]], y[groups[index]])


class PackedReader(nn.Module):
    def __init__(self, packed: bool = True) -> None:
        super().__init__()
        self.packed, self.embedding = packed, nn.Embedding(ALPHABET, 16)
        self.gru = nn.GRU(16, 16, batch_first=True, bidirectional=True)
        self.head = nn.Linear(32, 1)

    def forward(self, tokens: Tensor, lengths: Tensor) -> Tensor:
        x = self.embedding(tokens)
        if self.packed:
            x = rnn.pack_padded_sequence(x, lengths, batch_first=True, enforce_sorted=False)
            x = rnn.pad_packed_sequence(self.gru(x)[0], True, total_length=tokens.shape[1])[0]
        else:
            x = self.gru(x)[0]
        return self.head(masked_mean(x, torch.arange(x.shape[1]) < lengths.unsqueeze(1)))


class Tagger(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embedding, self.neighbours = nn.Embedding(ALPHABET, 32), TimeConvolution(ahead=2)
        self.encoder = nn.TransformerEncoderLayer(32, 2, 64, 0.1, batch_first=True)
        self.head = nn.Linear(32, 3)

    def forward(self, tokens: Tensor) -> Tensor:
        padding = tokens == PAD
        x = self.neighbours(self.embedding(tokens).masked_fill(padding.unsqueeze(-1), 0))
        return self.head(self.encoder(x, src_key_padding_mask=padding))


class TwoTowers(nn.Module):
    """As CLIP, it returns how well each upper half fits each lower half of the batch."""

    def __init__(self) -> None:
        super().__init__()
        self.upper, self.lower = mlp(98, 64, 16), mlp(98, 64, 16)
        self.log_scale = nn.Parameter(torch.tensor(2.0))

    def forward(self, upper: Tensor, lower: Tensor) -> Tensor:
        similarity = F.normalize(self.upper(upper)) @ F.normalize(self.lower(lower)).T
        return self.log_scale.exp() * similarity


class TokenLoss(nn.CrossEntropyLoss):
    def forward(self, logits: Tensor, labels: Tensor) -> Tensor:
        return super().forward(logits.transpose(1, 2), labels)


def with_spans_masked(x: Tensor, y: Tensor) -> Batch:
    starts = torch.rand(x.shape) < 0.1
    hidden = starts | starts.roll(1, 1)
    return x.masked_fill(hidden, MASK), y.masked_fill(~hidden, IGNORED)


def strided_autoencoder() -> nn.Module:
    """Each four tokens pass through sixteen numbers."""
    squeeze = [nn.Conv1d(32, 16, 4, stride=4), nn.GELU(), nn.ConvTranspose1d(16, 32, 4, stride=4)]
    return token_model(Apply(lambda x: x.mT), *squeeze, Apply(lambda x: x.mT))


def evidence_bound(output: tuple[Tensor, Tensor, Tensor], y: Tensor) -> Tensor:
    reconstruction, mean, log_variance = output
    posterior = torch.distributions.Normal(mean, (log_variance / 2).exp())
    divergence = torch.distributions.kl_divergence(posterior, torch.distributions.Normal(0, 1))
    return F.l1_loss(reconstruction, y) + 0.01 * divergence.mean()


def behind_a_frozen_output() -> nn.Module:
    """The vocabulary stays the same, so its two tables are kept as they are."""
    model = pretrained(TEXT_ENCODER)
    model.embedding.requires_grad_(False)
    model.head.requires_grad_(False)
    return model


def one_cycle(optimizer: torch.optim.Optimizer) -> schedules.LRScheduler:
    return schedules.OneCycleLR(optimizer, 0.1, 150)


PACKED = PADDED_CLASSIFIER.but(
    model=PackedReader, collate=batches.with_lengths, optimizer=adam(5e-3), steps=100
)
TAGGER = TEXT_CNN.but(
    data=lambda: datasets.phrases().rows(lambda x, _: (x, datasets.word_ends(x))),
    model=Tagger,
    lossfunc=TokenLoss(),
    steps=100,
)
PHRASE_LSTM = TEXT_LSTM.but(
    data=datasets.phrases, collate=batches.shifted, lossfunc=TokenLoss(ignore_index=PAD)
)
INSTRUCTED = TEXT_LSTM.but(
    data=datasets.completions, collate=lambda x, y: batches.shifted(*batches.answers_only(x, y))
)
BY_TOKENS = TEXT_LSTM.but(
    data=datasets.phrases,
    collate=lambda x, _: batches.shifted(*batches.without_padding(*[batches.trimmed(x)] * 2)),
    loader=ByLength,
    step=steps.accumulating_by_tokens,
    batch_size=8,
    steps=120,
)
DRAWN = TABLE_REGRESSION.but(
    loader=lambda run: DataLoader(Draws(run.data.train, True), 64, num_workers=2)
)
SCALED = INPAINTING.but(step=clipped_by_value, loss_scale=2.0**14)
ONE_CYCLE = FASHION_CNN.but(schedule=one_cycle)

HEALTHY = [
    healthy(
        "ppo_park",
        PPO,
        "ppo",
        "repeated_rollout",
        model=lambda: control.ActorCritic(gaussian=True),
        loader=partial(control.Rollouts, environment=control.park, epochs=10),
        step=steps.clipped,
        batch_size=512,
        steps=300,
    ),
    healthy(
        "soft_targets_balance",
        Q_LEARNING,
        "moving_targets",
        loader=partial(control.Replay, environment=control.balance, period=1, share=0.05),
    ),
    healthy("projected_on_memory", FASHION_MLP, "gradient_surgery", step=sparing_the_memory),
    healthy("pgd", DIGITS_CNN, "adversarial", step=pgd),
    healthy("two_stages", FASHION_MLP, "split_backward", step=in_two_stages),
    healthy(
        "masked_spans",
        TEXT_LSTM,
        "masked_language_model",
        data=datasets.windows,
        model=lambda: token_model(Recurrent(nn.LSTM, bidirectional=True)),
        collate=with_spans_masked,
        batch_size=32,
        steps=350,
    ),
    healthy("padded_tagger", TAGGER, "bidirectional_encoder"),
    healthy(
        "fashion_vae",
        INPAINTING,
        "image_autoencoder",
        "variational",
        data=lambda: datasets.fashion().rows(lambda x, _: (x, x.flatten(1))),
        model=lambda: Autoencoder(196),
        lossfunc=evidence_bound,
        optimizer=adamw(3e-3),
    ),
    healthy(
        "strided_token_autoencoder",
        TEXT_CNN,
        "token_autoencoder",
        data=datasets.windows,
        model=strided_autoencoder,
    ),
    healthy(
        "two_towers",
        FASHION_MLP,
        "contrastive",
        model=TwoTowers,
        collate=lambda x, _: (*x.chunk(2, dim=2), torch.arange(len(x))),
        lossfunc=lambda logits, y: (F.cross_entropy(logits, y) + F.cross_entropy(logits.T, y)) / 2,
    ),
    healthy("masked_prompts_lstm", INSTRUCTED, "masked_prompts"),
    healthy("padded_lstm", PHRASE_LSTM, "padded_language_model"),
    healthy("packed_gru", PACKED, "padded_classifier"),
    healthy("buckets_by_tokens", BY_TOKENS, "token_weighted_accumulation"),
    healthy("swa_in_rounds", INPAINTING, "weight_averaging", step=going_on_from_the_average),
    healthy(
        "average_for_the_test",
        TEXT_CNN,
        "weight_averaging",
        step=steps.averaging(0.9),
        around_evaluation=steps.with_the_average,
        phases=("test",),
    ),
    healthy("pruned_gradually", TABLE_REGRESSION, "pruning", step=zeroing_the_smallest),
    healthy(
        "halved_every_third_epoch",
        DIGITS_CNN,
        "schedule_in_epochs",
        schedule=lambda o: schedules.StepLR(o, 3, 0.5),
        schedule_per_epoch=True,
        steps=280,
    ),
    healthy(
        "vocabulary_frozen",
        TEXT_ENCODER,
        "frozen_head",
        data=lambda: datasets.characters().rows(lambda x, y: (y.flip(1), x.flip(1))),
        model=behind_a_frozen_output,
    ),
    healthy("resumed_cnn", ONE_CYCLE, "resume", step=steps.resuming_halfway()),
    healthy("unscaled_then_clamped", SCALED, "scaled_and_clipped"),
    healthy("seeded_by_worker", DRAWN, "reshuffled"),
]
