"""Each way to attend within the examples of one row, against fp64."""

import itertools

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch._subclasses import FakeTensorMode

from devices import DEVICE, needs_cuda
from leantrain_compile import torch_at_least
from leantrain_compile._attention import examples, kernel
from leantrain_compile._unpadding import kernels

pytestmark = pytest.mark.version_sensitive


def by_definition(query, key, value, span):
    example = torch.arange(len(span.bounds) - 1, device=query.device).repeat_interleave(span.bounds.diff())
    place = torch.arange(len(example), device=query.device)
    distance = place[:, None] - place
    is_seen = (example[:, None] == example) & (distance >= 0) & (distance < (span.window or len(place)))
    key, value = (each.repeat_interleave(query.shape[1] // key.shape[1], 1) for each in (key, value))
    scores = query @ key.mT * (span.scale or query.shape[-1] ** -0.5)
    return scores.masked_fill(~is_seen, -torch.inf).softmax(-1) @ value


def in_the_kernel(query, key, value, span):
    operator = getattr(torch.ops, examples.NAMESPACE).attention
    return operator(query, key, value, span.bounds, span.scale, span.window, True)[0]


def results(way, lengths, group=2, window=0, scale=None, dtype=torch.float32, device="cpu"):
    examples.register()
    bounds = torch.tensor([0, *itertools.accumulate(lengths)], dtype=torch.int32, device=device)
    source = torch.Generator().manual_seed(0)
    *inputs, upstream = (
        torch.randn(1, sum(lengths), heads, 16, generator=source).to(device, dtype).transpose(1, 2)
        for heads in (2 * group, 2, 2, 2 * group)
    )
    inputs = [each.requires_grad_() for each in inputs]
    out = way(*inputs, kernels.Span(bounds, max(lengths), window, scale))
    return [each.double().cpu() for each in (out, *torch.autograd.grad(out, inputs, upstream))]


@pytest.mark.parametrize(
    "way",
    [
        kernels.attend,
        kernels.in_rows,
        pytest.param(
            in_the_kernel,
            marks=pytest.mark.skipif(not (kernel.runs_here() and torch_at_least("2.6")), reason="needs x86"),
        ),
    ],
)
@settings(max_examples=30)
@given(
    lengths=st.lists(st.sampled_from([0, 1, 2, 17, 64, 65, 140]), min_size=1, max_size=5).filter(sum),
    group=st.integers(1, 3),
    window=st.sampled_from([0, 0, 1, 5, 70]),
    scale=st.sampled_from([None, 0.1]),
)
def test_any_lengths_heads_and_window(way, lengths, group, window, scale):
    expected = results(by_definition, lengths, group, window, scale, torch.float64)
    torch.testing.assert_close(results(way, lengths, group, window, scale), expected, rtol=3e-5, atol=3e-5)


@pytest.mark.any_device
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("window", [0, 9])
def test_what_this_device_runs(dtype, window):
    kernels.choose_attention_kernels(torch.empty(0, device=DEVICE).device)
    actual = results(kernels.attend, [70, 1, 33], window=window, dtype=dtype, device=DEVICE)
    expected = results(by_definition, [70, 1, 33], window=window, dtype=torch.float64)
    torch.testing.assert_close(actual, expected, rtol=0, atol=0.1 if dtype == torch.bfloat16 else 1e-2)


@needs_cuda
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_variable_length_kernels_win_on_a_gpu(dtype):
    assert kernels.judge(DEVICE, dtype) != "nowhere"


@pytest.mark.parametrize(("dtype", "window"), [(torch.float32, 0), (torch.bfloat16, 0), (torch.bfloat16, 4)])
def test_the_variable_length_kernels_take_our_arguments(dtype, window):
    with FakeTensorMode():
        bounds = torch.zeros(4, dtype=torch.int32)
        inputs = [torch.zeros(1, heads, 50, 64, dtype=dtype, requires_grad=True) for heads in (4, 2, 2)]
        out = kernels.at_variable_lengths(*inputs, kernels.Span(bounds, 30, window, 0.1))
        gradients = torch.autograd.grad(out.sum(), inputs)
    assert [each.shape for each in (out, *gradients)] == [each.shape for each in (inputs[0], *inputs)]
