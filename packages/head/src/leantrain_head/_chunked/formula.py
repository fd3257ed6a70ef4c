"""Describe logits as a *formula* over per-token inputs, which can be evaluated on any of the tokens.

A formula is a tree of *nodes*, each a row-wise function.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from .._precision import autocast_as, autocast_dtype
from .layer_state import LayerAsItWas


class Node:
    """Stands for ``function(*args, **kwargs)``, where an argument may be a node.

    A node without a function stands for the next per-token input, counted from the left.
    """

    def __init__(
        self,
        name: str,
        function: Callable[..., Tensor] | None = None,
        args: Sequence[Any] = (),
        kwargs: dict[str, Any] | None = None,
        autocast: torch.dtype | None = None,
    ) -> None:
        self.name = name
        self.function = function
        self.args = tuple(args)
        self.kwargs = kwargs or {}
        self.autocast = autocast
        # Parameters may be frozen later, so this is decided now.
        self._trained = [tensor for tensor in self._own_tensors() if tensor.requires_grad]

    def count(self) -> int:
        return 1 + sum([arg.count() for arg in self.args if isinstance(arg, Node)])

    def trainable(self) -> list[Tensor]:
        """List the tensors, per-token inputs aside, that a gradient would reach."""
        if self.name == "detach":
            return []
        return [t for arg in self.args if isinstance(arg, Node) for t in arg.trainable()] + self._trained

    def operands(self) -> list[Tensor]:
        """List all tensors that evaluating reads, per-token inputs aside."""
        return [t for arg in self.args if isinstance(arg, Node) for t in arg.operands()] + self._own_tensors()

    def _own_tensors(self) -> list[Tensor]:
        found: list[Tensor] = []
        for arg in self.args:
            if isinstance(arg, nn.Module):
                found += list(arg.parameters())
            elif isinstance(arg, LayerAsItWas):
                found += arg.tensors
            elif isinstance(arg, Tensor):
                found.append(arg)
        return found

    def is_like(self, other: object) -> bool:
        """Tell whether another node does the same to its per-token inputs."""
        if not isinstance(other, Node) or len(self.args) != len(other.args):
            return False
        alike = [
            a.is_like(b)
            if isinstance(a, Node)
            else a is b or (not isinstance(a, Tensor) and type(a) is type(b) and a == b)
            for a, b in zip(self.args, other.args, strict=True)
        ]
        own, theirs = [(node.function, node.kwargs, node.autocast) for node in (self, other)]
        return all(alike) and own == theirs


class Formula:
    """Describes logits of shape ``(*tokens, classes)``, from `inputs` of shapes ``(*tokens, any)``."""

    def __init__(
        self, root: Node, inputs: Sequence[Tensor], classes: int, dtype: torch.dtype, device: torch.device
    ) -> None:
        self.root = root
        self.inputs = tuple(inputs)
        self.classes = classes
        self.dtype = dtype
        self.device = device

    @staticmethod
    def of(tensor: Tensor) -> "Formula":
        return Formula(Node("input"), [tensor], tensor.shape[-1], tensor.dtype, tensor.device)

    @staticmethod
    def call(
        name: str, function: Callable[..., Tensor], args: Sequence[Any], kwargs: dict[str, Any] | None = None
    ) -> "Formula":
        """Record a row-wise function of formulas and constants, with the autocast state of this moment."""
        formulas = [arg for arg in args if isinstance(arg, Formula)]
        # Quantised kernels may refuse an empty batch; everything else is spared the work of one row.
        rows = 1 if name == "module" else 0
        with torch.no_grad():
            sample = function(
                *[a.sample(rows) if isinstance(a, Formula) else a for a in args], **(kwargs or {})
            )
        nodes = [arg.root if isinstance(arg, Formula) else arg for arg in args]
        root = Node(name, function, nodes, kwargs, autocast_dtype(formulas[0].device))
        inputs = [tensor for formula in formulas for tensor in formula.inputs]
        return Formula(root, inputs, sample.shape[-1], sample.dtype, sample.device)

    @property
    def shape(self) -> tuple[int, ...]:
        return (*self.inputs[0].shape[:-1], self.classes)

    @property
    def requires_grad(self) -> bool:
        if self.root.name == "detach":
            return False
        return len(self.root.trainable()) > 0 or any([tensor.requires_grad for tensor in self.inputs])

    def sample(self, rows: int) -> Tensor:
        return torch.zeros(rows, self.classes, dtype=self.dtype, device=self.device)

    def with_inputs(self, inputs: Sequence[Tensor]) -> "Formula":
        return Formula(self.root, inputs, self.classes, self.dtype, self.device)

    def detach(self) -> "Formula":
        return self if self.root.name == "detach" else Formula.call("detach", Tensor.detach, [self])

    def before_last_step(self) -> "Formula":
        """Return the formula without its last step, which must take one formula and keep its shape."""
        return Formula(self.root.args[0], self.inputs, self.classes, self.dtype, self.device)

    def evaluate(self) -> Tensor:
        return Evaluator().run(self.root, iter(self.inputs), self.device)


class Evaluator:
    """Evaluates nodes, with `stand_ins` in the places of the tensors that have those identities."""

    def __init__(self, stand_ins: dict[int, Tensor] | None = None) -> None:
        self.stand_ins = stand_ins

    def run(self, node: Node, inputs: Iterator[Tensor], device: torch.device) -> Tensor:
        if node.function is None:
            return next(inputs)
        with torch.no_grad() if node.name == "detach" else nullcontext():
            args = [self.run(arg, inputs, device) if isinstance(arg, Node) else arg for arg in node.args]
        with autocast_as(node.autocast, device):
            return self.apply(node, args)

    def apply(self, node: Node, args: list[Any]) -> Tensor:
        assert node.function is not None
        if self.stand_ins is None:
            return node.function(*args, **node.kwargs)
        if isinstance(args[0], LayerAsItWas):
            return args[0](args[1], self.stand_ins)
        return node.function(*[self.stand_ins.get(id(arg), arg) for arg in args], **node.kwargs)


def slice_classes(logits: Tensor, start: int | None, stop: int | None, step: int | None) -> Tensor:
    return logits[..., start:stop:step]
