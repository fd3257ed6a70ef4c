"""Say what backward saves and what it recomputes.

A *rule* selects operations of a block. A *policy* gives each rule a level, such as must-save. A *verdict* is
what a policy says of one operation.

`Policy` stands here, and `Rule` in `_rules.py`, because `torch.load(weights_only=True)` knows a stored class
only by the name of its module.
"""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal, get_args

from .._compat import attention_ops, gemm_ops
from .._rules import Rule, as_rule

Level = Literal["must_save", "must_recompute", "prefer_save", "prefer_recompute"]
LEVELS: tuple[Level, ...] = get_args(Level)


class PolicyWarning(UserWarning):
    """A policy or a plan does less than it says."""


@dataclass(frozen=True, repr=False)
class Policy:
    """Says what backward keeps from a block's forward pass, and what it computes again.

    An operation that is *saved* never runs again, and its result is kept if backward needs it. One that is
    *recomputed* has its result dropped. Each level lists `Rule` objects, ops or predicates. A must-rule beats
    a prefer-rule; opposite rules of one strength on one operation are an error. In eager mode both strengths
    are obeyed. Under compile, a prefer-rule gives way where the opposite halves the memory.

    Some results are saved under any policy: indices that are made from real numbers, as in routing;
    collectives; cuDNN's and MIOpen's RNNs; what is written through a raw pointer; and compiled random numbers
    on MPS or a plug-in device. So are custom operators, except those of torch, torchvision, transformers,
    bitsandbytes and flash-attention. Naming one in a rule to recompute is your word that it has no hidden
    effect. A write through ``.data`` to a weight or an input, between its block and backward, goes unseen.

    Args:
        default: the level of operations that no rule selects. ``Policy()`` recomputes everything.
        strict: make the prefer levels as binding as the must levels.
        recompute_output: the next block with a policy does not keep this block's output either. A compiled
            block keeps it, with a warning, if it has hooks, changes its input or its state, or gets a cache.
        offload: move what is kept, from 1 MiB, to pinned host memory until backward. That stops when a tenth
            of the host's memory is left.
        tiles: run MLPs, norms, experts, eager attention and scans on so many tiles of the tokens. Weights'
            gradients are summed in fp32, and arrive once. Rules and the compiler see one operator,
            ``leantrain_sac.tiled``. An expert in a `ModuleList` that has no tokens gets zeros for a gradient,
            and not None.
    """

    must_save: Sequence[Any] = ()
    must_recompute: Sequence[Any] = ()
    prefer_save: Sequence[Any] = ()
    prefer_recompute: Sequence[Any] = ()
    default: Level = "prefer_recompute"
    strict: bool = False
    recompute_output: bool = False
    offload: bool = False
    tiles: int = dataclasses.field(default=0, kw_only=True)

    def __post_init__(self) -> None:
        if type(self.tiles) is not int or self.tiles < 0:
            raise ValueError(f"tiles must be a whole number from 0, such as 16; got {self.tiles!r}.")
        if self.default not in LEVELS:
            raise ValueError(f"default must be one of {', '.join(LEVELS)}; got {self.default!r}.")
        seen: dict[Rule, Level] = {}
        for level in LEVELS:
            given = getattr(self, level)
            selectors = given if isinstance(given, list | tuple | set | frozenset) else [given]
            rules = tuple(dict.fromkeys(map(as_rule, selectors)))
            object.__setattr__(self, level, rules)
            for rule in rules:
                if seen.setdefault(rule, level) != level:
                    raise ValueError(f"{rule} is in both {seen[rule]} and {level}. Keep one of them.")

    @classmethod
    def save_gemms(cls) -> "Policy":
        """Save matrix products and convolutions, and recompute the rest."""
        return cls(must_save=[Rule(gemm_ops())])

    @classmethod
    def save_attention(cls) -> "Policy":
        """Save fused attention, and recompute the rest."""
        return cls(must_save=[Rule(attention_ops())])

    def rules(self) -> list[tuple[Level, Rule]]:
        return [(level, rule) for level in LEVELS for rule in getattr(self, level)]

    def __repr__(self) -> str:
        values = {f.name: v for f in dataclasses.fields(self) if (v := getattr(self, f.name)) != f.default}
        return f"Policy({', '.join(f'{k}={list(v) if k in LEVELS else v!r}' for k, v in values.items())})"
