"""Find the tensors, modules and optimizers among all of Python's objects."""

import gc
import inspect
import itertools
import sys
import traceback
import weakref

from torch import Tensor, nn
from torch.optim import Optimizer

_KINDS = Tensor, Optimizer, nn.Module
_FROZEN_BY_PYTHON = 1000  # Python 3.12 counts a few hundred of its own objects as frozen.
_most_frozen = 0
_frozen: list[weakref.ref[object]] = []


def torch_objects() -> list[object]:
    """Return all of them, some perhaps twice."""
    global _most_frozen
    # `gc.freeze`, which vLLM calls, takes objects off the collector's list. Thawing them would undo what the
    # program wanted, so they are found once by following references, and then remembered.
    count = gc.get_freeze_count()
    if count > _most_frozen + _FROZEN_BY_PYTHON or count < _most_frozen // 2:
        _frozen[:] = map(weakref.ref, _of_the_kinds(_reachable()) if count > _FROZEN_BY_PYTHON else ())
        _most_frozen = count
    return _of_the_kinds(gc.get_objects()) + [
        item for reference in _frozen if (item := reference()) is not None
    ]


def _of_the_kinds(objects: list[object]) -> list[object]:
    kinds: set[type] = set(_KINDS)
    new = kinds.copy()
    while new := set[type]().union(*map(type.__subclasses__, new)) - kinds:
        kinds |= new
    # There may be a million objects, so they are visited once, by loops that run in C.
    return list(itertools.compress(objects, map(kinds.__contains__, map(type, objects))))


def _reachable() -> list[object]:
    found: dict[int, object] = {}
    frontier = [sys.modules, *_local_variables(), *gc.get_objects()]
    while frontier := [item for item in frontier if id(item) not in found and item is not found]:
        new = dict(zip(map(id, frontier), frontier, strict=True))
        found.update(new)
        frontier = list(filter(gc.is_tracked, gc.get_referents(*new.values())))
    return list(found.values())


def _local_variables() -> list[object]:
    values: list[object] = []
    for top in sys._current_frames().values():
        for frame, _ in traceback.walk_stack(top):
            if frame.f_globals is not globals():
                variables = frame.f_locals
                values += variables.values()
                # Before Python 3.13 a function's frame keeps this copy, and so would keep its tensors alive.
                # With more than three references, the function has asked for `locals()` itself.
                is_a_copy = type(variables) is dict and frame.f_code.co_flags & inspect.CO_OPTIMIZED
                if is_a_copy and sys.getrefcount(variables) <= 3:
                    variables.clear()
    return values
