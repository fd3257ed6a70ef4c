"""Measure the host's time, in steps so small that nothing else counts, each beside torch's own way.

On a GPU with short batches, this time is the step. Prints a Markdown table.
"""

import argparse
import copy
import functools
import random
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

import peft
import torch
import transformers
from torch import nn
from torch.utils import checkpoint

import leantrain_gemm
from leantrain_compile import compile_model, fuse_lora
from leantrain_sac import Policy, apply_policy

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "sim" if hasattr(torch, "sim") else "cpu")
Work = Callable[[], object]


class Race(NamedTuple):
    name: str
    peer: str
    ours: Work
    theirs: Work
    target: float
    calls: int = 1  # that one piece of work makes


class Residual(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.norm, self.up, self.down = nn.LayerNorm(8), nn.Linear(8, 16), nn.Linear(16, 8)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return x + self.down(self.up(self.norm(x)).relu())


def residuals() -> tuple[nn.Module, nn.Module, Callable[[nn.Module], torch.Tensor]]:
    model = nn.Sequential(*(Residual() for _ in range(8))).to(DEVICE)
    x = torch.randn(2, 4, 8, device=DEVICE, requires_grad=True)
    return model, model, lambda model: model(x)


def llama() -> tuple[nn.Module, nn.Module, Callable[[nn.Module], torch.Tensor]]:
    config = transformers.LlamaConfig(
        vocab_size=16, hidden_size=16, intermediate_size=32, num_hidden_layers=8, num_attention_heads=2
    )
    model = transformers.LlamaModel(config).to(DEVICE).train()
    x, positions = torch.randn(2, 4, 16, device=DEVICE), torch.arange(4, device=DEVICE)[None]
    rotation = model.rotary_emb(x.requires_grad_(), positions)

    def run(layers: nn.Module) -> torch.Tensor:
        return functools.reduce(lambda x, layer: layer(x, position_embeddings=rotation), layers, x)

    return model, model.layers, run


SUBJECTS = {"an MLP": residuals, "a Llama layer": llama}


def compiled_calls(backend: str) -> Iterator[Race]:
    for name, make in SUBJECTS.items():
        model, blocks, run = make()
        others = copy.deepcopy(blocks)
        compile_model(model, list(blocks), backend=backend)
        for block in others:
            block.compile(backend=backend)
        ours, theirs = functools.partial(run, blocks), functools.partial(run, others)
        yield Race(f"Calling {name}, compiled", "`block.compile()`", ours, theirs, 1.15, len(blocks))
        ours, theirs = torch.no_grad()(ours), torch.no_grad()(theirs)
        yield Race("The same without gradients", "`block.compile()`", ours, theirs, 1.15, len(blocks))


def eager_steps() -> Iterator[Race]:
    gemms = [torch.ops.aten.mm.default, torch.ops.aten.addmm.default, torch.ops.aten.bmm.default]
    selective = functools.partial(checkpoint.create_selective_checkpoint_contexts, gemms)
    cases = [
        ("`Policy()`", Policy(), "`checkpoint`", checkpoint.noop_context_fn, 1.1),
        ("`save_gemms`", Policy.save_gemms(), "selective `checkpoint`", selective, 0.6),
    ]
    for label, policy, peer, contexts, target in cases:
        for name, make in SUBJECTS.items():
            _, blocks, run = make()
            others = copy.deepcopy(blocks)
            apply_policy(blocks, policy)
            for block in others:
                block.forward = functools.partial(
                    checkpoint.checkpoint, block.forward, use_reentrant=False, context_fn=contexts
                )
            ours, theirs = (functools.partial(step, run, each) for each in (blocks, others))
            yield Race(f"A step of {name} under {label}", peer, ours, theirs, target, len(blocks))


def adapted_steps() -> Iterator[Race]:
    _, blocks, run = llama()
    peft.inject_adapter_in_model(peft.LoraConfig(r=2, target_modules=r".*_proj"), blocks)
    ours, theirs = (functools.partial(step, run, each) for each in (fuse_lora(copy.deepcopy(blocks)), blocks))
    yield Race("A step of a Llama layer under `fuse_lora`", "PEFT", ours, theirs, 1, len(blocks))


def tuned_steps() -> Iterator[Race]:
    """Steps of products too small to gain from tuning. Each side takes 400, so that a second look counts."""
    _, blocks, run = llama()
    path = Path(tempfile.mkdtemp(), "results.csv")

    def steps() -> None:
        for _ in range(400):
            step(run, blocks)

    yield Race("A step under `tuning`", "no tuner", leantrain_gemm.tuning(path)(steps), steps, 1.02, 400)


def step(run: Callable[[nn.Module], torch.Tensor], blocks: nn.Module) -> None:
    run(blocks).sum().backward()


def side_by_side(race: Race, seconds: float) -> tuple[list[float], list[float]]:
    """Alternate at random, so that drift reaches both alike. The device's own time is left out."""
    for _ in range(max(1, 80 // race.calls)):
        race.ours(), race.theirs()
    times, shuffler, end = ([], []), random.Random(0), time.perf_counter() + seconds
    while time.perf_counter() < end or len(times[0]) < 4:
        for side in shuffler.sample((0, 1), 2):
            torch.get_device_module(DEVICE).synchronize()
            start = time.perf_counter()
            (race.theirs if side else race.ours)()
            times[side].append(1e6 * (time.perf_counter() - start) / race.calls)
    return times


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--only", nargs="+", choices=(names := ["compile", "sac", "lora", "gemm"]), default=names
    )
    parser.add_argument("--backend", default="inductor")
    parser.add_argument("--seconds", type=float, default=4, help="for each row")
    options = parser.parse_args()
    torch.set_num_threads(1)
    print("| | leantrain, µs | Peer | µs | Ratio (quartiles) | Target |\n" + "| --- " * 6 + "|")
    parts = {
        "compile": compiled_calls(options.backend),
        "sac": eager_steps(),
        "lora": adapted_steps(),
        "gemm": tuned_steps(),
    }
    for part in options.only:
        for race in parts[part]:
            ours, theirs = side_by_side(race, options.seconds)
            low, ratio, high = statistics.quantiles([a / b for a, b in zip(ours, theirs, strict=True)])
            target = race.target or ""
            print(
                f"| {race.name} | {statistics.median(ours):,.0f} | {race.peer} | "
                f"{statistics.median(theirs):,.0f} | {ratio:.2f} ({low:.2f} to {high:.2f}) | {target} |",
                flush=True,
            )


if __name__ == "__main__":
    main()
