"""Hold a *plan*: a policy for each block, with the figures that justify it."""

import itertools
import os
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NamedTuple, TypeVar

from torch import nn

from .._blocks.apply import Blocks, check_module_rules, list_blocks, warn_of_other_checkpointing
from .._blocks.block import Attachment, Measured, attach, class_name, limit_chunks
from .._budget.cost_model import CostModel
from .._budget.drawing import draw_plan
from .._policy import Policy
from .._text import format_bytes, format_table
from . import plan_file
from .groups import RowGroups, planned_groups
from .peak_check import PeakCheck

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_Blocks = TypeVar("_Blocks", bound=Blocks)


class BlockPlan(NamedTuple):
    """Holds a block's policy, or None for plain autograd. What is given of the rest is checked or shown."""

    policy: Policy | None
    class_name: str | None = None
    parameters: int | None = None
    input_elements: int | None = None
    kept_bytes: int | None = None
    added_seconds: float | None = None


@dataclass(frozen=True)
class Plan:
    """`plan` returns this. Sizes are bytes above what is allocated when the step starts."""

    blocks: tuple[BlockPlan, ...]
    budget: int | None = None
    predicted_peak: int | None = None
    measured_peak: int | None = None
    _model: CostModel | None = field(default=None, compare=False, repr=False)
    _measured: tuple[Measured | None, ...] = field(default=(), compare=False, repr=False, kw_only=True)
    chunk_bytes: int | None = field(default=None, kw_only=True)  # A chunked head may take so much.
    row_groups: tuple[RowGroups, ...] = field(default=(), kw_only=True)
    # A plan from the meta device has the type of its device, and the weights' size there. A file has neither.
    predicted_for: str | None = field(default=None, compare=False, kw_only=True)
    weight_bytes: int | None = field(default=None, compare=False, kw_only=True)

    def apply(self, blocks: _Blocks) -> _Blocks:
        """Give each block its policy, in place. Blocks that the plan does not fit are refused, unchanged."""
        modules = list_blocks(blocks)
        if len(modules) != len(self.blocks):
            raise ValueError(
                f"This plan is for {len(self.blocks)} blocks, but got {len(modules)}. Plan again."
            )
        for index, (block, entry) in enumerate(zip(modules, self.blocks, strict=True)):
            for name, found in (("class_name", class_name(block)), ("parameters", parameter_count(block))):
                if getattr(entry, name) not in (None, found):
                    raise ValueError(
                        f"This plan is for another model: block {index} has {name} {found}, and the plan "
                        f"says {getattr(entry, name)}. Plan again."
                    )
            if entry.policy is not None:
                check_module_rules([block], entry.policy)
        groups = [planned_groups(entry, modules) for entry in self.row_groups]
        warn_of_other_checkpointing(modules)
        for block, entry, measured in itertools.zip_longest(
            modules, self.blocks, self._measured[: len(modules)]
        ):
            # A measured plan's rules may name ops that only some batches run.
            planned = self.measured_peak is not None or self.predicted_peak is not None
            attachment = None if entry.policy is None else Attachment(entry.policy, planned=planned)
            is_checked = block is modules[0] and planned and self.budget is not None
            attach(
                block,
                attachment,
                entry.input_elements,
                measured,
                PeakCheck(self.budget or 0) if is_checked else None,
            )
        limit_chunks(modules, self.chunk_bytes)
        for each in groups:
            each.install()
        return blocks

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the plan as JSON, atomically."""
        figures = {name: getattr(self, name) for name in plan_file.FIGURES}
        blocks = [entry._asdict() for entry in self.blocks]
        plan_file.write(path, blocks, figures | {"row_groups": self.row_groups}, self._measured)

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> "Plan":
        """Read what `save`, a person or another tuner wrote."""
        blocks, figures, measured = plan_file.read(path)
        return cls(tuple(BlockPlan(**entry) for entry in blocks), **figures, _measured=measured)

    def draw(self, path: str | os.PathLike[str] | None = None) -> "Figure":
        """Return a matplotlib figure of the memory-time frontier and the step's memory.

        It is also saved if `path` is given.
        """
        if self.row_groups:
            raise ValueError(
                "A plan with groups of rows has no profile of its whole batch to draw. Print it."
            )
        if self._model is None or self.budget is None or self.predicted_peak is None:
            raise ValueError("A plan from a file has no profile to draw. Draw the plan that plan() returned.")
        settings = self._model.for_each_call((*(entry.policy for entry in self.blocks), self.chunk_bytes))
        return draw_plan(self._model, settings, self.budget, self.predicted_peak, path)

    def __str__(self) -> str:
        names = plan_file.policy_names([entry.policy for entry in self.blocks])
        rows = [
            (
                str(index),
                entry.class_name or "",
                "none" if entry.policy is None else names[entry.policy],
                "" if entry.kept_bytes is None else format_bytes(entry.kept_bytes),
                "" if entry.added_seconds is None else f"{1000 * entry.added_seconds:.1f} ms",
            )
            for index, entry in enumerate(self.blocks)
        ]
        sizes = {name.replace("_", " "): getattr(self, name) for name in plan_file.FIGURES}
        weights = format_bytes(self.weight_bytes or 0)
        lines = [
            self.predicted_for
            and f"This is a prediction for {self.predicted_for}, beside {weights} of weights.",
            ", ".join(f"{name} {format_bytes(size)}" for name, size in sizes.items() if size is not None),
            *(
                f"{each.class_name} runs on {each.rows} rows at a time, and again in backward."
                for each in self.row_groups
            ),
            format_table(("block", "class", "policy", "keeps", "adds"), rows),
            *(f"{name}: {policy}" for policy, name in names.items()),
        ]
        return "\n".join(filter(None, lines))


def parameter_count(block: nn.Module) -> int:
    return sum(parameter.numel() for parameter in block.parameters())
