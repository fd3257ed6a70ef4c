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


def compare(title: str, arguments: list[object], peers: dict[str, list[object]]) -> None:
    print(f"\n| {title} | tokens/s | / stock | wall s | tokens / wall s | peak MiB | loss error |")
    print("| --- " * 7 + "|")
    # Tuned GEMMs gain much on one processor and nothing on the next, so they stand apart, among the peers.
    ours = [RECIPE, *arguments, "--no-tune"]
    commands = {"`--stock`": [RECIPE, *arguments, "--stock"], "leantrain": ours, **peers}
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


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=(parts := ["short", "long", "readme"]), default=parts)
    parser.add_argument(
        "--trl", nargs="*", choices=SETTINGS, default=list(SETTINGS), help="its settings to try"
    )
    parser.add_argument("--steps", type=int, default=60, help="of the long run")
    parser.add_argument("--tuned", action="store_true", help="also run the recipe with tuned GEMMs")
    options = parser.parse_args()
    transformers.AutoModelForCausalLM.from_pretrained(MODEL)
    transformers.AutoTokenizer.from_pretrained(MODEL)
    with tempfile.TemporaryDirectory() as folder:
        data = instructions.write(Path(folder, "instructions.jsonl"))
        for part, steps in (("short", 10), ("long", options.steps)):
            if part in options.only:
                common = ["--data", data, "--steps", steps]
                peers = {f"TRL, {name}": [HERE / "sft_peer.py", name, *common] for name in options.trl}
                arguments = [*common, "--lora", "--batch-size", 8]
                if options.tuned:
                    peers["leantrain, with tuned GEMMs"] = [RECIPE, *arguments]
                compare(f"{steps} steps", arguments, peers)
    if "readme" in options.only:
        command = re.search(r"nox -s finetune -- (.*)", (HERE.parents[1] / "README.md").read_text())[1]
        compare("The README's command", shlex.split(command), {})


if __name__ == "__main__":
    main()
