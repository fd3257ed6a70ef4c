"""Shard with torch's `fully_shard`, and correct where it differs from one process.

While a unit is gathered, its modules hold whole *stand-ins* in place of the sharded parameters.
"""

import functools
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from .. import _compat
from .._compat import reshard
from .._layout import Layout
from .gradient_sync import GradientSync, retire
from .hooked import bases_of, reduce_dtype_of
from .placeholders import Placeholders
from .units import refuse_scalars


class Fsdp2Sharder:
    """Shards each unit with torch's `fully_shard`."""

    def __init__(
        self, model: nn.Module, units: list[nn.Module], layout: Layout, use_orig_params: bool
    ) -> None:
        self.model = model
        self.root = _compat.uncompiled(model)
        self.layout = layout
        self.units = [*units, self.root]
        self.fully_shard, self.precision = _compat.fsdp2()
        _refuse_containers(self.units)
        refuse_scalars(model)
        _check_averaging(layout)

    def shard_block(self, block: nn.Module) -> None:
        self._shard(block, self.layout.reshard_after_forward)

    def shard_root(self) -> nn.Module:
        self._shard(self.root, False)  # Its backward comes straight after its forward.
        gradient_sync = vars(self.root)["_gradient_sync"] = _Fsdp2GradientSync(
            self.layout, self.root, self.units
        )
        for each in (self.model, self.root):
            vars(each)["zero_grad"] = functools.partial(gradient_sync.zero_grad, each)
        return self.model

    def _shard(self, unit: nn.Module, reshards: bool) -> None:
        precision = self.precision(
            self.layout.param_dtype, reduce_dtype_of(unit, self.layout), cast_forward_inputs=False
        )
        before = set(unit.parameters())
        self.fully_shard(unit, mesh=self.layout.mesh, reshard_after_forward=reshards, mp_policy=precision)
        retire(before - set(unit.parameters()))
        _compat.widen_fsdp2_backward_hooks(unit, bases_of)


