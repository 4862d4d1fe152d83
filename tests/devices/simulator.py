"""An accelerator on PyTorch's PrivateUse1 back end, which computes with the CPU's kernels.

Its tensors are plain ones, and the dispatcher and autograd's device thread are PyTorch's own. It
refuses operands on two devices and generators of the CPU, as CUDA and MPS do. It counts what it
is asked to do. A back end cannot be taken back, so `install` is for a process of its own.
"""

import sys
import weakref
from collections import Counter
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from functools import partial

import numpy as np
import torch
from torch import Tensor
from torch._C import DispatchKey, DispatchKeySet
from torch.utils import backend_registration

aten = torch.ops.aten
NAME = "sim"
_CPU_KERNEL = DispatchKeySet(DispatchKey.CPU)
_GENERATOR = torch.Generator
# These touch no value, so the CPU's kernels serve as they are.
_VIEWS = ("as_strided", "view", "_reshape_alias", "unfold", "view_as_real", "view_as_complex")
_ALSO_KERNELS = ("copy_", "_to_copy", "convolution", "_convolution", "convolution_backward")
_LAUNCH_NOTHING = ("empty", "empty_strided", "resize_", "is_set_to", "_local_scalar_dense")
# The host needs their result, or its size.
_READS = (
    *("_local_scalar_dense", "equal", "nonzero", "masked_select", "bincount", "repeat_interleave"),
    *("_unique", "_unique2", "unique_dim", "unique_consecutive", "unique_dim_consecutive"),
)
_INDEXING = ("index", "_index_put_impl_")


@dataclass
class Counts:
    """Attributes:
    operations: Kernels, by the line that asked for them. A view is none.
    waits: The same for each time that the host waited for the device.
    moved: The bytes copied to and from the host.
    peak: The most bytes that were in use.
    """

    operations: Counter = field(default_factory=Counter)
    waits: Counter = field(default_factory=Counter)
    moved: int = 0
    peak: int = 0


class Device(backend_registration._DummyBackendModule):
    """What `torch.sim` is.

    Attributes:
        capacity: An allocation beyond so many bytes fails.
        state_writes: How often the generator's state was set.
    """

    _initialized = True  # or a checkpoint would not keep its random state

    def __init__(self):
        self.default_generators = (self,)
        self.generator, self.own_generators = _GENERATOR().manual_seed(0), set()
        self.used, self.peak, self.capacity, self.state_writes = 0, 0, 2**36, 0
        self.counts, self.has_float64, self.on_wait = None, True, lambda: None

    def manual_seed_all(self, seed):
        self.generator.manual_seed(seed)

    def get_rng_state(self, device=None):
        return self.generator.get_state()

    def set_rng_state(self, state, device=None):
        self.state_writes += 1
        self.generator.set_state(state)

    def graphsafe_get_state(self):
        return self.generator

    def graphsafe_set_state(self, generator):
        self.generator = generator

    def device(self, _index):
        return nullcontext()

    def mem_get_info(self, device=None):
        return self.capacity - self.used, self.capacity

    def memory_allocated(self, device=None):
        return self.used

    memory_reserved = memory_allocated

    def max_memory_allocated(self, device=None):
        return self.peak

    def get_per_process_memory_fraction(self, device=None):
        return 1.0

    def get_amp_supported_dtype(self):
        return [torch.float16, torch.bfloat16]

    def synchronize(self, device=None):
        self.on_wait()
        if self.counts is not None:
            self.counts.waits[_caller()] += 1

    def launch(self, kernels):
        if self.counts is not None:
            self.counts.operations[_caller()] += kernels

    def allocate(self, storage):
        size = storage.nbytes()
        if self.used + size > self.capacity:
            raise torch.OutOfMemoryError(f"{NAME} out of memory. Tried to allocate {size} bytes")
        self.used += size
        self.peak = max(self.peak, self.used)
        weakref.finalize(storage, self._free, size)
        if self.counts is not None:
            self.counts.peak = max(self.counts.peak, self.used)

    def _free(self, size):
        self.used -= size


DEVICE = Device()
_libraries = []


@contextmanager
def counting():
    DEVICE.counts = counts = Counts(peak=DEVICE.used)
    try:
        yield counts
    finally:
        DEVICE.counts = None


def _caller():
    """The innermost line of Cockpit's that is more than plumbing."""
    frame = sys._getframe()
    while frame := frame.f_back:
        module = frame.f_globals.get("__name__", "")
        if module.startswith("cockpit.") and not module.endswith(
            ("vectors", "transfers", "operators")
        ):
            is_the_users = module.endswith(("backward", "threads", "tracker"))
            return "program" if is_the_users else f"{module}:{frame.f_lineno}"
    return "program"


