"""The program's state at one moment, and copies of it to run the program's code on."""

import copy
from collections import OrderedDict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import cache, partial
from itertools import chain
from threading import Lock, current_thread, get_ident, main_thread
from types import MappingProxyType
from typing import Any
from weakref import WeakValueDictionary

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.modules.lazy import LazyModuleMixin
from torch.nn.parameter import is_lazy

from cockpit import limits
from cockpit.capture.fsdp import is_released
from cockpit.capture.reachable import (
    ATOMS,
    GENERATORS,
    LOCK,
    METHODS,
    MODULE_CONTENTS,
    MODULE_REGISTRIES,
    Place,
    Reachable,
    all_same,
    is_a,
    is_a_tracker,
    is_foreign,
)
from cockpit.capture.trees import children, with_children
from cockpit.errors import Skip
from cockpit.internals import Feature, lack_of
from cockpit.randomness import GLOBAL_GENERATORS
from cockpit.threads import EXCLUSIVE, other_threads

# Values that are copied: of the modules' own tensors, and of all other tensors and arrays.
OF_MODULES, _OF_OTHERS, _ALWAYS = 2**26, 2**22, 2**18
_LONGEST_OF_A_THREAD = 256

CALLERS: WeakValueDictionary[int, set[int]] = WeakValueDictionary()
"""By the id of a model, the threads that its recorder saw calling it."""

# The id of a user's tensor, and the one that takes its place.
StandIns = Mapping[int, Tensor]


def _copy_of(leaf: Any) -> Any:
    if is_a(leaf, Tensor):
        return leaf.detach().clone()
    if is_a(leaf, torch.Generator):
        return torch.Generator(leaf.device).set_state(leaf.get_state())
    return leaf.copy("K") if is_a(leaf, np.ndarray) else copy.deepcopy(leaf)


def _is_unchanged(leaf: Any, saved: Any) -> bool:
    if is_a(leaf, torch.Generator):
        return torch.equal(leaf.get_state(), saved.get_state())
    if is_a(leaf, Tensor):
        return True  # the sandbox undoes what is written to a tensor
    if is_a(leaf, np.ndarray):
        # A constant such as `np.ma.masked` is its own copy, and has no bytes.
        return leaf is saved or leaf.tobytes() == saved.tobytes()
    return _copy_of(leaf).random() == _copy_of(saved).random()


def _has_the_values(now: Tensor, then: Tensor) -> bool:
    try:
        return now.dtype == then.dtype and not is_released(now) and torch.equal(now, then)
    except Exception:
        return False  # Sparse and meta tensors, among others, cannot be compared.


def _has_the_members(module: nn.Module, then: dict[str, Any]) -> bool:
    now = vars(module)
    return (
        now.keys() == then.keys()
        and all(now[name] is then[name] for name in now.keys() - MODULE_REGISTRIES)
        and not is_a(module, torch.jit.ScriptModule)
        and all(all_same(now[name], then[name] or {}) for name in MODULE_CONTENTS)
    )


def _smallest(arrays: Iterable[Any], room: float) -> Iterator[Any]:
    sized = ((a.numel() if is_a(a, Tensor) else a.size, i, a) for i, a in enumerate(arrays))
    for size, _, array in sorted(sized):
        if (room := room - size) >= 0:
            yield array


def _is_copied(leaf: Any) -> bool:
    """Weights that train get stand-ins. A quantised one keeps its scale where no copy does."""
    if not is_a(leaf, Tensor):
        return is_a(leaf, np.ndarray)
    is_quantised = is_a(leaf, nn.Parameter) and type(leaf) is not nn.Parameter
    learns = leaf.requires_grad and leaf.is_leaf
    return not (is_lazy(leaf) or is_quantised or learns or is_released(leaf))