class _Fsdp2GradientSync(GradientSync):
    def __init__(self, layout: Layout, root: Any, units: list[nn.Module]) -> None:
        super().__init__(layout, root.parameters())
        self._root = root
        self._placeholders = Placeholders(self._drop)
        self._records: dict[Any, Any] = {}  # FSDP2's own, of each parameter
        # This tells which parameters of each group trained when it was last used.
        self._trained: dict[Any, list[bool]] = {}
        self._waiting: set[Any] = set()  # These groups have held gradients back.
        for group, unit in {group: each for each in units for group in _compat.fsdp2_groups(each)}.items():
            _compat.call_before(group, "pre_forward", self._before_forward)
            _compat.call_before(group, "reshard", self._follow_freezing)
            _compat.call_before(group, "pre_backward", self._before_backward)
            _compat.call_before(group, "post_backward", self._before_reduction)
            _compat.call_before(group, "post_backward", functools.partial(_compat.end_fsdp2_backward, unit))
            # Such a group has never run.
            _compat.call_before(group, "post_backward", lambda group: group not in self._trained)

    @contextmanager
    def no_sync(self) -> Iterator[None]:
        self._root.set_requires_gradient_sync(False)
        try:
            yield
        finally:
            self._root.set_requires_gradient_sync(True)

    def held_back(self) -> list[Tensor]:
        return self._placeholders.outstanding()

    def reshard(self) -> None:
        for group in self._trained:
            if group.is_unsharded:
                reshard(self._root)

    def _before_forward(self, group: Any) -> None:
        if group not in self._trained:  # Only now are its parameters final.
            self._trained[group] = [record.sharded_param.requires_grad for record in group.fsdp_params]
            self._records.update({record.sharded_param: record for record in group.fsdp_params})
            self.parameters = list(dict.fromkeys([*self.parameters, *self._records]))
        self._follow_freezing(group)

    def _follow_freezing(self, group: Any) -> None:
        """Take in a change of `requires_grad`, whether it was made on the shard or on its stand-in."""
        trained = self._trained.get(group, [])
        is_whole = group.is_unsharded
        for index, (record, before) in enumerate(zip(group.fsdp_params, trained, strict=False)):
            both = (record.sharded_param, record.unsharded_param) if is_whole else (record.sharded_param,)
            if both[0].requires_grad != before or both[-1].requires_grad != before:
                trained[index] = not before
                for parameter in both:
                    parameter.requires_grad_(not before)
                _compat.refresh_fsdp2_dtypes(group)

    def _before_backward(self, group: Any) -> None:
        parameters = [record.sharded_param for record in group.fsdp_params]
        if group.reduce_grads:
            self._placeholders.take_back(parameters if group in self._waiting else ())
        else:
            self._waiting.add(group)
            self._placeholders.review(parameters)
            self._placeholders.hand_out(parameters)

    def _before_reduction(self, group: Any) -> None:
        if not (group.is_unsharded or (group in self._waiting and group.reduce_grads)):
            return
        self._before_backward(group)
        if not group.reduce_grads:
            return
        self._waiting.discard(group)
        records = [record for record in group.fsdp_params if record.sharded_param.requires_grad]
        for record in records:
            if _whole_gradients(record):
                self.filled.discard(record.sharded_param)
                continue
            if record.sharded_param.grad is None:
                self.filled.add(record.sharded_param)
            # Workaround (no fix up to torch 2.16): ranks with different experts would exchange buffers of
            # different sizes, https://github.com/pytorch/pytorch/issues/158719.
            record.unsharded_param.grad = torch.zeros_like(
                whole := record.unsharded_param, dtype=getattr(whole, "grad_dtype", None)
            )
        # Workaround (no fix up to torch 2.16): after accumulating in mixed precision the gradients may be of
        # two dtypes, https://github.com/pytorch/pytorch/issues/196996.
        if any(record.unsharded_accumulated_grad is not None for record in records):
            for record in records:
                if record.unsharded_accumulated_grad is None:
                    record.to_accumulated_grad_if_needed()

    def _drop(self, parameter: Tensor, to_none: bool, was_placeholder: bool) -> None:
        record = self._records[parameter]
        if to_none:
            record.unsharded_param.grad = None
            if record.unsharded_accumulated_grad is not None:  # Newer versions do not keep this apart.
                record.unsharded_accumulated_grad = None
        elif was_placeholder and not _whole_gradients(record):
            self.filled.add(parameter)
        for gradient in _whole_gradients(record):
            gradient.zero_()


def _whole_gradients(record: Any) -> list[Tensor]:
    gradients = record.unsharded_param.grad, record.unsharded_accumulated_grad
    return [gradient for gradient in gradients if gradient is not None]


def _refuse_containers(units: list[nn.Module]) -> None:
    """Raise now, since `fully_shard` would only on reaching one, when the blocks before it are sharded."""
    for unit in units:
        if isinstance(unit, nn.ModuleList | nn.ModuleDict) and not _compat.FSDP2_TAKES_CONTAINERS:
            feature = f'"fsdp2" on {type(unit).__name__}, which is a ModuleList or ModuleDict,'
            raise _compat.too_old_for(feature, "2.12")


def _check_averaging(layout: Layout) -> None:
    """Refuse a gloo that returns the sum when it is asked for the average."""
    # Workaround (drop with torch 2.9): gloo cannot average, https://github.com/pytorch/pytorch/issues/162338.
    group = layout.shard_group
    if layout.device.type != "cpu" or dist.get_backend(group) == "fake":
        return
    try:
        _compat.reduce_scatter(result := torch.zeros(1), torch.ones(group.size()), dist.ReduceOp.AVG, group)
    except RuntimeError as error:
        if "AVG" not in str(error):
            raise
    if not 0.99 < result.item() < 1.01:
        raise RuntimeError(
            f'"fsdp2" on a CPU needs a gloo that can average, as from torch 2.9; found {torch.__version__}. '
            'Use mode="fsdp1".'
        )