def _is_ours(value):
    return isinstance(value, Tensor) and not value.is_cpu


def _mapped(function, value):
    if isinstance(value, (list, tuple)):
        return [_mapped(function, item) for item in value]
    return function(value) if isinstance(value, Tensor) else value


def _point(tensor, storage, offset, shape, strides):
    set_ = aten.set_.source_Storage_storage_offset
    return set_.redispatch(_CPU_KERNEL, tensor, storage, offset, shape, strides)


def _geometry(tensor):
    return tensor.storage_offset(), tensor.shape, tensor.stride()


def _on_the_host(tensor):
    """A tensor of the CPU in the same memory."""
    alias = torch.empty(0, dtype=tensor.dtype)
    if tensor._is_zerotensor():
        return alias.new_zeros(tensor.shape)
    memory = getattr(tensor.untyped_storage(), "memory", None)
    if memory is None:
        return alias.new_empty(tensor.shape)  # without elements
    alias.set_(memory, *_geometry(tensor))
    return alias.conj() if tensor.is_conj() else alias


def _storage_for(memory):
    storage = torch._C._construct_storage_from_data_pointer(
        memory.data_ptr(), torch.device(NAME, 0), memory.nbytes()
    )
    storage.memory = memory
    DEVICE.allocate(storage)
    return storage


def _on_the_device(tensor):
    tensor = tensor.clone() if tensor._is_zerotensor() else tensor
    if tensor.dtype in (torch.float64, torch.complex128) and not DEVICE.has_float64:
        raise TypeError(f"Cannot convert a {NAME} Tensor to float64 dtype")
    made = torch._C._acc.create_empty_tensor((0,), tensor.dtype)
    return _point(made, _storage_for(tensor.untyped_storage()), *_geometry(tensor))


def _check_operands(name, given, tensors):
    on_the_host = [tensor for tensor in tensors if not _is_ours(tensor) and tensor.ndim]
    if name in _INDEXING:
        indices = [index for index in given["indices"] if index is not None]
        on_the_host = [t for t in on_the_host if not any(t is index for index in indices)]
    if on_the_host and name not in ("copy_", "_to_copy", "_ctc_loss", "_ctc_loss_backward"):
        raise RuntimeError(
            f"Expected all tensors to be on the same device, but found {NAME}:0 and cpu in {name}"
        )
    target = given.get("out", given.get("self") if name.endswith("_") else None)
    if isinstance(target, Tensor) and not _is_ours(target) and name != "copy_":
        raise RuntimeError(f"Expected all tensors to be on the same device, but {name} writes cpu")
    generator = given.get("generator")
    if generator is not None and generator._cdata not in DEVICE.own_generators:
        raise RuntimeError(f"Expected a '{NAME}' device type for generator but found 'cpu'")


def _count(name, given, stays):
    if DEVICE.counts is not None and name not in _LAUNCH_NOTHING:
        DEVICE.launch(_foreach_kernels(given) if name.startswith("_foreach") else 1)
    source = given["src"] if name == "copy_" else given.get("self")
    if name in ("copy_", "_to_copy") and _is_ours(source) != stays:
        if DEVICE.counts is not None:
            DEVICE.counts.moved += source.nbytes
        # Without pinned memory, only a copy to the device can return early.
        if source.numel() and not (stays and given.get("non_blocking")):
            DEVICE.synchronize()
    elif name in _INDEXING:
        indices = (index for index in given["indices"] if index is not None)
        if any(index.dtype == torch.bool or not _is_ours(index) for index in indices):
            DEVICE.synchronize()
    elif name in _READS and given.get("output_size") is None:
        DEVICE.synchronize()


def _foreach_kernels(given):
    """One, where CUDA takes its fast path: dense tensors of one dtype, laid out alike."""
    lists = [v for v in given.values() if isinstance(v, list) and v and torch.is_tensor(v[0])]
    is_fast = len({t.dtype for tensors in lists for t in tensors}) == 1 and all(
        len({(t.shape, t.stride()) for t in alike}) == 1 and _is_dense(alike[0])
        for alike in zip(*lists, strict=True)
    )
    return 1 if is_fast else len(lists[0])


def _is_dense(tensor):
    order = sorted(range(tensor.ndim), key=tensor.stride, reverse=True)
    return tensor.permute(order).is_contiguous()


@contextmanager
def _own_random_stream():
    """Not every kernel takes a generator."""
    host = torch.default_generator
    theirs = host.get_state()
    host.set_state(DEVICE.generator.get_state())
    try:
        yield
    finally:
        DEVICE.generator.set_state(host.get_state())
        host.set_state(theirs)


