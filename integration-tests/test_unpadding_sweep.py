"""unpad_model over every causal LM of transformers and every method of PEFT: as padded, or refused at once.

Without `--thorough`, a few of each stand for the rest.
"""

import contextlib
import copy
import functools
import gc
import zlib

import peft
import pytest
import torch
import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from architectures import build
from head_reference import gemm_flops
from leantrain_compile import unpad_model

pytestmark = pytest.mark.filterwarnings("ignore")
RIGHT = (torch.arange(48) < torch.tensor([[48], [9], [22]])).long()
MASKS = {"right": RIGHT, "left": RIGHT.flip(1), "holes": RIGHT | (torch.arange(48) // 5 == 8)}

LAYERS = {"target_modules": ["q_proj", "up_proj"]}
PROMPT = {"num_virtual_tokens": 4, "task_type": "CAUSAL_LM"}
OPTIONS = {
    "ADALORA": LAYERS | {"total_step": 10},
    "ADAPTION_PROMPT": {"adapter_len": 3, "adapter_layers": 1},
    "C3A": LAYERS | {"block_size": 16},
    "FOURIERFT": LAYERS | {"n_frequency": 50},
    "IA3": LAYERS | {"feedforward_modules": ["up_proj"]},
    "LN_TUNING": {"target_modules": ["input_layernorm", "norm"]},
    "OFT": LAYERS | {"oft_block_size": 8},
    "ROAD": LAYERS | {"group_size": 16},
    "TRAINABLE_TOKENS": {"token_indices": list(range(3, 250))},
    "VBLORA": LAYERS | {"vector_length": 16},
    "WAVEFT": LAYERS | {"n_frequency": 50},
}
METHODS = {name.value: (name, OPTIONS.get(name.value)) for name in peft.PEFT_TYPE_TO_CONFIG_MAPPING}
del METHODS["PVERA"]  # It draws noise, which like dropout differs in rows of other shapes.
METHODS["DoRA"] = peft.PeftType.LORA, LAYERS | {"use_dora": True}
METHODS["activated LoRA"] = (
    peft.PeftType.LORA,
    LAYERS | {"alora_invocation_tokens": [7], "task_type": "CAUSAL_LM"},
)


def without_dropout(model):
    """Rows of other shapes draw other masks."""
    for owner in [*model.modules(), model.config, model.config.get_text_config()]:
        for name, value in vars(owner).items():
            if isinstance(value, float) and (name == "p" or any(word in name for word in ("drop", "jitter"))):
                vars(owner)[name] = 0.0
    return model


def batch_with(mask, shared=0):
    """The first token after padding has a label too, as trainers' collators leave it."""
    ids = torch.randint(3, 250, mask.shape, generator=torch.Generator().manual_seed(0))
    ids[:, 5] = 7
    ids[1:, :shared] = ids[0, :shared]
    labels = ids.masked_fill(mask == 0, -100)
    return {"input_ids": ids, "attention_mask": mask, "labels": labels, "use_cache": False}


def outcome(model, batch, *, trains=True, embeds=False, noise=False):
    """Returns the loss, the logits of real tokens, and the gradients."""
    model.train(trains).zero_grad()
    torch.manual_seed(0)
    batch, embedding = copy.deepcopy(batch), model.get_input_embeddings()
    embedding.neftune_noise_alpha = 5
    hook = transformers.integrations.neftune.neftune_post_forward_hook
    with (
        embedding.register_forward_hook(hook) if noise else contextlib.nullcontext(),
        torch.set_grad_enabled(trains),
    ):
        if embeds:
            batch["inputs_embeds"] = embedding(batch.pop("input_ids"))
        output = model(**batch)
        is_real = batch["attention_mask"][:, -output.logits.shape[1] :].bool()
        logits = output.logits[:, -is_real.shape[1] :][is_real]
        loss = output.loss if "labels" in batch else logits.square().mean()
    if trains:
        loss.backward()
    return [
        loss.detach(),
        logits.detach(),
        *(each.grad for each in model.parameters() if each.grad is not None),
    ]


def assert_equal_to_padded(model, reference, batch, name, **options):
    try:
        expected = outcome(reference, batch, **options)
    except Exception:
        return  # The stock model does not take such a batch.
    actual = outcome(model, batch, **options)
    assert [each.shape for each in actual] == [each.shape for each in expected], name
    floor = 1e-5 * max([each.norm() for each in expected[2:]], default=0)
    for index, (got, wanted) in enumerate(zip(actual, expected, strict=True)):
        assert (got - wanted).norm() <= 1e-3 * wanted.norm() + floor or wanted.isnan().any(), (name, index)


def assert_saves_work(model, reference):
    ours, stock = (gemm_flops(functools.partial(outcome, m, batch_with(RIGHT))) for m in (model, reference))
    assert ours < stock


def adapted(model, method):
    kind, options = METHODS[method]
    config = peft.PEFT_TYPE_TO_CONFIG_MAPPING[kind]
    is_a_prompt = issubclass(config, peft.PromptLearningConfig)
    torch.manual_seed(0)
    model = peft.get_peft_model(model, config(**options or (PROMPT if is_a_prompt else LAYERS)))
    for parameter in model.parameters():  # Most adapters start without an effect.
        if parameter.requires_grad:
            parameter.data += 0.05 * torch.randn_like(parameter)
    return without_dropout(model)


@pytest.mark.parametrize("kind", sorted(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES))
@pytest.mark.repeat(when=lambda kind: kind not in ("gpt_oss", "lfm2", "bloom"))
def test_an_architecture(kind):
    try:
        reference = without_dropout(build(kind)[0])
    except Exception:
        pytest.skip("it cannot be built small")
    try:
        model = unpad_model(without_dropout(build(kind)[0]))
    except ValueError as refusal:
        pytest.skip(str(refusal).partition(": ")[2][:80])
    for side, mask in MASKS.items():
        batch = batch_with(mask)
        unlabelled = {name: batch[name] for name in batch if name != "labels"}
        cases = {
            "training": (batch, {}),
            "shared prefixes": (batch_with(mask, shared=20 if side == "right" else 42), {}),
            "evaluation": (batch, {"trains": False}),
            "a loss of one's own": (unlabelled, {}),
            "logits_to_keep": (unlabelled | {"logits_to_keep": 30}, {}),
            "a cache": (batch | {"use_cache": True}, {}),
            "the default cache": (batch | {"use_cache": None}, {}),
            "inputs_embeds": (batch, {"embeds": True}),
            "NEFTune": (batch, {"noise": True}),
        }
        if hasattr(reference.config, "output_router_logits"):
            cases["an auxiliary loss"] = batch | {"output_router_logits": True}, {}
        for name, (given, options) in cases.items():
            assert_equal_to_padded(model, reference, given, (side, name), **options)
    assert_equal_to_padded(model, reference, batch_with(MASKS["left"][[1, 1, 2, 2]], shared=44), "as in GRPO")
    # FlopCounterMode fails on Reformer, and GIT's own loss without an image.
    if kind not in ("reformer", "git"):
        assert_saves_work(model, reference)

    method = sorted(METHODS)[zlib.crc32(kind.encode()) % len(METHODS)]
    try:
        reference = adapted(reference, method)
    except Exception:
        return  # The method does not suit this architecture.
    model = adapted(model, method)
    for side, mask in MASKS.items():
        assert_equal_to_padded(model, reference, batch_with(mask, shared=20), (side, method))


@pytest.mark.parametrize("comes_first", [False, True])
@pytest.mark.parametrize("kind", ["llama", "gpt_oss"])
@pytest.mark.parametrize("method", sorted(METHODS))
@pytest.mark.repeat(
    when=lambda method, kind, comes_first: (
        comes_first or kind != "llama" or method not in ("DoRA", "OSF", "PROMPT_TUNING")
    )
)
def test_a_method_of_peft(method, kind, comes_first):
    plain = build(kind)[0]
    try:
        reference = adapted(copy.deepcopy(plain), method)
        outcome(reference, batch_with(RIGHT))
    except Exception as error:
        pytest.skip(f"it does not run here: {error!r:.60}")
    try:
        model = unpad_model(adapted(plain, method)) if comes_first else adapted(unpad_model(plain), method)
    except ValueError as refusal:
        pytest.skip(str(refusal).partition(": ")[2][:80])
    outcome(model, batch_with(RIGHT))
    gc.collect()  # Nothing that is left of a trace may harm the model as it goes.
    for side, mask in MASKS.items():
        for trains in (True, False):
            assert_equal_to_padded(model, reference, batch_with(mask, shared=20), side, trains=trains)
    if method in ("LORA", "DoRA", "IA3", "PROMPT_TUNING"):
        assert_saves_work(model, reference)
