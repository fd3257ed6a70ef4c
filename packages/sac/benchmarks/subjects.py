"""The models that the benchmark plans for, with random weights. They are larger on a GPU."""

from collections.abc import Callable
from typing import NamedTuple

import torch
import transformers
from torch import nn

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
ON_GPU = DEVICE.type == "cuda"
WIDTH, BATCH, LENGTH = (2048, 8, 2048) if ON_GPU else (256, 4, 256)
CLASSES = 1024
TRANSFORMER = {"hidden_size": WIDTH, "num_attention_heads": WIDTH // 64}


class Subject(NamedTuple):
    model: nn.Module
    blocks: list[nn.Module]
    step: Callable[[], None]


def _subject(model: nn.Module, blocks: list[nn.Module], **batch: torch.Tensor) -> Subject:
    dtype = torch.bfloat16 if ON_GPU else torch.float32
    model.to(dtype).train()
    batch = {name: value.to(dtype) if value.is_floating_point() else value for name, value in batch.items()}
    return Subject(model, list(blocks), lambda: model(**batch).loss.backward())


def _language_model(kind: str, path: str, layers: int, **options: object) -> Subject:
    sizes = {"vocab_size": CLASSES, "num_hidden_layers": layers, "max_position_embeddings": LENGTH}
    config = transformers.AutoConfig.for_model(kind, use_cache=False, **sizes, **TRANSFORMER, **options)
    model, ids = (
        transformers.AutoModelForCausalLM.from_config(config),
        torch.randint(CLASSES, (BATCH, LENGTH)),
    )
    return _subject(model, model.get_submodule(path), input_ids=ids, labels=ids)


def _classifier(model: nn.Module, block_name: str, images: int, size: int) -> Subject:
    blocks = [module for module in model.modules() if type(module).__name__ == block_name]
    return _subject(
        model, blocks, pixel_values=torch.randn(images, 3, size, size), labels=torch.randint(2, (images,))
    )


def llama(layers: int = 12) -> Subject:
    return _language_model("llama", "model.layers", layers, intermediate_size=WIDTH * 11 // 4)


def gpt2() -> Subject:
    return _language_model("gpt2", "transformer.h", 8, bos_token_id=0, eos_token_id=0)


def mixture() -> Subject:
    experts = {"num_local_experts": 4, "intermediate_size": 2 * WIDTH, "num_key_value_heads": WIDTH // 64}
    return _language_model("mixtral", "model.layers", 6, **experts)


def vit() -> Subject:
    config = transformers.ViTConfig(num_hidden_layers=8, intermediate_size=4 * WIDTH, **TRANSFORMER)
    return _classifier(transformers.ViTForImageClassification(config), "ViTLayer", 64 if ON_GPU else 6, 224)


def resnet() -> Subject:
    widths = [256, 512, 1024, 2048] if ON_GPU else [64, 128, 256, 512]
    config = transformers.ResNetConfig(embedding_size=widths[0] // 4, hidden_sizes=widths)
    model = transformers.ResNetForImageClassification(config)
    return _classifier(model, "ResNetBottleNeckLayer", *((256, 224) if ON_GPU else (16, 128)))


SUBJECTS = {make.__name__: make for make in (llama, gpt2, mixture, vit, resnet)}
