"""Small models, and ways to see what a step really did."""

import copy
from collections import Counter

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch._dynamo.backends.common import aot_autograd
from torch.utils._python_dispatch import TorchDispatchMode

from leantrain_sac import apply_policy, partition

aten = torch.ops.aten


class Residual(nn.Module):
    def __init__(self, width=16, dropout=0.0):
        super().__init__()
        self.norm = nn.LayerNorm(width)
        self.mlp = nn.Sequential(nn.Linear(width, 4 * width, bias=False), nn.GELU(), nn.Dropout(dropout))
        self.down = nn.Linear(4 * width, width, bias=False)
        self.dropout = nn.Dropout(dropout)

    def forward(self, x):
        return x + self.dropout(self.down(self.mlp(self.norm(x)))).tanh()


class Lambda(nn.Module):
    """``function(x, weight)``."""

    def __init__(self, function, width=16):
        super().__init__()
        self.function, self.weight = function, nn.Parameter(torch.randn(width, width) / width**0.5)

    def forward(self, x):
        return self.function(x, self.weight)


class Router(nn.Module):
    def __init__(self, width=16, experts=4):
        super().__init__()
        self.gate = nn.Linear(width, experts, bias=False)
        self.experts = nn.ModuleList(nn.Linear(width, width) for _ in range(experts))

    def forward(self, x):
        weights, chosen = self.gate(x).softmax(-1).topk(2)
        result = torch.zeros_like(x)
        for index, expert in enumerate(self.experts):
            rows, slots = torch.where(chosen == index)
            result.index_add_(0, rows, F.silu(expert(x[rows])) * weights[rows, slots, None])
        return x + result


def stack(depth=3, width=16, **options):
    return nn.Sequential(*(Residual(width, **options) for _ in range(depth)))


class Dropping(Lambda):
    def __init__(self):
        super().__init__(None)

    def forward(self, x):
        return x + F.dropout((x @ self.weight).tanh(), 0.1, self.training)


def compile_block(block, backend="aot_eager"):
    if torch.__version__ < "2.5":
        pytest.skip("such blocks run eagerly on torch 2.4")
    block.compile(backend=backend)


def deep(depth, compiled=False):
    model = nn.Sequential(*(Dropping() for _ in range(depth)))
    for block in model if compiled else ():
        compile_block(block)
    return model


def step_of(model, x):
    return lambda: model(x).square().mean().backward()


def outcome(model, x, run=None, steps=1):
    """All that some seeded steps leave behind."""
    torch.manual_seed(1)
    model.zero_grad()
    x = x.detach().requires_grad_(x.requires_grad)
    for _ in range(steps):
        output = (model if run is None else run)(x)
        output.square().mean().backward()
    return {
        "output": output.detach(),
        "input gradient": x.grad,
        "gradients": {name: parameter.grad for name, parameter in model.named_parameters()},
        "buffers": {name: buffer.clone() for name, buffer in model.named_buffers()},
        "next random number": torch.rand(1, device=x.device),
    }


def assert_exact(model, x, policy, wrap=lambda model: model, steps=1):
    """Eager recomputation repeats the very same operations, so nothing may differ by a bit."""
    plain = copy.deepcopy(model)
    apply_policy(model, policy)
    actual, expected = (outcome(each, x, wrap(each), steps) for each in (model, plain))
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


class Counted(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.ops = Counter()

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.ops[op.overloadpacket.__name__] += 1
        return op(*args, **(kwargs or {}))


def backward_ops(model, x):
    loss = model(x).square().mean()
    with Counted() as counted:
        loss.backward()
    return counted.ops


def replayed_ops(model, x, policy):
    """What backward runs under a policy beyond what it runs without one."""
    return backward_ops(apply_policy(copy.deepcopy(model), policy), x) - backward_ops(model, x)


class Graphs:
    """A backend that keeps the forward and the backward graphs."""

    def __init__(self):
        self.forward, self.backward = [], []
        self.backend = aot_autograd(
            fw_compiler=self._keeper(self.forward),
            bw_compiler=self._keeper(self.backward),
            partition_fn=partition,
            keep_inference_input_mutations=True,
        )

    @staticmethod
    def _keeper(graphs):
        def keep(graph, inputs):
            graphs.append(graph)
            return torch._functorch.aot_autograd.make_boxed_func(graph.forward)

        return keep

    def compile(self, model, **options):
        return torch.compile(lambda x: model(x), backend=self.backend, **{"fullgraph": True, **options})

    def saved(self):
        """The values that the last backward graph takes from forward, inputs aside."""
        nodes = self.backward[-1].graph.find_nodes(op="placeholder")
        return [node.meta["val"] for node in nodes if not node.name.startswith(("tangents", "primals"))]


def ops_in(graph):
    targets = [node.target for node in graph.graph.nodes if node.op == "call_function"]
    return Counter(t.overloadpacket.__name__ for t in targets if hasattr(t, "overloadpacket"))


def graphs_of(model, x, policy):
    """Compiles a copy under the policy, and checks it against eager mode."""
    torch.compiler.reset()
    graphs, copied = Graphs(), apply_policy(copy.deepcopy(model), policy)
    torch.testing.assert_close(outcome(copied, x, graphs.compile(copied)), outcome(model, x))
    return graphs
