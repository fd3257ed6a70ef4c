"""Let a plan run its batch in groups of rows: find their size by trials, and keep to it afterwards."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

from torch import nn

from .._blocks.block import class_name, warn
from .._budget.estimate import ModelFacts
from .._budget.groups import GroupModel
from .._grouping.holder import Holder, holders_in
from .._grouping.ranks import most_of_all_ranks
from .._grouping.replay import Groups
from .._grouping.splitter import Splitter
from .._memory.objects import torch_objects


class RowGroups(NamedTuple):
    """Says that a module around the blocks runs on so many rows at a time."""

    class_name: str  # Of several with this name, the outermost is meant.
    block: int  # This is the index of one block that the module holds.
    rows: int
    sums_in_fp32: bool = False


class PlannedGroups:
    """Stands around the calls of one holder. The blocks inside it keep the policies that they have."""

    def __init__(self, groups: Groups, holder: Holder | None = None) -> None:
        self._groups = groups
        self._holder = holder

    def __reduce__(self) -> tuple[Any, ...]:
        return PlannedGroups, (self._groups,)

    def install(self) -> None:
        holder = self._find_the_holder()
        holder.join(self)
        for block in holder.blocks():
            vars(block)["_row_groups"] = self

    def release(self) -> None:
        holder = self._find_the_holder()
        holder.leave()
        for block in holder.blocks():
            vars(block).pop("_row_groups", None)

    def run_holder(
        self, module: nn.Module, forward: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        holder = self._find_the_holder()
        if module is not holder.module:  # This is a replica, as DataParallel makes.
            return forward(*args, **kwargs)
        splitter = Splitter(holder, forward, args, kwargs)
        count = (
            self._groups.count_for(splitter.rows)
            if splitter.rows > self._groups.rows and splitter.split()
            else 1
        )
        if reason := holder.why_not():
            warn(
                f"This batch cannot run in groups of rows, because {reason}. It may exceed its plan's budget."
            )
        count = most_of_all_ranks(module, count)
        whole = functools.partial(forward, *args, **kwargs)
        return splitter.run(self._groups, count, whole) if count > 1 else whole()

    def _find_the_holder(self) -> Holder:
        """A copy of a model knows no holder yet, but its modules know this object."""
        if self._holder is None:
            modules = _all_modules()
            blocks = [each for each in modules if vars(each).get("_row_groups") is self]
            holder = next((each for each in modules if vars(each).get("_row_grouper") is self), nn.Module())
            self._holder = Holder(holder, blocks, _modules_around(holder), 1)
        return self._holder


def planned_groups(entry: RowGroups, blocks: list[nn.Module]) -> PlannedGroups:
    """Find the module of which a plan speaks. A block does not know what holds it, so all are searched."""
    around = _modules_around(blocks[entry.block])
    named = [each for each in around[1:] if class_name(each) == entry.class_name and each not in blocks]
    if (module := max(named, key=lambda each: len([*each.modules()]), default=None)) is None:
        raise ValueError(
            f"This plan is for another model: no {entry.class_name} holds block {entry.block}. Plan again."
        )
    outer = [each for each in around if module in set(each.modules())]
    return PlannedGroups(Groups(entry.rows, None, entry.sums_in_fp32), Holder(module, blocks, outer, 1))


def _all_modules() -> list[nn.Module]:
    return [each for each in torch_objects() if isinstance(each, nn.Module) and "_modules" in vars(each)]


def _modules_around(inner: nn.Module) -> list[nn.Module]:
    parents: dict[int, list[nn.Module]] = {}
    for module in _all_modules():
        for child in module.children():
            parents.setdefault(id(child), []).append(module)
    found = [inner]
    for module in found:
        found += [parent for parent in parents.get(id(module), ()) if parent not in found]
    return found


class HolderSearch:
    """Stands around all holders for one step, and finds the outermost ones that can run in groups."""

    def __init__(self, model: nn.Module, blocks: list[nn.Module], facts: ModelFacts, room: int) -> None:
        self.found: dict[Holder, GroupModel] = {}
        self.why_not = ""
        self.is_random = False
        self._holders = {id(holder.module): holder for holder in holders_in(model, blocks)}
        self._facts = facts
        self._room = room

    def __enter__(self) -> "HolderSearch":
        for holder in self._holders.values():
            holder.join(self)
        return self

    def __exit__(self, *_: object) -> None:
        for holder in self._holders.values():
            holder.leave()

    def run_holder(
        self, module: nn.Module, forward: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        holder = self._holders[id(module)]
        splitter = Splitter(holder, forward, args, kwargs)
        split = splitter.split()
        row = split and splitter.memory_of_a_row()
        self.is_random |= split is not None and split.is_random
        self.why_not = holder.why_not() or self.why_not
        groups = Groups(splitter.rows)
        if row:
            model = GroupModel(row, splitter.rows, len(holder.indices), self._facts)
            groups = model.fastest(self._room / 2)
            # Of several calls, the one with the longest rows decides.
            self.found[holder] = max(model, self.found.get(holder, model), key=lambda each: each.row.flops)
        count = most_of_all_ranks(module, groups.count_for(splitter.rows))
        whole = functools.partial(forward, *args, **kwargs)
        return splitter.run(groups, count, whole) if count > 1 else whole()
