"""List the candidates for a problem: those *built in* for its device, and those that a user *registered*."""

import functools
import re
import warnings
from collections.abc import Callable
from fnmatch import fnmatchcase

import torch

from .._common.device import available_accelerator
from .._gemm import DEFAULT, Kernel
from .._problem import Problem
from .._settings import GemmWarning, announce_change, settings
from . import cpu, vendor
from .candidate import Candidate

_GPU_NAMES = r"cublas(lt)?|rocblas|hipblaslt|tunableop|triton\..*"  # Listing them would start the GPU.


_registered: dict[str, tuple[str, Candidate]] = {}  # Each candidate stands beside its type of device.


def register_candidate(
    name: str, kernel: Kernel, *, device: str, supports: Callable[[Problem], bool] = lambda problem: True
) -> None:
    """Let `kernel` compete. Shapes that are already tuned keep their timings, and time it when next used.

    Args:
        name: stands for it in results files. Choose a new one when the kernel changes.
        kernel: takes a `Gemm`, and writes its `out`. It may call torch's own products.
        device: "cpu", "cuda" for CUDA and ROCm, or the type of this machine's accelerator, such as "xpu".
        supports: whether it takes a `Problem`.

    Raises:
        ValueError: the name is taken, or the device unknown.
    """
    if not isinstance(name, str) or not re.fullmatch(r"[A-Za-z][\w.-]{0,63}", name):
        raise ValueError(f"A candidate's name has up to 64 letters, digits, dots and dashes; got {name!r}.")
    if device not in ("cpu", "cuda", available_accelerator() or "cpu"):
        raise ValueError(f"device must be 'cpu' or 'cuda', or this machine's accelerator; got {device!r}.")
    if not callable(kernel) or not callable(supports):
        raise TypeError("kernel must be a function of a Gemm, and supports a function of a Problem.")
    on_cpu = [candidate.name for candidate in _built_in(torch.device("cpu"))]
    if name in (DEFAULT, *on_cpu, *_registered) or re.fullmatch(_GPU_NAMES, name):
        raise ValueError(f"There is a candidate named {name!r} already. Choose another name.")
    _registered[name] = device, Candidate(name, kernel, supports)
    announce_change()


def unregister_candidate(name: str) -> None:
    """Undo `register_candidate` for this `name`. To leave out a built-in kernel, use ``settings.exclude``."""
    if _registered.pop(name, None) is None:
        raise ValueError(f"No candidate named {name!r} was registered.")
    announce_change()


def has_candidates(device: torch.device) -> bool:
    return device.type in ("cpu", "cuda", *(kind for kind, _ in _registered.values()))


def candidates_for(problem: Problem, device: torch.device) -> dict[str, Candidate]:
    registered = [candidate for kind, candidate in _registered.values() if kind == device.type]
    patterns = [pattern.strip() for pattern in settings.exclude.split(",")]
    return {
        candidate.name: candidate
        for candidate in (*_built_in(device), *registered)
        if not any(fnmatchcase(candidate.name, pattern) for pattern in patterns)
        and candidate.supports(problem)
    }


@functools.cache
def _built_in(device: torch.device) -> list[Candidate]:
    if device.type == "cpu":
        return cpu.candidates()
    if device.type != "cuda":
        return []
    try:
        from . import triton_gemm

        return vendor.candidates() + triton_gemm.candidates(triton_gemm.describe(device))
    except Exception as error:  # Triton, the _kernels folder or the C compiler for its driver is missing
        message = f"Only the vendor's kernels are tuned, because Triton's cannot run: {error}"
        warnings.warn(message, GemmWarning, stacklevel=2)
        return vendor.candidates()
