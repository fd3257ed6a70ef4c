"""The kernel for causal attention against fp64, and where compile_model uses it."""

import copy

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from compile_models import assert_same_step, causal_lm, compiled_copy, step, tokens
from leantrain_compile import compile_model, compile_report, torch_at_least
from leantrain_compile._attention import kernel
from processes import Program

pytestmark = [
    pytest.mark.version_sensitive,
    pytest.mark.skipif(
        not (kernel.runs_here() and torch_at_least("2.6")) or torch.cuda.is_available(),
        reason="needs torch 2.6 on an x86 CPU",
    ),
]


def by_definition(d_out, *inputs, scale=None):
    query, key, value = inputs = [tensor.double().requires_grad_() for tensor in inputs]
    key, value = (tensor.repeat_interleave(query.shape[1] // key.shape[1], 1) for tensor in (key, value))
    scores = query @ key.mT * (scale or query.shape[-1] ** -0.5)
    scores = scores.masked_fill(torch.ones_like(scores, dtype=torch.bool).triu(1), -torch.inf)
    out = scores.softmax(-1) @ value
    return out, scores.logsumexp(-1), *torch.autograd.grad(out, inputs, d_out.double())


def by_the_kernel(d_out, *inputs, scale=None, threads=2):
    before = torch.get_num_threads()
    torch.set_num_threads(threads)
    try:
        results = kernel.attend(*inputs, scale)
        return *results, *kernel.differentiate(d_out, *inputs, *results, scale)
    finally:
        torch.set_num_threads(before)


def operands(batch=1, key_heads=3, group=2, queries=150, keys=150, width=80, order=(0, 2, 1, 3)):
    def random(*shape):
        return torch.empty_permuted(shape, order).normal_(generator=source)

    source = torch.Generator().manual_seed(queries)
    shapes = 2 * [(key_heads * group, queries)] + 2 * [(key_heads, keys)]
    return [random(batch, *shape, width) for shape in shapes]


def assert_accurate(tensors, scale=None, threads=2, tolerance=2e-5):
    actual = [result.double() for result in by_the_kernel(*tensors, scale=scale, threads=threads)]
    torch.testing.assert_close(actual, by_definition(*tensors, scale=scale), rtol=tolerance, atol=tolerance)


lengths = st.sampled_from([1, 2, 17, 63, 64, 65, 130, 200])


@given(
    st.builds(
        operands,
        *3 * [st.integers(1, 3)],
        lengths,
        lengths,
        st.sampled_from([16, 48, 64, 80, 128]),
        st.permutations(range(4)),
    ),
    st.sampled_from([None, 0.05, -0.1]),
    st.integers(1, 5),
)
def test_any_shape_layout_and_number_of_threads(tensors, scale, threads):
    assert_accurate(tensors, scale, threads)


def test_scores_far_beyond_the_range_of_exp():
    assert_accurate(operands(), scale=10.0, tolerance=2e-2)


def test_a_broadcast_gradient():
    d_out, *inputs = operands()
    assert_accurate([torch.ones(()).expand_as(d_out), *inputs])


def test_every_run_gives_the_same_bits():
    first, *others = (by_the_kernel(*operands(), threads=4) for _ in range(4))
    assert all(a.equal(b) for other in others for a, b in zip(first, other, strict=True))


def test_nan_spreads_to_later_tokens_only():
    d_out, query, key, value = operands()
    key[:, :, 70, 0] = torch.nan
    out, _, d_query, *_ = by_the_kernel(d_out, query, key, value)
    assert out[:, :, :70].isfinite().all()
    assert out[:, :, 70:].isnan().all()
    assert d_query[:, :, 70:].isnan().all()


WITH_AVX2 = """
import torch._inductor.config
from attention.test_attention import assert_accurate, operands

torch._inductor.config.cpp.simdlen = 256
assert_accurate(operands())
"""


@pytest.mark.repeat
@pytest.mark.slow
def test_with_avx2_alone():
    Program(WITH_AVX2).output()


def attention_kernels(work):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        work()
    names = [event.name for event in profile.events()]
    endings = "::attend", "::differentiate", "attention_for_cpu", "attention_for_cpu_backward"
    return [sum(name.endswith(ending) for name in names) for ending in endings]


@pytest.mark.repeat
@pytest.mark.slow
def test_a_llama_runs_it_at_every_length_in_one_graph():
    # Before 2.9, torch takes grouped attention on a CPU apart while it traces.
    key_heads = 2 if torch_at_least("2.9") else 4
    reference = causal_lm(
        head_dim=32, num_hidden_layers=2, num_attention_heads=4, num_key_value_heads=key_heads
    )
    model = compiled_copy(reference, backend="inductor", strict=True)
    for length in (70, 9, 131):
        assert_same_step(model, reference, tokens(length))
    assert attention_kernels(lambda: step(model, tokens(20))) == [2, 2, 0, 0]
    assert compile_report(model).graphs == 1


class HeadsFirst(nn.Module):
    def forward(self, x):
        out = F.scaled_dot_product_attention(x.sin(), x.cos(), x, is_causal=True)
        return out.square() + out.as_strided(out.shape, out.stride())


@pytest.mark.repeat
def test_a_query_that_lies_head_by_head_at_two_lengths():
    model = compile_model(HeadsFirst(), whole_model=True, strict=True)
    for length in (70, 9):
        x = torch.randn(2, 3, length, 16, requires_grad=True)
        torch._dynamo.mark_static(x, 3)
        results = [(out, torch.autograd.grad(out.sum(), x)) for out in (model(x), HeadsFirst()(x))]
        torch.testing.assert_close(*results, rtol=1e-4, atol=1e-4)
    assert attention_kernels(lambda: model(x).sum().backward()) == [1, 1, 0, 0]


class Attentions(nn.Module):
    """Only the first suits the kernel."""

    def forward(self, x):
        attend = F.scaled_dot_product_attention
        return [
            attend(x, x, x, is_causal=True, scale=0.3),
            attend(x, x, x),
            attend(x, x, x, attn_mask=x[0, 0, :, :9].detach()),
            attend(*3 * [x.double()], is_causal=True),
            attend(*3 * [x[..., :8]], is_causal=True),
        ]


@pytest.mark.slow
@pytest.mark.parametrize("choice", ["default", "switched off", "a pass of the user's"])
def test_what_is_left_to_torch(choice):
    if "user" in choice and not torch_at_least("2.7"):
        pytest.skip("this torch drops a pass among the options")
    seen = []
    options = {
        "switched off": {"cpu_attention": False},
        "a pass of the user's": {"options": {"post_grad_custom_post_pass": lambda graph: seen.append(graph)}},
    }.get(choice, {})
    x, reference = torch.randn(2, 2, 9, 16), Attentions()
    model = compile_model(copy.deepcopy(reference), whole_model=True, dynamic=False, **options)
    torch.testing.assert_close(model(x), reference(x))
    assert attention_kernels(lambda: model(x)) == ([1, 0, 4, 0] if choice == "default" else [0, 0, 5, 0])
    assert bool(seen) == ("user" in choice)
