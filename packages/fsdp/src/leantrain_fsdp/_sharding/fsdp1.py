"""Shard with torch's `FullyShardedDataParallel`, and correct where it differs from one process.

A unit's parameters are views of one *flat* parameter, and their gradients of its gradient. That is this
rank's part, or under `no_sync` the whole.
"""

import functools
import itertools
import re
import weakref
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from .. import _compat
from .._compat import FlatUnit
from .._flat_steps import is_in_pieces, step_in_pieces
from .._layout import Layout
from .gradient_sync import GradientSync, hide_the_gradient, retire, retire_state_of
from .hooked import UNCOMPILABLE, bases_of, reduce_dtype_of

_NEEDS_WHOLE_WEIGHTS = re.compile("Adafactor|LBFGS|Muon|Shampoo|LAMB|Lamb|LARS")


class Fsdp1Sharder:
    """Wraps each unit in torch's `FullyShardedDataParallel`."""

    def __init__(
        self, model: nn.Module, units: list[nn.Module], layout: Layout, use_orig_params: bool
    ) -> None:
        if model is not _compat.uncompiled(model):
            raise ValueError("Shard the model first, and then pass the wrapper to torch.compile.")
        self.model = model
        self.layout = layout
        self.use_orig_params = use_orig_params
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
        kind = _Fsdp1GradientSync if self.use_orig_params else _FlatGradientSync
        gradient_sync = vars(self.model)["_gradient_sync"] = kind(self.layout, wrapper, self.units)
        if self.use_orig_params:
            vars(wrapper)["zero_grad"] = functools.partial(gradient_sync.zero_grad, self.model)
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


class _Fsdp1GradientSync(GradientSync):
    def __init__(self, layout: Layout, wrapper: Any, units: list[FlatUnit]) -> None:
        super().__init__(layout, [parameter for unit in units for parameter in unit.parameters])
        self._no_sync = weakref.WeakMethod(wrapper.no_sync)
        self._units = units
        self._fresh = set[Tensor](self.parameters)  # These have had no gradient since theirs was None.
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

    def settle(self, stepping: set[int], optimizer: Optimizer) -> None:
        self._refuse_statistics_of_whole_weights(stepping, optimizer)
        super().settle(stepping, optimizer)

    def _refuse_statistics_of_whole_weights(self, stepping: set[int], optimizer: Optimizer) -> None:
        name = type(optimizer).__name__
        if _NEEDS_WHOLE_WEIGHTS.search(name) and not stepping.isdisjoint(map(id, self.parameters)):
            raise RuntimeError(
                f'{name} takes statistics of whole weights, and under "fsdp1" it would see only flat pieces. '
                "Use an optimizer that treats each element alone, such as AdamW."
            )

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


class _FlatGradientSync(_Fsdp1GradientSync):
    """Without `use_orig_params` the optimizer has the flat parameters, of which a piece may be unused."""

    def __init__(self, layout: Layout, wrapper: object, units: list[FlatUnit]) -> None:
        super().__init__(layout, wrapper, units)
        # This tells which pieces this rank has used since the flat gradient was None.
        self._used: dict[Tensor, list[bool]] = {}
        self._last_backward: dict[Tensor, int] = {}

    def _note(self, unit: FlatUnit, used: list[bool]) -> None:
        (flat,) = unit.parameters
        number = _compat.current_backward()
        if flat in self._used and not (unit.has_no_gradient() and self._last_backward[flat] != number):
            used = [now or before for now, before in zip(used, self._used[flat], strict=True)]
        self._used[flat] = used
        self._last_backward[flat] = number

    @torch.no_grad()
    def settle(self, stepping: set[int], optimizer: Optimizer) -> None:
        self._refuse_statistics_of_whole_weights(stepping, optimizer)
        flats = [each for each in self.parameters if id(each) in stepping and each.grad is not None]
        self.refuse_if_held_back(flats)
        self.reshard()
        if not flats:
            return
        places = [_compat.places_in_the_shard(flat) for flat in flats]
        own = [self._used.get(flat, [True] * len(each)) for flat, each in zip(flats, places, strict=True)]
        votes = torch.zeros(sum(map(len, own)), dtype=torch.int32, device=self.layout.device)
        is_unused = [not used for each in own for used in each]
        # A rank that has used everything knows the answer, and does not wait for the device.
        if any(is_unused):
            gradients = [flat.grad[place] for flat, each in zip(flats, places, strict=True) for place in each]  # type: ignore[index]
            for index in itertools.compress(itertools.count(), is_unused):
                votes[index] = ~gradients[index].any()  # The user may have added to a gradient.
        self._keep_if_unanimous(votes)
        unanimous = iter(votes.tolist() if any(is_unused) and _compat.has_values(votes) else [0] * len(votes))
        for flat, each in zip(flats, places, strict=True):
            used = [not next(unanimous) for _ in each]
            if not all(used) or is_in_pieces(optimizer, flat):
                step_in_pieces(optimizer, flat, used)
                hide_the_gradient(flat, optimizer)
