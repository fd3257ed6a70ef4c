"""Cast meta tensors as `torch.autocast` would on a real device. It passes over them itself."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from .. import _compat
from .._common.patching import replaced

# These follow the lists in torch's documentation of autocast, as far as models use them.
_IN_16_BITS = frozenset(
    [
        "linear",
        "matmul",
        "__matmul__",
        "mm",
        "bmm",
        "addmm",
        "baddbmm",
        "einsum",
        "conv1d",
        "conv2d",
        "conv3d",
        "conv_transpose1d",
        "conv_transpose2d",
        "conv_transpose3d",
        "scaled_dot_product_attention",
        "multi_head_attention_forward",
    ]
)
_IN_FP32 = frozenset(
    [
        "cross_entropy",
        "nll_loss",
        "kl_div",
        "mse_loss",
        "l1_loss",
        "smooth_l1_loss",
        "binary_cross_entropy_with_logits",
    ]
)
_IN_FP32_ON_ACCELERATORS = frozenset(
    [
        "softmax",
        "log_softmax",
        "layer_norm",
        "group_norm",
        "rms_norm",
        "softplus",
        "pow",
        "__pow__",
        "exp",
        "log",
        "rsqrt",
        "reciprocal",
        "sum",
        "cumsum",
        "prod",
        "norm",
        "logsumexp",
        "cosine_similarity",
    ]
)


class _Autocast(TorchFunctionMode):
    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self.copies: dict[Tensor, Tensor] = {}  # autocast keeps those of trained weights until it ends.
        self._is_for_an_accelerator = device.type != "cpu"
        self._in_fp32 = _IN_FP32 | _IN_FP32_ON_ACCELERATORS if self._is_for_an_accelerator else _IN_FP32

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if torch.is_autocast_enabled("cpu") and "out" not in kwargs and kwargs.get("dtype") is None:
            name = getattr(function, "__name__", "")
            dtype = torch.get_autocast_dtype("cpu") if name in _IN_16_BITS else torch.float32
            if name == "cross_entropy" and self._is_for_an_accelerator and not args[1].is_floating_point():
                # There it keeps 16-bit log-probabilities, and an fp32 copy of those.
                return F.nll_loss(
                    args[0].log_softmax(1).float(), args[1], reduction=kwargs.get("reduction", "mean")
                )
            if name in _IN_16_BITS or name in self._in_fp32:
                args, kwargs = _compat.tree_map_only(
                    Tensor, lambda each: self._cast(each, dtype), (args, kwargs)
                )
        return function(*args, **kwargs)

    def _cast(self, tensor: Tensor, dtype: torch.dtype) -> Tensor:
        if not (tensor.is_meta and tensor.is_floating_point()) or tensor.dtype in (dtype, torch.float64):
            return tensor
        is_a_weight = tensor.is_leaf and tensor.requires_grad and tensor.dtype == torch.float32
        if not (is_a_weight and torch.is_autocast_cache_enabled()):
            return tensor.to(dtype)
        if tensor not in self.copies:
            self.copies[tensor] = tensor.to(dtype)
        return self.copies[tensor]


@contextmanager
def autocast_of(device: torch.device) -> Iterator[None]:
    """Let an autocast for any device act on meta tensors meanwhile, whether or not the machine has it."""
    mode = _Autocast(device)
    original = torch.autocast.__init__

    def initialize(self: Any, device_type: str, dtype: Any = None, *args: Any, **kwargs: Any) -> None:
        default = torch.float16 if device_type == "cuda" else torch.bfloat16
        original(self, "cpu", dtype or default, *args, **kwargs)

    with (
        replaced(torch.autocast, "__init__", initialize),
        replaced(torch, "clear_autocast_cache", mode.copies.clear),
        # torch takes the mode off for the call of `backward`, in which groups and tiles run forward again.
        _compat.each_backward_inside(mode),
        mode,
    ):
        yield
