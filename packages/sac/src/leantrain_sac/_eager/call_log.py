"""Log what a tape records in one call of a block, for a profile or a report to get the call's graph from."""

import math
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from .._common.device import Timer
from .._compat import CONVERSION, OpOverload, current_backward_node, gemm_ops
from .._policy.verdicts import Verdict
from .._rules import packet_name
from .block_graph import FIRST_REPLAY, BlockGraph, Operation
from .replay import RecordedOp, Value

_GEMMS = frozenset(gemm_ops())


class CallLog:
    """Notes the operations of one call of a block, their times, and what its backward reads."""

    def __init__(
        self, device: torch.device, enter_phase: Callable[[int], object] = lambda phase: None
    ) -> None:
        self._device = device
        self._enter_phase = enter_phase
        self._numbers: weakref.WeakKeyDictionary[Value, int] = weakref.WeakKeyDictionary()
        self._sizes: list[int] = []
        self._operations: list[Operation] = []
        self._stages: list[list[int]] = []
        self._node: int | None = None
        self._clocks: list[Callable[[], float]] = []
        self._signatures: list[object] = []
        self._returned: set[int] = set()
        self.verdicts: list[Verdict] = []

    def timed(self, op: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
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
        outputs: list[Tensor],
        recorded: RecordedOp | None,
        made: list[Value],
        verdict: Verdict,
    ) -> None:
        reads = () if recorded is None else tuple(map(self._number, recorded.reads))
        fusible = torch.Tag.pointwise in op.tags or CONVERSION in str(op)
        makes = tuple(map(self._number, made))
        self._operations.append(
            Operation(
                str(op),
                module,
                reads,
                makes,
                recorded is not None,
                fusible,
                0,
                gemm_flops(op, inputs, outputs),
            )
        )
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

    @contextmanager
    def reading(self, value: Value) -> Iterator[None]:
        if (node := current_backward_node()) != self._node or not self._stages:
            self._node = node
            self._stages.append([])
        self._stages[-1].append(self._number(value))
        phase = FIRST_REPLAY + 2 * (len(self._stages) - 1)
        self._enter_phase(phase)
        yield
        self._enter_phase(phase + 1)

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


def gemm_flops(op: OpOverload, inputs: list[Tensor], outputs: list[Tensor]) -> int:
    """Return the FLOPs of a matrix product or a convolution, and 0 for any other operator."""
    if packet_name(str(op)).removeprefix("aten.") not in _GEMMS or len(inputs) < 2 or not outputs:
        return 0
    if "convolution" in str(op):
        return 2 * outputs[0].numel() * math.prod(inputs[1].shape[1:])
    left = inputs[1] if packet_name(str(op)).startswith(("aten.add", "aten.badd")) else inputs[0]
    return 2 * outputs[0].numel() * left.shape[-1]
