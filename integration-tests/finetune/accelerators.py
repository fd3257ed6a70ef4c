"""Choose a device, and learn what it offers. This uses torch alone, so that --stock needs nothing else."""

import contextlib
import os
from typing import Any

import torch
import torch.distributed as dist


def best_device(ranks: int) -> torch.device:
    """Return this rank's accelerator, if that reports its memory and can reach the other ranks."""
    generic = getattr(torch, "accelerator", None)  # from torch 2.6
    if generic is not None and generic.is_available():
        kind = generic.current_accelerator().type
    else:
        kind = "cuda" if torch.cuda.is_available() else "cpu"
    device = torch.device(kind, int(os.environ.get("LOCAL_RANK", 0)))
    is_usable = (ranks == 1 or backend_for(device) != "gloo") and allocator_of(device) is not None
    return device if is_usable else torch.device("cpu")


def backend_for(device: torch.device) -> str:
    return dist.Backend.default_device_backend_map.get(device.type, "gloo")


def allocator_of(device: torch.device) -> Any:
    """Return the module of torch that tells the peak of a device's allocator, or None if none does."""
    module = torch.get_device_module(device.type)
    if hasattr(module, "max_memory_allocated"):
        return module
    with contextlib.suppress(AttributeError, RuntimeError, ValueError):
        torch.accelerator.max_memory_allocated(device)  # MPS has only this, from torch 2.13.
        return None if device.type == "cpu" else torch.accelerator
    return None


def join_the_ranks(device: torch.device) -> None:
    if device.type != "cpu":
        torch.get_device_module(device.type).set_device(device)
    dist.init_process_group(backend_for(device))
