"""Keep the ranks of a data-parallel job in step, whatever fails on one. See docs/distributed.md.

Every message names what it is for and how deep in nested sections it was sent. All ranks see all
messages of a round, so all notice at once when the names differ. They then stop talking, unwind to
the shallowest section named, and meet again at its end.

A message may also be a request for something that the ranks hold in parts. Whatever the others
were sending, they serve it and then send theirs again. So the ranks need not ask in one order.
"""

import ctypes
import gc
import os
import pickle
import re
import time
import zlib
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta
from functools import partial, reduce
from typing import Any, NamedTuple, Protocol, TypeVar
from weakref import WeakValueDictionary, finalize

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from cockpit.errors import Skip, reason_of
from cockpit.internals import Feature, has
from cockpit.vectors import Vector, wide

# A message up to this size, with its length, takes one round.
_FIRST_ROUND = 512
_LENGTH = 8
# All ranks make their Cockpits in the same order, so this numbers them alike.
_opened: Counter[tuple[int, ...]] = Counter()


class Transfer(NamedTuple):
    """Contiguous tensors on the CPU, each with the rank that it goes to or comes from."""

    sends: list[tuple[int, Tensor]]
    receives: list[tuple[int, Tensor]]
    finish: Callable[[], None]


class Shared(Protocol):
    def transfer(self, wish: Any, askers: list[int]) -> Transfer:
        """This rank's part in a request that these ranks have made."""


def _timeout_of(group: Any) -> timedelta:
    """PyTorch keeps it with each of the group's back ends."""
    try:
        return min(group._get_backend(device).options._timeout for device in group._device_types)
    except (AttributeError, RuntimeError, ValueError):
        return dist.default_pg_timeout


def _end_threads(groups: list[Any], opened_by: int) -> None:
    """Gloo joins its threads as a group is freed.

    One that is still there when Python ends may want the GIL for a tensor, which aborts the
    process. A forked child has none of them and would wait for ever, so it never frees the group.
    """
    group = groups.pop()
    if os.getpid() != opened_by:
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(group))


class Link:
    """Collectives on the CPU, through gloo, among the members of a process group.

    It is a channel of Cockpit's own, so that it never interleaves with the user's.

    Attributes:
        members: Their numbers in the whole job.
        sent: The bytes that this rank has addressed to others. A sum counts as a ring sends it.
        close: Ends its threads and sockets, as does the end of the link or of the program.
    """

    def __init__(self, group: Any) -> None:
        self.members = members = tuple(dist.get_process_group_ranks(group))
        self.sent, self._timeout = 0, _timeout_of(group)
        self.rank, self.size = dist.get_rank(group), len(members)
        _opened[members] += 1
        name = f"cockpit/{zlib.crc32(repr(members).encode())}/{_opened[members]}"
        self._store = dist.PrefixStore(name, dist.distributed_c10d._get_default_store())
        self._groups: list[Any] = []  # The only reference to the open one.
        self.close: Callable[[], Any] = lambda: None

    @property
    def is_open(self) -> bool:
        return bool(self._groups)

    @property
    def _gloo(self) -> Any:
        if not self._groups:
            raise RuntimeError("it is closed")
        return self._groups[0]

    def patience(self, seconds: float) -> float:
        """A rank that never comes is waiting for this one elsewhere, and must not time out."""
        return min(seconds, self._timeout.total_seconds() / 2)

    def meet(self, occasion: str, patience: float) -> bool:
        """Whether every rank arrives in time. All that ask, however late, get the same answer."""
        verdict, deadline = f"{occasion}/verdict", time.monotonic() + self.patience(patience)
        is_last = self._store.add(f"{occasion}/arrived", 1) == self.size
        while not (is_last or self._store.check([verdict])) and time.monotonic() < deadline:
            time.sleep(0.002)
        return self._store.compare_set(verdict, "", "all" if is_last else "some") == b"all"

    def open(self) -> None:
        store = dist.PrefixStore("gloo", self._store)
        self._groups.append(dist.ProcessGroupGloo(store, self.rank, self.size, self._timeout))
        self.close = finalize(self, _end_threads, self._groups, os.getpid())

    def gather(self, message: Any) -> list[Any]:
        """Every rank's message, by rank."""
        body = pickle.dumps(message)
        packet = len(body).to_bytes(_LENGTH, "little") + body
        packets = self._gather_bytes(packet, _FIRST_ROUND)
        longest = _LENGTH + max(int.from_bytes(p[:_LENGTH], "little") for p in packets)
        if longest > _FIRST_ROUND:
            packets = self._gather_bytes(packet, longest)
        return [pickle.loads(packet[_LENGTH:]) for packet in packets]

    def reduce(self, values: Tensor, largest: bool = False) -> None:
        """Replace the values with their sum over the ranks, or with their maximum."""
        options = dist.AllreduceOptions()
        options.reduceOp = dist.ReduceOp.MAX if largest else dist.ReduceOp.SUM
        self._gloo.allreduce([values], options).wait()
        self.sent += 2 * values.nbytes * (self.size - 1) // self.size

    def carry(self, transfers: Sequence[Transfer]) -> None:
        """Two ranks list what passes between them in the same order."""
        sends = [pair for transfer in transfers for pair in transfer.sends]
        receives = [pair for transfer in transfers for pair in transfer.receives]
        works = []
        for start, pairs in ((self._gloo.recv, receives), (self._gloo.send, sends)):
            tags = Counter[int]()
            for rank, tensor in pairs:
                tags[rank] += 1
                works += [start([tensor], rank, tags[rank])] if tensor.numel() else []
        for work in works:
            work.wait(self._timeout)
        self.sent += sum(tensor.nbytes for _, tensor in sends)

    def _gather_bytes(self, packet: bytes, size: int) -> list[bytes]:
        own = torch.frombuffer(bytearray(packet[:size].ljust(size, b"\0")), dtype=torch.uint8)
        received = [torch.empty_like(own) for _ in range(self.size)]
        self._gloo.allgather([received], [own]).wait()
        self.sent += size * (self.size - 1)
        return [tensor.numpy().tobytes() for tensor in received]


