"""Find the blocks of a model: the modules that repeat, such as a transformer's layers."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator

from torch import nn
from torch.nn.utils.parametrize import ParametrizationList, is_parametrized, type_before_parametrizations

_Members = Callable[[nn.Module], list[nn.Module]]


def repeated_blocks(model: nn.Module) -> list[nn.Module]:
    """Return them in order, each once, and none inside another."""
    for members in (_listed_blocks, _blocks_as_attributes, _listed_layers):
        if found := _search(model, members):
            return list(dict.fromkeys(found))
    return []


def structure(module: nn.Module) -> tuple[object, ...]:
    """Return a key that is equal for modules that can share a graph."""
    classes = tuple(map(type_before_parametrizations, module.modules()))
    return classes, tuple((p.shape, p.dtype, p.requires_grad) for p in module.parameters())


def _search(module: nn.Module, members: _Members) -> list[nn.Module]:
    chosen = members(module)
    if _are_stages(chosen, members):
        chosen = []
    found = []
    for child in _callable_children(module):
        found += [child] if child in chosen else _search(child, members)
    return found


def _are_stages(modules: list[nn.Module], members: _Members) -> bool:
    """Tell whether these modules all differ and hold repeated blocks, as a ResNet's stages do."""
    return len(set(map(structure, modules))) == len(modules) and all(
        _repeated(_search(module, members)) for module in modules
    )


def _callable_children(module: nn.Module) -> Iterator[nn.Module]:
    for name, child in module.named_children():
        # Experts repeat too, but each sees another number of tokens on every step.
        if "expert" in name or isinstance(child, ParametrizationList):
            continue
        if is_collection(module) and is_collection(child):
            yield from _callable_children(child)
        else:
            yield child


def is_collection(module: nn.Module) -> bool:
    return isinstance(module, (nn.ModuleList, nn.ModuleDict)) and type(module).forward is nn.Module.forward


def _is_block(module: nn.Module) -> bool:
    """Tell whether a module is more than one layer of torch's, adapted or parametrized or not."""
    if is_collection(module) or hasattr(module, "base_layer") or is_parametrized(module):
        return False
    single = next(module.children(), None) is None and type(module).__module__.startswith("torch.")
    return not single and next(module.parameters(), None) is not None


def _repeated(modules: Iterable[nn.Module]) -> list[nn.Module]:
    modules = list(modules)
    counts = Counter(map(type, modules))
    return [module for module in modules if counts[type(module)] > 1]


def _listed_blocks(module: nn.Module) -> list[nn.Module]:
    if not isinstance(module, (nn.ModuleList, nn.ModuleDict, nn.Sequential)):
        return []
    blocks = [child for child in _callable_children(module) if _is_block(child)]
    if isinstance(module, nn.ModuleList):
        return blocks
    # The others also hold one-off parts, such as an embedding, a norm and a head.
    numbered = isinstance(module, nn.ModuleDict) and all(key.isdigit() for key in module)
    shared = isinstance(module, nn.Sequential) and len(set(module)) < len(module)
    return blocks if numbered or shared else _repeated(blocks)


def _blocks_as_attributes(module: nn.Module) -> list[nn.Module]:
    return _repeated(child for child in _callable_children(module) if _is_block(child))


def _listed_layers(module: nn.Module) -> list[nn.Module]:
    layers = _callable_children(module) if is_collection(module) else ()
    return _repeated(layer for layer in layers if next(layer.parameters(), None) is not None)
