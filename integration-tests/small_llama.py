"""A small real model with a batch, and the comparison of its gradients."""

import pytest
import tokenizers
import torch
import transformers

CLASSES = 1031


def llama(layers=2):
    config = transformers.LlamaConfig(
        vocab_size=CLASSES, hidden_size=16, intermediate_size=24, num_hidden_layers=layers,
        num_attention_heads=4, num_key_value_heads=2, initializer_range=0.2,
    )  # fmt: skip
    return transformers.LlamaForCausalLM(config)


def tokenizer_of(classes):
    core = tokenizers.Tokenizer(tokenizers.models.WordLevel({str(i): i for i in range(classes)}, "0"))
    return transformers.PreTrainedTokenizerFast(tokenizer_object=core, eos_token="2", pad_token="1")


def batch_of(length):
    ids = torch.randint(CLASSES, (2, length))
    return {"input_ids": ids, "labels": ids}


def assert_same_gradients(loss, model, expected, reference):
    torch.testing.assert_close(
        (loss, torch.autograd.grad(loss, list(model.parameters()))),
        (expected, torch.autograd.grad(expected, list(reference.parameters()))),
        rtol=1e-3,
        atol=1e-4,
    )


def quantised(model):
    bitsandbytes = pytest.importorskip("bitsandbytes")
    # Older releases of transformers refuse to quantize on a CPU.
    for path, layer in list(model.model.named_modules()):
        if type(layer) is torch.nn.Linear:
            small = bitsandbytes.nn.Linear4bit(
                *layer.weight.shape[::-1], False, torch.float32, quant_type="nf4"
            )
            small.load_state_dict(layer.state_dict())
            parent, _, name = path.rpartition(".")
            setattr(model.model.get_submodule(parent), name, small.to("cpu"))
            assert small.weight.dtype == torch.uint8
    model.is_loaded_in_4bit = True
    return model
