"""Keep results that a tape could recompute, until someone needs their memory.

So a batch of unknown size need not bet. If its results fit, backward recomputes nothing. If they do not, they
are dropped in the middle of the step, and backward replays them as it would have anyway.
"""

import weakref
from collections.abc import Callable

from torch import Tensor

from .._compat import write_count
from .replay import View


class SpareResults:
    """Holds the spare results of one call of a block, weakly, so that backward frees each after its use."""

    def __init__(self) -> None:
        self.has_been_read = False
        self._spares: weakref.WeakSet[_Spare] = weakref.WeakSet()

    def add(self, tensor: Tensor, view: View, replay: Callable[[], Tensor]) -> Callable[[], Tensor]:
        """Return what gives backward this saved tensor, by `replay` if it has to."""
        spare = _Spare(self, tensor, view, replay)
        self._spares.add(spare)
        return spare

    def drop(self) -> bool:
        """Free the results, unless their backward has begun and is freeing them anyway."""
        for spare in () if self.has_been_read else self._spares:
            spare.tensor = None
        return not self.has_been_read


class _Spare:
    def __init__(self, owner: SpareResults, tensor: Tensor, view: View, replay: Callable[[], Tensor]) -> None:
        self.tensor: Tensor | None = tensor.detach()
        self._owner = owner
        self._view = view
        self._value = view.value
        self._writes = write_count(tensor)
        self._replay = replay

    def __call__(self) -> Tensor:
        self._owner.has_been_read = True
        # After a write, only the tape knows which content plain autograd would have seen.
        if (
            self.tensor is None
            or self._view.value is not self._value
            or write_count(self.tensor) != self._writes
        ):
            return self._replay()
        return self.tensor
