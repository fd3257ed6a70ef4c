"""Answer questions about one call of a holder by trials, and run the call in groups."""

import contextlib
import functools
import math
from collections.abc import Callable, Hashable
from typing import Any, TypeVar

import torch
from torch import nn

from .. import _compat
from .._errors import BudgetError
from .._policy import Policy
from .._policy.operators import shapes_of
from .holder import Holder
from .measuring import RowMemory, measure_a_row, measure_its_peak
from .probe import Split, check_the_modules, probe
from .replay import GroupedCall, Groups
from .rows import Dims, Unsplittable, count_rows, guess_the_dims
from .states import Autocasts, RandomStates
from .trees import Tree
from .trials import HolderCall

_Result = TypeVar("_Result")
_MOST_KINDS = 64
_LONGER = 1.1  # A row that is at most so much longer than a measured one is not measured itself.
_SHORTER = 0.5


class Splitter:
    """Answers questions about one call of a holder, by trials that are run once for each kind of call.

    Each answer is None if the call cannot run in groups, and the holder's `refusal` then says why.
    """

    def __init__(
        self, holder: Holder, forward: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> None:
        module = holder.module
        assert module is not None
        call = HolderCall(
            module, holder.blocks(), forward, Tree((args, kwargs)), holder.following_the_groups()
        )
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
            if holder.stacks > 1 and len({tensor.shape[1:2] for tensor in call.arguments.tensors}) > 1:
                raise Unsplittable("has several kinds of input, for several stacks of blocks")
        except Unsplittable as reason:
            holder.refusal = str(reason)
        else:
            self._kind = self._describe()
            if isinstance(finding := holder.findings.get(self._kind), str):
                holder.refusal = finding

    @property
    def dims(self) -> Dims | None:
        """These are a guess until `split` has been called."""
        if self._holder.refusal is not None:
            return None
        finding = self._holder.findings.get(self._kind)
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
        findings = self._holder.findings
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
        known = self._holder.measured_rows.setdefault((self._kind, key), [])
        scaled = [(found, _growth(shapes, measured)) for measured, found in known]
        if near := [pair for pair in scaled if _SHORTER <= pair[1] <= _LONGER**2]:
            return min(near, key=lambda pair: abs(pair[1] - 1))
        if (found := self._by_the_first_guess_that_works(measure)) is not None:
            known.append((shapes, found))
        return found, 1

    def run(
        self,
        groups: Groups,
        count: int,
        whole: Callable[[], Any],
        around_a_group: Any = contextlib.nullcontext,
    ) -> Any:
        """Run the call in `count` groups. If it fails that way, return what `whole` does."""
        grouped = GroupedCall(self.call, self.split(), groups, count, around_a_group)
        random = RandomStates(self.call.devices)
        try:
            return grouped.run(self.call, [*self._args, *self._kwargs.values()])
        except Exception as error:
            # The other ranks would not run it again, and the whole batch would need even more memory.
            if isinstance(error, torch.OutOfMemoryError | BudgetError) or _compat.fsdp_units_in(
                self.call.module
            ):
                raise
            reason = (
                str(error) if isinstance(error, Unsplittable) else f"fails in groups, with {error!r:.120}"
            )
        random.restore()
        outputs = whole()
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
        self._holder.refusal = self._holder.findings[self._kind] = reason

    def _describe(self) -> Hashable:
        """Return all that a finding may depend on."""
        holder = self._holder
        if len(holder.findings) + len(holder.measured_rows) > _MOST_KINDS:
            holder.findings.clear()
            holder.measured_rows.clear()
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
