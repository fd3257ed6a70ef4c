"""Send what a block keeps to the host during the next block, and fetch it during that block's backward.

Device memory is freed only after the compute has been told to wait for its copy. So it is freed at a fixed
point, which a plan can predict, and the allocator needs to know of no other stream.
"""

import functools
import math
import warnings
from typing import Any
from weakref import ref

import torch
from torch import Tensor, UntypedStorage

from .._compat import has_plain_storage, without_modes, write_count
from .._policy import PolicyWarning
from .._policy.operators import last_nodes
from .copy_stream import CopyStream, copy_stream_for
from .host import host_memory

# torch rounds pinned memory up to powers of two. Slabs of such a size waste less, and suit every length.
SLAB_BYTES = 2**24
FEWEST_BYTES = 2**20  # A smaller copy is not worth its launch.
_HOST_SHARE = 0.9  # Offloading fills at most this share of the host's memory.


class OffloadedStorage:
    """Holds one storage: on the device, on the host, or on its way between them."""

    def __init__(self, offloader: "ActivationOffloader", tensor: Tensor, slabs: list[Tensor]) -> None:
        self._offloader = offloader
        self._slabs = slabs
        self._size = tensor.untyped_storage().nbytes()
        self._origin: tuple[Tensor, int] | None = tensor.detach(), write_count(tensor)
        self._bytes: Tensor | None = tensor.new_empty(0, dtype=torch.uint8).set_(tensor.untyped_storage())
        # A storage may be fetched or dropped while another stream is the current one.
        self._compute = offloader.copy_stream.compute_stream()
        self._event = offloader.copy_stream.copy(
            [(slab, piece) for piece, slab in self._pieces()], self._compute
        )
        self._was_overwritten = False

    def leave(self) -> None:
        """Free the device's memory, unless backward has asked for it by now."""
        if self._slabs:
            self._settle()
            self._bytes = None

    def fetch(self) -> None:
        if self._bytes is None:
            self._bytes = self._offloader.copy_stream.device_memory(self._size, self._compute)
            with without_modes():
                self._event = self._offloader.copy_stream.copy(self._pieces(), self._compute)
        self._return_the_slabs()

    def take(self) -> UntypedStorage:
        self.fetch()
        self._settle()
        if self._was_overwritten:
            raise RuntimeError(
                "A tensor that backward needs was modified by an in-place operation after its block ran, "
                "while it was being offloaded. Modify a clone."
            )
        assert self._bytes is not None
        return self._bytes.untyped_storage()

    def __del__(self) -> None:
        self._settle()
        self._return_the_slabs()

    def _settle(self) -> None:
        if self._event is not None:
            self._offloader.copy_stream.wait(self._event, self._compute)
        if self._origin is not None:
            self._was_overwritten = write_count(self._origin[0]) != self._origin[1]
        self._event = None
        self._origin = None

    def _return_the_slabs(self) -> None:
        # Whatever next writes to them is queued behind the copies that still use them.
        self._offloader.spare += self._slabs
        self._slabs = []

    def _pieces(self) -> list[tuple[Tensor, Tensor]]:
        assert self._bytes is not None
        pieces = self._bytes.split(SLAB_BYTES)
        return [(piece, slab[: len(piece)]) for piece, slab in zip(pieces, self._slabs, strict=True)]


class ActivationOffloader:
    """Holds a device's pool of pinned slabs, and the storages of the last two calls of blocks."""

    def __init__(self, copy_stream: CopyStream) -> None:
        self.copy_stream = copy_stream
        self.spare: list[Tensor] = []
        self._of_this_call: list[ref[OffloadedStorage]] = []
        self._of_the_last: list[ref[OffloadedStorage]] = []

    def send(self, tensor: Tensor) -> OffloadedStorage | None:
        """Start copying a tensor's storage, or return None if the host has no room for it."""
        count = on_the_host(tensor.untyped_storage().nbytes()) // SLAB_BYTES
        lacking = count - len(self.spare)
        if lacking > 0 and lacking * SLAB_BYTES > _free_on_the_host():
            warnings.warn(
                "The host's memory is full, so blocks offload no more.", PolicyWarning, stacklevel=2
            )
            return None
        with without_modes():
            self.spare += [self.copy_stream.host_memory(SLAB_BYTES) for _ in range(lacking)]
            offloaded = OffloadedStorage(self, tensor, [self.spare.pop() for _ in range(count)])
        self._of_this_call.append(ref(offloaded))
        return offloaded

    def after_a_block(self, inputs: object, outputs: object) -> None:
        earlier = self._of_the_last
        self._of_the_last = self._of_this_call
        self._of_this_call = []
        _for_each(earlier, OffloadedStorage.leave)
        for node in last_nodes(inputs, outputs) if earlier else ():
            node.register_prehook(functools.partial(_for_each, earlier, OffloadedStorage.fetch))


def _for_each(storages: list[ref[OffloadedStorage]], action: Any, *_: object) -> None:
    for offloaded in filter(None, (reference() for reference in storages)):
        action(offloaded)


offloaders: dict[CopyStream, ActivationOffloader] = {}


def offloader_for(tensor: Tensor) -> ActivationOffloader | None:
    """Return the offloader of a tensor's device, if that has streams and the tensor is worth sending."""
    copy_stream = copy_stream_for(tensor.device)
    if (
        copy_stream is None
        or not has_plain_storage(tensor)
        or tensor.untyped_storage().nbytes() < FEWEST_BYTES
    ):
        return None
    if copy_stream not in offloaders:
        offloaders[copy_stream] = ActivationOffloader(copy_stream)
    return offloaders[copy_stream]


def after_a_block(inputs: object, outputs: object) -> None:
    for offloader in offloaders.values() if torch.is_grad_enabled() else ():
        offloader.after_a_block(inputs, outputs)


def on_the_host(size: int) -> int:
    return -(-size // SLAB_BYTES) * SLAB_BYTES


def free_host_bytes(device: torch.device) -> float:
    """Return how much more a device may offload, the slabs that its pool has to spare included."""
    stream = copy_stream_for(device)
    return _free_on_the_host() + (len(offloaders[stream].spare) * SLAB_BYTES if stream in offloaders else 0)


def _free_on_the_host() -> float:
    try:
        free, total = host_memory()
    except ValueError:  # Only Linux tells.
        return math.inf
    return free - (1 - _HOST_SHARE) * total
