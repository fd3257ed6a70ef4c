"""The command line."""

import argparse
import contextlib
import math
import os
import re
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NoReturn

import torch

from accelerators import allocator_of, best_device
from data import COLUMNS, FORMATS

RANK = int(os.environ.get("RANK", 0))
RANKS = int(os.environ.get("WORLD_SIZE", 1))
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


def _parser() -> Parser:
    about = "Fine-tune a causal language model, fast and within a memory budget. Defaults are in brackets."
    parser = Parser("finetune", description=about)
    optional = argparse.BooleanOptionalAction
    add = parser.add_argument
    add(
        "--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="on the Hub, or a folder [%(default)s]"
    )
    add("--output", type=Path, default=Path("output"), help="for the model and the logs [%(default)s]")
    add("--device", type=device_named, default=best_device(RANKS), help="such as cpu or cuda:1 [%(default)s]")
    add("--seed", type=seed, default=0, help="of the data order, the held-out set and the adapters [0]")
    add("--save-every", type=positive, default=NEVER, metavar="STEPS", help="keep a checkpoint in the output")
    add("--resume", action="store_true", help="go on from that checkpoint, or from the one that Ctrl-C left")

    add = parser.add_argument_group("data").add_argument
    add("--data", nargs="+", help="files, a folder or a name on the Hub [Python's language reference]")
    add("--split", default="train", help="of a folder or a data set on the Hub [train]")
    add("--subset", help="of a data set that has several")
    add("--format", choices=FORMATS, help="of the files, where their names do not tell")
    add("--columns", type=column, nargs="+", default=(), metavar="OURS=YOURS", help=", ".join(COLUMNS))
    add("--ignore", nargs="+", default=(), metavar="FIELD", help="of rows or messages, to train without them")
    add("--max-length", type=positive, default=384, help="tokens in an example [384]")
    add("--holdout", type=amount, default=0, metavar="N", help="examples, or a share, to evaluate on [none]")
    add("--preview", type=positive, nargs="?", const=3, metavar="N", help="show what is trained on, and stop")

    add = parser.add_argument_group("training").add_argument
    add("--steps", type=positive, help="optimizer steps in all [20]")
    add("--epochs", type=above_zero, help="passes over the data, in place of --steps")
    add("--batch-size", type=positive, default=2, help="examples in a micro-batch [2]")
    add("--pack", type=positive, nargs="?", const=0, metavar="TOKENS", help="fill micro-batches to so many")
    add("--accumulate", type=positive, default=1, help="micro-batches in a step [1]")
    add("--lr", type=number, help="the learning rate [2e-5, or 2e-4 for adapters]")
    add("--schedule", choices=("constant", "linear", "cosine"), default="constant", help="[constant]")
    add("--warmup", type=amount, default=0, metavar="STEPS", help="or a share of all steps [0]")
    add("--weight-decay", type=number, default=0.01, help="AdamW's [0.01]")
    add("--eval-every", type=positive, default=NEVER, metavar="STEPS", help="besides before and after")
    add("--bf16", action="store_true", help="autocast to bfloat16; the weights stay fp32")
    add("--bf16-weights", action="store_true", help="hold the model in bfloat16 too; adapters stay fp32")

    add = parser.add_argument_group("adapters").add_argument
    add("--lora", type=positive, nargs="?", const=8, metavar="RANK", help="train adapters, of this rank [8]")
    add("--qlora", action="store_true", help="train adapters on 4-bit weights, through bitsandbytes")
    add("--lora-targets", nargs="+", metavar="NAME", help="such as q_proj [the blocks' linear layers]")
    add("--lora-alpha", type=above_zero, help="[twice the rank]")
    add("--lora-dropout", type=number, default=0.0, help="[0]")
    add("--adapters-only", action="store_true", help="save the adapters, and not the merged model")

    add = parser.add_argument_group("techniques").add_argument
    add("--memory-budget", type=budget, metavar="SIZE", help="for a rank's tensors: 3GiB, 80%%, off [auto]")
    add("--dry-run", action="store_true", help="predict what fits that budget, from the config, and stop")
    add("--pad", action="store_true", help="compute the padding too")
    add("--no-chunk", action="store_true", help="compute the full logits")
    add("--compile", action=optional, help="the blocks [if the run can earn it back]")
    add("--tune", action=optional, help="GEMM kernels [as far as the run can earn it back]")
    add("--shard", choices=("fsdp2", "traced", "fsdp1"), default="fsdp2", help="under torchrun [fsdp2]")
    add("--stock", action="store_true", help="train the same batches without leantrain")
    return parser


