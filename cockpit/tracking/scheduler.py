"""Which quantities are due: by their own schedule, the interval, or the budget.

Under the budget, each kind of work runs up a debt of the seconds that it took. Training pays off
the budget's share of its own seconds, equally to all who are in debt, and work is due again once
its debt is paid. So cheap work comes often and costly work rarely, and the total is right without
any forecast. The first step is also owed as a fixed cost, so each later measurement is in effect
paid for in advance.
"""

from collections.abc import Hashable, Sequence
from numbers import Real

from cockpit import meter
from cockpit.arguments import whole_number
from cockpit.quantities.base import Quantity, as_need
from cockpit.schedules import linear

DEFAULT_SHARE = 0.1
# Not all, or a short run, or one with very short steps, would measure nothing after its first step.
_MOST_FOR_FIXED_COSTS = 0.75


def checked_share(budget: object) -> float:
    if isinstance(budget, bool) or not isinstance(budget, Real):
        raise TypeError(f"budget must be a number such as 0.05, got {budget!r}")
    if not 0 < float(budget) <= 1:
        raise ValueError(
            f"budget is a share of the training time, above 0 and up to 1; got {budget}"
        )
    return float(budget)


def account_of(quantity: Quantity) -> Hashable:
    return "quantity", quantity.key


class Budget:
    def __init__(self, share: float, quantities: Sequence[Quantity]) -> None:
        self._share = share
        self._accounts: dict[str, tuple[list[Hashable], list[Hashable]]] = {}
        for q in quantities:
            # Waiting for the gates puts quantities on the same steps, where they share that work.
            gates: list[Hashable] = [meter.STEP, meter.SAMPLES] if q.wants.replay else [meter.STEP]
            self._accounts[q.key] = gates, [account_of(q), *(as_need(n).account for n in q.needs)]
        self._debts = {a: 0.0 for lists in self._accounts.values() for some in lists for a in some}
        self._last_costs = dict(self._debts)
        self._fixed_debt = 0.0
        # Income is put aside until it would clear a debt, so that most steps need no sums.
        self._savings = self._next_payoff = 0.0
        self._settled_at: float | None = None
        self.due = set(self._accounts)

    def settle(self, spent: dict[Hashable, float]) -> None:
        """Book a step's costs and the training time since the last one, and decide on the next."""
        if not self._accounts:
            return
        started, self._settled_at = self._settled_at, meter.now()
        training = 0.0 if started is None else self._settled_at - started - sum(spent.values())
        for account, seconds in spent.items():
            if account in self._debts:
                self._debts[account] += seconds
                self._last_costs[account], self._next_payoff = seconds, 0.0
        self._fixed_debt += sum(spent.values()) if started is None else spent.get(meter.FIXED, 0.0)
        income = self._share * max(training, 0.0)
        repaid = min(self._fixed_debt, _MOST_FOR_FIXED_COSTS * income)
        self._fixed_debt -= repaid
        self._savings += income - repaid
        if self._savings < self._next_payoff:
            return
        self._pay(self._savings)
        open_debts = [debt for debt in self._debts.values() if debt]
        self._savings, self._next_payoff = 0.0, len(open_debts) * min(open_debts, default=0.0)
        self.due = {key for key, accounts in self._accounts.items() if self._is_paid(*accounts)}

    def _pay(self, income: float) -> None:
        debtors = sorted(filter(self._debts.get, self._debts), key=self._debts.__getitem__)
        for rank, account in enumerate(debtors):
            payment = min(self._debts[account], income / (len(debtors) - rank))
            self._debts[account] -= payment
            income -= payment
        self._fixed_debt = max(self._fixed_debt - income, 0.0)

    def _is_paid(self, gates: list[Hashable], own: list[Hashable]) -> bool:
        # Only the dearest counts, or two quantities that share it could lock each other out.
        dearest = max(own, key=self._last_costs.__getitem__)
        return not any(self._debts[account] for account in (*gates, dearest))


class Scheduler:
    def __init__(self, quantities: list[Quantity], interval: int | None, budget: float) -> None:
        self.quantities, self.is_due_next = quantities, True
        default = None if interval is None else linear(whole_number(interval, "track_interval", 1))
        self._schedules = [quantity.schedule or default for quantity in quantities]
        unscheduled = [q for q, s in zip(quantities, self._schedules, strict=True) if s is None]
        self._budget = Budget(checked_share(budget), unscheduled)
        self._distinct = {id(s): s for s in self._schedules if s is not None}

    def due(self, step: int) -> list[Quantity]:
        on_time = [key for key, schedule in self._distinct.items() if schedule(step)]
        if not on_time and not self._budget.due:
            return []
        return [
            quantity
            for quantity, schedule in zip(self.quantities, self._schedules, strict=True)
            if (quantity.key in self._budget.due if schedule is None else id(schedule) in on_time)
        ]

    def look_ahead(self, step: int, spent: dict[Hashable, float]) -> bool:
        """Close the books on the step before, and say whether this one may need a replay."""
        self._budget.settle(spent)
        try:
            due = self.due(step)
        except Exception:
            due = self.quantities  # a schedule need not know of a step that may never come
        self.is_due_next = bool(due)
        return any(quantity.wants.replay for quantity in due)
