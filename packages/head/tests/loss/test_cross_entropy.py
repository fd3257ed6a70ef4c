import itertools

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

from devices import DEVICE
from head_reference import assert_matches, plain_loss, problem, relative_error, with_gradients
from leantrain_head import linear_cross_entropy


@pytest.mark.any_device
@given(
    seed=st.integers(0, 2**16),
    tokens=st.sampled_from([(), (1,), (7,), (3, 11), (2, 1, 40)]),
    classes=st.integers(1, 300),
    masked=st.sampled_from([0.0, 0.4]),
    biased=st.booleans(),
    weighted=st.booleans(),
    options=st.fixed_dictionaries(
        {
            "reduction": st.sampled_from(["mean", "sum", "none"]),
            "label_smoothing": st.sampled_from([0.0, 0.1, 1.0]),
            "logit_scale": st.sampled_from([1.0, 0.3, 4]),
            "softcap": st.sampled_from([None, 2.0, 30]),
            "z_loss": st.sampled_from([0.0, 0.01]),
            "chunk_bytes": st.sampled_from([None, 4096, 40_000]),
        }
    ),
)
def test_any_mix_of_options_matches_fp64(seed, tokens, classes, masked, biased, weighted, options):
    torch.manual_seed(seed)
    hidden, weight, target, bias = problem(tokens, 8, classes, masked=masked, device=DEVICE)
    class_weight = torch.rand(classes, device=DEVICE) + 0.1 if weighted else None
    args = (hidden, weight, target, bias if biased else None)
    assert_matches(
        linear_cross_entropy, plain_loss, *args, class_weight=class_weight, tolerance=1e-4, **options
    )


def test_weighted_smoothed_mean_is_torchs_own():
    hidden, weight, target, bias = problem(masked=0.3)
    class_weight = torch.rand(129)
    loss = linear_cross_entropy(hidden, weight, target, bias, class_weight=class_weight, label_smoothing=0.2)
    expected = F.cross_entropy(F.linear(hidden, weight, bias), target, class_weight, label_smoothing=0.2)
    torch.testing.assert_close(loss, expected)


def test_gradcheck_in_fp64():
    hidden, weight, target, bias = problem((5,), 3, 7, torch.float64, masked=0.2)
    options = {"softcap": 2.0, "z_loss": 0.1, "label_smoothing": 0.1}
    assert torch.autograd.gradcheck(
        lambda h, w, b: linear_cross_entropy(h, w, target, b, **options), (hidden, weight, bias)
    )


@pytest.mark.parametrize("chunk_bytes", [None, 2048])
def test_per_token_losses_weighted_at_random_and_the_first_by_zero(chunk_bytes):
    assert_matches(linear_cross_entropy, plain_loss, *problem(), reduction="none", chunk_bytes=chunk_bytes)


@pytest.mark.parametrize("denominator", [41, 41.0, torch.tensor(41), torch.tensor([41])])
def test_micro_batches_with_one_denominator_sum_to_one_batch(denominator):
    hidden, weight, target, bias = problem((3, 32))
    for row, valid in zip(target, (2, 9, 30), strict=True):
        row[valid:] = -100
    for row in range(3):
        linear_cross_entropy(hidden[row], weight, target[row], bias, denominator=denominator).backward()
    expected = torch.autograd.grad(plain_loss(hidden, weight, target, bias), (hidden, weight, bias))
    torch.testing.assert_close((hidden.grad, weight.grad, bias.grad), expected)


def test_masked_tokens_are_harmless_whatever_they_hold():
    hidden, weight, target, bias = problem((128,))
    target[32:96] = -100
    expected = with_gradients(plain_loss, hidden, weight, target, bias)
    hidden.data[32:96] = torch.nan
    actual = with_gradients(linear_cross_entropy, hidden, weight, target, bias, chunk_bytes=32 * 129 * 4)
    torch.testing.assert_close(actual, expected)


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize("tokens", [0, 7])
def test_no_counted_token_gives_zero_and_zero_gradients(reduction, tokens):
    args = problem((tokens,), masked=1.0)
    results = with_gradients(
        linear_cross_entropy, *args, reduction=reduction, z_loss=0.1, label_smoothing=0.1
    )
    assert [tuple(t.shape) for t in results[1:]] == [(tokens, 16), (129, 16), (129,)]
    assert not any(t.any() for t in results)


