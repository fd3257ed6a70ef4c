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
from leantrain_compile._tokens import kernels

pytestmark = pytest.mark.version_sensitive


def by_definition(query, key, value, span):
    tokens = query.shape[2]
    is_seen = torch.zeros(tokens, tokens, dtype=torch.bool)
    keys = span.keys or kernels.Keys(torch.arange(tokens), span.bounds, span.longest)
    for example, (start, end) in enumerate(itertools.pairwise(span.bounds.tolist())):
        path = keys.tokens[keys.bounds[example] : keys.bounds[example + 1]].tolist()
        for token in range(start, end):
            is_seen[token, path[: path.index(token) + 1][-span.window :] if span.is_causal else path] = True
    key, value = (each.repeat_interleave(query.shape[1] // key.shape[1], 1) for each in (key, value))
    scores = query @ key.mT * (span.scale or query.shape[-1] ** -0.5)
    return scores.masked_fill(~is_seen, -torch.inf).softmax(-1) @ value


def in_the_kernel(query, key, value, span):
    operator = getattr(torch.ops, examples.NAMESPACE).attention
    keys = span.keys[:2] if span.keys else (None, None)
    return operator(query, key, value, span.bounds, *keys, span.scale, span.window, span.is_causal, True)[0]


def keys_of(lengths, share, device):
    """Each example begins with this share of the one before it."""
    paths = [[]]
    for length, end in zip(lengths, itertools.accumulate(lengths), strict=True):
        paths.append([*paths[-1][: int(share * len(paths[-1]))], *range(end - length, end)])
    bounds = torch.tensor([*itertools.accumulate(map(len, paths))], dtype=torch.int32, device=device)
    return kernels.Keys(torch.tensor([*itertools.chain(*paths)], device=device), bounds, max(map(len, paths)))


def results(way, lengths, group=2, window=0, scale=None, dtype=torch.float32, device="cpu", share=None):
    """A window of -1 stands for attention in both directions."""
    examples.register()
    bounds = torch.tensor([0, *itertools.accumulate(lengths)], dtype=torch.int32, device=device)
    source = torch.Generator().manual_seed(0)
    *inputs, upstream = (
        torch.randn(1, sum(lengths), heads, 16, generator=source).to(device, dtype).transpose(1, 2)
        for heads in (2 * group, 2, 2, 2 * group)
    )
    inputs = [each.requires_grad_() for each in inputs]
    keys = None if share is None or window < 0 else keys_of(lengths, share, device)
    out = way(*inputs, kernels.Span(bounds, max(lengths), max(0, window), scale, 0.0, window >= 0, keys))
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
@settings(max_examples=50)
@given(
    lengths=st.lists(st.sampled_from([0, 1, 2, 17, 64, 65, 140]), min_size=1, max_size=5).filter(sum),
    group=st.integers(1, 3),
    window=st.sampled_from([0, 0, 0, 1, 5, 70, -1]),
    scale=st.sampled_from([None, 0.1]),
    share=st.sampled_from([None, 0, 0.3, 0.9, 1]),
)
def test_any_lengths_heads_window_and_prefixes(way, lengths, group, window, scale, share):
    expected = results(by_definition, lengths, group, window, scale, torch.float64, share=share)
    torch.testing.assert_close(
        results(way, lengths, group, window, scale, share=share), expected, rtol=3e-5, atol=3e-5
    )


@pytest.mark.any_device
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("window", [0, 9, -1])
@pytest.mark.parametrize("share", [None, 0.7])
def test_what_this_device_runs(dtype, window, share):
    kernels.choose_attention_kernels(torch.empty(0, device=DEVICE).device)
    actual = results(kernels.attend, [70, 1, 33], window=window, dtype=dtype, device=DEVICE, share=share)
    expected = results(by_definition, [70, 1, 33], window=window, dtype=torch.float64, share=share)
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
