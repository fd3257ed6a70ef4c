"""Read a budget, and turn a share of the device into bytes."""

import os
import re
from pathlib import Path
from typing import NamedTuple

import torch

from .._blocks.block import warn
from .._compat import allowed_share_of
from .._text import format_bytes, parse_bytes

# The rest is for what the allocator reserves beyond the tensors, and for the libraries' workspaces.
_USABLE = 0.9
_ROOT = Path("/")


class BudgetSpec(NamedTuple):
    """Holds a budget as it was given: bytes, a share of the device, or neither for all that is free."""

    size: int | None = None
    share: float | None = None

    @classmethod
    def parse(cls, budget: int | float | str) -> "BudgetSpec":
        text = str(budget).strip().lower()
        if text == "auto":
            return cls()
        try:
            if not text.endswith("%"):
                is_a_few_bytes = re.fullmatch(r"\d{,3}\.\d+", text)  # 1.5 has lost its unit
                if (size := parse_bytes(budget)) and not is_a_few_bytes:
                    return cls(size=size)
            elif 0 < (percent := float(text[:-1])) <= 100:
                return cls(share=percent / 100)
        except ValueError:
            pass
        raise ValueError(
            "budget must be a number of bytes, a size such as '20GiB', a share of the device up to '100%', "
            f"or 'auto'; got {budget!r}."
        )

    def bytes_on(self, device: torch.device, in_tensors: int) -> int:
        """Return the bytes for all tensors, of which `in_tensors` exist already."""
        if device.type == "cuda":
            free, total = torch.cuda.mem_get_info(device)
            room = min(free + torch.cuda.memory_reserved(device), total * allowed_share_of(device))
        elif self.size is not None:
            return self.size
        else:
            ranks = int(os.environ.get("LOCAL_WORLD_SIZE", "1"))
            free, total = (size // ranks for size in _host_memory())
            room = free + in_tensors
        usable = int(_USABLE * room)
        if self.size is not None and self.size > usable:
            warn(
                f"The budget of {format_bytes(self.size)} is more than this GPU has room for, beside what "
                f"its allocator reserves. limit_memory keeps to {format_bytes(usable)}."
            )
        return min(usable, self.size or int((self.share or 1) * total))


def _host_memory() -> tuple[int, int]:
    """Return the bytes that this process may still use, and may use in all, under its control groups."""
    try:
        fields = _fields(_ROOT / "proc/meminfo")
        memberships = (_ROOT / "proc/self/cgroup").read_text().splitlines()
    except OSError:
        raise ValueError("A CPU's free memory is known only on Linux. Give a size such as '20GiB'.") from None
    free, total = 1024 * fields["MemAvailable"], 1024 * fields["MemTotal"]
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
                free, total = min(free, int(text) - used), min(total, int(text))
    return free, total


# For versions 2 and 1 of control groups: the limit, the usage, and the part of it that the kernel can drop.
_CONTROL_FILES = {
    "": ("memory.max", "memory.current", "inactive_file"),
    "memory": ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"),
}


def _fields(path: Path) -> dict[str, int]:
    return {
        name: int(value) for name, value in re.findall(r"^(\w+):? +(\d+)", path.read_text(), re.MULTILINE)
    }