def _wrapped(value):
    is_a_number = isinstance(value, (int, float))
    return torch.from_numpy(np.array(value)) if is_a_number else value


def kernel(operator, compute=None):
    """The device's kernel for an operator, from one that takes tensors of the CPU."""
    name, schema = operator.overloadpacket.__name__, operator._schema
    names = [argument.name for argument in schema.arguments]
    draws, is_mutable = torch.Tag.nondeterministic_seeded in operator.tags, schema.is_mutable
    takes_numbers = torch._C._should_allow_numbers_as_tensors(name) and "copy" not in name
    operands = [] if takes_numbers else [str(a.type) == "Tensor" for a in schema.arguments]

    def run(*args, **kwargs):
        # A number that C++ has wrapped in a tensor arrives as a number again.
        args = [_wrapped(a) if any(operands[i : i + 1]) else a for i, a in enumerate(args)]
        given, tensors, originals = dict(zip(names, args, strict=False)) | kwargs, [], {}
        _mapped(tensors.append, list(given.values()))
        _check_operands(name, given, tensors)
        place = given["self"].device if name == "copy_" else given.get("device")
        stays = place is None or place.type == NAME
        _count(name, given, stays)

        def down(tensor):
            alias = _on_the_host(tensor) if _is_ours(tensor) else tensor
            originals[id(alias)] = tensor, alias
            return alias

        def up(result):
            if is_mutable and id(result) in originals:
                return originals[id(result)][0]
            if id(result) in originals:
                result = result.clone()
            return _on_the_device(result) if stays else result

        args, kwargs = _mapped(down, args), {k: _mapped(down, v) for k, v in kwargs.items()}
        kwargs |= {"device": torch.device("cpu")} if "device" in kwargs else {}
        kwargs |= {"pin_memory": False} if "pin_memory" in kwargs else {}
        if draws:
            with _own_random_stream():
                results = (compute or operator)(*args, **kwargs)
        else:
            results = (compute or operator)(*args, **kwargs)
        for tensor, alias in originals.values() if is_mutable else ():
            if (alias.data_ptr(), alias.shape) != (tensor.data_ptr(), tensor.shape):  # resized
                _point(tensor, _storage_for(alias.untyped_storage()), *_geometry(alias))
        wrapped = _mapped(up, results)
        return tuple(wrapped) if isinstance(results, tuple) else wrapped

    def undisturbed(*args, **kwargs):
        with torch._C.DisableTorchFunction(), torch._C._DisableAutocast():
            return run(*args, **kwargs)

    return undisturbed


def _operators():
    has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key
    for full_name in torch._C._dispatch_get_all_op_names():
        space, _, rest = full_name.partition("::")
        name, _, overload = rest.partition(".")
        is_wanted = has_kernel(full_name, "CPU") or name in _ALSO_KERNELS
        if space == "aten" and (is_wanted or name.startswith("_foreach")):
            yield name, getattr(getattr(aten, name), overload or "default")


def _set(tensor, source=None, offset=None, shape=None, strides=()):
    if isinstance(source, Tensor):
        return _point(tensor, source.untyped_storage(), *_geometry(source))
    source = _storage_for(torch.UntypedStorage(0)) if source is None else source
    shape = [source.nbytes() // tensor.itemsize] if shape is None else shape
    return _point(tensor, source, offset or 0, shape, strides)


class _AnyGenerator(type(_GENERATOR)):
    """A back end in Python cannot make generators, so it marks those of the CPU as its own."""

    def __instancecheck__(cls, value):
        return isinstance(value, _GENERATOR)

    def __call__(cls, device="cpu"):
        made = _GENERATOR()
        is_ours = torch.device(device).type == NAME
        (DEVICE.own_generators.add if is_ours else DEVICE.own_generators.discard)(made._cdata)
        return made


def _clone_of_storage(clone, storage):
    """For `deepcopy`, which would ask for an allocator."""
    memory = getattr(storage, "memory", None)
    return clone(storage) if memory is None else _storage_for(clone(memory))


def install():
    backend_registration._setup_privateuseone_for_python_backend(NAME, DEVICE)
    _libraries.append(library := torch.library.Library("aten", "IMPL"))
    for name, operator in _operators():
        if name in _VIEWS:
            run = partial(operator.redispatch, _CPU_KERNEL)
        else:
            run = _set if name == "set_" else kernel(operator)
        library.impl(operator, run, "PrivateUse1")
    torch.accelerator.synchronize = DEVICE.synchronize
    torch.Generator = _AnyGenerator("Generator", (_GENERATOR,), {"__module__": "torch._C"})
    clone = torch.UntypedStorage.clone
    torch.UntypedStorage.clone = lambda storage: _clone_of_storage(clone, storage)
