"""Run the user's code so that nothing is left of it."""

import builtins
import io
import logging
import os
import socket
import subprocess
import sys
from collections import OrderedDict
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.modules import module as torch_module
from torch.utils import checkpoint

from cockpit.capture.fsdp import is_fsdps, keep_casting, without_collectives
from cockpit.capture.hooks import Hook
from cockpit.capture.operators import Operators
from cockpit.capture.reachable import FORWARD_HOOKS
from cockpit.capture.snapshot import Copies, Snapshot, StandIns
from cockpit.errors import Skip
from cockpit.randomness import RandomState, randomness_kept
from cockpit.threads import EXCLUSIVE, other_threads, patched, replaced

_SANDBOXED = "_in_a_sandbox"
_BACKWARD_HOOKS = ("_backward_pre_hooks", "_backward_hooks")
# How the methods of a process group that communicate begin.
_COLLECTIVES = (
    *("all", "_all", "barrier", "broadcast", "gather"),
    *("recv", "reduce", "_reduce", "scatter", "send"),
)
_REACHES_OUT = "the model calls another program or changes the system, so it is not run again"
_TALKS = (
    "the forward pass talks to other ranks, so it cannot be replayed; "
    "track quantities that need no samples, such as Loss, GradNorm and UpdateRatio"
)


class Sandbox:
    """A context in which the program is as at the snapshot, and which undoes all that happens.

    Args:
        stand_ins: Take the place of the user's weights.
        random: The state that the global generators seem to have. By default their present one.
        user_hooks: Whether the user's forward hooks run. The snapshot must hold them.
        on_request: The user asked for this run, so it may print, and use their files and iterators.
        trains: It is for many steps of an optimizer, on weights of its own.

    Attributes:
        copies: Gives what takes the place of one of the user's values.
        alone: No other thread has a model, so PyTorch's switches between kernels may be set.
        in_a_checkpoint: What runs now was meant to be checkpointed.
    """

    def __init__(
        self,
        snapshot: Snapshot,
        stand_ins: StandIns | None = None,
        random: RandomState | None = None,
        *,
        user_hooks: bool = False,
        on_request: bool = False,
        trains: bool = False,
    ) -> None:
        self._snapshot, self._stand_ins, self._random = snapshot, stand_ins or {}, random
        self._user_hooks, self._on_request, self._trains = user_hooks, on_request, trains
        self._stack, self._guarded = ExitStack(), set[int]()
        self._operators: Operators | None = None
        self.in_a_checkpoint = False

    @property
    def drew(self) -> bool:
        """Whether PyTorch drew a random number inside."""
        return self._operators is not None and self._operators.drew

    def rewinding(self) -> AbstractContextManager[None]:
        """What an accelerator draws inside, it draws again afterwards."""
        assert self._operators is not None
        return self._operators.rewinding()

    def random_state(self) -> RandomState:
        """That of the generators as they seem inside."""
        state = RandomState(self.devices)
        for device, real in state.accelerators.items() if self._operators else ():
            own = self._operators.state_of(device)  # type: ignore[union-attr]
            state.accelerators[device] = real if own is None else own
        return state

    def __enter__(self) -> "Sandbox":
        with ExitStack() as self._stack:
            self._stack.enter_context(EXCLUSIVE)
            self._isolate()
            self._stack = self._stack.pop_all()
        return self

    def __exit__(self, *error: Any) -> None:
        self._stack.__exit__(*error)

    def _isolate(self) -> None:
        enter, snapshot = self._stack.enter_context, self._snapshot.with_new_results()
        devices = {leaf.device for leaf in snapshot.leaves.values() if torch.is_tensor(leaf)}
        self.devices = list(devices)
        self._global_generator = enter(randomness_kept(devices, self._random))
        random = self._random or RandomState(devices, torch_only=True)
        self.copies = self._rewind(snapshot)
        enter(patched(nn.Module, "_call_impl", self._call_module))
        for name in (*FORWARD_HOOKS, *_BACKWARD_HOOKS):
            hooks = getattr(torch_module, f"_global{name}")
            for key in list(hooks):
                enter(patched(hooks, key, _nothing))
        for name in (
            vars(dist.ProcessGroup) if dist.is_available() and dist.is_initialized() else ()
        ):
            if name.startswith(_COLLECTIVES):
                enter(patched(dist.ProcessGroup, name, partial(_refuse, _TALKS)))
        enter(without_collectives())
        if "torch._dynamo" in sys.modules:
            enter(_eagerly(self.alone))
        if not self._on_request:
            enter(_without_output())
        if not self._trains:
            enter(_without_checkpoints(self))
        # It would make the steps of a small model take several times as long.
        if not self._trains or self.copies.borrows or other_threads():
            self._operators = Operators(random, self.copies.owned)
            enter(self._operators.active())
        else:
            random.restore()

    def _rewind(self, snapshot: Snapshot) -> Copies:
        shared, has_company = snapshot.shared(insist=not self._on_request)
        self.alone = not has_company
        options = {"trains": self._trains, "on_request": self._on_request}
        copies = Copies(snapshot, self._stand_ins, self._global_generator, shared, **options)
        for module in self._stack.enter_context(copies.in_place()):
            self._disarm(module, vars(module))
        self._guarded.update(
            snapshot.modules, (id(copies(m)) for m, _ in snapshot.modules.values())
        )
        return copies

    def _call_module(
        self, call: Callable[..., Any], module: nn.Module, /, *args: Any, **kwargs: Any
    ) -> Any:
        """A module that the search did not find is guarded when it is called."""
        is_ours = _SANDBOXED in vars(module) or isinstance(module, torch.jit.ScriptModule)
        if id(module) not in self._guarded and not is_ours:
            known = [*self._guarded, *map(id, self.copies.made.values())]
            self._rewind(Snapshot([module], hooks=self._user_hooks, without=known))
        return call(module, *args, **kwargs)

    def drop_hooks(self, module: nn.Module, keep_the_users: bool = False) -> None:
        state = vars(module)
        for name in FORWARD_HOOKS:
            state[name] = OrderedDict(
                (key, hook)
                for key, hook in state[name].items()
                if _computes_a_weight(hook) or (keep_the_users and is_the_users(hook))
            )

    def _disarm(self, module: nn.Module, state: dict[str, Any]) -> None:
        self.drop_hooks(module, self._user_hooks)
        keep_casting(module)
        state.pop("_compiled_call_impl", None)
        state[_SANDBOXED] = True  # which a shallow copy of the module inherits
        if self._trains:
            # It talks to no other rank, so that one rank can train a copy alone.
            if isinstance(module, nn.SyncBatchNorm):
                state["forward"] = partial(nn.BatchNorm1d.forward, module)
            elif isinstance(module, nn.parallel.DistributedDataParallel):
                state["forward"] = module.module.__call__
            return
        state.update({name: OrderedDict() for name in _BACKWARD_HOOKS}, _is_full_backward_hook=None)
        if isinstance(module, (nn.Embedding, nn.EmbeddingBag)):
            state["sparse"] = False  # same values, and a second derivative
        if isinstance(module, nn.RNNBase) and self.alone:
            state["forward"] = partial(_unfused, module)


