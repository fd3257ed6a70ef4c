"""Call a layer again as it was in forward: in that mode, with those parameters and those buffers."""

from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor, nn

from .._common.snapshot import content_of, refill
from .._compat import is_ordinary


class LayerAsItWas:
    """Holds the attributes of a layer's modules, and puts them in place for the time of a call."""

    def __init__(self, layer: nn.Module, forward: Callable[[Tensor], Tensor], classes: int) -> None:
        self._forward = forward
        self.parameters = list(layer.parameters())
        tables = [vars(module) for module in layer.modules()]
        inner = [item for table in tables for item in table.values() if isinstance(item, dict | list | set)]
        self._contents = [(container, content_of(container)) for container in (*tables, *inner)]
        known = set(map(id, self.parameters))
        others = [item for table in self._tables() for item in table.values() if isinstance(item, Tensor)]
        others = [tensor for tensor in others if id(tensor) not in known and is_ordinary(tensor)]
        # Scales and masks are copied. For what is as large as a weight, autograd's own check has to do.
        self._copies = {id(tensor): tensor.clone() for tensor in others if tensor.numel() <= classes}
        self.tensors = [*self.parameters, *(tensor for tensor in others if tensor.numel() > classes)]

    def _tables(self) -> list[dict[Any, Any]]:
        return [content for _, content in self._contents if isinstance(content, dict)]

    def __call__(self, hidden: Tensor, stand_ins: Mapping[int, Tensor] | None = None) -> Tensor:
        """`stand_ins` take the places of the tensors with those identities."""
        others = self._copies | dict(stand_ins or {})
        present = [(container, content_of(container)) for container, _ in self._contents]
        try:
            for container, content in self._contents:
                if isinstance(content, dict):
                    refill(container, {key: others.get(id(item), item) for key, item in content.items()})
                else:
                    refill(container, [others.get(id(item), item) for item in content])
            return self._forward(hidden)
        finally:
            for container, content in present:
                refill(container, content)
