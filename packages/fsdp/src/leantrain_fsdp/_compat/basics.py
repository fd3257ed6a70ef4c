"""Look inside tensors and modules."""

import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn


def too_old_for(feature: str, version: str) -> RuntimeError:
    return RuntimeError(f'{feature} needs torch {version}, found {torch.__version__}. Use mode="fsdp1".')


def tensors_in(tree: object) -> list[Tensor]:
    from torch.utils._pytree import tree_leaves

    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor)]


def base_of(tensor: Tensor) -> Tensor | None:
    with torch._C.DisableTorchFunctionSubclass():
        return tensor._base


def has_values(tensor: Tensor) -> bool:
    from torch._subclasses.fake_tensor import FakeTensor

    return not isinstance(tensor, FakeTensor)


# The names under which torch.compile and checkpoint_wrapper hold the module that they wrap.
COMPILED_CHILD = "_orig_mod"
CHECKPOINTED_CHILD = "_checkpoint_wrapped_module"


def tensor_stores(module: nn.Module) -> tuple[dict[str, Any], dict[str, Any]]:
    return module._parameters, module._buffers


def uncompiled(module: nn.Module) -> Any:
    return module._modules.get(COMPILED_CHILD, module)


def is_checkpoint_wrapper(module: nn.Module) -> bool:
    return CHECKPOINTED_CHILD in module._modules


def unwrapped(module: nn.Module) -> nn.Module:
    inner = module._modules.get(CHECKPOINTED_CHILD, uncompiled(module))
    return module if inner is None or inner is module else unwrapped(inner)


# With the same ids in all blocks, no guard on them can give each block its own graph.
_INPUT_HOOK = -1
_SURROUNDING_HOOK = -2


def hook_inputs(module: nn.Module, hook: Callable[..., Any]) -> None:
    module._forward_pre_hooks[_INPUT_HOOK] = hook
    module._forward_pre_hooks_with_kwargs[_INPUT_HOOK] = True


def hook_around(module: nn.Module, before: Callable[..., Any], after: Callable[..., Any]) -> None:
    module._forward_pre_hooks[_SURROUNDING_HOOK] = before
    module._forward_hooks[_SURROUNDING_HOOK] = after
    module._forward_hooks_always_called[_SURROUNDING_HOOK] = True


def enclosing_calls() -> list[str]:
    """List "checkpoint" and "compile" for each such call on the stack, the innermost first."""
    from torch._dynamo import eval_frame

    calls = []
    frame = sys._getframe().f_back
    while frame is not None:
        if frame.f_globals is vars(torch.utils.checkpoint) and frame.f_code.co_name == "checkpoint":
            calls.append("checkpoint")
        elif frame.f_globals is vars(eval_frame) and isinstance(
            frame.f_locals.get("self"), eval_frame.OptimizeContext
        ):
            calls.append("compile")
        frame = frame.f_back
    return calls


plain_torch_function = torch._C._disabled_torch_function_impl
