"""Describe the device that this process runs on: as the machine of a result, and by its cache."""

import functools
import platform
import re
from importlib import metadata
from pathlib import Path

import torch

from .._candidates import openblas, vendor
from .._common.device import is_accelerator, module_of, name_of, on_device
from .._formats.machine import Machine
from .._settings import MIB

_ASSUMED_CACHE = 32 * MIB


def machine_of(device: torch.device) -> Machine:
    return Machine(*_described(device), torch.get_num_threads() if device.type == "cpu" else 0)


@functools.cache
def _described(device: torch.device) -> tuple[str, str]:
    if device.type == "cpu":
        name = f"{_processor()} {torch.backends.cpu.get_cpu_capability()}"
        versions = {"openblas": openblas.version()}
    else:
        name = name_of(device)
        versions = {}
    if device.type == "cuda":
        triton = next((found.version for found in metadata.distributions(name="triton")), None)
        versions = {"cuda": torch.version.cuda, "hip": torch.version.hip, "triton": triton}
        with on_device(device):
            checked = vendor.validators()
        versions |= {key: "".join(value.split()) for key, value in checked.items() if key != "PT_VERSION"}
    libraries = [f"{key}={value}" for key, value in {"torch": torch.__version__, **versions}.items() if value]
    return " ".join((device.type, *name.split())), " ".join(libraries)


def _processor() -> str:
    cpuinfo = Path("/proc/cpuinfo")
    model = re.search(r"^model name\s*:(.*)", cpuinfo.read_text() if cpuinfo.exists() else "", re.MULTILINE)
    return model[1] if model else platform.processor() or platform.machine()


@functools.cache
def cache_bytes(device: torch.device) -> int:
    """Return the size of the device's last-level cache."""
    if is_accelerator(device):
        properties = getattr(module_of(device.type), "get_device_properties", lambda _: None)(device)
        return int(getattr(properties, "L2_cache_size", _ASSUMED_CACHE))
    sizes = [file.read_text().strip() for file in Path("/sys/devices/system/cpu/cpu0/cache").glob("*/size")]
    return max((1024 * int(size[:-1]) for size in sizes if size.endswith("K")), default=_ASSUMED_CACHE)
