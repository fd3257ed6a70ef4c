"""Count the tensors that outlast a step, such as weights, optimizer state and other models.

An accelerator's allocator tells their bytes at any time. On a CPU they have to be found among Python's
objects, which is slow, so that search is repeated only rarely or when there is a reason.
"""

import gc
import itertools
import time
import weakref
from collections.abc import Iterable
from operator import attrgetter

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from .._common.snapshot import local_part
from .._compat import is_left_by_tracing
from .._policy.operators import tensors_in
from .._stepping import steps_in_backward
from .allocator import Allocator
from .heap import Heap
from .objects import torch_objects
from .optimizer_state import OptimizerNeeds, needs_of, state_of
from .storages import StorageCounter, bytes_on, storages_on
from .tracker import MemoryTracker

NO_DEEPSPEED = "limit_memory does not work under DeepSpeed. Use FSDP or DDP, or apply_policy."
_SHARE_OF_TIME = 0.001
_SAMPLE_SIZE = 8
_Placement = tuple[torch.device, torch.dtype] | None
_grad = attrgetter("grad")
_requires_grad = attrgetter("requires_grad")


class PersistentMemory:
    """Tells how many bytes a forward pass finds on a device, and what they are."""

    def __init__(self, device: torch.device) -> None:
        if device.type == "meta":
            raise ValueError(
                "limit_memory measures real steps, but the model is on the meta device. Load it first."
            )
        self.device = device
        self.gauge = Heap() if device.type == "cpu" else Allocator(device)
        self.weights = 0
        self.gradients = 0  # This is their size, whether or not they exist at present.
        self.counted = 0  # These are all bytes but the gradients', as of the last count.
        self.optimizer = OptimizerNeeds()
        self.trained = b""
        # Looking at each parameter in each step would take too long, so a few stand for those that train.
        self.sample: list[nn.Parameter] = []
        self.next_search = 0.0
        self.has_survivors = False  # A tracked step has ended since the last count.
        self._has_collected = False
        self._parameters: list[nn.Parameter] = []
        self._frozen: list[nn.Parameter] = []
        self.placement: _Placement = None
        self._optimizers: weakref.WeakSet[Optimizer] = weakref.WeakSet()
        self._storages = StorageCounter(device)
        self._batches = StorageCounter(device)  # A loop may hold on to the model's inputs and outputs.
        self._lasting = 0
        self._buckets = 0

    def search(self, model: nn.Module, known_level: int | None) -> None:
        """Look for tensors and optimizers in the whole process.

        In the middle of another model's step that would find its activations too. `known_level` then says
        what was allocated before that step.
        """
        start = time.monotonic()
        found = torch_objects()
        if any(type(item).__name__ == "DeepSpeedEngine" and model in item.modules() for item in found):  # type: ignore[attr-defined]
            raise RuntimeError(NO_DEEPSPEED)
        self._parameters = weights_of(model)
        self.placement = self._placement_now()
        self.trained = bytes(map(_requires_grad, self._parameters))
        self._frozen = list(itertools.filterfalse(_requires_grad, self._parameters))
        trained = list(filter(_requires_grad, self._parameters))
        self.sample = trained[:: 1 + len(trained) // _SAMPLE_SIZE] + trained[-1:]
        self.weights = bytes_on(self.device, [*self._parameters, *model.buffers()])
        self.gradients = gradient_bytes(trained, self.device)
        # DDP's buckets have no Python object. They are as large as the gradients.
        wrappers = [item for item in found if isinstance(item, DistributedDataParallel)]
        self._buckets = sum(gradient_bytes(wrapper.parameters(), self.device) for wrapper in wrappers)
        self._add([*found, *self._parameters])
        self._lasting = 0
        self.count_optimizers(item for item in found if isinstance(item, Optimizer))
        if known_level is not None:
            self._subtract(self.level() - known_level)
        self.next_search = start + (time.monotonic() - start) / _SHARE_OF_TIME

    def collect_if_short(self, budget: int) -> bool:
        """Free what was built and dropped before training. That takes a while, so only if it could matter."""
        others = self.counted - self.weights
        if self._has_collected or (others < budget / 20 and self.counted + 4 * self.gradients < budget / 4):
            return False
        self._has_collected = True
        return gc.collect() > 0

    def count_optimizers(self, optimizers: Iterable[Optimizer]) -> None:
        self._optimizers.update(optimizers)
        self.optimizer = needs_of(self._optimizers, self._parameters, self.device)
        self._storages.add_tensors(state_of(self._optimizers))
        self.count_survivors()

    def count_survivors(self) -> None:
        """Add what a tracked step has left. Only a search counts down, as loops replace tensors unseen."""
        self.has_survivors = False
        self._storages.add(self._batches)
        gradients = bytes_on(self.device, tensors_in([*map(_grad, self._parameters)]))
        self._lasting = max(self._lasting, self._storages.total - self._batches.total - gradients)
        self.counted = self.level() - self.gradients_now()

    def discount_what_has_gone(self, level: int) -> int:
        """Return by how much `level` is too high, because tensors were freed unseen since the last search."""
        if self.gauge.is_exact:
            return 0
        self._add(torch_objects())
        return self._subtract(level - self._storages.total - self._buckets)

    def is_unchanged(self) -> bool:
        """Tell whether the parameters are where and what they were, and the same ones train."""
        if self.placement != self._placement_now():
            return False
        return all(map(_requires_grad, self.sample)) and not any(map(_requires_grad, self._frozen))

    def add_batch(self, tensors: list[Tensor]) -> None:
        if not self.gauge.is_exact:
            self._batches.add_tensors([each for each in tensors if type(each) is not nn.Parameter])
            if self.device in MemoryTracker.running:
                self._storages.add(self._batches)

    def gradients_now(self) -> int:
        return self.gradients if any([parameter.grad is not None for parameter in self.sample]) else 0

    def level(self, gradients: int | None = None) -> int:
        """Return the bytes of all tensors. On a CPU that lacks the activations of a running step."""
        if self.gauge.is_exact:
            return self.gauge.read().allocated
        gradients = self.gradients_now() if gradients is None else gradients
        return self._lasting + self._buckets + self._batches.total + gradients

    def new_tracker(self, level: int) -> MemoryTracker:
        """Return a tracker that begins with `level` bytes in all tensors."""
        storages = self._storages
        gauge = self.gauge
        gradients = list(storages_on(self.device, tensors_in([*map(_grad, self._parameters)])))
        if isinstance(gauge, Allocator):
            highest = (lambda: gauge.read().highest) if gauge.peak_shows_need() else int
            return MemoryTracker(storages, lambda: gauge.read().allocated, highest, gradients)
        storages.add([*gradients, *self._batches])
        offset = level - storages.total
        return MemoryTracker(storages, lambda: storages.total + offset, gradients=gradients)

    def _placement_now(self) -> _Placement:
        return (self._parameters[0].device, self._parameters[0].dtype) if self._parameters else None

    def _add(self, objects: list[object]) -> None:
        tensors = [item for item in objects if isinstance(item, Tensor) and not is_left_by_tracing(item)]
        tensors = list(itertools.filterfalse(nn.parameter.is_lazy, tensors))
        gradients = [tensor.grad for tensor in tensors if isinstance(tensor, nn.Parameter)]
        self._storages.add_tensors([*tensors, *tensors_in(gradients)])
        self._storages.refresh()

    def _subtract(self, excess: int) -> int:
        excess = max(0, excess)
        self._lasting -= excess
        self.counted -= excess
        return excess


def weights_of(module: nn.Module) -> list[nn.Parameter]:
    """Return a module's parameters, but for those of lazy layers that have no size yet."""
    return list(itertools.filterfalse(nn.parameter.is_lazy, module.parameters()))


def gradient_bytes(parameters: Iterable[Tensor], device: torch.device) -> int:
    """Return the bytes that the gradients of these parameters take on this rank after a backward pass."""
    trained = (p for p in parameters if p.requires_grad and p.device == device and not steps_in_backward(p))
    return sum(local_part(parameter).nbytes for parameter in trained)
