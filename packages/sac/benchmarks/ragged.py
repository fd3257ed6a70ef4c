"""A whole run on ragged lengths under `limit_memory`, beside checkpointing and a static plan.

One late batch is three times as long as any before. Prints Markdown tables.
"""

import argparse
import gc
import random
import statistics
import time
from collections.abc import Callable

import torch
import transformers
from torch.utils.flop_counter import FlopCounterMode

from leantrain_sac import limit_memory, measure_peak, plan

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
WIDTH, LONGEST = (2048, 1024) if DEVICE.type == "cuda" else (256, 256)
CLASSES, BATCH, LAYERS = 1024, 2, 12
Prepare = Callable[[torch.nn.Module], object]


class Run:
    def __init__(self, prepare: Prepare) -> None:
        torch.manual_seed(0)
        config = transformers.LlamaConfig(
            vocab_size=CLASSES, hidden_size=WIDTH, intermediate_size=7 * WIDTH // 2, num_hidden_layers=LAYERS,
            num_attention_heads=WIDTH // 64, use_cache=False,
        )  # fmt: skip
        with DEVICE:
            dtype = torch.bfloat16 if DEVICE.type == "cuda" else torch.float32
            self.model = transformers.LlamaForCausalLM(config).to(dtype).train()
        prepare(self.model)
        self.optimizer = torch.optim.AdamW(self.model.parameters(), 1e-5, fused=True)

    def step(self, length: int) -> None:
        backward(self.model, length)
        self.optimizer.step()
        self.optimizer.zero_grad()

    def seconds(self, length: int) -> float:
        start = time.perf_counter()
        self.step(length)
        if DEVICE.type == "cuda":
            torch.cuda.synchronize()
        return time.perf_counter() - start


def backward(model: torch.nn.Module, length: int) -> None:
    ids = torch.arange(BATCH * length, device=DEVICE).view(BATCH, length) % CLASSES
    model(input_ids=ids, labels=ids).loss.backward()


def peak_and_flops(prepare: Prepare, lengths: list[int], *, adapts: bool = False) -> tuple[int, int]:
    """The peak of all of the run's tensors, and the FLOPs of its matrix products."""
    gc.collect()
    run, longest = Run(prepare), 2 * [max(lengths)]  # which is where a fixed choice has its peak
    peak = measure_peak(lambda: [run.step(length) for length in (lengths if adapts else longest)], DEVICE)
    peak += weights_of(run.model)
    del run
    gc.collect()
    run, flops = Run(prepare), 0
    for length in lengths:  # in a run of its own, since the counter keeps tensors alive
        with FlopCounterMode(display=False) as counter:
            run.step(length)
        flops += counter.get_total_flops()
    return peak, flops


def weights_of(model: torch.nn.Module) -> int:
    return sum(parameter.nbytes for parameter in model.parameters())


def checkpointing(model: torch.nn.Module) -> None:
    # Older releases of transformers have only the second name.
    getattr(model, "activation_checkpointing_enable", model.gradient_checkpointing_enable)(
        {"use_reentrant": False}
    )


def side_by_side(runs: dict[str, Run], lengths: list[int]) -> dict[str, list[float]]:
    """Each batch goes through all runs, in a new order, so that drift reaches all alike."""
    times, shuffler = {name: [] for name in runs}, random.Random(0)
    for length in lengths:
        for name in shuffler.sample(list(runs), len(runs)):
            times[name].append(runs[name].seconds(length))
    return times


