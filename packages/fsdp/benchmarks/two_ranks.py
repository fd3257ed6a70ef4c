"""A training step in each mode, beside `fully_shard` by hand, on two ranks. Prints Markdown tables."""

import argparse
import copy
import os
import random
import statistics
import tempfile
import time
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
import transformers
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.fsdp import fully_shard

from leantrain_fsdp import dry_run, shard, trace_report

RANKS, CLASSES, LENGTH = 2, 4096, 512
ON_GPUS = torch.cuda.device_count() >= RANKS
WIDTH = 2048 if ON_GPUS else 384


def llama(**sizes: int) -> Any:
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(use_cache=False, **sizes))


def checkpointed(model: Any, compiled: bool) -> nn.ModuleList:
    layers = model.model.layers
    for index, layer in enumerate(layers):
        wrapped = checkpoint_wrapper(layer)
        layers[index] = torch.compile(wrapped, fullgraph=True) if compiled else wrapped
    return layers


def by_hand(model: Any) -> nn.Module:
    mesh = dist.init_device_mesh(model.device.type, (RANKS,))
    for layer in checkpointed(model, compiled=True):
        fully_shard(layer, mesh=mesh)
    return fully_shard(model, mesh=mesh)


WAYS: dict[str, Callable[[Any], nn.Module]] = {
    "`fully_shard` by hand": by_hand,
    "`fsdp2`": lambda model: shard(model, checkpointed(model, compiled=True)),
    "`traced`": lambda model: torch.compile(
        shard(model, checkpointed(model, compiled=False), mode="traced"), fullgraph=True
    ),
}


def local_bytes(tensors: Any) -> int:
    return sum((t.to_local() if hasattr(t, "to_local") else t).nbytes for t in tensors)


class Trainer:
    def __init__(self, model: nn.Module, ids: torch.Tensor) -> None:
        self.model, self.ids, self.optimizer = model, ids, torch.optim.AdamW(model.parameters(), 1e-5)

    def backward(self) -> None:
        self.optimizer.zero_grad()
        self.model(self.ids, labels=self.ids).loss.backward()

    def milliseconds(self) -> float:
        dist.barrier()
        start = time.perf_counter()
        self.backward()
        self.optimizer.step()
        dist.barrier()
        return 1000 * (time.perf_counter() - start)

    def state_bytes(self) -> int:
        states = self.optimizer.state.items()
        return local_bytes(
            t for parameter, state in states for t in (parameter, parameter.grad, *state.values())
        )


def compare(rank: int, store: str, rounds: int) -> None:
    device = torch.device("cuda", rank) if ON_GPUS else torch.device("cpu")
    if ON_GPUS:
        torch.cuda.set_device(device)
    torch.set_num_threads(max(1, (os.cpu_count() or 1) // RANKS))
    dist.init_process_group("nccl" if ON_GPUS else "gloo", store, rank=rank, world_size=RANKS)
    # For every way alike: transformers' attention has a side effect, which would break the checkpoint.
    torch._dynamo.config.skip_fwd_side_effects_in_bwd_under_checkpoint = True
    torch.manual_seed(0)
    sizes = {
        "hidden_size": WIDTH,
        "intermediate_size": WIDTH * 8 // 3 // 64 * 64,
        "num_attention_heads": WIDTH // 64,
    }
    plain = llama(vocab_size=CLASSES, num_hidden_layers=8, **sizes).to(device)
    ids = torch.randint(CLASSES, (RANKS, LENGTH)).to(device)
    trainers = {name: Trainer(way(copy.deepcopy(plain)), ids[rank : rank + 1]) for name, way in WAYS.items()}
    (one_process := Trainer(plain, ids)).backward()
    reports, errors = {}, {}
    for name, trainer in trainers.items():
        reports[name] = trace_report(trainer.backward)
        pairs = zip(trainer.model.parameters(), plain.parameters(), strict=True)
        errors[name] = max(
            (ours.grad.full_tensor() - theirs.grad).abs().max().item() for ours, theirs in pairs
        )
    for trainer in (one_process, *trainers.values(), *trainers.values()):
        trainer.milliseconds()
    shuffler, samples = random.Random(0), {name: [] for name in WAYS}
    for _ in range(rounds):
        for name in shuffler.sample(list(WAYS), len(WAYS)):
            samples[name].append(trainers[name].milliseconds())
    if rank == 0:
        print(
            "| | ms | graphs | MiB sent | state, share of one process's | gradient error |\n"
            + "| --- " * 6
            + "|"
        )
        for name, trainer in trainers.items():
            low, median, high = statistics.quantiles(samples[name], n=4)
            sent = sum(each.bytes for each in reports[name].collectives) / 2**20
            share = trainer.state_bytes() / one_process.state_bytes()
            cells = f"{reports[name].graphs} | {sent:.1f} | {share:.3f} | {errors[name]:.1e}"
            print(f"| {name} | {median:,.0f} ({low:,.0f} to {high:,.0f}) | {cells} |", flush=True)
    dist.destroy_process_group()


def llama_8b_step() -> Callable[[], None]:
    sizes = {
        "hidden_size": 4096,
        "intermediate_size": 14336,
        "num_hidden_layers": 32,
        "num_key_value_heads": 8,
    }
    model = llama(vocab_size=128256, max_position_embeddings=8192, **sizes)
    shard(model, checkpointed(model, compiled=True), param_dtype=torch.bfloat16)
    trainer = Trainer(model, torch.zeros(1, 8192, dtype=torch.int64))

    def step() -> None:
        trainer.backward()
        trainer.optimizer.step()

    return step


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=(parts := ["ranks", "dry-run"]), default=parts)
    parser.add_argument("--rounds", type=int, default=21)
    options = parser.parse_args()
    print(f"torch {torch.__version__}. Medians and quartiles.\n", flush=True)
    if "ranks" in options.only:
        with tempfile.TemporaryDirectory() as folder:
            torch.multiprocessing.spawn(compare, (f"file://{folder}/store", options.rounds), RANKS)
    if "dry-run" in options.only:
        torch._dynamo.config.skip_fwd_side_effects_in_bwd_under_checkpoint = True
        start = time.perf_counter()
        report = dry_run(llama_8b_step, 1024)
        print(f"\nAn 8B Llama at 1,024 ranks, in {time.perf_counter() - start:.0f} s:\n{report}")


if __name__ == "__main__":
    main()
