"""Read how much of the host's memory this process may use."""

import os
import re
from pathlib import Path

_ROOT = Path("/")


def host_memory() -> tuple[int, int]:
    """Return the bytes that this rank may still use, and may use in all, under its control groups."""
    try:
        fields = _fields(_ROOT / "proc/meminfo")
        memberships = (_ROOT / "proc/self/cgroup").read_text().splitlines()
    except OSError:
        raise ValueError("A CPU's free memory is known only on Linux. Give a size such as '20GiB'.") from None
    free = 1024 * fields["MemAvailable"]
    total = 1024 * fields["MemTotal"]
    for _, controllers, path in (line.split(":", 2) for line in memberships):
        if controllers not in _CONTROL_FILES:
            continue
        limit_file, usage_file, cache_field = _CONTROL_FILES[controllers]
        for group in (Path(path), *Path(path).parents):
            folder = _ROOT / "sys/fs/cgroup" / controllers / group.relative_to("/")
            if (folder / limit_file).exists() and (
                text := (folder / limit_file).read_text().strip()
            ) != "max":
                used = int((folder / usage_file).read_text()) - _fields(folder / "memory.stat")[cache_field]
                free = min(free, int(text) - used)
                total = min(total, int(text))
    ranks = int(os.environ.get("LOCAL_WORLD_SIZE", "1"))
    return free // ranks, total // ranks


# For versions 2 and 1 of control groups: the limit, the usage, and the part of it that the kernel can drop.
_CONTROL_FILES = {
    "": ("memory.max", "memory.current", "inactive_file"),
    "memory": ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"),
}


def _fields(path: Path) -> dict[str, int]:
    return {
        name: int(value) for name, value in re.findall(r"^(\w+):? +(\d+)", path.read_text(), re.MULTILINE)
    }
