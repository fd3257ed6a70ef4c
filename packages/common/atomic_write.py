"""Replace a file atomically."""

import glob
import os
import uuid
from contextlib import suppress
from pathlib import Path


def write_atomically(path: str | os.PathLike[str], content: bytes) -> os.stat_result:
    """Write through a draft, clear the drafts of killed writers, and return the new file's status."""
    target = Path(path).resolve()
    target.parent.mkdir(parents=True, exist_ok=True)
    while (status := _try_to_write(target, content)) is None:
        pass
    for leftover in target.parent.glob(f".{glob.escape(target.name)}.{'[0-9a-f]' * 32}"):
        with suppress(OSError):
            leftover.unlink()
    return status


def _try_to_write(target: Path, content: bytes) -> os.stat_result | None:
    """Return None if another writer has finished first, and has taken this draft for a leftover."""
    draft = target.with_name(f".{target.name}.{uuid.uuid4().hex}")
    try:
        with draft.open("xb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        with suppress(FileNotFoundError):
            if target.exists():
                draft.chmod(target.stat().st_mode)
            status = draft.stat()
            draft.replace(target)
            return status
        return None
    finally:
        draft.unlink(missing_ok=True)