class Snapshot:
    """All that some code can reach, as it is now.

    Args:
        room: How many values to copy of the tensors and arrays that are no module's.
        options: Those of `Reachable`.
    """

    def __init__(self, roots: Iterable[Any], room: int = _OF_OTHERS, **options: Any) -> None:
        if lack := lack_of(Feature.REPLAYS):
            raise lack
        with EXCLUSIVE:
            found = Reachable(roots, **options)
        self.places, self.modules, self.leaves = found.places, found.modules, found.leaves
        self.caches = found.caches
        own = {
            id(value)
            for _, state in self.modules.values()
            for part in (state, state["_parameters"], state["_buffers"])
            for value in (part or {}).values()
        }
        arrays = list(filter(_is_copied, self.leaves.values()))
        # Each micro-batch has a snapshot, and each sandbox copies it again.
        spare = max(limits.current().room / 64, _ALWAYS)
        kept = [
            *_smallest((a for a in arrays if id(a) in own), min(OF_MODULES, spare)),
            *_smallest((a for a in arrays if id(a) not in own), min(room, spare)),
            *(g for g in self.leaves.values() if is_a(g, GENERATORS) and _has_a_state(g)),
        ]
        self.saved = {id(leaf): _copy_of(leaf) for leaf in kept}
        # What the user's own run of the code changed, if it was seen beside other threads.
        self._changed: set[Any] | None = None

    def __or__(self, other: "Snapshot") -> "Snapshot":
        """Where both hold something, the second counts."""
        both = copy.copy(other)
        for name in ("places", "modules", "leaves", "saved", "caches"):
            setattr(both, name, getattr(self, name) | getattr(other, name))
        return both

    def with_new_results(self) -> "Snapshot":
        """With what has been cached since, which the code would get again."""
        grown = [f for f, misses in self.caches.items() if f.cache_info().misses != misses]
        return Snapshot(grown) | self if grown else self

    def note_changes(self) -> None:
        """Call this once the code has run for the user."""
        if other_threads():
            with EXCLUSIVE:
                self._changed = self._changes()

    def is_current(self) -> bool:
        """Whether the program is as it was, but for the weights and hooks."""
        with EXCLUSIVE:
            tensors = ((self.leaves[i], s) for i, s in self.saved.items() if is_a(s, Tensor))
            return (
                all(_has_the_values(now, then) for now, then in tensors)
                and all(_has_the_members(*pair) for pair in self.modules.values())
                and not self._changes()
            )

    def _changes(self) -> set[Any]:
        places = {key for key, (p, then) in self.places.items() if not all_same(p.read(), then)}
        return places | {i for i, s in self.saved.items() if not _is_unchanged(self.leaves[i], s)}

    def shared(self, insist: bool) -> tuple[set[Any], bool]:
        """What other threads can reach too, by key, and whether they have a model of their own.

        That is left alone. With `insist`, it is an error if the code may change any of it.
        """
        if not (threads := other_threads()):
            return set(), False
        frames, own = list(chain(*threads.values())), list(self.modules)
        theirs = Reachable(frames, longest=_LONGEST_OF_A_THREAD, shallow=True, without=own)
        # A model that a worker trains is saved by the thread that waits for it, afterwards.
        saves = "state_dict" in theirs.names and current_thread() is main_thread()
        for key, (_, state) in self.modules.items() if insist else ():
            uses = key in theirs.met and (saves or state.keys() & theirs.assigned)
            if uses or threads.keys() & CALLERS.get(key, ()):
                raise Skip(
                    "another thread uses the model too, so it is not run again; give it a copy"
                )
        # Their search has left out the items of long containers, which ours has not.
        both = (theirs.places[key] for key in self.places.keys() & theirs.places)
        long = [place.owner for place, items in both if len(items) > _LONGEST_OF_A_THREAD]
        below = Reachable(long, without=own)
        ours = {*self.places, *self.leaves}
        shared = ours & {*theirs.places, *theirs.leaves, *below.places, *below.leaves}
        changed = self._changes() if self._changed is None else self._changed
        for key in shared if insist else ():
            value = self.leaves[key] if key in self.leaves else self.places[key][0].owner
            is_hidden = is_foreign(type(value)) and not is_a_tracker(value)
            if key in changed or is_hidden or _is_held(value):
                raise Skip(
                    f"the model uses a {type(value).__name__} that another thread uses too, so it "
                    "cannot be run again without a trace; give the model one of its own"
                )
        return shared, any(state.get("_parameters") for _, state in theirs.modules.values())


