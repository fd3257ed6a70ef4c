"""Carry what this process compiled to another machine.

A file is one line of JSON, then the bytes of `torch.compiler.save_cache_artifacts`.
"""

import hashlib
import json
import os
import warnings
from pathlib import Path
from typing import Any

import torch

from ._capabilities import require_capability
from ._common.atomic_write import write_atomically
from ._compiler import CompileWarning

_FORMAT = "leantrain-compile-cache"
_VERSION = 1
_MAX_HEADER_BYTES = 4096
_MAX_FILE_BYTES = 2**31
_REMEDY = "Write it again with save_compile_cache, and copy it as a binary file."


def save_compile_cache(path: str | os.PathLike[str]) -> None:
    """Write all that inductor has compiled in this process to `path`. Call it after a backward pass.

    Raises:
        RuntimeError: nothing has been compiled.
    """
    require_capability("cache_artifacts", "save_compile_cache")
    artifacts = torch.compiler.save_cache_artifacts()
    if artifacts is None:
        raise RuntimeError(
            "inductor has cached nothing in this process. Run a step first, with its caches on."
        )
    payload = artifacts[0]
    header = {
        "format": _FORMAT,
        "version": _VERSION,
        "torch": str(torch.__version__),
        "sha256": hashlib.sha256(payload).hexdigest(),
    }
    content = json.dumps(header).encode() + b"\n" + payload
    if len(content) > _MAX_FILE_BYTES:
        raise ValueError(f"The cache is over {_MAX_FILE_BYTES >> 30} GiB. Save it earlier in the run.")
    write_atomically(path, content)


def load_compile_cache(path: str | os.PathLike[str], *, trust: bool = False) -> bool:
    """Fill torch's caches from a file of `save_compile_cache`, before the first step.

    Args:
        path: that file.
        trust: must be True. The file holds compiled code, which the next steps run.

    Returns:
        False, with a `CompileWarning`, if another build of torch wrote it. The run then compiles as usual.

    Raises:
        ValueError: the file is damaged, or no such cache.
    """
    require_capability("cache_artifacts", "load_compile_cache")
    if trust is not True:
        raise ValueError(f"{path} holds compiled code. If it comes from a source you trust, pass trust=True.")
    header, payload = _read(Path(path))
    if header.get("torch") != torch.__version__:
        warnings.warn(
            f"{path} is for torch {header.get('torch')}, and this is {torch.__version__}, so the start is "
            "cold. Save a cache with this torch.",
            CompileWarning,
            stacklevel=2,
        )
        return False
    if torch.compiler.load_cache_artifacts(payload) is None:
        raise ValueError(f"torch could not read the artefacts in {path}. {_REMEDY}")
    return True


def _read(path: Path) -> tuple[dict[str, Any], bytes]:
    if path.stat().st_size > _MAX_FILE_BYTES:
        raise ValueError(f"{path} is over the limit of {_MAX_FILE_BYTES >> 30} GiB for a compile cache.")
    with path.open("rb") as file:
        try:
            header = json.loads(file.readline(_MAX_HEADER_BYTES))
        except (ValueError, RecursionError):
            header = None
        if not isinstance(header, dict) or header.get("format") != _FORMAT:
            raise ValueError(f"{path} is not a compile cache. {_REMEDY}")
        if header.get("version") != _VERSION:
            raise ValueError(
                f"{path} has format version {header.get('version')}, and this leantrain-compile reads "
                f"{_VERSION}. Upgrade it."
            )
        payload = file.read()
    if hashlib.sha256(payload).hexdigest() != header.get("sha256"):
        raise ValueError(f"{path} is cut short or damaged: its checksum differs. {_REMEDY}")
    return header, payload
