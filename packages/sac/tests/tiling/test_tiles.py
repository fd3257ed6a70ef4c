"""Policy(tiles=...): exact, lean, and only for parts that treat tokens alone."""

import copy
import pickle
import random

import numpy as np
import peft
import pytest
import torch
import torch.nn.functional as F
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

from leantrain_sac import Policy, PolicyWarning, apply_policy, measure_peak, remove_policy
from leantrain_sac._tiling.registry import findings_in
from limited_runs import llama, own_loss
from sac_models import Graphs, Lambda, outcome, stack

pytestmark = [pytest.mark.version_sensitive, pytest.mark.filterwarnings("error::leantrain_sac.PolicyWarning")]
TILED = Policy(tiles=4)


def tiled_parts(block):
    return {path for path, finding in findings_in(block).items() if not isinstance(finding, str)}


def gradients(model, shape=(2, 37), run=None):
    torch.manual_seed(1)
    model.zero_grad()
    (loss := own_loss(run or model, shape)).backward()
    return loss.detach(), {name: p.grad for name, p in model.named_parameters()}


def flops(step):
    with FlopCounterMode(display=False) as counter:
        step()
    return counter.get_total_flops()


def causal(kind, path="model.layers", **options):
    sizes = {"vocab_size": 211, "hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4}
    config = transformers.AutoConfig.for_model(kind, use_cache=False, **sizes, **options)
    model = transformers.AutoModelForCausalLM.from_config(config)
    return model, model.get_submodule(path)


def adapted(dropout=0.0):
    model, blocks = llama(2)
    config = peft.LoraConfig(r=4, target_modules="all-linear", init_lora_weights=False, lora_dropout=dropout)
    model = peft.get_peft_model(model, config)
    model.add_adapter("idle", config)
    for parameter in (p for name, p in model.named_parameters() if "idle" in name):
        parameter.requires_grad_()
    return model, blocks


NORMS = {"input_layernorm", "post_attention_layernorm"}
GEMMA_NORMS = NORMS | {"pre_feedforward_layernorm", "post_feedforward_layernorm"}
MODELS = {
    "llama": (lambda: llama(2), {"mlp", *NORMS}),
    "lora": (adapted, {"mlp", *NORMS, *(f"self_attn.{name}_proj" for name in "qkvo")}),
    "lora with dropout": (lambda: adapted(0.1), NORMS),
    "gemma": (lambda: causal("gemma2", head_dim=8, intermediate_size=96), {"mlp", *GEMMA_NORMS}),
    "gpt2": (lambda: causal("gpt2", "transformer.h", resid_pdrop=0.0), {"mlp"}),
    "mixture": (lambda: causal("mixtral", intermediate_size=48, num_key_value_heads=2), NORMS),
}


@pytest.mark.parametrize("name", MODELS)
def test_real_models_get_plain_gradients_for_no_more_flops_than_recomputing(name):
    make, parts = MODELS[name]
    model, blocks = make()
    expected = gradients(model)
    apply_policy(blocks, Policy())
    most = flops(lambda: gradients(model))
    apply_policy(blocks, TILED)
    torch.testing.assert_close(gradients(model), expected, rtol=1e-4, atol=1e-6)
    # Older releases of transformers have a module for each expert, which is a part.
    assert {path for path in tiled_parts(blocks[1]) if "experts" not in path} == parts
    # A tiled projection of attention makes its adapter's thin GEMMs once more.
    if tiled_parts(blocks[1]) == parts:
        assert flops(lambda: gradients(model)) <= most * (1.04 if name == "lora" else 1)


def test_a_llama_takes_a_fraction_of_the_memory_and_grows_with_the_length_alone():
    model, blocks = llama(2, vocab_size=8, num_attention_heads=1)

    def peak(policy, length):
        apply_policy(blocks, policy)
        model.zero_grad()
        return measure_peak(lambda: model.model(torch.zeros(16, length, dtype=int))[0].sum().backward())

    small = peak(Policy(tiles=16), 64)
    assert small < 0.42 * peak(Policy(), 64)
    assert peak(Policy(tiles=16), 640) < 10 * small


@settings(max_examples=25)
@given(
    shape=st.lists(st.integers(1, 9), min_size=1, max_size=3),
    tiles=st.integers(1, 20),
    frozen=st.sets(st.integers(0, 7)),
    policy=st.sampled_from([{}, {"recompute_output": True}, {"default": "must_save"}]),
)
def test_any_shape_number_of_tiles_and_frozen_weights(shape, tiles, frozen, policy):
    model, x = stack(2), torch.randn(16, *shape[::-1]).permute(*range(len(shape), -1, -1))
    for index, parameter in enumerate(model.parameters()):
        parameter.requires_grad_(index not in frozen)
    x.requires_grad_(len(frozen) % 2 == 0)
    expected = outcome(copy.deepcopy(model), x)
    torch.testing.assert_close(outcome(apply_policy(model, Policy(tiles=tiles, **policy)), x), expected)
    assert tiled_parts(model[0]) == {"mlp"}


class Block(nn.Module):
    def __init__(self, *parts):
        super().__init__()
        self.parts = nn.ModuleList(parts)

    def forward(self, x):
        inner = x
        for part in self.parts:
            inner = part(inner)
        return x + inner


def wide(function):
    return Lambda(lambda x, weight: function((x @ weight).tanh()) @ weight)


def with_capacity(x):
    chosen = F.one_hot(x.argmax(-1), 16)
    return x * (chosen.cumsum(-2) <= 1000)


class Counting(nn.Linear):
    calls = 0

    def forward(self, x):
        self.calls += 1
        return super().forward(x).tanh() * self.calls


class Remembering(nn.Linear):
    def __init__(self, *sizes):
        super().__init__(*sizes)
        self.last = torch.zeros(())

    def forward(self, x):
        self.last = x.detach()
        return super().forward(x).tanh()


class Norming(nn.BatchNorm1d):
    def forward(self, x):
        return super().forward(x.tanh().flatten(0, -2)).view_as(x)


class Convolving(nn.Conv1d):
    def forward(self, x):
        return x.tanh() + super().forward(x.mT).mT


def silent_convolution():
    part = Convolving(16, 16, 3, padding=1)
    nn.init.zeros_(part.weight)
    return part


class Centring(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x * 1)
    backward = staticmethod(lambda ctx, gradient: gradient - gradient.mean(-2, keepdim=True))


def hooked():
    part = nn.Sequential(nn.Linear(16, 64), nn.GELU(), nn.Linear(64, 16))
    part[0].register_forward_hook(lambda *_: None)
    return part


OUTSIDE = torch.ones(16, requires_grad=True)
UNFIT = {
    "batch norm": (lambda: Norming(16), "writes"),
    "batch statistics": (lambda: Norming(16, track_running_stats=False), "tokens"),
    "a convolution that starts at zero": (silent_convolution, "mixes"),
    "attention": (lambda: wide(lambda x: (x @ x.mT).softmax(-1) @ x), "number of tokens"),
    "a router with a large capacity": (lambda: wide(with_capacity), "routes"),
    "weak, detached mixing": (lambda: wide(lambda x: x + 1e-9 * x.detach().mean(0)), "mixes"),
    "mixing in backward": (lambda: wide(Centring.apply), "mixes"),
    "a scale by the length": (lambda: wide(lambda x: x * x.shape[-2] ** -0.5), "number of tokens"),
    "a branch on the length": (
        lambda: wide(lambda x: x.flip(-2) if x.shape[-2] > 30 else x),
        "number of tokens",
    ),
    "a cut at a length": (
        lambda: wide(lambda x: torch.cat([x[:, :30], 0 * x[:, 30:]], 1)),
        "number of tokens",
    ),
    "a scale from some length on": (
        lambda: wide(lambda x: x * max(1, x.shape[-2] // 30)),
        "number of tokens",
    ),
    "the same as a tensor": (
        lambda: wide(lambda x: x * torch.tensor(1.0 + (x.shape[-2] > 30))),
        "number of tokens",
    ),
    "NumPy's random": (lambda: wide(lambda x: x * float(np.random.rand() < 2)), "random"),
    "a kept input": (lambda: Remembering(16, 16), "keeps"),
    "a parametrization": (lambda: nn.utils.parametrizations.weight_norm(Counting(16, 16)), "parametrization"),
    "dropout": (lambda: wide(lambda x: F.dropout(x, 0.3)), "random"),
    "Python's random": (lambda: wide(lambda x: x * (random.random() < 2)), "random"),
    "a counter": (lambda: Counting(16, 16), "keeps"),
    "a hook inside": (hooked, "hooks"),
    "a weight from outside": (lambda: wide(lambda x: x * OUTSIDE), "not its own"),
}


@pytest.mark.parametrize("name", UNFIT)
def test_a_part_that_does_not_treat_tokens_alone_is_never_tiled(name):
    make, reason = UNFIT[name]
    model, x = nn.Sequential(Block(make())), torch.randn(3, 40, 16)
    expected = outcome(copy.deepcopy(model), x)
    with pytest.warns(PolicyWarning, match=f"No part of a Block is tiled: parts.0 [^;]*{reason}"):
        actual = outcome(apply_policy(model, TILED), x)
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def test_bf16_gradients_keep_their_precision_and_arrive_once():
    model, x = stack(1).bfloat16(), (torch.randn(4096, 16) + 1).bfloat16()
    exact = outcome(copy.deepcopy(model).double(), x.double())["gradients"]["0.mlp.0.weight"]

    def error(model):
        return (outcome(model, x)["gradients"]["0.mlp.0.weight"] - exact).norm() / exact.norm()

    plain, arrivals = error(copy.deepcopy(model)), []
    model[0].mlp[0].weight.register_hook(arrivals.append)
    assert error(apply_policy(model, Policy(tiles=256))) < 1.3 * plain
    assert len(arrivals) == 1


def test_backward_sees_a_part_as_forward_did():
    model, blocks = adapted()
    with torch.autocast("cpu", torch.bfloat16):
        expected = gradients(model)[1]
    apply_policy(blocks, TILED)
    model.zero_grad()
    with torch.autocast("cpu", torch.bfloat16):
        loss = own_loss(model, (2, 37))
    for module in model.modules():
        if isinstance(getattr(module, "scaling", None), dict):
            module.scaling["default"] = 0
    loss.backward()
    for name, parameter in model.named_parameters():
        if expected[name] is not None:
            assert (parameter.grad - expected[name]).norm() < 0.05 * expected[name].norm(), name


@pytest.mark.parametrize(
    "last", [torch.relu, lambda x: torch.minimum(x, torch.zeros(())), lambda x: x.clamp(max=99)]
)
def test_a_gemm_that_only_a_mask_follows_from_is_not_skipped(last):
    part = Lambda(lambda x, weight: last((x @ weight).sin() @ weight))
    model, x = nn.Sequential(Block(part)), torch.randn(40, 16)
    expected = outcome(copy.deepcopy(model), x)
    torch.testing.assert_close(outcome(apply_policy(model, TILED), x), expected)
    assert findings_in(model[0])["parts.0"].traced.idle_gemms == set()


def test_a_late_hook_between_two_parts_is_refused():
    class Hooking(Block):
        def forward(self, x):
            result = self.parts[1](inner := self.parts[0](x))
            inner.register_hook(torch.neg)
            return result

    model = apply_policy(nn.Sequential(Hooking(wide(torch.sin), wide(torch.cos))), TILED)
    with pytest.raises(RuntimeError, match="Hook it before"):
        outcome(model, torch.randn(20, 16))


def test_a_hook_between_two_parts_gets_its_gradient():
    class Hooking(Block):
        def forward(self, x):
            inner = self.parts[0](x)
            inner.register_hook(lambda gradient: 2 * gradient)
            return self.parts[1](inner)

    model, x = nn.Sequential(Hooking(wide(torch.sin), wide(torch.cos))), torch.randn(20, 16)
    expected = outcome(copy.deepcopy(model), x)
    torch.testing.assert_close(outcome(apply_policy(model, TILED), x), expected)


def test_copies_pickles_and_undoing():
    model, x = stack(2), torch.randn(20, 16)
    expected = outcome(copy.deepcopy(model), x)
    outcome(apply_policy(model, TILED), x)
    for replica in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        torch.testing.assert_close(outcome(replica, x), expected)
        assert tiled_parts(replica[0]) == {"mlp"}
    assert type(remove_policy(model)[0].mlp) is nn.Sequential
    assert vars(model[0].mlp).keys() == vars(stack(1)[0].mlp).keys()


@pytest.mark.skipif(torch.__version__ < "2.5", reason="needs 2.5")
def test_a_second_derivative():
    def gradients_of_a_penalty(model):
        (slope,) = torch.autograd.grad(model(x).square().sum(), x, create_graph=True)
        return torch.autograd.grad(slope.square().sum(), [x, *model.parameters()])

    plain, x = stack(2).double(), torch.randn(20, 16, dtype=torch.float64, requires_grad=True)
    tiled = apply_policy(copy.deepcopy(plain), TILED)
    torch.testing.assert_close(gradients_of_a_penalty(tiled), gradients_of_a_penalty(plain))


def test_a_bad_number_is_refused():
    with pytest.raises(ValueError, match="tiles must be"):
        Policy(tiles=True)


@pytest.mark.parametrize("whole", [False, True])
def test_one_graph_serves_all_blocks_and_lengths(whole):
    model, graphs = stack(3), Graphs()
    plain = copy.deepcopy(model)
    apply_policy(model, TILED)
    for block in () if whole else model:
        block.forward = torch.compile(block.forward, backend=graphs.backend, dynamic=True, fullgraph=True)
    run = graphs.compile(model, dynamic=True) if whole else None
    for length in (20, 333):
        x = torch.randn(2, length, 16, requires_grad=True)
        torch.testing.assert_close(outcome(model, x, run), outcome(plain, x))
    assert len(graphs.backward) == 1 or (not whole and torch.__version__ < "2.5")
    assert str(graphs.backward[0].graph).count("tiled_backward.default") == (3 if whole else 1)


@pytest.mark.parametrize(("forked", "backwards"), [(False, 1), (True, 2)])
def test_compiled_parts_that_follow_one_another_share_a_backward(forked, backwards):
    class Forking(Block):
        def forward(self, x):
            return self.parts[2](self.parts[1](first := self.parts[0](x))) + first

    parts = wide(torch.sin), wide(torch.cos), wide(torch.tanh)
    model, graphs = nn.Sequential((Forking if forked else Block)(*parts)), Graphs()
    parts[1].requires_grad_(False)
    x = torch.randn(2, 20, 16, requires_grad=True)
    expected = outcome(copy.deepcopy(model), x)
    torch.testing.assert_close(outcome(model, x, graphs.compile(apply_policy(model, TILED))), expected)
    code = str(graphs.backward[0].graph)
    assert (code.count("tiled_backward.default"), code.count("tiled.default")) == (backwards, backwards - 1)


@pytest.mark.slow
def test_inductor_joins_two_parts_and_follows_a_change_of_one():
    class Scaled(nn.Linear):
        scale = 1

        def forward(self, x):
            return super().forward(x).tanh() * self.scale

    model, x = nn.Sequential(Block(Scaled(16, 16), Scaled(16, 16))), torch.randn(40, 16)
    plain = copy.deepcopy(model)
    apply_policy(model, TILED)[0].compile()
    for scale in (1, 3):
        model[0].parts[0].scale = plain[0].parts[0].scale = scale
        torch.testing.assert_close(outcome(model, x), outcome(plain, x))
    assert tiled_parts(model[0]) == {"parts.0", "parts.1"}
