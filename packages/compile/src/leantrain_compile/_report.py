"""Say what compilation did, with Dynamo's reasons in plain words.

An *event* is a graph break or a recompile. Its *explanation* is a cause and a remedy.
"""

import re
from dataclasses import dataclass
from typing import NamedTuple


class Event(NamedTuple):
    """Describes one graph break or recompile."""

    block: str
    cause: str
    remedy: str
    location: str | None  # This is "file:line", where Dynamo gives one.
    detail: str  # These are Dynamo's own words.

    def __str__(self) -> str:
        return f"{self.block}{f' at {self.location}' if self.location else ''}: {self.cause}. {self.remedy}"


@dataclass
class BlockRuns:
    compiled: int = 0
    eager: int = 0
    eager_reason: str | None = None


@dataclass(frozen=True)
class CompileReport:
    """`compile_report` returns this. Print it.

    Attributes:
        graphs: the forward graphs. Backward graphs may compile later.
        compile_seconds: the time of the calls that made them.
        blocks: by name, each block's compiled and eager runs, and why one was eager.
        graph_breaks: each with its ``block``, ``cause``, ``remedy``, ``location``, and Dynamo's own words in
            ``detail``.
        recompiles: likewise.
    """

    graphs: int
    compile_seconds: float  # This counts the calls that compiled. Most backward graphs compile later.
    blocks: dict[str, BlockRuns]
    graph_breaks: list[Event]
    recompiles: list[Event]

    @property
    def compiled_blocks(self) -> list[str]:
        """List the blocks that have run a graph."""
        return [name for name, runs in self.blocks.items() if runs.compiled]

    @property
    def eager_blocks(self) -> list[str]:
        """List the blocks that have run without one."""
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


class Explanation(NamedTuple):
    cause: str
    remedy: str


_ONCE = "This happens once, and needs no change."


_NAME = r"(?P<name>[A-Za-z_][^\s,]*)"


# The first pattern that matches counts.
_RECOMPILES = [
    (r"grad_mode|\.training\b", "it switched between training and evaluation", _ONCE),
    (r"[Aa]utocast", "autocast was switched or changed its dtype", "Run every step under the same autocast."),
    (
        r"GLOBAL_STATE changed: (?P<name>.*)",
        "torch's global state changed: {name}",
        "Set it before the first step.",
    ),
    (
        r"self\._policy_key",  # leantrain-sac sets this attribute.
        "its checkpointing policy changed, or differs between blocks",
        "Each policy has graphs of its own, so allow for them in max_recompiles.",
    ),
    (
        r"function\.__closure__.*\.__code__",
        "its forward was replaced, as by a first checkpointing policy, or differs between blocks",
        "Each forward has graphs of its own, so allow for them in max_recompiles.",
    ),
    (r"_hooks", "its hooks changed, or differ between blocks", "Hook the block itself, not a part of it."),
    (
        r"___check_type_id\((?P<name>self\.[^,]*),",
        "`{name}` has another class in each block, as parametrized layers have",
        "Remove the parametrization, or raise max_recompiles to the number of blocks.",
    ),
    (
        r"tensor '(?P<name>.*?)' requires_grad",
        "`{name}` began or ceased to require a gradient",
        "Freeze parameters before the first step.",
    ),
    (
        r"tensor '(?P<name>.*?)' (dtype|dispatch key set)",
        "`{name}` has another dtype or device",
        "Cast it before the call.",
    ),
    (
        r"tensor '(?P<name>.*?)' size mismatch.*(expected 1,|actual 1$)|2 <= (?P<also>.*?)\.size",
        "`{name}` has, or had, a dimension of size 1, such as a batch of one",
        _ONCE,
    ),
    (
        r"tensor '(?P<name>.*?)' (size|rank) mismatch",
        "`{name}` has another shape",
        "Leave dynamic=True, or pad to a few fixed lengths.",
    ),
    (
        r"tensor '(?P<name>.*?)' stride mismatch",
        "`{name}` has another shape or memory layout",
        "Leave dynamic=True, and pass it contiguous.",
    ),
    (
        rf"{_NAME} is None|___check_obj_id\((?P<also>[^,]*mask[^,]*),"
        r"|expected type of '(?P<third>.*?)' to be a tensor",
        "`{name}` is sometimes None and sometimes not, as a mask is with and without padding",
        _ONCE,
    ),
    (
        rf"{_NAME}\.(size|stride)\(\)",
        "the size of `{name}` left the range that the code was specialised for",
        "If this repeats, remove the branch, loop or chunking that depends on that size.",
    ),
    (
        r"(?P<name>self\.[^\s,]*)(?: == |, \d+\))",
        "the attribute `{name}` differs between blocks, or changed",
        "Keep it in a buffer as a tensor, or use it outside the block.",
    ),
    (rf"{_NAME} == ", "the Python value `{name}` changed", "Pass it as a tensor."),
]


_GRAPH_BREAKS = [
    (
        r"(cache_size|recompile)_limit",
        "it reached the limit on graphs",
        "Remove the cause of the recompiles.",
    ),
    (
        r"\.item|tolist|scalar",
        "a tensor is read into a Python value",
        "Keep it a tensor, or read it outside the block.",
    ),
    (
        r"[Dd]ata.dependent (branch|jump)|generic_jump|control flow",
        "a branch depends on a tensor's value",
        "Use torch.where or torch.cond.",
    ),
    (
        r"[Dd]ynamic shape operator|nonzero",
        "the shape of a result depends on a tensor's values",
        "Multiply by a mask instead of selecting.",
    ),
    (
        r"print|[Ll]ogg(er|ing)|warn",
        "the code prints, logs or warns",
        "Guard it with `if not torch.compiler.is_compiling()`.",
    ),
    (r"graph_break|disable", "the code asks not to be compiled here", "Leave it so if that is intended."),
    (
        r"side.effect|[Mm]utating a variable",
        "Python state is changed inside a checkpoint",
        "Change it outside the checkpointed code.",
    ),
]


def explain_recompile(guard: str) -> Explanation:
    unknown = "Run with TORCH_LOGS=recompiles for the details."
    return _look_up(_RECOMPILES, _readable(guard), "an assumption no longer holds: {}", unknown)


def explain_graph_break(reason: str) -> Explanation:
    # Later paragraphs are hints, whose words would match the wrong patterns.
    essence = " ".join(line.strip() for line in reason.strip().splitlines()[:2])
    unknown = "Move it out of the block, or run with TORCH_LOGS=graph_breaks for the details."
    return _look_up(_GRAPH_BREAKS, essence, "Dynamo cannot trace this: {}", unknown)


def _look_up(table: list[tuple[str, str, str]], text: str, cause: str, remedy: str) -> Explanation:
    for pattern, known_cause, known_remedy in table:
        if match := re.search(pattern, text):
            name = next(filter(None, match.groupdict().values()), "")
            return Explanation(known_cause.format(name=name), known_remedy)
    return Explanation(cause.format(text[:200]), remedy)


def _readable(guard: str) -> str:
    """Shorten a guard to what a user would write.

    ``1/0: L['self']._modules['attn'].layer_idx == 0 # source`` becomes ``self.attn.layer_idx == 0``.
    """
    text = re.sub(r"^\d+/\d+: ", "", guard.strip()).splitlines()[0].split("  #")[0].strip()
    text = re.sub(r"\bL\['(\w+)'\]", r"\1", text)
    text = re.sub(r"\._(?:modules|parameters|buffers)\['(\w+)'\]", r".\1", text)
    return re.sub(r"\bkwargs\['(\w+)'\]", r"\1", text)
