"""Remember what a forward pass depends on beside its arguments, so that it can run again in the same way."""

import pickle
import random
import sys
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager

import torch
from torch import Tensor, nn

from .._common.snapshot import refill
from .._eager.replay import RandomState, default_generator

_CONTAINERS = (dict, OrderedDict, list, set)


class RandomStates:
    """Holds the states of Python's and NumPy's generators, and of torch's on the CPU and on these devices."""

    def __init__(self, devices: Iterable[torch.device]) -> None:
        self._python = random.getstate()
        self._numpy = sys.modules["numpy.random"].get_state() if "numpy.random" in sys.modules else None
        generators = {torch.default_generator, *map(default_generator, devices)}
        self._torch = list(map(RandomState.of, generators))

    def are_unchanged_outside_torch(self) -> bool:
        now = RandomStates(())
        return pickle.dumps((now._python, now._numpy)) == pickle.dumps((self._python, self._numpy))

    def restore(self) -> None:
        random.setstate(self._python)
        if self._numpy is not None:
            sys.modules["numpy.random"].set_state(self._numpy)
        for state in self._torch:
            state.restore()


@contextmanager
def random_states_preserved(devices: Iterable[torch.device]) -> Iterator[None]:
    states = RandomStates(devices)
    try:
        yield
    finally:
        states.restore()


class Autocasts:
    """Holds whether, and to what, these devices autocast at present."""

    def __init__(self, devices: Iterable[torch.device]) -> None:
        kinds = sorted({"cpu", *(device.type for device in devices)} - {"meta"})
        self.states = tuple(
            (kind, torch.get_autocast_dtype(kind), torch.is_autocast_enabled(kind)) for kind in kinds
        )

    @contextmanager
    def restored(self) -> Iterator[None]:
        with ExitStack() as contexts:
            for state in self.states:
                contexts.enter_context(torch.autocast(*state))
            yield


class ModuleStates:
    """Holds the attributes of a module and all inside it: modes, hooks, parameters, active adapters."""

    def __init__(self, root: nn.Module) -> None:
        self.states = {
            module: {
                name: each.copy() if type(each) in _CONTAINERS else each
                for name, each in vars(module).items()
            }
            for module in root.modules()
        }

    @contextmanager
    def installed(self, substitute: Callable[[Tensor], Tensor] | None) -> Iterator[None]:
        """Give the modules these attributes meanwhile, and for each parameter what `substitute` returns.

        Without it they keep the parameters that they have now, which FSDP may exchange at any time.
        """
        present = {module: dict(vars(module)) for module in self.states}
        try:
            for module, state in self.states.items():
                parameters = present[module]["_parameters"]
                if substitute is not None:
                    items = state["_parameters"].items()
                    parameters = type(parameters)((n, p if p is None else substitute(p)) for n, p in items)
                vars(module).update(state, _parameters=parameters)
            yield
        finally:
            for module, state in present.items():
                refill(vars(module), state)


def detached(parameter: Tensor, *, requires_grad: bool) -> Tensor:
    """Return a parameter on the same memory that has neither the gradient nor the hooks of this one."""
    twin = nn.Parameter(parameter.detach(), requires_grad)
    vars(twin).update(vars(parameter))
    return twin


def saving_nothing() -> torch.autograd.graph.saved_tensors_hooks:
    """Return a context for a forward pass without a backward, which runs the same code as one with."""
    return torch.autograd.graph.saved_tensors_hooks(lambda _: None, lambda nothing: nothing)
