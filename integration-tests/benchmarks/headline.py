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

import torch
import transformers

from leantrain_compile import compile_model, find_blocks
from leantrain_gemm import tuning
from leantrain_head import chunk_head
from leantrain_sac import BudgetError, Plan, measure_peak, plan, remove_policy
from setups import DEVICE, LLAMA_1B, ON_GPU, Trainee, as_it_is, by_hand, checkpointed, with_lora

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
    if ON_GPU:
        model = LLAMA_1B.build()
    else:
        name = "HuggingFaceTB/SmolLM2-135M"
        model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype="float32").train()
    return with_lora(model, 8) if lora else model


def replica(model: torch.nn.Module) -> torch.nn.Module:
    """With the same parameters, and so the same gradients."""
    return copy.deepcopy(model, {id(parameter): parameter for parameter in model.parameters()})


def setup_of(family: str, name: str, trainee: Trainee, ids: torch.Tensor) -> Setup:
    return Setup(family, name, trainee.model, lambda: trainee.loss(ids).backward(), trainee.context)


def peers(stock: torch.nn.Module, ids: torch.Tensor) -> Iterator[Setup]:
    yield setup_of("transformers", "stock", as_it_is(stock), ids)
    yield setup_of("transformers", "its gradient checkpointing", checkpointed(replica(stock)), ids)
    for name, options in {
        "chunked loss, compiled layers": {},
        "+ `activation_memory_budget` 0.7": {"ratio": 0.7},
        "+ checkpoints instead": {"recompute": True},
    }.items():
        yield setup_of("torch by hand", name, by_hand(replica(stock), chunked=True, **options), ids)


def ours(stock: torch.nn.Module, ids: torch.Tensor, stock_peak: int, results: Path) -> Iterator[Setup]:
    yield setup_of("leantrain", "`chunk_head`", as_it_is(chunk_head(replica(stock))), ids)
    model = compile_model(chunk_head(replica(stock)), max_recompiles=15, strict=True)
    yield (compiled := setup_of("leantrain", "+ `compile_model`", as_it_is(model), ids))
    step, blocks = compiled.step, find_blocks(model)

    @contextlib.contextmanager
    def planned(found: Plan) -> Iterator[None]:
        found.apply(blocks)
        yield
        remove_policy(blocks)

    for name, budget in (("half", stock_peak // 2), ("a tenth", stock_peak // 10)):
        model.zero_grad()
        try:
            found = plan(model, blocks, step, budget)
        except BudgetError as error:  # the gradients alone may be larger
            name, found = "the least that fits", plan(model, blocks, step, error.smallest)
        yield Setup("leantrain", f"+ `plan` for {name}", model, step, functools.partial(planned, found))
    # This gain belongs to the processor, so no other row has it, and the plot leaves it out.
    yield Setup("tuned GEMMs", "`tuning`, without a plan", model, step, functools.partial(tuning, results))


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
