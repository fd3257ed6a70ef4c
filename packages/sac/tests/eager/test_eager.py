"""Eager recomputation gives the very bits of plain autograd, also where running a block twice would not."""

import copy
import gc
import weakref

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.utils.checkpoint import checkpoint

from leantrain_sac import Policy, Rule, apply_policy, measure_peak
from sac_models import Lambda, Router, assert_exact, outcome, replayed_ops, stack, step_of

pytestmark = pytest.mark.version_sensitive


@pytest.fixture
def x():
    return torch.randn(8, 16, requires_grad=True)


@pytest.mark.parametrize(
    "policy",
    [
        Policy(),
        Policy.save_gemms(),
        Policy(must_save=[Rule(module="mlp.2")]),
        Policy(must_save=[Rule(module="dropout")]),
        Policy(default="must_save"),
        Policy(default="must_recompute"),
        Policy(recompute_output=True),
    ],
    ids=repr,
)
def test_two_dropouts(policy, x):
    assert_exact(stack(dropout=0.3), x, policy, steps=2)


def test_a_generator_of_the_users_own(x):
    generator = torch.Generator()

    def seeded(model):
        generator.manual_seed(3)
        return model

    noisy = Lambda(lambda x, weight: ((x @ weight) * torch.rand(8, 16, generator=generator)).sin())
    assert_exact(noisy, x, Policy(), seeded)


def test_a_router_is_not_asked_twice(x):
    model = nn.Sequential(Router(), Router())
    nn.init.zeros_(model[0].gate.weight)  # every choice is a tie
    replayed = replayed_ops(model, x, Policy(default="must_recompute"))
    assert (replayed["topk"], replayed["silu"]) == (0, 8)
    assert_exact(model, x, Policy())


