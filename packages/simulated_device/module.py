"""This is `torch.sim`: what `torch.cuda` is to CUDA, and the controls that only a simulation has."""

import contextlib
import ctypes
import gc
from collections.abc import Iterator
from importlib import metadata

import torch
from torch import accelerator
from torch.types import Device

from .building import LIBRARY

# These go by CUDA's names, for torch's own code and for tests of what an older torch would call.
Event = torch.Event
current_device = accelerator.current_device_index
current_stream = accelerator.current_stream
empty_cache = accelerator.empty_cache
max_memory_allocated = accelerator.max_memory_allocated
max_memory_reserved = accelerator.max_memory_reserved
mem_get_info = accelerator.get_memory_info
memory_allocated = accelerator.memory_allocated
memory_reserved = accelerator.memory_reserved
memory_stats = accelerator.memory_stats
memory_stats_as_nested_dict = torch._C._accelerator_getDeviceStats
reset_peak_memory_stats = accelerator.reset_peak_memory_stats
set_device = accelerator.set_device_index
set_stream = accelerator.set_stream
synchronize = accelerator.synchronize
_device_index = accelerator.device_index

_library = ctypes.CDLL(str(metadata.distribution("simulated_device").locate_file(LIBRARY)))


class Counters(ctypes.Structure):
    """Mirrors `sim::Counters` in streams.h."""

    _fields_ = (("reads", ctypes.c_int64), ("waits", ctypes.c_int64), ("races", ctypes.c_int64))


class Limits(ctypes.Structure):
    """Mirrors `sim::Limits` in memory.h."""

    _fields_ = (
        ("capacity", ctypes.c_int64),
        ("fraction", ctypes.c_double),
        ("failing_allocation", ctypes.c_int64),
    )


def device_count() -> int:
    return 2


_library.sim_counters.restype = ctypes.POINTER(Counters)
_library.sim_limits.restype = ctypes.POINTER(Limits)
counters: Counters = _library.sim_counters().contents
limits: list[Limits] = [_library.sim_limits(index).contents for index in range(device_count())]


def reset() -> None:
    """Finish all work, and begin again with an empty cache, the default limits and no counts."""
    gc.collect()
    for index in range(device_count()):
        synchronize(index)
        reset_peak_memory_stats(index)
    empty_cache()
    set_device(0)
    _library.sim_reset()


def is_available() -> bool:
    return True


def is_initialized() -> bool:
    return True


def _is_in_bad_fork() -> bool:
    return False


def _index_of(device: Device) -> int:
    index = device if isinstance(device, int | None) else torch.device(device).index
    return current_device() if index is None or index < 0 else index


def device(device: Device) -> contextlib.AbstractContextManager[None]:
    return _device_index(_index_of(device))


def get_device_name(device: Device = None) -> str:
    return "Simulated device"


def get_amp_supported_dtype() -> list[torch.dtype]:
    return [torch.float16, torch.bfloat16]


def get_per_process_memory_fraction(device: Device = None) -> float:
    return limits[_index_of(device)].fraction


def set_per_process_memory_fraction(fraction: float, device: Device = None) -> None:
    limits[_index_of(device)].fraction = fraction


class Stream(torch.Stream):
    def __new__(cls, device: Device = None, priority: int = 0, **existing: int) -> "Stream":
        if existing:
            return super().__new__(cls, **existing)
        return super().__new__(cls, torch.device("sim", _index_of(device)), priority=priority)


def default_stream(device: Device = None) -> Stream:
    return Stream(stream_id=0, device_index=_index_of(device), device_type=current_stream().device_type)


@contextlib.contextmanager
def stream(stream: torch.Stream | None) -> Iterator[None]:
    # A stream is a context too, but one that cannot be entered twice at a time.
    stream = stream or current_stream()
    before = current_stream(stream.device), current_stream()
    set_stream(stream)
    try:
        yield
    finally:
        for each in before:
            set_stream(each)


def before_a_kernel(tensor: torch.Tensor, *, writes: bool) -> None:
    """Tell the simulation that code outside the dispatcher is about to use a tensor's bytes."""
    if tensor.device.type == "sim":
        _library.sim_before_a_kernel(ctypes.c_void_p(tensor._cdata), writes)


def __getattr__(name: str) -> type:
    """inductor asks a device's module for these classes. Importing it any sooner would be slow."""
    if name not in ("Scheduling", "PythonWrapperCodegen", "CppWrapperCodegen", "WrapperFxCodegen"):
        raise AttributeError(f"module 'torch.sim' has no attribute {name!r}")
    from . import inductor

    return getattr(inductor, name)


default_generators: list[torch.Generator] = []


def make_the_generators() -> None:
    for index in range(device_count()):
        default_generators.append(torch.Generator(f"sim:{index}"))
        _library.sim_set_default_generator(index, ctypes.c_void_p(default_generators[index]._cdata))


def manual_seed(seed: int) -> None:
    default_generators[current_device()].manual_seed(seed)


def manual_seed_all(seed: int) -> None:
    for generator in default_generators:
        generator.manual_seed(seed)


def get_rng_state(device: Device = None) -> torch.Tensor:
    return default_generators[_index_of(device)].get_state()


def set_rng_state(state: torch.Tensor, device: Device = None) -> None:
    default_generators[_index_of(device)].set_state(state)