def parse_options() -> Options:
    options = (parser := _parser()).parse_args(namespace=Options())
    if not options.dry_run:  # which may be for a device that this machine lacks
        options.device = _available(options.device, parser)
    options.lora = options.lora or (8 if options.qlora else None)
    options.pack = options.batch_size * options.max_length if options.pack == 0 else options.pack
    for message in _conflicts(options):
        parser.error(message)
    if options.stock:
        options.compile = False
        options.tune = False
        options.pad = True
        options.memory_budget = "off"
    # A traced block cannot adapt to its batch, and only Linux tells what memory a CPU has free.
    knows_free_memory = options.dry_run or (
        sys.platform == "linux" if options.device.type == "cpu" else allocator_of(options.device)
    )
    if (RANKS > 1 and options.shard == "traced") or not knows_free_memory:
        options.memory_budget = options.memory_budget or "off"
    options.memory_budget = options.memory_budget or "auto"
    if options.tune is None and options.device.type not in ("cpu", "cuda"):
        options.tune = False  # The tuner brings no kernels for other devices.
    options.steps = options.steps or 20
    options.columns = dict(options.columns)
    options.lora_alpha = options.lora_alpha or (options.lora and 2.0 * options.lora)
    options.bf16 |= options.bf16_weights
    options.adapters_only |= options.qlora  # merging into 4 bits would round most of the training away
    options.is_lr_given = options.lr is not None
    options.lr = options.lr if options.is_lr_given else 2e-4 if options.lora else 2e-5
    return options


def _conflicts(options: Options) -> Iterator[str]:
    lean = RANKS > 1, options.keeps_checkpoints, options.memory_budget, options.compile, options.tune
    of_adapters = options.lora_targets, options.lora_alpha, options.lora_dropout, options.adapters_only
    if options.stock and any(lean):
        yield "--stock runs in one process, and without checkpoints, a budget, compiling or tuning"
    if options.dry_run and (options.stock or RANKS > 1 or options.memory_budget == "off"):
        yield "--dry-run predicts for one process with a budget. For several, use leantrain_fsdp.dry_run"
    if options.qlora and RANKS > 1:
        yield "4-bit weights cannot be sharded here: run --qlora in one process, or use --lora"
    if RANKS > 1 and options.shard == "fsdp1" and options.lora and options.bf16_weights:
        yield "fsdp1 cannot hold fp32 adapters beside --bf16-weights: use --shard fsdp2"
    if options.steps and options.epochs:
        yield "give --steps or --epochs, and not both"
    if any(of_adapters) and not options.lora:
        yield "the options of adapters need --lora or --qlora"
    if options.lora_dropout >= 1:
        yield "--lora-dropout must be below 1"
    if options.eval_every != NEVER and not options.holdout:
        yield "--eval-every needs --holdout"
    if options.pack and options.pack < options.max_length:
        yield "--pack must be at least --max-length"
    if Path(options.model, "adapter_config.json").is_file():
        yield "--model holds adapters. Pass a whole model, or go on training them with --resume"
    if options.device.type == "meta":
        yield "--device meta holds no values"
    is_measured = options.dry_run or options.device.type == "cpu" or allocator_of(options.device) is not None
    if options.memory_budget not in (None, "off") and not is_measured:
        yield f"--memory-budget needs a device that reports its memory, which {options.device} does not"
    if options.output.is_file():
        yield "--output is a file, and must be a folder"


def _numbers(kind: type, wanted: str, allows: Callable[[Any], bool]) -> Callable[[str], Any]:
    def parse(text: str) -> Any:
        with contextlib.suppress(ValueError):
            if abs(value := kind(text)) < math.inf and allows(value):
                return value
        raise argparse.ArgumentTypeError(f"must be {wanted}, got {text}")

    return parse


positive = _numbers(int, "a whole number from 1", lambda value: 1 <= value < NEVER)
seed = _numbers(int, "a whole number of up to 62 bits", lambda value: abs(value) < 2**62)
number = _numbers(float, "a number from 0", lambda value: value >= 0)
above_zero = _numbers(float, "a number above 0", lambda value: value > 0)
amount = _numbers(
    float, "a whole number, or a share such as 0.1", lambda n: n >= 0 and (n < 1 or n.is_integer())
)


def column(text: str) -> tuple[str, str]:
    ours, equals, yours = text.partition("=")
    if ours not in COLUMNS or not equals:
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
        own = best_device(RANKS)
        return own if name == own.type and RANKS > 1 else torch.device(name)
    except RuntimeError:
        raise argparse.ArgumentTypeError(
            f"{name} is not available here: it names no kind of device"
        ) from None


def _available(device: torch.device, parser: Parser) -> torch.device:
    try:
        return torch.empty(0, device=device).device
    except (RuntimeError, AssertionError, ImportError) as error:
        parser.error(f"argument --device: {device} is not available here: {str(error).splitlines()[0]}")


def notify(*messages: str) -> None:
    for message in messages if RANK == 0 else ():
        print(message, file=sys.stderr)
