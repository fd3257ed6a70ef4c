"""Backward sees what forward saw, and autograd's features work or raise. Each against the unchunked model."""

import copy
import warnings

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from leantrain_head import (
    FullLogitsWarning,
    chunk_head,
    chunked_logprobs,
    linear_cross_entropy,
    linear_logits,
    token_logprobs,
    verify_head,
)

pytestmark = pytest.mark.version_sensitive
CLASSES = 23
IDS = torch.randint(CLASSES, (3, 6), generator=torch.Generator().manual_seed(0))


class Cosine(nn.Linear):
    def __init__(self):
        super().__init__(8, CLASSES, bias=False)
        self.adapter, self.active, self.calls = nn.Parameter(torch.randn(8, 8)), ["adapter"], 0
        self.register_buffer("offset", torch.randn(CLASSES))

    def forward(self, x):
        self.calls += 1
        x = x + x @ self.adapter if self.active else x
        return F.linear(x, F.normalize(self.weight)) * (3 if self.training else 1) + self.offset


class Model(nn.Module):
    def __init__(self, head):
        super().__init__()
        self.embed, self.head = nn.Embedding(CLASSES, 8), head
        self.head.weight = self.embed.weight

    def get_output_embeddings(self):
        return self.head

    def forward(self, ids, labels=None):
        logits = self.head(self.embed(ids).tanh())
        return logits, None if labels is None else F.cross_entropy(logits.flatten(0, 1), labels.flatten())


each_head = pytest.mark.parametrize("head", [lambda: nn.Linear(8, CLASSES), Cosine], ids=["linear", "module"])


def assert_alike(head, use):
    plain = Model(head()).double()
    models = chunk_head(copy.deepcopy(plain), chunk_bytes=1024), plain
    results = [(use(model), [parameter.grad for parameter in model.parameters()]) for model in models]
    torch.testing.assert_close(*results)


def swap_the_weight(model):
    model.head.weight.data = torch.zeros_like(model.head.weight)


MEANWHILE = {
    "eval": lambda model: model.eval(),
    "adapter off": lambda model: getattr(model.head, "active", []).clear(),
    "buffer edited": lambda model: getattr(model.head, "offset", torch.ones(1)).mul_(5),
    "weight replaced": lambda model: setattr(model.head, "weight", nn.Parameter(model.head.weight * 2)),
    "hook on the weight": lambda model: model.head.weight.register_hook(lambda gradient: gradient / 2),
}


@each_head
@pytest.mark.parametrize("meanwhile", MEANWHILE)
@pytest.mark.filterwarnings("error::leantrain_head.FullLogitsWarning")
def test_a_change_between_forward_and_backward(head, meanwhile):
    def use(model):
        loss = model(IDS, IDS.roll(1))[1]
        MEANWHILE[meanwhile](model)
        loss.backward()

    assert_alike(head, use)


@pytest.mark.parametrize("scale", [None, torch.rand(CLASSES).double()], ids=["fused", "in chunks"])
def test_a_weight_whose_data_is_swapped_before_backward(scale):
    def use(model):
        logits = model(IDS)[0]
        loss = chunked_logprobs(logits if scale is None else logits * scale, IDS).sum()
        swap_the_weight(model)
        loss.backward()

    assert_alike(lambda: nn.Linear(8, CLASSES), use)


@each_head
def test_operands_that_are_edited_before_backward(head):
    def use(model):
        bias, per_token = torch.arange(CLASSES) / 9, torch.ones(3, 6, 1)
        loss = (model(IDS)[0] + bias - per_token).tanh().logsumexp(-1).sum()
        bias.zero_(), per_token.zero_()
        loss.backward()

    assert_alike(head, use)


def test_a_frozen_weight_that_is_edited_before_backward_raises_as_in_plain_pytorch():
    model = chunk_head(Model(Cosine()), chunk_bytes=1024)
    model.head.adapter.requires_grad_(False)
    loss = model(IDS, IDS)[1]
    model.head.adapter.mul_(2)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@each_head