def _is_held(value: Any) -> bool:
    """A replay would wait for ever for a lock that the training loop holds."""
    if type(value) is LOCK and value.acquire(timeout=1):
        value.release()
        return False
    return type(value) is LOCK


def _has_a_state(generator: Any) -> bool:
    return type(generator).__name__ != "SystemRandom"


class _Foreign:
    """Takes the place of an object whose state cannot be put back: a copy of it, or a refusal."""

    def __init__(self, original: Any) -> None:
        own, thread = cache(partial(_copy_or_refuse, original)), get_ident()
        vars(self)["_Foreign__find"] = lambda: own() if get_ident() == thread else original

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self)["_Foreign__find"](), name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(vars(self)["_Foreign__find"](), name, value)

    def __bool__(self) -> bool:
        return True


class _Silence:
    """Takes any call, and does nothing."""

    def __call__(self, *_args: Any, **_kwargs: Any) -> "_Silence":
        return self

    __getattr__ = __call__


def _special(name: str) -> Any:
    return lambda self, *args, **kwargs: self.__getattr__(name)(*args, **kwargs)


for _name in ("call", "next", "iter", "enter", "exit", "getitem", "setitem", "len", "contains"):
    setattr(_Foreign, f"__{_name}__", _special(f"__{_name}__"))


def _copy_or_refuse(original: Any) -> Any:
    if is_a_tracker(original):
        return _Silence()
    reason = Skip(
        f"the model uses a {type(original).__name__}, which cannot be put back, so it is not run "
        "again; use that outside of the model, or keep its state in an attribute"
    )
    if hasattr(type(original), "__next__") and not hasattr(original, "getvalue"):
        raise reason
    try:
        return copy.deepcopy(original)
    except Exception:
        raise reason from None


