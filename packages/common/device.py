"""Reach any accelerator: its devices, streams, events and timers.

This goes through `torch.accelerator`, `torch.Stream` and `torch.Event`, and through the device's own module,
such as `torch.cuda`, where those are missing or serve another device.
"""

import functools
import time
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch

from .prediction import prediction_for

# The stream and event classes of a device's own module have no common base before torch 2.6.
Stream = Any
Event = Any


def is_accelerator(device: torch.device) -> bool:
    return device.type not in ("cpu", "meta")


def available_accelerator() -> str | None:
    """Return the type of this machine's accelerator, such as "cuda", without starting it."""
    if hasattr(torch, "accelerator"):  # This exists from torch 2.6.
        device = torch.accelerator.current_accelerator() if torch.accelerator.is_available() else None
        return None if device is None else device.type
    return next((kind for kind in ("cuda", "xpu", "mps") if module_of(kind).device_count()), None)


def has_generic_api(kind: str) -> bool:
    """Tell whether `torch.accelerator` serves this type of device."""
    # `device_index` came last of what is needed here, in torch 2.8.
    if not hasattr(getattr(torch, "accelerator", None), "device_index"):
        return False
    device = torch.accelerator.current_accelerator()
    return device is not None and device.type == kind


def module_of(kind: str) -> Any:
    return torch.get_device_module(kind)


def devices_of(kind: str) -> list[torch.device]:
    return [torch.device(kind, index) for index in range(module_of(kind).device_count())]


def name_of(device: torch.device) -> str:
    """Return an accelerator's model, or its type where torch does not tell the model."""
    return str(getattr(module_of(device.type), "get_device_name", lambda _: device.type)(device))


def shares_the_hosts_memory(device: torch.device) -> bool:
    """Tell whether an accelerator is an integrated one, for which a copy to the host frees nothing."""
    properties = getattr(module_of(device.type), "get_device_properties", lambda _: None)(device)
    return device.type == "mps" or bool(getattr(properties, "is_integrated", False))


def with_index(device: torch.device) -> torch.device:
    """Return the device that a name such as "cuda" stands for at present."""
    if device.index is not None or not is_accelerator(device):
        return device
    if has_generic_api(device.type):
        return torch.device(device.type, torch.accelerator.current_device_index())
    # MPS has one device, and so no such function.
    return torch.device(device.type, getattr(module_of(device.type), "current_device", int)())


def set_current_device(device: torch.device) -> None:
    if has_generic_api(device.type):
        torch.accelerator.set_device_index(device)
    elif is_accelerator(device):
        module_of(device.type).set_device(device)


def on_device(device: torch.device) -> AbstractContextManager[Any]:
    """Return a context in which `device` is the current one."""
    if has_generic_api(device.type):
        return torch.accelerator.device_index(device.index)
    return module_of(device.type).device(device) if has_streams(device) else nullcontext()


def synchronize(device: torch.device) -> None:
    if has_generic_api(device.type):
        torch.accelerator.synchronize(device)
    elif is_accelerator(device):
        with on_device(device):
            module_of(device.type).synchronize()


@functools.cache
def has_streams(device: torch.device) -> bool:
    """Tell whether copies between the host and this device can run beside its kernels and beside the host."""
    # MPS shares the host's memory and pins none, so its copies have to block.
    if not is_accelerator(device) or device.type == "mps":
        return False
    try:
        return bool(new_stream(device) != current_stream(device))
    except (AttributeError, RuntimeError):
        return False


def new_stream(device: torch.device) -> Stream:
    return torch.Stream(device) if has_generic_api(device.type) else module_of(device.type).Stream(device)


def current_stream(device: torch.device) -> Stream:
    api = torch.accelerator if has_generic_api(device.type) else module_of(device.type)
    return api.current_stream(device)


def on_stream(stream: Stream) -> AbstractContextManager[Any]:
    """Return a context in which work is queued on `stream`."""
    kind = stream.device.type
    context: AbstractContextManager[Any] = stream if has_generic_api(kind) else module_of(kind).stream(stream)
    return context


def record_event(stream: Stream, *, timed: bool = False) -> Event:
    kind = stream.device.type
    if has_generic_api(kind):
        event = torch.Event(stream.device, enable_timing=timed)
    else:
        event = module_of(kind).Event(enable_timing=timed)
    event.record(stream)
    return event


class Timer:
    """Times the work that is queued on a device between this object's creation and `stop`.

    On a device with streams, the host waits for that work only when `seconds` is called.
    """

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._stream = current_stream(device) if has_streams(device) else None
        self._start = self._end = self._now()

    def stop(self) -> None:
        self._end = self._now()

    def seconds(self) -> float:
        if self._stream is None:
            return float(self._end - self._start)
        self._end.synchronize()
        return float(self._start.elapsed_time(self._end) / 1000)

    def _now(self) -> Any:
        if self._stream is not None:
            return record_event(self._stream, timed=True)
        if (prediction := prediction_for(self._device)) is not None:
            return prediction.seconds
        synchronize(self._device)
        return time.perf_counter()
