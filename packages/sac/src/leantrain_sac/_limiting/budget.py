"""Read a budget, and turn it into the bytes that a device has for a step."""

import contextlib
import math
import re
from typing import NamedTuple

from .._blocks.block import warn
from .._memory.allocator import Allocator, Capacity
from .._memory.persistent import PersistentMemory
from .._offloading.host import host_memory
from .._text import format_bytes, parse_bytes

# The rest is for what the allocator reserves beyond the tensors, and for the libraries' workspaces.
_USABLE = 0.9
# The room comes in only so many sizes, so that a choice for one step serves the next.
_ROOM_SIZES = 512


class BudgetSpec(NamedTuple):
    """Holds a budget as it was given: bytes, a share of the device, or neither for all that is free."""

    size: int | None = None
    share: float | None = None

    @classmethod
    def parse(cls, budget: int | float | str) -> "BudgetSpec":
        text = str(budget).strip().lower()
        if text == "auto":
            return cls()
        with contextlib.suppress(ValueError):
            if not text.endswith("%"):
                has_lost_its_unit = re.fullmatch(r"\d{,3}\.\d+", text)
                if (size := parse_bytes(budget)) and not has_lost_its_unit:
                    return cls(size=size)
            elif 0 < (percent := float(text[:-1])) <= 100:
                return cls(share=percent / 100)
        raise ValueError(
            "budget must be a number of bytes, a size such as '20GiB', a share of the device up to '100%', "
            f"or 'auto'; got {budget!r}."
        )


class Budget:
    """Knows how many bytes all tensors on one device may take at present.

    A *strict* budget is one that the user has set, and a step that cannot keep it is refused. Any other is
    only our own aim, so then nothing but the device itself may end a run.
    """

    def __init__(self, spec: BudgetSpec, memory: PersistentMemory) -> None:
        self.size = 0
        self.is_strict = False
        self._spec = spec
        self._memory = memory
        self._has_warned = False
        self._unexplained = 0  # Peaks have exceeded the budget by this much, and no profile showed why.
        self._missing = 0  # The device has run out this far below the budget.

    def refresh(self) -> None:
        """Ask the device again, since other processes and vLLM take memory and give it back."""
        spec = self._spec
        is_host = not self._memory.gauge.is_exact
        capacity = None if is_host and spec.size else self._capacity()
        if capacity is None:
            if spec.size is None:
                raise ValueError(
                    f"{self._memory.device} does not report its free memory. Give a size such as '20GiB'."
                )
            self.size = spec.size
            self.is_strict = True
            return
        usable = int(_USABLE * capacity.room)
        wanted = spec.size or (math.inf if spec.share is None else int(spec.share * capacity.total))
        if spec.size and spec.size > usable and not self._has_warned:
            self._has_warned = True
            warn(
                f"The budget of {format_bytes(spec.size)} is more than this device has room for, beside what "
                f"its allocator reserves. limit_memory keeps to {format_bytes(usable)}."
            )
        size = int(min(usable, wanted)) + capacity.unmapped
        # malloc keeps what a step has freed, and the host then counts that as used.
        size = max(size, self.size) if is_host else size
        self._missing = max(0, self._missing - max(0, size - self.size))
        self.size = size
        self.is_strict = wanted <= usable

    def room(self, base: int) -> int:
        """Return the bytes that a step has above `base`."""
        room = self.size - self._unexplained - self._missing - base
        return room - room % (1 << (self.size // (2 * _ROOM_SIZES)).bit_length())

    def ceiling(self) -> float:
        """Return the level at which a batch must be stopped. A full GPU raises, but a full host kills."""
        if not self._memory.gauge.is_exact:
            with contextlib.suppress(ValueError):
                return max(self.size, host_memory()[0] + self._memory.level())
        return math.inf

    def allow_for(self, excess: int) -> None:
        self._unexplained += excess

    def forgive(self) -> None:
        """Halve that allowance now and then, since its cause may have been a single spike between steps."""
        self._unexplained //= 2

    def stay_below(self, peak: int) -> None:
        """Aim under a peak at which the device has run out, until the device reports more room."""
        room = self.size - self._missing - self._memory.counted
        left = min(room, peak - self._memory.counted) * 9 // 10
        # A short batch says little of what the device has, so one failure takes at most a third.
        self._missing += max(0, min(room - left, room // 3))

    def _capacity(self) -> Capacity | None:
        if isinstance(self._memory.gauge, Allocator):
            return self._memory.gauge.capacity()
        free, total = host_memory()
        return Capacity(free + self._memory.level(), total)
