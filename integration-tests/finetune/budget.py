"""Turn a budget for the whole run into a plan for its largest step."""

import hashlib
import math
import os
import sys
from collections.abc import Callable, Iterable
from typing import NamedTuple, NoReturn, TypeVar

import torch

import leantrain_gemm
from leantrain_compile import find_blocks
from leantrain_sac import BudgetError, Plan, plan
from options import RANK, RANKS, Options

MIB = 2**20
_Value = TypeVar("_Value")
# The options on which a step's memory depends.
_DECISIVE = "model batch_size lora qlora bf16 memory_budget no_chunk no_compile no_tune shard"


class Fit(NamedTuple):
    plan: Plan
    peak: int  # of the whole run
    reused: bool


def fit_budget(model: torch.nn.Module, step: Callable[[], object], length: int, options: Options) -> Fit:
    """Plan for `step`, or load the plan of an equal run, and apply it."""
    blocks, trained = find_blocks(model), [p for p in model.parameters() if p.requires_grad]
    weights = _bytes([*model.parameters(), *model.buffers(), *_quantization_scales(model)])
    # Shards are uneven, and all ranks must come to the same room, plan and refusal.
    weights, state = max(_of_each_rank((weights, 2 * _bytes(trained))), key=sum)  # the state is AdamW's
    workspace = 0 if options.no_tune else min(32 * MIB, max(0, options.memory_budget - weights - state) // 32)
    room = options.memory_budget - weights - state - workspace
    parts = f"Weights take {weights / MIB:.1f} MiB and AdamW's state {state / MIB:.1f} MiB"
    if room <= 1:
        _refuse(f"{parts}, before any step.", options)
    leantrain_gemm.settings.workspace_mib = workspace / MIB
    leantrain_gemm.settings.scratch_mib = min(1024, room / MIB)

    decisive = [getattr(options, name) for name in _DECISIVE.split()]
    key = repr(
        (decisive, options.accumulate > 1, options.device.type, length, room, RANKS, torch.__version__)
    )
    path = options.output / "plans" / f"{hashlib.sha256(key.encode()).hexdigest()[:12]}.json"
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # else the profiler announces each start and stop
    if not (reused := all(_of_each_rank(path.exists()))) and RANK == 0:
        print(f"Planning for {options.batch_size} x {length} tokens. This runs a few steps.", file=sys.stderr)
    try:
        found = Plan.load(path) if reused else plan(model, blocks, step, room)
        found.apply(blocks)
    except BudgetError as error:
        needed = (
            weights + state + error.smallest + min(32 * MIB, error.smallest // 30) * (not options.no_tune)
        )
        _refuse(
            f"This run needs {math.ceil(10 * needed / MIB) / 10}MiB. {parts}. The rest is for the step on "
            f"{options.batch_size} x {length} tokens, which --batch-size and --max-length make smaller.",
            options,
        )
    except ValueError as error:
        sys.exit(f"{error}\nDelete {path} to plan again." if path.exists() else str(error))
    if RANK == 0 and not reused:
        path.parent.mkdir(exist_ok=True)
        found.save(path)
    return Fit(found, weights + state + (found.measured_peak or room), reused)


def _of_each_rank(value: _Value) -> list[_Value]:
    values = [value] * RANKS
    if RANKS > 1:
        torch.distributed.all_gather_object(values, value)
    return values


def _refuse(reason: str, options: Options) -> NoReturn:
    leaner = "" if options.qlora else f", or use {'--qlora' if options.lora else '--lora or --qlora'}"
    given = f"{options.memory_budget / MIB:,.1f} MiB"
    sys.exit(f"A --memory-budget of {given} is too small. {reason} Raise it{leaner}.")


def _quantization_scales(model: torch.nn.Module) -> list[torch.Tensor]:
    return [p.quant_state.absmax for p in model.parameters() if getattr(p, "quant_state", None) is not None]


def _bytes(tensors: Iterable[torch.Tensor]) -> int:
    """Of this rank's shards."""
    return sum((tensor.to_local() if hasattr(tensor, "to_local") else tensor).nbytes for tensor in tensors)
