"""Losses over several calls, derivatives by the input, and samples of several rows."""

import torch
import torch.nn.functional as F
from torch import nn
from torch.distributions import Categorical

from tests import reference
from tests.harness import CALL, PAIR, ROW_OF_A_CALL, Case, classes
from tests.measuring.cases.parts import Net, mlp


def _of_means(*terms):
    """ℓₙ of a loss that is the sum of these terms' means."""
    count = sum(map(len, terms))
    return torch.cat([term * count / len(term) for term in terms])


def _with_terms(model, batch, terms, sample=ROW_OF_A_CALL, **options):
    return Case(
        model,
        batch,
        lambda *given: _of_means(*terms(*given)),
        lambda *given: sum(term.mean() for term in terms(*given)),
        reveals_losses=False,
        sample=sample,
        **options,
    )


def _points(*counts, width=4):
    return lambda: tuple(torch.rand(count, width) for count in counts)


def _squares(values):
    return values.square().sum(1)


def calls_of_different_sizes():
    return _with_terms(
        mlp(), _points(6, 3, 1), lambda m, *xs: [_squares(m(x) - n) for n, x in enumerate(xs)]
    )


def calls_of_different_sizes_with_the_size_of_one_stated():
    case = calls_of_different_sizes()
    case.info = lambda *_: {"batch_size": 6}
    return case


def calls_of_different_sizes_on_parts_of_the_model():
    def terms(m, *xs):
        return [_squares(m.b(m.a(x).sin() * 2)) for x in xs]

    return _with_terms(Net(None, a=nn.Linear(4, 5), b=nn.Linear(5, 2)), _points(4, 3), terms)


def two_calls_that_meet_beside_a_third():
    def terms(m, inside, left, right):
        return [_squares(m(inside)), _squares(m(left) - m(right))]

    return _with_terms(mlp(), _points(5, 3, 3), terms)


def two_calls_on_one_batch_beside_a_third():
    def terms(m, x, other):
        return [_squares(m(x)) + m(x.clone()).sum(1), _squares(m(other))]

    def loss(m, x, other):
        return _squares(m(x)).mean() + m(x.clone()).sum(1).mean() + _squares(m(other)).mean()

    case = _with_terms(nn.Sequential(nn.Dropout(0.2), mlp()), _points(5, 3), terms)
    case.loss = loss
    return case


def two_heads_without_a_module():
    def terms(m, x):
        h = (x @ m.net[0].weight.T).tanh()
        return _squares(h @ m.net[2].weight.T), _squares(h @ m.other.weight.T)

    model = Net(None, net=mlp(), other=nn.Linear(6, 2, bias=False))
    return Case(
        model,
        _points(5),
        lambda m, x: sum(terms(m, x)),
        lambda m, x: sum(term.mean() for term in terms(m, x)),
        reveals_losses=False,
    )


def queries_against_supports():
    def scores(queries, supports):
        return (queries @ supports.T).logsumexp(1).mean()

    def shares(m, parameters, *xs):
        outputs = [m(x) for x in xs]
        flows = torch.autograd.grad(scores(*outputs), outputs, retain_graph=True)
        through_rows = (torch.cat(outputs) * torch.cat(flows)).sum(1)
        return reference.sample_gradients(len(through_rows) * through_rows, parameters)

    return Case(
        mlp(),
        _points(5, 2),
        lambda m, a, b: scores(m(a), m(b)).expand(7),
        shares=shares,
        reveals_losses=False,
        sample=ROW_OF_A_CALL,
    )


def _episodes(*shape):
    lengths = iter([7, 5, 9])

    def batch():
        length = next(lengths)
        states = torch.randn(length, *shape)
        states[2] = states[0]  # A state that comes again is another sample.
        return states, torch.rand(length)

    return batch


def _log_chance(chances):
    policy = Categorical(chances)
    return policy.log_prob(policy.sample())


def _with_steps(model, batch, steps, loss=None):
    """`steps` gives each time step's term of a loss that is their sum."""
    return Case(
        model,
        batch,
        lambda m, states, returns: len(states) * torch.stack(steps(m, states, returns)).flatten(),
        loss or (lambda *given: torch.stack(steps(*given)).sum()),
        reveals_losses=False,
        sample=CALL,
    )


