"""The command line."""

import argparse
import math
import os
import re
import sys
from collections.abc import Callable
from pathlib import Path
from typing import NoReturn

import torch

from data import COLUMNS, FORMATS

RANK, RANKS = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
NEVER = sys.maxsize  # as a number of steps


class Options(argparse.Namespace):
    @property
    def keeps_checkpoints(self) -> bool:
        return self.resume or self.save_every != NEVER

    def rehearses(self, steps: int) -> bool:
        """Tell whether a trial on the largest batch is worth its step."""
        is_wanted = self.memory_budget != "auto" or self.compile or steps >= 30
        return self.memory_budget != "off" and is_wanted and steps > 0


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: {message}. See --help.\n")


def parse_options() -> Options:
    parser = Parser(
        "finetune", description="Fine-tune a causal language model, fast and within a memory budget."
    )
    add = parser.add_argument
    add(
        "--model",
        default="HuggingFaceTB/SmolLM2-135M-Instruct",
        help="a name on the Hub, or a folder (%(default)s)",
    )
    add("--output", type=Path, default=Path("output"), help="for the model and the logs (%(default)s)")
    add("--device", type=device_named, default=best_device(), help="such as cpu or cuda:1 (%(default)s)")
    add("--seed", type=seed, default=0, help="of the data order, the held-out set and the adapters (0)")
    add("--save-every", type=positive, default=NEVER, metavar="STEPS", help="keep a checkpoint in the output")
    add("--resume", action="store_true", help="go on from that checkpoint, or from the one that Ctrl-C left")

    add = parser.add_argument_group("data").add_argument
    add("--data", nargs="+", help="files, a folder or a name on the Hub (Python's language reference)")
    add("--split", default="train", help="of a folder or a data set on the Hub (train)")
    add("--subset", help="of a data set that has several")
    add("--format", choices=FORMATS, help="of the files, where their names do not tell")
    add(
        "--columns",
        type=column,
        nargs="+",
        default=(),
        metavar="OURS=YOURS",
        help=f"for {', '.join(COLUMNS)}",
    )
    add("--max-length", type=positive, default=384, help="tokens in an example (384)")
    add("--holdout", type=amount, default=0, metavar="N", help="examples, or a share, to evaluate on (none)")
    add("--preview", type=positive, nargs="?", const=3, metavar="N", help="show what is trained on, and stop")

    add = parser.add_argument_group("training").add_argument
    add("--steps", type=positive, help="optimizer steps in all (20)")
    add("--epochs", type=number(above=0), help="passes over the data, in place of --steps")
    add("--batch-size", type=positive, default=2, help="examples in a micro-batch (2)")
    add(
        "--pack",
        type=positive,
        nargs="?",
        const=0,
        metavar="TOKENS",
        help="fill each micro-batch up to so many (batch size x max length)",
    )
    add("--accumulate", type=positive, default=1, help="micro-batches in a step (1)")
    add("--lr", type=number(), help="the learning rate (2e-5, or 2e-4 for adapters)")
    add(
        "--schedule",
        choices=("constant", "linear", "cosine"),
        default="constant",
        help="after the warm-up (constant)",
    )
    add("--warmup", type=amount, default=0, metavar="STEPS", help="or a share of all steps (0)")
    add("--weight-decay", type=number(), default=0.01, help="AdamW's (0.01)")
    add("--eval-every", type=positive, default=NEVER, metavar="STEPS", help="besides before and after")
    add("--bf16", action="store_true", help="autocast to bfloat16; the weights stay fp32")
    add("--bf16-weights", action="store_true", help="hold the model in bfloat16 too; adapters stay fp32")

    add = parser.add_argument_group("adapters").add_argument
    add("--lora", type=positive, nargs="?", const=8, metavar="RANK", help="train adapters, of this rank (8)")
    add("--qlora", action="store_true", help="train adapters on 4-bit weights, through bitsandbytes")
    add(
        "--lora-targets",
        nargs="+",
        metavar="NAME",
        help="such as q_proj v_proj (all linear layers of the blocks)",
    )
    add("--lora-alpha", type=number(above=0), help="(twice the rank)")
    add("--lora-dropout", type=number(below=1), help="(0)")
    add("--adapters-only", action="store_true", help="save the adapters, and not the merged model")

    add = parser.add_argument_group("techniques").add_argument
    add(
        "--memory-budget",
        type=budget,
        metavar="SIZE",
        help="for a rank's tensors: 3GiB, 80%%, auto or off (auto)",
    )
    add("--pad", action="store_true", help="pad batches, and do not lay their examples end to end")
    add("--no-chunk", action="store_true", help="compute the full logits")
    add("--compile", action=argparse.BooleanOptionalAction, help="the blocks (if the run can earn it back)")
    add(
        "--tune",
        action=argparse.BooleanOptionalAction,
        help="GEMM kernels (as far as the run can earn it back)",
    )
    add(
        "--shard",
        choices=("fsdp2", "traced", "fsdp1"),
        default="fsdp2",
        help="the mode under torchrun (fsdp2)",
    )
    add("--stock", action="store_true", help="train the same batches without leantrain")
    options = parser.parse_args(namespace=Options())

    options.lora = options.lora or (8 if options.qlora else None)
    options.pack = options.batch_size * options.max_length if options.pack == 0 else options.pack
    of_adapters = options.lora_targets or options.lora_alpha or options.lora_dropout or options.adapters_only
    of_leantrain = (
        RANKS > 1 or options.keeps_checkpoints or options.memory_budget or options.compile or options.tune
    )
    conflicts = {
        "--stock runs in one process, and without checkpoints, a budget, compiling or tuning": options.stock and of_leantrain,
        "4-bit weights cannot be sharded here: run --qlora in one process, or use --lora": options.qlora and RANKS > 1,
        "give --steps or --epochs, and not both": options.steps and options.epochs,
        "the options of adapters need --lora or --qlora": of_adapters and not options.lora,
        "--eval-every needs --holdout": options.eval_every != NEVER and not options.holdout,
        "--pack must be at least --max-length": options.pack and options.pack < options.max_length,
        "--output is a file, and must be a folder": options.output.is_file(),
    }  # fmt: skip
    for message in filter(conflicts.get, conflicts):
        parser.error(message)
    if options.stock:
        options.compile, options.tune, options.pad, options.memory_budget = False, False, True, "off"
    # A traced block cannot adapt to its batch, and only Linux tells what memory a CPU has free.
    adapts = (RANKS == 1 or options.shard != "traced") and (
        options.device.type == "cuda" or sys.platform == "linux"
    )
    options.memory_budget = options.memory_budget or ("auto" if adapts else "off")
    options.steps, options.columns = options.steps or 20, dict(options.columns)
    options.bf16 |= options.bf16_weights
    options.adapters_only |= options.qlora  # merging into 4 bits would round most of the training away
    options.is_lr_given = options.lr is not None
    options.lr = options.lr if options.is_lr_given else 2e-4 if options.lora else 2e-5
    return options