def test_ignore_index_may_be_a_class():
    hidden, weight, target, bias = problem(classes=5)
    assert_matches(linear_cross_entropy, plain_loss, hidden, weight, target, bias, ignore_index=2)


@pytest.mark.any_device
@pytest.mark.parametrize(("classes", "tokens"), list(itertools.product([127, 129, 1031], [1, 7, 49])))
@pytest.mark.parametrize("chunk_bytes", [None, 1024])
def test_awkward_sizes_with_a_target_in_the_last_column(classes, tokens, chunk_bytes):
    hidden, weight, target, bias = problem((tokens,), classes=classes, device=DEVICE)
    target[-1] = classes - 1
    assert_matches(linear_cross_entropy, plain_loss, hidden, weight, target, bias, chunk_bytes=chunk_bytes)


def test_strided_inputs_and_narrow_targets():
    hidden, weight, target, bias = problem((4, 10), classes=100)

    def strided(h, w, t, b):
        return linear_cross_entropy(h[:, :-1], w.T.contiguous().T, t[:, 1:].to(torch.uint8), b)

    assert_matches(
        strided, lambda h, w, t, b: plain_loss(h[:, :-1], w, t[:, 1:], b), hidden, weight, target, bias
    )


@pytest.mark.any_device
def test_classes_that_are_never_targets_get_their_small_gradient():
    hidden, weight, target, _ = problem(classes=8191, device=DEVICE)
    args = hidden, (weight * 1e-3), target % 100
    actual = with_gradients(linear_cross_entropy, *args)[2]
    assert relative_error(actual[100:], with_gradients(plain_loss, *args, fp64=True)[2][100:]) < 1e-5


@pytest.mark.any_device
@pytest.mark.parametrize("chunk_bytes", [None, 2048])
def test_a_large_bias_makes_no_loss_negative(chunk_bytes):
    hidden, weight, target, bias = problem(classes=1031, device=DEVICE)
    bias = bias + 1e4
    bias[3] += 25
    target[::2] = 3
    losses = linear_cross_entropy(hidden, weight, target, bias, reduction="none", chunk_bytes=chunk_bytes)
    assert (losses >= 0).all()
    expected = plain_loss(hidden, weight, target, bias, reduction="none")
    # A total of about 1 is rounded once for each tile, and the small chunk has dozens of them.
    torch.testing.assert_close(losses, expected, rtol=1e-3, atol=4e-6 if chunk_bytes else 1e-6)


def test_classes_ruled_out_by_an_infinite_bias():
    hidden, weight, target, bias = problem(classes=400)
    bias.data[:300] = -torch.inf
    args = hidden, weight, target % 100 + 300, bias
    assert_matches(linear_cross_entropy, plain_loss, *args, chunk_bytes=4096)


