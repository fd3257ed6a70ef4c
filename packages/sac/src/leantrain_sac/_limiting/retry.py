"""Remember what a forward pass may change, so that it can run again after an out-of-memory error."""

import weakref
from collections.abc import Iterator

import torch
from torch import Tensor, nn

from .._compat import has_plain_storage, write_count
from .._grouping.states import RandomStates
from .batch import Batch, parts_of_caches

# Larger buffers are masks and quantised weights. Copying them in each step would cost time and memory.
_MOST_COPIED_ELEMENTS = 2**16


class Buffers:
    """Knows where the buffers of a model are."""

    def __init__(self, model: nn.Module) -> None:
        owners = model.modules()
        self._places = [(weakref.ref(m), name) for m in owners for name, _ in m.named_buffers(recurse=False)]

    def __iter__(self) -> Iterator[tuple[nn.Module, str, Tensor]]:
        for reference, name in self._places:
            module = reference()
            buffer = getattr(module, name, None)
            if module is not None and buffer is not None and not buffer.is_inference():
                yield module, name, buffer


class Undo:
    """Holds random state, the buffers, and the contents of key-value caches among the inputs."""

    def __init__(self, buffers: Buffers, devices: list[torch.device], batch: Batch) -> None:
        self._random = RandomStates(devices)
        self._buffers = [(*place, write_count(place[2]), _copy_if_small(place[2])) for place in buffers]
        self._inputs = [
            (tensor, write_count(tensor)) for tensor in batch.tensors if not tensor.is_inference()
        ]
        self._caches = [
            (part, {name: value[:] if type(value) is list else value for name, value in vars(part).items()})
            for part in parts_of_caches(batch.caches)
        ]

    def is_complete(self) -> bool:
        """Tell whether the pass has written only to tensors of which there is a copy."""
        others = [(buffer, writes) for _, _, buffer, writes, copy in self._buffers if copy is None]
        return all(write_count(tensor) == writes for tensor, writes in (*others, *self._inputs))

    def restore(self) -> None:
        self._random.restore()
        for module, name, buffer, _, copy in self._buffers:
            if copy is not None:
                buffer.data.copy_(copy)  # Autograd must not notice, since an earlier pass may have saved it.
            setattr(module, name, buffer)
        for part, attributes in self._caches:
            vars(part).clear()
            vars(part).update(attributes)


def _copy_if_small(buffer: Tensor) -> Tensor | None:
    is_small = has_plain_storage(buffer) and buffer.numel() <= _MOST_COPIED_ELEMENTS
    return buffer.detach().clone() if is_small else None
