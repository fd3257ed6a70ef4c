"""Shard with torch's `FullyShardedDataParallel`, and correct where it differs from one process.

A unit's parameters are views of one *flat* parameter, and their gradients of its gradient. That is this
rank's part, or under `no_sync` the whole.
"""

import functools
import weakref
from typing import Any

from torch import Tensor, nn

from .. import _compat
from .._compat import FlatUnit
from .._layout import Layout
from .hooked import UNCOMPILABLE, bases_of, reduce_dtype_of
from .ledger import Ledger, retire, retire_state_of


class Fsdp1Sharder:
    """Wraps each unit in torch's `FullyShardedDataParallel`."""

    def __init__(
        self, model: nn.Module, units: list[nn.Module], layout: Layout, use_orig_params: bool
    ) -> None:
        if model is not _compat.uncompiled(model):
            raise ValueError("Shard the model first, and then pass the wrapper to torch.compile.")
        self.model, self.layout, self.use_orig_params = model, layout, use_orig_params
        self.units: list[_compat.FlatUnit] = []
        if not use_orig_params and any(map(_compat.is_compiled, model.modules())):
            raise ValueError(UNCOMPILABLE)
        if layout.shard_group.size() == 1 < layout.mesh.size():
            raise ValueError(
                '"fsdp1" would not average over replicas of one shard each. Use mode="fsdp2", or DDP.'
            )
        in_blocks = {parameter for unit in units for parameter in unit.parameters()}
        own = [parameter for parameter in model.parameters() if parameter not in in_blocks]
        for parameters in (own, *(list(unit.parameters()) for unit in units)):
            if len({parameter.dtype for parameter in parameters}) > 1:
                raise ValueError('"fsdp1" needs one dtype in each block, and in the rest. Use mode="fsdp2".')
            if not use_orig_params and len({parameter.requires_grad for parameter in parameters}) > 1:
                raise ValueError("Frozen parameters beside trained ones need use_orig_params=True.")

    def shard_block(self, block: nn.Module) -> None:
        modules = self.model.named_modules(remove_duplicate=False)
        paths = [path.rpartition(".") for path, module in modules if module is block]
        places = [(self.model.get_submodule(parent), name) for parent, _, name in paths]
        wrapper = self._wrap(block)
        for parent, name in places:
            setattr(parent, name, wrapper)

    def shard_root(self) -> nn.Module:
        wrapper = self._wrap(self.model)
        vars(self.model)["_wrapper"] = weakref.ref(wrapper)
        ledger = vars(self.model)["_ledger"] = _Fsdp1Ledger(self.layout, wrapper, self.units)
        if self.use_orig_params:
            vars(wrapper)["zero_grad"] = functools.partial(ledger.zero_grad, self.model)
        return wrapper

    def _wrap(self, unit: nn.Module) -> nn.Module:
        from torch.distributed.fsdp import FullyShardedDataParallel, MixedPrecision, ShardingStrategy

        layout = self.layout
        strategy = _compat.FSDP1_STRATEGIES[layout.mesh.ndim - 1][layout.reshard_after_forward]
        precision = MixedPrecision(
            layout.param_dtype, reduce_dtype_of(unit, layout), cast_root_forward_inputs=False
        )
        flattened = {parameter for each in self.units for parameter in each.parameters}
        (retire_state_of if self.use_orig_params else retire)(set(unit.parameters()) - flattened)
        wrapper = FullyShardedDataParallel(
            unit,
            device_mesh=layout.mesh,
            device_id=layout.device,
            sharding_strategy=ShardingStrategy[strategy],
            mixed_precision=precision,
            use_orig_params=self.use_orig_params,
        )
        _compat.widen_fsdp1_backward_hooks(wrapper, bases_of)
        self.units += _compat.FlatUnit.of(wrapper)
        return wrapper


class _Fsdp1Ledger(Ledger):
    def __init__(self, layout: Layout, wrapper: Any, units: list[FlatUnit]) -> None:
        super().__init__(layout, [parameter for unit in units for parameter in unit.parameters])
        self._no_sync, self._units = weakref.WeakMethod(wrapper.no_sync), units
        self._fresh = set[Tensor](self.parameters)  # which have had no gradient since theirs was None
        for unit in units:
            unit.before_each_pass(functools.partial(self._review, unit))
            unit.on_gradients(functools.partial(self._note, unit))

    def no_sync(self) -> Any:
        return self._no_sync()()  # type: ignore[misc]

    def held_back(self) -> list[Tensor]:
        whole = [unit for unit in self._units if unit.holds_whole_gradient()]
        return [parameter for unit in whole for parameter in unit.parameters if parameter.grad is not None]

    def reshard(self) -> None:
        for unit in self._units:
            unit.free_whole_weights()

    def _review(self, unit: FlatUnit) -> None:
        """Zero the flat gradient where a parameter's was set to None. FSDP1 does only in some states."""
        cleared = [each.grad is None and each not in self._fresh for each in unit.parameters]
        self._fresh.update(each for each in unit.parameters if each.grad is None)
        unit.zero_gradients(cleared)

    def _note(self, unit: FlatUnit, used: list[bool]) -> None:
        for parameter, is_used in zip(unit.parameters, used, strict=True):
            if is_used and parameter.requires_grad:
                self.filled.discard(parameter)
            elif parameter in self._fresh and parameter.requires_grad:
                self.filled.add(parameter)
        self._fresh.difference_update(unit.parameters)
