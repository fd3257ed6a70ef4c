"""Run one rank of any world in one process, on *fake* tensors, which have no data."""

import dataclasses
import sys
import weakref
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, UntypedStorage

from .. import _compat
from .._common.made_up_values import MadeUpValues
from .._common.patching import replaced
from .._common.prediction import announced
from .step_report import TraceReport, trace_report


def dry_run(build: Callable[[], Callable[[], object]], world_size: int) -> TraceReport:
    """Return the report and the peak memory of rank 0, from one process that allocates nothing.

    The peak is that of the second step in eager mode, with weights, optimizer state and the collectives'
    buffers. Values are made up, and routers send equally many tokens to each expert.

    Args:
        build: makes the model on the CPU or the meta device, shards it, makes the optimizer, and returns a
            training step. It has to give any `mesh` as a shape.
        world_size: the number of ranks.

    Raises:
        RuntimeError: this process has a process group already.
    """
    if type(world_size) is not int or world_size < 1:
        raise ValueError(f"world_size must be a whole number from 1, got {world_size!r}.")
    if dist.is_initialized():
        raise RuntimeError("dry_run makes its own process group. Call it before init_process_group.")
    with _fake_world(world_size):
        values = _WithValues()
        memory = _StorageCounter()
        with values, memory.watching():
            step = build()
            if not callable(step):
                raise TypeError(f"build must return the step, a function; got {type(step).__name__}.")
            with _masks_as_in_a_real_step():
                step()  # The optimizer makes its state.
                memory.peak = memory.level
                step()
        with (
            values if _compat.MODES_LET_COMPILED_CODE_RUN else nullcontext(),
            torch.compiler.set_stance(force_backend="aot_eager"),
        ):
            return dataclasses.replace(trace_report(step), peak_bytes=memory.peak)


@contextmanager
def _fake_world(world_size: int) -> Iterator[None]:
    dist.init_process_group("fake", store=_compat.fake_process_group_store(), rank=0, world_size=world_size)
    try:
        with _compat.with_fake_tensors():
            yield
    finally:
        dist.destroy_process_group()
        torch.compiler.reset()


def _masks_as_in_a_real_step() -> AbstractContextManager[None]:
    """For fake tensors transformers would build a square mask where a real step gets by without one."""
    utilities = sys.modules.get("transformers.utils.import_utils")
    return nullcontext() if utilities is None else replaced(utilities, "is_fake_tensor", lambda _: False)


class _WithValues(_compat.ObservingMode):
    """Makes up the values that a step reads, and lets a batch on the meta device meet the model."""

    def __init__(self) -> None:
        super().__init__()
        self._values = MadeUpValues(_compat.call_on_fake_tensors)

    def __torch_dispatch__(
        self, op: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if any(kind.__name__ == "DTensor" for kind in types):
            return NotImplemented
        if not hasattr(op, "overloadpacket"):  # This is a higher-order operator, such as a checkpoint.
            return op(*args, **kwargs)
        inputs = _compat.tensors_in((args, kwargs))
        if len({tensor.is_meta for tensor in inputs}) > 1:
            args, kwargs = _compat.tree_map_only(
                Tensor,
                lambda each: torch.empty_like(each, device="cpu") if each.is_meta else each,
                (args, kwargs),
            )
        return self._values.call(op, args, kwargs, inputs)


class _StorageCounter(_compat.TorchDispatchMode):
    """Follows the bytes of all live storages, and their peak.

    FSDP frees and allocates by resizing a storage, which is no operator. To the other packages this is a
    `Prediction`.
    """

    runs_on = device = torch.device("cpu")
    seconds = 0.0

    def __init__(self) -> None:
        super().__init__()
        self.level = 0
        self.peak = 0
        self._sizes: dict[weakref.ref[UntypedStorage], int] = {}

    @contextmanager
    def watching(self) -> Iterator[None]:
        resize = UntypedStorage.resize_

        def resize_and_count(storage: UntypedStorage, size: int) -> UntypedStorage:
            resize(storage, size)
            self._count(storage)
            return storage

        counting_resizes = replaced(UntypedStorage, "resize_", resize_and_count)
        with torch.compiler.set_stance("force_eager"), counting_resizes, announced(self), self:
            yield

    def __torch_dispatch__(
        self, op: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if any(kind.__name__ == "DTensor" for kind in types):
            return NotImplemented
        result = op(*args, **(kwargs or {}))
        for tensor in result if isinstance(result, list | tuple) else [result]:
            if isinstance(tensor, Tensor) and not op.is_view and _compat.stands_for_memory(tensor):
                self._count(tensor.untyped_storage())
        if "c10d" in op.namespace and "wait" not in str(op):  # gloo works on a copy.
            buffers = [item.nbytes for item in (*args, result) if isinstance(item, Tensor)]
            self.peak = max(self.peak, self.level + max(buffers, default=0))
        return result

    def _count(self, storage: UntypedStorage) -> None:
        key = weakref.ref(storage, self._forget)
        self.level += storage.nbytes() - self._sizes.get(key, 0)
        self._sizes[key] = storage.nbytes()
        self.peak = max(self.peak, self.level)

    def _forget(self, key: weakref.ref[UntypedStorage]) -> None:
        self.level -= self._sizes.pop(key, 0)
