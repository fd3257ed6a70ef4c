"""Compile time from cold caches, and the speed after it, beside the peers. Prints Markdown tables.

The model has the shape of SmolLM2-135M and random weights. Each way to compile runs in a process of its
own, with empty caches.
"""

import argparse
import copy
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time

import torch
import transformers
from accelerate.utils import compile_regions

from leantrain_compile import compile_model

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
BATCH_SIZE = 8 if DEVICE.type == "cuda" else 1
LENGTHS = [128, *range(33, 160, 7)]
STEADY_LENGTHS = (128, 1024)


def smollm2() -> torch.nn.Module:
    config = transformers.LlamaConfig(
        vocab_size=49152, hidden_size=576, intermediate_size=1536, num_hidden_layers=30,
        num_attention_heads=9, num_key_value_heads=3, tie_word_embeddings=True, rms_norm_eps=1e-5,
    )  # fmt: skip
    torch.manual_seed(0)
    dtype = torch.bfloat16 if DEVICE.type == "cuda" else torch.float32
    with DEVICE:
        return transformers.AutoModelForCausalLM.from_config(config, dtype=dtype)


def each_layer(model: torch.nn.Module) -> torch.nn.Module:
    for layer in model.model.layers:
        layer.compile()
    return model


WAYS = {
    "`compile_model`": compile_model,
    "`.compile()` on each layer": each_layer,
    "accelerate's `compile_regions`": compile_regions,
    "`torch.compile(model)`": torch.compile,
}


def step_seconds(model: torch.nn.Module, length: int) -> float:
    ids = torch.randint(49152, (BATCH_SIZE, length), device=DEVICE)
    start = time.perf_counter()
    # With the default cache, the peers would compile each layer anew and soon give up.
    loss = model(ids, labels=ids, use_cache=False).loss
    loss.backward()
    model.zero_grad()
    loss.item()  # waits for the device
    return time.perf_counter() - start


def measure(way: str, lengths: list[int]) -> dict[str, float]:
    """Compile time is what the first pass over the lengths takes longer than the second."""
    model = smollm2()
    start = time.perf_counter()
    model = WAYS[way](model)
    step_seconds(model, lengths[0])
    first_step = time.perf_counter() - start
    first_pass = first_step + sum(step_seconds(model, length) for length in lengths[1:])
    second_pass = sum(step_seconds(model, length) for length in lengths)
    graphs = torch._dynamo.utils.counters["stats"]["unique_graphs"]
    return {"first_step": first_step, "compiling": first_pass - second_pass, "graphs": graphs}


def measure_cold(way: str, lengths: int) -> dict[str, float]:
    with tempfile.TemporaryDirectory() as folder:
        # Precompiled headers go to the temporary folder, wherever inductor's cache is.
        caches = dict.fromkeys(("TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR", "TMPDIR"), folder)
        command = [sys.executable, __file__, "--child", way, str(lengths)]
        return json.loads(subprocess.check_output(command, env=os.environ | caches).splitlines()[-1])


def cold(rounds: int) -> None:
    print("| | s to the first step | s compiling over 20 lengths | graphs |\n| --- | --- | --- | --- |")
    regional = list(WAYS)[:-1]
    runs = [{way: measure_cold(way, len(LENGTHS)) for way in regional} for _ in range(rounds)]
    for way in regional:
        first_step, compiling, graphs = zip(*(run[way].values() for run in runs), strict=True)
        print(f"| {way} | {spread(first_step, 1)} | {spread(compiling, 1)} | {max(graphs)} |", flush=True)


def whole(rounds: int) -> None:
    """Once, and on one length: it takes longer than all the rest."""
    way = list(WAYS)[-1]
    print(f"| {way} | {measure_cold(way, 1)['first_step']:.1f} | not measured | |", flush=True)


def steady(rounds: int) -> None:
    print("\n| tokens in a step | eager, ms | `compile_model`, ms | speed-up |\n| --- | --- | --- | --- |")
    eager = smollm2()
    models = eager, compile_model(copy.deepcopy(eager), strict=True)
    for length in STEADY_LENGTHS:
        turns = [[1000 * step_seconds(model, length) for model in models] for _ in range(1 + 3 * rounds)]
        plain, compiled = zip(*turns[1:], strict=True)
        gain = statistics.median(plain) / statistics.median(compiled)
        print(f"| {BATCH_SIZE} x {length:,} | {spread(plain, 0)} | {spread(compiled, 0)} | {gain:.2f} |")


def spread(samples: tuple[float, ...], digits: int) -> str:
    median, low, high = (f"{pick(samples):,.{digits}f}" for pick in (statistics.median, min, max))
    return f"{median} ({low} to {high})" if len(samples) > 1 else median


def main() -> None:
    sections = {section.__name__: section for section in (cold, whole, steady)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=sections, default=list(sections))
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--child", nargs=2, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.child:
        print(json.dumps(measure(arguments.child[0], LENGTHS[: int(arguments.child[1])])))
        return
    hardware = torch.cuda.get_device_name() if DEVICE.type == "cuda" else f"{torch.get_num_threads()} threads"
    versions = f"torch {torch.__version__}, transformers {transformers.__version__}"
    print(f"{hardware}, {versions}. Medians and ranges.\n")
    for name in arguments.only:
        sections[name](arguments.rounds)


if __name__ == "__main__":
    main()
