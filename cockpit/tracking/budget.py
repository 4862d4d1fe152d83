"""Share out the time that Cockpit may take among the quantities that have no schedule.

Each kind of work has a wallet, in which it saves up for its forecast cost. Training pays into the
wallets, after Cockpit's fixed costs: first so that each kind keeps up with a *coverage* of the run
that is dense at the start, and then equally. By default there is also a reserve of some seconds.
It pays for first measurements, and for the coverage that training cannot afford.
"""

import math
from collections.abc import Collection, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from numbers import Real

from cockpit.engines.curvature import HessianDiagonal, HessianTrace
from cockpit.errors import OutOfTime
from cockpit.meter import SAMPLES, STEP
from cockpit.quantities.base import Quantity, TwoStepQuantity, as_need, is_built_in
from cockpit.text import duration

# What is promised is a tenth and 10 s, and a stall of 5 s or 30 steps. The rest is for what no
# clock of Cockpit's sees, such as cold caches, and for a pass that cannot be cut short.
_DEFAULT_SHARE, _PLANNED, _RESERVE = 0.1, 0.9, 9.0
_STALL_SECONDS, _STALL_STEPS = 4.0, 24
_KEPT_FROM_ADVANCES, _LEAST = 2.5, 0.01
# Coverage reaches 1 after so many steps or seconds, and each kind of work so many measurements.
_STEPS, _SECONDS = 1000, 100.0
_MEASUREMENTS, _OF_CURVATURE = 38, 10
_COPYING_PER_BYTE, _PER_OPERATION = 5e-9, 2e-5
# Outside the meter, in hooks and context managers and in the caches that a step finds cold: up to
# as much as the fixed costs, and so much for each call of a module that has hooks.
_UNSEEN, _UNSEEN_PER_CALL = 3e-4, 1e-5
# A slow disk must not leave a short run without measurements.
_MOST_FOR_STARTING = 3.0
# Seconds of training between reviews. Late in a run, without so much income, they come more rarely.
_BETWEEN_REVIEWS, _BETWEEN_IDLE_REVIEWS, _WORTH_A_REVIEW = 0.025, 0.25, 0.002


def checked_share(budget: object) -> float | None:
    if budget is None:
        return None
    if isinstance(budget, bool) or not isinstance(budget, Real):
        raise TypeError(f"budget must be a number such as 0.05, got {budget!r}")
    if not 0 < float(budget) <= 1:
        raise ValueError(
            f"budget is a share of the training time, above 0 and up to 1; got {budget}"
        )
    return float(budget)


def account_of(key: str) -> Hashable:
    return "quantity", key


def stall_limit(plain: float) -> float:
    """The longest that Cockpit holds up a step of its own accord."""
    return max(_STALL_SECONDS, _STALL_STEPS * plain)


def _coverage(progress: float) -> float:
    """The gaps grow as the root of the step, and later in proportion to it."""
    return math.sqrt(progress) if progress < 1 else 1 + math.log(progress) / 2


@dataclass(eq=False)
class _Wallet:
    """Before its first run, the work is taken to cost so many replayed `steps` and `seconds`."""

    measurements: int
    steps: float = 0.0
    seconds: float = 0.0
    cost: float = 0.0
    balance: float = 0.0
    # Taken out already, for an update that is being followed.
    pledged: float = 0.0
    runs: int = 0
    was_cut_short: bool = False

    @property
    def space(self) -> float:
        return max(2 * self.cost - self.balance, 0.0)

    def settle(self, seconds: float) -> float:
        """Book a run, and return what the reserve has to make good.

        A wrong forecast does not change how many runs are saved up, so they stay evenly spaced.
        """
        before, saved = self.balance, self.balance / self.cost - 1 if self.cost else 0.0
        # The first run also warms the caches, so the second replaces it.
        self.cost = seconds if self.runs < 2 else (self.cost + seconds) / 2
        self.balance, self.runs = self.cost * max(min(saved, 1.0), -1.0), self.runs + 1
        return seconds + self.balance - before


def _cost(wallets: Iterable[_Wallet]) -> float:
    return sum(wallet.cost for wallet in wallets)


