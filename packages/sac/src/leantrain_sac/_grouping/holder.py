"""Find the modules that hold the blocks, and remember what trials have shown of each."""

import contextlib
import weakref
from collections.abc import Callable, Hashable, Iterator
from typing import Any

import torch
from torch import nn

from .. import _compat
from .._blocks.block import class_name
from .._common.blocks import is_collection
from .._common.joining import Mixin, join, leave
from .probe import Split
from .rows import ONE_ROW


class GroupedRows(Mixin):
    """This mixin hands each call of a holder that trains to its `_row_grouper`: a limit, or a plan."""

    _row_grouper: Any = None

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling() or self._row_grouper is None or not torch.is_grad_enabled():
            return super().forward(*args, **kwargs)
        return self._row_grouper.run_holder(self, super().forward, args, kwargs)


def modules_around(model: nn.Module, blocks: list[nn.Module]) -> list[nn.Module]:
    """Return the blocks and the modules that hold them, from the outside in."""
    wanted = set(blocks)
    return [module for module in model.modules() if not wanted.isdisjoint(module.modules())]


def holders_in(model: nn.Module, blocks: list[nn.Module]) -> list["Holder"]:
    """Return the modules that could run in groups, from the outside in."""
    around = modules_around(model, blocks)
    modules = [
        each
        for each in around
        if each not in blocks and not is_collection(each) and _compat.unwrapped(each) is each
        if _compat.without_checkpoint_wrapper(each) is each
    ]
    holders = []
    for module in modules:
        inside = set(module.modules())
        inner = [each for each in modules if each in inside and each is not module]
        if not (inner and _has_a_head(module, inner[0], blocks)):
            outer = [each for each in around if module in set(each.modules())]
            holders.append(Holder(module, blocks, outer, len([*filter(_holds_a_stack(blocks), inside)])))
    return holders


def _has_a_head(module: nn.Module, inner: nn.Module, blocks: list[nn.Module]) -> bool:
    """Tell whether a module makes logits. They are larger than their inputs, and costly to repeat."""
    others = set(module.modules()).difference(inner.modules(), *(block.modules() for block in blocks))
    is_chunked = any(hasattr(each, "_leantrain_usual_chunk_bytes") for each in others)
    is_last = [*module.modules()].index(inner)
    later = others.intersection([*module.modules()][is_last:])
    return is_chunked or any(isinstance(e, nn.Linear) and e.out_features > e.in_features for e in later)


def _holds_a_stack(blocks: list[nn.Module]) -> Callable[[nn.Module], bool]:
    return lambda module: any(_compat.unwrapped(child) in blocks for child in module.children())


class Holder:
    """Knows one module around the blocks. It refers to modules weakly, so that `del model` frees them."""

    def __init__(
        self, module: nn.Module, blocks: list[nn.Module], outer: list[nn.Module], stacks: int
    ) -> None:
        inside = set(module.modules())
        self.indices = [index for index, block in enumerate(blocks) if block in inside]
        self.name = class_name(module)
        self.refusal: str | None = None  # This says why its latest call could not run in groups.
        self._module = weakref.ref(module)
        self._blocks = [weakref.ref(blocks[index]) for index in self.indices]
        self._outer = list(map(weakref.ref, outer))
        self.stacks = stacks
        self.findings: dict[Hashable, Split | str] = {}
        self.measured_rows: dict[Hashable, list[tuple[tuple[tuple[int, ...], ...], Any]]] = {}

    @property
    def module(self) -> nn.Module | None:
        return self._module()

    def blocks(self) -> list[nn.Module]:
        return [block for reference in self._blocks if (block := reference()) is not None]

    def why_not(self) -> str:
        """Say why its latest call could not run in groups, unless that is plain to see."""
        return "" if self.refusal in (None, ONE_ROW) else f"its {self.name} {self.refusal}"

    def join(self, grouper: object) -> None:
        if (module := self.module) is not None:
            # Python cannot change the class of a module whose first base is `ABC`. It is passed over.
            with contextlib.suppress(TypeError):
                join(module, GroupedRows)
                vars(module)["_row_grouper"] = grouper

    def leave(self) -> None:
        if (module := self.module) is not None:
            vars(module).pop("_row_grouper", None)
            leave(module, GroupedRows)

    def following_the_groups(self) -> Callable[[range, int], contextlib.AbstractContextManager[None]]:
        """Return a context for each group, in which `unpad_model` knows the group's rows."""
        # docs/architecture.md describes this attribute.
        followers = [vars(each()).get("_leantrain_in_groups") for each in self._outer if each() is not None]
        arounds = [follower() for follower in followers if follower is not None]

        @contextlib.contextmanager
        def around(rows: range, total: int) -> Iterator[None]:
            with contextlib.ExitStack() as contexts:
                for each in arounds:
                    contexts.enter_context(each(rows, total))
                yield

        return around
