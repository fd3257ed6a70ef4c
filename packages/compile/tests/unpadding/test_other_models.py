"""Reward models, encoders, models with images, and models that were loaded with flash attention."""

import copy

import pytest
import torch
import transformers
from transformers import AutoModel, AutoModelForMaskedLM, AutoModelForSequenceClassification

from compile_models import SIZES, answers, assert_same_step, causal_lm, distinct_tokens, gemm_flops, ragged
from leantrain_compile import padding_report, unpad_model

pytestmark = pytest.mark.filterwarnings("error:unpad_model left")
SMALL = SIZES | {"num_hidden_layers": 2}
NO_DROPOUT = dict.fromkeys(
    ("hidden_dropout_prob", "attention_probs_dropout_prob", "dropout", "attention_dropout"), 0.0
)
IMAGE = 100


def pair(auto, kind, **options):
    reference = auto.from_config(transformers.AutoConfig.for_model(kind, **SMALL | options)).train()
    return unpad_model(copy.deepcopy(reference)), reference


def without_labels(batch):
    return {name: batch[name] for name in batch if name != "labels"}


@pytest.mark.parametrize("side", ["left", "right"])
def test_a_reward_model_scores_and_trains_on_distinct_tokens(side):
    model, reference = pair(AutoModelForSequenceClassification, "llama", num_labels=1)
    batch = without_labels(answers(side=side))
    assert_same_step(model, reference, batch | {"labels": torch.randn(6)})
    with torch.inference_mode():
        torch.testing.assert_close(model.eval()(**batch).logits, reference(**batch).logits)
    assert padding_report(model).computed == 2 * (distinct_tokens(batch) + (side == "left"))


def test_a_reward_model_that_scores_its_padding_keeps_it():
    model, reference = pair(AutoModelForSequenceClassification, "llama", num_labels=1, pad_token_id=None)
    assert model.config.pad_token_id is None
    for each in (model, reference):
        each.eval().config.pad_token_id = 1
    batch = without_labels(answers())
    with torch.no_grad(), pytest.warns(UserWarning, match="Pad input_ids with the config's pad_token_id"):
        torch.testing.assert_close(model(**batch).logits, reference(**batch).logits)


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("bert", {}),
        ("roberta", {}),
        ("distilbert", {"hidden_dim": 24}),
        ("modernbert", {"local_attention": 4, "cls_token_id": 1, "sep_token_id": 2}),
    ],
)
def test_an_encoder_loses_its_padding_and_shares_nothing(kind, options):
    model, reference = pair(AutoModelForMaskedLM, kind, **NO_DROPOUT, **options)
    batch = answers((20, 2), side="right")
    assert_same_step(model, reference, batch)
    report = padding_report(model)
    assert report.computed == report.real < report.received
    assert gemm_flops(lambda: model(**batch)) < 0.85 * gemm_flops(lambda: reference(**batch))


def test_an_encoder_under_a_pooling_of_ones_own_and_under_a_classifier():
    def gradients(model):
        hidden = model(**batch).last_hidden_state * batch["attention_mask"][..., None]
        return torch.autograd.grad(hidden.sum(1).sin().sum(), list(model.encoder.parameters()))

    batch = without_labels(ragged())
    model, reference = pair(AutoModel, "bert", **NO_DROPOUT)
    torch.testing.assert_close(gradients(model), gradients(reference), rtol=1e-3, atol=1e-4)
    assert padding_report(model).computed == 22

    model, reference = pair(AutoModelForSequenceClassification, "bert")
    with torch.no_grad():
        torch.testing.assert_close(model.eval()(**batch).logits, reference.eval()(**batch).logits)
        assert padding_report(model).computed == 22
        batch = {name: each.flip(1) for name, each in batch.items()}
        with pytest.warns(UserWarning, match="Pad on the right"):  # It scores the first place of each row.
            torch.testing.assert_close(model(**batch).logits, reference(**batch).logits)


def test_flash_attention_need_not_run_when_the_model_is_probed(monkeypatch):
    def flash(module, query, key, value, mask, scaling=None, **_):
        calls.append(mask.shape)
        is_seen = mask.bool()[:, None, None] & torch.ones(2 * mask.shape[1:], dtype=torch.bool).tril()
        out = torch.nn.functional.scaled_dot_product_attention(query, key, value, is_seen, enable_gqa=True)
        return out.transpose(1, 2) * mask[..., None, None], None

    calls = []
    monkeypatch.setitem(transformers.AttentionInterface._global_mapping, "flash_attention_2", flash)
    reference = causal_lm().train()
    reference.config._attn_implementation = "flash_attention_2"
    model, batch = unpad_model(copy.deepcopy(reference)), answers()
    assert not calls
    batch["labels"] = batch["input_ids"].where(batch["input_ids"] > 0, -100)
    assert_same_step(model, reference, batch)
    assert calls == 6 * [(6, 18)]
    assert padding_report(model).computed == distinct_tokens(batch) + 1


