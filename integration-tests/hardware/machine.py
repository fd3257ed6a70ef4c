"""Prints the hardware and the versions as JSON. It is a program, so that its CUDA context ends with it."""

import json
import os
import platform
import subprocess
from importlib import metadata

import torch
from torch.utils import collect_env

LIBRARIES = ("triton", "transformers", "peft", "liger-kernel", "cut-cross-entropy", "unsloth")


def version_of(library: str) -> str:
    return next((each.version for each in metadata.distributions(name=library)), "not installed")


def main() -> None:
    gpus = [torch.cuda.get_device_properties(index) for index in range(torch.cuda.device_count())]
    versions = {"torch": torch.__version__, **{library: version_of(library) for library in LIBRARIES}}
    if gpus and torch.version.hip:
        versions["ROCm"] = torch.version.hip
    elif gpus:
        versions |= {
            "CUDA": torch.version.cuda,
            "driver": collect_env.get_nvidia_driver_version(collect_env.run),
        }
    status, commit = subprocess.getstatusoutput("git describe --always --dirty")
    machine = {
        "gpus": [{"name": gpu.name, "bytes": gpu.total_memory} for gpu in gpus],
        "bf16": bool(gpus) and (bool(torch.version.hip) or gpus[0].major >= 8),
        "host": f"{os.cpu_count()} cores, {platform.system()} on {platform.machine()}",
        "versions": {
            "leantrain": "unknown" if status else commit,
            "Python": platform.python_version(),
            **versions,
        },
    }
    print(json.dumps(machine))


if __name__ == "__main__":
    main()