def is_sandboxed(module: nn.Module) -> bool:
    """Whether what is set on it is undone."""
    return _SANDBOXED in vars(module) and not isinstance(module, torch.jit.ScriptModule)


def _nothing(*_args: Any, **_kwargs: Any) -> None:
    return None


def _refuse(reason: str, *_args: Any, **_kwargs: Any) -> None:
    raise Skip(reason)


def _computes_a_weight(hook: Any) -> bool:
    """Pruning and the older weight and spectral norms do that in a hook."""
    return any(base.__module__.startswith("torch.nn.utils") for base in type(hook).__mro__)


def is_the_users(hook: Any) -> bool:
    return not (isinstance(hook, Hook) or _computes_a_weight(hook) or is_fsdps(hook))


def _unfused(module: nn.Module, *args: Any, **kwargs: Any) -> Any:
    """Fused recurrent kernels hide their matrix products and have no second derivative."""
    backends = torch.backends
    with replaced(backends.mkldnn, "enabled", False), replaced(backends.cudnn, "enabled", False):
        return type(module).forward(module, *args, **kwargs)


def _eagerly(alone: bool) -> AbstractContextManager[Any]:
    if alone:
        return torch.compiler.set_stance("force_eager")
    return patched(sys.modules["torch._dynamo.eval_frame"], "_callback_from_stance", _nothing)


@contextmanager
def _without_output() -> Iterator[None]:
    def open_to_read(original: Any, file: Any, mode: str = "r", *args: Any, **kwargs: Any) -> Any:
        if not set(mode).isdisjoint("wax+"):
            raise Skip(f"the model writes to {file}, so it is not run again; write that outside it")
        return original(file, mode, *args, **kwargs)

    owner: Any
    with ExitStack() as stack:
        for module in (builtins, io):
            stack.enter_context(patched(module, "open", open_to_read))
        for owner, name in ((logging.Logger, "handle"), (torch, "save")):
            stack.enter_context(patched(owner, name, _nothing))
        for owner, name in (
            (socket.socket, "connect"),
            (subprocess.Popen, "__init__"),
            *((os, name) for name in ("putenv", "mkdir", "remove", "rename", "replace")),
        ):
            stack.enter_context(patched(owner, name, partial(_refuse, _REACHES_OUT)))
        for stream in (sys.stdout, sys.stderr):
            with suppress(AttributeError, TypeError):  # no stream, or one without attributes
                stack.enter_context(patched(stream, "write", lambda _, text: len(text)))
        yield


@contextmanager
def _without_checkpoints(sandbox: Sandbox) -> Iterator[None]:
    """A checkpoint would run the modules again in a backward pass, after their state is back."""

    def directly(_apply: Any, function: Callable[..., Any], _keeps_rng: bool, *args: Any) -> Any:
        with replaced(sandbox, "in_a_checkpoint", True):
            return function(*args)

    def around(*_args: Any, **_kwargs: Any) -> Iterator[None]:
        with replaced(sandbox, "in_a_checkpoint", True):
            yield

    with ExitStack() as stack:
        stack.enter_context(patched(checkpoint.CheckpointFunction, "apply", directly))
        for name in list(vars(checkpoint)):
            if name.startswith("_checkpoint_without_reentrant_generator"):
                stack.enter_context(patched(checkpoint, name, around))
        yield


def around_modules(around: Callable[..., Any]) -> AbstractContextManager[None]:
    """On this thread, each call of a module becomes `around(call, module, *args, **kwargs)`."""
    return patched(nn.Module, "_call_impl", around)
