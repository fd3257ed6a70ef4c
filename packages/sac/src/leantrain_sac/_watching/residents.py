"""Know the *residents*: the tensors that outlast a step, such as weights, optimizer state and other models.

An accelerator's allocator tells their bytes at any time. On a CPU they are known from a *census* of Python's
objects.
"""

import gc
import itertools
import time
from collections.abc import Iterable
from operator import attrgetter, is_not
from typing import Any

import torch
from torch import Tensor, nn

from .._compat import is_left_by_tracing
from .._policy.operators import tensors_in
from .._snapshot import local_part
from .._stepping import steps_in_backward
from .gauge import gauge_of
from .ledger import Ledger
from .optimizers import OptimizerNeeds, needs_of
from .watch import Watch

NO_DEEPSPEED = "limit_memory does not work under DeepSpeed. Use FSDP or DDP, or apply_policy."
_CENSUS_SHARE = 0.001  # of the run's time
_SAMPLE = 8
_GRAD, _TRAINS = attrgetter("grad"), attrgetter("requires_grad")


class Residents:
    """Tells the bytes that a pass finds on the model's device, and what they are."""

    def __init__(self, device: torch.device) -> None:
        self.device, self.gauge = device, gauge_of(device)
        self.sample: list[nn.Parameter] = []  # of those that train
        self.weights = self.gradients = self.counted = 0
        self.trained, self.optimizer = b"", OptimizerNeeds()
        self.next_census, self.has_survivors = 0.0, False
        self._ledger = Ledger(device)
        self._batches = Ledger(device)  # the passes' inputs and outputs, which a loop may hold on to
        self._parameters: list[nn.Parameter] = []
        self._frozen: list[nn.Parameter] = []
        self._lasting = self._unseen = 0
        self._home = device  # of the first parameter

    def take_census(self, model: nn.Module, known_level: int | None) -> None:
        if not self._parameters:
            gc.collect()  # what was built before training. Later garbage counts while it takes memory.
        start, found = time.monotonic(), _instances_of(Tensor, torch.optim.Optimizer, nn.Module)
        if any(type(item).__name__ == "DeepSpeedEngine" and model in item.modules() for item in found):
            raise RuntimeError(NO_DEEPSPEED)
        self._parameters = list(model.parameters())
        self._home = self._parameters[0].device if self._parameters else self.device
        self.trained = bytes(map(_TRAINS, self._parameters))
        self._frozen = list(itertools.filterfalse(_TRAINS, self._parameters))
        trained = list(itertools.compress(self._parameters, self.trained))
        self.sample = trained[:: 1 + len(trained) // _SAMPLE] + trained[-1:]
        self.weights = self._ledger.bytes_of([*self._parameters, *model.buffers()])
        self.gradients = _bytes_here(itertools.filterfalse(steps_in_backward, trained), self.device)
        optimizers = [item for item in found if isinstance(item, torch.optim.Optimizer)]
        self.optimizer = needs_of(optimizers, self._parameters, self.device)
        self._note_all([*found, *self._parameters])
        # DDP's buckets have no Python object.
        wrappers = [item for item in found if isinstance(item, nn.parallel.DistributedDataParallel)]
        self._unseen = sum(_bytes_here(ddp.parameters(), self.device) for ddp in wrappers)
        self._lasting, self.has_survivors = 0, True
        self.catch_up()
        if known_level is not None:
            excess = max(0, self.level() - known_level)
            self._lasting, self.counted = self._lasting - excess, self.counted - excess
        self.next_census = start + (time.monotonic() - start) / _CENSUS_SHARE

    def discount_what_has_gone(self, level: int) -> int:
        """Return by how much `level` is too high, because residents were freed since the last census."""
        if self.gauge.is_exact:
            return 0
        self._note_all(_instances_of(Tensor))
        gone = max(0, level - self._ledger.total - self._unseen)
        self._lasting, self.counted = self._lasting - gone, self.counted - gone
        return gone

    def _note_all(self, objects: list[Any]) -> None:
        tensors = [item for item in objects if isinstance(item, Tensor) and not is_left_by_tracing(item)]
        gradients = [tensor.grad for tensor in tensors if isinstance(tensor, nn.Parameter)]
        self._ledger.note(self._ledger.storages([*tensors, *tensors_in(gradients)]))
        self._ledger.refresh()

    def is_unchanged(self) -> bool:
        """Tell whether the parameters are where they were, and no more of them train. Fewer need less."""
        has_moved = self._parameters and self._parameters[0].device != self._home
        return not (has_moved or any(map(_TRAINS, self._frozen))) and all(map(_TRAINS, self.sample))

    def catch_up(self) -> None:
        """Count what a watch has left. Only a census counts down, since a loop replaces tensors unseen."""
        if self.has_survivors:
            self._ledger.note(self._batches)
            gradients = self._ledger.bytes_of(tensors_in([*map(_GRAD, self._parameters)]))
            self._lasting = max(self._lasting, self._ledger.total - self._batches.total - gradients)
            self.counted, self.has_survivors = self.level() - self.gradients_now(), False

    def note_batch(self, tensors: list[Tensor]) -> None:
        if not self.gauge.is_exact:
            self._batches.note(self._batches.storages([t for t in tensors if type(t) is not nn.Parameter]))
            if Watch.current is not None:
                self._ledger.note(self._batches)

    def gradients_now(self) -> int:
        """Return the bytes of all gradients, if any exist."""
        return self.gradients * any(map(is_not, map(_GRAD, self.sample), itertools.repeat(None)))

    def level(self, gradients: int | None = None) -> int:
        """Return the bytes of all tensors. On a CPU that is without what waiting passes hold."""
        if self.gauge.is_exact:
            return self.gauge.read().allocated
        return (
            self._lasting
            + self._unseen
            + self._batches.total
            + (self.gradients_now() if gradients is None else gradients)
        )

    def new_watch(self, level: int) -> Watch:
        """Return a watch that begins with `level` bytes in all tensors."""
        ledger, gauge = self._ledger, self.gauge
        gradients = list(ledger.storages(tensors_in([*map(_GRAD, self._parameters)])))
        if gauge.is_exact:
            return Watch(ledger, lambda: gauge.read().allocated, lambda: gauge.read().highest, gradients)
        ledger.note([*gradients, *self._batches])
        offset = level - ledger.total
        return Watch(ledger, lambda: ledger.total + offset, own=gradients)


def _instances_of(*kinds: type) -> list[Any]:
    everything = gc.get_objects()
    types = list(map(type, everything))
    wanted = {kind for kind in set(types) if issubclass(kind, kinds)}
    return list(itertools.compress(everything, map(wanted.__contains__, types)))


def _bytes_here(parameters: Iterable[nn.Parameter], device: torch.device) -> int:
    """Return the bytes that the gradients of these parameters take on this rank."""
    return sum(local_part(p).nbytes for p in parameters if p.requires_grad and p.device == device)
