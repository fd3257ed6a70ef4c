"""Saving and loading a model with AdamW's state, beside torch.distributed.checkpoint, which checks nothing.

The files stay in the page cache, where the checksums weigh most. Prints a Markdown table.
"""

import argparse
import random
import statistics
import tempfile
import time
import warnings
from pathlib import Path

import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

from leantrain_fsdp import load_checkpoint, save_checkpoint


def torchs_save(folder: Path, model: torch.nn.Module, optimizer: torch.optim.Optimizer) -> None:
    dcp.save(
        dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True)), checkpoint_id=folder
    )


def torchs_load(folder: Path, model: torch.nn.Module, optimizer: torch.optim.Optimizer) -> None:
    optimizer.state.clear()  # as in a run that resumes
    weights, state = get_state_dict(model, optimizer)
    dcp.load({"model": weights, "optimizer": state}, checkpoint_id=folder)
    set_state_dict(model, optimizer, model_state_dict=weights, optim_state_dict=state)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=9)
    rounds = parser.parse_args().rounds
    warnings.filterwarnings("ignore", "torch.distributed is disabled|Detected an existing checkpoint")
    model = torch.nn.Sequential(*(torch.nn.Linear(2048, 2048) for _ in range(16)))
    optimizer = torch.optim.AdamW(model.parameters())
    model(torch.ones(2048)).sum().backward()
    optimizer.step()
    optimizer.zero_grad()
    size = 3 * sum(parameter.nbytes for parameter in model.parameters())
    print(
        f"| {size / 2**20:.0f} MiB | leantrain, ms | torch, ms | ratio (quartiles) |\n" + "| --- " * 4 + "|"
    )
    with tempfile.TemporaryDirectory() as folder:
        for name, ways in {
            "save": (save_checkpoint, torchs_save),
            "load": (load_checkpoint, torchs_load),
        }.items():
            times: tuple[list[float], list[float]] = [], []
            for side in (side for _ in range(rounds) for side in random.sample((0, 1), 2)):
                start = time.perf_counter()
                ways[side](Path(folder, str(side)), model, optimizer)
                times[side].append(1000 * (time.perf_counter() - start))
            low, ratio, high = statistics.quantiles([a / b for a, b in zip(*times, strict=True)])
            ours, theirs = map(statistics.median, times)
            print(f"| {name} | {ours:,.0f} | {theirs:,.0f} | {ratio:.2f} ({low:.2f} to {high:.2f}) |")


if __name__ == "__main__":
    main()
