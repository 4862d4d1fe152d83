"""Sound programs that seem to break an invariant."""

from functools import partial

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn.utils import parameters_to_vector, prune
from torch.optim import lr_scheduler as schedules

from benchmarks.corpus import batches, control, datasets, steps
from benchmarks.corpus.datasets import ALPHABET, IGNORED, MASK
from benchmarks.corpus.models import Autoencoder, Recurrent, TimeConvolution, mlp, token_model
from benchmarks.corpus.program import Batch, adam, healthy, ordinary
from benchmarks.corpus.recipes import (
    DIGITS_CNN,
    DIGITS_MLP,
    FASHION_MLP,
    INPAINTING,
    PADDED_CLASSIFIER,
    PHRASE_GPT,
    PPO,
    Q_LEARNING,
    TEXT_LSTM,
    pretrained,
)
from benchmarks.corpus.run import ProgramRun


def two_tasks(run: ProgramRun) -> list[Tensor]:
    """The upper and the lower rows of the missing half."""
    x, y = run.next_batch()
    pairs = zip(run.model(x).chunk(2, 1), y.chunk(2, 1), strict=True)
    losses = [F.mse_loss(output, target) / 2 for output, target in pairs]
    run.recorded(losses[0] + losses[1])
    return losses


def pcgrad(run: ProgramRun) -> None:
    parameters, losses, gradients = list(run.model.parameters()), two_tasks(run), []
    with run.block():
        for loss in losses:
            run.optimizer.zero_grad()
            loss.backward(retain_graph=True)
            gradients.append(parameters_to_vector(p.grad for p in parameters))
    merged = sum(
        own - (own @ other).clamp(max=0) / (other @ other) * other
        for own, other in (gradients, gradients[::-1])
    )
    for p, part in zip(parameters, merged.split([p.numel() for p in parameters]), strict=True):
        p.grad = part.view_as(p)
    run.optimizer.step()


def a_backward_pass_for_each_task(run: ProgramRun) -> None:
    first, second = two_tasks(run)
    run.optimizer.zero_grad()
    with run.block():
        first.backward(retain_graph=True)
        second.backward()
    run.optimizer.step()


def fgsm(run: ProgramRun) -> None:
    x, y = run.next_batch()
    with run.block():
        nudge = torch.zeros_like(x, requires_grad=True)
        run.loss_on((x + nudge, y)).backward()
        run.optimizer.zero_grad()
        run.recorded(run.loss_on((x + 0.1 * nudge.grad.sign(), y))).backward()
    run.optimizer.step()


def lookahead(run: ProgramRun) -> None:
    if run.step == 0:
        run.kept["average"] = steps.copy_of_the_weights(run)
    ordinary(run)
    if run.step % 5 == 4:
        steps.move_the_average(run, 0.5)
        steps.load_the_weights(run, run.kept["average"])


def pruning_in_rounds(run: ProgramRun) -> None:
    if run.step in (60, 100, 140):
        for layer in run.model.modules():
            if isinstance(layer, nn.Linear):
                prune.l1_unstructured(layer, "weight", 0.3)
    ordinary(run)


def bounding_each_unit(run: ProgramRun) -> None:
    ordinary(run)
    for weight in (p for p in run.model.parameters() if p.ndim > 1):
        weight.data = weight.data.renorm(2, 0, 0.7)


