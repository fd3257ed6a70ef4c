"""Check that the machine has what inductor needs: a C++ compiler for a CPU, and Triton for a GPU."""

import importlib.util
import shutil

from ._common.device import available_accelerator
from ._compat import cpp_compiler_names, inductor_has_a_backend

_TRITON_DEVICES = {"cuda", "xpu"}


class MissingCompilerError(RuntimeError):
    """inductor cannot build kernels on this machine."""


def cpp_compiler() -> str | None:
    return next(filter(None, map(shutil.which, cpp_compiler_names())), None)


def check_toolchain(devices: set[str]) -> None:
    # With a GPU present, a model that is still on the CPU may be about to move.
    if not available_accelerator() and devices <= {"cpu"} and cpp_compiler() is None:
        raise MissingCompilerError(
            f"inductor needs a C++ compiler, and {' or '.join(cpp_compiler_names())} was not found. "
            "Install one (apt install g++, or xcode-select --install), point CXX at one, or use "
            "backend='aot_eager'."
        )
    for kind in devices - {"cpu", "meta", *_TRITON_DEVICES}:
        if not inductor_has_a_backend(kind):
            raise MissingCompilerError(
                f"inductor cannot generate code for {kind}. Use its maker's backend, or backend='aot_eager'."
            )
    if devices & _TRITON_DEVICES and importlib.util.find_spec("triton") is None:
        raise MissingCompilerError(
            "inductor needs Triton on a GPU. Install the release that belongs to this torch, or use "
            "backend='aot_eager'."
        )
