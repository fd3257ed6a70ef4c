"""Offload or drop what a compiled block saves, from outside its graph, by hooks on the saved tensors.

A dropped input comes back by a *rerun* of the block that made it.
"""

import itertools
from contextlib import ExitStack
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, UntypedStorage, nn

from .. import _compat
from .._eager.replay import RandomState, Value, View, default_generator
from .._offloading.offloader import offloader_for
from .._policy import Policy
from .._policy.operators import tensors_in
from .._tiling.replicas import state_of
from .._weak import weakly

# Outputs of blocks with `recompute_output`, and their write counts, for as long as they exist.
_handed_on: "WeakKeyDictionary[UntypedStorage, tuple[Value, int]]" = WeakKeyDictionary()


def awaits_a_reader() -> bool:
    return len(_handed_on) > 0


class CompiledBlockHooks(torch.autograd.graph.saved_tensors_hooks):
    """Stands around one call of a compiled block."""

    def __init__(
        self, block: nn.Module, policy: Policy, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> None:
        self._block = block
        self._policy = policy
        self._inputs = (args, kwargs)
        self._values: dict[UntypedStorage, tuple[Value, Tensor]] = {}
        self._writes = list(map(_compat.write_count, tensors_in(self._inputs)))
        self._rerun = _Rerun(block, args, kwargs, self._view_of) if policy.recompute_output else None
        # Autograd holds on to its hooks, and must not hold this call's tensors.
        super().__init__(weakly(self._pack), _unpack)

    def __enter__(self) -> "CompiledBlockHooks":  # type: ignore[override]
        super().__enter__()
        return self

    def close(self, outputs: object) -> str | None:
        """Send off or guard what was saved, and hand the outputs on. Return why they must be kept, if so."""
        shared = [tensor for tensor in tensors_in(self._inputs) if tensor.grad_fn is None]
        stay = itertools.chain(shared, tensors_in(outputs), self._block.parameters(), self._block.buffers())
        staying = {tensor.untyped_storage() for tensor in stay if _compat.has_plain_storage(tensor)}
        for storage, (value, tensor) in self._values.items():
            is_a_weight = isinstance(_compat.base_of(tensor), nn.Parameter)
            is_sent = self._policy.offload and storage not in staying and not is_a_weight
            if is_sent and value.is_unchanged() and (offloader := offloader_for(tensor)):
                value.offload(offloader, tensor)
        self._values.clear()
        if self._rerun is None:
            return None
        if self._writes != list(map(_compat.write_count, tensors_in(self._inputs))):
            return "it writes to its input"
        if (reason := self._rerun.obstacle()) is not None:
            return reason
        given = {
            tensor.untyped_storage()
            for tensor in tensors_in(self._inputs)
            if _compat.has_plain_storage(tensor)
        }
        for position, tensor in enumerate(tensors_in(outputs)):
            if _compat.has_plain_storage(tensor) and (storage := tensor.untyped_storage()) not in given:
                _handed_on[storage] = _Dropped(storage, self._rerun, position), _compat.write_count(tensor)
        return None

    def _pack(self, tensor: Tensor) -> View | Tensor:
        if type(tensor) not in (Tensor, nn.Parameter) or not _compat.has_plain_storage(tensor):
            return tensor if tensor.grad_fn is None else tensor.detach()
        view = self._view_of(tensor)
        if not isinstance(view.value, _Dropped):
            # Writes count from now, since a graph's writes to its inputs follow after it.
            view.value.watch(tensor)
        return view

    def _view_of(self, tensor: Tensor) -> View:
        storage = tensor.untyped_storage()
        value, writes = _handed_on.get(storage, (None, 0))
        if value is None or writes != _compat.write_count(tensor):
            value = self._values.setdefault(storage, (Value(storage), tensor))[0]
            if value.storage is None:
                value.watch(tensor)
        return View(tensor, value)


def _unpack(packed: View | Tensor) -> Tensor:
    return packed.on(packed.value.load()) if isinstance(packed, View) else packed


class _Rerun:
    """Calls a block's compiled forward again, from the same inputs and random state."""

    def __init__(self, block: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], view_of: Any) -> None:
        def held(tensor: Tensor) -> Any:
            return (
                _Input(view_of(tensor))
                if tensor.grad_fn is not None and _compat.has_plain_storage(tensor)
                else tensor
            )

        self._block = block
        self._inputs = _compat.tree_map_only(Tensor, held, (args, kwargs))
        self._state = state_of(block, 0)
        self._writes = self._write_counts()
        devices = {torch.device("cpu"), *(tensor.device for tensor in tensors_in((args, kwargs)))}
        self._random = [RandomState.of(each) for each in map(default_generator, devices)]
        self._autocasts = [
            (device.type, torch.get_autocast_dtype(device.type), torch.is_autocast_enabled(device.type))
            for device in devices
        ]

    def obstacle(self) -> str | None:
        if any(map(_compat.has_hooks, self._block.modules())):
            return "it has hooks, as FSDP's, which would run again"
        if self._state != state_of(self._block, 0) or self._writes != self._write_counts():
            return "its forward changes its state"
        if not all(isinstance(leaf, _PLAIN_DATA) for leaf in _compat.tree_leaves(self._inputs)):
            return "it gets an object, such as a cache, that its forward may change"
        return None

    def outputs(self) -> list[Tensor]:
        if self.obstacle() is not None:
            raise RuntimeError(
                f"A {type(self._block).__name__} or its input has changed since forward, so backward cannot "
                "compute its output again. Change modes and weights after backward."
            )
        args, kwargs = _compat.tree_map_only(_Input, _Input.load, self._inputs)
        # With gradients on, for the same graph. Nobody will read what that saves.
        forgetting = torch.autograd.graph.saved_tensors_hooks(lambda _: None, _unpack)
        with torch.enable_grad(), forgetting, ExitStack() as contexts:
            for state in self._random:
                contexts.enter_context(state.restored())
            for autocast in self._autocasts:
                contexts.enter_context(torch.autocast(*autocast))
            return tensors_in(_compat.compiled_call_of(self._block)(*args, **kwargs))

    def _write_counts(self) -> list[int]:
        others = [leaf for leaf in _compat.tree_leaves(self._inputs) if isinstance(leaf, Tensor)]
        return list(map(_compat.write_count, [*self._block.parameters(), *self._block.buffers(), *others]))


class _Input:
    def __init__(self, view: View) -> None:
        self._view = view

    def load(self) -> Tensor:
        return _unpack(self._view).detach().requires_grad_()


class _Dropped(Value):
    """Stands for an output of a block that is run again when backward needs it."""

    __slots__ = ("_position", "_rerun")

    def __init__(self, storage: UntypedStorage, rerun: _Rerun, position: int) -> None:
        super().__init__(storage)
        self._rerun: _Rerun | None = rerun
        self._position = position

    def load(self) -> UntypedStorage:
        if self._rerun is not None:
            self.storage = self._rerun.outputs()[self._position].untyped_storage()
            self._rerun = None
        return super().load()


_PLAIN_DATA = (Tensor, _Input, int, float, str, type(None))