def with_images(kind):
    """An image becomes four tokens."""
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    vision = sizes | {"image_size": 4, "patch_size": 2}
    options = {"text_config": SMALL, "vision_config": vision, "image_token_index": IMAGE}
    if kind == "gemma3":
        options |= {"mm_tokens_per_image": 4}
    elif kind == "paligemma":
        options |= {"projection_dim": 16, "hidden_size": 16}
    elif kind == "qwen3_vl":
        rope = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 1, 1]}
        vision = {
            "depth": 2,
            "num_heads": 2,
            "patch_size": 2,
            "temporal_patch_size": 1,
            "out_hidden_size": 16,
            "deepstack_visual_indexes": [0],
            "num_position_embeddings": 16,
            "hidden_size": 16,
            "intermediate_size": 16,
        }
        options = {
            "text_config": SMALL | {"head_dim": 8, "rope_parameters": rope},
            "vision_config": vision,
            "image_token_id": IMAGE,
        }
    model = transformers.AutoModelForImageTextToText.from_config(
        transformers.AutoConfig.for_model(kind, **options)
    )
    for parameter in model.parameters():  # Some projectors start as zeros.
        parameter.data += 0.1 * torch.randn_like(parameter)
    return model.train()


def batch_with_images(kind, images):
    """All rows have the same prompt of 12 tokens, with an image in it."""
    batch = answers((12,), len(images))
    ids = batch["input_ids"].clamp_(max=IMAGE - 1)
    ids[:, 2:6] = IMAGE
    pictures = torch.randn(2, 16, 12) if kind == "qwen3_vl" else torch.randn(2, 3, 4, 4)
    batch["pixel_values"] = pictures[images]
    if kind == "qwen3_vl":
        batch["pixel_values"] = batch["pixel_values"].flatten(0, 1)
        batch |= {
            "image_grid_thw": torch.tensor([[1, 4, 4]] * len(images)),
            "mm_token_type_ids": (ids == IMAGE).long(),
        }
    elif kind != "llava":
        batch["token_type_ids"] = (
            ids == IMAGE if kind == "gemma3" else torch.ones_like(ids).cumsum(1) > 12
        ).long()
    return batch


@pytest.mark.parametrize("kind", ["llava", "gemma3", "paligemma", "qwen3_vl"])
def test_rows_share_a_prompt_only_if_their_images_are_equal(kind):
    reference = with_images(kind)
    model = unpad_model(copy.deepcopy(reference))
    assert_same_step(model, reference, batch_with_images(kind, [0, 1, 0, 1]))
    report = padding_report(model)
    assert report.computed == report.real - 2 * 12


def test_images_are_told_apart_even_if_the_projector_makes_zeros_of_all():
    reference = with_images("llava")
    for parameter in reference.model.multi_modal_projector.linear_2.parameters():
        parameter.data.zero_()
    assert_same_step(unpad_model(copy.deepcopy(reference)), reference, batch_with_images("llava", [0, 1, 0]))


def test_a_prompt_that_attends_in_both_directions_is_shared_only_as_a_whole():
    reference, batch = with_images("paligemma"), batch_with_images("paligemma", [0, 0, 0])
    batch["input_ids"][0, 11] = 2
    model = unpad_model(copy.deepcopy(reference))
    assert_same_step(model, reference, batch)
    report = padding_report(model)
    assert report.computed == report.real - 12


def test_a_mask_that_the_model_widens_by_itself_ends_the_sharing():
    class Model(transformers.LlamaModel):
        def forward(self, input_ids, attention_mask, token_type_ids=None, **options):
            is_seen = (
                torch.ones(2 * input_ids.shape[1:], dtype=torch.bool).tril() & attention_mask.bool()[:, None]
            )
            if token_type_ids is not None:
                is_seen |= token_type_ids.bool()[:, None]
            return super().forward(input_ids, is_seen[:, None], **options)

    reference, batch = causal_lm().train(), answers((12,), 3)
    reference.model.__class__ = Model
    model = unpad_model(copy.deepcopy(reference))
    assert_same_step(model, reference, batch)
    assert padding_report(model).computed == distinct_tokens(batch)
    assert_same_step(
        model, reference, batch | {"token_type_ids": (torch.arange(18) < 14).long().expand(3, -1)}
    )
    assert "mask" in str(padding_report(model))


def test_weak_mixing_shows_in_16_bits_too():
    def fresh(kind, **options):
        config = transformers.AutoConfig.for_model(
            kind, **SMALL | {"initializer_range": 0.02, "hidden_size": 32} | options
        )
        return AutoModelForMaskedLM.from_config(config).bfloat16().train()

    model = unpad_model(fresh("deberta-v2", **NO_DROPOUT))
    model(**answers(side="right"))
    assert padding_report(model).computed >= padding_report(model).real
    with pytest.raises(ValueError, match="padding reaches real tokens"):
        unpad_model(fresh("convbert", embedding_size=32))


def test_a_head_whose_own_loss_reads_padding_keeps_it():
    model, reference = pair(transformers.AutoModelForQuestionAnswering, "bert", **NO_DROPOUT)
    batch = without_labels(ragged()) | dict.fromkeys(
        ("start_positions", "end_positions"), torch.tensor([1, 0, 3])
    )
    with pytest.warns(UserWarning, match="start_positions"):
        assert_same_step(model, reference, batch)


@pytest.mark.parametrize(("kind", "reason"), [("bert", "Pass labels"), ("llama", "use_cache=False")])
def test_scoring_without_labels_is_counted_and_says_why_it_is_padded(kind, reason):
    model, _ = pair(AutoModel, kind)
    with torch.no_grad(), pytest.warns(UserWarning, match=reason):
        model.eval()(**without_labels(ragged()))
    assert padding_report(model).padded.total() == 1
