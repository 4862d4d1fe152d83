"""A channel of Cockpit's own between the ranks, so that it never interleaves with the user's."""

import pickle
import time
import zlib
from collections import Counter
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

# A message up to this size, with its length, takes one round.
_FIRST_ROUND = 512
_LENGTH = 8
_TIMEOUT = timedelta(minutes=30)
# All ranks make their Cockpits in the same order, so this numbers them alike.
_opened: Counter[tuple[int, ...]] = Counter()


class Link:
    """Collectives on the CPU, through gloo, among the members of a process group."""

    def __init__(self, group: Any) -> None:
        members = tuple(dist.get_process_group_ranks(group))
        self.rank, self.size = dist.get_rank(group), len(members)
        _opened[members] += 1
        name = f"cockpit/{zlib.crc32(repr(members).encode())}/{_opened[members]}"
        self._store = dist.PrefixStore(name, dist.distributed_c10d._get_default_store())
        self._gloo: Any = None

    @property
    def is_open(self) -> bool:
        return self._gloo is not None

    def meet(self, occasion: str, patience: float) -> bool:
        """Whether every rank arrives in time. All that ask, however late, get the same answer."""
        verdict, deadline = f"{occasion}/verdict", time.monotonic() + patience
        if self._store.add(f"{occasion}/arrived", 1) == self.size:
            return self._decide(verdict, "all")
        while not self._store.check([verdict]) and time.monotonic() < deadline:
            time.sleep(0.002)
        return self._decide(verdict, "some")

    def open(self) -> None:
        store = dist.PrefixStore("gloo", self._store)
        self._gloo = dist.ProcessGroupGloo(store, self.rank, self.size, _TIMEOUT)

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

    def _decide(self, key: str, proposal: str) -> bool:
        return self._store.compare_set(key, "", proposal) == b"all"

    def _gather_bytes(self, packet: bytes, size: int) -> list[bytes]:
        own = torch.frombuffer(bytearray(packet[:size].ljust(size, b"\0")), dtype=torch.uint8)
        received = [torch.empty_like(own) for _ in range(self.size)]
        self._gloo.allgather([received], [own]).wait()
        return [tensor.numpy().tobytes() for tensor in received]
