"""Forward and backward of the head's losses, beside their peers in one process. Prints Markdown tables."""

import argparse
import functools
from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F

from leantrain_head import chunk_head, linear_cross_entropy, token_logprobs
from measure import Step, hardware, peak_mib, print_table, time_side_by_side
from peers import Loss, installed_peers

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "sim" if hasattr(torch, "sim") else "cpu")


class Size(NamedTuple):
    tokens: int
    width: int
    classes: int
    dtype: torch.dtype

    def __str__(self) -> str:
        return f"{self.tokens:,} x {self.width:,} x {self.classes:,}"


# The heads of Gemma 2 2B and of SmolLM2-135M.
SIZE = (
    Size(8192, 2304, 256000, torch.bfloat16)
    if DEVICE.type == "cuda"
    else Size(2048, 576, 49152, torch.float32)
)
CURVE_MIB = (4200, 3200, 2048, 1024, 512, 256, 128)
TARGETS = {"4,200 MiB": 1.1, "1,024 MiB": 1.3, "256 MiB": 1.5}  # for the curve on an H100 or H200


class Problem:
    def __init__(self, size: Size, masked: float = 0.0) -> None:
        torch.manual_seed(0)
        like = {"dtype": size.dtype, "device": DEVICE}
        self.hidden = torch.randn(size.tokens, size.width, **like).requires_grad_()
        self.weight = torch.randn(size.classes, size.width, **like).mul_(2 / size.width**0.5).requires_grad_()
        self.target = torch.randint(size.classes, (size.tokens,), device=DEVICE)
        self.target[torch.randperm(size.tokens)[: int(masked * size.tokens)]] = -100

    def step(self, loss: Loss) -> Step:
        inputs = self.hidden, self.weight
        return lambda: torch.autograd.grad(loss(*inputs, self.target), inputs, allow_unused=True)

    def scratch_mib(self, loss: Loss) -> float:
        gradients = sum(gradient.nbytes for gradient in self.step(loss)() if gradient is not None)
        return peak_mib(self.step(loss), DEVICE) - gradients / 2**20

    def exact_weight_gradient(self) -> torch.Tensor:
        """In the next wider dtype, 512 tokens at a time."""
        wide = torch.float64 if self.weight.dtype == torch.float32 else torch.float32
        weight = self.weight.detach().to(wide).requires_grad_()
        for hidden, target in zip(self.hidden.detach().split(512), self.target.split(512), strict=True):
            F.cross_entropy(F.linear(hidden.to(wide), weight), target, reduction="sum").backward()
        return weight.grad / (self.target != -100).sum()


def mean_logprob(hidden: torch.Tensor, weight: torch.Tensor, target: torch.Tensor) -> torch.Tensor:
    return -token_logprobs(hidden, weight, target).mean()


def peers(size: Size, rounds: int, words: Sequence[str] = ("",)) -> None:
    others = {name: loss for name, loss in installed_peers(DEVICE).items() if any(w in name for w in words)}
    losses = {"**leantrain**": linear_cross_entropy, **others}
    full, half = Problem(size), Problem(size, masked=0.5)
    times, half_times = (
        time_side_by_side({name: problem.step(loss) for name, loss in losses.items()}, rounds, DEVICE)
        for problem in (full, half)
    )
    exact, rows = full.exact_weight_gradient(), []
    for name, loss in losses.items():
        error = (full.step(loss)()[1] - exact).norm() / exact.norm()
        rows.append((name, times[name], half_times[name], f"{full.scratch_mib(loss):,.0f}", f"{error:.1e}"))
    print_table(("", "ms", "ms, half masked", "MiB above the gradients", "weight gradient's error"), *rows)


