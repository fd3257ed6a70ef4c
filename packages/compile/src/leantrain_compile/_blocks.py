"""Find the repeated blocks of a model.

A *block* is a module that repeats, such as a transformer layer. Blocks of one *structure* can share a graph.
"""

from collections.abc import Callable, Iterable, Iterator

from torch import nn

from ._common.blocks import is_collection, repeated_blocks

Blocks = nn.Module | type[nn.Module] | Iterable[nn.Module | type[nn.Module]] | Callable[[nn.Module], bool]


def find_blocks(model: nn.Module, blocks: Blocks | None = None) -> list[nn.Module]:
    """Return a `model`'s repeated blocks, if any: in order, each once, and none inside another.

    It looks through PEFT and into every tower, and does not take a mixture's experts for blocks.

    Args:
        blocks: to choose them yourself: instances, classes, or a predicate on modules.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be an nn.Module, got {type(model).__name__}.")
    if blocks is not None:
        return list(dict.fromkeys(_outermost(model, _predicate(model, blocks))))
    return repeated_blocks(model)


def _predicate(model: nn.Module, blocks: Blocks) -> Callable[[nn.Module], bool]:
    if callable(blocks) and not isinstance(blocks, (type, nn.Module)):
        return blocks
    single = isinstance(blocks, (type, str)) or not isinstance(blocks, Iterable)
    items = list(blocks.values() if isinstance(blocks, nn.ModuleDict) else [blocks] if single else blocks)  # type: ignore[arg-type]
    inside = set(model.modules())
    for item in items:
        if not isinstance(item, (nn.Module, type)):
            raise TypeError(f"blocks takes modules, module classes or a predicate, got {item!r}.")
        if isinstance(item, nn.Module) and item not in inside:
            raise ValueError(f"blocks holds a {type(item).__name__} that is not part of the model.")
    classes = tuple(item for item in items if isinstance(item, type))
    return lambda module: isinstance(module, classes) or module in items


def _outermost(module: nn.Module, chosen: Callable[[nn.Module], bool]) -> Iterator[nn.Module]:
    if not is_collection(module) and chosen(module):
        yield module
        return
    for child in module.children():
        yield from _outermost(child, chosen)
