"""What compilation did."""

from dataclasses import dataclass
from typing import NamedTuple


class Event(NamedTuple):
    """A graph break or a recompile."""

    block: str
    cause: str
    remedy: str
    location: str | None  # file:line, where Dynamo gives one
    detail: str  # in Dynamo's own words

    def __str__(self) -> str:
        return f"{self.block}{f' at {self.location}' if self.location else ''}: {self.cause}. {self.remedy}"


@dataclass
class BlockRuns:
    compiled: int = 0
    eager: int = 0
    eager_reason: str | None = None


@dataclass(frozen=True)
class CompileReport:
    """The result of `compile_report`. Print it."""

    graphs: int
    compile_seconds: float  # of the calls that compiled; most backward graphs compile later
    blocks: dict[str, BlockRuns]
    graph_breaks: list[Event]
    recompiles: list[Event]

    @property
    def compiled_blocks(self) -> list[str]:
        """The blocks that have run a graph."""
        return [name for name, runs in self.blocks.items() if runs.compiled]

    @property
    def eager_blocks(self) -> list[str]:
        """The blocks that have run without one."""
        return [name for name, runs in self.blocks.items() if runs.eager]

    def __str__(self) -> str:
        lines = [
            f"{len(self.compiled_blocks)} of {len(self.blocks)} blocks ran compiled, in {self.graphs} "
            f"graph{'s' * (self.graphs != 1)} that took {self.compile_seconds:.1f} s"
        ]
        groups: dict[str, list[str]] = {}
        for name, runs in self.blocks.items():
            if runs.eager or not runs.compiled:
                heading = f"ran eagerly, because {runs.eager_reason}" if runs.eager else "never called"
                groups.setdefault(heading, []).append(name)
        for heading, names in groups.items():
            lines.append(f"  {names[0]}{f' and {len(names) - 1} more' if names[1:] else ''}: {heading}")
        lines += [f"  graph break in {event}" for event in self.graph_breaks]
        lines += [f"  recompile of {event}" for event in self.recompiles]
        return "\n".join(lines)
