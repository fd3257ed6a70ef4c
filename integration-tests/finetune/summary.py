"""What a run says and draws when it ends."""

import json
import statistics
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

from options import Options

if TYPE_CHECKING:
    from budget import Fit


def summarize(model: torch.nn.Module, fit: "Fit | None", options: Options) -> None:
    steps = [json.loads(line) for line in (options.output / "metrics.jsonl").read_text().splitlines()]
    kind = "allocated" if options.device.type == "cuda" else "resident in the process"
    speed = statistics.median(step["tokens_per_second"] for step in steps)
    lines = {
        "speed": f"{speed:,.0f} tokens/s in the median step",
        "loss": f"{steps[0]['loss']:.4f} to {steps[-1]['loss']:.4f}",
        "peak": f"{max(step['peak_mib'] for step in steps):,} MiB {kind}",
        "recomputed": "nothing, since there is no --memory-budget",
    }
    levels = {}
    if fit is not None:
        levels = {"the budget for tensors": options.memory_budget, "tensors on the largest batch": fit.peak}
        lines["peak"] = (
            f"{fit.peak / 2**20:,.1f} MiB of tensors in a trial on the largest batch, of a budget of "
            f"{options.memory_budget / 2**20:,.1f} MiB; {lines['peak']}"
        )
        lines["recomputed"] = _describe(fit, options.output / "plans")
    if not options.no_compile:
        from leantrain_compile import compile_report

        lines["graphs"] = str(compile_report(model))
    if not options.no_tune:
        from leantrain_gemm import tuning_report

        lines["GEMMs"] = tuning_report().summary
    lines["plot"] = _plot(steps, kind, levels, options.output / "training.png")
    for name, text in lines.items():
        print(f"{name:<11} {text}")


def _describe(fit: "Fit", folder: Path) -> str:
    count = sum(block.policy is not None for block in fit.plan.blocks)
    seconds = sum(block.added_seconds or 0 for block in fit.plan.blocks)
    work = (
        f"parts of {count} of {len(fit.plan.blocks)} blocks, for about {seconds:.2f} s on the largest batch"
    )
    return f"{work if count else 'nothing'}; the plan {'was reused from' if fit.reused else 'is in'} {folder}"


def _plot(steps: list[dict[str, Any]], kind: str, levels: dict[str, int], path: Path) -> str:
    if find_spec("matplotlib") is None:
        return "none, since matplotlib is not installed"
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7, 5), layout="constrained")
    loss, memory = figure.subplots(2, sharex=True)
    numbers = [step["step"] for step in steps]
    loss.plot(numbers, [step["loss"] for step in steps], marker=".")
    loss.set(ylabel="loss")
    memory.plot(numbers, [step["peak_mib"] for step in steps], marker=".", label=kind)
    for (label, level), style in zip(levels.items(), ("r--", "k:"), strict=False):
        memory.plot([numbers[0], numbers[-1]], [level / 2**20] * 2, style, label=label)
    memory.set(xlabel="step", ylabel="peak MiB", ylim=(0, 1.1 * memory.dataLim.ymax))
    memory.locator_params("x", integer=True)
    memory.legend(loc="lower right")
    figure.savefig(path, dpi=120)
    return str(path)
