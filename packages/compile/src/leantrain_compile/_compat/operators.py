"""Reach operators and their kernels."""

from collections.abc import Callable
from typing import Any

import torch

from .tensors import TorchDispatchMode, map_tensors, tree_leaves

CPU_ATTENTION = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu.default


CPU_ATTENTION_BACKWARD = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward.default


# The kernels behind torch's variable-length attention, whose public name is recent and lacks fp32.
FLASH_ATTENTION = torch.ops.aten._flash_attention_forward.default


EFFICIENT_ATTENTION = torch.ops.aten._efficient_attention_forward.default


def arguments_of(node: Any) -> dict[str, Any]:
    """Return the arguments of an operator's call by name, defaults included."""
    defaults = {argument.name: argument.default_value for argument in node.target._schema.arguments}
    return defaults | dict(zip(defaults, node.args, strict=False)) | dict(node.kwargs)


def has_kernel(op: Any, device: torch.device) -> bool:
    key = torch._C._dispatch_key_for_device(device.type)
    return bool(torch._C._dispatch_has_kernel_for_dispatch_key(op.name(), key))


def traces_faithfully(run: Callable[[], object]) -> bool:
    """Tell whether each attention operator that `run` calls returns the layouts that a trace expects."""
    from torch._subclasses.fake_tensor import FakeTensorMode

    def layout_of(tensor: torch.Tensor) -> object:
        strides = [stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True) if size > 1]
        return tensor.shape, strides

    class Comparing(TorchDispatchMode):
        agrees = True

        def __torch_dispatch__(
            self, op: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
        ) -> Any:
            results = op(*args, **(kwargs or {}))
            if "attention" in op.name():
                with FakeTensorMode() as mode:
                    args, kwargs = map_tensors(mode.from_tensor, (args, kwargs or {}))
                    fakes = op(*args, **kwargs)
                for real, fake in zip(tree_leaves(results), tree_leaves(fakes), strict=True):
                    if isinstance(real, torch.Tensor) and isinstance(fake, torch.Tensor) and real.numel():
                        self.agrees &= layout_of(real) == layout_of(fake)
            return results

    with Comparing() as comparing:
        run()
    return bool(comparing.agrees)
