"""Read a budget, and turn a share of the device into bytes."""

import re
from typing import NamedTuple

import torch

from .._blocks.block import warn
from .._common.device import is_accelerator
from .._offloading.host import host_memory
from .._text import format_bytes, parse_bytes
from .._watching.allocator import Allocator

# The rest is for what the allocator reserves beyond the tensors, and for the libraries' workspaces.
_USABLE = 0.9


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
        if is_accelerator(device):
            known = Allocator(device).room_and_total()
        elif self.size is None:
            free, total = host_memory()
            known = free + in_tensors, total
        else:
            return self.size
        if known is None:
            if self.size is None:
                raise ValueError(f"{device} does not report its free memory. Give a size such as '20GiB'.")
            return self.size
        room, total = known
        usable = int(_USABLE * room)
        if self.size is not None and self.size > usable:
            warn(
                f"The budget of {format_bytes(self.size)} is more than this device has room for, beside what "
                f"its allocator reserves. limit_memory keeps to {format_bytes(usable)}."
            )
        return min(usable, self.size or int((self.share or 1) * total))
