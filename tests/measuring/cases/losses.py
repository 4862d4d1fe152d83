import torch
import torch.nn.functional as F
from torch import nn

from tests import reference
from tests.harness import Case, classes, cross_entropies
from tests.measuring.cases.parts import Net, mlp


def _regression(*target_shape):
    return lambda: (torch.randn(5, 4), torch.rand(5, *target_shape))


def _penalty(model):
    return 0.05 * sum(p.square().sum() for name, p in model.named_parameters() if "weight" in name)


def functional_loss():
    return Case(mlp(), classes(5, 4), loss=lambda m, x, y: F.cross_entropy(m(x), y), diagonal=True)


def _hand_written(m, x, y):
    return (m(x) - y).cosh().log().sum(1)


def hand_written():
    return Case(mlp(), _regression(3), _hand_written, reveals_losses=False, diagonal=False)


def hand_written_with_individual_losses():
    def info(m, x, y):
        return {"batch_size": 5, "individual_losses": 7 * _hand_written(m, x, y).detach()}

    return Case(mlp(), _regression(3), _hand_written, info=info)


def hand_written_module():
    lossfunc = Net(lambda _, out, y: (out - y).cosh().log().sum(1).mean())
    return Case(mlp(), _regression(3), _hand_written, lossfunc=lossfunc)


def returned_by_the_model():
    model = Net(lambda m, x, y: F.cross_entropy(m.net(x), y), net=mlp())
    return Case(
        model,
        classes(5, 4),
        lambda m, x, y: cross_entropies(m.net, x, y),
        lambda m, x, y: m(x, y),
        diagonal=True,
    )


def returned_by_the_model_with_a_penalty():
    model = Net(lambda m, x, y: {"loss": F.cross_entropy(m.net(x), y) + _penalty(m)}, net=mlp())
    return Case(
        model,
        classes(5, 4),
        lambda m, x, y: cross_entropies(m.net, x, y) + _penalty(m),
        lambda m, x, y: m(x, y)["loss"],
    )


def summed():
    return Case(
        mlp(),
        classes(5, 4),
        lambda m, x, y: 5 * cross_entropies(m, x, y),
        lossfunc=nn.CrossEntropyLoss(reduction="sum"),
        diagonal=True,
    )


def unreduced_module():
    lossfunc = nn.CrossEntropyLoss(reduction="none")
    return Case(
        mlp(), classes(5, 4), loss=lambda m, x, y: lossfunc(m(x), y).mean(), lossfunc=lossfunc
    )


def class_weights():
    weights = torch.tensor([0.5, 1.0, 3.0])

    def losses(m, x, y):
        return cross_entropies(m, x, y) * weights[y] / weights[y].mean()

    return Case(mlp(), classes(6, 4), losses, lossfunc=nn.CrossEntropyLoss(weights), diagonal=False)


def label_smoothing():
    def losses(m, x, y):
        return F.cross_entropy(m(x), y, reduction="none", label_smoothing=0.2)

    lossfunc = nn.CrossEntropyLoss(label_smoothing=0.2)
    return Case(mlp(), classes(5, 4), losses, lossfunc=lossfunc, diagonal=True)


def probability_targets():
    def batch():
        return torch.randn(5, 4), torch.randn(5, 3).softmax(1)

    return Case(mlp(), batch, lossfunc=nn.CrossEntropyLoss(), diagonal=True)


def probability_targets_that_do_not_sum_to_one():
    return Case(mlp(), _regression(3), lossfunc=nn.CrossEntropyLoss(), diagonal=False)


def ignored_labels():
    def batch():
        x, y = classes(8, 4)()
        return x, y.masked_fill(torch.arange(8) % 3 > 0, -100)

    def losses(m, x, y):
        return cross_entropies(m, x, y) * len(y) / (y != -100).sum()

    return Case(mlp(), batch, losses, lossfunc=nn.CrossEntropyLoss(), diagonal=False)


def shifted_and_padded_tokens():
    def batch():
        y = torch.randint(3, (5, 4))
        y[1, 2:] = y[3, 3:] = -100
        return torch.randn(5, 4, 4), y

    def losses(m, x, y):
        each = F.cross_entropy(m(x)[:, :-1].mT, y[:, 1:], reduction="none")
        return each.sum(1) * len(y) / (y[:, 1:] != -100).sum()

    def loss(m, x, y):
        return F.cross_entropy(m(x)[:, :-1].reshape(-1, 3), y[:, 1:].reshape(-1))

    return Case(mlp(), batch, losses, loss, guessed_axis=0)


def multi_label_bce():
    def losses(m, x, y):
        return F.binary_cross_entropy_with_logits(m(x), y, reduction="none").mean(1)

    return Case(mlp(), _regression(3), losses, lossfunc=nn.BCEWithLogitsLoss(), diagonal=False)


def binary_bce():
    def losses(m, x, y):
        return F.binary_cross_entropy_with_logits(m(x).squeeze(1), y.round(), reduction="none")

    return Case(mlp(outputs=1), _regression(), losses, diagonal=True)


def mse_on_images():
    def losses(m, x, y):
        return (m(x) - y).square().mean((1, 2, 3))

    model = nn.Sequential(nn.Conv2d(1, 2, 3, padding=1), nn.ELU(), nn.Conv2d(2, 1, 3, padding=1))
    return Case(
        model, lambda: tuple(torch.randn(2, 5, 1, 3, 3)), losses, None, nn.MSELoss(), diagonal=True
    )


