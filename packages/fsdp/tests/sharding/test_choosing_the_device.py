"""Which device a mesh gets on a machine with GPUs, seen through stand-ins for torch's questions."""

from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from leantrain_fsdp import _layout


def mesh_and_gpu(backends, places, current=0):
    model = mock.Mock(parameters=lambda: [SimpleNamespace(device=torch.device(place)) for place in places])
    group = mock.Mock(get_backend_config=lambda: backends, get_world_size=lambda: 16, get_rank=lambda: 11)
    cuda = {"is_available": lambda: True, "device_count": lambda: 8, "current_device": lambda: current}
    with (
        mock.patch.object(_layout, "dist", group),
        mock.patch.multiple(torch.cuda, set_device=(set_device := mock.Mock()), **cuda),
        mock.patch.dict("os.environ", LOCAL_RANK="3"),
        mock.patch(
            "torch.distributed.device_mesh.init_device_mesh",
            lambda kind, *_, **__: mock.Mock(device_type=kind, ndim=1),
        ),
    ):
        return _layout.mesh_for(model, None).device_type, set_device.call_args.args[0]


@pytest.mark.parametrize(
    ("backends", "places", "current", "expected"),
    [
        ("cuda:nccl", ["cpu"], 0, ("cuda", 3)),
        ("cpu:gloo,cuda:nccl", ["meta"], 0, ("cuda", 3)),
        ("cuda:nccl", ["cpu"], 5, ("cuda", 5)),
        ("cuda:nccl", ["cpu", "cuda:6"], 0, ("cuda", 6)),
        ("cpu:gloo,cuda:gloo", ["cpu"], 0, ("cpu", -1)),
    ],
)
def test_the_mesh_is_where_the_group_works_and_the_rank_has_its_own_gpu(backends, places, current, expected):
    assert mesh_and_gpu(backends, places, current) == expected


def test_a_model_on_several_gpus_is_refused():
    with pytest.raises(ValueError, match="without a device_map"):
        mesh_and_gpu("cuda:nccl", ["cuda:0", "cuda:1"])
