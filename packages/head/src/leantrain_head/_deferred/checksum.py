"""Notice that a tensor which deferred logits were made from has changed, by a *checksum* of each row."""

from collections.abc import Callable

import torch
from torch import Tensor

from .._compat import assert_in_graph, define_op, inner_tensors, is_ordinary, is_traced, write_count

_STALE = (
    "These logits were deferred, and the weights or hidden states that they come from have since been "
    "changed or freed. Read them before the optimizer step, or run the forward again."
)


class Checksum:
    """Tells whether a tensor still has its values. Version counters miss writes through ``.data``."""

    def __init__(self, tensor: Tensor) -> None:
        self.tensor = tensor
        self.row_sums = _row_sums(tensor)

    def assert_unchanged(self, *, on_the_device: bool = False) -> None:
        """Raise if the tensor has changed. An assertion `on_the_device` spares the host the wait."""
        tensor = self.tensor
        if not is_traced(tensor):
            freed = is_ordinary(tensor) and tensor.numel() > 0 and tensor.untyped_storage().nbytes() == 0
            if freed or tensor.device != self.row_sums.device:
                raise RuntimeError(_STALE)
        now = self._sums_now()
        if now.shape == self.row_sums.shape and (on_the_device or is_traced(tensor)):
            assert_in_graph((now == self.row_sums).all(), _STALE)
        elif not now.equal(self.row_sums):
            raise RuntimeError(_STALE)

    def _sums_now(self) -> Tensor:
        return _row_sums(self.tensor)


class WeightGuard(Checksum):
    """Guards a weight during a training step without a pass over it.

    The version counter shows what autograd can see, and one column what changes whole rows, as an optimizer
    does. Any other write shows in the values that the loss kept, which only a late read computes again.
    """

    def __init__(self, tensor: Tensor) -> None:
        self.tensor = tensor
        self._writes = write_count(tensor)
        self.row_sums = self._sums_now()
        self.still_holds: Callable[[], bool] | None = None

    def close(self) -> None:
        """End the forward. If no loss has left a witness, a checksum has to do."""
        if self.still_holds is None:
            sums = _row_sums(tensor := self.tensor)
            self.still_holds = lambda: is_traced(tensor) or _row_sums(tensor).equal(sums)

    def assert_unchanged(self, *, on_the_device: bool = False) -> None:
        super().assert_unchanged(on_the_device=on_the_device)
        is_late = not (on_the_device or is_traced(self.tensor))
        if write_count(self.tensor) != self._writes or (
            is_late and self.still_holds and not self.still_holds()
        ):
            raise RuntimeError(_STALE)

    def _sums_now(self) -> Tensor:
        return self.tensor.detach()[:, 0].clone(memory_format=torch.contiguous_format).view(torch.uint8)


def _row_sums(tensor: Tensor) -> Tensor:
    if (parts := inner_tensors(tensor)) is not None:
        return torch.cat([_row_sums(part) for part in parts])
    # One op, so that compiled code does not keep or reinterpret the tensor on its own terms.
    result: Tensor = _checksum_op(tensor.detach())
    return result


def _row_count(tensor: Tensor) -> int:
    return tensor.shape[0] if tensor.ndim == 2 and tensor.shape[1] != 1 else 1


def _sum_bits(tensor: Tensor) -> Tensor:
    """Sum the bits of each row as wrapping integers, which is exact and the same in any order."""
    if tensor.numel() == 0:
        return tensor.new_zeros(_row_count(tensor), dtype=torch.int64)
    data = tensor.reshape(-1).contiguous().view(_row_count(tensor), -1).view(torch.uint8)
    for word in (torch.int64, torch.int32, torch.int16, torch.uint8):
        if data.shape[1] % word.itemsize == 0 and data.storage_offset() % word.itemsize == 0:
            break
    return data.view(word).sum(1, dtype=word).long()


_checksum_op = define_op(
    "checksums(Tensor tensor) -> Tensor",
    run=_sum_bits,
    shapes=lambda tensor: tensor.new_empty(_row_count(tensor), dtype=torch.int64),
)