def positive(text: str) -> int:
    if not re.fullmatch(r"\s*\+?[\d_]+\s*", text) or int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be a whole number from 1, got {text}")
    return int(text)


def seed(text: str) -> int:
    if abs(int(text)) >= 2**63:
        raise argparse.ArgumentTypeError(f"must fit 64 bits, got {text}")
    return int(text)


def number(above: float | None = None, below: float = math.inf) -> Callable[[str], float]:
    def number(text: str) -> float:
        if not 0 <= float(text) < below or float(text) == above:
            limits = ("at least 0" if above is None else "above 0") + f" and below {below}" * (
                below < math.inf
            )
            raise argparse.ArgumentTypeError(f"must be a finite number, {limits}; got {text}")
        return float(text)

    return number


def amount(text: str) -> float:
    if not (0 <= float(text) < 1 or (float(text) >= 1 and float(text).is_integer())):
        raise argparse.ArgumentTypeError(f"must be a whole number, or a share such as 0.1; got {text}")
    return float(text)


def column(text: str) -> tuple[str, str]:
    ours, _, yours = text.partition("=")
    if ours not in COLUMNS or not yours:
        raise argparse.ArgumentTypeError(
            f"must be like prompt=question, for one of {', '.join(COLUMNS)}; got {text}"
        )
    return ours, yours


def budget(text: str) -> int | str:
    match = re.fullmatch(r"(\d+\.?\d*) *(?:([kmgt])(i?)b|%)", text.strip().lower())
    if text in ("auto", "off") or (match and not match[2] and 0 < float(match[1]) <= 100):
        return text
    if text.isdigit() and int(text):
        return int(text)
    if match is None or not match[2] or not float(match[1]):
        raise argparse.ArgumentTypeError(
            f"must be bytes, a size such as 6GiB, a share such as 80%, auto or off; got {text}"
        )
    return math.ceil(float(match[1]) * (1024 if match[3] else 1000) ** (1 + "kmgt".index(match[2])))


def device_named(name: str) -> torch.device:
    try:
        return torch.empty(0, device=best_device() if name == "cuda" and RANKS > 1 else name).device
    except (RuntimeError, AssertionError, ImportError) as error:
        raise argparse.ArgumentTypeError(
            f"{name} is not available here: {str(error).splitlines()[0]}"
        ) from None


def best_device() -> str:
    return f"cuda:{os.environ.get('LOCAL_RANK', 0)}" if torch.cuda.is_available() else "cpu"


def notify(*messages: str) -> None:
    for message in messages if RANK == 0 else ():
        print(message, file=sys.stderr)
