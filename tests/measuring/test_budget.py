"""The budget, on a clock that only the test advances."""

import gc
import logging

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from cockpit import Cockpit, limits, meter, watch
from cockpit import quantities as q
from cockpit.capture import calls, recorder
from cockpit.diagnosis import Finding
from cockpit.engines import planner
from cockpit.engines.layers import rules, sites
from cockpit.errors import CockpitWarning, Skip
from cockpit.instruments.instrument import SeriesInstrument
from cockpit.instruments.readings import Readings
from cockpit.integrations.watch import watcher
from cockpit.tracking.budget import Budget
from tests.measuring.loops import Run, network, observed, plain_step


class Clock:
    def __init__(self):
        self.seconds = 0.0

    def __call__(self):
        return self.seconds


@pytest.fixture
def clock(monkeypatch):
    monkeypatch.setattr(meter, "now", Clock())
    return meter.now


class Costly(q.Quantity):
    """Its work comes in 20 parts, between which it can be abandoned."""

    def __init__(self, key, cost, schedule=None, needs=()):
        super().__init__(schedule)
        self.key, self.cost, self.needs = key, cost, needs

    def compute(self, step):
        for _ in limits.paced(range(20), 20):
            meter.now.seconds += self.cost / 20
        return 0


class CostlyAlpha(q.Alpha):
    def measure(self, step, update):
        meter.now.seconds += 2
        return super().measure(step, update)


def run(clock, quantities, steps, seconds=1.0, rate=lambda step: 0.01, **options):
    """The Cockpit, and by step the seconds that it took."""
    model, taken = network(), []
    options = {"strict": True, "diagnosis": False, **options}
    cockpit = Cockpit(model, quantities=quantities, **options)
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    for step in range(steps):
        own = seconds(step) if callable(seconds) else seconds
        before, optimizer.param_groups[0]["lr"] = clock.seconds, rate(step)
        optimizer.zero_grad()
        with cockpit(step):
            F.cross_entropy(model(torch.randn(4, 4)), torch.randint(3, (4,))).backward()
            clock.seconds += own
        optimizer.step()
        taken.append(clock.seconds - before - own)
    cockpit.close()
    return cockpit, np.array(taken)


def steps_of(cockpit, key):
    return cockpit.history.series(key).steps


@pytest.mark.parametrize("seconds", [0.01, 1])
@pytest.mark.parametrize(("budget", "share", "more"), [(None, 0.1, 10), (0.05, 0.05, 0)])
def test_the_budget_holds_wherever_the_run_ends_and_is_used(clock, seconds, budget, share, more):
    quantities = [Costly(str(cost), cost * seconds) for cost in (0.2, 1, 4, 15)]
    _, taken = run(clock, quantities, 1000, seconds, budget=budget)
    assert np.all(taken.cumsum() <= share * seconds * np.arange(1, 1001) + more)
    # What is saved for the next round is not spent yet.
    assert taken.sum() >= 0.9 * share * seconds * 1000 - sum(q.cost for q in quantities)


@pytest.mark.parametrize("seconds", [0.01, 1])
def test_two_cockpits_in_one_loop_have_one_budget_between_them(clock, seconds):
    models, taken = (network(), network()), []
    options = {"strict": True, "diagnosis": False}
    cockpits = [
        Cockpit(m, quantities=[Costly("dear", min(30 * seconds, 4))], **options) for m in models
    ]
    for step in range(1000):
        before = clock.seconds
        for model, cockpit in zip(models, cockpits, strict=True):
            with cockpit(step):
                model(torch.randn(4, 4)).sum().backward()
                clock.seconds += seconds / 2
        taken.append(clock.seconds - before - seconds)
    assert np.all(np.cumsum(taken) <= 0.1 * seconds * np.arange(1, 1001) + 10)
    assert sum(taken) >= 0.05 * seconds * 1000
    assert all(steps_of(cockpit, "dear") for cockpit in cockpits)


