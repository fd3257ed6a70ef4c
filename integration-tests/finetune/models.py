"""Load a model with its adapters, give it leantrain's transforms, and save it."""

import contextlib
import shutil
import sys
import tempfile
import warnings
from collections import Counter
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import huggingface_hub
import safetensors
import torch
import transformers
from torch.nn import Module

import output
from options import RANK, RANKS, Options, notify


def prepare_model(options: Options, longest: int) -> Module:
    """The order matters: adapters, the chunked head, sharding, and then what probes or watches the model."""
    config = load(transformers.AutoConfig, options.model)
    settings = config.get_text_config()
    is_rotary = hasattr(settings, "rope_parameters") or hasattr(settings, "rope_theta")
    if not is_rotary and longest > (most := getattr(settings, "max_position_embeddings", None) or longest):
        sys.exit(f"This model has {most} positions, and an example {longest} tokens. Lower --max-length.")
    options.in_rows = True
    if options.stock:
        return _plain_model(options)

    from leantrain_compile import fuse_lora, unpad_model
    from leantrain_sac import limit_memory

    model = _sharded_model(config, options) if RANKS > 1 else _chunked(_plain_model(options), options)
    if options.lora:
        with contextlib.suppress(ValueError):  # The adapters may be on embeddings or experts alone.
            fuse_lora(model)
    if not options.pad:
        try:
            unpad_model(model)
        except ValueError as error:
            options.pad = True
            notify(f"{error} So its padding is computed too.")
    options.in_rows = options.pad or not _keeps_examples_apart(model, options)
    if options.memory_budget != "off":
        limit_memory(model, blocks_of(model), options.memory_budget)
    return model


def empty_model(config: transformers.PretrainedConfig, options: Options) -> Module:
    """Build the model that a run would train, on the meta device."""
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=_dtype(options))
    if options.qlora:
        from transformers.integrations import replace_with_bnb_linear

        head = [name for name, module in model.named_modules() if module is model.get_output_embeddings()]
        replace_with_bnb_linear(model, head, quantization_config=_four_bits(options)["quantization_config"])
        model.is_loaded_in_4bit = True
    with torch.device("meta"):
        return _chunked(_with_adapters(model, options), options)


def _keeps_examples_apart(model: Module, options: Options) -> bool:
    """Tell whether batches may lie end to end, which also spares the padded embeddings and masks."""
    positions = torch.tensor([[0, 1, 0, 1]], device=options.device)
    with warnings.catch_warnings(record=True) as caught, torch.no_grad():
        warnings.simplefilter("always")
        model(input_ids=positions, position_ids=positions, use_cache=False)
    for module in model.modules():
        if hasattr(module, "reshard"):  # FSDP2's root stays gathered for a backward
            module.reshard()
    return not any("unpad_model left" in str(each.message) for each in caught)


def blocks_of(model: Module) -> list[Module]:
    """Return the layers themselves, and not FSDP1's wrappers around them."""
    from torch.distributed.fsdp import FullyShardedDataParallel

    from leantrain_compile import find_blocks

    return [
        each.module if isinstance(each, FullyShardedDataParallel) else each for each in find_blocks(model)
    ]


def _chunked(model: Module, options: Options) -> Module:
    from leantrain_head import chunk_head

    # The head's chunk varies with the labels, so under a small budget it has to be a small part.
    budget = options.memory_budget
    usual = 48 * 2**20 if options.device.type == "cpu" else 2**30
    chunk_bytes = min(usual, 1 + budget // 16) if isinstance(budget, int) else None
    try:
        return model if options.no_chunk else chunk_head(model, chunk_bytes=chunk_bytes)
    except ValueError as error:
        sys.exit(f"{error}\nThis recipe also runs on the full logits: pass --no-chunk.")


def _sharded_model(config: transformers.PretrainedConfig, options: Options) -> Module:
    """Each rank reads one block at a time, and keeps its shard of it."""
    from leantrain_compile import find_blocks
    from leantrain_fsdp import shard

    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=_dtype(options))
    # Memory that is never touched costs nothing. Beside it, adapters start as they do in one process.
    for weight in model.parameters():
        torch.utils.swap_tensors(weight, torch.nn.Parameter(torch.empty_like(weight, device="cpu")))
    model = _chunked(_with_adapters(model, options), options)
    folder = options.model
    try:
        if not Path(folder).is_dir():
            folder = huggingface_hub.snapshot_download(folder, allow_patterns="model*.safetensors*")
        return shard(model, find_blocks(model), mode=options.shard, weights=folder)
    except (ValueError, FileNotFoundError) as error:
        notify(f"Each rank loads the whole model, since its files cannot be read block by block: {error}")
    model = _chunked(_plain_model(options), options)
    return shard(model, find_blocks(model), mode=options.shard)


