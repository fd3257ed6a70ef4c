"""Let blocks share a graph although each drops its samples at another rate, as with timm's `DropPath`.

Such a layer multiplies each sample by a random *factor*. A graph would hold the rate as a constant, so it
gets the factors from an operator instead, which runs the layer's own code on ones.
"""

import copy
import itertools
import types
import weakref
from collections import defaultdict
from typing import Any

import torch
from torch import Tensor, nn

from ._compat import define_op, keeps_empty_tensors_apart

_layers: "weakref.WeakValueDictionary[int, nn.Module]" = weakref.WeakValueDictionary()
_tickets = itertools.count()
_RANKS = (2, 3, 4, 5)  # A layer is tried on inputs with so many dimensions.


def draw_factors_outside(blocks: list[nn.Module]) -> None:
    """Find the stateless layers whose numbers differ between these blocks, and that only drop samples."""
    places: dict[str, list[nn.Module]] = defaultdict(list)
    for path, layer in (named for block in blocks for named in block.named_modules()):
        if (
            path
            and "forward" not in vars(layer)
            and not [*layer.children(), *layer.parameters(), *layer.buffers()]
        ):
            places[path].append(layer)
    for layers in places.values():
        numbers = {tuple(v for v in vars(layer).values() if isinstance(v, float)) for layer in layers}
        if len(numbers) > 1 and keeps_empty_tensors_apart() and _drop_samples(layers):
            for layer in layers:
                vars(layer)["_ticket"] = _Ticket(layer)
                bind_forwards(layer)


def bind_forwards(block: nn.Module) -> None:
    """Give the layers that have a ticket our `forward`, which a pickle does not keep."""
    for layer in block.modules():
        if "_ticket" in vars(layer):
            vars(layer)["forward"] = types.MethodType(forward, layer)


def draw_factors_inside(layer: nn.Module) -> None:
    if vars(layer).pop("_ticket", None) is not None:
        vars(layer).pop("forward", None)


class _Ticket:
    """Names a layer to the operator. A copy of the layer gets its own."""

    def __init__(self, layer: nn.Module) -> None:
        _layers[number := next(_tickets)] = layer
        self.number = torch.tensor(number, device="cpu")

    def __reduce__(self) -> tuple[Any, ...]:
        return _Ticket, (_layers[int(self.number)],)


def forward(layer: Any, *args: Any, **kwargs: Any) -> Any:
    if torch.compiler.is_compiling() and len(args) == 1 and not kwargs and args[0].ndim in _RANKS:
        # The compiler would merge two calls with the same arguments, but never two empty tensors.
        return args[0] * _draw(args[0].detach(), layer._ticket.number, torch.empty(0, device=args[0].device))
    return type(layer).forward(layer, *args, **kwargs)


def _ones_for(samples: Tensor) -> Tensor:
    return samples.new_ones(samples.shape[0], *[1] * (samples.ndim - 1))


def _drop_samples(layers: list[nn.Module]) -> bool:
    with torch.random.fork_rng(devices=[]), torch.enable_grad():
        try:
            draws = [_draws_for(layer, rank) for layer in layers for rank in _RANKS]
        except Exception:  # Whatever a layer does with such an input, it does something else.
            return False
    return any(draws) and len(set(map(type, layers))) == 1


def _draws_for(layer: nn.Module, rank: int) -> bool:
    """Tell whether a layer draws random numbers. Raise unless it only scales samples, in training."""
    samples = (1000 * torch.randn(256, *[3] * (rank - 1), device="cpu")).requires_grad_()

    def run(tensor: Tensor, training: bool) -> tuple[Tensor, Tensor]:
        (trial := copy.copy(layer)).training = training
        torch.default_generator.manual_seed(0)
        result = trial.forward(tensor.clone())
        assert vars(trial) == vars(layer) | {"training": training}
        return result, torch.get_rng_state()

    (result, state) = run(samples, True)
    (factors, same_state) = run(_ones_for(samples), True)
    (unchanged, first_state) = run(samples, False)
    [gradient] = torch.autograd.grad(result.sum(), samples)
    expected = samples * factors, factors.expand_as(samples), same_state, samples
    torch.testing.assert_close((result, gradient, state, unchanged), expected)
    return not state.equal(first_state)


def _factors(samples: Tensor, ticket: Tensor, _: Tensor) -> Tensor:
    layer = _layers[int(ticket)]
    factors: Tensor = type(layer).forward(layer, _ones_for(samples))
    return factors


_draw = define_op(
    "sample_factors(Tensor samples, Tensor ticket, Tensor unique) -> Tensor",
    _factors,
    lambda samples, *_: _ones_for(samples),
    is_random=True,
)
