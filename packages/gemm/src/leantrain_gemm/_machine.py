"""The device and the libraries that a result holds for."""

import functools
import platform
import re
from importlib import metadata
from pathlib import Path
from typing import NamedTuple

import torch

from . import _openblas
from ._settings import MIB

_ASSUMED_CACHE = 32 * MIB


class Machine(NamedTuple):
    device: str  # its type, a space, and its name
    libraries: str  # name=version, separated by spaces
    threads: int  # 0 on a GPU

    def keys(self) -> dict[str, str]:
        versions = dict(item.partition("=")[::2] for item in self.libraries.split())
        return {"device": self.device, **versions, "threads": str(self.threads)}


@functools.lru_cache(256)
def difference(stored: Machine, here: Machine) -> str | None:
    """A library that only one side has is no difference: it only adds or removes candidates."""
    theirs, ours = stored.keys(), here.keys()
    differing = [key for key in ours if theirs.get(key, ours[key]) != ours[key]]
    return "; ".join(f"{key} is {theirs[key]} there, and {ours[key]} here" for key in differing) or None


def machine_of(device: torch.device) -> Machine:
    return Machine(*_described(device), torch.get_num_threads() if device.type == "cpu" else 0)


@functools.cache
def _described(device: torch.device) -> tuple[str, str]:
    if device.type == "cpu":
        name = f"{_processor()} {torch.backends.cpu.get_cpu_capability()}"
        versions = {"openblas": _openblas.version()}
    else:
        name = torch.cuda.get_device_name(device)
        triton = next((found.version for found in metadata.distributions(name="triton")), None)
        versions = {"cuda": torch.version.cuda, "hip": torch.version.hip, "triton": triton}
    libraries = [f"{key}={value}" for key, value in {"torch": torch.__version__, **versions}.items() if value]
    return " ".join((device.type, *name.split())), " ".join(libraries)


def _processor() -> str:
    cpuinfo = Path("/proc/cpuinfo")
    model = re.search(r"^model name\s*:(.*)", cpuinfo.read_text() if cpuinfo.exists() else "", re.MULTILINE)
    return model[1] if model else platform.processor() or platform.machine()


@functools.cache
def cache_bytes(device: torch.device) -> int:
    """Of the last-level cache."""
    if device.type == "cuda":
        return int(getattr(torch.cuda.get_device_properties(device), "L2_cache_size", _ASSUMED_CACHE))
    sizes = [file.read_text().strip() for file in Path("/sys/devices/system/cpu/cpu0/cache").glob("*/size")]
    return max((1024 * int(size[:-1]) for size in sizes if size.endswith("K")), default=_ASSUMED_CACHE)
