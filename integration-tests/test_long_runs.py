"""Many steps of varying lengths, compiled and chunked, beside plain PyTorch. `--thorough` runs 100."""

import gc
import random

import peft
import pytest
import torch
import transformers

from leantrain_compile import compile_model, compile_report, torch_at_least
from leantrain_head import chunk_head
from leantrain_sac import measure_peak
from small_llama import quantised

CLASSES, LONGEST = 1031, 72
# torch 2.4 compiles the whole model, whose graph breaks at the head.
BY_BLOCK = torch_at_least("2.5")
SMALL = {
    "vocab_size": CLASSES,
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "initializer_range": 0.1,
}


def with_adapters(model):
    return peft.get_peft_model(model, peft.LoraConfig(r=4, target_modules=r".*\.(q|v|up|down)_proj"))


def lora_on_a_llama():
    return with_adapters(transformers.LlamaForCausalLM(transformers.LlamaConfig(**SMALL)))


def qlora_on_a_gemma():
    config = transformers.Gemma2Config(
        **SMALL, head_dim=16, final_logit_softcapping=3.0, tie_word_embeddings=True
    )
    model = transformers.Gemma2ForCausalLM(config)
    return with_adapters(quantised(model))


def all_of_a_qwen():
    return transformers.Qwen2ForCausalLM(transformers.Qwen2Config(**SMALL))


def trainer(model):
    optimizer = torch.optim.SGD([p for p in model.train().parameters() if p.requires_grad], 0.1)

    def step(batch):
        loss = model(**batch, use_cache=False).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.item()

    return step


def batch_of(length, padding):
    ids = (torch.arange(length) + torch.randint(8, (2, 1))) % 24  # which can be learnt
    mask = torch.arange(length) < torch.tensor([[length], [length - padding]])
    return {"input_ids": ids, "attention_mask": mask.long(), "labels": ids.where(mask, -100)}


def live_bytes():
    gc.collect()
    tensors = [item for item in gc.get_objects() if type(item) in (torch.Tensor, torch.nn.Parameter)]
    real = [tensor for tensor in tensors if not torch._is_functional_tensor(tensor)]  # tracing leaves some
    return sum(tensor.nbytes for tensor in real if tensor.is_cpu and tensor.layout == torch.strided)


@pytest.mark.repeat(when=lambda make: make is not lora_on_a_llama)
@pytest.mark.parametrize("make", [lora_on_a_llama, qlora_on_a_gemma, all_of_a_qwen])
def test_losses_follow_and_graphs_and_memory_stay_level(make, request):
    thorough, models = request.config.getoption("thorough"), []
    for _ in range(2):
        torch.manual_seed(0)
        models.append(make())
    backend = "inductor" if thorough else "aot_eager"  # which compiles sooner
    # torch 2.4 cannot trace the layers of bitsandbytes, which leaves the norms between them.
    blocks = type(models[0].get_decoder().norm) if make is qlora_on_a_gemma and not BY_BLOCK else None
    model = chunk_head(models[0], chunk_bytes=32 * CLASSES * 4)
    compile_model(model, blocks, backend=backend, strict=True)
    lean, plain, lengths = trainer(model), trainer(models[1]), random.Random(0)
    losses, levels = [], []

    def run(batch):
        peak = measure_peak(lambda: losses.append(lean(batch)), "cpu")
        assert losses[-1] == pytest.approx(plain(batch), abs=1e-3)
        return peak

    for _ in range(5 if thorough else 2):
        for index in range(19 if thorough else 5):
            # An unpadded batch needs a graph of its own, which the short form spares.
            run(batch_of(lengths.randrange(9, LONGEST), index % 4 if thorough else 1 + index))
        levels.append((run(batch_of(LONGEST, 1)), compile_report(model).graphs, live_bytes()))
    assert len({level[:2] for level in levels}) == 1, levels
    assert levels[-1][2] <= levels[0][2]
    assert levels[0][1] <= (4 if BY_BLOCK else 8), str(compile_report(model))
    assert not (BY_BLOCK and compile_report(model).graph_breaks), str(compile_report(model))
    assert losses[-1] < losses[0]
