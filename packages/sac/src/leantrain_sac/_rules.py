"""Define a *rule*, which selects operations of a block by operator, module, predicate or position."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from difflib import get_close_matches
from fnmatch import fnmatchcase
from typing import Any, NamedTuple

import torch

from ._compat import OpOverload, OpOverloadPacket, registered_op_names


class OpCall(NamedTuple):
    """A predicate sees this. Under compile the tensors have no values, so read only shapes and dtypes."""

    op: OpOverload
    module: str  # This is the innermost module's path in the block, or "" for the block itself.
    args: tuple[Any, ...]
    kwargs: dict[str, Any]


@dataclass(frozen=True, init=False, repr=False)
class Rule:
    """Selects the operations that meet all of the given conditions.

    Rules see neither views nor composite ops: ``aten.linear`` arrives as ``aten.mm`` or ``aten.addmm``.
    Dropout has other ops under compile, so select it by module.

    Args:
        op: one or several of ``"aten.mm"``, ``torch.ops.aten.mm`` and ``torch.ops.aten.mm.default``.
        module: a path inside the block, with ``*`` as a wildcard. It includes that module's children.
        where: a function of an `OpCall`.
        occurrence: one or several positions, from 0, among those that meet the other conditions.
    """

    op: tuple[str, ...]
    module: str | None
    where: Callable[[OpCall], bool] | None
    occurrence: tuple[int, ...]

    def __init__(
        self,
        op: Any = (),
        *,
        module: str | None = None,
        where: Callable[[OpCall], bool] | None = None,
        occurrence: int | Sequence[int] = (),
    ) -> None:
        ops = op if isinstance(op, list | tuple | set | frozenset) else [op]
        positions: list[Any] = (
            list(occurrence) if isinstance(occurrence, list | tuple | range) else [occurrence]
        )
        if not all(type(position) is int and position >= 0 for position in positions):
            raise ValueError(f"occurrence must be whole numbers from 0, got {occurrence!r}.")
        if not isinstance(module, str | None):
            raise TypeError(f"module must be a path inside the block, such as 'mlp', got {module!r}.")
        if not (where is None or callable(where)):
            raise TypeError(f"where must be a function of an OpCall, got {where!r}.")
        if not (ops or positions or module is not None or where):
            raise ValueError("A rule needs a condition. For all operations, use the policy's default.")
        names = tuple(sorted(set(map(_checked_name, ops))))
        vars(self).update(op=names, module=module, where=where, occurrence=tuple(sorted(set(positions))))

    def covers(self, op: str, module: str) -> bool:
        """Tell whether an overload's name and a module's path meet the two conditions that concern them."""
        return (not self.op or op in self.op or packet_name(op) in self.op) and self.covers_module(module)

    def covers_module(self, path: str) -> bool:
        return not self.module or fnmatchcase(path, self.module) or fnmatchcase(path, f"{self.module}.*")

    def __repr__(self) -> str:
        parts = [repr(self.op[0] if len(self.op) == 1 else list(self.op))] if self.op else []
        if self.module is not None:
            parts.append(f"module={self.module!r}")
        if self.where is not None:
            parts.append(f"where={getattr(self.where, '__name__', self.where)}")
        if self.occurrence:
            parts.append(f"occurrence={list(self.occurrence)}")
        return f"Rule({', '.join(parts)})"


def as_rule(selector: Any) -> Rule:
    if isinstance(selector, Rule):
        return selector
    is_predicate = callable(selector) and not isinstance(selector, OpOverload | OpOverloadPacket)
    if is_predicate and (getattr(selector, "__module__", None) or "torch").split(".")[0] == "torch":
        raise TypeError(f"{selector!r} is not an op. Name one as in 'aten.mm' or torch.ops.aten.mm.")
    return Rule(where=selector) if is_predicate else Rule(selector)


def packet_name(overload: str) -> str:
    return overload.rpartition(".")[0]


def _checked_name(op: OpOverload) -> str:
    if not isinstance(op, str | OpOverload | OpOverloadPacket):
        raise TypeError(f"{op!r} is not an op. Name one as in 'aten.mm' or torch.ops.aten.mm.")
    name = str(op).removeprefix("torch.ops.").replace("::", ".")
    name = name if "." in name else f"aten.{name}"
    found: Any = torch.ops
    for part in name.split(".")[:4]:
        found = getattr(found, part, None) if part.isidentifier() else None
    if not isinstance(found, OpOverload | OpOverloadPacket):
        close = get_close_matches(name, registered_op_names(), n=1)
        advice = f"Did you mean {close[0]!r}?" if close else "Import the library that defines it first."
        raise ValueError(f"There is no op named {op!r}. {advice}")
    return str(found)
