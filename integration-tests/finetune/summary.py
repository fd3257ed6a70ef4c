"""What a run says and draws when it ends."""

import json
import statistics
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch

from accelerators import allocator_of
from options import RANK, Options, notify
from speedups import Speedups

Steps = list[dict[str, Any]]


def summarize(model: torch.nn.Module, speedups: Speedups, folder: Path, options: Options) -> None:
    if RANK > 0 or not speedups.has_run:
        notify("The checkpoint had reached the run's end. To train on, raise --steps or --epochs.")
        return
    steps = [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]
    kind = "allocated" if allocator_of(options.device) else "resident in the process"
    speed = statistics.median(step["tokens_per_second"] for step in steps)
    tenth = steps[-max(1, len(steps) // 10) :]
    padding = "padded" if options.pad else "without padding"
    lines = {
        "speed": f"{speed:,.0f} tokens/s in the median step, {padding}",
        "loss": f"{statistics.mean(step['loss'] for step in tenth):.4f} in the last tenth of the steps",
        "held out": "nothing. To compare the loss before and after, pass --holdout",
        "peak": f"{max(step['peak_mib'] for step in steps):,} MiB {kind}",
    }
    if steps[-1]["step"] in (losses := held_out_losses(steps)):
        before = f"{losses[0]:.4f} before, and " if 0 in losses else ""
        lines["held out"] = f"a loss of {before}{losses[max(losses)]:.4f} after"
    if not options.pad:
        from leantrain_compile import padding_report

        lines["tokens"] = str(padding_report(model))
    budget = None
    if options.memory_budget != "off":
        from leantrain_sac import memory_report

        budget = (report := memory_report(model)).budget / 2**20
        lines["tensors"] = (
            f"a peak of {report.peak / 2**20:,.1f} MiB, of a budget of {budget:,.1f} MiB; without "
            f"recomputation about {report.plain_peak / 2**20:,.1f} MiB"
        )
        lines["recomputed"] = f"{report.recomputed_share:.0%} of what checkpointing every block would"
    if options.compile is not False:
        lines["graphs"] = "none, as compiling would not have paid; --compile insists"
    if speedups.is_compiled:
        from leantrain_compile import compile_report

        # Evaluations run eagerly on purpose.
        findings = [line for line in str(compile_report(model)).splitlines() if "set_stance" not in line]
        lines["graphs"] = "\n".join(findings)
    if options.tune is not False:
        from leantrain_gemm import tuning_report

        lines["GEMMs"] = tuning_report().summary
    lines["plot"] = "none, since matplotlib is not installed"
    if find_spec("matplotlib"):
        _plot(steps, kind, budget, folder / "training.png")
        lines["plot"] = str(options.output / "training.png")
    for name, text in lines.items():
        print(f"{name:<11} {text}")


def held_out_losses(steps: Steps) -> dict[int, float]:
    losses = {0: steps[0].get("held_out_loss_before")} | {s["step"]: s.get("held_out_loss") for s in steps}
    return {step: loss for step, loss in losses.items() if loss is not None}


def _plot(steps: Steps, kind: str, budget: float | None, path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7, 5), layout="constrained")
    loss, memory = figure.subplots(2, sharex=True)
    numbers = [step["step"] for step in steps]
    loss.plot(numbers, [step["loss"] for step in steps], marker=".", label="each step's batch")
    if losses := held_out_losses(steps):
        loss.plot(list(losses), list(losses.values()), marker="o", label="held out")
    loss.set(ylabel="loss")
    loss.legend()
    memory.plot(numbers, [step["peak_mib"] for step in steps], marker=".", label=kind)
    if budget is not None and budget < 3 * memory.dataLim.ymax:
        memory.axhline(budget, color="red", linestyle="--", label="the budget for tensors")
    memory.set(xlabel="step", ylabel="peak MiB", ylim=(0, max(1, 1.1 * memory.dataLim.ymax)))
    memory.locator_params("x", integer=True)
    memory.legend(loc="lower right")
    figure.savefig(path, dpi=120)
