"""Find the modules that hold the blocks, and remember what trials have shown of each."""

import contextlib
import functools
import math
import weakref
from collections.abc import Callable, Hashable, Iterator
from typing import Any, TypeVar

import torch
from torch import nn

from .. import _compat
from .._blocks.block import class_name
from .._common.blocks import is_collection
from .._common.joining import Mixin, join, leave
from .._policy import Policy
from .._policy.operators import shapes_of
from .measuring import RowMemory, measure_a_row, measure_its_peak
from .probe import Split, check_the_modules, probe
from .replay import GroupedCall, Groups
from .rows import ONE_ROW, Dims, Unsplittable, count_rows, guess_the_dims
from .states import Autocasts, RandomStates
from .trees import Tree
from .trials import HolderCall

_Result = TypeVar("_Result")
_MOST_KINDS = 64
_LONGER = 1.1  # A row that is at most so much longer than a measured one is not measured itself.
_SHORTER = 0.5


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
        self._stacks = stacks
        self._findings: dict[Hashable, Split | str] = {}
        self._rows: dict[Hashable, list[tuple[tuple[tuple[int, ...], ...], Any]]] = {}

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

    def examine(
        self, forward: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> "Splitter":
        module = self.module
        assert module is not None
        # docs/architecture.md describes this attribute, by which unpad_model follows the groups.
        followers = [vars(each()).get("_leantrain_in_groups") for each in self._outer if each() is not None]
        arounds = [follower() for follower in followers if follower is not None]

        @contextlib.contextmanager
        def around(rows: range, total: int) -> Iterator[None]:
            with contextlib.ExitStack() as contexts:
                for each in arounds:
                    contexts.enter_context(each(rows, total))
                yield

        return Splitter(
            self, HolderCall(module, self.blocks(), forward, Tree((args, kwargs)), around), args, kwargs
        )


class Splitter:
    """Answers questions about one call of a holder, by trials that are run once for each kind of call.

    Each answer is None if the call cannot run in groups, and the holder's `refusal` then says why.
    """

    def __init__(
        self, holder: Holder, call: HolderCall, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> None:
        self.call = call
        self._holder = holder
        self._args = args
        self._kwargs = kwargs
        self._guesses: list[Dims] = []
        self._kind: Hashable = None
        holder.refusal = None
        try:
            self._guesses = guess_the_dims(call.module, call.arguments)
            check_the_modules(call.module)
            # A model that takes images beside its text may have one for each row by chance.
            if holder._stacks > 1 and len({tensor.shape[1:2] for tensor in call.arguments.tensors}) > 1:
                raise Unsplittable("has several kinds of input, for several stacks of blocks")
        except Unsplittable as reason:
            holder.refusal = str(reason)
        else:
            self._kind = self._describe()
            if isinstance(finding := holder._findings.get(self._kind), str):
                holder.refusal = finding

    @property
    def dims(self) -> Dims | None:
        """These are a guess until `split` has been called."""
        if self._holder.refusal is not None:
            return None
        finding = self._holder._findings.get(self._kind)
        return finding.inputs if isinstance(finding, Split) else self._guesses[0]

    @property
    def rows(self) -> int:
        return 1 if self.dims is None else count_rows(self.call.arguments.tensors, self.dims)

    def memory_of_a_row(self) -> RowMemory | None:
        found, factor = self._measured(None, measure_a_row)
        return found and found.scaled(factor)

    def peak_of_a_row(self, policy: Policy) -> float:
        found, factor = self._measured(policy, functools.partial(measure_its_peak, policy=policy))
        return math.inf if found is None else factor * found

    def split(self) -> Split | None:
        findings = self._holder._findings
        is_due = self.dims is not None and self._kind not in findings
        if is_due and (found := self._by_the_first_guess_that_works(probe)) is not None:
            findings[self._kind] = found
        finding = findings.get(self._kind)
        return finding if isinstance(finding, Split) else None

    def _measured(
        self, key: Hashable, measure: Callable[[HolderCall, Dims], _Result]
    ) -> tuple[_Result | None, float]:
        """Return a measurement of a row like this one, and by how much it is to be multiplied."""
        if (dims := self.dims) is None:
            return None, 1
        shapes = shapes_of(self.call.inputs_for(dims, range(1)))
        known = self._holder._rows.setdefault((self._kind, key), [])
        scaled = [(found, _growth(shapes, measured)) for measured, found in known]
        if near := [pair for pair in scaled if _SHORTER <= pair[1] <= _LONGER**2]:
            return min(near, key=lambda pair: abs(pair[1] - 1))
        if (found := self._by_the_first_guess_that_works(measure)) is not None:
            known.append((shapes, found))
        return found, 1

    def run(
        self, groups: Groups, count: int | None = None, around_a_group: Any = contextlib.nullcontext
    ) -> Any:
        """Run the call in `count` groups, which by default are as few as `groups` allows."""
        split = self.split()
        count = count or groups.count_for(self.rows)
        grouped = GroupedCall(self.call, split, groups, count, around_a_group)
        random = RandomStates(self.call.devices)
        try:
            return grouped.run(self.call, [*self._args, *self._kwargs.values()])
        except Exception as error:
            # The other ranks would not run it again, and the whole batch would need even more memory.
            is_full = isinstance(error, torch.OutOfMemoryError) or hasattr(error, "smallest")
            if is_full or _compat.fsdp_units_in(self.call.module):
                raise
            reason = (
                str(error) if isinstance(error, Unsplittable) else f"fails in groups, with {error!r:.120}"
            )
        random.restore()
        outputs = self.call.forward(*self._args, **self._kwargs)
        self._refuse(reason)  # Only now is it clear that the groups were to blame.
        return outputs

    def _by_the_first_guess_that_works(self, trial: Callable[[HolderCall, Dims], _Result]) -> _Result | None:
        reasons = []
        for dims in dict.fromkeys([self.dims, *self._guesses]):
            try:
                return trial(self.call, dims or ())
            except Unsplittable as reason:
                reasons.append(str(reason))
        self._refuse(reasons[0])
        return None

    def _refuse(self, reason: str) -> None:
        self._holder.refusal = self._holder._findings[self._kind] = reason

    def _describe(self) -> Hashable:
        """Return all that a finding may depend on."""
        holder = self._holder
        if len(holder._findings) + len(holder._rows) > _MOST_KINDS:
            holder._findings.clear()
            holder._rows.clear()
        call = self.call
        modules = [
            (type(each).__name__, *_flags_of(each), *map(len, _compat.hook_tables(vars(each))))
            for each in call.module.modules()
        ]
        tensors = [(each.dtype, each.ndim, each.requires_grad) for each in call.arguments.tensors]
        weights = [(each.dtype, each.requires_grad) for each in call.module.parameters()]
        autocasts = Autocasts(call.devices).states
        return call.arguments.outline(), autocasts, *self._guesses, *modules, *tensors, *weights


def _flags_of(module: nn.Module) -> list[object]:
    """Return what a module may branch on. A number may follow a schedule, so only 0 stands out."""
    items = [(name, each) for name, each in vars(module).items() if name[0] != "_" or type(each) is bool]
    return [
        each if isinstance(each, str) else bool(each)
        for _, each in items
        if isinstance(each, int | float | str | None)
    ]


def _growth(shapes: tuple[tuple[int, ...], ...], measured: tuple[tuple[int, ...], ...]) -> float:
    """Bound a row's memory, as a multiple of a measured one's. It may grow with the square of a length."""
    ratios = [
        math.prod(a) / max(1, math.prod(b)) for a, b in zip(shapes, measured, strict=True) if math.prod(b) > 1
    ]
    ratio = max(ratios, default=1)
    return ratio**2 if ratio > 1 else ratio
