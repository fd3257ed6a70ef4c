"""Small models with uneven sizes, and one process as the reference."""

import copy

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

from leantrain_fsdp import full_state_dict, shard

SINCE = {"fsdp2": "2.9", "traced": "2.8", "fsdp1": "2.4"}
MODES = [
    pytest.param(mode, marks=pytest.mark.skipif(torch.__version__ < since, reason=f"needs torch {since}"))
    for mode, since in SINCE.items()
]
FSDP2, TRACED, FSDP1 = MODES
each_mode = pytest.mark.parametrize("mode", MODES)
CLASSES = 37


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.norm = nn.LayerNorm(width)
        self.mlp = nn.Sequential(nn.Linear(width, 2 * width + 1), nn.GELU(), nn.Linear(2 * width + 1, width))
        self.gate = nn.Linear(width, 1)  # one row, so all ranks but the first hold none of it

    def forward(self, x, table):
        return x + self.mlp(self.norm(x) * table) * self.gate(x).sigmoid()


class Model(nn.Module):
    def __init__(self, width=15, depth=4):
        super().__init__()
        self.embed, self.head = nn.Embedding(CLASSES, width), nn.Linear(width, CLASSES, bias=False)
        self.head.weight = self.embed.weight
        self.blocks = nn.ModuleList(Block(width) for _ in range(depth))
        self.register_buffer("table", torch.linspace(0.51, 1.53, width), persistent=False)
        self.call = call_each

    def reset_parameters(self):
        self.table.copy_(torch.linspace(0.51, 1.53, len(self.table)))

    def forward(self, ids):
        hidden = self.call(self.blocks, self.embed(ids) / 4, self.table)
        return F.cross_entropy(self.head(hidden).float(), ids.roll(1), reduction="none")


def call_each(blocks, x, table):
    for block in blocks:
        x = block(x, table)
    return x


def batch(rank=None, step=0):
    """Ranks differ in length too."""
    rank = dist.get_rank() if rank is None else rank
    return torch.randint(CLASSES, (6 + rank,), generator=torch.Generator().manual_seed(100 * step + rank))


def local_loss(model, ids):
    return model(ids).mean()


def backward_in_one_process(reference, loss=local_loss, step=0):
    ranks = range(dist.get_world_size())
    (sum(loss(reference, batch(rank, step)) for rank in ranks) / len(ranks)).backward()


def pair(mode, model=None, prepare=lambda model: None, **options):
    """A sharded model, and a plain copy."""
    model = Model() if model is None else model
    reference = copy.deepcopy(model)
    prepare(model)
    return shard(model, model.blocks, mode=mode, **options), reference


def assert_same_weights(model, reference, tolerance=1e-5):
    state = full_state_dict(model)
    if dist.get_rank() == 0:
        torch.testing.assert_close(state, dict(reference.state_dict()), rtol=tolerance, atol=tolerance)


def assert_same_gradients(model, reference, tolerance=1e-5):
    """Through a step of SGD at rate 1, which reads the gradients of every mode in the same way."""
    for each in (model, reference):
        optimizer = torch.optim.SGD(each.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
    assert_same_weights(model, reference, tolerance)


def assert_trains_alike(model, reference, run=None, loss=local_loss, steps=1):
    for step in range(steps):
        loss(model if run is None else run, batch(step=step)).backward()
        backward_in_one_process(reference, loss, step)
        assert_same_gradients(model, reference, 1e-5 * 4**step)


def step_of(model):
    return lambda: local_loss(model, batch()).backward()


def count(report, kind, phase=None):
    return sum(each.kind == kind and phase in (None, each.phase) for each in report.collectives)


def wrappers(model):
    for index, block in enumerate(model.blocks):
        model.blocks[index] = checkpoint_wrapper(block)
