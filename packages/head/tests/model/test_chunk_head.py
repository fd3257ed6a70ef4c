"""`chunk_head` on each kind of head. The sweep in benchmarks/ covers every architecture."""

import copy
import warnings

import pytest
import torch
import torch.nn.functional as F
import transformers
from torch import nn

from head_reference import gemm_flops
from leantrain_head import FullLogitsWarning, chunk_head, unchunk_head
from tiny_models import (
    CHUNK_BYTES,
    CLASSES,
    LINEAR_HEADS,
    SIZES,
    Counting,
    Normalised,
    assert_same_step,
    batch_of,
    centred,
    chunked_copy,
    step,
    tiny,
    with_head,
)


@pytest.mark.parametrize("kind", LINEAR_HEADS)
@pytest.mark.parametrize("tied", [False, True])
def test_each_kind_of_linear_head_is_exact_and_costs_no_extra_gemm(kind, tied):
    model_type, overrides = LINEAR_HEADS[kind]
    reference, batch = tiny(model_type, tie_word_embeddings=tied, **overrides), batch_of()
    model = chunked_copy(reference)
    assert_same_step(model, reference, batch)
    assert gemm_flops(lambda: step(model, batch)) < gemm_flops(lambda: step(reference, batch))


def test_a_z_loss_in_the_models_own_code():
    sizes = {"mamba_n_heads": 2, "mamba_d_state": 4, "mamba_chunk_size": 8, "attn_layer_indices": [0]}
    reference = tiny("bamba", z_loss_coefficient=0.1, **sizes)
    assert_same_step(chunked_copy(reference), reference, batch_of())


@pytest.mark.parametrize("tied", [False, True])
def test_an_encoder_decoder_that_scales_before_the_head(tied):
    config = transformers.T5Config(
        vocab_size=CLASSES, d_model=16, d_kv=8, d_ff=24, num_layers=1, num_heads=2,
        decoder_start_token_id=0, tie_word_embeddings=tied,
    )  # fmt: skip
    reference = transformers.T5ForConditionalGeneration(config)
    assert_same_step(chunked_copy(reference), reference, batch_of())


def test_a_vision_language_model():
    sizes = {name: SIZES[name] for name in ("hidden_size", "intermediate_size", "num_hidden_layers")}
    vision = transformers.CLIPVisionConfig(**sizes, num_attention_heads=2, image_size=8, patch_size=4)
    config = transformers.LlavaConfig(
        vision_config=vision, text_config=tiny().config, image_token_index=1, vision_feature_layer=-1
    )
    reference, batch = transformers.LlavaForConditionalGeneration(config), batch_of(size=1, length=80)
    batch["input_ids"][:, :4] = 1
    assert_same_step(chunked_copy(reference), reference, {**batch, "pixel_values": torch.randn(1, 3, 8, 8)})


@pytest.mark.parametrize(
    "extra",
    [
        {"num_items_in_batch": 41},
        {"num_items_in_batch": torch.tensor(41)},
        {"shift_labels": torch.arange(80).view(2, 40)},
    ],
)
def test_the_loss_arguments_of_transformers(extra):
    reference = tiny()
    assert_same_step(chunked_copy(reference), reference, {**batch_of(), **extra})


class Int8Matmul(torch.autograd.Function):
    @staticmethod
    def forward(ctx, hidden, codes, scale):
        ctx.save_for_backward(codes, scale)
        return F.linear(hidden, codes.to(hidden.dtype)) * scale

    @staticmethod
    def backward(ctx, upstream):
        codes, scale = ctx.saved_tensors
        return (upstream * scale) @ codes.to(upstream.dtype), None, None


class Quantised(nn.Module):
    def __init__(self, width, classes):
        super().__init__()
        self.register_buffer("codes", torch.randint(-127, 127, (classes, width), dtype=torch.int8))
        self.register_buffer("scale", torch.rand(classes) / 127)

    def forward(self, hidden):
        return Int8Matmul.apply(hidden, self.codes, self.scale)


def two_layers(width, classes):
    return nn.Sequential(
        nn.Linear(width, 8), nn.Dropout(0.5), nn.LayerNorm(8), nn.Linear(8, classes), nn.Softsign()
    )


def weight_normed(width, classes):
    return nn.utils.parametrizations.weight_norm(nn.Linear(width, classes))


def with_hooks(width, classes):
    head = nn.Linear(width, classes)
    head.register_forward_pre_hook(lambda module, args: args[0] * 2)
    head.register_forward_hook(lambda module, args, logits: logits.clamp(max=1))
    return head


@pytest.mark.version_sensitive
@pytest.mark.parametrize("make", [Normalised, Quantised, two_layers, weight_normed, with_hooks])
def test_any_row_wise_head_is_chunked(make):
    reference = with_head(make)
    assert_same_step(chunked_copy(reference), reference, batch_of())


class Cumulative(nn.Linear):
    def forward(self, hidden):
        return super().forward(hidden.cumsum(-2))


