import pytest
import torch
import torch.nn.functional as F
from torch.distributions import Categorical, kl_divergence

from head_reference import assert_matches, problem, relative_error, with_gradients
from leantrain_head import distillation_loss, linear_logits
from tiny_models import assert_same_step, batch_of, chunked_copy, tiny


def plain(
    student, teacher, *, divergence="forward_kl", temperature=1.0, beta=0.5, mask=None, reduction="mean"
):
    q, p = Categorical(logits=student / temperature), Categorical(logits=teacher / temperature)
    m = Categorical(probs=beta * p.probs + (1 - beta) * q.probs)
    losses = {
        "forward_kl": kl_divergence(p, q),
        "reverse_kl": kl_divergence(q, p),
        "jensen_shannon": beta * kl_divergence(p, m) + (1 - beta) * kl_divergence(q, m),
    }[divergence]
    mask = torch.ones_like(losses, dtype=torch.bool) if mask is None else mask
    return losses * mask if reduction == "none" else getattr(losses[mask], reduction)()


def chunked(hidden, weight, teacher_hidden, teacher_weight, chunk_bytes=2**15, **options):
    student = linear_logits(hidden, weight, chunk_bytes=chunk_bytes)
    return distillation_loss(student, linear_logits(teacher_hidden, teacher_weight), **options)


def unchunked(hidden, weight, teacher_hidden, teacher_weight, **options):
    return plain(F.linear(hidden, weight), F.linear(teacher_hidden, teacher_weight), **options)


@pytest.mark.parametrize("divergence", ["forward_kl", "reverse_kl", "jensen_shannon"])
@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize("teacher_learns", [False, True])
def test_matches_fp64(divergence, reduction, teacher_learns):
    student = problem((2, 20), 8)[:2]
    teacher = [t.requires_grad_(teacher_learns) for t in problem((2, 20), 24)[:2]]
    options = {"temperature": 2.0, "beta": 0.3, "mask": torch.rand(2, 20) < 0.7}
    assert_matches(
        chunked, unchunked, *student, *teacher, divergence=divergence, reduction=reduction, **options
    )


def test_a_teacher_that_rules_classes_out():
    hidden, weight, _, _ = problem()
    teacher = torch.randn(49, 129).masked_fill(torch.arange(129) > 9, -torch.inf)
    assert_matches(
        lambda h, w: distillation_loss(linear_logits(h, w), teacher),
        lambda h, w: F.kl_div(
            F.linear(h, w).log_softmax(-1), teacher.double().softmax(-1), reduction="batchmean"
        ),
        hidden,
        weight,
    )


def test_no_counted_token_gives_zero_and_zero_gradients():
    results = with_gradients(chunked, *problem()[:2], *problem()[:2], mask=torch.zeros(49, dtype=torch.bool))
    assert not any(t.any() for t in results)


def test_bf16_gradients_add_up_in_fp32():
    args = [
        *problem((512,), 8, 64, torch.bfloat16)[:2],
        *(t.detach() for t in problem((512,), 8, 64, torch.bfloat16)[:2]),
    ]
    exact = with_gradients(unchunked, *args, fp64=True)[2]
    one, many = (
        relative_error(with_gradients(chunked, *args, chunk_bytes=size)[2], exact) for size in (2**24, 1024)
    )
    assert many < 1.5 * one


def test_between_two_chunked_models():
    student, teacher, ids = tiny(), tiny("gemma2", hidden_size=24), batch_of()["input_ids"]
    chunked_teacher = chunked_copy(teacher)

    def loss_of(output):
        stock = type(output.logits) is torch.Tensor
        with torch.no_grad():
            teacher_logits = (teacher if stock else chunked_teacher)(ids).logits
        return (plain if stock else distillation_loss)(
            output.logits, teacher_logits, divergence="jensen_shannon"
        )

    assert_same_step(chunked_copy(student), student, {"input_ids": ids}, loss_of=loss_of)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("teacher", torch.ones(49, 128)),
        ("divergence", "kl"),
        ("beta", 1),
        ("mask", torch.ones(49)),
        ("student", None),
    ],
)
def test_a_bad_argument_is_named(name, value):
    with pytest.raises((TypeError, ValueError), match=f"^{name} "):
        distillation_loss(**{"student": torch.ones(49, 129), "teacher": torch.ones(49, 129), name: value})
