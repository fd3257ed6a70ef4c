"""Stand for a tensor whose values are built only if an operator needs them."""

from typing import Any

import torch
from torch import Tensor
from typing_extensions import Self

from .torch_internals import plain_torch_function, tensor_without_values, tree_map_only


class LazyTensor(Tensor):
    __torch_function__ = plain_torch_function

    @classmethod
    def blank(cls, shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Self:
        tensor: Self = tensor_without_values(cls, shape, dtype, device)
        return tensor

    def built(self) -> Tensor:
        """Return the values. Each call has to return the same tensor, since an operator may write to it."""
        raise NotImplementedError

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, op: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        args, kwargs = tree_map_only(cls, cls.built, (args, kwargs or {}))
        return op(*args, **kwargs)
