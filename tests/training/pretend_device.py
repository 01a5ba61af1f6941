"""An accelerator that computes on the CPU. Like a GPU, it refuses mixed devices and NumPy, and a host must wait for it.

Importing this registers the device for the whole process, and makes it the one that every command picks. It poses as
a GPU with 80 GB free. `counting` measures what some work would cost on one, and `out_of_memory` plants that error.
"""

import math
from contextlib import contextmanager
from dataclasses import dataclass, field

import torch
from torch.utils import backend_registration

from pyro_eavae import devices

aten = torch.ops.aten
COPIES = {aten._to_copy.default, aten.copy_.default, aten._copy_from.default}
TAKE_HOST_INDICES = {aten.index.Tensor, aten.index_put.default, aten.index_put_.default, aten._index_put_impl_.default}
ANSWER_THE_HOST = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
FACTORIES = ("empty.memory_format", "empty_strided", "arange", "arange.start", "arange.start_step", "eye", "eye.m")
MEMORY = 80 * 10**9


@dataclass
class Counts:
    operations: int = 0
    waits: list = field(default_factory=list)  # the operations for which the host had to wait
    bytes_to_host: int = 0
    largest: int = 0  # the bytes of the largest new tensor


@dataclass
class Shortage:
    above: int
    times: float
    raised: int = 0


counters, shortages = [], []


@contextmanager
def counting():
    counters.append(Counts())
    try:
        yield counters[-1]
    finally:
        counters.pop()


@contextmanager
def out_of_memory(above, times=math.inf):
    """A new tensor of more than `above` bytes fails, at most so many `times`. The result's `raised` says how often."""
    shortages.append(Shortage(above, times))
    try:
        yield shortages[-1]
    finally:
        shortages.pop()


class Backend(backend_registration._DummyBackendModule):
    def get_amp_supported_dtype(self):
        return [torch.bfloat16, torch.float16]

    def mem_get_info(self, _device=None):
        return MEMORY, MEMORY

    def memory_reserved(self, _device=None):
        return 0

    memory_allocated = memory_reserved

    def synchronize(self, _device=None):
        pass

    empty_cache = synchronize


backend_registration._setup_privateuseone_for_python_backend("pretend", Backend())
DEVICE = torch.device("pretend", 0)


class OnDevice(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, held):
        layout = {"strides": held.stride(), "storage_offset": held.storage_offset()}
        tensor = cls._make_wrapper_subclass(cls, held.shape, dtype=held.dtype, device=DEVICE, **layout)
        tensor.held = held
        return tensor

    @classmethod
    def __torch_dispatch__(cls, operation, _types, arguments=(), options=None):
        return compute(operation, *arguments, **options or {})

    def __repr__(self):
        return f"OnDevice({self.held})"

    def __deepcopy__(self, memo):
        """torch's own would copy the storage, which a wrapper lacks."""
        copied = memo[id(self)] = OnDevice(self.held.detach().clone()).requires_grad_(self.requires_grad)
        vars(copied).update(vars(self) | {"held": copied.held})
        return copied

    def __format__(self, style):
        return format(self.cpu(), style)

    def data_ptr(self):
        return self.held.data_ptr()

    def tolist(self):
        return self.cpu().tolist()


def map_tensors(function, value):
    """Quicker than torch's pytrees, and it runs three times for each operation."""
    if isinstance(value, dict):
        return {name: map_tensors(function, each) for name, each in value.items()}
    if type(value) in (list, tuple):
        return type(value)([map_tensors(function, each) for each in value])
    return function(value) if isinstance(value, torch.Tensor) else value


def compute(operation, *arguments, **options):
    tensors = []
    map_tensors(tensors.append, (arguments, options))
    on_host = [each for each in tensors if not isinstance(each, OnDevice)]
    refuse_mixed_devices(operation, arguments, options, on_host)
    goes_to_host = (options.get("device") or DEVICE).type == "cpu"
    is_transfer = operation in COPIES and (goes_to_host or on_host)
    # As in torch's own count of waits, a copy to the device is only queued if it is `non_blocking`.
    is_queued = operation is aten.copy_.default and arguments[2:] == (True,) and isinstance(arguments[0], OnDevice)
    for counts in counters:
        counts.operations += 1
        if (is_transfer and not is_queued) or answers_the_host(operation, tensors):
            counts.waits.append(operation)
        if is_transfer and (goes_to_host or (len(tensors) == 2 and not isinstance(tensors[0], OnDevice))):
            counts.bytes_to_host += tensors[-1].nbytes
    if "device" in options:
        options["device"] = torch.device("cpu")
    held_arguments, held_options = map_tensors(lambda each: getattr(each, "held", each), (arguments, options))
    result = operation(*held_arguments, **held_options)
    if goes_to_host:
        return result
    if (counters or shortages) and not (operation.is_view or operation._schema.is_mutable):
        map_tensors(allocate, result)
    if torch.Tag.inplace_view in operation.tags or "out" in options:
        return reshaped_in_place(options.get("out", arguments[0]))
    changed = {id(getattr(each, "held", each)): each for each in tensors if operation._schema.is_mutable}
    return map_tensors(lambda each: changed[id(each)] if id(each) in changed else OnDevice(each), result)


def allocate(tensor):
    for counts in counters:
        counts.largest = max(counts.largest, tensor.nbytes)
    for shortage in shortages:
        if tensor.nbytes > shortage.above and shortage.raised < shortage.times:
            shortage.raised += 1
            raise torch.OutOfMemoryError(f"Out of memory. Tried to allocate {tensor.nbytes} bytes.")


def refuse_mixed_devices(operation, arguments, options, on_host):
    """A host's single number may join in, and so may its indices."""
    if operation in TAKE_HOST_INDICES and isinstance(arguments[0], OnDevice):
        on_host = [each for each in on_host if not any(each is index for index in arguments[1])]
    takes_numbers = torch.Tag.pointwise in operation.tags or operation in TAKE_HOST_INDICES | {aten.fill_.Tensor}
    is_mixed = any(each.dim() or not takes_numbers for each in on_host) and operation not in COPIES
    if is_mixed or options.get("generator") is not None:
        raise RuntimeError(f"Expected all tensors to be on the same device, in {operation}")


def answers_the_host(operation, tensors):
    if operation in TAKE_HOST_INDICES:
        return any(each.dtype == torch.bool or not isinstance(each, OnDevice) for each in tensors[1:])
    return bool(ANSWER_THE_HOST & set(operation.tags)) or operation is aten._linalg_check_errors.default


def reshaped_in_place(tensor):
    with torch.no_grad():
        torch._C._TensorBase.data.__set__(tensor, OnDevice(tensor.held))
    return tensor


def copy_from(source, target, non_blocking=False):
    return compute(aten.copy_.default, target, source, non_blocking)


fallback, kernels = torch.library.Library("_", "IMPL"), torch.library.Library("aten", "IMPL")
fallback.fallback(compute, "PrivateUse1")
kernels.impl("_copy_from", copy_from, "PrivateUse1")
for name in FACTORIES:
    packet, _, overload = name.partition(".")
    factory = getattr(getattr(aten, packet), overload or "default")
    kernels.impl(name, lambda *given, factory=factory, **named: compute(factory, *given, **named), "PrivateUse1")

torch.autograd.set_multithreading_enabled(False)
torch.cuda.mem_get_info = torch.pretend.mem_get_info
devices.pick_device = lambda name="auto": torch.device("cpu") if str(name) == "cpu" else DEVICE
devices.has_bf16 = lambda _device: False
