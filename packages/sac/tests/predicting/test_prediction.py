"""Predictions on the meta device, beside real steps."""

import contextlib

import peft
import pytest
import torch
import transformers

from leantrain_sac import BudgetError, Plan, Policy, apply_policy, measure_peak, plan, predict_peak
from leantrain_sac._common.blocks import repeated_blocks
from limited_runs import HERE

SMALL = {"hidden_size": 64, "intermediate_size": 192, "num_hidden_layers": 2, "num_attention_heads": 4}
TEXT = SMALL | {"vocab_size": 100, "num_key_value_heads": 2, "use_cache": False}


def llama(**options):
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(**TEXT | options))


def lora(model=None):
    return peft.get_peft_model(
        model or llama(), peft.LoraConfig(target_modules="all-linear", lora_dropout=0.1)
    )


def mixture(implementation):
    options = {"num_local_experts": 4, "output_router_logits": True, "experts_implementation": implementation}
    return transformers.MixtralForCausalLM(transformers.MixtralConfig(**TEXT, **options))


MODELS = {
    "lora": lora,
    "tied": lambda: llama(tie_word_embeddings=True, vocab_size=5000),
    "bert": lambda: transformers.BertForMaskedLM(transformers.BertConfig(vocab_size=100, **SMALL)),
    "grouped experts": lambda: mixture("grouped_mm"),
    "eager experts": lambda: mixture("eager"),
    "vit": lambda: transformers.ViTForImageClassification(
        transformers.ViTConfig(**SMALL, image_size=32, patch_size=4)
    ),
    "resnet": lambda: transformers.ResNetForImageClassification(
        transformers.ResNetConfig(embedding_size=16, hidden_sizes=[32, 64], depths=[2, 2])
    ),
}


def built(make, device, shape=(4, 128), autocast=False):
    """A model with its blocks, and its step."""
    with torch.device("meta") if device == "meta" else contextlib.nullcontext():
        model = make().train()
    model.to(device)
    if model.config.model_type in ("vit", "resnet"):
        images = torch.randn(16, 3, 32, 32, device=device)
        batch = {"pixel_values": images, "labels": torch.zeros(16, dtype=torch.int64, device=device)}
    else:
        ids = torch.randint(100, shape, device=device)
        batch = {"input_ids": ids, "attention_mask": torch.ones_like(ids), "labels": ids}

    def step():
        with torch.autocast(HERE.type, torch.bfloat16, enabled=autocast):
            loss = model(**batch).loss
        loss.backward()
        model.zero_grad()

    return model, repeated_blocks(model), step


@pytest.mark.any_device
@pytest.mark.repeat(when=lambda name, autocast: autocast != (name == "lora") or name in ("tied", "resnet"))
@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("name", MODELS)
def test_the_peak_is_that_of_a_real_step(name, autocast):
    if name == "resnet" and autocast and HERE.type == "cpu":
        pytest.skip("the buffers of a 16-bit convolution depend on the processor")
    model, blocks, step = built(MODELS[name], "meta", autocast=autocast)
    _, real_blocks, real_step = built(MODELS[name], HERE, autocast=autocast)
    assert predict_peak(model, step) == pytest.approx(measure_peak(real_step), rel=0.1)
    apply_policy([*blocks, *real_blocks], Policy())
    assert predict_peak(model, step) == pytest.approx(measure_peak(real_step), rel=0.1)


@pytest.mark.any_device
def test_a_predicted_plan_holds_for_the_real_model(tmp_path):
    model, blocks, step = built(llama, "meta", (1, 512))
    _, real_blocks, real_step = built(llama, HERE, (1, 512))
    with pytest.raises(BudgetError) as error:
        plan(model, blocks, step, 1000)
    assert error.value.smallest < predict_peak(model, step) / 2
    found = plan(model, blocks, step, error.value.smallest)
    assert (found.measured_peak, found.predicted_peak) == (None, error.value.smallest)
    assert str(found).startswith(f"This is a prediction for {HERE.type}")
    found.save(tmp_path / "plan.json")
    Plan.load(tmp_path / "plan.json").apply(real_blocks)
    real_step()  # The first step examines the tiled parts.
    assert found.predicted_peak == pytest.approx(measure_peak(real_step), rel=0.1)