class Budget:
    """Decides step by step what can be afforded.

    Args:
        share: None for the default.
        weights: The bytes of the tracked parameters.

    Attributes:
        due: The keys for the coming step.
        seconds: What that step may take.
        operations: How many a replay has.
    """

    def __init__(self, share: float | None, quantities: Sequence[Quantity], weights: int) -> None:
        self.due: set[str] = set()
        self.seconds = 0.0
        self._share, self._is_strict = _PLANNED * (share or _DEFAULT_SHARE), share is not None
        self._reserve = 0.0 if self._is_strict else _RESERVE
        self._wallets: dict[Hashable, _Wallet] = {
            STEP: _Wallet(_MEASUREMENTS + _OF_CURVATURE, 0.3, 0.005 + weights * _COPYING_PER_BYTE),
            SAMPLES: _Wallet(_MEASUREMENTS, 8, 0.1 + 2 * weights * _COPYING_PER_BYTE),
        }
        self._of: dict[str, set[_Wallet]] = {}
        for quantity in sorted(quantities, key=lambda quantity: quantity.wants.curvature):
            self._open_wallets(quantity, weights * _COPYING_PER_BYTE)
        in_use = self._wallets_of(self._of)
        self._wallets = {name: w for name, w in self._wallets.items() if w in in_use}
        self._two_steps = {q.key for q in quantities if isinstance(q, TwoStepQuantity)}
        self._replays = {quantity.key for quantity in quantities if quantity.wants.replay}
        # Since the last review; and in all, beyond the least. Fixed costs may make it negative.
        self._income = self._net = 0.0
        self._is_broke, self._saved, self.operations, self._cockpits = False, 0.0, 0, 1
        self._progress = self._covered = self._unreviewed = self._plain = 0.0

    def _open_wallets(self, quantity: Quantity, copying: float) -> None:
        wants = quantity.wants
        count = _OF_CURVATURE if wants.curvature else _MEASUREMENTS
        steps = 0.3 * wants.replay if is_built_in(quantity) else 1
        guess = (10, 0.1 + 4 * copying) if wants.curvature else (steps, 0.0)
        needs = list(map(as_need, quantity.needs))
        # The work lies in a diagonal or a trace, or else in the quantity's own formula.
        shared = (n.account for n in needs if isinstance(n, (HessianDiagonal, HessianTrace)))
        self._wallets.setdefault(
            next(shared, own := account_of(quantity.key)), _Wallet(count, *guess)
        )
        accounts = STEP, *[SAMPLES] * wants.sample_gradients, own, *(need.account for need in needs)
        self._of[quantity.key] = {self._wallets.setdefault(a, _Wallet(count)) for a in accounts}

    def forecast(self, key: str) -> float:
        """The seconds that a quantity would take by itself."""
        return _cost(self._of[key])

    @property
    def funds(self) -> float:
        return self._reserve + self._saved

    @property
    def is_in_debt(self) -> bool:
        """Whether the fixed costs alone take more than the share, with little left to cover it."""
        return self._net < 0 and self._reserve < _RESERVE / 2

    def obstacle(self, key: str) -> str:
        """Why a quantity has not been measured."""
        if self._is_strict and self._net < 0 and self._progress > 0.1:
            return (
                "logging every step and diagnosis take all of the budget, so none is left for this"
            )
        cost = sum(wallet.cost for wallet in self._of[key] if wallet.was_cut_short)
        known = f", as it takes more than {duration(cost / 2)} a time" if cost else ""
        return f"the budget has not had the time for it yet{known}"

    def share_among(self, cockpits: int) -> None:
        """Those that take turns in one loop have one budget between them."""
        if cockpits > self._cockpits:
            part, self._cockpits = self._cockpits / cockpits, cockpits
            self._share, self._reserve = (
                part * self._share,
                min(part * self._reserve, self._reserve),
            )

    def earn(self, training: float, fixed: float, plain: float, hooked_calls: int) -> None:
        unseen = min(fixed, _UNSEEN) + hooked_calls * _UNSEEN_PER_CALL
        income = self._share * training - fixed - unseen
        self._net += income - _LEAST * training
        self._progress += max(1 / _STEPS, plain / _SECONDS)
        self._plain, self._unreviewed = plain, self._unreviewed + training
        # Where the fixed costs take the whole share, a long run would not be measured to its end.
        is_in_debt = self._is_broke or self._reserve + income < 0
        self._is_broke = is_in_debt and self._net < 0 and not self._is_strict
        if self._is_broke:
            income, self._income = _LEAST * training, max(self._income, 0.0)
        self._reserve, self._income = self._reserve + income, self._income + income

    def draw(self, seconds: float) -> None:
        """For work that will not come again."""
        self._reserve -= seconds

    def draw_for_starting(self, seconds: float) -> None:
        self.draw(seconds if self._is_strict else min(seconds, _MOST_FOR_STARTING))

    def charge(
        self, spent: Mapping[Hashable, float], keys: Collection[str], late: Mapping[str, OutOfTime]
    ) -> None:
        """Book a step on which these quantities were worked on, and the `late` ones abandoned."""
        # Following an update into this step is a part of what that quantity costs.
        followers = {self._wallets[account_of(key)] for key in keys if key not in self.due}
        own = self._wallets_of(self.due.intersection(keys)) | followers
        bills = {w: spent[name] for name, w in self._wallets.items() if w in own and name in spent}
        if not bills:
            self._reserve -= sum(spent.values())
            return
        overrun = next(iter(late.values()), None)
        # What another quantity got done with is not to blame, or that one would starve too.
        cleared = self._wallets_of(key for key in keys if key not in late)
        suspects = [wallet for wallet in bills if wallet not in cleared]
        payer = max(followers.intersection(bills) or suspects or bills, key=bills.__getitem__)
        bills[payer] += sum(spent.values()) - sum(bills.values())
        for wallet, seconds in bills.items():
            wallet.balance, wallet.pledged = wallet.balance + wallet.pledged, 0.0
            if overrun is None:
                self._reserve -= wallet.settle(seconds)
            else:
                wallet.balance -= seconds
        if overrun is not None:
            named = self._wallets.get(overrun.account) if overrun.seconds else None
            guilty = named if named in bills else max(suspects or bills, key=bills.__getitem__)
            guilty.cost = max(2 * bills[guilty], bills[guilty] + overrun.seconds, 1.5 * guilty.cost)
            guilty.runs, guilty.was_cut_short = guilty.runs + 1, True
        for key in self.due & self._two_steps & set(keys):
            wallet = self._wallets[account_of(key)]
            wallet.balance, wallet.pledged = wallet.balance - wallet.cost, wallet.cost
        self._unreviewed = math.inf

    def own_part(
        self, spent: Mapping[Hashable, float], keys: Collection[str]
    ) -> dict[Hashable, float]:
        """What of it went on the accounts of these quantities."""
        own = self._wallets_of(keys)
        return {name: seconds for name, seconds in spent.items() if self._wallets.get(name) in own}

    def _wallets_of(self, keys: Iterable[str]) -> set[_Wallet]:
        return set[_Wallet]().union(*(self._of[key] for key in keys))

    @property
    def needs_a_review(self) -> bool:
        is_idle = self._progress >= 1 and self._income < _WORTH_A_REVIEW
        interval = _BETWEEN_IDLE_REVIEWS if is_idle else _BETWEEN_REVIEWS
        return bool(self.due) or self._progress < 0.01 or self._unreviewed >= interval

    def choose(self, allowed: Collection[str], wanted_now: Collection[str]) -> None:
        """Decide on the coming step. Work that is `wanted_now` gets an advance from the reserve."""
        self._unreviewed = 0.0
        a_pass = self._plain / self._cockpits + self.operations * _PER_OPERATION
        for wallet in self._wallets.values():
            if not wallet.runs:
                wallet.cost = wallet.steps * a_pass + wallet.seconds
        # Until a plain step has been timed, there is no forecast for a replay.
        keys = [key for key in allowed if self._plain or key not in self._replays]
        keys.sort(key=self.forecast)
        limit = stall_limit(self._plain)
        feasible = self._wallets_of(key for key in keys if self.forecast(key) <= limit)
        self._distribute(self._wallets_of(keys), feasible)
        self._saved = sum(wallet.balance for wallet in self._wallets.values())
        # Work that overruns must leave something for the rest.
        self.seconds = min(limit, self.funds - max(self._reserve, 0.0) / 3)
        # What a first update costs is known only at its end.
        begun = {
            key for key in self.due & self._two_steps if not self._wallets[account_of(key)].runs
        }
        self.due = self._affordable([key for key in keys if key not in begun], wanted_now, limit)

    def _advance(self, wallets: Collection[_Wallet]) -> bool:
        lacking = {wallet: max(wallet.cost - wallet.balance, 0.0) for wallet in wallets}
        if self._reserve - sum(lacking.values()) < _KEPT_FROM_ADVANCES / self._cockpits:
            return False
        for wallet, seconds in lacking.items():
            self._pay(wallet, seconds)
        return True

    def _pay(self, wallet: _Wallet, seconds: float) -> None:
        wallet.balance += seconds
        self._reserve -= seconds

    def _distribute(self, wallets: Collection[_Wallet], feasible: Collection[_Wallet]) -> None:
        for wallet in self._wallets.values():
            self._pay(wallet, min(2 * wallet.cost * (wallet in wallets) - wallet.balance, 0.0))
        before, self._covered = self._covered, _coverage(self._progress)
        gain, earned = self._covered - before, math.inf if self._is_strict else self._income
        income = max(min(earned, self._reserve), 0.0)
        self._income = min(self._income, 0.0)
        # The run's length is unknown, so the reserve is spread as if some of it were always ahead.
        subsidy = max(self._reserve - income, 0.0) * min(gain / max(1.08 - before, 0.2), 1.0)
        supply = income + subsidy
        wants = {
            wallet: min(wallet.cost * wallet.measurements * gain, wallet.space, supply / 2)
            for wallet in feasible
        }
        total = sum(wants.values())
        # Where that does not suffice, nothing is gained by saving on what costs next to nothing.
        small = {w: seconds for w, seconds in wants.items() if seconds <= supply / 2 / len(wants)}
        scale = min((supply - sum(small.values())) / (total - sum(small.values()) or math.inf), 1.0)
        for wallet, seconds in wants.items():
            self._pay(wallet, seconds if wallet in small else seconds * max(scale, 0.0))
        surplus = max(income - total, 0.0)
        for rank, wallet in enumerate(sorted(wallets, key=lambda wallet: wallet.space)):
            self._pay(wallet, seconds := min(wallet.space, surplus / (len(wallets) - rank)))
            surplus -= seconds
        self._reserve = min(self._reserve, _RESERVE / self._cockpits)  # A pause is not saved up.

    def _affordable(self, keys: list[str], wanted_now: Collection[str], limit: float) -> set[str]:
        """Those whose dearest wallet is half full lead, so that on average nothing lies idle.
        Others join, to share the work that is done."""
        due: set[str] = set()
        taken: set[_Wallet] = set()
        for leads in (True, False):
            for key in keys if leads or due else ():
                dearest = max(self._of[key], key=lambda wallet: wallet.cost)
                further = [w for w in self._of[key] - taken if w.cost >= dearest.cost / 10]
                is_due = dearest in taken or dearest.balance >= dearest.cost / 2
                if is_due:
                    is_ready = all(wallet.balance >= -wallet.cost for wallet in further)
                else:
                    is_ready = not leads and all(w.balance >= w.cost / 4 for w in further)
                # Work that is cut short is wasted. A first guess has a margin of its own.
                margin = (
                    _cost(w for w in taken | self._of[key] if w.runs) * (self.seconds < limit) / 3
                )
                fits = _cost(taken | self._of[key]) + margin <= self.seconds
                if fits and (is_ready or (key in wanted_now and self._advance(self._of[key]))):
                    due.add(key)
                    taken |= self._of[key]
                elif is_ready and dearest.balance >= dearest.cost > self.seconds >= limit:
                    return {key}  # The forecast may be wrong, and it has saved up for a try.
        return due
