"""All techniques, added one at a time, beside stock transformers and what torch alone offers.

Times forward and backward of one sequence: SmolLM2-135M in fp32 on a CPU, and a Llama of 1.2 billion random
weights in bf16 on a GPU. Prints a Markdown table for each case, and plots speed against peak memory.
"""

import argparse
import contextlib
import copy
import functools
import platform
import random
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

import peft
import torch
import torch.nn.functional as F
import transformers
from torch._functorch import config as functorch_config
from torch.utils.checkpoint import checkpoint

from leantrain_compile import compile_model, find_blocks
from leantrain_gemm import tuning
from leantrain_head import chunk_head
from leantrain_sac import BudgetError, Plan, measure_peak, plan, remove_policy

ON_GPU = torch.cuda.is_available()
DEVICE = torch.device("cuda" if ON_GPU else "cpu")
CASES = ["lora:1024", "full:1024", "lora:4096", "full:4096"]
FAMILIES = {"transformers": "o", "torch by hand": "s", "leantrain": "D"}  # with their markers


class Setup(NamedTuple):
    family: str
    name: str
    model: torch.nn.Module
    step: Callable[[], None]
    context: Callable[[], contextlib.AbstractContextManager] = contextlib.nullcontext


class Row(NamedTuple):
    setup: Setup
    peak: int
    error: float
    seconds: list[float]


def stock_model(lora: bool) -> torch.nn.Module:
    torch.manual_seed(0)
    if ON_GPU:
        sizes = {
            "hidden_size": 2048,
            "intermediate_size": 8192,
            "num_hidden_layers": 16,
            "vocab_size": 128256,
        }
        config = transformers.LlamaConfig(**sizes, num_key_value_heads=8, tie_word_embeddings=True)
        with DEVICE:
            model = transformers.LlamaForCausalLM(config).bfloat16()
    else:
        model = transformers.AutoModelForCausalLM.from_pretrained(
            "HuggingFaceTB/SmolLM2-135M", dtype="float32"
        )
    if lora:
        model = peft.get_peft_model(model, peft.LoraConfig(r=8, lora_alpha=16, target_modules="all-linear"))
        for name, parameter in model.named_parameters():
            if "lora_B" in name:  # at zero, half of the gradients would be zero too
                torch.nn.init.normal_(parameter, std=0.002)
    return model.train()


def twin(model: torch.nn.Module) -> torch.nn.Module:
    """With the same parameters, and so the same gradients."""
    return copy.deepcopy(model, {id(parameter): parameter for parameter in model.parameters()})


def step_of(model: torch.nn.Module, ids: torch.Tensor) -> Callable[[], None]:
    return lambda: model(input_ids=ids, labels=ids, use_cache=False).loss.backward()


def by_hand(name: str, model: torch.nn.Module, ids: torch.Tensor, ratio: float, recompute: bool) -> Setup:
    """Each layer compiled, and torch's chunked loss at the chunk size that suits it."""

    def forward(layer: torch.nn.Module, *args: object, **kwargs: object) -> object:
        if recompute:
            return checkpoint(type(layer).forward, layer, *args, use_reentrant=False, **kwargs)
        return type(layer).forward(layer, *args, **kwargs)

    forward.__code__ = forward.__code__.replace(co_name=f"forward_{id(model)}")  # Dynamo keeps graphs by code
    compiled, decoder, head = torch.compile(forward, dynamic=False), model.get_decoder(), model.lm_head
    for layer in decoder.layers:
        layer.forward = functools.partial(compiled, layer)
    if hasattr(F, "linear_cross_entropy"):
        options = torch.nn.LinearCrossEntropyOptions(
            batch_chunk_size=2048 if ON_GPU else 256, chunking_method=None
        )
        loss = functools.partial(F.linear_cross_entropy, options=options)
    else:
        loss = torch.compile(
            lambda hidden, weight, target: F.cross_entropy((hidden @ weight.T).float(), target)
        )

    def step() -> None:
        hidden = decoder.embed_tokens(ids)
        hidden = decoder(inputs_embeds=hidden.requires_grad_(), use_cache=False).last_hidden_state
        loss(hidden[0, :-1], head.weight, ids[0, 1:]).backward()

    @contextlib.contextmanager
    def context() -> Iterator[None]:
        # Without the second, a checkpoint around a transformers layer runs eagerly.
        dynamo = torch._dynamo.config.patch(skip_fwd_side_effects_in_bwd_under_checkpoint=True)
        with functorch_config.patch(activation_memory_budget=ratio), dynamo:
            yield

    return Setup("torch by hand", name, model, step, context)


def peers(stock: torch.nn.Module, ids: torch.Tensor) -> Iterator[Setup]:
    yield Setup("transformers", "stock", stock, step_of(stock, ids))
    model = twin(stock)
    # Older releases of transformers have only the second name.
    getattr(model, "activation_checkpointing_enable", model.gradient_checkpointing_enable)(
        {"use_reentrant": False}
    )
    yield Setup("transformers", "its gradient checkpointing", model, step_of(model, ids))
    yield by_hand("chunked loss, compiled layers", twin(stock), ids, 1.0, recompute=False)
    yield by_hand("+ `activation_memory_budget` 0.7", twin(stock), ids, 0.7, recompute=False)
    yield by_hand("+ checkpoints instead", twin(stock), ids, 1.0, recompute=True)