def setting_the_epoch(run: ProgramRun) -> None:
    run.train_loader.sampler.set_epoch(run.step // len(run.train_loader))
    ordinary(run)


def with_distributed_sampler(run: ProgramRun) -> torch.utils.data.DataLoader:
    rows = torch.utils.data.TensorDataset(*run.data.train)
    sampler = torch.utils.data.DistributedSampler(rows, run.program.replicas, run.rank)
    return torch.utils.data.DataLoader(rows, run.program.batch_size, sampler=sampler)


def masked_as_for_bert(x: Tensor, y: Tensor) -> Batch:
    chosen, draw = torch.rand(x.shape) < 0.15, torch.rand(x.shape)
    corrupted = torch.where(draw < 0.8, MASK, torch.randint_like(x, 4, ALPHABET))
    return torch.where(chosen & (draw < 0.9), corrupted, x), y.masked_fill(~chosen, IGNORED)


def small_bert() -> nn.Module:
    """A convolution gives the positions, as in wav2vec 2.0."""
    layer = nn.TransformerEncoderLayer(32, 2, 64, 0.0, batch_first=True)
    return token_model(TimeConvolution(ahead=2), layer)


def token_autoencoder() -> nn.Module:
    """Sixteen tokens pass through 32 numbers."""
    return token_model(*mlp(16 * 32, 32, 16 * 32, activation=nn.Tanh), nn.Unflatten(1, (16, 32)))


def two_views(x: Tensor, _: Tensor) -> Batch:
    views = torch.cat([x, x])
    views = F.dropout(views, 0.2) + 0.3 * torch.randn_like(views)
    return views, torch.arange(len(views)).roll(len(x))


def nt_xent(features: Tensor, partners: Tensor) -> Tensor:
    unit = F.normalize(features)
    itself = torch.eye(len(unit), dtype=torch.bool)
    return F.cross_entropy((unit @ unit.T / 0.2).masked_fill(itself, -torch.inf), partners)


def divergence(mean: Tensor, log_variance: Tensor) -> Tensor:
    return (mean**2 + log_variance.exp() - 1 - log_variance).sum(1).mean() / 2


def squared_error(reconstruction: Tensor, y: Tensor) -> Tensor:
    return F.mse_loss(reconstruction, y, reduction="sum") / len(y)


def under_its_old_head() -> nn.Module:
    """For a new domain with the same classes, only the features adapt."""
    model = pretrained(FASHION_MLP)
    model[-1].requires_grad_(False)
    return model


def with_fixed_classifier() -> nn.Module:
    """The classes are orthogonal directions that never move."""
    head = nn.Linear(32, 10, bias=False).requires_grad_(False)
    nn.init.orthogonal_(head.weight)
    return mlp(64, 64, 32).append(head)


def warm_up_then_decay(optimizer: torch.optim.Optimizer) -> schedules.LRScheduler:
    return schedules.LambdaLR(optimizer, lambda t: min((t + 1) / 30, (200 - t) / 170))


VAE = INPAINTING.but(
    data=lambda: datasets.digits().rows(lambda x, _: (x.flatten(1), x.flatten(1))),
    model=lambda: Autoencoder(64),
    optimizer=adam(3e-3),
    lossfunc=lambda output, y: squared_error(output[0], y) + divergence(*output[1:]),
)
INSTRUCTED = PHRASE_GPT.but(data=datasets.completions, collate=batches.answers_only, steps=250)
SCHEDULED = FASHION_MLP.but(schedule=warm_up_then_decay)
SCALED = DIGITS_MLP.but(step=steps.clipped_after_unscaling, loss_scale=2.0**12)
AVERAGED = FASHION_MLP.but(step=steps.averaging(0.95), around_evaluation=steps.with_the_average)
BY_TOKENS = PHRASE_GPT.but(
    model=lambda: token_model(TimeConvolution()),
    optimizer=adam(1e-2),
    step=steps.accumulating_by_tokens,
    batch_size=1,
    steps=200,
)

HEALTHY = [
    healthy(
        "ppo_balance",
        PPO,
        "ppo",
        "repeated_rollout",
        loader=partial(control.Rollouts, environment=control.balance, epochs=4),
    ),
    healthy(
        "dqn_park",
        Q_LEARNING,
        "moving_targets",
        loader=partial(control.Replay, environment=control.park, period=25, share=1.0),
    ),
    healthy("pcgrad", INPAINTING, "gradient_surgery", step=pcgrad),
    healthy("fgsm", DIGITS_MLP, "adversarial", step=fgsm),
    healthy("backward_per_task", INPAINTING, "split_backward", step=a_backward_pass_for_each_task),
    healthy(
        "small_bert",
        TEXT_LSTM,
        "masked_language_model",
        data=datasets.windows,
        model=small_bert,
        collate=masked_as_for_bert,
        optimizer=adam(5e-3),
        batch_size=32,
    ),
    healthy(
        "bilstm_tagger",
        TEXT_LSTM,
        "bidirectional_encoder",
        data=lambda: datasets.windows().rows(lambda x, _: (x, datasets.word_ends(x))),
        model=lambda: token_model(Recurrent(nn.LSTM, bidirectional=True), outputs=3),
    ),
    healthy("vae", VAE, "image_autoencoder", "variational"),
    healthy(
        "token_autoencoder_mlp",
        TEXT_LSTM,
        "token_autoencoder",
        data=lambda: datasets.windows().rows(lambda x, y: (x[:, 8:], y[:, 8:])),
        model=token_autoencoder,
        optimizer=adam(3e-3),
        batch_size=32,
    ),
    healthy(
        "simclr",
        FASHION_MLP,
        "contrastive",
        model=lambda: mlp(196, 64, 32),
        collate=two_views,
        lossfunc=nt_xent,
    ),
    healthy("masked_prompts_gpt", INSTRUCTED, "masked_prompts"),
    healthy("padded_gpt", PHRASE_GPT, "padded_language_model"),
    healthy("padded_encoder", PADDED_CLASSIFIER, "padded_classifier"),
    healthy("accumulating_by_tokens", BY_TOKENS, "token_weighted_accumulation"),
    healthy("average_for_evaluation", AVERAGED, "weight_averaging"),
    healthy("lookahead", DIGITS_CNN, "weight_averaging", step=lookahead),
    healthy("pruned_in_rounds", FASHION_MLP, "pruning", step=pruning_in_rounds),
    healthy("max_norm", DIGITS_MLP, "clamping", step=bounding_each_unit),
    healthy(
        "doubling_restarts",
        DIGITS_MLP,
        "warm_restarts",
        schedule=lambda o: schedules.CosineAnnealingWarmRestarts(o, 30, T_mult=2),
        steps=210,
    ),
    healthy(
        "cosine_per_epoch",
        DIGITS_MLP,
        "schedule_in_epochs",
        schedule=lambda o: schedules.CosineAnnealingLR(o, 10),
        schedule_per_epoch=True,
    ),
    healthy(
        "old_head_kept",
        FASHION_MLP,
        "frozen_head",
        data=lambda: datasets.fashion().inputs(lambda x: x.mT),
        model=under_its_old_head,
    ),
    healthy("fixed_classifier", DIGITS_MLP, "frozen_head", model=with_fixed_classifier),
    healthy("resumed_mlp", SCHEDULED, "resume", step=steps.resuming_halfway()),
    healthy("unscaled_then_clipped", SCALED, "scaled_and_clipped"),
    healthy(
        "sampler_told_the_epoch",
        DIGITS_MLP,
        "reshuffled",
        loader=with_distributed_sampler,
        step=setting_the_epoch,
    ),
]
