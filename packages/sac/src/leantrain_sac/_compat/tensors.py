"""Look at what a tensor is made of."""

from collections.abc import Callable
from typing import Any
from weakref import ref

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensor


def base_of(tensor: Tensor) -> Tensor:
    """Return the tensor whose version counter a view shares, or else the tensor."""
    base = tensor._base
    return tensor if base is None else base


_next_node_number = torch._C._autograd._get_sequence_nr


def marks_of(tensor: Tensor) -> "tuple[ref[Tensor], int, int, int]":
    """Return a tensor's base, weakly; its write count and identity; and the number of the newest node."""
    base = tensor._base
    return ref(tensor if base is None else base), tensor._version, id(tensor), _next_node_number() - 1


def node_number_of(tensor: Tensor) -> int | None:
    return None if tensor.grad_fn is None else int(tensor.grad_fn._sequence_nr())


def is_wrapper(kind: type) -> bool:
    """Tell whether a subclass gives operators its own meaning, as DTensor does."""
    return kind is not FakeTensor and kind.__torch_dispatch__ is not Tensor.__torch_dispatch__  # type: ignore[attr-defined]


_STRIDED = torch.strided
_has_storage = torch._C._has_storage


def has_plain_storage(tensor: Tensor) -> bool:
    """Tell whether storage, dtype, offset, size and stride describe a tensor completely."""
    if type(tensor) is not Tensor and is_wrapper(type(tensor)):
        return False
    special = tensor.is_nested or tensor.is_quantized or tensor.is_conj() or tensor.is_neg()
    return not (special or tensor._is_zerotensor()) and tensor.layout is _STRIDED and _has_storage(tensor)


def is_left_by_tracing(tensor: Tensor) -> bool:
    """Tell whether a tensor only claims to have memory."""
    return torch._is_functional_tensor(tensor)


def has_parts(tensor: Tensor) -> bool:
    """Tell whether it is a wrapper subclass that can be taken apart into plain tensors."""
    return is_wrapper(type(tensor)) and hasattr(tensor, "__tensor_flatten__")


def parts_of(tensor: Any) -> list[Tensor]:
    parts = [getattr(tensor, name) for name in tensor.__tensor_flatten__()[0]] if has_parts(tensor) else []
    return [part for part in parts if isinstance(part, Tensor)]


def packed_by_parts(tensor: Any, pack: Callable[[Tensor], Callable[[], Tensor]]) -> Callable[[], Tensor]:
    names, context = tensor.__tensor_flatten__()
    parts = {name: getattr(tensor, name) for name in names}
    others = {name: part for name, part in parts.items() if not isinstance(part, Tensor)}
    packed = {name: pack(part) for name, part in parts.items() if name not in others}
    rebuild = type(tensor).__tensor_unflatten__
    size = tensor.size()
    stride = tensor.stride()
    return lambda: rebuild(others | {name: part() for name, part in packed.items()}, context, size, stride)


def tensors_on(storage: torch.UntypedStorage) -> int:
    """Count the tensors that share this memory. The storage's Python object holds one more reference."""
    return int(torch._C._storage_Use_Count(storage._cdata)) - 1


def tensor_without_storage(cls: type[Tensor], like: Tensor) -> Any:
    return Tensor._make_wrapper_subclass(cls, like.shape, dtype=like.dtype, device=like.device)