def absolute_error():
    return Case(mlp(), _regression(3), lambda m, x, y: (m(x) - y).abs().mean(1), None, nn.L1Loss())


def two_known_terms():
    def losses(m, x, y):
        out = m(x)
        return F.cross_entropy(out, y, reduction="none") + 0.3 * (out - x[:, :3]).square().mean(1)

    def loss(m, x, y):
        out = m(x)
        return F.cross_entropy(out, y) + 0.3 * F.mse_loss(out, x[:, :3])

    return Case(mlp(), classes(5, 4), losses, loss, diagonal=False)


def l2_penalty():
    return Case(
        mlp(),
        classes(5, 4),
        lambda m, x, y: cross_entropies(m, x, y) + _penalty(m),
        lambda m, x, y: F.cross_entropy(m(x), y) + _penalty(m),
        diagonal=True,
    )


def l2_penalty_with_individual_losses():
    case = l2_penalty()
    case.info = lambda m, x, y: {"individual_losses": cross_entropies(m, x, y)}
    return case


def l2_penalty_on_each_sample():
    return Case(
        mlp(),
        classes(5, 4),
        lambda m, x, y: cross_entropies(m, x, y) + _penalty(m),
        reveals_losses=False,
        slow=True,
    )


def z_loss():
    def loss(m, x, y):
        out = m(x)
        return F.cross_entropy(out, y) + 0.1 * out.logsumexp(1).square().mean()

    def losses(m, x, y):
        return cross_entropies(m, x, y) + 0.1 * m(x).logsumexp(1).square()

    return Case(mlp(), classes(5, 4), losses, loss, reveals_losses=False, diagonal=False)


def variational_autoencoder():
    def forward(m, x):
        mean, log_sigma = m.mean(x), m.log_sigma(x)
        return m.decode(mean + log_sigma.exp() * torch.randn_like(mean)).sigmoid(), mean, log_sigma

    def losses(m, x, _):
        image, mean, log_sigma = m(x)
        divergence = (mean.square() + (2 * log_sigma).exp() - 1) / 2 - log_sigma
        return (image - x).square().sum(1) + divergence.sum(1)

    model = Net(forward, mean=nn.Linear(4, 2), log_sigma=nn.Linear(4, 2), decode=nn.Linear(2, 4))
    return Case(model, classes(5, 4), losses, reveals_losses=False)


def gradient_penalty():
    def losses(m, x, y):
        x = x.clone().requires_grad_()
        out = m(x)
        (slope,) = torch.autograd.grad(out.sum(), x, create_graph=True)
        return (out[:, 0] - y).square() + slope.square().sum(1)

    return Case(mlp(outputs=1), _regression(), losses, reveals_losses=False, slow=True)


def in_batch_contrastive():
    def scores(first, second):
        similarities = F.normalize(first) @ F.normalize(second).T / 0.5
        return F.cross_entropy(similarities, torch.arange(len(first)), reduction="none")

    def shares(m, parameters, a, b):
        outputs = m(a), m(b)
        flows = torch.autograd.grad(scores(*outputs).mean(), outputs, retain_graph=True)
        through_rows = sum((out * flow).sum(1) for out, flow in zip(outputs, flows, strict=True))
        return reference.sample_gradients(len(a) * through_rows, parameters)

    return Case(
        mlp(),
        lambda: tuple(torch.randn(2, 5, 4)),
        lambda m, a, b: scores(m(a), m(b)),
        shares=shares,
    )


def masked_by_hand():
    def batch():
        return torch.randn(5, 4, 4), torch.randint(3, (5, 4)), torch.rand(5, 4) > 0.3

    def each(m, x, y, mask):
        return F.cross_entropy(m(x).mT, y, reduction="none") * mask

    return Case(
        mlp(),
        batch,
        lambda m, x, y, mask: each(m, x, y, mask).sum(1) * 5 / mask.sum(),
        lambda m, x, y, mask: each(m, x, y, mask).sum() / mask.sum(),
        guessed_axis=0,
    )


def samples_mixed_by_hand():
    def forward(m, x):
        h = m.a(x).tanh()
        return m.b(h - h.mean(0) / 2)

    def shares(m, parameters, x, y):
        return reference.sample_gradients(cross_entropies(m, x, y), parameters)

    model = Net(forward, a=nn.Linear(4, 4), b=nn.Linear(4, 3))
    return Case(model, classes(5, 4), shares=shares, slow=True)


def pairwise_hinge():
    def losses(m, x, y):
        return _hinges(m(x), y)

    def shares(m, parameters, x, y):
        out = m(x)
        (flow,) = torch.autograd.grad(_hinges(out, y).mean(), out, retain_graph=True)
        return reference.sample_gradients(len(x) * (out * flow).sum(1), parameters)

    model = mlp(outputs=1)
    model[2].bias.requires_grad_(False)  # it cancels in every pair
    return Case(model, _regression(), losses, shares=shares, reveals_losses=False)


def _hinges(out, y):
    return (1 - (out - out.T) * (y[:, None] - y).sign()).relu().mean(1)
