"""Put a model under a limit on memory, and report on it."""

import dataclasses
import os
from typing import TypeVar

import torch
import torch.distributed as dist
from torch import nn

from .. import _compat
from .._blocks.apply import Blocks, list_blocks, remove_policy
from .._blocks.block import Attachment, attach, controller_of
from .._budget.errors import check_that_it_holds
from .._budget.profile import RECOMPUTE_ALL
from .._common.blocks import repeated_blocks
from .._common.joining import join
from .._errors import BudgetError
from .._memory.persistent import NO_DEEPSPEED, weights_of
from .._memory.storages import bytes_on
from .._text import format_bytes
from .budget import BudgetSpec
from .controller import IN_ONE_GRAPH, BudgetController, LimitedModel
from .report import MemoryReport

_Model = TypeVar("_Model", bound=nn.Module)


def limit_memory(model: _Model, blocks: Blocks | None = None, budget: int | str = "auto") -> _Model:
    """Keep all tensors of this rank within `budget` for the whole run, by recomputing blocks. Works in place.

    Each batch recomputes only what it has to, with the results of plain training. Only where recomputing
    every block may not be enough does it take tiles, smaller chunks of the head, offloading or groups of
    rows. `remove_policy` undoes it, and it replaces any earlier policy or limit.

    If a GPU runs out of memory in a single process, the forward pass runs once more with the leanest
    settings, unless it has written to an input or to a large buffer. Backward cannot run again.

    - It needs a CPU, or an allocator that reports its peak: CUDA, ROCm, XPU, or MPS from torch 2.13.
    - "auto" follows other processes and `set_per_process_memory_fraction`. On a CPU it needs Linux, follows
      control groups, and is shared by the ranks of a machine.
    - On a CPU only some steps are measured. In the others, an excess over the budget is noticed from about
      256 KiB.
    - What operators allocate inside themselves is estimated. GEMM tuning and cuDNN's trials are not counted.
    - Every block is recomputed under whole-model compile or `DataParallel`, or if blocks run collectives.
    - A checkpoint of your own around a block stays in charge of that block.
    - Give models that share a step the same budget. A copy of a model has a limit of its own.
    - DeepSpeed and `torch.func` transforms are not supported.

    Args:
        model: any module.
        blocks: the modules that may be recomputed. By default they are the model's repeated layers.
        budget: bytes, a size such as "20GiB", a share of the device such as "80%", or "auto" for 90% of what
            is free. A model that spans several devices has this budget on each.

    Returns:
        The same model.

    Raises:
        BudgetError: now if the weights do not fit; before the first forward if gradients and optimizer do
            not; and after a batch's backward or evaluation if that does not. Under "auto", only if the device
            is full. In `generate`, later tokens need more than its `smallest`.
        ValueError: the model has no repeated blocks.
    """
    if isinstance(blocks, str | int):
        raise TypeError(f"The second argument is the blocks. Write limit_memory(model, budget={blocks!r}).")
    spec = BudgetSpec.parse(budget)
    modules = list_blocks(_find_blocks(model) if blocks is None else blocks)
    check_that_it_holds(model, modules)
    if any(hasattr(parameter, "ds_id") for parameter in model.parameters()):
        raise RuntimeError(NO_DEEPSPEED)
    _check_the_weights(model, spec)
    inner = _compat.unwrapped(model)
    if (earlier := controller_of(inner)) is not None:
        earlier.release()
    for block in remove_policy(modules):
        attach(block, Attachment(RECOMPUTE_ALL, planned=True))
    join(inner, LimitedModel)
    BudgetController(inner, modules, spec)
    return model


def _find_blocks(model: nn.Module) -> list[nn.Module]:
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be an nn.Module, got {type(model).__name__}.")
    if not (found := repeated_blocks(model)):
        raise ValueError(
            f"This {type(model).__name__} has no repeated blocks. Pass the modules to recompute as `blocks`."
        )
    # A checkpoint wrapper of torch's is taken over, so the block is what it holds.
    return [_compat.without_checkpoint_wrapper(_compat.unwrapped(block)) for block in found]


def _check_the_weights(model: nn.Module, spec: BudgetSpec) -> None:
    """Refuse at once what no later step can mend. With several ranks, a trainer may yet shard the weights."""
    has_ranks = os.environ.get("WORLD_SIZE", "1") != "1" or (dist.is_available() and dist.is_initialized())
    devices = {parameter.device for parameter in model.parameters()} - {torch.device("meta")}
    weights = max((bytes_on(device, weights_of(model)) for device in devices), default=0)
    if spec.size is not None and weights > spec.size and not has_ranks:
        raise BudgetError(
            f"A budget of {format_bytes(spec.size)} is too small for any batch: the weights alone take "
            f"{format_bytes(weights)} ({weights} bytes). Raise the budget.",
            weights,
        )


def memory_report(model: nn.Module) -> MemoryReport:
    """Return the `MemoryReport` of a `model` under `limit_memory`.

    Raises:
        ValueError: the model has no limit, or has not run under it.
    """
    controller = next(filter(None, map(controller_of, model.modules())), None)
    if not isinstance(controller, BudgetController):
        raise ValueError("This model has no memory limit. Call limit_memory first.")
    if not controller.devices:
        if controller.has_met_one_graph:
            return MemoryReport(
                controller.spec.size or 0, 0, {}, (), 0, recomputed_share=1.0, remark=IN_ONE_GRAPH
            )
        raise ValueError("The model has not run since limit_memory. Ask for the report after a step.")
    first, *others = (device.report() for device in controller.devices.values())
    return dataclasses.replace(first, other_devices=tuple(others))
