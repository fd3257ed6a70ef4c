"""Load a model with its adapters, and save it."""

import shutil
import sys
import tempfile
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
import transformers

from options import Options


def load(auto_class: type, name: str, **arguments: Any) -> Any:
    try:
        return auto_class.from_pretrained(name, **arguments)
    except (OSError, ValueError) as error:
        sys.exit(
            f"Could not load {name!r}. Check the name, and that you can reach the Hugging Face Hub. "
            "Without a network, pass --model a folder that save_pretrained wrote.\n"
            f"({str(error).splitlines()[0]})"
        )


def plain_model(options: Options) -> torch.nn.Module:
    """Quantized weights are on their device, and others on the CPU."""
    arguments = _four_bits(options) if options.qlora else {}
    model = load(transformers.AutoModelForCausalLM, options.model, dtype=torch.float32, **arguments).train()
    torch.manual_seed(options.seed)
    if not options.lora:
        return model
    import peft

    config = peft.LoraConfig(r=options.lora, lora_alpha=2 * options.lora, target_modules="all-linear")
    return peft.get_peft_model(model, config)


def _four_bits(options: Options) -> dict[str, Any]:
    if find_spec("bitsandbytes") is None:
        sys.exit("--qlora needs bitsandbytes: pip install bitsandbytes")
    config = transformers.BitsAndBytesConfig(
        load_in_4bit=True,
        bnb_4bit_quant_type="nf4",
        bnb_4bit_compute_dtype=torch.bfloat16 if options.bf16 else torch.float32,
    )
    return {"quantization_config": config, "device_map": {"": options.device}}


def save(model: Any, tokenizer: transformers.PreTrainedTokenizerBase, options: Options) -> None:
    """Written aside and then moved, so that a failure leaves an earlier model in the folder whole."""
    if options.lora and not options.qlora:  # merging into 4 bits would round most of the training away
        model = model.merge_and_unload()
    for leftover in options.output.glob(".saving-*"):  # of a run that was killed here
        shutil.rmtree(leftover, ignore_errors=True)
    with tempfile.TemporaryDirectory(dir=options.output, prefix=".saving-") as staging:
        model.save_pretrained(staging)
        tokenizer.save_pretrained(staging)
        for file in Path(staging).iterdir():
            file.replace(options.output / file.name)
    if not options.qlora:  # else transformers would add an earlier run's adapters to this model
        (options.output / "adapter_config.json").unlink(missing_ok=True)
