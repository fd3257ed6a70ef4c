"""Give backward what plain autograd would, where a block writes to a tensor that has been saved.

Autograd holds the storage, and so sees later writes that its version counter misses: through `.data`, through
a pointer, or by an operator that fills an argument. Where it would raise, we keep the content from before.
"""

from collections.abc import Container
from weakref import ref

from torch import Tensor

from .._compat import base_of, node_number_of, write_count
from .replay import Value, View


class SavedTensor:
    """Follows one saved tensor's storage until its block ends."""

    __slots__ = ("_base", "_held", "_identity", "_node", "_writes", "latest", "view")

    def __init__(self, view: View, marks: "tuple[ref[Tensor], int, int, int]") -> None:
        self.view = view
        self.latest = view.value
        self._held = None
        self._base, self._writes, self._identity, self._node = marks

    def is_the_input(self, tensor: Tensor) -> bool:
        """Tell whether autograd holds this very tensor. Of an operator's result it holds only an alias."""
        is_same = self._identity == id(tensor) and self._base() is base_of(tensor)
        return is_same and node_number_of(tensor) != self._node

    def become(self, view: View) -> None:
        self.view.value = view.value
        self.view.layout = view.layout
        self.latest = view.value

    def follow(self, successor: Value) -> None:
        self.latest = successor
        self._held = self._base()  # type: ignore[assignment]

    def settle(self, state: Container[Value]) -> None:
        """`state` is the buffers that the block has written to, and that its next call may write to."""
        if self._held is not None and write_count(self._held) != self._writes:
            return
        self.view.value = self.latest
        if self.latest in state and (base := self._base()) is not None:
            self.view.live = base.detach(), self._writes
