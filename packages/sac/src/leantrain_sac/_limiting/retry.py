"""Remember what a forward pass may change, so that it can run again after an out-of-memory error."""

import functools
import random
import sys
import weakref
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from .._compat import has_plain_storage, write_count
from .._eager.replay import default_generator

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
    """Holds random state, the buffers, and the tensors of key-value caches among the inputs."""

    def __init__(
        self, buffers: Buffers, device: torch.device, arguments: list[Any], inputs: list[Tensor]
    ) -> None:
        generators = {torch.default_generator, default_generator(device)}
        self._random = random.getstate(), [(each, each.get_state()) for each in generators]
        self._buffers = [(*place, write_count(place[2]), _copy_if_small(place[2])) for place in buffers]
        self._inputs = [(tensor, write_count(tensor)) for tensor in inputs if not tensor.is_inference()]
        numpy = sys.modules.get("numpy.random")
        self._numpy = numpy and functools.partial(numpy.set_state, numpy.get_state())
        outer = _caches_among(arguments)
        caches = [*outer, *_caches_among([part for cache in outer for part in vars(cache).values()])]
        parts = [part for cache in caches for part in (cache, *getattr(cache, "layers", ()))]
        self._caches = [
            (part, {k: v[:] if type(v) is list else v for k, v in vars(part).items()}) for part in parts
        ]

    def is_complete(self) -> bool:
        """Tell whether the pass has written only to tensors of which there is a copy."""
        others = [(buffer, writes) for _, _, buffer, writes, copy in self._buffers if copy is None]
        return all(write_count(tensor) == writes for tensor, writes in (*others, *self._inputs))

    def restore(self) -> None:
        random.setstate(self._random[0])
        if self._numpy:
            self._numpy()
        for generator, state in self._random[1]:
            generator.set_state(state)
        for module, name, buffer, _, copy in self._buffers:
            if copy is not None:
                buffer.data.copy_(copy)  # unseen by autograd, for which an earlier pass may have saved it
            setattr(module, name, buffer)
        for part, attributes in self._caches:
            vars(part).clear()
            vars(part).update(attributes)


def _caches_among(items: list[Any]) -> list[Any]:
    return [item for item in items if hasattr(type(item), "get_seq_length")]


def _copy_if_small(buffer: Tensor) -> Tensor | None:
    is_small = has_plain_storage(buffer) and buffer.numel() <= _MOST_COPIED_ELEMENTS
    return buffer.detach().clone() if is_small else None
