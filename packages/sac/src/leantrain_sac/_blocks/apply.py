"""Give blocks a policy, and take it away."""

import functools
import inspect
from collections.abc import Iterable
from typing import TypeVar

from torch import nn

from .. import _compat
from .._common.joining import accelerate_calls_the_class
from .._policy import Policy
from .block import Attachment, attach, attachment_of, controller_of, warn

Blocks = nn.Module | Iterable[nn.Module]
_Blocks = TypeVar("_Blocks", bound=Blocks)


def apply_policy(blocks: _Blocks, policy: Policy, *, every: int = 1) -> _Blocks:
    """Make each block follow `policy`, in eager mode and under `torch.compile`. Works in place.

    A second call replaces the policy. Compile before or after. A block with a graph break, and compiled
    modules inside an eager block, run eagerly with a warning. Give a sharded model's policy to its sharded
    blocks or to parts of them. The first compiled policy puts a partitioner in front of torch's for the
    process, which passes other graphs on. torch's caution about in-place operations does not apply to it.

    Args:
        blocks: a list of modules, a `ModuleList`, `ModuleDict` or `Sequential`, or one module.
        policy: what they save and recompute.
        every: only the first of each so many blocks gets the policy, and the others get none.

    Returns:
        The same blocks.

    Raises:
        ValueError: a rule names no module of the blocks, or the blocks are under `limit_memory`.
    """
    if not isinstance(policy, Policy):
        raise TypeError(f"policy must be a Policy, got {type(policy).__name__}.")
    if type(every) is not int or every < 1:
        raise ValueError(f"every must be a whole number from 1, got {every!r}.")
    modules = list_blocks(blocks)
    check_module_rules(modules[::every], policy)
    warn_of_other_checkpointing(modules)
    for index, block in enumerate(modules):
        attach(block, None if index % every else Attachment(policy))
    return blocks


def remove_policy(blocks: _Blocks) -> _Blocks:
    """Undo `apply_policy`, `Plan.apply` or `limit_memory`, and return the blocks.

    Args:
        blocks: as for `apply_policy`. To undo `limit_memory`, the model will do.
    """
    if isinstance(blocks, nn.Module):
        limits = dict.fromkeys(filter(None, map(controller_of, blocks.modules())))
        for limit in limits:
            limit.release()
        if limits and not isinstance(blocks, nn.ModuleList | nn.ModuleDict):
            return blocks
    for block in list_blocks(blocks):
        if (controller := controller_of(block)) is not None:
            controller.release()
        attach(block, None)
    return blocks


def list_blocks(blocks: Blocks) -> list[nn.Module]:
    if isinstance(blocks, nn.ModuleDict | dict):
        blocks = blocks.values()
    elif isinstance(blocks, nn.Module) and not isinstance(blocks, nn.ModuleList | nn.Sequential):
        blocks = [blocks]
    given = list(blocks) if isinstance(blocks, Iterable) else [blocks]
    if not given or not all(isinstance(block, nn.Module) for block in given):
        raise TypeError(
            f"blocks must be one or more modules, such as model.model.layers; got {blocks!r:.80}."
        )
    modules = list(dict.fromkeys(map(_compat.unwrapped, given)))
    inner = {part for block in modules for part in block.modules() if part is not block}
    for block in modules:
        name = type(block).__name__
        forward = vars(block).get("forward")
        if block in inner:
            raise ValueError(f"One block, a {name}, lies inside another. Pass only one of them.")
        if not (attachment_of(block) or controller_of(block) or accelerate_calls_the_class(block)) and (
            inspect.isroutine(forward) or isinstance(forward, functools.partial)
        ):
            raise ValueError(
                f"The forward of a {name} was replaced on the instance, and would bypass a policy. "
                "Apply the policy before whatever replaced it."
            )
    return modules


def check_module_rules(blocks: list[nn.Module], policy: Policy) -> None:
    paths = {path for block in blocks for path, _ in block.named_modules(remove_duplicate=False)}
    for _, rule in policy.rules():
        if not any(map(rule.covers_module, paths)):
            examples = ", ".join(sorted(paths - {""})[:6])
            raise ValueError(
                f"{rule} names no module of these blocks. Paths start inside a block: {examples}."
            )


def warn_of_other_checkpointing(blocks: list[nn.Module]) -> None:
    if any(getattr(block, "gradient_checkpointing", None) is True for block in blocks):
        warn(
            "These blocks also checkpoint themselves, and may recompute more than a policy says. "
            "Turn the model's own gradient checkpointing off."
        )
