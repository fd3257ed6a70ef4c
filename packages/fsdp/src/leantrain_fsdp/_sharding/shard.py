"""Shard a model in any mode, with one call.

Each mode has a *sharder*. Making one checks the model; it then shards each block, and the root last.
"""

import functools
from typing import Any, Literal

import torch
import torch.distributed as dist
from torch import Tensor, nn

from .. import _compat
from .._layout import Layout, find_layout, mesh_for, wrapper_of
from .._storage.weights import Source, WeightLoader, leave_the_meta_device_in_a_dry_run
from .fsdp1 import Fsdp1Sharder
from .fsdp2 import Fsdp2Sharder
from .gradient_sync import retire
from .hooked import guard_the_order
from .traced import TracedSharder
from .units import Blocks, find_units

_MODES: dict[str, type[Fsdp2Sharder | TracedSharder | Fsdp1Sharder]] = {
    "fsdp2": Fsdp2Sharder,
    "traced": TracedSharder,
    "fsdp1": Fsdp1Sharder,
}


def shard(
    model: nn.Module,
    blocks: Blocks,
    *,
    mode: Literal["fsdp2", "traced", "fsdp1"] = "fsdp2",
    mesh: object = None,
    param_dtype: torch.dtype | None = None,
    reduce_dtype: torch.dtype | None = None,
    reshard_after_forward: bool = True,
    weights: Source | None = None,
    overlap: bool = False,
    use_orig_params: bool = True,
    cast_inputs: bool = True,
) -> nn.Module:
    """Shard parameters, gradients and optimizer state over the ranks. Make the optimizer afterwards.

    Gradients are averaged. A parameter that one rank does not use counts as zeros there, but each rank must
    use some trained parameter of the root, and of every block that has any. One that no rank has used is left
    alone by the optimizer, at the price of a small all-reduce, so all ranks must take each step. Parameters
    may be frozen and unfrozen between steps. Optimizers that need a whole matrix raise: Adafactor, Muon and
    LBFGS.

    Any kind of checkpoint may surround a block or lie inside it. With plain `torch.compile` around
    checkpointed layers of transformers, set
    ``torch._dynamo.config.skip_fwd_side_effects_in_bwd_under_checkpoint``.

    - "traced" gathers weights again in a compiled backward. In eager mode autograd keeps them, unless a
      checkpoint surrounds the block. Call the model or a block, and not a layer inside one. From torch 2.13
      it corrects the partitioner for the process, which would fail on a random op beside a DTensor.
    - "fsdp1" has the plain names only in ``state_dict()``. It raises on a reentrant checkpoint inside a
      block, on a block that runs only under `no_sync`, and on a mesh of ``(replicas, 1)``.

    Args:
        model: with the same weights on every rank, or on the meta device.
        blocks: each is gathered for its own call. All else is gathered with the root.
        mode: "fsdp2" is `fully_shard`; "traced" has its collectives inside the compiled graph; "fsdp1" is
            `FullyShardedDataParallel`.
        mesh: a `DeviceMesh`, or a shape: (shards,) or (replicas, shards). By default all ranks shard. Under
            NCCL a rank's device is the model's, or the one that you have set, or that of ``LOCAL_RANK``.
        param_dtype: of the gathered weights and the blocks' inputs. The shards keep their own dtype.
        reduce_dtype: in which gradients are summed. By default that of the shards.
        reshard_after_forward: False keeps the gathered weights for backward, which saves a gather.
        weights: for a model on the meta device: a safetensors file, a folder of `save_pretrained` with an
            index of up to 100 MiB, or a state dict. Use the last where transformers renames keys on loading.
            Missing buffers and LoRA adapters get their usual start.
        overlap: in "traced" mode, let inductor move collectives ahead of compute, in the whole process. All
            ranks must then have the same shapes. The other modes always prefetch.
        use_orig_params: as in FSDP1, and only for it. False cannot be compiled.
        cast_inputs: False leaves the inputs of the model and its blocks as they are, whatever `param_dtype`
            is. Use it where a block is given fp32 on purpose, such as a table of angles.

    Returns:
        The same model, or for "fsdp1" a wrapper that you must use in its place.

    Raises:
        ValueError: the blocks, the mesh or the weights do not fit the model. Nothing has changed then.
        RuntimeError: there is no process group, or this torch lacks the mode.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a module, got {type(model).__name__}.")
    if mode not in _MODES:
        raise ValueError(f"mode must be one of {', '.join(_MODES)}; got {mode!r}.")
    if not all(
        dtype is None or getattr(dtype, "is_floating_point", 0) for dtype in (param_dtype, reduce_dtype)
    ):
        raise TypeError("param_dtype and reduce_dtype must be floating dtypes, such as torch.bfloat16.")
    if not use_orig_params and mode != "fsdp1":
        raise ValueError('use_orig_params=False needs mode="fsdp1".')
    if (before := find_layout(model)) is not None:
        same_mesh = mesh is None or mesh == before.mesh or mesh == before.mesh.shape
        if not same_mesh or before != Layout(
            mode, before.mesh, param_dtype, reduce_dtype, reshard_after_forward, cast_inputs
        ):
            raise ValueError(f"This model is already sharded, as {before}. Build it again to change that.")
        sharded: nn.Module = wrapper_of(model)
        return sharded
    root = _compat.uncompiled(model)
    units = find_units(root, blocks)
    if weights is None:
        leave_the_meta_device_in_a_dry_run(root)
    layout = Layout(mode, mesh_for(root, mesh), param_dtype, reduce_dtype, reshard_after_forward, cast_inputs)
    sharder = _MODES[mode](model, units, layout, use_orig_params)
    overlapping = _compat.overlap_settings(layout.device) if overlap and mode == "traced" else None
    loader = WeightLoader(root, weights, layout.device)

    # All checks have passed, and only now does the model change.
    loader.make_buffers()
    if overlapping is not None:
        overlapping.enable_overlap_scheduling = True
        overlapping.compute_estimator = (
            "analytical"  # Measuring is a collective, which a warm cache would skip.
        )
    if param_dtype is not None and cast_inputs:
        # Workaround (no fix up to torch 2.16): FSDP1 skips its own cast when a checkpoint runs the block
        # again, which changes the gradients. So did FSDP2 before 2.13,
        # https://github.com/pytorch/pytorch/issues/159359.
        for unit in (*units, root):
            _compat.hook_inputs(_compat.unwrapped(unit), _CastInputs(param_dtype))
    if mode != "traced":
        guard_the_order(units, can_compile=use_orig_params)
    retire(parameter for parameter in root.parameters() if loader.replaces(parameter))
    for unit in units:
        loader.fill(unit)
        sharder.shard_block(unit)
    loader.fill(root)
    vars(root)["_layout"] = layout
    _keep_ddp_away()
    return sharder.shard_root()


@functools.cache
def _keep_ddp_away() -> None:
    """Have DDP refuse a module with a sharded one anywhere in it, before DDP broadcasts over the shards."""

    def check(parent: nn.Module, _: str, child: nn.Module | None) -> None:
        if isinstance(parent, nn.parallel.DistributedDataParallel) and child is not None:
            layouts = [
                each for part in child.modules() if isinstance(each := vars(part).get("_layout"), Layout)
            ]
            if any(1 < layout.mesh.size() == dist.get_world_size() for layout in layouts):
                raise RuntimeError(
                    "This model is sharded, and cannot also be wrapped in DistributedDataParallel, as "
                    "Trainer, Lightning and Accelerate do on several ranks. Leave shard() out and let the "
                    "trainer shard, as with TrainingArguments(fsdp=True); chunk_head and limit_memory may "
                    "come before that."
                )

    nn.modules.module.register_module_module_registration_hook(check)


class _CastInputs:
    """This pre-hook casts the floating-point inputs of a unit to `param_dtype`."""

    def __init__(self, dtype: torch.dtype) -> None:
        self.dtype = dtype

    def __call__(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return self._cast(args), self._cast(kwargs)

    def _cast(self, item: Any) -> Any:
        if isinstance(item, Tensor):
            return item.to(self.dtype) if item.is_floating_point() and item.dtype != self.dtype else item
        if type(item) not in (dict, list, tuple):
            return item
        parts = list(item.values() if type(item) is dict else item)
        cast = [self._cast(part) for part in parts]
        if all([new is old for new, old in zip(cast, parts, strict=True)]):
            return item  # The block may add to it.
        return dict(zip(item, cast, strict=True)) if type(item) is dict else type(item)(cast)