class Copies:
    """What takes the place of the program's tensors, arrays and generators in one sandbox.

    Args:
        global_generator: Gives the one that stands for `random` or `np.random`.
        trains: Weights are copied for an optimizer to move. Otherwise they share their memory.
        on_request: The user asked for this run, so their files and iterators take part.

    Attributes:
        made: By the id of the original.
        borrows: Whether a tensor shares the memory of one of the user's.
    """

    def __init__(
        self,
        snapshot: Snapshot,
        stand_ins: StandIns,
        global_generator: Callable[[Any], Any],
        shared: Collection[Any],
        *,
        trains: bool,
        on_request: bool,
    ) -> None:
        self._snapshot, self._shared, self._trains = snapshot, shared, trains
        self._on_request, self.borrows = on_request, False
        self.made: dict[int, Any] = dict(stand_ins)
        self.owned: set[int] = set()
        self._global_generator = global_generator
        for module, _ in snapshot.modules.values():
            if id(module) not in self.made and is_a(module, _UNSWAPPABLE):
                self._copy_module(module)

    def __call__(self, value: Any) -> Any:
        """The value as the code is to see it."""
        if type(value) in ATOMS:
            return value
        if id(value) in self.made:
            return self.made[id(value)]
        if id(value) in self._snapshot.leaves:
            is_left = id(value) in self._shared and is_a(value, (np.ndarray, LOCK, *GENERATORS))
            return value if is_left else self.made.setdefault(id(value), self._leaf(value))
        if is_a(value, (tuple, MappingProxyType)):
            changed = {
                k: new for k, old in children(value).items() if (new := self(old)) is not old
            }
            return with_children(value, changed) if changed else value
        if is_a(value, METHODS) and id(value.__self__) in self._snapshot.leaves:
            owner = self(value.__self__)
            return lambda *args, **kwargs: getattr(owner, value.__name__)(*args, **kwargs)
        if type(value) is partial:
            parts = value.func, *value.args
            if (new := self(parts)) is not parts:
                return partial(*new, **value.keywords)
        return value

    def weight(self, tensor: Tensor) -> Tensor:
        """The stand-in of a trainable tensor, also of one that the code does not reach."""
        if id(tensor) not in self.made:
            self.made[id(tensor)] = self._tensor(tensor, None)
        return self.made[id(tensor)]

    def _leaf(self, leaf: Any) -> Any:
        saved = self._snapshot.saved.get(id(leaf))
        if is_a(leaf, Tensor):
            return self._tensor(leaf, saved)
        for module, generator in GLOBAL_GENERATORS.items():
            if leaf is generator:
                return self._global_generator(module)
        if saved is not None or is_a(leaf, LOCK):
            return Lock() if saved is None else _copy_of(saved)
        if is_a(leaf, np.ndarray):
            view = leaf.view()
            view.flags.writeable = False
            return view
        return leaf if self._on_request or is_a(leaf, GENERATORS) else _Foreign(leaf)

    def _tensor(self, tensor: Tensor, saved: Tensor | None) -> Tensor:
        learns = tensor.requires_grad and tensor.is_leaf
        if is_released(tensor):
            tensor = tensor.new_zeros(()).expand(tensor.shape)
        if is_lazy(tensor) or not (learns or _is_copied(tensor)):
            return tensor
        if saved is not None or (learns and self._trains):
            values = (tensor.detach() if saved is None else saved).clone()
            self.owned.add(memory_of(values))
        else:
            values, self.borrows = tensor.data, True
        twin = nn.Parameter(values, learns) if isinstance(tensor, nn.Parameter) else values
        vars(twin).update({k: v for k, v in vars(tensor).items() if k not in vars(twin)})
        return twin.requires_grad_(learns)

    def _copy_module(self, module: nn.Module) -> None:
        """A scripted module keeps its state elsewhere, and a lazy one changes its class."""
        lazy: Any = filter(is_lazy, module.buffers())  # they have no deep copy
        twin = copy.deepcopy(module, {id(t): type(t)(False, t.device, t.dtype) for t in lazy})
        self.made.update(zip(map(id, module.modules()), twin.modules(), strict=True))
        for theirs, ours in zip(module.parameters(), twin.parameters(), strict=True):
            if not is_lazy(ours):  # TorchScript's copies are still attached to their originals.
                ours.detach_().requires_grad_(theirs.requires_grad).grad = None
            self.made[id(theirs)] = ours

    def _contents(self, contents: Any) -> Any:
        values = contents.values() if isinstance(contents, dict) else contents
        if ATOMS.issuperset(map(type, values)):
            return contents
        if isinstance(contents, dict):
            return type(contents)((key, self(value)) for key, value in contents.items())
        return list(map(self, contents))

    @contextmanager
    def in_place(self) -> Iterator[list[nn.Module]]:
        """Rewind the program to the snapshot, with these copies in it, and undo that afterwards.

        A module *is* its `__dict__`. Swapping that gives a twin that lambdas, bound methods and
        closures reach too, which a deep copy would not. Yields the modules that are swapped.
        """
        snapshot = self._snapshot
        places = [pair for key, pair in snapshot.places.items() if key not in self._shared]
        swapped = [pair for key, pair in snapshot.modules.items() if key not in self.made]
        with ExitStack() as stack:
            stack.callback(_put_back, [(place, place.read()) for place, _ in places])
            _put_back([(place, self._contents(contents)) for place, contents in places])
            for module, saved in swapped:
                state = {name: self(value) for name, value in saved.items()}
                for name in MODULE_REGISTRIES & state.keys():
                    if (kept := state[name]) is None:
                        state[name] = set() if name.endswith("_set") else OrderedDict()
                    else:
                        state[name] = self._contents(kept).copy()
                stack.callback(object.__setattr__, module, "__dict__", vars(module))
                object.__setattr__(module, "__dict__", state)
            yield [module for module, _ in swapped]


_UNSWAPPABLE = (torch.jit.ScriptModule, LazyModuleMixin)


def _put_back(places: list[tuple[Place, Any]]) -> None:
    for place, contents in places:
        if not all_same(place.read(), contents):
            place.write(contents)


def memory_of(tensor: Tensor) -> int:
    """Equal for tensors that share their memory."""
    return tensor.untyped_storage()._cdata if torch._C._has_storage(tensor) else id(tensor)
