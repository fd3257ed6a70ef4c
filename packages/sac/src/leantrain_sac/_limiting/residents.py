"""Know the *residents*: the tensors that outlast a step, such as weights, optimizer state and other models.

A GPU's allocator tells their bytes at any time. On a CPU they are known from a *census* of Python's objects.
"""

import gc
import sys
import time
from collections.abc import Iterable
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor, nn

from .._blocks.rehearsal import local_part
from .._compat import is_left_by_tracing
from .._policy.operators import tensors_in
from .ledger import Ledger
from .optimizers import OptimizerNeeds, needs_of

_CENSUS_SHARE = 0.002  # of the run's time
_GRAD, _TRAINS = attrgetter("grad"), attrgetter("requires_grad")


class Residents:
    """Tells the bytes that a pass finds on the model's device, and what they are."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.ledger = Ledger(device)
        self.batches = Ledger(device)  # the passes' inputs and outputs, which a loop may hold on to
        self.parameters: list[nn.Parameter] = []
        self.weights = self.gradients = self._lasting = self._unseen = 0
        self.trained, self.optimizer = b"", OptimizerNeeds()
        self.next_census = 0.0

    def take_census(self, model: nn.Module) -> None:
        start, kinds = time.monotonic(), (Tensor, torch.optim.Optimizer, nn.Module)
        gc.collect()
        everything = gc.get_objects()
        wanted = {kind for kind in set(map(type, everything)) if issubclass(kind, kinds)}
        found = [item for item in everything if type(item) in wanted]
        del everything
        tensors = [item for item in found if isinstance(item, Tensor) and not is_left_by_tracing(item)]
        if any(type(item).__name__ == "DeepSpeedEngine" and model in item.modules() for item in found):
            raise RuntimeError(
                "limit_memory does not work under DeepSpeed. Use FSDP or DDP, or apply_policy."
            )
        self.parameters = list(model.parameters())
        self.trained = self.which_train()
        self.weights = self.ledger.bytes_of([*self.parameters, *model.buffers()])
        self.gradients = _bytes_here(self.parameters, self.device)
        optimizers = [item for item in found if isinstance(item, torch.optim.Optimizer)]
        self.optimizer = needs_of(optimizers, self.parameters, self.device)
        others = [tensor.grad for tensor in tensors if isinstance(tensor, nn.Parameter)]
        self.ledger.note(self.ledger.storages([*tensors, *self.parameters, *tensors_in(others)]))
        self.ledger.refresh()
        # DDP's buckets have no Python object.
        wrappers = [item for item in found if isinstance(item, nn.parallel.DistributedDataParallel)]
        self._unseen, self._lasting = sum(_bytes_here(ddp.parameters(), self.device) for ddp in wrappers), 0
        self.count_survivors()
        self.next_census = start + (time.monotonic() - start) / _CENSUS_SHARE

    def count_survivors(self) -> None:
        """Count what a watched step has left. Only a census counts down: a loop replaces tensors unseen."""
        gradients = self.ledger.bytes_of(tensors_in([*map(_GRAD, self.parameters)]))
        self._lasting = max(self._lasting, self.ledger.total - self.batches.total - gradients)

    def note_batch(self, tensors: list[Tensor]) -> None:
        if self.device.type == "cpu":
            storages = list(self.ledger.storages(t for t in tensors if not isinstance(t, nn.Parameter)))
            self.ledger.note(storages)
            self.batches.note(storages)

    def note_gradients(self) -> None:
        self.ledger.note(self.ledger.storages(tensors_in([*map(_GRAD, self.parameters)])))

    def which_train(self) -> bytes:
        return bytes(map(_TRAINS, self.parameters))

    def have_gradients(self) -> bool:
        return any(gradient is not None for gradient in map(_GRAD, self.parameters))

    def read(self, held_by_passes: int, gradients: int) -> tuple[int, int]:
        """Return the bytes of all tensors but the gradients, and a mark that rises with any new peak."""
        if self.device.type == "cuda":
            allocated: Any = torch.cuda.memory_stats_as_nested_dict(self.device)["allocated_bytes"]["all"]
            return allocated["current"] - gradients, allocated["peak"]
        return self._lasting + self._unseen + self.batches.total + held_by_passes, _most_resident_memory()


def _bytes_here(parameters: Iterable[nn.Parameter], device: torch.device) -> int:
    """Return the bytes that the gradients of these parameters take on this rank."""
    return sum(local_part(p).nbytes for p in parameters if p.requires_grad and p.device == device)


def _most_resident_memory() -> int:
    if sys.platform == "win32":
        return 0
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