def test_functional_call(head):
    def use(model):
        own = {name: (2 * p.detach()).requires_grad_() for name, p in model.named_parameters()}
        torch.func.functional_call(model, own, (IDS, IDS))[1].backward()
        return [tensor.grad for tensor in own.values()]

    assert_alike(head, use)


def test_a_head_counts_one_call():
    model = chunk_head(Model(Cosine()), chunk_bytes=1024)
    model(IDS, IDS)[1].backward()
    assert model.head.calls == 1


@each_head
def test_a_retained_graph(head):
    def use(model):
        (loss := model(IDS, IDS)[1]).backward(retain_graph=True)
        (3 * loss).backward()

    assert_alike(head, use)


def penalise(loss, tensors):
    gradients = torch.autograd.grad(loss, tensors, create_graph=True)
    (loss + sum(gradient.square().sum() for gradient in gradients)).backward()


@each_head
@pytest.mark.parametrize(
    "loss_of",
    [
        lambda model: model(IDS, IDS.where(IDS > 5, -100))[1],
        lambda model: sum(
            each.sin().sum() for each in chunked_logprobs(model(IDS)[0], IDS, entropy=True)[:2]
        ),
        lambda model: model(IDS)[0].tanh().logsumexp(-1).square().sum(),
    ],
    ids=["loss", "logprobs", "reduction"],
)
def test_a_second_derivative(head, loss_of):
    with pytest.warns(FullLogitsWarning, match="second derivative"):
        assert_alike(head, lambda model: penalise(loss_of(model), list(model.parameters())))


@pytest.mark.filterwarnings("ignore::leantrain_head.FullLogitsWarning")
def test_second_derivatives_with_every_option_against_finite_differences():
    tensors = [
        torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in ((4, 3), (5, 3), (5,))
    ]
    target, shared = torch.tensor([1, -100, 4, 0]), {"logit_scale": 0.7, "softcap": 2.0}
    options = {"label_smoothing": 0.1, "z_loss": 0.3, "class_weight": torch.rand(5).double(), **shared}
    for function in (
        lambda hidden, weight, bias: linear_cross_entropy(hidden, weight, target, bias, **options),
        lambda hidden, weight, bias: token_logprobs(hidden, weight, target, bias, entropy=True, **shared)[1],
    ):
        swept, whole = (
            torch.autograd.grad(function(*tensors).sum(), tensors, create_graph=g) for g in (False, True)
        )
        torch.testing.assert_close(whole, swept)
        assert torch.autograd.gradgradcheck(function, tensors)


@each_head
@pytest.mark.parametrize("watch", [lambda logits: logits.register_hook(torch.neg), torch.Tensor.retain_grad])
def test_a_hook_that_the_loss_has_passed_by_raises(head, watch):
    logits, loss = chunk_head(Model(head()), chunk_bytes=1024)(IDS, IDS)
    watch(logits)
    with pytest.raises(RuntimeError, match="put a hook on them before the loss"):
        loss.backward()


def test_so_does_asking_for_the_gradient_of_those_logits():
    logits, loss = chunk_head(Model(Cosine()), chunk_bytes=1024)(IDS, IDS)
    with pytest.raises(RuntimeError, match="put a hook on them before the loss"):
        torch.autograd.grad(loss, logits, allow_unused=True)


@each_head
@pytest.mark.filterwarnings("ignore::leantrain_head.FullLogitsWarning")
def test_hooks_before_a_loss_work(head):
    def use(model):
        model.head.register_forward_hook(lambda _, __, logits: logits.register_hook(torch.neg) and None)
        logits, loss = model(IDS, IDS)
        logits.retain_grad()
        loss.backward()
        return logits.grad

    def use_after_an_unused_loss(model):
        logits, _ = model(IDS, IDS)
        logits.retain_grad()
        logits.logsumexp(-1).sum().backward()
        return logits.grad

    assert_alike(head, use)
    assert_alike(head, use_after_an_unused_loss)


