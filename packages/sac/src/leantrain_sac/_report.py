"""What was saved and what recomputed, and why."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from ._sizes import format_bytes


class Decision(NamedTuple):
    module: str
    op: str
    saved: bool
    bytes: int
    reason: str


# For each policy's key, from the last graph that was partitioned under it.
compiled_decisions: dict[str, list[Decision]] = {}


@dataclass(frozen=True)
class PolicyReport:
    """For each block that has a policy, by its position: the results that backward needed.

    Each has its ``module`` and ``op``, whether it was ``saved``, its ``bytes``, and the ``reason``.
    """

    blocks: dict[int, list[Decision]]

    def __str__(self) -> str:
        alike: dict[tuple[Decision, ...], list[str]] = {}
        for index, decisions in self.blocks.items():
            alike.setdefault(tuple(decisions), []).append(str(index))
        sections = []
        for rows, indices in alike.items():
            saved, recomputed = (
                format_bytes(sum(d.bytes for d in rows if d.saved == s)) for s in (True, False)
            )
            cells = [
                (d.module, d.op, "saved" if d.saved else "recomputed", format_bytes(d.bytes), d.reason)
                for d in rows
            ]
            sections.append(
                f"Block {', '.join(indices)}: saves {saved} beside its input, and recomputes {recomputed}\n"
                + format_table(("module", "op", "result", "size", "decided by"), cells)
            )
        return "\n\n".join(sections)


def format_table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(header, *rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in (header, *rows))
