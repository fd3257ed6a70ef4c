"""Tuned GEMMs beside torch's default, timed afresh and without the tuner's own machinery. Prints Markdown.

On a GPU, TunableOp and inductor's max-autotune are tuned and timed too.
"""

import argparse
import contextlib
import functools
import itertools
import os
import random
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import torch
from torch import nn

from leantrain_gemm import Gemm, tuning, tuning_report
from leantrain_gemm._candidates.candidate import plain_torch
from leantrain_gemm._candidates.registry import candidates_for
from leantrain_gemm._problem import problem_of
from leantrain_gemm._tuning.hardware import cache_bytes, machine_of

ON_GPU = torch.cuda.is_available()
DEVICE = torch.empty(0, device="cuda" if ON_GPU else "cpu").device
# Inputs and outputs of each kind of linear layer, and the tokens on a CPU and on a GPU.
MODELS = {
    "SmolLM2": ([(576, 576), (576, 192), (576, 1536), (1536, 576), (576, 49152)], 1024, 8192),
    "Llama 8B": ([(4096, 4096), (4096, 1024), (4096, 14336), (14336, 4096)], 128, 8192),
}
Sides = dict[str, Callable[[], float]]


def timed(
    work: Callable[[], object], context: Callable[[], object] = contextlib.nullcontext, repeats: int = 1
) -> float:
    synchronize = torch.cuda.synchronize if ON_GPU else lambda: None
    with context():
        if repeats > 1:
            work()  # entering a context is paid once a step, and is measured on its own
        synchronize()
        start = time.perf_counter()
        for _ in range(repeats):
            work()
        synchronize()
        return (time.perf_counter() - start) / repeats


def rounds_of(sides: Sides, rounds: int, seconds: float = float("inf")) -> dict[str, list[float]]:
    times, end = {name: [] for name in sides}, time.perf_counter() + seconds
    for done in range(rounds):
        if done < 3 or time.perf_counter() < end:
            for name in random.sample(list(sides), len(sides)):
                times[name].append(sides[name]())
    return times


def speed_ups(base: list[float], times: list[float]) -> list[float]:
    """Quartiles, of ratios within a round."""
    return statistics.quantiles([a / b for a, b in zip(base, times, strict=True)], method="inclusive")


def operands(tokens: int, inputs: int, outputs: int, dtype: torch.dtype) -> Iterator[list[tuple]]:
    """For forward and both gradients: enough copies to leave the cache."""
    copies = cache_bytes(DEVICE) // (dtype.itemsize * (tokens + outputs) * inputs) + 1
    x, weight, gradient = (
        torch.rand(copies, *shape, device=DEVICE).sub_(0.5).to(dtype)
        for shape in ((tokens, inputs), (outputs, inputs), (tokens, outputs))
    )
    for a, b in ((x, weight.mT), (gradient, weight), (gradient.mT, x)):
        yield list(zip(a, b, strict=True))


@contextlib.contextmanager
def tunableop() -> Iterator[None]:
    torch.cuda.tunable.set_filename(os.devnull)
    torch.cuda.tunable.enable(True)
    yield
    torch.cuda.tunable.enable(False)


def compare(pairs: list[tuple], path: Path, seconds: float) -> dict[str, float]:
    """Speed-ups over the default, and the seconds that tuning took."""
    turns, (a, b) = itertools.cycle(pairs), pairs[0]
    repeats = 10 if ON_GPU else 1 + int(2e9 / (a.numel() * b.shape[1]))  # small products run back to back

    def side(multiply: Callable[..., object], context: Callable[[], object] = contextlib.nullcontext):
        return functools.partial(timed, lambda: multiply(*next(turns)), context, repeats)

    def through(kernel: Callable[[Gemm], object]) -> Callable[..., object]:
        return lambda a, b: kernel(Gemm(a, b, a.new_empty(len(a), b.shape[1])))

    sides = {"default": side(torch.mm), "leantrain": side(torch.mm, lambda: tuning(path))}
    if ON_GPU:
        torch.compiler.reset()
        compiled = torch.compile(lambda a, b: a @ b, mode="max-autotune-no-cudagraphs", dynamic=False)
        sides |= {"TunableOp": side(torch.mm, tunableop), "max-autotune": side(compiled)}
    first_calls = {f"{name}, s to tune": timed(run) for name, run in sides.items()}
    usual = first_calls.pop("default, s to tune")
    problem, rivals = problem_of(Gemm(a, b, a.new_empty(len(a), b.shape[1]))), {}
    for name, candidate in candidates_for(problem, DEVICE).items():
        with contextlib.suppress(Exception):
            run = side(through(candidate.kernel), plain_torch)
            rivals[name] = (min(run(), run()) if ON_GPU else run()), run
    # Those that take twice the least time in a first call cannot be the best.
    least = min(sides["leantrain"](), *(first for first, _ in rivals.values()))
    times = rounds_of(
        sides | {name: run for name, (first, run) in rivals.items() if first < 2 * least}, 41, seconds
    )
    over_ours = [
        speed_ups(times["leantrain"], times[name])[1] for name in ("default", *rivals) if name in times
    ]
    gains = {name: speed_ups(times["default"], times[name])[1] for name in sides if name != "default"}
    return (
        gains
        | {"best candidate": max(over_ours)}
        | {name: time - usual for name, time in first_calls.items()}
    )


