"""Report what was saved and what recomputed. A *decision* is that outcome for one result, with its reason."""

from dataclasses import dataclass
from typing import NamedTuple

from .._text import format_bytes, format_table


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
    """Lists, for each block that has a policy and by its position, the results that backward needed.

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
