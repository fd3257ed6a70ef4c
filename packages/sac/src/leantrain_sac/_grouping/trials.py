"""Run a holder on a row or two in a way that leaves no trace, and that no other rank has to join."""

import contextvars
import functools
import inspect
import warnings
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import torch
from torch import Tensor, nn

from .. import _compat
from .._blocks.block import Attachment, follow
from .._common.prediction import prediction_for
from .._common.snapshot import content_of, refill
from .._policy import Policy
from .._tiling.candidates import set_tiles
from .rows import Dims, Unsplittable, count_rows, inputs_for
from .states import ModuleStates, detached, random_states_preserved
from .trees import Tree, filled

# A mixin of ours acts on a module while one of these attributes is set.
SWITCHES = ("_budget_controller", "_row_grouper", "_attachment", "_policy_key", "_planned_elements")
_CONTAINERS = (dict, list, set, deque)


class HolderCall:
    """Holds one call of a holder, before it runs.

    Args:
        forward: runs the holder itself, on any rows.
        around: returns a context for a run on some of so many rows. A trial gives it none.
    """

    def __init__(
        self,
        module: nn.Module,
        blocks: list[nn.Module],
        forward: Callable[..., Any],
        arguments: Tree,
        around: Callable[[range, int], Any],
    ) -> None:
        self.module = module
        self.blocks = blocks
        self.forward = forward
        self.arguments = arguments
        self.around = around
        self.devices = {tensor.device for tensor in (*arguments.tensors, *module.parameters())}

    def inputs_for(self, dims: Dims, rows: range) -> list[Tensor]:
        tensors = self.arguments.tensors
        return inputs_for(tensors, dims, rows, count_rows(tensors, dims))


def run(forward: Callable[..., Any], skeleton: object, inputs: Sequence[Tensor]) -> Tree:
    """Return the result, and the arguments as the call has left them. Their slots begin with `inputs`."""
    args, kwargs = filled(skeleton, inputs)
    result = forward(*args, **kwargs)
    arguments = [*args, *kwargs.values()]
    # sentence-transformers fills the mapping that it gets, and returns it.
    place = next((index for index, each in enumerate(arguments) if each is result), None)
    return Tree((arguments, place, result if place is None else None), inputs)


@contextmanager
def trial(call: HolderCall, *, with_hooks: bool) -> Iterator[None]:
    """Let the holder run eagerly meanwhile, on parameters of its own. Whatever it changes is put back.

    Raises:
        Unsplittable: in the place of any error of the holder's own code, which the real call shows again.
    """
    states = ModuleStates(call.module)
    hooks: list[Any] = []
    for state in states.states.values():
        state.update(dict.fromkeys(state.keys() & SWITCHES))
        for table in _compat.hook_tables(state):
            for key, hook in list(table.items()):
                home = home_of(hook)
                if home.startswith("torch.distributed") or not (
                    with_hooks or home.startswith("transformers.")
                ):
                    del table[key]
            hooks += table.values()
    with ExitStack() as contexts:
        contexts.enter_context(_compat.unobserved())
        for prediction in filter(None, map(prediction_for, call.devices)):
            contexts.enter_context(prediction)  # It supplies the values that the holder reads.
        contexts.enter_context(warnings.catch_warnings())
        warnings.simplefilter("ignore")
        contexts.enter_context(random_states_preserved(call.devices))
        contexts.enter_context(
            _containers_preserved([*hooks, *{type(each).forward for each in states.states}])
        )
        contexts.enter_context(call.around(range(0), 1))
        contexts.enter_context(states.installed(_StandIns(call.module)))
        # autocast would keep its copies of the twins until the user's step ends.
        contexts.callback(torch.set_autocast_cache_enabled, torch.is_autocast_cache_enabled())
        torch.set_autocast_cache_enabled(False)
        contexts.enter_context(_compat.compiled_code_suspended())
        for block in call.blocks:
            set_tiles(block, 0)
        try:
            yield
        except (Unsplittable, torch.OutOfMemoryError):
            raise
        except Exception as error:
            raise Unsplittable(f"fails on a few of its rows, with {error!r:.120}") from None


@contextmanager
def blocks_following(call: HolderCall, policies: Sequence[Policy | None] | None) -> Iterator[None]:
    """Take the choices inside a holder away from a limit or a plan. With None, blocks keep their policy."""
    inner = [module for module in call.module.modules() if module is not call.module]
    before = [
        (module, {name: vars(module)[name] for name in vars(module).keys() & SWITCHES}) for module in inner
    ]
    try:
        for block, policy in zip(call.blocks, policies or (), strict=False):
            follow(block, None if policy is None else Attachment(policy, planned=True))
        for module, state in before:
            vars(module).update(dict.fromkeys(state.keys() - {"_attachment", "_policy_key"}))
        yield
    finally:
        for module, state in before:
            if policies is not None and "_attachment" in state:
                follow(module, state["_attachment"])
            vars(module).update(state)


class _StandIns:
    """Gives each parameter a twin. A sharded one gets random values, which those of one shape share."""

    def __init__(self, holder: nn.Module) -> None:
        self._twins: dict[Tensor, Tensor] = {}
        self._values: dict[tuple[torch.Size, torch.dtype], Tensor] = {}
        self._dtype = _compat.fsdp_compute_dtype(holder)

    def __call__(self, parameter: Tensor) -> Tensor:
        if parameter not in self._twins:
            if hasattr(parameter, "placements"):
                twin: Tensor = nn.Parameter(self._random_like(parameter), parameter.requires_grad)
            else:
                twin = detached(parameter, requires_grad=True) if parameter.requires_grad else parameter
            self._twins[parameter] = twin
        return self._twins[parameter]

    def _random_like(self, parameter: Any) -> Tensor:
        shape = parameter.shape
        dtype = self._dtype or parameter.dtype
        if (shape, dtype) not in self._values:
            values = torch.empty(shape, dtype=dtype, device=parameter.device_mesh.device_type)
            is_a_scale = len(shape) < 2
            self._values[shape, dtype] = values.normal_(is_a_scale, 0.1 if is_a_scale else shape[-1] ** -0.5)
        return self._values[shape, dtype]


def home_of(hook: object) -> str:
    return str(getattr(getattr(hook, "func", hook), "__module__", ""))


@contextmanager
def _containers_preserved(functions: list[Any]) -> Iterator[None]:
    """Keep a trial out of the lists and mappings in which these functions collect things, such as losses."""
    reached = list(contextvars.copy_context().values())
    for function in functions:
        if isinstance(function, functools.partial):
            reached += [*function.args, *function.keywords.values()]
            function = function.func
        reached.append(getattr(getattr(function, "__self__", function), "__dict__", None))
        with suppress(TypeError, ValueError):  # A callable object has no closure, and a cell may be empty.
            variables = inspect.getclosurevars(function)
            reached += [*variables.nonlocals.values(), *variables.globals.values()]
    reached += [part for each in reached if isinstance(each, dict) for part in each.values()]
    contents = [(each, content_of(each)) for each in reached if isinstance(each, _CONTAINERS)]
    try:
        yield
    finally:
        for container, content in contents:
            refill(container, content)
