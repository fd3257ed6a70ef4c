"""Record how a model is sharded, and reach its parts in any mode.

The *layout* is the mode, the mesh of ranks and the precision. `shard` leaves it on the model.
"""

import math
import os
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn

from . import _compat

if TYPE_CHECKING:
    from torch.distributed.device_mesh import DeviceMesh


class Layout(NamedTuple):
    mode: str
    mesh: "DeviceMesh"  # the last dimension shards, and one before it replicates
    param_dtype: torch.dtype | None
    reduce_dtype: torch.dtype | None
    reshard_after_forward: bool
    cast_inputs: bool = True

    @property
    def device(self) -> torch.device:
        kind = self.mesh.device_type
        return (
            torch.device(kind) if kind == "cpu" else torch.device(kind, getattr(torch, kind).current_device())
        )

    @property
    def shard_group(self) -> dist.ProcessGroup:
        return self.mesh.get_group(self.mesh.ndim - 1)

    @property
    def groups(self) -> list[dist.ProcessGroup]:
        return [self.mesh.get_group(dimension) for dimension in range(self.mesh.ndim)]


def find_layout(model: nn.Module) -> Layout | None:
    """Return the layout of a sharded model, also under the wrappers of FSDP1 and `torch.compile`."""
    return next((vars(part)["_layout"] for part in model.modules() if "_layout" in vars(part)), None)


def layout_of(model: nn.Module) -> Layout:
    layout = find_layout(model) if isinstance(model, nn.Module) else None
    if layout is None:
        raise ValueError("This model is not sharded. Pass the model that shard() returned.")
    return layout


def mesh_for(model: nn.Module, mesh: Any) -> "DeviceMesh":
    if not (dist.is_available() and dist.is_initialized()):
        raise RuntimeError(
            "shard needs a process group. Start the script with torchrun, and call "
            "torch.distributed.init_process_group() first."
        )
    from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

    kinds = {parameter.device.type for parameter in model.parameters()} - {"meta"}
    if not isinstance(mesh, DeviceMesh):
        shape, ranks = (dist.get_world_size(),) if mesh is None else mesh, dist.get_world_size()
        if not isinstance(shape, tuple | list) or not all(type(size) is int and size > 0 for size in shape):
            raise TypeError(f"mesh must be a DeviceMesh, or a shape such as (2, 8); got {mesh!r}.")
        if math.prod(shape) != ranks or len(shape) not in (1, 2):
            raise ValueError(
                f"A mesh of shape {tuple(shape)} does not fit {ranks} ranks. Give (shards,) or "
                f"(replicas, shards), with a product of {ranks}."
            )
        kind = min(kinds - {"cpu"}, default="cuda" if _prefers_gpus() else "cpu")
        own = _own_gpu(model) if kind == "cuda" and torch.cuda.is_available() else -1
        torch.cuda.set_device(own)  # which does nothing for -1
        with _compat.with_real_tensors():  # in a dry run too
            mesh = init_device_mesh(kind, tuple(shape), mesh_dim_names=("replicate", "shard")[-len(shape) :])
        torch.cuda.set_device(own)  # older meshes choose by the global rank
    if mesh.ndim > 2 or (mesh.ndim == 2 and mesh.mesh_dim_names is None):
        raise ValueError("A mesh has one dimension, or two with mesh_dim_names: replicas, then shards.")
    if mesh.get_coordinate() is None:
        raise ValueError(f"Rank {dist.get_rank()} is not in this mesh. Only a mesh's ranks call shard.")
    if kinds - {"cpu", mesh.device_type}:
        raise ValueError(f"The model is on {', '.join(kinds)}, and the mesh on {mesh.device_type}. Move one.")
    fitting: DeviceMesh = mesh
    return fitting


def _prefers_gpus() -> bool:
    """Tell whether the process group has NCCL. After a bare `init_process_group()` it may have no other."""
    return torch.cuda.is_available() and "nccl" in dist.get_backend_config()


def _own_gpu(model: nn.Module) -> int:
    """Return the GPU that the model is on, or that the user has chosen, or else that of this local rank."""
    indices = {parameter.device.index for parameter in model.parameters() if parameter.device.type == "cuda"}
    if len(indices) > 1:
        raise ValueError(
            f"The model is on the GPUs {sorted(indices)}, and a rank has one. Load it without a device_map."
        )
    local = int(os.environ.get("LOCAL_RANK", dist.get_rank())) % torch.cuda.device_count()
    return indices.pop() if indices else torch.cuda.current_device() or local


def replace_tensors(model: nn.Module, replacements: dict[torch.Tensor, torch.Tensor]) -> None:
    """Replace parameters and buffers under each of their names, so that tied weights stay tied."""
    for module in model.modules():
        for store in _compat.tensor_stores(module):
            store.update({name: replacements[old] for name, old in store.items() if old in replacements})


def wrapper_of(model: nn.Module) -> Any:
    """Return FSDP1's wrapper around `model`, or else `model`."""
    return vars(model).get("_wrapper", lambda: model)()


def is_dtensor(tensor: Tensor) -> bool:
    return hasattr(tensor, "placements")


def local_part(tensor: Any) -> Tensor:
    """Return this rank's part of a tensor. It is the same object each time."""
    with torch.no_grad():
        part: Tensor = tensor.to_local() if is_dtensor(tensor) else tensor
    return part


def sharded_like(parameter: Any, local: Tensor) -> Tensor:
    mesh, placements = parameter.device_mesh, parameter.placements
    from torch.distributed.tensor import DTensor

    return DTensor.from_local(local, mesh, placements, shape=parameter.shape, stride=parameter.stride())


def reshard(model: Any) -> None:
    """Free the whole parameters that FSDP2's root still holds after a forward pass without backward."""
    for unit in model.modules():
        if _compat.is_fsdp2_unit(unit):
            unit.reshard()