class Random(nn.Linear):
    def forward(self, hidden):
        return F.dropout(super().forward(hidden))


@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (Cumulative, "mixes tokens"),
        (Random, "is random"),
        (Counting, "updates its buffers"),
        (centred, "`mean`"),
    ],
)
def test_what_cannot_be_chunked_stays_exact_and_says_why_once(make, reason):
    reference = with_head(make)
    model = chunked_copy(reference)
    with pytest.warns(FullLogitsWarning, match=reason) as caught:
        assert_same_step(model, reference, batch_of(), chunked=False)
    assert sum(warning.category is FullLogitsWarning for warning in caught) == 1
    assert_same_step(model, reference, batch_of(), chunked=False)  # a second warning would be an error
    torch.testing.assert_close(model.state_dict(), reference.state_dict())


class Bare(nn.Module):
    def __init__(self, calls_head=True):
        super().__init__()
        self.embed, self.project, self.calls_head = (
            nn.Embedding(CLASSES, 8),
            nn.Linear(8, CLASSES),
            calls_head,
        )

    def forward(self, input_ids, labels):
        hidden = self.embed(input_ids)
        logits = self.project(hidden) if self.calls_head else hidden @ self.project.weight.T
        return nn.CrossEntropyLoss(label_smoothing=0.1)(logits.flatten(0, 1), labels.flatten())


def test_any_module_with_a_named_head():
    reference = Bare()
    model = copy.deepcopy(reference)
    with pytest.raises(ValueError, match="head="):
        chunk_head(model)
    with pytest.raises(ValueError, match="submodule"):
        chunk_head(model, head=reference.project)
    assert type(model) is Bare
    chunk_head(model, head=model.project, chunk_bytes=CHUNK_BYTES)
    assert_same_step(model, reference, batch_of(), loss_of=lambda loss: loss)


def test_a_class_that_is_patched_after_chunking(monkeypatch):
    class Head(nn.Linear):
        pass

    reference, batch = with_head(Head), batch_of()
    model = chunked_copy(reference)
    monkeypatch.setattr(Head, "forward", lambda self, hidden: 3 * nn.Linear.forward(self, hidden))
    torch.testing.assert_close(step(model, batch), step(reference, batch))


def test_a_head_that_is_never_called_is_reported():
    model = Bare(calls_head=False)
    with pytest.warns(FullLogitsWarning, match="calling its head"):
        chunk_head(model, head=model.project)(*batch_of().values())


def test_a_backward_hook_on_the_head_still_acts():
    reference = tiny()
    reference.lm_head.register_full_backward_pre_hook(lambda module, gradients: (gradients[0] * 2,))
    with pytest.warns(FullLogitsWarning, match="backward hook"):
        assert_same_step(chunked_copy(reference), reference, batch_of(), chunked=False)


def test_a_patched_instance_is_refused_and_left_alone():
    model = tiny()
    model.forward = torch.autocast("cpu")(model.forward)
    with pytest.raises(RuntimeError, match="Call chunk_head first"):
        chunk_head(model)
    assert type(model) is transformers.LlamaForCausalLM


def test_logits_are_right_when_read_and_raise_when_stale():
    reference, batch = tiny("gemma2"), batch_of()
    model = chunked_copy(reference)
    read, unread = model(**batch), model(**batch)
    torch.testing.assert_close(read.logits, reference(**batch).logits)
    unread.loss.backward()
    torch.optim.SGD(model.parameters(), lr=0.1).step()
    with pytest.raises(RuntimeError, match="before the optimizer step"):
        unread.logits.sum()


def test_without_labels_a_loss_on_the_logits_is_chunked_too():
    reference, batch = tiny(), batch_of()
    labels = batch.pop("labels")

    def loss_of(output):
        return F.cross_entropy(output.logits[:, :-1].reshape(-1, CLASSES), labels[:, 1:].reshape(-1))

    assert_same_step(chunked_copy(reference), reference, batch, loss_of=loss_of)
    assert type(chunked_copy(reference)(batch["input_ids"][:, :4]).logits) is torch.Tensor


def test_twice_is_once_and_undo_restores_the_classes():
    reference = tiny()
    model = chunked_copy(reference)
    chunked_class = type(model)
    assert chunk_head(model) is model
    assert type(model) is chunked_class
    assert_same_step(model, reference, batch_of())
    assert list(model.state_dict()) == list(reference.state_dict())
    unchunk_head(model)
    assert [(type(m), set(vars(m))) for m in model.modules()] == [
        (type(m), set(vars(m))) for m in reference.modules()
    ]
    assert_same_step(model, reference, batch_of(), chunked=False)


def test_a_failed_forward_leaves_the_head_callable():
    model, batch = chunked_copy(tiny()), batch_of()
    with pytest.raises(IndexError, match="target holds 5000"):
        model(batch["input_ids"], labels=torch.full_like(batch["labels"], 5000))
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert type(model.lm_head(torch.ones(100, 16))) is torch.Tensor
