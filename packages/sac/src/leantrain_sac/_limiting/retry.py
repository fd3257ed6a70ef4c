"""Remember what a forward pass may change, so that it can run again after an out-of-memory error."""

import random
from typing import Any

import torch
from torch import Tensor, nn

from .._compat import default_generator


class Undo:
    """Holds random state, the contents of buffers, and the tensors of key-value caches among the inputs."""

    def __init__(self, buffers: list[tuple[nn.Module, str]], device: torch.device, inputs: list[Any]) -> None:
        generators = {torch.default_generator, default_generator(device)}
        self._random = random.getstate(), [(each, each.get_state()) for each in generators]
        held: list[tuple[nn.Module, str, Tensor]] = [(m, name, getattr(m, name)) for m, name in buffers]
        self._buffers = [(*place, place[2].detach().clone()) for place in held if place[0].training]
        caches = [item for item in inputs if hasattr(item, "get_seq_length")]
        parts = [part for cache in caches for part in (cache, *getattr(cache, "layers", ()))]
        self._caches = [
            (part, {k: v[:] if type(v) is list else v for k, v in vars(part).items()}) for part in parts
        ]

    def restore(self) -> None:
        random.setstate(self._random[0])
        for generator, state in self._random[1]:
            generator.set_state(state)
        for module, name, buffer, content in self._buffers:
            buffer.data.copy_(content)  # unseen by autograd, for which an earlier pass may have saved it
            setattr(module, name, buffer)
        for part, attributes in self._caches:
            vars(part).clear()
            vars(part).update(attributes)


def buffers_of(model: nn.Module) -> list[tuple[nn.Module, str]]:
    return [(module, name) for module in model.modules() for name, _ in module.named_buffers(recurse=False)]
