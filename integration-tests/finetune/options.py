"""The command line."""

import argparse
import os
import re
from pathlib import Path

import torch

RANK, RANKS = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
Options = argparse.Namespace


def parse_options() -> Options:
    parser = argparse.ArgumentParser(
        "finetune",
        description="Fine-tune a causal language model, fast and within a memory budget.",
        formatter_class=argparse.ArgumentDefaultsHelpFormatter,
    )
    add = parser.add_argument
    add("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a name on the Hub, or a folder")
    add("--data", type=Path, help="plain text or JSON Lines; without it, the Python language reference")
    add("--output", type=Path, default=Path("output"), help="where the model and metrics.jsonl go")
    add("--steps", type=positive, default=20, help="optimizer steps")
    add("--batch-size", type=positive, default=2, help="examples in a micro-batch")
    add("--accumulate", type=positive, default=1, help="micro-batches in a step")
    add("--max-length", type=positive, default=384, help="tokens in an example")
    add(
        "--lora",
        type=positive,
        nargs="?",
        const=8,
        metavar="RANK",
        help="train adapters, by default of rank 8",
    )
    add("--qlora", action="store_true", help="train adapters on 4-bit weights, through bitsandbytes")
    add("--lr", type=float, help="the learning rate; without it 2e-5, or 2e-4 for adapters")
    add("--bf16", action="store_true", help="autocast to bfloat16; the weights stay fp32")
    add("--device", type=device_named, default=best_device(), help="such as cpu or cuda:1")
    add("--seed", type=int, default=0, help="of the data order and the adapters")
    add("--save-every", type=positive, metavar="STEPS", help="keep a checkpoint in the output folder")
    add("--resume", action="store_true", help="go on from that checkpoint, or from the one that Ctrl-C left")
    add = parser.add_argument_group("techniques").add_argument
    add("--memory-budget", type=size, metavar="SIZE", help="for all tensors of a rank, such as 3GiB")
    add("--no-chunk", action="store_true", help="compute the full logits")
    add("--no-compile", action="store_true", help="for a machine without a C++ compiler")
    add("--no-tune", action="store_true", help="keep torch's own GEMM kernels")
    add("--shard", choices=("fsdp2", "traced", "fsdp1"), default="fsdp2", help="the mode under torchrun")
    add("--stock", action="store_true", help="train the same batches without leantrain")
    options = parser.parse_args()
    if options.stock and (RANKS > 1 or options.save_every or options.resume or options.memory_budget):
        parser.error("--stock runs in one process, and without checkpoints or a budget")
    if options.qlora and RANKS > 1:
        parser.error("4-bit weights cannot be sharded here: run --qlora in one process, or use --lora")
    options.no_compile |= options.stock
    options.no_tune |= options.stock
    options.lora = options.lora or (8 if options.qlora else None)
    if options.lr is None:
        options.lr = 2e-4 if options.lora else 2e-5
    return options


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be at least 1, got {text}")
    return int(text)


def size(text: str) -> int:
    match = re.fullmatch(r"(\d+\.?\d*) *([kmgt])(i?)b", text.strip().lower())
    if text.isdigit() and int(text):
        return int(text)
    if match is None or not float(match[1]):
        raise argparse.ArgumentTypeError(f"must be bytes, or a size such as 6GiB or 500MB; got {text}")
    return int(float(match[1]) * (1024 if match[3] else 1000) ** (1 + "kmgt".index(match[2])))


def device_named(name: str) -> torch.device:
    try:
        return torch.empty(0, device=best_device() if name == "cuda" and RANKS > 1 else name).device
    except (RuntimeError, AssertionError) as error:
        raise argparse.ArgumentTypeError(
            f"{name} is not available here: {str(error).splitlines()[0]}"
        ) from None


def best_device() -> str:
    return f"cuda:{os.environ.get('LOCAL_RANK', 0)}" if torch.cuda.is_available() else "cpu"