def watched_run(clock, monkeypatch, folder, steps, finding, routing, budget=None):
    """The same under `watch`, which takes so long to find the model and to route each pass."""

    def delay(name, seconds):
        work = getattr(watcher, name)

        def delayed(*arguments):
            clock.seconds += seconds
            return work(*arguments)

        monkeypatch.setattr(watcher, name, delayed)

    delay("Census", finding)
    delay("a_last_weight", routing)
    model, taken = network(), []
    options = {"budget": budget, "strict": True, "diagnosis": False}
    with watch(folder, quantities=[Costly("dear", 0.2)], **options) as watching:
        optimizer = torch.optim.SGD(model.parameters(), 0.01)
        for _ in range(steps):
            before = clock.seconds
            optimizer.zero_grad()
            model(torch.randn(4, 4)).square().mean().backward()
            optimizer.step()
            taken.append(clock.seconds - before)
            clock.seconds += 0.5
        (cockpit,) = watching.cockpits.values()
    return cockpit, np.array(taken)


@pytest.mark.parametrize(("finding", "routing"), [(2.5, 0), (0, 0.025)])
def test_the_budget_pays_for_watching(clock, monkeypatch, tmp_path, finding, routing):
    cockpit, taken = watched_run(clock, monkeypatch, tmp_path, 100, finding, routing, budget=0.1)
    assert 2.5 + 1 < taken.sum() <= 0.1 * 100 * 0.5
    text = cockpit.explain()
    assert f"Cockpit took {taken.sum():.2f} s beside" in text
    assert ("2.50 s  once: loading Cockpit" in text) == bool(finding)


def test_a_slow_start_leaves_enough_for_first_values(clock, monkeypatch, tmp_path):
    cockpit, _ = watched_run(clock, monkeypatch, tmp_path, 4, finding=30, routing=0)
    assert steps_of(cockpit, "dear")[0] == 0


def test_the_hooks_of_calls_that_are_passed_over_are_paid_for(clock):
    def first_value(calls):
        model = torch.nn.Linear(1, 1)
        options = {"budget": 0.1, "diagnosis": False}
        cockpit = Cockpit(model, quantities=[Costly("dear", 0.001)], **options)
        for step in range(40):
            with torch.no_grad():
                for _ in range(calls):
                    model(torch.ones(1))
            with cockpit(step):
                model(torch.ones(2, 1)).sum().backward()
                clock.seconds += 0.01
        return next(iter(steps_of(cockpit, "dear")), None)

    assert first_value(0) < 30
    assert first_value(100) is None


def test_a_budget_with_nothing_to_share_out_is_reviewed_rarely():
    def reviews(fixed):
        budget, count = Budget(None, [Costly("dear", 1)], 0), 0
        for step in range(3000):
            budget.earn(0.005, fixed, 0.005, 0)
            if step > 1000 and budget.needs_a_review:
                budget.choose([], ())
                count += 1
        return count

    assert 30 <= reviews(fixed=0.001) < reviews(fixed=0) / 5


@pytest.mark.parametrize("thresholds", [(100, 5, 7), (100, 5000, 7)])
def test_a_measurement_collects_young_garbage_only_and_leaves_the_collector_as_it_was(thresholds):
    class Littering(q.Quantity):
        key = "littering"

        def compute(self, step):
            before = [generation["collections"] for generation in gc.get_stats()]
            litter = [[] for _ in range(10_000)]
            counts.append(np.subtract([g["collections"] for g in gc.get_stats()], before))
            raise Skip(f"{len(litter)} lists", expected=True)

    counts, model, usual = [], network(), gc.get_threshold()
    cockpit = Cockpit(model, quantities=[Littering(1)])
    gc.collect(1)
    gc.set_threshold(*thresholds)
    try:
        with cockpit(0):
            model(torch.randn(4, 4)).sum().backward()
            assert gc.get_threshold() == thresholds
        assert gc.get_threshold() == thresholds
    finally:
        gc.set_threshold(*usual)
    ((young, *older),) = counts
    assert young > 0 == sum(older)