@pytest.mark.repeat
def test_groups_of_rows_are_predicted_too():
    model, blocks, step = built(llama, "meta", (32, 64))
    _, real_blocks, real_step = built(llama, HERE, (32, 64))
    found = plan(model, blocks, step, predict_peak(model, step) // 6)
    assert found.row_groups
    found.apply(real_blocks)
    assert found.predicted_peak == pytest.approx(measure_peak(real_step), rel=0.1)


def test_a_gpu_is_predicted_for_without_one():
    def step():
        with torch.autocast("cuda", torch.bfloat16):
            loss = model(ids, labels=ids).loss
        loss.backward()
        model.zero_grad()

    with torch.device("meta"):
        model = llama(hidden_size=2**12, num_hidden_layers=6, attention_dropout=0.1)
        ids = torch.empty(1, 2**17, dtype=torch.int64)
    hidden = ids.numel() * 2**12 * 4
    # A CPU has no fused attention with dropout, and keeps the scores.
    assert predict_peak(model, step, "cpu") > 5 * (plain := predict_peak(model, step, "cuda")) > 100 * hidden
    apply_policy(model.model.layers, Policy())
    recomputed = predict_peak(model, step, "cuda")
    apply_policy(model.model.layers, Policy(offload=True))
    assert 2 * hidden < recomputed - predict_peak(model, step, "cuda") < recomputed < plain / 2
    assert not torch.is_autocast_enabled("cpu")


def test_four_bit_weights_count_as_such_and_stay_as_they_were():
    bitsandbytes = pytest.importorskip("bitsandbytes")

    def make():
        model = llama(num_hidden_layers=1, intermediate_size=4096)
        mlp = model.model.layers[0].mlp
        for name in ("gate_proj", "up_proj", "down_proj"):
            plain = getattr(mlp, name)
            layer = bitsandbytes.nn.Linear4bit(
                *plain.weight.shape[::-1], False, torch.float32, quant_type="nf4"
            )
            setattr(mlp, name, layer)
        model.is_loaded_in_4bit = True
        return lora(model)

    model, blocks, step = built(make, "meta", (1, 8))
    weights = list(model.parameters())
    found = plan(model, blocks, step, "1GiB", device="cpu")
    assert all(a is b for a, b in zip(model.parameters(), weights, strict=True))
    real = built(make, "cpu", (1, 8))[0]
    assert found.weight_bytes == pytest.approx(sum(each.nbytes for each in real.parameters()), rel=0.05)
    assert found.weight_bytes < sum(each.nbytes for each in weights) / 3
    assert found.predicted_peak > 4096 * 64 * 4  # Each product unpacks its weight.


def test_values_that_follow_from_real_tensors_are_computed():
    def step():
        model(torch.ones(4, device="meta")).sum().backward()
        lengths = torch.tensor([3, 5]).to("meta")
        mask = torch.arange(6, device="meta") < lengths[:, None]
        mask[0, 0] = False
        read.extend(
            [mask.sum().item(), model(torch.ones(2, 6, 4, device="meta"))[mask].shape, mask[0].tolist()]
        )

    model, read = torch.nn.Linear(4, 4, device="meta"), []
    predict_peak(model, step)
    assert model.weight.grad is None
    assert read == [7, (7, 4), [False, True, True, False, False, False]]


def test_a_model_that_is_not_wholly_on_the_meta_device_is_refused():
    model, blocks, step = built(llama, "cpu")
    with pytest.raises(ValueError, match="measure_peak measures a real one"):
        predict_peak(model, step)
    with pytest.raises(ValueError, match="device is for a model on the meta device"):
        plan(model, blocks, step, "1GiB", device="cuda")
    blocks[0].to("meta")
    with pytest.raises(ValueError, match=r"Only a part.*embed_tokens"):
        plan(model, blocks, step, "1GiB")