T = TypeVar("T")
_BUCKET = 2**22
_OUT_OF_STEP = "the ranks did not do the same work; a quantity must treat them all alike"


class _Failure(NamedTuple):
    reason: str
    expected: bool

    @classmethod
    def of(cls, error: Exception) -> "_Failure":
        return cls(reason_of(error), isinstance(error, Skip) and error.expected)


class _Request(NamedTuple):
    name: Hashable
    wish: Hashable


class _Message(NamedTuple):
    topic: Hashable
    depth: int
    ends_section: bool
    content: Any


class Ranks:
    """The processes that share a batch. Without a link there is one, and nothing is sent.

    Attributes:
        partial: Other ranks hold a part of the batch, and are out of reach.
        drifted: The ranks' weights differed when they were last compared.
        shared: What other ranks may ask for, by a name that all ranks give it.
    """

    def __init__(self, link: Link | None = None) -> None:
        self.link, self.partial, self.drifted = link, False, False
        self.rank = link.rank if link else 0
        self.shared: WeakValueDictionary[Hashable, Shared] = WeakValueDictionary()
        self._depth = self._last_name = 0
        # Nothing is sent until the section at this depth ends, for this reason.
        self._abandoned: tuple[int, Skip] | None = None

    @property
    def size(self) -> int:
        return self.link.size if self.link else 1

    @property
    def is_silent(self) -> bool:
        """Whether nothing can be sent for now."""
        return self._abandoned is not None

    def close(self) -> None:
        if self.link is not None:
            self.link.close()

    def go_alone(self) -> None:
        self.link, self.partial, self._abandoned = None, True, None

    def gather(self, topic: Hashable, compute: Callable[[], T]) -> list[T]:
        """Every rank's result. If one fails, all raise."""
        if self.link is None:
            return [compute()]
        return self._exchange(topic, compute, ends_section=False)

    def agree(self, topic: Hashable, compute: Callable[[], T]) -> T:
        """This rank's result, which is not sent. If one fails, all raise."""
        kept: list[T] = []
        self.gather(topic, lambda: kept.append(compute()))
        return kept[0]

    def merge(self, topic: Hashable, own: T, combine: Callable[[T, T], T]) -> T:
        return reduce(combine, self.gather(topic, lambda: own))

    def section(self, name: Hashable, work: Callable[[], T], *, shared: bool = False) -> T:
        """Work that may send anything and fail anywhere. With `shared`, all get rank 0's result."""
        if self.link is None or self._abandoned is not None:
            return work()
        kept: list[T] = []

        def compute() -> T | None:
            kept.append(work())
            return kept[0] if shared and self.rank == 0 else None

        self._depth += 1
        try:
            first = self._exchange(name, compute, ends_section=True)[0]
        finally:
            self._depth -= 1
        return first if shared else kept[0]

    @contextmanager
    def silent(self, reason: str) -> Iterator[None]:
        """For work that the other ranks may not be doing. What needs them is skipped."""
        self._abandoned = (-1, Skip(reason, expected=True)) if self.link else None
        try:
            yield
        finally:
            self._abandoned = None

    def total(self, topic: Hashable, tensors: Iterable[Tensor], largest: bool = False) -> None:
        """Replace each tensor with its sum over the ranks, or with its maximum."""
        if self.link is None:
            return
        for bucket in _buckets(list(tensors)):
            shape = topic, bucket[0].dtype, sum(tensor.numel() for tensor in bucket)
            flat = self.agree(shape, partial(_flattened, bucket))
            with self._connection() as link:
                link.reduce(flat, largest)
            for tensor, part in zip(bucket, flat.split([t.numel() for t in bucket]), strict=True):
                tensor.copy_(part.view(tensor.shape))

    def average(self, topic: Hashable, tensors: Sequence[Tensor]) -> None:
        self.total(topic, tensors)
        for tensor in tensors if self.link else ():
            tensor.div_(self.size)

    def joined(self, topic: Hashable, values: Tensor) -> Tensor:
        """One number per sample on the CPU, for the samples of all ranks in their order."""
        if self.link is None:
            return values
        return torch.cat([torch.from_numpy(part) for part in self.gather(topic, values.numpy)])

    def new_name(self) -> int:
        """For something `shared`. All ranks ask for it together."""
        self._last_name = 1 + self.merge("name", self._last_name, max)
        return self._last_name

    def request(self, name: Hashable, wish: Hashable) -> None:
        """Every rank takes its part in the transfer, at whichever message it sends next."""
        if self.link is None:
            self.shared[name].transfer(wish, [self.rank]).finish()
        else:
            self._exchange("request", partial(_Request, name, wish), ends_section=False)

    def _exchange(self, topic: Hashable, compute: Callable[[], Any], ends_section: bool) -> list:
        own_error: Exception | None = None
        try:
            content = compute()
        except Exception as error:
            own_error = error
            content = _Failure.of(error)
        message = _Message(topic, self._depth, ends_section, content)
        while True:
            if self._abandoned is not None:
                if not ends_section or self._abandoned[0] != self._depth:
                    raise self._abandoned[1]
                self._abandoned = None
            with self._connection() as link:
                messages = link.gather(message)
            if any(isinstance(other.content, _Request) for other in messages):
                served = self._serve(messages)
                if isinstance(content, _Request):
                    messages = served
                    break
            elif all(other[:3] == message[:3] for other in messages):
                break
            else:
                self._abandon(messages)
        if (failure := _first_failure(messages)) is not None:
            raise failure from own_error
        return [other.content for other in messages]

    def _serve(self, messages: list[_Message]) -> list[_Message]:
        """Returns the ranks' failures, if those have kept the requests from being served."""
        askers = defaultdict(list)
        for rank, message in enumerate(messages):
            if isinstance(message.content, _Request):
                askers[message.content].append(rank)
        transfers, failure = [], None
        try:
            transfers = [
                self.shared[name].transfer(wish, some) for (name, wish), some in askers.items()
            ]
        except Exception as error:
            failure = _Failure.of(error)
        # Nothing moves before every rank has its buffers.
        with self._connection() as link:
            if not any(failures := link.gather(failure)):
                link.carry(transfers)
                for transfer in transfers:
                    transfer.finish()
                return []
        # A rank that has failed may have let go of what is asked for.
        if _first_failure(messages) is not None:
            return messages
        return [m._replace(content=f) for m, f in zip(messages, failures, strict=True)]

    def _abandon(self, messages: list[_Message]) -> None:
        depth = min(message.depth for message in messages)
        ends = {m.topic for m in messages if m.ends_section and m.depth == depth}
        depth -= len(ends) > 1
        skip = _first_failure(messages) or Skip(_OUT_OF_STEP)
        if depth <= 0:
            self.go_alone()
            raise skip
        self._abandoned = depth, skip

    @contextmanager
    def _connection(self) -> Iterator[Link]:
        if self.link is None:
            raise Skip("the other ranks are out of reach")
        try:
            yield self.link
        except RuntimeError as error:
            self.go_alone()
            cause = re.sub(r"\[\S*/gloo/\S*\] ", "", reason_of(error))  # a line of gloo's source
            raise Skip(f"the connection to the other ranks is lost ({cause})") from error