def test_two_cockpits_in_a_slow_loop_each_get_their_first_values(clock):
    models = network(), network()
    cockpits = [Cockpit(m, quantities=[q.NormTest], strict=True, diagnosis=False) for m in models]
    for step in range(6):
        for model, cockpit in zip(models, cockpits, strict=True):
            with cockpit(step):
                model(torch.randn(4, 4)).square().sum().backward()
                clock.seconds += 0.2
    assert all(steps_of(cockpit, "norm_test") for cockpit in cockpits)


def test_what_training_can_afford_is_shared_among_cheap_and_dear(clock):
    quantities = [Costly("cheap", 0.2), Costly("middling", 0.5), Costly("dear", 1)]
    cockpit, _ = run(clock, quantities, 1500)
    for quantity in quantities:
        late = [step for step in steps_of(cockpit, quantity.key) if step >= 700]
        assert 1 / 4 < len(late) * quantity.cost / (0.09 * 800) < 1 / 2


def test_what_costs_little_comes_every_step_and_leaves_its_part_to_the_rest(clock):
    cockpit, taken = run(clock, [Costly("cheap", 0.001), Costly("dear", 2)], 400, budget=0.1)
    assert steps_of(cockpit, "cheap")[-350:] == list(range(50, 400))
    assert 0.08 < taken.mean() <= 0.1


@pytest.mark.parametrize("seconds", [0.002, 0.02])
def test_a_short_run_is_covered_to_its_end(clock, seconds):
    quantities = [
        Costly("per sample", 3 * seconds, needs=[q.SquaredNorms]),
        Costly("curvature", 25 * seconds, needs=[q.HessianProducts]),
    ]
    cockpit, _ = run(clock, quantities, 1000, seconds)
    often, rarely = (np.array(steps_of(cockpit, quantity.key)) for quantity in quantities)
    assert len(often) >= 30
    assert len(rarely) >= 8
    assert often[0] == rarely[0] == 2
    assert min(often[-1], rarely[-1]) >= 750
    assert often[often < 100][-1] >= 75


@pytest.mark.slow
def test_a_long_run_whose_fixed_costs_take_the_share_is_measured_to_its_end(clock):
    def dear_rule(log):
        steps = len(log.vitals["loss"].steps)
        clock.seconds += 0.02 * (steps - paid[0])
        paid[0] = steps

    paid = [0]
    cockpit, _ = run(clock, [Costly("dear", 0.5)], 4000, 0.1, rules=[dear_rule], diagnosis=True)
    assert steps_of(cockpit, "dear")[-1] > 3000


@pytest.mark.parametrize("seconds", [0.01, 1])
def test_no_step_stalls_and_the_instrument_says_what_was_too_dear(clock, seconds, recwarn):
    cockpit, taken = run(clock, [Costly("cheap", seconds), Costly("huge", 60)], 300, seconds)
    assert taken.max() <= max(5, 30 * seconds)
    assert taken.sum() <= 30 * seconds + 10
    assert steps_of(cockpit, "cheap")[-1] > 225
    message = SeriesInstrument("huge").panel(Readings(cockpit.history)).message
    assert "has not had the time" in message
    assert "track_interval" in message
    assert not recwarn


def test_a_long_fused_recurrence_is_forecast_as_unfolded_and_not_begun(clock, sandboxes, float32):
    model = torch.nn.LSTM(2, 2)
    cockpit = Cockpit(model, diagnosis=False)
    for step in range(6):
        with cockpit(step):
            model(torch.randn(8000, 2, 2))[0].square().mean().backward()
            clock.seconds += 0.03
    cockpit.close()
    assert not sandboxes
    assert steps_of(cockpit, "d2init")[-1] >= 4
    assert cockpit.notes[5]["max_ev"]["skipped"].startswith(
        "the budget has not had the time for it yet;"
    )


