"""Places in which a program keeps state. Each gives a function that counts its calls there."""

import array
import collections
import contextvars
import dataclasses
import enum
import functools
import hashlib
import io
import itertools
import operator
import queue
import random
import sys
import threading
import types
import weakref
from random import random as bound_random

import numpy as np
import torch
from torch import nn

RESTORED, FOREIGN = {}, {}
total = 0
elsewhere = types.ModuleType("settings_of_a_test")


def restored(build):
    RESTORED[build.__name__] = build
    return build


def foreign(build):
    FOREIGN[build.__name__] = build
    return build


def _in_attribute(owner):
    def count():
        owner.calls += 1
        return owner.calls

    return count


def _in_place(find):
    def count():
        values = find()
        values[0] += 1
        return float(values[0])

    return count


@restored
def plain_object():
    return _in_attribute(type("State", (), {"calls": 0})())


@restored
def slots():
    return _in_attribute(dataclasses.make_dataclass("State", ["calls"], slots=True)(0))


@restored
def class_attribute():
    return _in_attribute(type("State", (), {"calls": 0}))


@restored
def thread_local():
    state = threading.local()
    state.calls = 0
    return _in_attribute(state)


@restored
def behind_a_lock():
    state = types.SimpleNamespace(lock=threading.Lock(), calls=0)

    def count():
        with state.lock:
            state.calls += 1
        return state.calls

    return count


@restored
def deep_in_objects():
    chain = types.SimpleNamespace(calls=0)
    for _ in range(30):
        chain = types.SimpleNamespace(inner=[{"next": chain}])

    def count():
        link = chain
        while hasattr(link, "inner"):
            link = link.inner[0]["next"]
        return _in_attribute(link)()

    return count


@restored
def by_a_computed_name():
    state = type("State", (), {})()
    state.part1 = [0]
    return _in_place(lambda: getattr(state, f"part{1}"))


@restored
def through_a_property():
    class State:
        def __init__(self):
            self.hidden = [0]

        @property
        def tick(self):
            self.hidden[0] += 1
            return self.hidden[0]

    state = State()
    return lambda: state.tick


@restored
def behind_a_weak_reference():
    state = type("State", (), {"calls": 0})()
    reference = weakref.ref(state)
    _KEPT.append(state)
    return lambda: _in_attribute(reference())()


_KEPT = []


@restored
def global_variable():
    global total
    total = 0

    def count():
        global total
        total += 1
        return total

    return count


@restored
def another_modules_variable():
    elsewhere.calls = 0
    return lambda: _in_attribute(elsewhere)()


@restored
def module_that_is_looked_up():
    sys.modules[__name__].total = 0
    return lambda: _in_attribute_total(sys.modules["tests.measuring.states"])


def _in_attribute_total(module):
    module.total += 1
    return module.total


@restored
def attribute_of_the_standard_library():
    types.calls = 0
    return lambda: _in_attribute(types)()


@restored
def key_of_a_dict():
    table = {type("State", (), {"calls": 0})(): None}
    return lambda: _in_attribute(next(iter(table)))()


@restored
def member_of_an_enum():
    member = enum.Enum("Phase", "WARM").WARM
    member.calls = 0
    return _in_attribute(member)


@restored
def metaclass():
    kind = type("Meta", (type,), {"calls": 0})("State", (), {})
    return lambda: _in_attribute(type(kind))()


@restored
def attribute_of_a_tensor():
    tensor = torch.zeros(1)
    tensor.history = [0]
    return _in_place(lambda: tensor.history)


@restored
def factory_of_a_defaultdict():
    table = collections.defaultdict(_in_place(lambda values=[0]: values))
    return lambda: table[len(table)]


@restored
def method_that_is_called_by_its_name():
    state = type("State", (), {"tick": staticmethod(closure())})()
    return functools.partial(operator.methodcaller("tick"), state)


@restored
def custom_operator():
    count = closure()

    @torch.library.custom_op("a_test::tick", mutates_args=())
    def tick(x: torch.Tensor) -> torch.Tensor:
        return x + count()

    _KEPT.append(tick)
    return lambda: float(torch.ops.a_test.tick(torch.zeros(())))


@restored
def closure():
    calls = 0

    def count():
        nonlocal calls
        calls += 1
        return calls

    return count


