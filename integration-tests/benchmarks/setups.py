"""Ways to train a Llama: ours, and the peers'. A *setup* builds a model and returns it with its loss.

transformers and peft are imported late, because Unsloth has to come before them.
"""

import contextlib
import functools
import gc
import os
import tempfile
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch._functorch import config as functorch_config
from torch.utils.checkpoint import checkpoint

from leantrain_compile import compile_model, find_blocks
from leantrain_head import chunk_head
from leantrain_sac import limit_memory

ON_GPU = torch.cuda.is_available()
# The hardware report rehearses on the simulated device.
DEVICE = torch.device("cuda" if ON_GPU else "sim" if hasattr(torch, "sim") else "cpu")
ON_CPU = DEVICE.type == "cpu"


class Llama(NamedTuple):
    layers: int
    width: int
    inner: int
    heads: int
    classes: int = 128256
    tied: bool = False
    rank: int = 0  # of LoRA on the blocks' linear layers; with 0, all weights are trained

    def build(self) -> nn.Module:
        """With random weights: in fp32 on a CPU, and else in bf16."""
        model = self.without_adapters()
        return with_lora(model, self.rank) if self.rank else model

    def without_adapters(self) -> nn.Module:
        import transformers

        config = transformers.LlamaConfig(
            vocab_size=self.classes, hidden_size=self.width, intermediate_size=self.inner,
            num_hidden_layers=self.layers, num_attention_heads=self.heads,
            num_key_value_heads=self.heads // 4, tie_word_embeddings=self.tied,
        )  # fmt: skip
        torch.manual_seed(0)
        with DEVICE:
            dtype = torch.float32 if ON_CPU else torch.bfloat16
            return transformers.AutoModelForCausalLM.from_config(config, dtype=dtype).train()

    def flops_a_token(self, length: int) -> int:
        """Those that training needs: without recomputation, and with the causal half of attention."""
        weights = (
            self.layers * self.width * (5 * self.width // 2 + 3 * self.inner) + self.width * self.classes
        )
        return (4 if self.rank else 6) * weights + 6 * self.layers * self.width * length


LLAMA_1B = Llama(16, 2048, 8192, 32, tied=True)
LLAMA_8B = Llama(32, 4096, 14336, 32, rank=16)


class Trainee(NamedTuple):
    model: nn.Module
    loss: Callable[[Tensor], Tensor]  # of token ids
    context: Callable[[], contextlib.AbstractContextManager] = contextlib.nullcontext


def with_lora(model: nn.Module, rank: int) -> nn.Module:
    import peft

    config = peft.LoraConfig(r=rank, lora_alpha=2 * rank, target_modules="all-linear")
    return seed_adapters(peft.get_peft_model(model, config))


def seed_adapters(model: nn.Module) -> nn.Module:
    """Draw them alike for every library. With B at zero, half of the gradients would be zero too."""
    torch.manual_seed(0)
    for name, parameter in sorted(model.named_parameters(), key=lambda named: named[0]):
        if "lora_" in name:
            nn.init.normal_(parameter, std=0.002 if "lora_B" in name else 0.02)
    return model.train()


def as_it_is(model: nn.Module) -> Trainee:
    return Trainee(model, lambda ids: model(input_ids=ids, labels=ids, use_cache=False).loss)


def checkpointed(model: nn.Module) -> Trainee:
    # Older releases of transformers have only the second name.
    enable = getattr(model, "activation_checkpointing_enable", model.gradient_checkpointing_enable)
    enable({"use_reentrant": False})
    return as_it_is(model)


def by_hand(
    model: nn.Module, *, chunked: bool, recompute: bool = False, ratio: float = 1.0, backend: str = "inductor"
) -> Trainee:
    """Compile each layer. The loss is compiled too, or is torch's chunked one in chunks that suit it."""

    def forward(layer: nn.Module, *args: object, **kwargs: object) -> object:
        if recompute:
            return checkpoint(type(layer).forward, layer, *args, use_reentrant=False, **kwargs)
        return type(layer).forward(layer, *args, **kwargs)

    def whole_loss(hidden: Tensor, weight: Tensor, target: Tensor) -> Tensor:
        return F.cross_entropy((hidden @ weight.T).float(), target)

    forward.__code__ = forward.__code__.replace(co_name=f"forward_{id(model)}")  # Dynamo keeps graphs by code
    compiled, decoder = torch.compile(forward, dynamic=False, backend=backend), model.get_decoder()
    for layer in decoder.layers:
        layer.forward = functools.partial(compiled, layer)
    rows = 2048 if ON_GPU else 256
    if chunked and hasattr(F, "linear_cross_entropy"):
        options = torch.nn.LinearCrossEntropyOptions(batch_chunk_size=rows, chunking_method=None)
        head = functools.partial(F.linear_cross_entropy, options=options)
    else:
        head = torch.compile(whole_loss, dynamic=False, backend=backend)
        head = functools.partial(in_checkpointed_chunks, head, rows) if chunked else head

    def loss(ids: Tensor) -> Tensor:
        hidden = decoder.embed_tokens(ids)
        hidden = decoder(inputs_embeds=hidden.requires_grad_(), use_cache=False).last_hidden_state
        return head(hidden[:, :-1].flatten(0, 1), model.lm_head.weight, ids[:, 1:].flatten())

    @contextlib.contextmanager
    def context() -> Iterator[None]:
        # Without the second, a checkpoint around a transformers layer runs eagerly.
        dynamo = torch._dynamo.config.patch(skip_fwd_side_effects_in_bwd_under_checkpoint=True)
        with functorch_config.patch(activation_memory_budget=ratio), dynamo:
            yield

    return Trainee(model, loss, context)


def in_checkpointed_chunks(
    mean_loss: Callable[..., Tensor], rows: int, hidden: Tensor, weight: Tensor, target: Tensor
) -> Tensor:
    """How one chunks a loss by hand before torch 2.13."""
    chunks = zip(hidden.split(rows), target.split(rows), strict=True)
    return sum(len(t) * checkpoint(mean_loss, h, weight, t, use_reentrant=False) for h, t in chunks) / len(
        target
    )


def with_liger(llama: Llama) -> nn.Module:
    """This patches transformers for the rest of the process."""
    from liger_kernel.transformers import apply_liger_kernel_to_llama

    apply_liger_kernel_to_llama()
    return llama.build()


def with_unsloth(llama: Llama, length: int) -> nn.Module:
    """This patches transformers too, and loads only from a folder. Its checkpointing is on, as by default."""
    with tempfile.TemporaryDirectory() as folder:
        os.environ.update(UNSLOTH_DISABLE_STATISTICS="1", UNSLOTH_COMPILE_LOCATION=tempfile.mkdtemp())
        from unsloth import FastLanguageModel  # isort: skip
        import tokenizers
        import transformers

        words = tokenizers.models.WordLevel({str(i): i for i in range(llama.classes)}, "0")
        transformers.PreTrainedTokenizerFast(
            tokenizer_object=tokenizers.Tokenizer(words), bos_token="1", eos_token="2", pad_token="3"
        ).save_pretrained(folder)
        plain = llama.without_adapters()
        plain.config.max_position_embeddings = length
        plain.save_pretrained(folder)
        del plain
        gc.collect()
        torch.cuda.empty_cache()
        model, _ = FastLanguageModel.from_pretrained(
            folder, length, torch.bfloat16, load_in_4bit=False, full_finetuning=not llama.rank
        )
        if llama.rank:
            model = FastLanguageModel.get_peft_model(model, llama.rank, lora_alpha=2 * llama.rank)
        return seed_adapters(model)


def lean(model: nn.Module, budget: int | str, backend: str, **head_options: int) -> Trainee:
    compile_model(chunk_head(model, **head_options), backend=backend, whole_model=False, strict=True)
    return as_it_is(limit_memory(model, find_blocks(model), budget))
