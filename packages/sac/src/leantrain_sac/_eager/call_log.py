"""Watch a tape in a *call log*, from which the planner and the report get the graph of that call."""

import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from .._common.device import Timer
from .._compat import CONVERSION, OpOverload, current_backward_node, has_plain_storage
from .._policy.operators import tensors_in
from .._policy.verdicts import Verdict
from .block_graph import FIRST_REPLAY, FORWARD, WAITING, BlockGraph, Operation
from .replay import RecordedOp, Value


class CallLog:
    """Notes the operations of one call of a block, their times, and what its backward reads."""

    def __init__(
        self,
        device: torch.device,
        enter_phase: Callable[["CallLog", int], None] = lambda log, phase: None,
        previous: "CallLog | None" = None,
    ) -> None:
        self._device, self._enter_phase = device, enter_phase
        self._outputs: weakref.WeakSet[Any] = weakref.WeakSet()
        self._outputs_before = weakref.WeakSet() if previous is None else previous._outputs
        self._numbers: weakref.WeakKeyDictionary[Value, int] = weakref.WeakKeyDictionary()
        self._sizes: list[int] = []
        self._operations: list[Operation] = []
        self._stages: list[list[int]] = []
        self._node: int | None = None
        self._clocks: list[Callable[[], float]] = []
        self._signatures: list[object] = []
        self._returned: set[int] = set()
        self.verdicts: list[Verdict] = []
        self.input_shape: tuple[int, ...] = (0,)
        self.input_bytes = self.linked_bytes = 0

    def began(self, inputs: Any) -> None:
        self.input_shape = first_tensor_shape(inputs)
        storages = {tensor.untyped_storage() for tensor in tensors_in(inputs) if has_plain_storage(tensor)}
        self.linked_bytes = sum(storage.nbytes() for storage in storages if storage in self._outputs_before)
        self._enter_phase(self, FORWARD)

    def timed(self, op: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        timer = Timer(self._device)
        result = op(*args, **kwargs)
        timer.stop()
        self._clock = timer.seconds
        return result

    def ran(
        self,
        op: OpOverload,
        module: str,
        inputs: list[Tensor],
        recorded: RecordedOp | None,
        made: list[Value],
        verdict: Verdict,
    ) -> None:
        reads = () if recorded is None else tuple(map(self._number, recorded.reads))
        fusible = torch.Tag.pointwise in op.tags or CONVERSION in str(op)
        makes = tuple(map(self._number, made))
        self._operations.append(Operation(str(op), module, reads, makes, recorded is not None, fusible, 0))
        self._signatures.append((str(op), *((t.shape, t.dtype) for t in inputs if not t.is_nested)))
        self._clocks.append(self._clock)
        self.verdicts.append(verdict)

    def exposed(self, value: Value) -> None:
        self._operations.append(
            Operation("raw.pointer.default", "", (), (self._number(value),), False, False, 0)
        )
        self._signatures.append(None)
        self._clocks.append(lambda: 0.0)
        self.verdicts.append(Verdict(True, True, "a kernel may write to it unseen"))

    def returned(self, value: Value) -> None:
        self._returned.add(self._number(value))
        if not value.external:
            self._outputs.add(value.storage)

    def ended(self, kept_inputs: list[Value]) -> None:
        self.input_bytes = sum(value.nbytes for value in kept_inputs)
        self._enter_phase(self, WAITING)

    @contextmanager
    def reading(self, value: Value) -> Iterator[None]:
        if (node := current_backward_node()) != self._node or not self._stages:
            self._node = node
            self._stages.append([])
        self._stages[-1].append(self._number(value))
        phase = FIRST_REPLAY + 2 * (len(self._stages) - 1)
        self._enter_phase(self, phase)
        yield
        self._enter_phase(self, phase + 1)

    def timings(self) -> list[tuple[object, float]]:
        """Return each operation's signature, which those that take as long share, and its seconds."""
        return [(signature, clock()) for signature, clock in zip(self._signatures, self._clocks, strict=True)]

    def graph(self, seconds: dict[object, float]) -> BlockGraph:
        operations = [
            operation._replace(nanoseconds=max(1, round(1e9 * seconds.get(signature, 0))))
            for operation, signature in zip(self._operations, self._signatures, strict=True)
        ]
        sizes = [0 if number in self._returned else size for number, size in enumerate(self._sizes)]
        stages = tuple(map(tuple, self._stages))
        return BlockGraph(tuple(operations), tuple(sizes), stages, tuple(sorted(self._returned)))

    def _number(self, value: Value) -> int:
        if value not in self._numbers:
            self._numbers[value] = len(self._sizes)
            self._sizes.append(value.nbytes if value.device == self._device and not value.external else 0)
        return self._numbers[value]


def first_tensor_shape(inputs: Any) -> tuple[int, ...]:
    return next(((t.numel(),) if t.is_nested else tuple(t.shape) for t in tensors_in(inputs)), (0,))
