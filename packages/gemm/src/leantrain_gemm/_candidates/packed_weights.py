"""Keep frozen weights *packed* in oneDNN's own layout, and notice when one changes.

torch's version counter misses writes through `.data` and NumPy. So each use multiplies the weight by a fixed
vector, and compares that *fingerprint*: a change that it misses is lost in the rounding of a product too.
"""

import functools
import weakref
from typing import NamedTuple

import torch
from torch import Tensor, UntypedStorage

from .. import _compat
from .._gemm import Gemm, run_default
from .._problem import Problem
from .._settings import MIB, settings


class _Packed(NamedTuple):
    weight: Tensor
    nbytes: int
    fingerprint: Tensor


_cache: "weakref.WeakKeyDictionary[UntypedStorage, dict[object, _Packed]]" = weakref.WeakKeyDictionary()


def supports(problem: Problem) -> bool:
    fits = problem.nbytes[1] <= settings.packed_mib * MIB
    return fits and "frozen" in problem.flags and problem.dtype == "float32"


def make_room(gemm: Gemm) -> str:
    """Free all packed weights for the one that is about to be timed.

    They are packed again when they are used.
    """
    release()
    return ""


def run(gemm: Gemm) -> None:
    weight = gemm.b.mT
    views = _cache.setdefault(weight.untyped_storage(), {})
    view = weight.storage_offset(), weight.shape, weight.stride()
    if view not in views and held_bytes() + weight.nbytes > settings.packed_mib * MIB:
        run_default(gemm)
        return
    fingerprint = weight.mv(_probe(weight.shape[1]))
    if view not in views or not fingerprint.equal(views[view].fingerprint):
        views.pop(view, None)
        packed = _Packed(*_compat.onednn_pack(weight, len(gemm.a)), fingerprint)
        if held_bytes() + packed.nbytes <= settings.packed_mib * MIB:  # Padding may have made it larger.
            views[view] = packed
    else:
        packed = views[view]
    gemm.store(_compat.onednn_linear(gemm.a, packed.weight))


def held_bytes() -> int:
    return sum(packed.nbytes for views in list(_cache.values()) for packed in views.values())


def trim() -> None:
    if held_bytes() > settings.packed_mib * MIB:
        release()


def release() -> None:
    _cache.clear()


@functools.lru_cache(64)
def _probe(size: int) -> Tensor:
    return torch.empty(size, dtype=torch.float32, device="cpu").uniform_(1, 2, generator=torch.Generator())
