"""Put a model under a limit on memory, and report on it."""

import os
from types import NoneType
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import nn

from .. import _compat
from .._blocks.apply import Blocks, list_blocks, remove_policy
from .._blocks.block import Attachment, PolicyBlock, attach, governor_of, warn
from .._common.joining import Mixin, join, leave
from .._planning.planner import BudgetError
from .._text import format_bytes
from .._watching.ledger import Ledger
from .._watching.residents import NO_DEEPSPEED
from .budget import BudgetSpec
from .forecast import RECOMPUTE_ALL
from .limit import Limit
from .report import MemoryReport
from .takeover import give_back, modules_around

_Model = TypeVar("_Model", bound=nn.Module)


class LimitedModel(Mixin):
    """This mixin makes each call of a model one pass of its limit."""

    _governor: "Governor | None" = None
    _terms: tuple[list[nn.Module], BudgetSpec] | None = None

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if self._governor is None or isinstance(self, PolicyBlock):
            return super().forward(*args, **kwargs)
        if torch.compiler.is_compiling():
            _warn_of_one_graph()
            return super().forward(*args, **kwargs)
        return self._governor.run_model(self, super().forward, args, kwargs)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if self._governor is None and self._terms is not None:
            Governor(self, *self._terms)


@_compat.at_trace_time
def _warn_of_one_graph() -> bool:
    warn(
        "The whole model is compiled, so limit_memory recomputes every block and cannot check the budget. "
        "Compile the blocks one by one instead, as leantrain_compile.compile_model does."
    )
    return True


class Governor(Limit):
    """This limit stands on the model and each block. A copy of the model makes a new one from its terms."""

    def __init__(self, model: nn.Module, blocks: list[nn.Module], budget: BudgetSpec) -> None:
        super().__init__(model, blocks, budget)
        vars(model)["_terms"] = blocks, budget
        for module in (model, *blocks):
            vars(module)["_governor"] = self

    def __reduce__(self) -> tuple[Any, ...]:
        return NoneType, ()

    def release(self) -> None:
        model, blocks = self.model(), self.blocks()
        self.stop()
        give_back(modules_around(model, blocks))
        vars(model).pop("_terms", None)
        for module in (model, *blocks):
            vars(module).pop("_governor", None)
        leave(model, LimitedModel)
        for block in blocks:
            attach(block, None)


def limit_memory(model: _Model, blocks: Blocks, budget: int | str = "auto") -> _Model:
    """Keep all tensors of this rank within `budget` for the whole run, by recomputing blocks. Works in place.

    Each batch recomputes only what it has to. A run that cannot fit raises `BudgetError`, and a step that
    went over warns. `remove_policy` undoes it, and a second call replaces the first.

    Args:
        blocks: the modules that may be recomputed, such as ``model.model.layers``.
        budget: bytes, a size such as "20GiB", a share of the device such as "80%", or "auto": what is free.
    """
    spec, modules = BudgetSpec.parse(budget), list_blocks(blocks)
    if not isinstance(model, nn.Module) or not set(modules) <= set(model.modules()):
        raise ValueError("model must be the module that contains all of the blocks.")
    if any(hasattr(parameter, "ds_id") for parameter in model.parameters()):
        raise RuntimeError(NO_DEEPSPEED)
    _check_the_weights(model, spec)
    inner = _compat.unwrapped(model)
    if (earlier := governor_of(inner)) is not None:
        earlier.release()
    for block in remove_policy(modules):
        attach(block, Attachment(RECOMPUTE_ALL, planned=True))
    join(inner, LimitedModel)
    Governor(inner, modules, spec)
    return model


def _check_the_weights(model: nn.Module, spec: BudgetSpec) -> None:
    """Refuse at once what no later step can mend. With several ranks, a trainer may yet shard the weights."""
    has_ranks = os.environ.get("WORLD_SIZE", "1") != "1" or (dist.is_available() and dist.is_initialized())
    devices = {parameter.device for parameter in model.parameters()} - {torch.device("meta")}
    weights = max((Ledger(device).bytes_of(model.parameters()) for device in devices), default=0)
    if spec.size is not None and weights > spec.size and not has_ranks:
        raise BudgetError(
            f"A budget of {format_bytes(spec.size)} is too small for any batch: the weights alone take "
            f"{format_bytes(weights)} ({weights} bytes). Raise the budget, or quantise or shard the model.",
            weights,
        )


def memory_report(model: nn.Module) -> MemoryReport:
    """Return the budget of `limit_memory`, the peak, and what was recomputed for which shapes."""
    governor = next(filter(None, map(governor_of, model.modules())), None)
    if not isinstance(governor, Governor):
        raise ValueError("This model has no limit. Call limit_memory first.")
    if governor.run is None:
        raise ValueError("The model has not run under its limit yet. Ask for the report after a step.")
    governor.run.steps.settle()
    if (gauge := governor.run.account.residents.gauge).is_exact:
        governor.run.steps.lookout.check_the_peak(gauge.read())
    return governor.run.account.report()