class Counting(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.norm = nn.Linear(16, 16), nn.BatchNorm1d(16)
        self.register_buffer("count", torch.ones(()))
        self.calls = 0

    def forward(self, x):
        self.calls += 1
        before = x + self.count
        self.count += 1
        return (self.norm(self.linear(before)) + self.count).sin()


def test_batch_norm_and_counters_advance_once(x):
    block = Counting()
    model = nn.Sequential(block, Counting(), block)
    assert_exact(model, x, Policy(), steps=3)
    assert (block.calls, block.count.item(), block.norm.num_batches_tracked.item()) == (6, 7, 6)


def test_a_cache_is_appended_to_once(x):
    cache = []

    def attend(x, weight):
        cache.append(x @ weight)
        keys = torch.cat(cache)
        return (x @ keys.T).softmax(-1) @ keys

    def from_empty(model):
        cache.clear()
        return model

    assert_exact(nn.Sequential(Lambda(attend), Lambda(attend)), x, Policy(), from_empty)
    assert len(cache) == 2


def test_adapters_after_a_frozen_embedding_get_gradients():
    model = nn.Sequential(nn.Embedding(10, 16), *stack()).requires_grad_(False)
    for block in model[1:]:
        block.down.requires_grad_()
    assert_exact(model, torch.arange(10), Policy())
    assert all(block.down.weight.grad.any() for block in model[1:])


def test_autocast_and_casts_that_are_made_again(x):
    autocast = torch.autocast("cpu", torch.bfloat16)
    assert_exact(stack(), x, Policy(), autocast)


class Cube(torch.autograd.Function):
    """Like a hand-written kernel, it fills its result through a pointer."""

    @staticmethod
    def forward(ctx, x):
        result = torch.empty_like(x)
        result.numpy()[:] = x.detach().numpy() ** 3
        ctx.save_for_backward(x)
        return result

    @staticmethod
    def backward(ctx, gradient):
        return 3 * ctx.saved_tensors[0] ** 2 * gradient


def overwritten_by_numpy(x, weight):
    mask = x.detach() * 2
    mask.numpy()[0] = 0
    return (x @ weight * mask).sin()


@pytest.mark.parametrize(
    "function",
    [
        lambda x, weight: Cube.apply(x @ weight).sin(),
        overwritten_by_numpy,
        lambda x, weight: checkpoint(lambda x: (x @ weight).sin(), x.cos(), use_reentrant=False).exp(),
        lambda x, weight: (x @ weight).sin() if x.sum().item() > 0 else (x @ weight).cos(),
        lambda x, weight: torch.view_as_real(torch.fft.fft(x @ weight).conj() * x).sum(-1),
        lambda x, weight: torch.sparse.mm(torch.eye(8).to_sparse(), x @ weight).sin(),
    ],
    ids=["kernel", "numpy", "checkpoint", "branch", "conjugate", "sparse"],
)
def test_unusual_blocks(function, x):
    assert_exact(nn.Sequential(Lambda(function), Lambda(function)), x, Policy())


def overwrite_a_slice(a, b):
    a = a + 1
    a[:, :4] = b[:, 4:8]
    return a


OPERATIONS = [
    lambda a, b: a * b,
    lambda a, b: (a @ b.T @ a).tanh(),
    lambda a, b: (a + b).relu_(),
    lambda a, b: (a * 2).add_(b).mul_(0.5),
    lambda a, b: F.dropout(a, 0.5) + b,
    lambda a, b: F.layer_norm(a, (16,)),
    lambda a, b: torch.cat([a.chunk(2, 1)[1], b.split(8, 1)[0]], 1),
    lambda a, b: a.gather(1, b.argsort(1)),
    lambda a, b: a.T.reshape(8, 16).sin(),
    lambda a, b: a.detach() * b,
    overwrite_a_slice,
]
PROGRAMS = st.lists(st.tuples(st.sampled_from(OPERATIONS), st.integers(0, 9)), min_size=1, max_size=8)


@given(PROGRAMS, st.sets(st.integers(0, 30), min_size=1), st.booleans())
def test_any_program_under_any_policy(program, saved, recompute_output):
    def run(x, weight):
        values = [x, x @ weight]
        for operation, other in program:
            values.append(operation(values[-1], values[other % len(values)]))
        return values[-1].clamp(-2, 2)

    policy = Policy(
        must_save=[Rule(occurrence=[0, *saved][len(saved) % 2 :])], recompute_output=recompute_output
    )
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("leantrain_sac._blocks.block.warn", lambda message: None)
        assert_exact(
            nn.Sequential(*(Lambda(run) for _ in range(3))), torch.randn(8, 16).requires_grad_(), policy
        )


def test_a_second_backward_and_a_second_derivative(x):
    def derivatives(model):
        loss = model(x).square().sum()
        (first,) = torch.autograd.grad(loss, x, create_graph=True)
        return first, torch.autograd.grad(first.square().sum() + loss, list(model.parameters()))

    model = stack()
    expected = derivatives(model)
    torch.testing.assert_close(derivatives(apply_policy(model, Policy())), expected, rtol=0, atol=0)


def test_a_weight_that_changes_before_backward_raises(x):
    model = apply_policy(stack(), Policy())
    loss = model(x).sum()
    model[0].mlp[0].weight.detach().zero_()
    with pytest.raises(RuntimeError, match="modified by an in-place operation"):
        loss.backward()


def test_an_output_may_be_changed_in_place(x):
    model = nn.Sequential(Lambda(lambda x, weight: x.sin() @ weight), nn.ReLU(inplace=True))
    assert_exact(model, x, Policy(recompute_output=True))
    plain = copy.deepcopy(model)
    apply_policy(model[0], Policy())
    torch.testing.assert_close(outcome(model, x), outcome(plain, x))


def test_it_holds_no_more_than_torchs_checkpoint():
    model, x = stack(8, 64), torch.randn(512, 64, requires_grad=True)

    def checkpointed(x):
        for block in model:
            x = checkpoint(block, x, use_reentrant=False)
        return x

    def peak(run):
        model.zero_grad()
        x.grad = None
        return measure_peak(step_of(run, x), "cpu")

    plain, torchs = peak(model), peak(checkpointed)
    assert peak(apply_policy(model, Policy())) <= torchs < plain / 2


def test_nothing_waits_for_the_garbage_collector(x):
    storages = []

    def remember(x, weight):
        storages.append(weakref.ref((y := x @ weight).untyped_storage()))
        return y.sin().exp()

    model = apply_policy(nn.Sequential(Lambda(remember), Lambda(remember)), Policy.save_gemms())
    gc.disable()
    try:
        model(x)
        step_of(model, x)()
        assert [storage() for storage in storages] == [None] * 4
    finally:
        gc.enable()


@pytest.mark.skipif(torch.__version__ < "2.5", reason="torch does not tell that the graph is kept")
@pytest.mark.parametrize("policy", [Policy(), Policy.save_gemms()])
def test_a_backward_that_keeps_the_graph_holds_one_blocks_results_at_a_time(policy):
    def twice(model):
        loss = model(x).square().sum()
        first = torch.autograd.grad(loss, x, retain_graph=True)
        return first, torch.autograd.grad(loss, [x, *model.parameters()])

    x, plain = torch.randn(500, 16, requires_grad=True), stack(8, dropout=0.1)
    for block in plain:
        block.mlp[1] = nn.ELU(inplace=True)
    model, results, peaks = apply_policy(copy.deepcopy(plain), policy), [], []
    for each in (plain, model):
        torch.manual_seed(0)
        peaks.append(measure_peak(lambda each=each: results.append(twice(each))))
    torch.testing.assert_close(*results, rtol=0, atol=0)
    assert peaks[1] < (0.9 if policy.must_save else 0.6) * peaks[0]


def test_a_result_that_passes_through_later_blocks_is_freed_after_a_run():
    """T5's blocks hand on the first one's position bias in this way."""

    class Biased(nn.Linear):
        def forward(self, x, bias=None):
            bias = self.bias.exp() if bias is None else bias
            return (super().forward(x) * bias).tanh(), bias

    blocks = [Biased(4, 4), Biased(4, 4)]
    apply_policy(blocks[:1], Policy(recompute_output=True))
    apply_policy(blocks[1:], Policy())
    x, bias = blocks[1](*blocks[0](torch.ones(2, 4)))
    storage = weakref.ref(bias.untyped_storage())
    x.sum().backward()
    del x, bias
    assert storage() is None
