"""Give a policy's *verdict* on each operation: whether it is saved, whether that binds, and why."""

from typing import Any, NamedTuple

from .._rules import OpCall, Rule
from . import Level, Policy


class Verdict(NamedTuple):
    saves: bool
    binding: bool
    reason: str
    vouches: bool = False  # The rule names the operator, and so gives the user's word that it may run again.


class IndexedPolicy:
    """Holds a policy's rules with their verdicts, indexed by the operations that they cover."""

    def __init__(self, policy: Policy) -> None:
        self.policy = policy
        self.rules = [rule for _, rule in policy.rules()]
        self.verdicts = [
            self._verdict(level, f"{level}: {rule}", bool(rule.op)) for level, rule in policy.rules()
        ]
        self.default = self._verdict(policy.default, f"{policy.default}: the default")
        self.reads_modules = any(rule.module or rule.where for rule in self.rules)
        self._covering: dict[tuple[str, str], list[int]] = {}

    def _verdict(self, level: Level, reason: str, names_ops: bool = False) -> Verdict:
        saves = level.endswith("save")
        binding = level.startswith("must") or self.policy.strict
        return Verdict(saves, binding, reason, names_ops and not saves)

    def covering(self, op: str, module: str) -> list[int]:
        found = self._covering.get((op, module))
        if found is None:
            found = self._covering[op, module] = [i for i, r in enumerate(self.rules) if r.covers(op, module)]
        return found


class RuleMatcher:
    """Gives verdicts on the operations of one call of a block, in their order."""

    def __init__(self, indexed: IndexedPolicy) -> None:
        self.indexed = indexed
        self._seen = [0] * len(indexed.rules)
        self._matched: set[int] = set()

    def verdict(self, op: str, module: str, call: tuple[Any, ...] | None = None) -> Verdict:
        """Return the verdict on the next operation. `call` holds the fields of an `OpCall`."""
        if not self.indexed.rules:
            return self.indexed.default
        matches = []
        for index in self.indexed.covering(op, module):
            rule = self.indexed.rules[index]
            if rule.where is None or (call is not None and rule.where(OpCall(*call))):
                if not rule.occurrence or self._seen[index] in rule.occurrence:
                    self._matched.add(index)
                    matches.append(self.indexed.verdicts[index])
                self._seen[index] += 1
        if not matches:
            return self.indexed.default
        first = matches[0]  # Must-rules come first.
        for other in matches[1:]:
            if other.saves != first.saves and other.binding == first.binding:
                raise ValueError(
                    f"Two rules disagree on {op} in {module or 'the block'}: {first.reason}, and "
                    f"{other.reason}. Narrow one of them by op, module or occurrence."
                )
        return first

    def unmatched(self) -> list[Rule]:
        return [rule for index, rule in enumerate(self.indexed.rules) if index not in self._matched]
