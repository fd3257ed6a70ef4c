import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

from devices import DEVICE
from head_reference import assert_matches, full_logits, gemm_flops, plain_scores, problem
from leantrain_head import chunked_logprobs, linear_logits, token_logprobs
from tiny_models import assert_same_step, batch_of, chunked_copy, tiny


def on_logits(finish):
    def scores(hidden, weight, target, bias, *, logit_scale, softcap, chunk_bytes, **options):
        logits = linear_logits(hidden, weight, bias, chunk_bytes=chunk_bytes) * logit_scale
        logits = logits if softcap is None else (logits / softcap).tanh() * softcap
        return chunked_logprobs(finish(logits), target, **options)

    return scores


PATHS = {"bare": token_logprobs, "deferred": on_logits(lambda x: x), "general": on_logits(lambda x: x + 0)}


@pytest.mark.any_device
@pytest.mark.parametrize("path", PATHS)
@given(
    seed=st.integers(0, 2**16),
    classes=st.integers(2, 200),
    temperature=st.sampled_from([1.0, 0.5, 3]),
    logit_scale=st.sampled_from([1.0, 2.0]),
    softcap=st.sampled_from([None, 8.0]),
    chunk_bytes=st.sampled_from([None, 8192]),
)
def test_logprobs_entropy_and_prediction_match_fp64(path, seed, classes, chunk_bytes, **options):
    torch.manual_seed(seed)
    args = problem((2, 9), 8, classes, masked=0.3, device=DEVICE)

    def scores(*args):
        return PATHS[path](*args, entropy=True, prediction=True, chunk_bytes=chunk_bytes, **options)

    expected = lambda *a: torch.stack(plain_scores(*a, **options)[:2])  # noqa: E731
    assert_matches(lambda *a: torch.stack(scores(*a)[:2]), expected, *args, tolerance=1e-4)
    assert scores(*args).prediction.equal(plain_scores(*args, **options)[2])


def test_only_what_is_asked_for_is_returned():
    args = problem()
    torch.testing.assert_close(token_logprobs(*args), plain_scores(*args)[0])
    assert token_logprobs(*args, entropy=True).prediction is None
    assert token_logprobs(*args, prediction=True).entropy is None


def test_a_tie_predicts_the_first_class():
    hidden, weight, target, _ = problem(classes=300)
    assert not token_logprobs(hidden, weight * 0, target, prediction=True, chunk_bytes=4096).prediction.any()


def test_entropy_with_classes_ruled_out():
    hidden, weight, target, bias = problem(classes=300)
    bias.data[100:] = -torch.inf
    assert_matches(
        lambda h, w: token_logprobs(h, w, target % 100, bias, entropy=True, chunk_bytes=4096).entropy,
        lambda h, w: plain_scores(h, w[:100], target % 100, bias[:100].to(h.dtype))[1],
        hidden,
        weight,
    )


def test_forward_and_backward_take_three_gemms_if_the_tiles_fit():
    args = problem()
    assert gemm_flops(lambda: token_logprobs(*args).sum().backward()) == 3 * 2 * 49 * 16 * 129


def test_an_ordinary_tensor_of_logits():
    reference = lambda *a: plain_scores(*a)[0]  # noqa: E731
    assert_matches(
        lambda h, w, t, b: chunked_logprobs(full_logits(h, w, b), t), reference, *problem(masked=0.2)
    )


def test_on_a_chunked_model():
    reference, ids, weights = tiny("gemma2"), batch_of()["input_ids"], torch.randn(2, 39)

    def loss_of(output):
        logits, target = output.logits[:, :-1], ids[:, 1:]
        if type(logits) is torch.Tensor:
            return (-F.cross_entropy(logits.mT / 0.7, target, reduction="none") * weights).mean()
        return (chunked_logprobs(logits, target, temperature=0.7) * weights).mean()

    assert_same_step(chunked_copy(reference), reference, {"input_ids": ids}, loss_of=loss_of)


@pytest.mark.parametrize("temperature", [0, -1.0, float("inf")])
def test_an_impossible_temperature_is_named(temperature):
    with pytest.raises(ValueError, match=r"^temperature"):
        token_logprobs(*problem(), temperature=temperature)