def curve(size: Size, rounds: int) -> None:
    """Time against memory for a 16-bit head, as multiples of the three bare GEMMs."""
    problem = Problem(size._replace(dtype=torch.bfloat16))
    # On a CPU, the GEMMs of a 16-bit head run in fp32.
    hidden, weight = (t.detach().to(size.dtype) for t in (problem.hidden, problem.weight))

    def bare() -> object:
        logits = hidden @ weight.T
        return logits @ weight, logits.T @ hidden

    limits = {f"{mib:,} MiB": mib * 2**20 for mib in (CURVE_MIB if DEVICE.type == "cuda" else (384, 48, 12))}
    losses = {name: functools.partial(linear_cross_entropy, chunk_bytes=n) for name, n in limits.items()}
    losses["a frozen head"] = lambda hidden, weight, target: linear_cross_entropy(
        hidden, weight.detach(), target
    )
    steps = {name: problem.step(loss) for name, loss in losses.items()}
    times = time_side_by_side({"bare": bare, **steps}, rounds, DEVICE)
    rows = [("the three bare GEMMs", times["bare"], "1.00", "", "")]
    for name, loss in losses.items():
        multiple, scratch = times[name].median / times["bare"].median, problem.scratch_mib(loss)
        rows.append((name, times[name], f"{multiple:.2f}", TARGETS.get(name, ""), f"{scratch:,.0f}"))
    print_table(("`chunk_bytes`", "ms", "multiple", "target", "MiB above the gradients"), *rows)


def scaling(size: Size, rounds: int) -> None:
    # Narrow, so that the gradients are small beside any scratch that grows.
    base = size._replace(width=64)
    sizes = base, base._replace(tokens=10 * base.tokens), base._replace(classes=10 * base.classes)
    losses = linear_cross_entropy, mean_logprob
    rows = [(each, *(f"{Problem(each).scratch_mib(loss):,.0f}" for loss in losses)) for each in sizes]
    print_table(("MiB above the gradients", "`linear_cross_entropy`", "`token_logprobs`"), *rows)


def logprobs(size: Size, rounds: int) -> None:
    problem = Problem(size)
    losses = {"`linear_cross_entropy`": linear_cross_entropy, "`token_logprobs`": mean_logprob}
    compare({name: problem.step(loss) for name, loss in losses.items()}, rounds)


def model(size: Size, rounds: int) -> None:
    import transformers

    # No layers, so that nothing dilutes the overhead.
    config = transformers.LlamaConfig(
        vocab_size=size.classes, hidden_size=size.width, num_hidden_layers=0, num_attention_heads=1
    )
    with DEVICE:
        llama = chunk_head(transformers.AutoModelForCausalLM.from_config(config, dtype=size.dtype))
        ids = torch.randint(size.classes, (1, size.tokens))

    def direct() -> torch.Tensor:
        hidden = llama.model(ids, use_cache=False).last_hidden_state
        return linear_cross_entropy(hidden, llama.lm_head.weight, F.pad(ids[:, 1:], (0, 1), value=-100))

    def chunked() -> torch.Tensor:
        return llama(ids, labels=ids, use_cache=False).loss

    def step(loss) -> Step:
        return lambda: torch.autograd.grad(loss(), list(llama.parameters()))

    compare({"the loss called directly": step(direct), "`chunk_head`": step(chunked)}, rounds)


def compare(steps: dict[str, Step], rounds: int) -> None:
    times = time_side_by_side(steps, 3 * rounds, DEVICE)
    first = next(iter(times.values())).median
    print_table(("", "ms", "ratio"), *((name, t, f"{t.median / first:.3f}") for name, t in times.items()))


def main() -> None:
    sections = {section.__name__: section for section in (peers, curve, scaling, logprobs, model)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=sections, default=list(sections))
    parser.add_argument("--rounds", type=int, default=15 if DEVICE.type == "cuda" else 5)
    parser.add_argument("--size", nargs=3, type=int, default=SIZE[:3], help="tokens, width and classes")
    parser.add_argument("--peers", nargs="+", default=[""], help="only those with one of these in their name")
    arguments = parser.parse_args()
    sections["peers"] = functools.partial(peers, words=arguments.peers)
    size = Size(*arguments.size, SIZE.dtype)
    print(f"{size}, {size.dtype}; {hardware(DEVICE)}. Medians and quartiles.\n")
    for name in arguments.only:
        sections[name](size, arguments.rounds)


if __name__ == "__main__":
    main()
