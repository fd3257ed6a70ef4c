"""Whole training steps of a Llama on a GPU, beside stock, torch by hand, Liger and Unsloth. Prints Markdown.

Exits with a failure if leantrain fails, or if its gradients are further from stock's than rounding explains.
"""

import argparse
import re
import statistics
import time
from collections import Counter
from typing import NamedTuple

import torch
from torch.profiler import DeviceType, ProfilerActivity, profile

from setups import DEVICE, LLAMA_1B, LLAMA_8B, ON_CPU, ON_GPU, Llama
from trials import OURS, SETUPS, Absence, Run, attempt, exit_on_faults, format_bytes, print_header, print_row


class Target(NamedTuple):
    peer: str
    speed: float  # as a multiple of the peer's, on an H100
    in_its_memory: bool


class Case(NamedTuple):
    llama: Llama
    shape: tuple[int, int]
    targets: list[Target]


class Figures(NamedTuple):
    seconds: list[float]
    peak: int
    gradient: list[float]  # a sample of each parameter's, before the first update
    kernels: dict[str, float]  # seconds in a step

    @property
    def median(self) -> float:
        return statistics.median(self.seconds)


BY_HAND = Target("torch by hand", 1.0, in_its_memory=False)
CASES = {
    "1b-long": Case(LLAMA_1B, (2, 4096), [Target("stock", 1.3, True), Target("Liger", 1.1, True)]),
    "1b-short": Case(LLAMA_1B, (1, 512), [BY_HAND]),
    "8b-long": Case(LLAMA_8B, (1, 4096), [Target("Unsloth", 1.0, True)]),
    "8b-short": Case(LLAMA_8B, (1, 512), [BY_HAND]),
}
WARM_UP, ROUNDS, STEPS = (6, 7, 3) if ON_GPU else (3, 2, 1)
# Dense bf16, from the vendors' data sheets. The first name that the device's contains counts.
PEAK_TFLOPS = {"H100 PCIe": 756, "H100 NVL": 835, "H200 NVL": 835, "H100": 989, "H200": 989, "A100": 312}
PEAK_TFLOPS |= {"B200": 2250, "L40S": 362, "MI300X": 1307, "MI325X": 1307}
KINDS = {
    "inductor's kernels": r"^triton_",  # first, since each is named after all operators that went into it
    "attention": r"flash|fmha|sdpa|attention|attn",
    "matrix products": r"gemm|nvjet|cutlass|cublas|Cijk_|::(add|b)?mm",
    "the optimizer": r"(?i)adam|multi_tensor",
    "copies": r"(?i)memcpy|memset|copy",
    "other kernels": "",
}


def train(setup: str, case: Case, budget: int | str) -> Figures:
    run = Run(setup, case.llama, case.shape[1], budget)
    ids = run.batch(*case.shape)

    def seconds_a_step() -> float:
        """Over several steps, in which the host may run ahead."""
        synchronize()
        start = time.perf_counter()
        for _ in range(STEPS):
            run.step(ids)
        synchronize()
        return (time.perf_counter() - start) / STEPS

    with run.trainee.context():
        for _ in range(WARM_UP):  # until `limit_memory` has settled on the graphs that are timed
            run.optimizer.zero_grad()
            run.backward(ids)
        gradient = torch.cat([each.grad.flatten()[:1024].float() for each in run.trained]).tolist()
        run.update()
        for _ in range(WARM_UP):
            run.step(ids)
        seconds = [seconds_a_step() for _ in range(ROUNDS)]
        return Figures(
            seconds, run.peak_of_a_step(ids), gradient, kernels_of(run, ids) if setup == OURS else {}
        )


def synchronize() -> None:
    torch.get_device_module(DEVICE).synchronize()


def kernels_of(run: Run, ids: torch.Tensor) -> dict[str, float]:
    with profile(activities=[ProfilerActivity.CUDA if ON_GPU else ProfilerActivity.CPU]) as profiler:
        run.step(ids)
        synchronize()
    events = [event for event in profiler.key_averages() if not getattr(event, "is_user_annotation", False)]
    if ON_GPU:
        return {e.key: e.self_device_time_total / 1e6 for e in events if e.device_type == DeviceType.CUDA}
    return {event.key: event.self_cpu_time_total / 1e6 for event in events if "::" in event.key}


def peak_flops() -> tuple[float, str]:
    name = torch.cuda.get_device_name() if ON_GPU else ""
    for known, tflops in PEAK_TFLOPS.items():
        if re.search(rf"\b{known}\b", name):
            return 1e12 * tflops, "from its data sheet"
    size, dtype = (8192, torch.bfloat16) if ON_GPU else (512, torch.float32)
    square, times = torch.randn(size, size, dtype=dtype, device=DEVICE), []
    for _ in range(20):
        synchronize()
        start = time.perf_counter()
        square @ square
        synchronize()
        times.append(time.perf_counter() - start)
    del square
    torch.cuda.empty_cache()
    return 2 * size**3 / min(times), "measured on one large product"


