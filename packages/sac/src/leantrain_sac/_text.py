"""Read and write sizes in bytes, and lay out tables."""

import math
import re
from collections.abc import Sequence

_UNITS = {"": 1} | {
    prefix + suffix: base**power
    for power, prefix in enumerate("kmgt", 1)
    for suffix, base in (("b", 1000), ("ib", 1024))
}


def parse_bytes(size: float | str) -> int:
    match = re.fullmatch(r"\s*(\d+\.?\d*)\s*([kmgt]i?b)?b?\s*", str(size).lower())
    if match is None or (not match[2] and 0 < float(match[1]) <= 1):
        raise ValueError(
            f"budget must be a number of bytes, or a size such as '6GiB' or '500 MB'; got {size!r}."
        )
    return int(float(match[1]) * _UNITS[match[2] or ""])


def format_bytes(size: int) -> str:
    for unit, power in (("GiB", 30), ("MiB", 20), ("KiB", 10)):
        if abs(size) >= 2**power:
            return f"{size / 2**power:.{2 if abs(size) < 10 * 2**power else 1}f} {unit}"
    return f"{size} B"


def format_least(size: int) -> str:
    """Write a least budget, rounded up so that either figure can be passed back."""
    return f"{math.ceil(size / 2**20 * 100) / 100:.2f} MiB ({size} bytes)"


def format_table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(header, *rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in (header, *rows))
