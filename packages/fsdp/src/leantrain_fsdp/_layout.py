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
from ._common.device import available_accelerator, devices_of, set_current_device, with_index

if TYPE_CHECKING:
    from torch.distributed.device_mesh import DeviceMesh


class Layout(NamedTuple):
    mode: str
    mesh: "DeviceMesh"  # The last dimension shards, and one before it replicates.
    param_dtype: torch.dtype | None
    reduce_dtype: torch.dtype | None
    reshard_after_forward: bool
    cast_inputs: bool = True

    @property
    def device(self) -> torch.device:
        return with_index(torch.device(self.mesh.device_type))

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


def mesh_for(model: nn.Module, mesh: object) -> "DeviceMesh":
    if not (dist.is_available() and dist.is_initialized()):
        raise RuntimeError(
            "shard needs a process group. Start the script with torchrun, and call "
            "torch.distributed.init_process_group() first."
        )
    from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

    kinds = {parameter.device.type for parameter in model.parameters()} - {"meta"}
    if not isinstance(mesh, DeviceMesh):
        shape = (dist.get_world_size(),) if mesh is None else mesh
        ranks = dist.get_world_size()
        if not isinstance(shape, tuple | list) or not all(type(size) is int and size > 0 for size in shape):
            raise TypeError(f"mesh must be a DeviceMesh, or a shape such as (2, 8); got {mesh!r}.")
        if math.prod(shape) != ranks or len(shape) not in (1, 2):
            raise ValueError(
                f"A mesh of shape {tuple(shape)} does not fit {ranks} ranks. Give (shards,) or "
                f"(replicas, shards), with a product of {ranks}."
            )
        kind = min(kinds - {"cpu"}, default=_device_type_of_the_group())
        own = _own_device(model, kind) if kind == available_accelerator() else torch.device("cpu")
        set_current_device(own)
        with _compat.without_modes():  # A dry run needs a real mesh too.
            mesh = init_device_mesh(kind, tuple(shape), mesh_dim_names=("replicate", "shard")[-len(shape) :])
        set_current_device(own)  # Older meshes choose by the global rank.
    if mesh.ndim > 2 or (mesh.ndim == 2 and mesh.mesh_dim_names is None):
        raise ValueError("A mesh has one dimension, or two with mesh_dim_names: replicas, then shards.")
    if mesh.get_coordinate() is None:
        raise ValueError(f"Rank {dist.get_rank()} is not in this mesh. Only a mesh's ranks call shard.")
    if kinds - {"cpu", mesh.device_type}:
        raise ValueError(f"The model is on {', '.join(kinds)}, and the mesh on {mesh.device_type}. Move one.")
    fitting: DeviceMesh = mesh
    return fitting


def _device_type_of_the_group() -> str:
    """Return the accelerator if the process group has a backend just for it, as NCCL is, and else "cpu".

    After a bare `init_process_group()` the group may have no other.
    """
    backends = dict(pair.split(":") for pair in dist.get_backend_config().split(","))
    kind = available_accelerator()
    return kind if kind is not None and backends.get(kind) not in (None, backends.get("cpu")) else "cpu"


def _own_device(model: nn.Module, kind: str) -> torch.device:
    """Return the device that the model is on, or that the user has chosen, or else this local rank's."""
    used = {parameter.device for parameter in model.parameters() if parameter.device.type == kind}
    if len(used) > 1:
        names = " and ".join(sorted(map(str, used)))
        raise ValueError(f"The model is on {names}, and a rank has one device. Load it without a device_map.")
    if used:
        return used.pop()
    if (current := with_index(torch.device(kind))).index:
        return current
    devices = devices_of(kind)
    return devices[int(os.environ.get("LOCAL_RANK", dist.get_rank())) % len(devices)]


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
    mesh = parameter.device_mesh
    placements = parameter.placements
    from torch.distributed.tensor import DTensor

    return DTensor.from_local(local, mesh, placements, shape=parameter.shape, stride=parameter.stride())
