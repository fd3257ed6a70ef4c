"""Policies, and the verdict that one gives on each operation of a call."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, get_args

from ._operators import attention_ops, gemm_ops
from ._rules import OpCall, Rule, as_rule

Level = Literal["must_save", "must_recompute", "prefer_save", "prefer_recompute"]
LEVELS: tuple[Level, ...] = get_args(Level)


class PolicyWarning(UserWarning):
    """A policy or a plan does less than it says."""


@dataclass(frozen=True, repr=False)
class Policy:
    """What backward keeps from a block's forward pass, and what it computes again.

    An operation that is *saved* never runs again, and its result is kept if backward needs it. One that is
    *recomputed* has its result dropped. Each level lists `Rule` objects, ops or predicates. A must-rule
    beats a prefer-rule; opposite rules of one strength on one operation are an error.

    Args:
        default: the level of operations that no rule selects. ``Policy()`` recomputes everything.
        strict: make the prefer levels as binding as the must levels.
        recompute_output: the next block with a policy does not keep this block's output either.
        offload: move what is kept, the block's input included, to pinned host memory until backward.
    """

    must_save: Sequence[Any] = ()
    must_recompute: Sequence[Any] = ()
    prefer_save: Sequence[Any] = ()
    prefer_recompute: Sequence[Any] = ()
    default: Level = "prefer_recompute"
    strict: bool = False
    recompute_output: bool = False
    offload: bool = False

    def __post_init__(self) -> None:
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


class Verdict(NamedTuple):
    saves: bool
    binding: bool
    reason: str


class Rulebook:
    """A policy, with its rules indexed by what they cover."""

    def __init__(self, policy: Policy) -> None:
        self.policy = policy
        self.rules = [rule for _, rule in policy.rules()]
        self.verdicts = [self._verdict(level, f"{level}: {rule}") for level, rule in policy.rules()]
        self.default = self._verdict(policy.default, f"{policy.default}: the default")
        self.reads_modules = any(rule.module or rule.where for rule in self.rules)
        self._covering: dict[tuple[str, str], list[int]] = {}

    def _verdict(self, level: Level, reason: str) -> Verdict:
        return Verdict(level.endswith("save"), level.startswith("must") or self.policy.strict, reason)

    def covering(self, op: str, module: str) -> list[int]:
        if (op, module) not in self._covering:
            self._covering[op, module] = [i for i, rule in enumerate(self.rules) if rule.covers(op, module)]
        return self._covering[op, module]


class Judge:
    """Gives verdicts on the operations of one call of a block, in their order."""

    def __init__(self, book: Rulebook) -> None:
        self.book = book
        self._seen = [0] * len(book.rules)
        self._matched: set[int] = set()

    def verdict(self, op: str, module: str, call: tuple[Any, ...] | None = None) -> Verdict:
        """`call` holds the fields of an `OpCall`."""
        matches = []
        for index in self.book.covering(op, module):
            rule = self.book.rules[index]
            if rule.where is None or (call is not None and rule.where(OpCall(*call))):
                if not rule.occurrence or self._seen[index] in rule.occurrence:
                    self._matched.add(index)
                    matches.append(self.book.verdicts[index])
                self._seen[index] += 1
        if not matches:
            return self.book.default
        first = matches[0]  # must-rules come first
        for other in matches[1:]:
            if other.saves != first.saves and other.binding == first.binding:
                raise ValueError(
                    f"Two rules disagree on {op} in {module or 'the block'}: {first.reason}, and "
                    f"{other.reason}. Narrow one of them by op, module or occurrence."
                )
        return first

    def unmatched(self) -> list[Rule]:
        return [rule for index, rule in enumerate(self.book.rules) if index not in self._matched]
