"""Plans beside torch's own ways to save memory, at several budgets. Prints Markdown tables.

A budget is a share of the step's peak without any checkpointing, with gradients already allocated.
At each, the plan meets the least recomputing setting that fits of each family of peers. All are timed in
alternation, and the fastest of them is shown.
"""

import argparse
import functools
import platform
import random
import statistics
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import Any

import torch
from torch._functorch import config as functorch_config
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts
from torch.utils.flop_counter import FlopCounterMode

from leantrain_sac import BudgetError, Plan, Policy, measure_peak, plan, remove_policy
from leantrain_sac._budget.cost_model import CostModel
from leantrain_sac._planning.peak_check import PeakCheck
from leantrain_sac._planning.runner import Runner
from subjects import DEVICE, ON_GPU, SUBJECTS, Subject, llama

SHARES = (0.7, 0.5, 0.35, 0.2)
COLUMNS = (
    "budget",
    "peak / budget",
    "prediction",
    "planning",
    "time",
    "best peer",
    "time / peer's",
    "extra FLOPs",
)
RATIOS = (0.0, 0.1, 0.2, 0.35, 0.5, 0.7, 0.9)
GEMMS = [
    getattr(torch.ops.aten, name).default for name in ("mm", "addmm", "bmm", "convolution", "_grouped_mm")
]
SAVE_GEMMS = {"context_fn": functools.partial(create_selective_checkpoint_contexts, GEMMS)}

Setting = Callable[[], AbstractContextManager[None]]


@contextmanager
def forwards_replaced(blocks: list[torch.nn.Module], forward: Callable[..., Any]) -> Iterator[None]:
    for block in blocks:
        block.forward = functools.partial(forward, block)
    try:
        yield
    finally:
        for block in blocks:
            del block.forward


def plain_forward(block: torch.nn.Module, *args: Any, **kwargs: Any) -> Any:
    return type(block).forward(block, *args, **kwargs)


def checkpointed(**options: Any) -> Callable[..., Any]:
    return lambda *args, **kwargs: checkpoint(plain_forward, *args, use_reentrant=False, **options, **kwargs)


class Contest:
    """Under compile each block is compiled on its own, for the plan and for its peers alike."""

    def __init__(self, subject: Subject, compiled: bool) -> None:
        self.subject, self.compiled = subject, compiled
        self.plain = self._compile(plain_forward)

    def _compile(self, forward: Callable[..., Any], ratio: float = 1.0) -> Callable[..., Any]:
        if not self.compiled:
            return forward

        def run(*args: Any, **kwargs: Any) -> Any:
            return forward(*args, **kwargs)

        # Dynamo keeps graphs by code object, and does not guard on the ratio.
        run.__code__ = run.__code__.replace(co_name=f"run_{id(run)}")
        return functorch_config.patch(activation_memory_budget=ratio)(torch.compile(run, dynamic=False))

    def peers(self) -> dict[str, Setting]:
        blocks, full = self.subject.blocks, self._compile(checkpointed())
        settings = {
            "every block": (blocks, full),
            "save GEMMs": (blocks, self._compile(checkpointed(**SAVE_GEMMS))),
        }
        for n in (2, 3, 4):
            settings[f"1 block in {n}"] = blocks[::n], full
        for n in (3, 4, 6):
            settings[f"{n - 1} blocks in {n}"] = [b for i, b in enumerate(blocks, 1) if i % n], full
        for ratio in RATIOS if self.compiled else ():
            settings[f"ratio {ratio}"] = blocks, self._compile(plain_forward, ratio)
        return {name: functools.partial(self.setting, *setting) for name, setting in settings.items()}

    @contextmanager
    def setting(self, blocks: Any = (), forward: Any = None) -> Iterator[None]:
        others = [block for block in self.subject.blocks if block not in blocks]
        with forwards_replaced(blocks, forward), forwards_replaced(others, self.plain):
            yield

    @contextmanager
    def ours(self, found: Plan | None) -> Iterator[None]:
        blocks = self.subject.blocks
        for block in blocks if self.compiled else ():
            block.compile(dynamic=False)
        if found is not None:
            found.apply(blocks)
        try:
            yield
        finally:
            for block in remove_policy(blocks):
                block._compiled_call_impl = None

    def seconds(self, setting: Setting) -> float:
        synchronize = torch.cuda.synchronize if ON_GPU else lambda: None
        self.subject.model.zero_grad(set_to_none=False)
        with setting():
            synchronize()
            start = time.perf_counter()
            self.subject.step()
            synchronize()
            return time.perf_counter() - start

    def peak(self, setting: Setting) -> int:
        self.seconds(setting)
        with setting():
            return measure_peak(self.subject.step, DEVICE)

    def gemm_flops(self, setting: Setting) -> int:
        with setting(), FlopCounterMode(display=False) as counter:
            self.subject.step()
        counts = counter.get_flop_counts()["Global"]
        return sum(flops for op, flops in counts.items() if "attention" not in str(op))

    def times(self, settings: dict[Any, Setting], rounds: int) -> dict[Any, list[float]]:
        """Each round runs every setting once, in a new order."""
        shuffler, samples = random.Random(0), {name: [] for name in settings}
        for _ in range(rounds):
            for name in shuffler.sample(list(settings), len(settings)):
                samples[name].append(self.seconds(settings[name]))
        return samples


