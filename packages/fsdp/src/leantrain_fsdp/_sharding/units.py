"""Divide a model into *units*, whose parameters are gathered together.

A block that shares a parameter with another module is no unit, and is gathered with the *root*.
"""

import warnings
from collections import Counter
from collections.abc import Iterable

from torch import nn

from .. import _compat

Blocks = nn.Module | Iterable[nn.Module]


class ShardWarning(UserWarning):
    """A model is sharded less finely than was asked for."""


def find_units(model: nn.Module, blocks: Blocks) -> list[nn.Module]:
    """Return the blocks that are gathered on their own, each in its outermost wrapper.

    The root has the rest.
    """
    if isinstance(blocks, nn.ModuleDict | dict):
        blocks = blocks.values()
    elif isinstance(blocks, nn.Module) and not isinstance(blocks, nn.ModuleList | nn.Sequential):
        blocks = [blocks]
    given = list(blocks) if isinstance(blocks, Iterable) else [blocks]
    if not all(isinstance(block, nn.Module) for block in given):
        raise TypeError(f"blocks must be modules, such as model.model.layers; got {blocks!r:.80}.")
    if not set(given) <= set(model.modules()) - {model}:
        raise ValueError("blocks must be modules inside the model, such as model.model.layers.")
    for block in given:
        if getattr(block.forward, "__func__", None) is nn.Module.forward:
            raise ValueError(
                f"A block is gathered when it is called, and this {type(block).__name__} has no forward. "
                "Pass the modules in it."
            )
    outermost = {_compat.unwrapped(part): part for part in reversed(list(model.modules()))}
    units = list(dict.fromkeys(outermost[_compat.unwrapped(block)] for block in given))
    if not {part for unit in units for part in unit.modules() if part is not unit}.isdisjoint(units):
        raise ValueError("One block lies inside another. Pass only one of them.")

    def uses(module: nn.Module) -> Counter[nn.Parameter]:
        return Counter(parameter for _, parameter in module.named_parameters(remove_duplicate=False))

    everywhere = uses(model)
    repeats = Counter(part for _, part in model.named_modules(remove_duplicate=False))
    tied = [unit for unit in units if any(everywhere[p] != n * repeats[unit] for p, n in uses(unit).items())]
    if tied:
        warnings.warn(
            f"{len(tied)} blocks share a parameter with another module, so they are gathered with the root "
            "and stay whole during the step. To shard more, pass smaller blocks.",
            ShardWarning,
            stacklevel=3,
        )
    return [unit for unit in units if unit not in tied]


def refuse_scalars(model: nn.Module) -> None:
    for name, parameter in model.named_parameters():
        if parameter.ndim == 0:
            raise ValueError(f"{name} is a scalar, which has no rows to shard. Give it the shape (1,).")
