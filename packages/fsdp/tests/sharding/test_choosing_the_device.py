"""Which device a rank's shards go to, on a machine with several."""

import os
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from fsdp_models import Model
from leantrain_fsdp import shard
from processes import on_all_devices, on_ranks

pytestmark = pytest.mark.simulated


def devices_after_sharding(model):
    return {parameter.device for parameter in shard(model, model.blocks).parameters()}


@pytest.mark.parametrize("chosen_by", ["the rank", "LOCAL_RANK", "the user", "the model"])
@on_all_devices
def test_each_rank_gets_its_own_device(chosen_by):
    index = dist.get_rank() if chosen_by == "the rank" else 1 - dist.get_rank()
    torch.sim.set_device(index if chosen_by == "the user" else 0)
    # Device 0 is current before anyone has chosen, so choosing it says nothing.
    has_variable = chosen_by == "LOCAL_RANK" or (chosen_by, index) == ("the user", 0)
    model = Model().to(f"sim:{index}" if chosen_by == "the model" else "cpu")
    try:
        with mock.patch.dict(os.environ, {"LOCAL_RANK": str(index)} if has_variable else {}):
            assert devices_after_sharding(model) == {torch.device("sim", index)}
        assert torch.sim.current_device() == index
    finally:
        torch.sim.set_device(dist.get_rank())


@on_ranks()
def test_a_group_for_the_cpu_keeps_the_model_there():
    assert devices_after_sharding(Model()) == {torch.device("cpu")}


@on_all_devices
def test_a_model_on_several_devices_is_refused():
    model = Model().to("sim:0")
    model.blocks[1].to("sim:1")
    with pytest.raises(ValueError, match="sim:0 and sim:1, and a rank has one device"):
        shard(model, model.blocks)