class Sum:
    """A vector that is added up over all ranks. `self[position]` is the tensor to add to."""

    def __init__(self, topic: Hashable, like: Vector, ranks: Ranks) -> None:
        self._topic, self._ranks = topic, ranks
        self._vector = like.like(wide(part.new_zeros(part.shape)) for part in like)

    def __getitem__(self, position: int) -> Tensor:
        return self._vector[position]

    def total(self) -> Vector:
        self._ranks.total(self._topic, self._vector)
        return self._vector

    def mean(self) -> Vector:
        total = self.total()
        if self._ranks.size > 1:
            torch._foreach_div_(total, self._ranks.size)
        return total


def _first_failure(messages: list[_Message]) -> Skip | None:
    failures = {i: m.content for i, m in enumerate(messages) if isinstance(m.content, _Failure)}
    if not failures:
        return None
    # One that names a rank has been round before, and so came first.
    rank = next((i for i, f in failures.items() if f.reason.startswith("on rank ")), min(failures))
    reason, expected = failures[rank]
    as_it_is = len(failures) == len(messages) or reason.startswith("on rank ")
    return Skip(reason if as_it_is else f"on rank {rank}: {reason}", expected=expected)


def _flattened(tensors: list[Tensor]) -> Tensor:
    return torch.cat([tensor.reshape(-1).cpu() for tensor in tensors])


