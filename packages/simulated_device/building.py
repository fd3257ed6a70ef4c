"""Build the device against the installed torch, and offer it to torch as a plug-in."""

import hashlib
import os
import subprocess
import sys
import tempfile
from collections.abc import Mapping
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path

HERE = Path(__file__).resolve().parent
LIBRARY = "libsimulated_device.so"


def with_the_device(environment: Mapping[str, str]) -> dict[str, str]:
    """Return an environment in which `import torch` loads the device, and finds no GPU."""
    paths = [str(built()), str(HERE.parent), *filter(None, [environment.get("PYTHONPATH")])]
    no_gpus = {"CUDA_VISIBLE_DEVICES": "-1", "HIP_VISIBLE_DEVICES": "-1"}
    # The library behind transformers' Hub kernels refuses a device whose name it does not know.
    return {**environment, **no_gpus, "USE_HUB_KERNELS": "0", "PYTHONPATH": os.pathsep.join(paths)}


def built() -> Path:
    """Return the folder with the library for this torch and this source."""
    torch = Path(find_spec("torch").origin).parent
    source = b"".join(file.read_bytes() for file in sorted(HERE.glob("csrc/*")))
    key = hashlib.sha256(source + f"{torch} {metadata.version('torch')}".encode()).hexdigest()[:16]
    folder = HERE / "__pycache__" / key
    if not (folder / LIBRARY).exists():
        _write_the_entry_point(folder)
        _compile(torch, folder / LIBRARY)
    return folder


def _write_the_entry_point(folder: Path) -> None:
    """torch loads every entry point of this group, which is how real plug-in devices reach it too."""
    distribution = folder / "simulated_device-0.dist-info"
    distribution.mkdir(parents=True, exist_ok=True)
    (distribution / "METADATA").write_text("Metadata-Version: 2.1\nName: simulated_device\nVersion: 0\n")
    (distribution / "entry_points.txt").write_text(
        "[torch.backends]\nsim = simulated_device.plugin:register\n"
    )


def _compile(torch: Path, library: Path) -> None:
    print("Building the simulated device, once for this torch.", file=sys.stderr)
    with tempfile.TemporaryDirectory(dir=library.parent) as scratch:
        draft = Path(scratch, LIBRARY)
        command = [os.environ.get("CXX", "c++"), HERE / "csrc/device.cpp", "-o", draft]
        command += ["-std=c++20", "-O1", "-shared", "-fPIC", f"-I{torch / 'include'}"]
        command += [f"-L{torch / 'lib'}", f"-Wl,-rpath,{torch / 'lib'}", "-lc10", "-ltorch_cpu"]
        try:
            subprocess.run(command, check=True)
        except (OSError, subprocess.CalledProcessError) as error:
            sys.exit(
                f"The simulated device could not be built: {error}\n"
                "It needs torch 2.13 or later, and a C++20 compiler as c++ or in CXX."
            )
        draft.replace(library)
