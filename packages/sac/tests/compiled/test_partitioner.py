"""Policies under compile. Most tests read the forward and the backward graph."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch._functorch import config as functorch_config
from torch.utils.checkpoint import checkpoint

from leantrain_sac import Policy, PolicyWarning, Rule, apply_policy, measure_peak
from processes import Program
from sac_models import Graphs, Lambda, backward_ops, graphs_of, ops_in, outcome, stack, step_of

pytestmark = pytest.mark.version_sensitive


@pytest.fixture
def x():
    return torch.randn(8, 16, requires_grad=True)


def backward_of(model, x, policy):
    return ops_in(graphs_of(model, x, policy).backward[-1])


def scale_by_a_sum(x, weight):
    """Saving the small sum is far cheaper than saving the product that it is made from."""
    return x * (x @ weight).sum(1, keepdim=True)


@pytest.mark.parametrize(
    ("options", "sums"),
    [
        ({"prefer_recompute": ["aten.sum"]}, 0),
        ({"must_recompute": ["aten.sum"]}, 1),
        ({"prefer_recompute": ["aten.sum"], "strict": True}, 1),
    ],
)
def test_a_node_that_prefer_leaves_saved_is_recomputed_under_must(options, sums, x):
    model = Lambda(scale_by_a_sum)
    own = backward_of(model, x, Policy(default="must_save"))["sum"]
    assert backward_of(model, x, Policy(must_save=["aten.mm"], **options))["sum"] == own + sums


@pytest.mark.parametrize("budget", [0.0, 0.5, 1.0])
def test_must_save_holds_at_any_budget(budget, x):
    with functorch_config.patch(activation_memory_budget=budget):
        backward = backward_of(stack(2), x, Policy(must_save=["aten.mm"]))
    assert (backward["mm"], backward["gelu"]) == (8, 2)


def test_a_low_precision_weight_is_cast_again():
    model, x = Lambda(lambda x, weight: (x @ weight.bfloat16()).sin()), torch.randn(8, 16).bfloat16()

    def keeps_the_copy(policy):
        return any(value.shape == (16, 16) for value in graphs_of(model, x.requires_grad_(), policy).saved())

    assert keeps_the_copy(Policy(default="must_save"))
    assert not keeps_the_copy(Policy(must_recompute=["aten._to_copy"], default="must_save"))


SHARED_ACTIVATION = nn.GELU()


class CallsAGlobalModule(nn.Module):
    def forward(self, x):
        return SHARED_ACTIVATION(x).sin()


@pytest.mark.parametrize("whole", [True, False], ids=["model", "blocks"])
def test_a_module_from_outside_counts_as_part_of_its_caller(whole, x):
    model, graphs = nn.Sequential(nn.Sequential(nn.Tanh(), CallsAGlobalModule())), Graphs()
    apply_policy(model, Policy(must_save=[Rule("aten.gelu", module="1")]))
    assert backward_ops(model, x)["gelu"] == 0
    (model if whole else model[0]).compile(backend=graphs.backend, fullgraph=True)
    outcome(model, x)
    assert ops_in(graphs.backward[-1])["gelu"] == 0


@pytest.mark.parametrize(
    "policy",
    [
        Policy(),
        Policy.save_gemms(),
        Policy(must_save=[Rule("aten.mm", module="mlp")]),
        Policy(must_save=[Rule("aten.mm", occurrence=1)]),
        Policy(must_save=[lambda call: call.module == "mlp.1"]),
        Policy(must_recompute=["aten.gelu"], default="must_save"),
    ],
    ids=repr,
)
@pytest.mark.parametrize("whole", [True, False], ids=["model", "blocks"])
def test_one_policy_means_the_same_eager_and_compiled(policy, whole, x):
    model, graphs = apply_policy(stack(2), policy), Graphs()
    eager, expected = backward_ops(model, x), outcome(model, x)
    for block in [] if whole else model:
        block.compile(backend=graphs.backend, fullgraph=True)
    torch.testing.assert_close(outcome(model, x, graphs.compile(model) if whole else model), expected)
    for op in ("mm", "gelu", "native_layer_norm"):
        assert ops_in(graphs.backward[-1])[op] * (1 if whole else 2) == eager[op], op


def test_blocks_from_one_factory_obey_their_own_policies(x):
    model, graphs = stack(4), Graphs()
    for block, op in zip(model, ["aten.mm", "aten.gelu"] * 2, strict=True):
        apply_policy(block, Policy(must_save=[op]))
        block.compile(backend=graphs.backend, fullgraph=True)
    step_of(model, x)()
    assert {(ops_in(graph)["mm"], ops_in(graph)["gelu"]) for graph in graphs.backward} == {(4, 1), (6, 0)}


def test_a_new_policy_takes_effect_after_compiling(x):
    model, graphs = stack(1), Graphs()
    compiled = graphs.compile(model)
    for policy in (Policy(), Policy.save_gemms(), Policy()):
        apply_policy(model, policy)
        step_of(compiled, x)()
    assert [ops_in(graph)["mm"] for graph in graphs.backward] == [6, 4]


WARM_CACHE = """
import sys, torch
from leantrain_sac import Policy, apply_policy
from sac_models import Lambda