def with_a_temperature(logits):
    shifted = logits[:, :-1]
    shifted.div_(0.7)
    shifted[1:].mul_(2).add_(1)
    return shifted[1:].log_softmax(-1)


IDIOMS = {
    "rows": lambda logits: torch.stack([row.log_softmax(-1) for row in logits]),
    "unbind": lambda logits: logits.unbind(1)[2] * 2,
    "split and cat": lambda logits: torch.cat(logits.split([4, 2], dim=1)[::-1], 1),
    "chunk": lambda logits: logits.chunk(2)[1],
    "div_ on a view": lambda logits: logits[:, :-1].div_(0.7).log_softmax(-1),
}


@each_head
@pytest.mark.parametrize("idiom", IDIOMS)
@pytest.mark.filterwarnings("error::leantrain_head.FullLogitsWarning")
def test_what_trainers_do_to_logits_stays_chunked(head, idiom):
    def use(model):
        (result := IDIOMS[idiom](model(IDS)[0]).sum(-1)).square().sum().backward()
        return result

    assert_alike(head, use)


@pytest.mark.filterwarnings("ignore::leantrain_head.FullLogitsWarning")
def test_a_write_to_a_view_shows_in_its_base_and_its_siblings():
    def use(model):
        logits = model(IDS)[0]
        sibling, written = logits[:2], logits[:, 1:].div_(0.5)
        first = written.sum(-1).square().sum()
        results = sibling.logsumexp(-1), logits.logsumexp(-1), with_a_temperature(model(IDS)[0]).sum(-1)
        sum((result.sum() for result in results), first).backward()
        return results

    assert_alike(lambda: nn.Linear(8, CLASSES), use)


@pytest.mark.filterwarnings("ignore::leantrain_head.FullLogitsWarning")
def test_detached_logits_are_an_alias():
    def use(model):
        first, second = model(IDS)[0], model(IDS)[0]
        first.detach().div_(0.7)
        alias = second.detach()
        second.div_(0.7)
        return first.logsumexp(-1), alias.logsumexp(-1)

    assert_alike(lambda: nn.Linear(8, CLASSES), use)


def test_verify_head_refuses_a_step_that_trains():
    optimizer = torch.optim.SGD((model := Model(Cosine())).parameters())
    with pytest.raises(ValueError, match="calls an optimizer"):
        verify_head(model, lambda: optimizer.step(lambda: model(IDS, IDS)[1]))


def test_logits_of_two_passes_stack_in_chunks_and_those_of_two_heads_whole():
    hidden, weights = torch.randn(2, 5, 8), torch.randn(2, CLASSES, 8, requires_grad=True).unbind()
    for chosen, count in (((weights[0], weights[0]), 0), (weights, 2)):
        with warnings.catch_warnings(record=True) as seen:
            warnings.simplefilter("always")
            result = torch.stack(list(map(linear_logits, hidden, chosen))).logsumexp(-1)
        torch.testing.assert_close(result, torch.stack(list(map(F.linear, hidden, chosen))).logsumexp(-1))
        assert len(seen) == count


@pytest.mark.parametrize("form", ["positional", "a loss", "a step"])
def test_verify_head_takes_other_forms_of_a_step_and_leaves_no_trace(form):
    def step():
        (loss := model(IDS, IDS)[1]).backward()
        return loss

    model = Model(Cosine())
    verdict = verify_head(
        model, {"positional": (IDS, IDS), "a loss": lambda: model(IDS, IDS), "a step": step}[form]
    )
    assert verdict
    assert verdict.worst_parameter is not None
    assert (model.head.calls, model.head.weight.grad) == (0, None)
    assert verdict.loss == pytest.approx(model(IDS, IDS)[1].item())
