"""The device that the tests run on: a GPU, the simulated device, or else the CPU."""

import contextlib
import gc

import pytest
import torch

_accelerator = getattr(torch, "accelerator", None)
if _accelerator is not None and _accelerator.is_available():
    DEVICE = torch.device(_accelerator.current_accelerator().type)
else:
    DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")

IS_SIMULATED = DEVICE.type == "sim"
ON_GPU = DEVICE.type not in ("cpu", "sim")
# This is `torch.cuda`, or what takes its place.
module = torch.get_device_module(DEVICE.type)
needs_cuda = pytest.mark.skipif(DEVICE.type != "cuda", reason="needs CUDA or ROCm")


@contextlib.contextmanager
def allocator_capped_at(size):
    """The allocator may reserve so many more bytes than it does now."""
    gc.collect()
    module.empty_cache()
    module.set_per_process_memory_fraction((module.memory_reserved() + size) / module.mem_get_info()[1])
    try:
        yield
    finally:
        module.set_per_process_memory_fraction(1.0)
