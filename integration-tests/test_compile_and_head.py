"""Compiled blocks with a chunked head."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from leantrain_compile import CompileError, compile_model, compile_report, torch_at_least
from leantrain_head import ChunkedHeadMixin, chunk_head, chunked_cross_entropy, verify_head
from small_llama import CLASSES, assert_same_gradients, batch_of, llama

pytestmark = pytest.mark.version_sensitive
TWENTY_LENGTHS = range(17, 77, 3)


@pytest.mark.repeat
def test_twenty_lengths_under_inductor():
    reference, graphs = llama(), set()
    model = compile_model(chunk_head(copy.deepcopy(reference), chunk_bytes=32 * CLASSES * 4), strict=True)
    for batch in map(batch_of, TWENTY_LENGTHS):
        assert_same_gradients(model(**batch).loss, model, reference(**batch).loss, reference)
        graphs.add(compile_report(model).graphs)
    assert len(graphs) == 1, str(compile_report(model))


def test_the_other_order_works_for_blocks_and_is_refused_for_the_whole_model():
    reference, batch = llama(), batch_of(40)
    model = chunk_head(compile_model(copy.deepcopy(reference), backend="aot_eager", whole_model=False))
    assert_same_gradients(model(**batch).loss, model, reference(**batch).loss, reference)
    assert compile_report(model).graphs == 1
    with pytest.raises(RuntimeError, match="Call chunk_head first"):
        chunk_head(compile_model(llama(), backend="aot_eager", whole_model=True))


@pytest.mark.parametrize("whole_model", [False, True])
def test_verifying_a_compiled_model_raises_no_alarm(whole_model):
    model = compile_model(chunk_head(llama()), backend="aot_eager", whole_model=whole_model, strict=True)
    assert verify_head(model, batch_of(40))


class Layer(nn.Linear):
    def forward(self, hidden):
        return hidden + super().forward(hidden).tanh()


class Decoder(ChunkedHeadMixin, nn.Module):
    num_output_chunks = 8

    def __init__(self):
        super().__init__()
        # At width 8 and with AVX-512, inductor 2.4 itself gets the gradients of repeated tokens wrong.
        self.embed, self.output = nn.Embedding(CLASSES, 16), nn.Linear(16, CLASSES, bias=False)
        self.layers = nn.Sequential(Layer(16, 16), Layer(16, 16))

    def forward(self, ids):
        return self.chunked_output(self.layers(self.embed(ids)))


class UngatedDecoder(Decoder):
    def chunked_output(self, hidden):
        return [self.output(chunk) for chunk in hidden.chunk(self.num_output_chunks, dim=1)]


def train_on_twenty_lengths(model):
    reference = copy.deepcopy(model)
    compile_model(model, strict=True, max_recompiles=1)
    for length in TWENTY_LENGTHS:
        ids = torch.randint(CLASSES, (2, length))
        expected = F.cross_entropy(reference.output(reference.layers(reference.embed(ids))).mT, ids)
        assert_same_gradients(chunked_cross_entropy(model(ids), ids), model, expected, reference)
    return compile_report(model)


@pytest.mark.skipif(torch_at_least("2.5"), reason="only torch 2.4 compiles the whole model")
@pytest.mark.slow
def test_a_compiled_chunked_projection_recompiles_without_end():
    with pytest.raises(CompileError, match="More than max_recompiles=1"):
        train_on_twenty_lengths(UngatedDecoder())


def test_the_mixins_projection_does_not():
    report = train_on_twenty_lengths(Decoder())
    assert (report.graphs, report.recompiles) == (1, [])