def ratios(times: list[float], base: list[float]) -> list[float]:
    """Quartiles of the ratio within a round, which the machine's drift does not reach."""
    return statistics.quantiles([a / b for a, b in zip(times, base, strict=True)])


def compare(name: str, compiled: bool, shares: list[float], rounds: int) -> None:
    torch.compiler.reset()
    torch.manual_seed(0)
    with DEVICE:
        contest = Contest(subject := SUBJECTS[name](), compiled)
    peers, plain_peak = contest.peers(), contest.peak(contest.setting)
    peaks = {peer: contest.peak(setting) for peer, setting in peers.items()}
    for share in shares:
        budget, label = int(share * plain_peak), f"| {name} | {share} |"
        fitting = sorted((peer for peer in peers if peaks[peer] <= budget), key=peaks.get)
        rivals = list({"block" if "block" in peer else peer.split()[0]: peer for peer in fitting}.values())
        try:
            with contest.ours(None):
                start = time.perf_counter()
                found = plan(*subject, budget, gradients_allocated=True)
                planning = time.perf_counter() - start
        except BudgetError as error:
            print(
                label,
                f"needs {error.smallest / plain_peak:.2f} | | | | {', '.join(rivals) or 'none fits'} | | |",
                flush=True,
            )
            continue
        settings = {"plain": contest.setting, "ours": functools.partial(contest.ours, found)}
        settings |= {rival: peers[rival] for rival in rivals}
        peak, times = contest.peak(settings["ours"]), contest.times(settings, rounds)
        against = {rival: ratios(times["ours"], times[rival]) for rival in rivals}
        best = max(rivals, key=lambda rival: against[rival][1], default=None)
        flops = {
            side: contest.gemm_flops(settings[side])
            for side in ("plain", "ours", best)
            if side and not compiled
        }
        cells = [
            f"{peak / budget:.3f}",
            f"{found.predicted_peak / peak - 1:+.1%}",
            "" if compiled else f"{planning / statistics.median(times['ours']):.1f}",
            f"{ratios(times['ours'], times['plain'])[1]:.2f}",
            best or "none fits",
            "{1:.2f} ({0:.2f} to {2:.2f})".format(*against[best]) if best else "",
            " / ".join(f"{flops[side] / flops['plain'] - 1:.1%}" for side in flops if side != "plain"),
        ]
        print(label, " | ".join(cells), "|", flush=True)


def solving() -> None:
    with DEVICE:
        subject = llama(layers=120)
    runner = Runner(subject.model, subject.blocks, subject.step, subject.model.zero_grad, None, None)
    profile = runner.log((*[Policy()] * 120, None))
    for share in SHARES:
        start = time.perf_counter()
        model = CostModel(profile, runner.facts, by_block=True)
        model.solve(int(share * model.peak(model.uniformly(None))))
        print(f"Solving for 120 blocks at {share}: {time.perf_counter() - start:.2f} s")


def hardware() -> str:
    cpuinfo = Path("/proc/cpuinfo")
    lines = cpuinfo.read_text().splitlines() if cpuinfo.exists() else []
    cpu = next((line.split(": ")[1] for line in lines if line.startswith("model name")), platform.machine())
    device = torch.cuda.get_device_name() if ON_GPU else f"{cpu}, {torch.get_num_threads()} threads"
    return f"{device}, torch {torch.__version__}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=SUBJECTS, default=list(SUBJECTS))
    parser.add_argument(
        "--only", nargs="+", choices=(parts := ["eager", "compiled", "solving"]), default=parts
    )
    parser.add_argument("--shares", nargs="+", type=float, default=SHARES)
    parser.add_argument("--rounds", type=int, default=15)
    options = parser.parse_args()
    print(hardware())
    # A run checks its steps 1, 2, 4, 8 and so on. Here a plan is applied anew for each step that is timed.
    PeakCheck.run = lambda _, block, call, inputs: call()
    # Without this, torch's checkpoint around a transformers layer is a graph break, and runs eagerly.
    torch._dynamo.config.skip_fwd_side_effects_in_bwd_under_checkpoint = True
    torch._dynamo.config.recompile_limit = 64  # one process tries the policies of all budgets
    for mode in ("eager", "compiled"):
        if mode in options.only:
            print(f"\n| {mode} | {' | '.join(COLUMNS)} |\n" + "| --- " * (1 + len(COLUMNS)) + "|")
            for name in options.models:
                compare(name, mode == "compiled", options.shares, options.rounds)
    if "solving" in options.only and not ON_GPU:
        solving()


if __name__ == "__main__":
    main()
