"""Tell the *path* of the module that is running in a block: in eager mode, and in Dynamo's graph."""

import re
from contextlib import ExitStack

from torch import nn
from torch.fx.traceback import get_current_meta
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook


class ModulePaths(ExitStack):
    """Follows which module of a block is running, by global hooks that leave no trace on the modules."""

    _leantrain_inert = True

    def __init__(self, block: nn.Module) -> None:
        super().__init__()
        self._block = block
        self._running = [""]

    def __enter__(self) -> "ModulePaths":
        self._paths = {module: path for path, module in self._block.named_modules()}
        self.enter_context(register_module_forward_pre_hook(self._enter))
        self.enter_context(register_module_forward_hook(self._leave, always_call=True))
        return self

    def current(self) -> str:
        return self._running[-1]

    def _enter(self, module: nn.Module, *_: object) -> None:
        if module in self._paths:
            self._running.append(self._paths[module])

    def _leave(self, module: nn.Module, *_: object) -> None:
        if module in self._paths:
            self._running.pop()


def traced_module_path(block_class: type) -> str:
    """Return the path of the module that is being traced.

    Dynamo records each running module as the Python expression by which it reached that module.
    """
    stack = list(get_current_meta().get("nn_module_stack", {}).values())
    blocks = [source for source, kind in stack if isinstance(kind, type) and issubclass(kind, block_class)]
    # As in eager mode, a module from outside the block counts as part of its caller.
    for names in (_names(source) for source, _ in reversed(stack)):
        if blocks and names[: len(root := _names(blocks[-1]))] == root:
            return ".".join(names[len(root) :])
        # A block that is compiled on its own is a local variable, and not on the stack.
        if not blocks and names[0] != "G":
            return ".".join(names[1:])
    return ""


def _names(source: str) -> list[str]:
    """Split such an expression into names.

    ``getattr(L['self']._modules['mlp'], '0')`` gives self, mlp and 0.
    """
    source = re.sub(r"getattr\(|^L\b|\bL\[|\._modules\b|\.__self__", "", source)
    return re.findall(r"[^\s.,'\"\[\]()]+", source)
