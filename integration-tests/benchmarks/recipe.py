"""The recipe beside its --stock and TRL's SFTTrainer. Each is a whole process, from cold caches.

Prints a Markdown table for each part, with the median step's tokens a second.
The model is downloaded first, and not timed.
"""

import argparse
import json
import os
import re
import shlex
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import transformers
from matplotlib.figure import Figure

import instructions
from sft_peer import MODEL, SETTINGS

HERE = Path(__file__).parent
RECIPE = HERE.parent / "finetune"


class Run(NamedTuple):
    steps: list[dict[str, float]]
    seconds: float
    summary: str

    def column(self, name: str) -> list[float]:
        return [step[name] for step in self.steps if name in step]


def run(*command: object) -> Run:
    with tempfile.TemporaryDirectory() as folder:
        caches = {
            name: f"{folder}/{name}" for name in ("TORCHINDUCTOR_CACHE_DIR", "HF_DATASETS_CACHE", "TMPDIR")
        }
        Path(caches["TMPDIR"]).mkdir()  # for inductor's precompiled headers
        words, start = [sys.executable, *map(str, command), "--output", folder], time.perf_counter()
        result = subprocess.run(words, env=os.environ | caches, capture_output=True, text=True)
        seconds = time.perf_counter() - start
        if result.returncode:
            sys.exit(result.stderr)
        lines = Path(folder, "metrics.jsonl").read_text().splitlines()
    return Run(list(map(json.loads, lines)), seconds, result.stdout)


def compare(title: str, arguments: list[object], peers: dict[str, list[object]]) -> dict[str, Run]:
    print(f"\n| {title} | tokens/s | / stock | wall s | tokens / wall s | peak MiB | loss error |")
    print("| --- " * 7 + "|")
    commands = {"`--stock`": [RECIPE, *arguments, "--stock"], "leantrain": [RECIPE, *arguments], **peers}
    runs = {}
    for name, command in commands.items():
        runs[name] = each = run(*command)
        stock = runs["`--stock`"]
        speed, base = (statistics.median(one.column("tokens_per_second")) for one in (each, stock))
        errors = [abs(a - b) for a, b in zip(each.column("loss"), stock.column("loss"), strict=False)]
        cells = [f"{speed:.0f}", f"{speed / base:.2f}", f"{each.seconds:.0f}"]
        cells += [f"{sum(each.column('tokens')) / each.seconds:.0f}"]
        cells += [f"{max(each.column('peak_mib')):,}", f"{max(errors):.0e}"] if errors else ["", ""]
        print("|", " | ".join([name, *cells]), "|", flush=True)
    print("\n" + runs["leantrain"].summary)
    return runs


def plot(runs: dict[str, Run], path: Path) -> None:
    figure = Figure(figsize=(6, 3), layout="constrained")
    axes = figure.subplots()
    for name, style in (("`--stock`", "o-"), ("leantrain", "x--")):
        steps = [0] + [step["step"] for step in runs[name].steps if "held_out_loss" in step]
        losses = runs[name].column("held_out_loss_before") + runs[name].column("held_out_loss")
        axes.plot(steps, losses, style, label=f"{name.strip('`')}, in {runs[name].seconds / 60:.1f} min")
        print(f"The held-out loss of {name}: {losses[0]:.5f} to {losses[-1]:.5f}")
    axes.set(xlabel="step", ylabel="held-out loss")
    axes.legend()
    figure.savefig(path, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=(parts := ["short", "long", "readme"]), default=parts)
    parser.add_argument(
        "--trl", nargs="*", choices=SETTINGS, default=list(SETTINGS), help="its settings to try"
    )
    parser.add_argument("--steps", type=int, default=60, help="of the long run")
    parser.add_argument("--plot", type=Path, help="of the long run's held-out loss")
    options = parser.parse_args()
    transformers.AutoModelForCausalLM.from_pretrained(MODEL)
    transformers.AutoTokenizer.from_pretrained(MODEL)
    with tempfile.TemporaryDirectory() as folder:
        data = instructions.write(Path(folder, "instructions.jsonl"))
        held_out = ["--holdout", 32, "--eval-every", 20]
        for part, steps, more in (("short", 10, []), ("long", options.steps, held_out)):
            if part in options.only:
                common = ["--data", data, "--steps", steps]
                peers = {f"TRL, {name}": [HERE / "sft_peer.py", name, *common] for name in options.trl}
                runs = compare(f"{steps} steps", [*common, "--lora", "--batch-size", 8, *more], peers)
                if more and options.plot:
                    plot(runs, options.plot)
    if "readme" in options.only:
        arguments = re.search(r"nox -s finetune -- (.*)", (HERE.parents[1] / "README.md").read_text())[1]
        compare("The README's command", shlex.split(arguments), {})


if __name__ == "__main__":
    main()