class Comparison:
    """Runs the setups one after another, and prints the row of each at once."""

    def __init__(self, case: Case) -> None:
        self.case, self.rows, self.absent = case, dict[str, Figures](), dict[str, Absence]()
        self.peak_flops, source = peak_flops()
        print(f"\nThe device's peak is {self.peak_flops / 1e12:,.1f} TFLOP/s, {source}.")
        print_header("Setup", "tokens/s", "quartiles", "peak", "share of peak FLOPs", "gradient error")

    def add(self, setup: str, name: str, budget: int | str = "auto") -> None:
        outcome = attempt(train, setup, self.case, budget)
        if isinstance(outcome, Absence):
            self.absent[name] = outcome._replace(is_fault=outcome.is_fault or name == OURS)
            return print_row(name, outcome.reason, *[""] * 4)
        self.rows[name], (batch, length) = outcome, self.case.shape
        low, speed, high = statistics.quantiles(
            [batch * length / s for s in outcome.seconds], method="inclusive"
        )
        share = speed * self.case.llama.flops_a_token(length) / self.peak_flops
        cells = f"{speed:,.0f}", f"{low:,.0f} to {high:,.0f}", format_bytes(outcome.peak), f"{share:.1%}"
        return print_row(name, *cells, f"{self.error_of(name):.0e}")

    def error_of(self, name: str) -> float:
        """Relative to the first setup that ran."""
        wanted, got = (torch.tensor(self.rows[each].gradient) for each in (next(iter(self.rows)), name))
        return ((got - wanted).norm() / wanted.norm()).item()

    def ours(self) -> dict[str, Figures]:
        return {name: row for name, row in self.rows.items() if name.startswith(OURS)}

    def wrong_gradients(self) -> list[Absence]:
        # Compiling changes what is rounded, for torch by hand as for us.
        compiled = [2 * self.error_of(name) for name in self.rows if "by hand" in name]
        allowed = max([1e-4 if ON_CPU else 0.05, *compiled])
        wrong = [name for name in self.ours() if not self.error_of(name) <= allowed]
        return [Absence(f"has a gradient error above {allowed:.0e}", is_fault=True) for _ in wrong]

    def judge(self, target: Target) -> tuple[str, str]:
        if target.peer in self.absent:
            return f"{target.peer} {self.absent[target.peer].reason}", "not measured"
        peer = self.rows[target.peer]
        ours = [
            row.median for row in self.ours().values() if not target.in_its_memory or row.peak <= peer.peak
        ]
        speed = peer.median / min(ours, default=float("inf"))
        verdict = "met" if speed >= target.speed else "missed"
        return f"{speed:.2f}x" if ours else "does not fit", verdict if ON_GPU else "not judged in a rehearsal"


def print_profile(figures: Figures) -> None:
    kinds = Counter()
    for kernel, seconds in figures.kernels.items():
        kinds[next(kind for kind, pattern in KINDS.items() if re.search(pattern, kernel))] += seconds
    kinds["waiting for the host"] = max(0, figures.median - kinds.total())
    for title, times in (("Where our step's time goes", kinds), ("Its kernels", Counter(figures.kernels))):
        print_header(title, "ms", "share")
        for name, seconds in times.most_common(12):
            print_row(
                re.sub(r"[^\w:' ]+", " ", name)[:80], f"{1e3 * seconds:.2f}", f"{seconds / kinds.total():.1%}"
            )


def toy_of(case: Case) -> Case:
    llama = case.llama._replace(layers=3, width=32, inner=112, heads=4, classes=256)
    return case._replace(llama=llama, shape=(case.shape[0], case.shape[1] // 16))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("case", choices=CASES)
    case = CASES[parser.parse_args().case]
    case = case if ON_GPU else toy_of(case)
    llama, (batch, length) = case.llama, case.shape
    trained = f"LoRA of rank {llama.rank}" if llama.rank else "trained in full"
    print(f"{llama.layers} layers of width {llama.width:,}, {trained}, on {batch} x {length:,} tokens.")

    comparison = Comparison(case)
    for setup in SETUPS:
        comparison.add(setup, setup)
    rows = comparison.rows
    if peers := [target.peer for target in case.targets if target.in_its_memory]:
        for peer in ("stock, checkpointed", *peers):
            if OURS in rows and peer in rows and rows[peer].peak < rows[OURS].peak:
                comparison.add(OURS, f"{OURS} in the memory of {peer}", rows[peer].peak)
    print_header("Target on an H100", "measured", "outcome")
    for target in case.targets:
        wanted = f"{target.speed}x the speed of {target.peer}" + ", in no more memory" * target.in_its_memory
        print_row(wanted, *comparison.judge(target))
    if OURS in rows:
        print_profile(rows[OURS])
    exit_on_faults([*comparison.absent.values(), *comparison.wrong_gradients()])


if __name__ == "__main__":
    main()
