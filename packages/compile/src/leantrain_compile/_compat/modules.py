"""Look inside modules, their hooks and their wrappers."""

import itertools
import operator
from collections.abc import Iterable, Iterator
from typing import Any

import torch

# The names under which torch.compile, checkpoint_wrapper and FSDP1 hold the module that they wrap.
WRAPPED_CHILDREN = ("_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module")


MODULE_VERSIONS = "_metadata"  # This is an attribute of a state dict.


def remove_hooks(module: torch.nn.Module, kinds: type | tuple[type, ...]) -> None:
    """Remove forward hooks by their or their owner's type. A handle does not follow them into a pickle."""
    marks = module._forward_pre_hooks_with_kwargs, module._forward_hooks_always_called
    for table in (module._forward_pre_hooks, module._forward_hooks):
        for key, hook in list(table.items()):
            if isinstance(getattr(hook, "__self__", hook), kinds):
                for each in (table, *marks):
                    each.pop(key, None)


_shared = torch.nn.modules.module
# These hold the hooks that run for all modules.
GLOBAL_HOOK_TABLES: list[dict[int, Any]] = [
    _shared._global_forward_pre_hooks,
    _shared._global_forward_hooks,
    _shared._global_backward_pre_hooks,
    _shared._global_backward_hooks,
]


def hooks_of(states: Iterable[dict[str, Any]]) -> list[Any]:
    """Return the hooks, forward and backward, that run for any of the modules that have these `vars`."""
    own = operator.itemgetter(
        "_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks"
    )
    tables = itertools.chain(GLOBAL_HOOK_TABLES, *map(own, states))
    hooks = [hook for table in filter(None, tables) for hook in table.values()]
    return [hook.hook if isinstance(hook, _shared._WrappedHook) else hook for hook in hooks]


# These tables are several times faster to read than a module's attributes.
children_of = operator.attrgetter("_modules")
own_parameters = operator.attrgetter("_parameters")


def child_tables(states: list[dict[str, Any]]) -> Iterator[dict[str, torch.nn.Module]]:
    """Yield the children by name, for the `vars` of each module."""
    return map(operator.itemgetter("_modules"), states)


def unwrapped(module: Any) -> Any:
    """Return the module inside the wrappers of torch.compile, checkpoint_wrapper and FSDP1."""
    name = next((name for name in WRAPPED_CHILDREN if name in module._modules), None)
    return module if name is None else unwrapped(module._modules[name])
