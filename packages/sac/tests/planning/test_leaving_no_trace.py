"""Measuring a step changes nothing in the model."""

import copy
import types
from collections import Counter, deque

import numpy as np
import pytest
import torch
import transformers
from torch import nn

from leantrain_sac import Policy, apply_policy, plan, policy_report
from sac_models import step_of


class Stateful(nn.Linear):
    def __init__(self):
        super().__init__(8, 8)
        self.calls, self.history, self.by_size, self.last = 0, [], Counter(), deque([1.0], 2)
        self.mean, self.array, self.helper = torch.zeros(8), np.ones(2), types.SimpleNamespace(scale=1.0)
        self.draws = np.random.default_rng(0)
        self.register_buffer("seen", torch.zeros(0))

    def forward(self, x):
        if not hasattr(self, "is_ready"):
            self.is_ready = True
            self.bias.data -= x.detach().mean(0)
        self.calls += 1
        self.history.append(len(x))
        self.by_size[len(x)] += 1
        self.last.append(self.last[-1] / 2)
        self.mean += x.detach().mean(0)
        self.array *= 1.5
        self.helper.scale *= 0.9
        self.seen.resize_(self.calls).fill_(1)
        numbers = (
            self.calls,
            len(self.history),
            self.by_size[len(x)],
            self.last[0],
            self.array[0],
            len(self.seen),
        )
        scale = float(sum(numbers) + self.helper.scale + self.draws.random())
        return (super().forward(x) + self.mean).tanh() * scale


def dynamic_rope():
    config = transformers.LlamaConfig(
        vocab_size=90, hidden_size=32, intermediate_size=48, num_hidden_layers=2, num_attention_heads=2,
        max_position_embeddings=16, initializer_range=0.2, use_cache=False,
        rope_parameters={"rope_type": "dynamic", "factor": 4.0, "rope_theta": 10000.0},
    )  # fmt: skip
    ids = torch.randint(90, (2, 48))
    return transformers.LlamaForCausalLM(config), lambda m: m.model.layers, lambda m: m(ids, labels=ids).loss


def stateful():
    x = torch.randn(4, 8)
    return nn.Sequential(Stateful(), Stateful()), lambda model: model, lambda model: model(x).sum()


@pytest.mark.parametrize("make", [stateful, dynamic_rope])
@pytest.mark.parametrize("measure", ["plan", "policy_report"])
def test_the_next_steps_are_those_of_a_model_that_was_never_measured(make, measure):
    model, blocks_of, loss_of = make()
    untouched, blocks = copy.deepcopy(model), blocks_of(model)
    if measure == "plan":
        plan(model, blocks, lambda: loss_of(model).backward(), "1GiB")
    else:
        policy_report(model, apply_policy(blocks, Policy()), lambda: loss_of(model).backward())
    for _ in range(2):
        torch.testing.assert_close(loss_of(model), loss_of(untouched), rtol=0, atol=0)


def test_a_lazy_layer_stays_initialised():
    model = nn.Sequential(nn.Sequential(nn.LazyLinear(8), nn.Tanh()), nn.Linear(8, 8))
    plan(model, [model[1]], step_of(model, x := torch.randn(4, 5)), "1GiB")
    assert (model(x).shape, model[0][0].in_features) == ((4, 8), 5)


class Remembering(nn.Linear):
    def __init__(self, width):
        super().__init__(width, width)
        self.register_buffer("last", torch.zeros(4, width))
        self.is_ready = False

    def forward(self, x):
        self.last.data = x.data
        if not self.is_ready:
            self.weight.data.mul_(0.5)
            self.is_ready = True
        return super().forward(x).tanh()


def test_a_buffer_that_came_to_share_the_batch_is_put_back_and_the_batch_is_spared():
    before, x = copy.deepcopy(model := nn.Sequential(Remembering(8))), torch.ones(4, 8)
    plan(model, model, step_of(model, x), "1GiB")
    torch.testing.assert_close(
        (model.state_dict(), x), (before.state_dict(), torch.ones(4, 8)), rtol=0, atol=0
    )


def test_a_write_to_a_weight_that_is_too_large_to_copy_warns_and_happens_once():
    before = copy.deepcopy(model := nn.Sequential(Remembering(300)))
    with pytest.warns(UserWarning, match=r"wrote to 0\.weight"):
        plan(model, model, step_of(model, x := torch.ones(4, 300)), "1GiB")
    assert model(x).equal(before(x))