block = Lambda(lambda x, weight: (x @ weight).sin())
apply_policy(block, Policy(must_save=[lambda call: sys.argv[1] in str(call.op)], strict=True))
for _ in range(2):  # the profiler counts a graph's first run twice
    output = torch.compile(block, fullgraph=True)(torch.randn(8, 16, requires_grad=True))
    with torch.profiler.profile() as profile:
        output.backward(torch.ones(8, 16))
print(sum(event.name == "aten::mm" for event in profile.events()))
"""


@pytest.mark.slow
def test_a_warm_cache_does_not_serve_another_policy(tmp_path):
    for op, gemms in (("mm", "2"), ("sin", "3")):
        assert Program(WARM_CACHE, op, TORCHINDUCTOR_CACHE_DIR=tmp_path).output().split()[-1:] == [gemms]


@pytest.mark.parametrize(
    ("backend", "budget", "policy"),
    [
        ("aot_eager", 1.0, Policy()),
        ("aot_eager", 0.0, Policy(must_save=[Rule(module="1")])),
        ("aot_eager", 0.3, Policy(default="prefer_save")),
        ("inductor", 0.0, Policy(default="must_recompute")),
    ],
)
def test_dropout_masks_are_those_of_the_same_call(backend, budget, policy):
    block = nn.Sequential(nn.Tanh(), nn.Dropout(0.3), nn.Tanh(), nn.Dropout(0.3))
    apply_policy([block], policy)
    compiled = torch.compile(lambda x: block(x), backend=backend, fullgraph=True)
    inputs = [(torch.rand(256) + 0.1).requires_grad_() for _ in range(2)]
    with functorch_config.patch(activation_memory_budget=budget):
        outputs = [compiled(x) for x in inputs]
        state = torch.get_rng_state()
        sum(outputs).sum().backward()
    assert torch.get_rng_state().equal(state)
    assert not outputs[0].bool().equal(outputs[1].bool())
    for x, output in zip(inputs, outputs, strict=True):
        assert x.grad.bool().equal(output.bool())


def test_buffers_advance_once_and_backward_reads_them_as_they_were(x):
    class Counting(nn.Module):
        def __init__(self):
            super().__init__()
            self.linear, self.norm = nn.Linear(16, 16), nn.BatchNorm1d(16)
            self.register_buffer("count", torch.ones(16))

        def forward(self, x):
            x = (x + self.count).sin()
            self.count.add_(1)
            return self.norm(self.linear(x)).sin()

    plain = nn.Sequential(Counting(), Counting())
    model = apply_policy(copy.deepcopy(plain), Policy(strict=True))
    torch.testing.assert_close(outcome(model, x, Graphs().compile(model), 3), outcome(plain, x, steps=3))


def test_routing_is_saved(x):
    model = Lambda(lambda x, weight: x.gather(1, (x @ weight).topk(4).indices).sin())
    model.weight.requires_grad_(False)
    assert backward_of(model, x, Policy(default="must_recompute"))["topk"] == 0


def test_varying_lengths_share_a_graph():
    model, graphs = apply_policy(stack(2), Policy.save_gemms()), Graphs()
    compiled = graphs.compile(model, dynamic=True)
    for rows in (5, 9, 12):
        x = torch.randn(rows, 16, requires_grad=True)
        torch.testing.assert_close(outcome(model, x, compiled), outcome(model, x))
    assert [(ops_in(graph)["mm"], ops_in(graph)["gelu"]) for graph in graphs.backward] == [(8, 2)]


def test_a_graph_break_keeps_the_must_rules_and_is_reported(x):
    def broken(x, weight):
        y = (x @ weight).sin()
        torch._dynamo.graph_break()
        return (y @ weight).cos()

    plain = Lambda(broken)
    model = apply_policy(copy.deepcopy(plain), Policy(must_save=[Rule("aten.mm", occurrence=0)]))
    compiled = Graphs().compile(model, fullgraph=False)
    with pytest.warns(PolicyWarning, match="not compiled, because it has a graph break"):
        torch.testing.assert_close(outcome(model, x, compiled), outcome(plain, x))
    assert backward_ops(compiled, x)["mm"] == 5


def test_compile_inside_a_policy_is_reported(x):
    plain = stack(1)
    model = apply_policy(copy.deepcopy(plain), Policy.save_gemms())
    model[0].mlp.compile(backend="aot_eager")
    with pytest.warns(PolicyWarning, match="Compile the block instead"):
        torch.testing.assert_close(outcome(model, x), outcome(plain, x))
    assert backward_ops(model, x)["mm"] == 4


def test_a_compiled_policy_inside_torchs_checkpoint(x):
    model, graphs = apply_policy(stack(1), Policy.save_gemms()), Graphs()
    expected, compiled = outcome(model, x), graphs.compile(model)
    compiled(x)  # torch 2.4 cannot compile inside a checkpoint
    actual = outcome(model, x, lambda x: checkpoint(compiled, x, use_reentrant=False))
    torch.testing.assert_close(actual, expected)
    assert [(ops_in(graph)["mm"], ops_in(graph)["gelu"]) for graph in graphs.backward] == [(4, 1)]


def test_the_eager_backend_follows_the_policy(x):
    model = apply_policy(stack(2, dropout=0.2), Policy.save_gemms())
    compiled = torch.compile(lambda x: model(x), backend="eager", fullgraph=True)
    torch.testing.assert_close(outcome(model, x, compiled), outcome(model, x))
    assert (backward_ops(compiled, x)["mm"], backward_ops(compiled, x)["gelu"]) == (8, 2)


def test_an_unmatched_rule_is_reported(x):
    model = apply_policy(stack(1), Policy(must_save=["aten.bmm"]))
    with pytest.warns(PolicyWarning, match="matched nothing in a compiled block"):
        Graphs().compile(model)(x)


def test_graphs_without_a_policy_are_torchs_own(x):
    graphs = Graphs()
    step_of(graphs.compile(Lambda(lambda x, weight: F.gelu(x @ weight).sin())), x)()
    assert ops_in(graphs.backward[-1])["mm"] == 2


@pytest.mark.repeat
@pytest.mark.slow
def test_inductor_holds_less_as_a_policy_saves_less():
    model, x = stack(6, 32), torch.randn(512, 32, requires_grad=True)
    expected, peaks = outcome(model, x), []
    for block in model:
        block.compile(fullgraph=True)
    for policy in (Policy(default="must_save"), Policy.save_gemms(), Policy()):
        torch.testing.assert_close(outcome(apply_policy(model, policy), x), expected)
        peaks.append(measure_peak(step_of(model, x), "cpu"))
    assert 0.8 * peaks[0] > peaks[1] > peaks[2] / 0.8


@pytest.mark.skipif(torch.__version__ < "2.10", reason="Dynamo allows no side effects in a checkpoint")
def test_a_cache_is_appended_to_once_in_one_graph(x):
    cache = []

    def remember(x, weight):
        cache.append(x @ weight)
        return cache[-1].sin().exp()

    graphs = graphs_of(Lambda(remember), x, Policy(strict=True))
    torch.testing.assert_close(*cache)
    assert ops_in(graphs.backward[-1])["sin"] == 1
    assert not torch._dynamo.config.skip_fwd_side_effects_in_bwd_under_checkpoint