def load(auto_class: type, name: str, **arguments: Any) -> Any:
    try:
        return auto_class.from_pretrained(name, **arguments)
    except (OSError, ValueError, safetensors.SafetensorError) as error:
        sys.exit(
            f"Could not load {name!r}. Check the name and its files, and that you can reach the Hub. "
            "Without a network, pass --model a folder that save_pretrained wrote.\n"
            f"({str(error).splitlines()[0]})"
        )


def _plain_model(options: Options, device: str | None = None) -> Module:
    arguments = _four_bits(options) if options.qlora else {}
    model = load(transformers.AutoModelForCausalLM, options.model, dtype=_dtype(options), **arguments)
    for module in model.modules() if options.qlora else ():
        # Else an evaluation repacks the weights on some CPUs, into a form that has no backward.
        module.support_avx512bf16_for_cpu = False
    return _with_adapters(model, options).to(device or options.device)


def _dtype(options: Options) -> torch.dtype:
    return torch.bfloat16 if options.bf16_weights else torch.float32


def _with_adapters(model: Module, options: Options) -> Module:
    torch.manual_seed(options.seed)
    if not options.lora:
        return model.train()
    import peft

    _check_the_targets(model, options)
    config = peft.LoraConfig(
        r=options.lora,
        lora_alpha=options.lora_alpha,
        lora_dropout=options.lora_dropout,
        target_modules=options.lora_targets or "all-linear",
    )
    try:
        return peft.get_peft_model(model, config).train()
    except ValueError as error:
        sys.exit(f"Choose other --lora-targets: {' '.join(str(error).split())}")


def _check_the_targets(model: Module, options: Options) -> None:
    """peft would pass over a missing one among several."""
    named = model.named_parameters(remove_duplicate=False)
    layers = {f".{name}".removesuffix(".weight"): id(weight) for name, weight in named if weight.ndim == 2}
    users = Counter(layers.values())
    for target in options.lora_targets or ():
        if not (weights := [weight for name, weight in layers.items() if name.endswith(f".{target}")]):
            known = ", ".join(sorted({name.rpartition(".")[2] for name in layers}))
            sys.exit(f"--lora-targets: this model has no layer {target}. It has {known}.")
        if max(map(users.get, weights)) > 1 and not options.adapters_only:
            sys.exit(f"{target} is tied to a layer that merging would change too. Pass --adapters-only.")


def _four_bits(options: Options) -> dict[str, Any]:
    if find_spec("bitsandbytes") is None:
        sys.exit("--qlora needs bitsandbytes: pip install bitsandbytes")
    config = transformers.BitsAndBytesConfig(
        load_in_4bit=True,
        bnb_4bit_quant_type="nf4",
        bnb_4bit_compute_dtype=torch.bfloat16 if options.bf16 else torch.float32,
    )
    return {"quantization_config": config, "device_map": {"": options.device}}


def save(
    model: Any, tokenizer: transformers.PreTrainedTokenizerBase, folders: output.Folders, options: Options
) -> None:
    """Written aside and then moved, so that a failure leaves an earlier model in the folder whole."""
    if RANKS > 1:
        from leantrain_fsdp import full_state_dict

        state = full_state_dict(model)
        torch.distributed.destroy_process_group()
        if RANK > 0:
            return
        (model := _plain_model(options, "cpu")).load_state_dict(state)
    if options.lora and not options.adapters_only:
        model = model.merge_and_unload()
    for leftover in options.output.glob(".saving-*"):  # of a run that was killed here
        shutil.rmtree(leftover, ignore_errors=True)
    with tempfile.TemporaryDirectory(dir=options.output, prefix=".saving-") as staging:
        model.save_pretrained(saved := Path(staging, "model"))
        tokenizer.save_pretrained(saved)
        output.finish(folders, saved, options)
    kind = "adapters" if options.adapters_only else "model"
    print(f"Saved the {kind} and metrics.jsonl to {options.output}")