@restored
def function_attribute():
    def count():
        count.calls = getattr(count, "calls", 0) + 1
        return count.calls

    return count


@restored
def default_argument():
    def count(history=[]):  # noqa: B006
        history.append(None)
        return len(history)

    return count


@restored
def context_variable():
    calls = contextvars.ContextVar("calls")
    calls.set(0)

    def count():
        calls.set(calls.get() + 1)
        return calls.get()

    return count


@restored
def containers():
    order, tally = collections.OrderedDict(a=1, b=2, c=3), collections.Counter()
    recent, seen = collections.deque(maxlen=2), set()

    def count():
        order.move_to_end(next(iter(order)))
        tally["calls"] += 1
        recent.append(tally["calls"])
        seen.add(len(seen))
        return next(iter(order.values())) + sum(recent) + len(seen)

    return count


for _name, _build in {
    "tensor_in_a_tuple": lambda: (1, (torch.zeros(3),)),
    "tensor_in_a_large_dict": lambda: {1: [*(torch.zeros(3) for _ in range(1000))][::-1]},
    "array": lambda: (1, [np.zeros(3)]),
    "byte_array": lambda: (1, [bytearray(3)]),
    "typed_array": lambda: (1, [array.array("d", [0])]),
    "frozen_weight": lambda: (1, [nn.Parameter(torch.zeros(3), False)]),
}.items():
    RESTORED[_name] = lambda build=_build: _in_place(functools.partial(lambda s: s[1][0], build()))


@restored
def array_that_is_locked_between_calls():
    values = np.zeros(3)
    values.flags.writeable = False

    def count():
        values.flags.writeable = True
        values[0] += 1
        values.flags.writeable = False
        return float(values[0])

    return count


@restored
def objects_in_a_long_list():
    records = [types.SimpleNamespace(calls=0) for _ in range(3000)]
    return lambda: _in_attribute(records[2500])()


@restored
def tensor_that_gets_other_data():
    state = torch.zeros(())

    def count():
        state.data = state.data + 1
        return float(state)

    return count


@restored
def layer_in_a_closure():
    norm = nn.BatchNorm1d(1)

    def count():
        norm(torch.tensor([[1.0], [3.0]]))
        return float(norm.running_mean + norm.num_batches_tracked)

    return count


@restored
def layer_whose_hash_changes():
    class Metric(nn.Module):
        def __init__(self):
            super().__init__()
            self.total = torch.zeros(())

        def __hash__(self):
            return id(self.total)

        def forward(self):
            self.total = self.total + 1
            return float(self.total)

    return Metric()


@restored
def cached_result():
    table = functools.lru_cache(lambda key: [0])
    table(0)
    return _in_place(lambda: table(0))


@restored
def array_of_objects():
    table = np.array([[0], None], dtype=object)
    return _in_place(lambda: table[0])


@restored
def own_generators():
    generators = random.Random(0), np.random.default_rng(0), np.random.RandomState(0)
    draws, own = [g.random for g in generators], torch.Generator().manual_seed(0)
    return lambda: sum(draw() for draw in draws) + torch.rand((), generator=own).item()


@restored
def global_generators():
    return lambda: random.random() + bound_random() + np.random.rand() + torch.rand(()).item()


@restored
def reseeding():
    def count():
        torch.manual_seed(int(torch.randint(1000, ())))
        return torch.rand(()).item()

    return count


@foreign
def counter():
    return itertools.count(1).__next__


@foreign
def generator():
    steps = (step for step in itertools.count(1))
    return lambda: next(steps)


@foreign
def iterator_in_a_partial():
    return functools.partial(next, iter(range(1, 1000)))


@foreign
def iterator_in_a_loop():
    steps = (itertools.cycle([1, 2, 3, 4, 5, 6, 7]),)

    def count():
        return sum(step for step, _ in zip(steps[0], range(1), strict=False))

    return count


@foreign
def message_queue():
    messages = queue.Queue()
    return lambda: messages.put(None) or messages.qsize()


@foreign
def open_file():
    file = io.TextIOWrapper(io.BytesIO())
    return lambda: print("called", file=file, flush=True) or file.tell()


@foreign
def memory_view():
    view = memoryview(bytearray(2))
    return _in_place(lambda: view)


@foreign
def digest():
    state = hashlib.sha256()
    return lambda: state.update(b"called") or state.digest()[0]