def one_call_for_each_time_step():
    def steps(m, states, returns):
        return [-_log_chance(m(state)) * r for state, r in zip(states, returns, strict=True)]

    model = nn.Sequential(nn.Linear(4, 6), nn.Dropout(0.3), nn.Tanh(), nn.Linear(6, 3))
    return _with_steps(model.append(nn.Softmax(1)), _episodes(1, 4), steps)


def _actor_and_critic(act, actions=2):
    def forward(m, x):
        h = m.body(x).tanh()
        return m.actor(h).softmax(-1), m.critic(h)

    def terms(m, states, returns):
        for state, r in zip(states, returns, strict=True):
            chances, value = act(m, state)
            yield -_log_chance(chances) * (r - value.item()), F.smooth_l1_loss(value, r[None])

    def loss(*given):
        return sum(torch.stack(some).sum() for some in zip(*terms(*given), strict=True))

    model = Net(forward, body=nn.Linear(4, 5), actor=nn.Linear(5, actions), critic=nn.Linear(5, 1))
    return _with_steps(model, _episodes(4), lambda *given: list(map(sum, terms(*given))), loss)


def time_steps_without_a_batch_axis():
    return _actor_and_critic(lambda m, state: m(state))


def time_steps_with_as_many_actions_as_features():
    def steps(m, states, returns):
        pairs = zip(states, returns, strict=True)
        return [-_log_chance(m(state).softmax(0)) * r for state, r in pairs]

    return _with_steps(mlp(outputs=4), _episodes(4), steps)


def time_steps_through_an_actor_and_a_critic():
    case = _actor_and_critic(lambda m, state: (m.actor(state).softmax(0), m.critic(state)))
    case.model = Net(None, actor=mlp(), critic=mlp(outputs=1))
    return case


def time_steps_that_are_stacked_before_they_meet():
    def each(m, states, returns):
        chances, values = zip(*map(m, states), strict=True)
        log_chances = torch.stack(list(map(_log_chance, chances)))
        return (returns - torch.cat(values)).square() - log_chances * returns

    case = time_steps_without_a_batch_axis()
    case.losses, case.loss = each, None
    return case


def time_steps_of_several_environments():
    def losses(m, states, returns):
        log_chances = torch.stack([_log_chance(m(state).softmax(1)) for state in states[1:]])
        return (-log_chances * returns[1:, None]).flatten()

    return Case(mlp(), _episodes(2, 4), losses, reveals_losses=False, sample=ROW_OF_A_CALL)


def _slope(values, by):
    return torch.autograd.grad(values, by, torch.ones_like(values), create_graph=True)[0]


def _field():
    return nn.Sequential(nn.Linear(2, 4), nn.Tanh(), nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 1))


def burgers_equation():
    def terms(m, inside, start, border):
        x, t = (column.clone().requires_grad_() for column in inside.split(1, 1))
        u = m(torch.cat([x, t], 1))
        u_x = _slope(u, x)
        residual = _slope(u, t) + u * u_x - 0.05 * _slope(u_x, x)
        return _squares(residual), _squares(m(start) - 1), _squares(m(border))

    return _with_terms(_field(), _points(7, 4, 3, width=2), terms)


def poisson_equation_whose_loss_has_only_derivatives():
    def terms(m, inside, border):
        z = inside.clone().requires_grad_()
        slopes = _slope(m(z), z)
        laplacian = sum(_slope(slopes[:, i], z)[:, i] for i in range(2))
        return (laplacian - 1).square(), _squares(m(border))

    return _with_terms(_field(), _points(6, 6, width=2), terms)


def values_and_slopes_with_a_term_each():
    def terms(m, points):
        z = points.clone().requires_grad_()
        u = z[:, :1] * m(z)
        return _squares(u - 1), _squares(_slope(u, z))

    return Case(
        _field(),
        _points(5, width=2),
        lambda m, z: sum(terms(m, z)),
        lambda m, z: sum(term.mean() for term in terms(m, z)),
        reveals_losses=False,
    )


