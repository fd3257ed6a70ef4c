"""Which models may run in groups of rows, and what the others are told."""

import copy
import random

import pytest
import torch
import transformers
from torch import nn

from grouped_runs import gradients_of, in_groups, rows_seen_by
from leantrain_sac import PolicyWarning
from sac_models import Lambda, Router

pytestmark = pytest.mark.filterwarnings("error::leantrain_sac.PolicyWarning")
SMALL = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2, "num_attention_heads": 2}


class Stateful(Lambda):
    def __init__(self, change):
        super().__init__(torch.matmul)
        self.change, self.calls = change, 0
        self.register_buffer("mean", torch.zeros(()))

    def forward(self, x):
        self.change(self, x)
        return super().forward(x)


def experts(keep):
    """Each token goes to one of four experts, if `keep` lets it. The trial's tokens reach no fixed limit."""

    def function(x, weight):
        tokens = x.flatten(0, 1)
        chosen = (tokens @ weight[:, :4]).argmax(-1)
        result = torch.zeros_like(tokens)
        for expert in range(4):
            served = keep(chosen == expert)
            result.index_add_(0, served, tokens[served] @ weight.roll(expert))
        return x + result.view_as(x)

    return Lambda(function)


def within_a_factor(is_chosen):
    served = is_chosen.nonzero()[:, 0]
    return served[: len(is_chosen) // 2] if len(served) > len(is_chosen) // 2 else served


def with_a_hook(block, collected):
    block.register_forward_hook(lambda module, args, output: collected.append(output))
    return block


OUTSIDE = torch.ones(16, requires_grad=True)
REFUSED = {
    "batch norm": (lambda: nn.Sequential(nn.Linear(16, 16), nn.BatchNorm1d(5)), "batch normalisation in 0.1"),
    "a mean": (lambda: Lambda(lambda x, w: (x - x.mean(0)) @ w), "one row of the batch change"),
    "a weight of zero": (lambda: Lambda(lambda x, w: x + x.roll(1, 0) @ (0 * w)), "one row of the batch"),
    "the batch's size": (lambda: Lambda(lambda x, w: x @ w / len(x)), "one row of the batch"),
    "a coin": (
        lambda: Lambda(lambda x, w: (x + x.flip(0) if torch.rand(()) < 0.3 else x) @ w),
        "one row of the",
    ),
    "Python's coin": (
        lambda: Lambda(lambda x, w: x @ w if random.random() < 2 else x),
        "Python's or NumPy's",
    ),
    "a capacity factor": (lambda: experts(within_a_factor), "capacity"),
    "a queue": (lambda: experts(lambda mine: (mine & (mine.cumsum(0) <= 900)).nonzero()[:, 0]), "capacity"),
    "a slice": (lambda: experts(lambda mine: mine.nonzero()[:900, 0]), "capacity"),
    "a running mean": (lambda: Stateful(lambda self, x: self.mean.add_(x.detach().mean())), "writes to"),
    "a counter": (
        lambda: Stateful(lambda self, x: setattr(self, "calls", self.calls + 1)),
        "changes its state",
    ),
    "a stored loss": (lambda: Stateful(lambda self, x: setattr(self, "loss", x.sum())), "keeps a tensor"),
    "an outer tensor": (lambda: Lambda(lambda x, w: x @ w * OUTSIDE), "neither its input nor its parameter"),
}


@pytest.mark.version_sensitive
@pytest.mark.parametrize("name", REFUSED)
def test_a_model_that_groups_would_change_runs_whole_and_says_why(name):
    make, reason = REFUSED[name]
    model, x = nn.Sequential(make(), make()), torch.randn(6, 5, 16)
    plain = copy.deepcopy(model)
    in_groups(model, model, 2)
    torch.manual_seed(1)
    with pytest.warns(PolicyWarning, match=f"its Sequential .*{reason}"):
        actual = gradients_of(model, model(x).square().mean())
    torch.manual_seed(1)
    torch.testing.assert_close(actual, gradients_of(plain, plain(x).square().mean()), rtol=0, atol=0)
    torch.testing.assert_close(model.state_dict(), plain.state_dict())
    assert getattr(model[0], "calls", 1) == getattr(plain[0], "calls", 1)


def test_a_hook_that_collects_features_gets_only_the_whole_batch():
    collected = []
    model = nn.Sequential(with_a_hook(Lambda(torch.matmul), collected), Lambda(torch.matmul))
    in_groups(model, model, 2)
    with pytest.warns(PolicyWarning, match="keeps a tensor of each call"):
        model(torch.randn(6, 5, 16))
    assert [each.shape for each in collected] == [(6, 5, 16)]


def test_a_list_for_the_rows_and_a_flag_that_is_set_later():
    class Model(nn.Sequential):
        def forward(self, x, scales=()):
            x = super().forward(x.flip(0) if self.mixes else x)
            return torch.stack([row * scale for row, scale in zip(x, scales, strict=False)]) if scales else x

    model, x = Model(Lambda(torch.matmul), Lambda(torch.matmul)), torch.randn(6, 16)
    model.mixes = False
    in_groups(model, model, 2)
    expected = model(x)
    with pytest.warns(PolicyWarning, match="an entry for each row"):
        torch.testing.assert_close(model(x, [1, 1, 1, 1, 1, 0])[-1], torch.zeros(16))
    model.mixes = True
    with pytest.warns(PolicyWarning, match="one row of the batch"):
        torch.testing.assert_close(model(x), expected.flip(0))


def test_a_batch_that_fails_only_in_groups_runs_whole():
    class Model(nn.Sequential):
        def forward(self, x, images, has_an_image):
            assert has_an_image.sum() == len(images)
            return super().forward(x.index_put((has_an_image,), images))

    model, x = Model(Lambda(torch.matmul), Lambda(torch.matmul)), torch.randn(4, 3, 16)
    # The first two rows have one image each, as the probe sees, but the third has both of the others.
    batch = x, torch.randn(4, 16), torch.arange(3) < torch.tensor([[1], [1], [2], [0]])
    expected = model(*batch)
    in_groups(model, model, 1)
    torch.testing.assert_close(model(*batch), expected)
    with pytest.warns(PolicyWarning, match="fails in groups"):
        model(*batch)


def test_the_gradient_of_an_inner_output_is_refused_and_never_partial():
    model = transformers.BertModel(transformers.BertConfig(**SMALL, vocab_size=50), False)
    in_groups(model, model.encoder.layer, 2)
    for ask in (torch.Tensor.retain_grad, lambda tensor: tensor.register_hook(print), None):
        first, *_, last = model(torch.randint(50, (4, 5)), output_hidden_states=True).hidden_states
        loss = (first * last).sum()
        with pytest.raises(RuntimeError, match="from inside the model"):
            torch.autograd.grad(loss, first) if ask is None else (ask(first), loss.backward())


def assert_runs_in_groups(model, holder, blocks, loss, dim=0):
    expected = gradients_of(model, loss())
    in_groups(holder, blocks, 2)
    seen = rows_seen_by(blocks[0], dim)
    torch.testing.assert_close(gradients_of(model, loss()), expected, rtol=1e-4, atol=1e-5)
    assert max(seen) == 2


def test_experts_without_a_capacity_and_norms_of_single_rows_run_in_groups():
    norms = nn.Sequential(nn.InstanceNorm1d(5, affine=True), nn.BatchNorm1d(5).eval())
    model, x = nn.Sequential(norms, nn.Sequential(nn.Flatten(0, 1), Router())), torch.randn(6, 5, 16)
    assert_runs_in_groups(model, model, model, lambda: model(x).logsumexp(0).sum())


@pytest.mark.parametrize("implementation", ["eager", "grouped_mm"])
def test_a_mixture_keeps_the_auxiliary_loss_of_the_whole_batch(implementation):
    config = transformers.MixtralConfig(
        **SMALL, vocab_size=50, num_key_value_heads=1, num_local_experts=4, output_router_logits=True,
        router_aux_loss_coef=10.0, experts_implementation=implementation,
    )  # fmt: skip
    model, ids = transformers.MixtralForCausalLM(config), torch.randint(50, (6, 6))
    mask = (torch.arange(6) <= torch.arange(6)[:, None]).long()
    assert_runs_in_groups(model, model.model, model.model.layers, lambda: model(ids, mask, labels=ids).loss)
    with pytest.raises(AttributeError, match="ran in groups of rows"):
        model(ids).past_key_values.get_seq_length()


def test_rows_in_the_second_dimension_beside_a_square_mask():
    layer = nn.TransformerEncoderLayer(16, 2, 24, dropout=0)
    model, x = nn.TransformerEncoder(layer, 2, enable_nested_tensor=False), torch.randn(6, 6, 16)
    causal, padding = torch.ones(6, 6, dtype=torch.bool).triu(1), torch.arange(6) > torch.arange(6)[:, None]
    assert_runs_in_groups(model, model, model.layers, lambda: model(x, causal, padding).logsumexp(1).sum(), 1)


def test_a_mapping_that_the_model_fills_is_filled():
    class Embedder(nn.Sequential):
        def forward(self, features):
            features["embedding"] = super().forward(features["x"])
            return features

    model, features = Embedder(Lambda(torch.matmul), Lambda(torch.matmul)), {"x": torch.randn(6, 16)}
    expected = model(dict(features))
    in_groups(model, model, 2)
    assert model(features) is features
    torch.testing.assert_close(features, expected)
