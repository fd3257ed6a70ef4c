"""Print what this installation can do, as ``python -m leantrain_compile``."""

import importlib
import platform

import torch

from ._capabilities import capabilities
from ._common.device import available_accelerator, devices_of, name_of
from ._compat import SHARES_GRAPHS_BETWEEN_MODULES
from ._toolchain import cpp_compiler


def _triton_version() -> str:
    try:
        return str(importlib.import_module("triton").__version__)
    except ImportError:
        return "not installed (needed on a GPU)"


def main() -> None:
    kind = available_accelerator()
    gpus = list(map(name_of, devices_of(kind))) if kind else []
    facts = {
        "Python": platform.python_version(),
        "torch": torch.__version__,
        "CUDA": torch.version.cuda or "no",
        "ROCm": torch.version.hip or "no",
        "GPUs": ", ".join(gpus) or "none",
        "C++ compiler": cpp_compiler() or "not found (needed on a CPU)",
        "Triton": _triton_version(),
        "compile_model": "each block" if SHARES_GRAPHS_BETWEEN_MODULES else "the whole model",
        **{name: "yes" if present else "no" for name, present in capabilities().items()},
    }
    for name, value in facts.items():
        print(f"{name:<26}{value}")


if __name__ == "__main__":
    main()