def _preferences(pairs, split):
    def losses(m, x, _):
        chosen, rejected = split(m(x).log_softmax(1)[:, 0])
        return -F.logsigmoid(chosen - rejected)

    model = Net(lambda m, x: m.out(m.conv(m.a(x).tanh()).flatten(1)), a=nn.Linear(4, 3))
    model.conv, model.out = nn.Conv1d(5, 2, 2), nn.Linear(4, 3)
    return Case(model, classes(2 * pairs, 5, 4), losses, reveals_losses=False, sample=PAIR)


def pairs_in_the_halves_of_a_batch():
    return _preferences(3, lambda scores: scores.chunk(2))


def pairs_of_neighbours():
    return _preferences(4, lambda scores: (scores[::2], scores[1::2]))


def pairs_under_a_hinge_with_their_losses_given():
    def losses(m, x, _):
        chosen, rejected = m(x).square().sum(1).chunk(2)
        return (1 - chosen + rejected).relu()

    def info(m, x, y):
        return {"individual_losses": losses(m, x, y)}

    return Case(mlp(), classes(8, 4), losses, info=info, sample=PAIR)


def halves_of_a_batch_that_do_not_meet():
    def terms(m, x, _):
        real, fake = m(x)[:, 0].chunk(2)
        return F.softplus(-real), F.softplus(fake)

    return _with_terms(mlp(), classes(6, 4), terms, sample=None)


def calls_of_different_sizes_that_feed_one_head():
    def losses(m, a, b):
        return _squares(m.b(torch.cat([m.a(a), m.a(b)]).sin()))

    model = Net(None, a=nn.Linear(4, 5), b=nn.Linear(5, 3))
    return Case(model, _points(2, 4), losses, reveals_losses=False, slow=True)


def a_cell_called_for_sequences_of_changing_length():
    def losses(m, x, _):
        h = None
        for column in x:
            h = m(column, h)
        return _squares(h)

    return Case(nn.RNNCell(4, 3), _episodes(5, 4), losses, reveals_losses=False)


def gradient_penalty_on_convolutions():
    def terms(m, real, fake):
        between = ((real + fake) / 2).requires_grad_()
        slopes = _slope(m(between), between).flatten(1)
        return 2 - m(real)[:, 0], m(fake)[:, 0], 10 * (slopes.norm(dim=1) - 1).square()

    model = nn.Sequential(nn.Conv2d(1, 2, 3, 2), nn.Tanh(), nn.Flatten(), nn.Linear(8, 1, False))
    case = _with_terms(model, lambda: tuple(torch.randn(2, 3, 1, 5, 5)), terms)
    # The penalty's call comes first.
    case.losses = lambda *given: _of_means(*terms(*given)).roll(3)
    return case


def noise_from_a_hook():
    model = mlp()
    model[0].register_forward_hook(lambda _, __, output: output + torch.rand_like(output))
    return Case(model, classes(5, 4))


def an_equation_with_a_coefficient_to_learn():
    def terms(m, inside, known):
        z = inside.clone().requires_grad_()
        u = m.net(z)
        residual = _slope(u, z)[:, :1] + m.log_rate.exp() * u
        return _squares(residual), _squares(m.net(known) - 1)

    model = Net(None, net=_field(), log_rate=nn.Parameter(torch.zeros(1)))
    return _with_terms(model, _points(5, 3, width=2), terms)


def time_steps_with_a_penalty():
    def penalty(m):
        return m[0].weight.square().sum() / 9

    case = one_call_for_each_time_step()
    losses, loss = case.losses, case.loss
    case.losses = lambda m, *batch: losses(m, *batch) + penalty(m)
    case.loss = lambda m, *batch: loss(m, *batch) + penalty(m)
    return case


def time_steps_that_share_a_computed_weight():
    case = one_call_for_each_time_step()
    nn.utils.parametrizations.weight_norm(case.model[0])
    loss = case.loss

    def cached_loss(*given):
        with nn.utils.parametrize.cached():
            return loss(*given)

    case.loss = cached_loss
    return case