def within_a_budget(lengths: list[int]) -> None:
    figures = {"plain": peak_and_flops(lambda model: None, lengths)}
    figures["transformers' checkpointing"] = peak_and_flops(checkpointing, lengths)
    (plain, plain_flops), (floor, _) = figures.values()
    budget = floor + (plain - floor) // 6

    def planned(model: torch.nn.Module) -> None:
        room, layers = budget - 3 * weights_of(model), model.model.layers  # beside AdamW's state
        plan(model, layers, lambda: backward(model, max(lengths)), room).apply(layers)

    def limited(others: int) -> Prepare:
        return lambda model: limit_memory(model, model.model.layers, budget + others)

    figures["`plan` for the longest batch"] = peak_and_flops(planned, lengths)
    figures["`limit_memory`"] = peak_and_flops(limited(0), lengths, adapts=True)
    gc.collect()
    runs = dict(zip(figures, map(Run, (lambda model: None, checkpointing, planned)), strict=False))
    for run in runs.values():
        run.step(8)
    # The peers' weights and optimizers share this process, and a budget counts them.
    runs["`limit_memory`"] = Run(limited(sum(3 * weights_of(run.model) for run in runs.values())))
    totals = {name: sum(times) for name, times in side_by_side(runs, lengths).items()}
    print(
        f"| {budget / 2**20:,.0f} MiB | peak / budget | extra FLOPs | time / plain |\n" + "| --- " * 4 + "|"
    )
    for name, (peak, flops) in figures.items():
        speed = totals[name] / totals["plain"]
        print(f"| {name} | {peak / budget:.3f} | {flops / plain_flops - 1:.1%} | {speed:.3f} |")


def growing_with_room(lengths: list[int]) -> None:
    """Each batch is the largest so far, and the time is the whole run's, from its first step."""
    lengths = sorted(lengths)[::2]
    Run(lambda model: None).step(max(lengths))  # The first run in a process pays for imports.
    ratios = []
    for _ in range(5):
        plain, limited = side_by_side(
            {"plain": Run(lambda model: None), "limited": Run(limit_memory)}, lengths
        ).values()
        ratios.append(sum(limited) / sum(plain))
    flops = [peak_and_flops(prepare, lengths)[1] for prepare in (lambda model: None, limit_memory)]
    print(
        f"\nWith room, {len(lengths)} growing batches take {flops[1] / flops[0]:.3f} of plain's FLOPs, and "
        f"{statistics.median(ratios):.3f} ({min(ratios):.3f} to {max(ratios):.3f}) of its time."
    )


def with_room(lengths: list[int]) -> None:
    runs = {"plain": Run(lambda model: None), "limited": Run(limit_memory)}
    side_by_side(runs, 3 * [max(lengths)])
    plain, limited = side_by_side(runs, lengths).values()
    low, median, high = statistics.quantiles([a / b for a, b in zip(limited, plain, strict=True)])
    print(f"Where plain fits, a settled step takes {median:.3f} ({low:.3f} to {high:.3f}) of its time.")


def on_the_host() -> None:
    """Blocks so small that only Python counts, with as many parameters as a Llama of 32 layers."""

    class Block(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.weights = torch.nn.ParameterList(torch.ones(1, device=DEVICE) for _ in range(9))
            vars(self)["scale"] = self.weights[0]

        def forward(self, x: torch.Tensor) -> torch.Tensor:
            return x * self.scale

    def microseconds(model: torch.nn.Module) -> tuple[float, float]:
        """Until the first block begins, and for the whole step."""
        start = time.perf_counter()
        model(x).sum().backward()
        end = time.perf_counter()
        model.zero_grad()
        return 1e6 * (entered.pop() - start), 1e6 * (end - start)

    models = [torch.nn.Sequential(*(Block() for _ in range(32))) for _ in range(2)]
    x, entered = torch.ones(2, 4, device=DEVICE), []
    for model in models:
        model[0].register_forward_pre_hook(lambda *_: entered.append(time.perf_counter()))
    limit_memory(models[1], models[1])
    samples = torch.tensor([[microseconds(model) for model in models] for _ in range(3000)])
    choosing, step = (samples[:, 1] - samples[:, 0]).median(0).values.tolist()
    print(f"Choosing takes {choosing:.0f} µs, and a step of 32 blocks {step:.0f} µs more in all.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=60)
    draw = random.Random(0)
    lengths = [draw.randint(LONGEST // 8, LONGEST) for _ in range(parser.parse_args().steps)]
    within_a_budget([*lengths[:-5], 3 * max(lengths), *lengths[-5:]])
    growing_with_room(lengths)
    with_room(lengths)
    on_the_host()


if __name__ == "__main__":
    main()