@pytest.mark.repeat
def test_bf16_weight_gradient_error_stays_level_with_more_chunks():
    hidden, weight, target, _ = problem((16384,), 8, 64, torch.bfloat16)
    exact = with_gradients(plain_loss, hidden, weight, target, fp64=True)[2]
    errors = [
        relative_error(
            with_gradients(linear_cross_entropy, hidden, weight, target, chunk_bytes=size)[2], exact
        )
        for size in (16384 * 64 * 4 // chunks for chunks in (1, 16, 512))
    ]
    assert max(errors) < 1.1 * min(errors)
    assert max(errors) < 2**-8


@pytest.mark.any_device
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("hidden_is_half", [False, True])
@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_autocast_gives_an_fp32_loss_and_gradients_in_their_owners_dtype(dtype, hidden_is_half, reduction):
    hidden, weight, target, bias = problem(device=DEVICE)
    args = hidden.to(dtype) if hidden_is_half else hidden, weight, target, bias
    with torch.autocast(DEVICE.type, dtype):
        actual = with_gradients(linear_cross_entropy, *args, reduction=reduction)
    assert [t.dtype for t in actual] == [torch.float32, args[0].dtype, torch.float32, torch.float32]
    for got, wanted in zip(
        actual, with_gradients(plain_loss, *args, reduction=reduction, fp64=True), strict=True
    ):
        assert relative_error(got, wanted) < 2 * torch.finfo(dtype).eps


@pytest.mark.any_device
def test_fp16_gradients_do_not_underflow_before_the_loss_scale_arrives():
    hidden, weight, target, _ = problem((512,), 8, 8191, torch.float16, device=DEVICE)
    args = hidden * 0.002, weight, target % 100
    actual = with_gradients(lambda *a: 2.0**16 * linear_cross_entropy(*a), *args)[2]
    expected = with_gradients(lambda *a: 2.0**16 * plain_loss(*a), *args, fp64=True)[2]
    assert (expected[100:] / 2**16).half().count_nonzero() < 0.5 * expected[100:].numel()
    assert relative_error(actual[100:], expected[100:]) < 2e-3


def test_a_retained_graph_gives_the_same_gradients_again():
    hidden, weight, target, bias = problem()
    loss = 3 * linear_cross_entropy(hidden, weight, target, bias, z_loss=0.1)
    first = torch.autograd.grad(loss, (hidden, weight, bias), retain_graph=True)
    torch.testing.assert_close(torch.autograd.grad(loss, (hidden, weight, bias)), first)


@pytest.mark.parametrize("reentrant", [False, True])
def test_inside_activation_checkpointing(reentrant):
    hidden, weight, target, _ = problem()
    torch.utils.checkpoint.checkpoint(
        lambda h: linear_cross_entropy(h.sin(), weight, target), hidden, use_reentrant=reentrant
    ).backward()
    expected = torch.autograd.grad(plain_loss(hidden.sin(), weight, target), (hidden, weight))
    torch.testing.assert_close((hidden.grad, weight.grad), expected)


@pytest.mark.parametrize("value", [129, -1, 2**40])
@pytest.mark.parametrize("options", [{}, {"reduction": "none"}, {"class_weight": torch.ones(129)}])
def test_a_target_out_of_range_is_named(value, options):
    hidden, weight, target, _ = problem()
    target[5] = value
    with pytest.raises(IndexError, match=f"target holds {value},"):
        linear_cross_entropy(hidden, weight, target, **options)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("hidden", torch.ones(49, 15)),
        ("hidden", torch.ones(49, 16, dtype=torch.long)),
        ("hidden", [1.0]),
        ("weight", torch.ones(16)),
        ("weight", torch.ones(129, 16, dtype=torch.bfloat16)),
        ("weight", torch.ones(129, 16, device="meta")),
        ("weight", torch.nn.Linear(16, 129)),
        ("bias", torch.ones(128)),
        ("target", torch.ones(48, dtype=torch.long)),
        ("target", torch.ones(49)),
        ("target", torch.ones(49, dtype=torch.long, device="meta")),
        ("class_weight", torch.ones(3)),
        ("class_weight", torch.ones(129, requires_grad=True)),
        ("reduction", "average"),
        ("ignore_index", None),
        ("label_smoothing", 1.5),
        ("logit_scale", torch.tensor(2.0)),
        ("logit_scale", float("nan")),
        ("softcap", 0),
        ("z_loss", -1),
        ("denominator", -3),
        ("denominator", torch.ones(2)),
        ("chunk_bytes", 48),
        ("group", "world"),
    ],
)
def test_a_bad_argument_is_named(name, value):
    arguments = dict(zip(("hidden", "weight", "target", "bias"), problem(), strict=True))
    with pytest.raises((TypeError, ValueError), match=f"^{name} "):
        linear_cross_entropy(**{**arguments, name: value})


def test_a_denominator_needs_a_mean():
    with pytest.raises(ValueError, match=r"^denominator"):
        linear_cross_entropy(*problem(), reduction="sum", denominator=3)