def test_an_operation_that_is_repeated_for_each_sample_is_abandoned_in_time(clock, monkeypatch):
    def slowly(*arguments):
        clock.seconds += 0.05
        return call_node(*arguments)

    call_node = rules.call_node
    monkeypatch.setattr(rules, "call_node", slowly)
    model = torch.nn.Sequential(network(), torch.nn.PReLU())
    cockpit, taken = Cockpit(model, quantities=[q.NormTest], diagnosis=False), []
    for step in range(5):
        before = clock.seconds = clock.seconds + 0.01
        with cockpit(step):
            model(torch.randn(1000, 4)).square().mean().backward()
        taken.append(clock.seconds - before)
    assert 1 < max(taken) <= 5
    assert not steps_of(cockpit, "norm_test")


def test_a_graph_whose_nodes_are_too_many_to_take_apart_keeps_all_else(clock, monkeypatch):
    class GraphNetwork(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.first = torch.nn.Parameter(torch.randn(20, 8))
            self.second = torch.nn.Parameter(torch.randn(8, 3))

        def forward(self, features, links):
            return torch.spmm(links, torch.spmm(links, features @ self.first).relu() @ self.second)

    def slowly(*arguments, pull=sites.pull):
        clock.seconds += 0.1
        return pull(*arguments)

    monkeypatch.setattr(sites, "pull", slowly)
    links = ((torch.rand(200, 200) < 0.02) + torch.eye(200)).to_sparse() / 5
    features, labels, model = torch.randn(200, 20), torch.randint(3, (200,)), GraphNetwork()
    cockpit = Cockpit(model, strict=True, diagnosis=False)
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    for step in range(40):
        optimizer.zero_grad()
        with cockpit(step):
            F.cross_entropy(model(features, links)[:100], labels[:100]).backward()
            clock.seconds += 0.02
        optimizer.step()
    cockpit.close()
    assert all(steps_of(cockpit, key)[-1] >= 30 for key in ("d2init", "trace", "max_ev"))
    for key in ("alpha", "norm_test", "hist_2d", "tic_diag"):
        assert (
            "has not had the time for it yet, as it takes more" in cockpit.notes[39][key]["skipped"]
        )


def test_what_is_abandoned_on_no_account_of_its_own_starves_no_other_quantity(clock):
    class Sneaking(Costly):
        def compute(self, step):
            with cockpits[0]._engines.meter(meter.CHECK):
                return super().compute(step)

    model = network()
    cockpits = [Cockpit(model, quantities=[Costly("cheap", 0.2), Sneaking("huge", 60)])]
    for step in range(30):
        with cockpits[0](step):
            model(torch.randn(4, 4)).square().sum().backward()
            clock.seconds += 1
    assert steps_of(cockpits[0], "cheap")[-1] >= 20
    assert not steps_of(cockpits[0], "huge")


def test_a_self_check_that_leaves_no_time_for_its_step_is_not_forecast_again(clock, monkeypatch):
    def slowly(*arguments, check=planner.check):
        for _ in range(35):
            clock.seconds += 0.1
            limits.check()
        return check(*arguments)

    monkeypatch.setattr(planner, "check", slowly)
    cockpit, taken = run(clock, [Costly("dear", 1, needs=[q.SquaredNorms])], 100, 0.1)
    assert taken[2] > 3.5
    assert steps_of(cockpit, "dear")[0] > 2


def test_iterations_stop_in_time_with_a_value(clock, monkeypatch):
    from cockpit.engines.hessian import Hessian

    def slowly(self, *args, product=Hessian.__call__, **kwargs):
        clock.seconds += 0.4
        return product(self, *args, **kwargs)

    monkeypatch.setattr(Hessian, "__call__", slowly)
    for quantity in (q.HessMaxEV(tolerance=1e-9), q.HessTrace()):
        cockpit, taken = run(clock, [quantity], 4, 0.01, curvature="hutchinson")
        assert 1 < taken.max() <= 5
        assert cockpit.notes[2][quantity.key]["stderr"] > 0


def test_the_time_spent_on_a_finding_is_not_cockpits(clock):
    def always(log):
        return Finding("custom", "warning", 0, message="Look here")

    def wait(finding):
        clock.seconds += 10_000

    options = {"rules": [always], "on_finding": wait, "diagnosis": True}
    cockpit, _ = run(clock, [Costly("dear", 2)], 200, **options)
    assert clock.seconds > 10_000
    assert np.diff(steps_of(cockpit, "dear"))[-1] <= 23


def test_the_step_after_an_alpha_step_counts(clock):
    cockpit, taken = run(clock, [CostlyAlpha()], 600, budget=0.1)
    assert np.all(taken.cumsum() <= 0.1 * np.arange(1, 601))
    assert len(steps_of(cockpit, "alpha")) >= 11


def test_a_pause_is_not_saved_up(clock):
    _, taken = run(clock, [Costly("dear", 2)], 100, lambda step: 10_000 if step == 5 else 1)
    assert taken.sum() <= 0.1 * 100 + 10 + 2 * 2


def test_an_interval_and_a_schedule_take_no_notice_of_it_but_say_so_once(clock, caplog):
    quantities = [Costly("a", 50), Costly("b", 50, 2)]
    cockpit, _ = run(clock, quantities, 7, track_interval=3, budget=0.01)
    assert [steps_of(cockpit, key) for key in "ab"] == [[0, 3, 6], [0, 2, 4, 6]]
    ((_, level, line),) = caplog.record_tuples
    assert level == logging.WARNING
    assert "takes 50.00 s or more to measure step 0" in line
    cockpit, _ = run(clock, [Costly("a", 50), Costly("b", 50, 2), Costly("c", 0.001)], 7)
    assert [steps_of(cockpit, key) for key in "ab"] == [[], [0, 2, 4, 6]]
    assert 6 in steps_of(cockpit, "c")


@pytest.mark.parametrize("interval", [None, 100])
def test_a_step_that_is_lost_to_a_warm_up_is_made_up_for(clock, interval):
    options = {"rate": lambda step: 0.01 * (step > 2), "track_interval": interval}
    cockpit, _ = run(clock, [q.Alpha], 12, 0.5, **options)
    assert 3 <= steps_of(cockpit, "alpha")[0] <= 8


def test_a_step_that_the_scaler_skips_is_made_up_for():
    def scaled(model, optimizer, block, x, y):
        optimizer.zero_grad()
        with block():
            scaler.scale(1e12 * F.cross_entropy(model(x.float()), y)).backward()
        scaler.step(optimizer)
        scaler.update()

    scaler = torch.amp.GradScaler("cpu", 2.0**100, backoff_factor=2.0**-90)
    options = {"quantities": [q.NormTest], "track_interval": 50, "steps": range(6)}
    cockpit = Run(scaled, build=lambda: network().float(), **options).cockpit
    assert "overflowed" in cockpit.notes[0]["norm_test"]["skipped"]
    assert steps_of(cockpit, "norm_test") == [1]


def test_what_always_fails_is_tried_ever_more_rarely(clock):
    class Broken(q.Quantity):
        key = "broken"

        def compute(self, step):
            raise Skip("never")

    with pytest.warns(CockpitWarning, match="never"):
        cockpit, _ = run(clock, [Broken()], 300, strict=False)
    assert 5 <= len(cockpit.notes) <= 10


def test_values_and_training_are_what_they_are_without_it(clock, capfd):
    def timed_step(*arguments):
        clock.seconds += 0.01
        plain_step(*arguments)

    found = observed(timed_step, steps=range(30), track_interval=None)
    for step, logged in found.cockpit.output.items():
        found.check(steps=[step], keys=logged.keys())
    assert "norm_test" not in found.cockpit.output[0]
    assert found.cockpit.output[2].keys() >= {"alpha", "max_ev", "tic_diag", "hist_2d"}
    assert capfd.readouterr() == ("", "")


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad])
def test_passes_that_no_backward_follows_take_no_snapshot(mode, monkeypatch):
    def acting(model, *arguments):
        with mode():
            for _ in range(10):
                model(torch.randn(1, 4)).argmax()
        plain_step(model, *arguments)
        counts.append(len(snapshots))

    snapshots, counts, take = [], [], calls.Snapshot
    monkeypatch.setattr(calls, "Snapshot", lambda *a, **k: snapshots.append(0) or take(*a, **k))
    found = observed(acting, quantities=[q.NormTest, q.BatchSharpness], steps=range(4))
    found.check(keys=["norm_test", "batch_sharpness"])
    assert list(np.diff(counts[-4:])) == [1, 1, 1]


