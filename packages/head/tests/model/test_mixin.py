import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.multiprocessing.reductions import StorageWeakRef

from head_reference import CountedInductor, assert_matches, gemm_flops, plain_loss, problem
from leantrain_head import ChunkedHeadMixin, chunked_cross_entropy
from leantrain_head._compat import DYNAMO_TRACES_TENSOR_SUBCLASSES

pytestmark = pytest.mark.version_sensitive


class Adapted(nn.Module):
    def __init__(self):
        super().__init__()
        self.base, self.down, self.up = nn.Linear(8, 129), nn.Linear(8, 2), nn.Linear(2, 129)

    def forward(self, hidden):
        return self.base(hidden) + 2 * self.up(self.down(hidden))


class Untied(ChunkedHeadMixin, nn.Module):
    def __init__(self, make_head=lambda: nn.Linear(8, 129)):
        super().__init__()
        self.embed, self.output = nn.Embedding(129, 8), make_head()

    def full(self, hidden):
        return self.output(hidden)

    def forward(self, ids):
        return self.chunked_output(self.embed(ids).sin())


class Tied(Untied):
    def __init__(self):
        super().__init__(lambda: None)

    def output_head(self):
        return self.embed

    def full(self, hidden):
        return hidden @ self.embed.weight.T


MODELS = {"untied": Untied, "tied": Tied, "adapted": lambda: Untied(Adapted)}


def assert_same_loss(model, loss, ids, **options):
    expected = F.cross_entropy(model.full(model.embed(ids).sin()).flatten(0, 1), ids.flatten(), **options)
    torch.testing.assert_close(loss, expected)
    parameters = list(model.parameters())
    torch.testing.assert_close(
        torch.autograd.grad(loss, parameters), torch.autograd.grad(expected, parameters)
    )


@pytest.mark.parametrize("kind", MODELS)
@pytest.mark.parametrize(("chunks", "length"), [(0, 7), (1, 7), (4, 49), (8, 3)])
def test_a_list_of_chunks_and_its_loss(kind, chunks, length):
    model, ids = MODELS[kind](), torch.randint(129, (2, length))
    model.set_num_output_chunks(chunks)
    logits = model(ids)
    assert len(logits) == max(1, chunks)
    torch.testing.assert_close(torch.cat(logits, 1), model.full(model.embed(ids).sin()))
    assert_same_loss(model, chunked_cross_entropy(logits, ids), ids)


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
def test_the_list_loss_takes_every_option(reduction):
    def listed(hidden, weight, target, bias, **options):
        return chunked_cross_entropy(F.linear(hidden, weight, bias).tensor_split(3, 1), target, **options)

    options = {
        "label_smoothing": 0.1,
        "z_loss": 0.01,
        "class_weight": torch.rand(129),
        "reduction": reduction,
    }
    assert_matches(listed, plain_loss, *problem((2, 20), masked=0.3), **options)


@pytest.mark.parametrize("kind", MODELS)
@pytest.mark.parametrize("compiled", [False, True])
def test_the_fused_loss(kind, compiled):
    model, ids = MODELS[kind](), torch.randint(129, (2, 20))

    def loss(ids):
        return model.fused_loss(model.embed(ids).sin(), ids, label_smoothing=0.1)

    if compiled:
        whole = DYNAMO_TRACES_TENSOR_SUBCLASSES or kind != "adapted"
        loss = torch.compile(loss, backend="aot_eager", fullgraph=whole)
    assert_same_loss(model, loss(ids), ids, label_smoothing=0.1)


def test_a_hooked_head_keeps_its_hook_and_three_gemms():
    model, (hidden, _, target, _) = Untied(), problem(width=8)
    model.output.register_forward_hook(lambda module, args, logits: logits / 2)
    model = copy.deepcopy(model)
    expected = plain_loss(hidden, model.output.weight, target, model.output.bias, logit_scale=1.5, softcap=2)
    torch.testing.assert_close(model.fused_loss(hidden, target, logit_scale=3, softcap=2), expected)
    assert gemm_flops(lambda: model.fused_loss(hidden, target).backward()) == 3 * 2 * 49 * 8 * 129


def test_a_kept_loss_does_not_keep_the_chunks_after_backward():
    model, ids = Untied(), torch.randint(129, (2, 9))
    chunks = model(ids)
    memory = StorageWeakRef(chunks[0].untyped_storage())
    loss = chunked_cross_entropy(chunks, ids)
    del chunks
    loss.backward()
    assert memory.expired()


@pytest.mark.repeat
@pytest.mark.slow
def test_twenty_lengths_leave_the_projection_out_of_every_graph():
    model, backend = Untied(), CountedInductor()
    model.set_num_output_chunks(8)
    loss = torch.compile(lambda ids: chunked_cross_entropy(model(ids), ids), backend=backend)
    for length in range(9, 29):
        ids = torch.randint(129, (2, length))
        assert_same_loss(model, loss(ids), ids)
    assert len(backend.graphs) == 2  # the first length, then any length
    assert not any("linear" in graph.code for graph in backend.graphs)


def test_mistakes_are_explained():
    class Nameless(ChunkedHeadMixin, nn.Module):
        pass

    with pytest.raises(AttributeError, match="Override output_head"):
        Nameless().chunked_output(torch.ones(1, 2, 8))
    with pytest.raises(ValueError, match="num_output_chunks"):
        Untied().set_num_output_chunks(-1)
    with pytest.raises(ValueError, match=r"^target"):
        chunked_cross_entropy([torch.ones(2, 3, 5)] * 2, torch.zeros(2, 5, dtype=torch.long))
