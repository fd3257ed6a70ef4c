"""Train with one setup in a process of its own, so that no peer's patches, memory or crash reach another.

Without a GPU this is a rehearsal: the models are toys, and nothing is compiled to machine code.
"""

import importlib.util
import multiprocessing
import os
import sys
import traceback
from collections.abc import Callable, Iterable
from concurrent.futures import ProcessPoolExecutor
from typing import NamedTuple, TypeVar

import torch

import setups
from leantrain_sac import BudgetError, measure_peak
from setups import DEVICE, ON_CPU, ON_GPU, Llama, Trainee

Result = TypeVar("Result")
BACKEND, HEAD_OPTIONS = ("inductor", {}) if ON_GPU else ("aot_eager", {"chunk_bytes": 2**16})
OURS = "leantrain"
# Each takes the model's sizes, the longest sequence, and a budget. Ours is early, for a time-out to spare it.
SETUPS: dict[str, Callable[[Llama, int, int | str], Trainee]] = {
    "stock": lambda llama, *_: setups.as_it_is(llama.build()),
    OURS: lambda llama, _, budget: setups.lean(llama.build(), budget, BACKEND, **HEAD_OPTIONS),
    "stock, checkpointed": lambda llama, *_: setups.checkpointed(llama.build()),
    "torch by hand": lambda llama, *_: setups.by_hand(llama.build(), chunked=False, backend=BACKEND),
    "torch by hand, checkpointed": lambda llama, *_: setups.by_hand(
        llama.build(), chunked=True, recompute=True, backend=BACKEND
    ),
    "Liger": lambda llama, *_: setups.as_it_is(setups.with_liger(llama)),
    "Liger, checkpointed": lambda llama, *_: setups.checkpointed(setups.with_liger(llama)),
    "Unsloth": lambda llama, length, _: setups.as_it_is(setups.with_unsloth(llama, length)),
}
LIBRARIES = {"Liger": "liger_kernel", "Unsloth": "unsloth"}
OUT_OF_MEMORY = (torch.OutOfMemoryError, BudgetError)

os.environ["HF_HUB_OFFLINE"] = "1"  # importing bitsandbytes or Unsloth would ask the Hub
# CUDA does not survive a fork. A rehearsal's trials are forks of a server that has imported the libraries.
_processes = multiprocessing.get_context("spawn" if ON_GPU else "forkserver")
_processes.set_forkserver_preload(
    ["peft", "bitsandbytes", "transformers.models.llama.modeling_llama", "torch._inductor.compile_fx"]
)


class Absence(NamedTuple):
    """Says why a setup has no figure."""

    reason: str
    is_fault: bool = False


class Run:
    """Whole steps, with AdamW, and on an accelerator under autocast as trainers have it."""

    def __init__(self, setup: str, llama: Llama, length: int, budget: int | str = "auto") -> None:
        self.trainee, self.classes = SETUPS[setup](llama, length, budget), llama.classes
        self.trained = [each for each in self.trainee.model.parameters() if each.requires_grad]
        self.optimizer = torch.optim.AdamW(self.trained, 1e-5, fused=True)

    def batch(self, *shape: int) -> torch.Tensor:
        return torch.randint(self.classes, shape, generator=torch.Generator().manual_seed(0)).to(DEVICE)

    def backward(self, ids: torch.Tensor) -> None:
        with torch.autocast(DEVICE.type, torch.bfloat16, enabled=not ON_CPU):
            loss = self.trainee.loss(ids)
        loss.backward()

    def update(self) -> None:
        self.optimizer.step()
        self.optimizer.zero_grad()

    def step(self, ids: torch.Tensor) -> None:
        self.backward(ids)
        self.update()

    def peak_of_a_step(self, ids: torch.Tensor) -> int:
        """The bytes of all tensors, with the weights and the optimizer's state."""
        above = measure_peak(lambda: self.step(ids), DEVICE)
        if not ON_CPU:
            return above + torch.get_device_module(DEVICE).memory_allocated()
        state = [tensor for each in self.optimizer.state.values() for tensor in each.values()]
        return above + sum(tensor.nbytes for tensor in (*self.trainee.model.parameters(), *state))


def attempt(trial: Callable[..., Result], setup: str, *arguments: object) -> Result | Absence:
    if library := LIBRARIES.get(setup.partition(",")[0]):
        if not ON_GPU:
            return Absence("needs a GPU")
        if not importlib.util.find_spec(library):
            return Absence("is not installed")
    with ProcessPoolExecutor(1, _processes) as process:
        try:
            return process.submit(_unless_out_of_memory, trial, setup, *arguments).result()
        except Exception as error:
            traceback.print_exc()
            return Absence(f"failed with {type(error).__name__}", is_fault=setup == OURS)


def _unless_out_of_memory(trial: Callable[..., Result], *arguments: object) -> Result | Absence:
    sys.stdout = sys.stderr  # the peers print banners
    try:
        return trial(*arguments)
    except OUT_OF_MEMORY as error:
        print(error)
        return Absence("does not fit")


def print_header(*cells: str) -> None:
    print()
    print_row(*cells)
    print_row(*["---"] * len(cells))


def print_row(*cells: object) -> None:
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def exit_on_faults(outcomes: Iterable[object]) -> None:
    if faults := [each.reason for each in outcomes if isinstance(each, Absence) and each.is_fault]:
        sys.exit(f"{OURS} {faults[0]}")


def format_bytes(count: float) -> str:
    return f"{count / 2**30:.2f} GiB" if ON_GPU else f"{count / 2**20:.2f} MiB"