def shapes(folder: Path, options: argparse.Namespace) -> None:
    end, is_first = time.perf_counter() + 60 * options.minutes, True
    for name, dtype in itertools.product(options.models, options.dtypes):
        (layers, *tokens), rows = MODELS[name], []
        for pairs in itertools.chain.from_iterable(
            operands(options.tokens or tokens[ON_GPU], *layer, getattr(torch, dtype)) for layer in layers
        ):
            rows.append(compare(pairs, folder / "shapes.csv", options.seconds))
            if is_first:
                print("\n| | shapes |", " | ".join(rows[0]), "|\n" + "| --- " * (2 + len(rows[0])) + "|")
                is_first = False
            if options.details:
                (a, b), choice = pairs[0], tuning_report().lines[-1].choice
                print_summary(f"{len(a)} x {len(b)} x {b.shape[1]}, {choice}", rows[-1:])
            if time.perf_counter() > end:
                print_summary(f"{name}, {dtype}, until the time was up", rows)
                return
        print_summary(f"{name}, {dtype}", rows)


def print_summary(label: str, rows: list[dict[str, float]]) -> None:
    def cell(column: str) -> str:
        values = [row[column] for row in rows]
        if "tune" in column.split():
            return f"{sum(values):.0f}"
        return f"{statistics.median(values):.2f}" + f" ({min(values):.2f} to {max(values):.2f})" * (
            len(rows) > 1
        )

    print(f"| {label} | {len(rows)} |", " | ".join(map(cell, rows[0])), "|", flush=True)


def steps(folder: Path) -> None:
    print("\n| MLP step | default ms | speed-up | kernels |\n| --- | --- | --- | --- |")
    width, tokens = (4096, 8192) if ON_GPU else (1024, 1024)
    for dtype in (torch.float32, torch.bfloat16):
        layers = [(nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)) for _ in range(2)]
        model = nn.Sequential(*itertools.chain(*layers)).to(DEVICE, dtype)
        x, optimizer = torch.randn(tokens, width).to(DEVICE, dtype), torch.optim.SGD(model.parameters(), 1e-3)

        def step(
            model: nn.Module = model, x: torch.Tensor = x, optimizer: torch.optim.SGD = optimizer
        ) -> None:
            model(x).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()

        context = functools.partial(tuning, folder / f"{dtype}.csv")
        sides = {"default": functools.partial(timed, step), "tuned": functools.partial(timed, step, context)}
        rounds_of(sides, 1)
        times = rounds_of(sides, 15, 60)
        low, middle, high = speed_ups(times["default"], times["tuned"])
        kernels = ", ".join(sorted({line.choice for line in tuning_report().lines}))
        milliseconds = 1000 * statistics.median(times["default"])
        print(
            f"| {str(dtype)[6:]} | {milliseconds:.0f} | {middle:.2f} ({low:.2f} to {high:.2f}) | {kernels} |",
            flush=True,
        )


def overhead(folder: Path) -> None:
    a, context = torch.ones(8, 8, device=DEVICE), functools.partial(tuning, folder / "small.csv")
    for name, call in (("mm", lambda: torch.mm(a, a)), ("addmm", lambda: torch.addmm(a, a, a))):
        sides = {"default": contextlib.nullcontext, "tuned": context}
        times = rounds_of({side: functools.partial(timed, call, c, 2000) for side, c in sides.items()}, 15)
        added = statistics.median(times["tuned"]) - statistics.median(times["default"])
        print(f"\nAdded to a call of {name}: {1e6 * added:.1f} microseconds")
    print(f"Entering and leaving: {1e6 * timed(lambda: timed(int, context), repeats=500):.0f} microseconds")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--only", nargs="+", choices=(parts := ["shapes", "steps", "overhead"]), default=parts
    )
    parser.add_argument(
        "--seconds", type=float, default=0.5 if ON_GPU else 4, help="of timing for each shape"
    )
    parser.add_argument("--details", action="store_true", help="a line for each shape")
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--dtypes", nargs="+", default=["float32", "bfloat16"])
    parser.add_argument("--tokens", type=int)
    parser.add_argument("--minutes", type=float, default=float("inf"), help="after which no shape is begun")
    options = parser.parse_args()
    print(", ".join(f"{key} {value}" for key, value in machine_of(DEVICE).keys().items()))
    with tempfile.TemporaryDirectory() as folder:
        if "shapes" in options.only:
            shapes(Path(folder), options)
        if "steps" in options.only:
            steps(Path(folder))
        if "overhead" in options.only:
            overhead(Path(folder))


if __name__ == "__main__":
    main()