def _buckets(tensors: list[Tensor]) -> Iterator[list[Tensor]]:
    """Many small tensors travel as one, without a second copy of a large model."""
    bucket: list[Tensor] = []
    size = 0
    for tensor in tensors:
        if bucket and (size + tensor.numel() > _BUCKET or tensor.dtype != bucket[0].dtype):
            yield bucket
            bucket, size = [], 0
        bucket.append(tensor)
        size += tensor.numel()
    if bucket:
        yield bucket


# How long the first step waits for the other ranks, in seconds.
PATIENCE = 60.0


def without_ddp(model: nn.Module) -> nn.Module:
    return model.module if isinstance(model, DistributedDataParallel) else model


def _wrapper_of(model: nn.Module) -> Any:
    """The model itself does not know that it is wrapped."""
    if isinstance(model, DistributedDataParallel):
        return model
    own = set(model.modules())
    for found in gc.get_referrers(DistributedDataParallel):
        inner = vars(found).get("_modules", {}) if type(found) is DistributedDataParallel else {}
        if "module" in inner and (found in own or model in inner["module"].modules()):
            return found
    return None


def is_in_a_job() -> bool:
    return dist.is_available() and dist.is_initialized()


def join_job(model: nn.Module, distributed: Any) -> Ranks:
    """The ranks that share the model's batches. Nothing is sent before the first step."""
    running = is_in_a_job()
    is_group = running and isinstance(distributed, dist.ProcessGroup)
    if not (is_group or distributed is None or isinstance(distributed, bool)):
        raise TypeError(f"distributed must be True, False or a process group, got {distributed!r}")
    if distributed and not running:
        raise ValueError("distributed=True needs torch.distributed.init_process_group() first")
    if distributed is False or not (running and has(Feature.RANKS)):
        return Ranks()
    group = distributed if is_group else getattr(_wrapper_of(model), "process_group", None)
    group = group or dist.group.WORLD
    return Ranks(Link(group)) if dist.get_world_size(group) > 1 else Ranks()


def connect(ranks: Ranks, model: nn.Module) -> str | None:
    """Open the link, or go on alone and say why."""
    if ranks.link is None or ranks.link.is_open:
        return None
    join = getattr(_wrapper_of(model), "_join_config", None)
    if join is not None and join.enable:
        obstacle = "under `Join` the ranks take different numbers of steps"
    elif not ranks.link.meet("first step", PATIENCE):
        seconds = ranks.link.patience(PATIENCE)
        obstacle = f"not every rank entered `with cockpit(step):` within {seconds:g} s"
    else:
        try:
            ranks.link.open()
        except RuntimeError as error:
            obstacle = f"gloo cannot connect the ranks ({str(error).splitlines()[0]})"
        else:
            return None
    ranks.go_alone()
    return obstacle