def test_acting_is_passed_over_though_a_variable_holds_its_last_result(monkeypatch):
    def acting(model, *arguments):
        for _ in range(10):
            held[:] = [model(torch.randn(1, 4))]
        plain_step(model, *arguments)
        counts.append(len(made))

    held, made, counts, make = [], [], [], recorder.Call
    monkeypatch.setattr(recorder, "Call", lambda *a, **k: made.append(0) or make(*a, **k))
    options = {"quantities": [q.NormTest], "track_interval": 4, "diagnosis": False}
    observed(acting, steps=range(5), **options).check(steps=[0, 4], keys=["norm_test"])
    assert list(np.diff(counts[-5:-1])) == [1, 1, 1]


def test_an_actor_and_a_critic_that_act_in_turn_are_recorded_once_each(monkeypatch):
    made, make = [], recorder.Call
    monkeypatch.setattr(recorder, "Call", lambda *a, **k: made.append(0) or make(*a, **k))
    agent = torch.nn.ModuleList([network(), network()])
    cockpit = Cockpit(agent, diagnosis=False)
    with torch.no_grad():
        for part in [*agent] * 10:
            part(torch.randn(2, 4))
    cockpit.close()
    assert len(made) == 2


def test_a_long_episode_is_recorded_whole_only_if_it_is_measured(monkeypatch):
    made, make = [], recorder.Call
    monkeypatch.setattr(recorder, "Call", lambda *a, **k: made.append(0) or make(*a, **k))
    model, counts = network(), {}
    cockpit = Cockpit(
        model, quantities=[q.NormTest], track_interval=3, strict=True, diagnosis=False
    )
    for step in (0, 1, 2, 3, 4, 9, 10):
        made.clear()
        loss = torch.stack([model(state).log_softmax(0)[0] for state in torch.randn(40, 4)]).sum()
        with cockpit(step):
            loss.backward()
        counts[step] = len(made)
    assert counts == {0: 40, 1: 32, 2: 32, 3: 40, 4: 32, 9: 32, 10: 40}
    assert steps_of(cockpit, "norm_test") == [0, 3, 10]
    assert all(cockpit.notes[step]["norm_test"]["batch_size"] == 40 for step in (0, 3, 10))
    assert "not foreseen" in cockpit.notes[9]["norm_test"]["skipped"]


def test_a_kind_of_pass_that_was_idle_is_measured_once_it_is_trained_on():
    def changing(model, optimizer, block, x, y):
        model(x).argmax()
        rows = slice(None if len(steps) % 4 > 1 else 5)
        steps.append(None)
        plain_step(model, optimizer, block, x[rows], y[rows])

    steps = []
    observed(changing, steps=range(4)).check(steps=[2, 3])


def test_explain_says_where_the_time_and_the_memory_went(clock):
    cockpit, _ = run(clock, [Costly("dear", 2), q.NormTest], 5, track_interval=2)
    text = cockpit.explain()
    assert "Cockpit took 6.00 s beside 4.00 s of training" in text
    assert "6.00 s  dear (3 values)" in text
    assert "The job's peak on cpu is" in text


@pytest.mark.parametrize("budget", [0, -0.1, 5, float("nan"), "5%", True])
def test_a_budget_that_is_no_share(budget):
    with pytest.raises((TypeError, ValueError), match="budget"):
        Cockpit(network(), budget=budget)
