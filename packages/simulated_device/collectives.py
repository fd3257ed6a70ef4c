"""Collectives for the device, as the backend "simccl": gloo, run to its end on the device's bytes."""

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch.utils._pytree import tree_leaves, tree_map_only

_library = torch.library.Library("c10d", "IMPL")


def register() -> None:
    dist.Backend.register_backend("simccl", dist.ProcessGroupGloo, devices=["sim"])
    for name in torch._C._dispatch_get_all_op_names():
        if name.startswith("c10d::") and torch._C._dispatch_has_kernel_for_dispatch_key(name, "PrivateUse1"):
            operator = getattr(torch.ops.c10d, name.removeprefix("c10d::")).default
            # Every call passes this key just before torch's kernel, which picks the backend for "sim".
            _library.impl(operator, _on_the_host(operator), "BackendSelect", with_keyset=True)


def _on_the_host(operator: Any) -> Callable[..., Any]:
    @functools.wraps(operator.redispatch)
    def kernel(keys: torch.DispatchKeySet, *arguments: Any) -> Any:
        keys = keys.remove(torch.DispatchKey.BackendSelect)
        tensors = [each for each in tree_leaves(arguments) if isinstance(each, torch.Tensor)]
        views = {tensor: torch.ops.sim.expose(tensor) for tensor in tensors if tensor.device.type == "sim"}
        if not views:
            return operator.redispatch(keys, *arguments)
        results = operator.redispatch(keys, *tree_map_only(torch.Tensor, views.get, arguments))
        for result in tree_leaves(results):
            if isinstance(result, torch.ScriptObject) and (work := dist.Work.unbox(result)):
                work.wait()
        originals = {view: tensor for tensor, view in views.items()}
        return tree_map_only(torch.Tensor, originals.get, results)

    return torch._disable_dynamo(kernel)