def ours(stock: torch.nn.Module, ids: torch.Tensor, stock_peak: int, results: Path) -> Iterator[Setup]:
    yield Setup("leantrain", "`chunk_head`", model := chunk_head(twin(stock)), step_of(model, ids))
    model = compile_model(chunk_head(twin(stock)), max_recompiles=15, strict=True)
    step, blocks = step_of(model, ids), find_blocks(model)
    yield Setup("leantrain", "+ `compile_model`", model, step)
    yield Setup("leantrain", "+ `tuning`", model, step, functools.partial(tuning, results))

    @contextlib.contextmanager
    def planned(found: Plan) -> Iterator[None]:
        found.apply(blocks)
        with tuning(results):
            yield
        remove_policy(blocks)

    for name, budget in (("half", stock_peak // 2), ("a tenth", stock_peak // 10)):
        model.zero_grad()
        with tuning(results):
            try:
                found = plan(model, blocks, step, budget)
            except BudgetError as error:  # the gradients alone may be larger
                name, found = "the least that fits", plan(model, blocks, step, error.smallest)
        yield Setup("leantrain", f"+ `plan` for {name}", model, step, functools.partial(planned, found))


def seconds_of(setup: Setup) -> float:
    synchronize = torch.cuda.synchronize if ON_GPU else lambda: None
    setup.model.zero_grad()
    with setup.context():
        synchronize()
        start = time.perf_counter()
        setup.step()
        synchronize()
        return time.perf_counter() - start


def measure(case: str, rounds: int, results: Path) -> list[Row]:
    kind, tokens = case.split(":")
    torch.compiler.reset()
    stock, rows, expected = stock_model(kind == "lora"), [], []
    ids = torch.randint(stock.config.vocab_size, (1, int(tokens)), device=DEVICE)

    def add(setup: Setup) -> None:
        if "compile" in setup.name or "tuning" in setup.name or setup.family == "torch by hand":
            seconds_of(setup)
        setup.model.zero_grad()
        with setup.context():
            peak = measure_peak(setup.step, DEVICE)
        gradient = torch.cat([p.grad.flatten().float() for p in setup.model.parameters() if p.requires_grad])
        expected[:] = expected or [gradient]
        rows.append(Row(setup, peak, ((gradient - expected[0]).norm() / expected[0].norm()).item(), []))

    for setup in peers(stock, ids):
        add(setup)
    for setup in ours(stock, ids, rows[0].peak, results):
        add(setup)
    for _ in range(rounds):
        for row in random.sample(rows, len(rows)):
            row.seconds.append(seconds_of(row.setup))
    return rows


def print_table(case: str, rows: list[Row]) -> None:
    print(f"\n| {case} | | tokens/s | speed | peak MiB | share | gradient error |\n" + "| --- " * 7 + "|")
    for setup, peak, error, seconds in rows:
        gains = [stock / own for stock, own in zip(rows[0].seconds, seconds, strict=True)]
        spread = f" ({min(gains):.2f} to {max(gains):.2f})" if len(set(gains)) > 1 else ""
        cells = [
            f"{speed_of(case, seconds):,.0f}",
            f"{statistics.median(gains):.2f}{spread}",
            f"{peak / 2**20:,.0f}",
            f"{peak / rows[0].peak:.3f}",
            f"{error:.0e}" if error else "0",
        ]
        print(f"| {setup.family} | {setup.name} |", " | ".join(cells), "|", flush=True)


def speed_of(case: str, seconds: list[float]) -> float:
    return int(case.partition(":")[2]) / statistics.median(seconds)


def plot(case: str, rows: list[Row], title: str, path: Path) -> None:
    from matplotlib.figure import Figure

    axes = Figure(figsize=(8, 4.5), layout="constrained").subplots()
    for family, marker in FAMILIES.items():
        own = [row for row in rows if row.setup.family == family]
        points = [(row.peak / 2**20, speed_of(case, row.seconds)) for row in own]
        axes.scatter(*zip(*points, strict=True), marker=marker, label=family)
        for row, point in zip(own, points, strict=True):
            # These lie close to the row after or before them.
            height = -13 if any(word in row.setup.name for word in ("compile_model", "budget")) else 7
            label = row.setup.name.replace("`", "")
            axes.annotate(label, point, (0, height), textcoords="offset points", size=8, ha="center")
    axes.set(
        xlabel="peak MiB above the weights",
        ylabel="tokens/s",
        xlim=(0, 1.1 * max(r.peak for r in rows) / 2**20),
    )
    axes.margins(y=0.1)
    axes.set_title(title, size=9)
    axes.legend(loc="lower right")
    axes.figure.savefig(path, dpi=110)


def hardware() -> str:
    cpuinfo = Path("/proc/cpuinfo")
    lines = cpuinfo.read_text().splitlines() if cpuinfo.exists() else []
    cpu = next((line.split(": ")[1] for line in lines if line.startswith("model name")), platform.machine())
    device = torch.cuda.get_device_name() if ON_GPU else f"{cpu}, {torch.get_num_threads()} threads"
    return f"{device}, torch {torch.__version__}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", nargs="+", default=CASES, help="lora or full, a colon, and the tokens")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--plot", type=Path, help="an image file, for the first case")
    options = parser.parse_args()
    transformers.logging.disable_progress_bar()
    print(hardware())
    with tempfile.TemporaryDirectory() as folder:
        for case in options.cases:
            print_table(case, rows := measure(case, options.rounds, Path(folder, "gemm.csv")))
            if options.plot and case == options.cases[0]:
                kind, tokens = case.replace("lora", "LoRA").split(":")
                model = "A 1.2B Llama, bf16" if ON_GPU else "SmolLM2-135M, fp32"
                plot(case, rows, f"{model}, {kind}, {tokens} tokens. {hardware()}", options.plot)


if __name__ == "__main__":
    main()
