"""Run the optimizer's step of each parameter as soon as backward has made its gradient.

A *spent* gradient stands in its place until ``optimizer.step()``, and raises on any use that would have
changed the step. The first step only *parks* its gradients on the host, so that such a loop harms no weight.

A weight's step *waits* while anything may still need its old values: an alias that backward has saved, or
code that the first step has shown to read it before ``optimizer.step()``.
"""

import functools
import inspect
import math
import os
import warnings
import weakref
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.utils.weak import WeakTensorKeyDictionary

from . import _compat
from ._policy import PolicyWarning
from ._weak import weakly

_REMEDY = "or leave out step_in_backward."
_ACCUMULATION = (
    "A weight got a second gradient before optimizer.step(), but step_in_backward cannot accumulate "
    "gradients or skip a step. Take one backward for each step and no reentrant checkpoint of shared "
    f"weights, {_REMEDY}"
)
_CLIPPING = (
    "step_in_backward cannot clip by the global norm, which is known only after the last gradient. Turn "
    f"clipping off (in TrainingArguments, max_grad_norm=0), {_REMEDY}"
)
# The keys are the parameters that step in backward.
_owners: WeakTensorKeyDictionary = WeakTensorKeyDictionary()
_rehearsals: list[object] = []


class _Norm(Tensor):
    """This norm of spent gradients may be logged, as by ``clip_grad_norm_(parameters, math.inf)``."""

    def __rtruediv__(self, most: object) -> Tensor:
        if most != math.inf:
            raise RuntimeError(_CLIPPING)
        with _compat.subclasses_disabled():
            return self.new_ones(()).as_subclass(_Unclipped)


class _Unclipped(Tensor):
    """This is the factor of a clipping without a bound. Only being clamped or moved keeps it one."""

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        with _compat.subclasses_disabled():
            result = function(*args, **(kwargs or {}))
            is_one = function is Tensor.to or (function is torch.clamp and kwargs == {"max": 1})
            return result.as_subclass(cls) if is_one else result


class _Spent(Tensor):
    known_norm: Tensor

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if function in (torch.linalg.vector_norm, torch.norm, Tensor.norm):
            if [*args[1:], *(value for value in kwargs.values() if value is not None)] in (
                [],
                [2],
                ["fro", False],
            ):
                return args[0].known_norm.as_subclass(_Norm)
        elif function is Tensor.mul_ and isinstance(args[1], _Unclipped):
            return args[0]
        with _compat.subclasses_disabled():
            return function(*args, **kwargs)

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, op: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if _compat.is_in_backward():
            raise RuntimeError(_ACCUMULATION)
        if "unscale" in str(op):
            raise RuntimeError(f"step_in_backward cannot wait for a loss scaler. Train in bf16, {_REMEDY}")
        raise RuntimeError(
            f"{op} was applied to a gradient that step_in_backward has spent. Change or read it in a hook on "
            f"its parameter, {_REMEDY}"
        )

    def __repr__(self, *, tensor_contents: object = None) -> str:  # type: ignore[override]
        return "a gradient that step_in_backward has spent"


_METADATA = (
    *("size", "dim", "ndimension", "numel", "nelement", "element_size", "stride", "get_device", "__len__"),
    *(
        "is_floating_point",
        "is_complex",
        "is_contiguous",
        "requires_grad_",
        "__hash__",
        "__set__",
        "__delete__",
    ),
)
_PROPERTIES_WITH_VALUES = ("data", "T", "mT", "H", "mH", "real")


@functools.cache
def _with_reads_noticed(kind: type[Tensor]) -> type[Tensor]:
    """Return the class that a weight has from its gradient's arrival until ``optimizer.step()``."""

    def notice(
        cls: Any, function: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        name = getattr(function, "__name__", "")
        is_a_property = name == "__get__" and function.__self__.__name__ not in _PROPERTIES_WITH_VALUES
        for each in () if is_a_property or name in _METADATA else _compat.tree_leaves((args, kwargs)):
            if type(each) is cls and (owner := _owners[each]()) is not None:
                owner._on_a_late_read(each)
        with _compat.subclasses_disabled():
            return function(*args, **(kwargs or {}))

    return type(kind.__name__, (kind,), {"__torch_function__": classmethod(notice), "plain_class": kind})


def _stop_noticing(parameter: Tensor) -> None:
    parameter.__class__ = getattr(type(parameter), "plain_class", type(parameter))


class SteppingInBackward:
    """`step_in_backward` returns this. `remove` undoes it."""

    def __init__(self, optimizer: torch.optim.Optimizer) -> None:
        self._optimizer = weakref.ref(optimizer)  # The optimizer holds this object in turn, by its hook.
        self._hooks = [optimizer.register_step_pre_hook(self._before_the_step)]
        self._groups: dict[Tensor, int] = {}
        self._is_first_step = True
        self._waiting: dict[Tensor, Tensor] = {}  # These gradients have not been applied.
        self._read_late: set[Tensor] = set()
        self._sharers: Counter[object] = Counter()  # This counts the weights on each storage.
        self._aliased: list[Tensor] = []  # These weights wait only for an alias to go.
        self._spent: dict[Tensor, int] = {}  # Each has the write count that its step left.
        self._options: list[Any] = []
        self._follow(optimizer)

    def remove(self) -> None:
        for hook in self._hooks:
            hook.remove()
        for parameter in self._groups:
            del _owners[parameter]
        for parameter in self._spent:
            _stop_noticing(parameter)
            waiting = self._waiting.pop(parameter, None)
            parameter.grad = None if waiting is None else waiting.to(parameter.device)
        self._hooks = []
        self._groups = {}
        self._spent = {}

    def _follow(self, optimizer: torch.optim.Optimizer) -> None:
        """Hook the parameters that train. One that is added or unfrozen later takes one ordinary step."""
        for index, group in enumerate(optimizer.param_groups):
            for parameter in group["params"]:
                if parameter.requires_grad and parameter not in self._groups:
                    self._groups[parameter] = index
                    _owners[parameter] = weakref.ref(self)
                    self._hooks.append(
                        parameter.register_post_accumulate_grad_hook(weakly(self._on_a_gradient))
                    )
        self._sharers = Counter(parameter.untyped_storage() for parameter in self._groups)

    def _on_a_gradient(self, parameter: Tensor) -> None:
        optimizer = self._optimizer()
        gradient = parameter.grad
        if optimizer is None or gradient is None:
            return
        if _rehearsals:
            parameter.grad = None
            return
        if not self._spent:
            if _compat.has_later_step_hooks(optimizer, self._hooks[0]):
                raise RuntimeError(
                    f"A hook before the optimizer's step would see no gradients. Remove it, {_REMEDY}"
                )
            self._options = _options_of(optimizer)
        elif parameter in self._spent:
            raise RuntimeError(_ACCUMULATION)
        spent = _compat.tensor_without_storage(_Spent, parameter)
        spent.known_norm = torch.linalg.vector_norm(
            gradient.coalesce().values() if gradient.is_sparse else gradient
        )
        self._waiting[parameter] = gradient.to("cpu") if self._is_first_step else gradient
        parameter.grad = spent
        self._spent[parameter] = _compat.write_count(parameter)
        if parameter not in self._read_late:
            self._aliased.append(parameter)
        self._step_what_is_free(optimizer)

    def _step_what_is_free(self, optimizer: torch.optim.Optimizer) -> None:
        candidates = self._aliased
        self._aliased = []
        for parameter in candidates:
            if _compat.tensors_on(storage := parameter.untyped_storage()) > self._sharers[storage]:
                self._aliased.append(parameter)
                continue
            if not self._is_first_step:
                spent = parameter.grad
                self._step(optimizer, parameter)
                parameter.grad = spent
            # A fused step does not count as a write, and autograd would then use the new values unawares.
            torch.autograd.graph.increment_version(parameter)
            self._spent[parameter] = _compat.write_count(parameter)
            parameter.__class__ = _with_reads_noticed(type(parameter))

    def _on_a_late_read(self, parameter: Tensor) -> None:
        _stop_noticing(parameter)
        self._read_late.add(parameter)
        if parameter not in self._waiting:
            raise RuntimeError(
                "A weight was read after step_in_backward had stepped it, and before optimizer.step(), "
                "which the first step did not do. Take one backward for each step and read weights after "
                f"that, {_REMEDY}"
            )

    def _before_the_step(
        self, optimizer: torch.optim.Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        closure = kwargs.get("closure") or next(iter(args[1:]), None)
        if closure is None:
            return self._end_the_step(optimizer)

        def closure_and_end() -> Any:  # Lightning's backward is in there
            loss = closure()
            self._end_the_step(optimizer)
            return loss

        return args[:1], {"closure": closure_and_end}

    def _end_the_step(self, optimizer: torch.optim.Optimizer) -> None:
        for parameter in self._spent:
            _stop_noticing(parameter)
        if self._spent and _options_of(optimizer) != self._options:
            raise RuntimeError(
                "The learning rate or another option changed between backward and optimizer.step(). Set it "
                f"earlier, {_REMEDY}"
            )
        if any(_compat.write_count(parameter) != count for parameter, count in self._spent.items()):
            raise RuntimeError(
                f"A weight was changed before optimizer.step(). Change it afterwards, {_REMEDY}"
            )
        if any(type(parameter.grad) is not _Spent for parameter in self._spent):
            raise RuntimeError(
                f"A gradient was replaced or cleared before optimizer.step(). Leave it, {_REMEDY}"
            )
        if self._is_first_step and (late := {*self._read_late, *self._aliased}):
            warnings.warn(
                f"{len(late)} of {len(self._groups)} weights are read between their gradient and "
                "optimizer.step(), "
                "or have an alias, as in a state_dict. step_in_backward keeps their gradients until then.",
                PolicyWarning,
                stacklevel=2,
            )
        for parameter in self._spent:
            if parameter in self._waiting:
                self._step(optimizer, parameter)
            parameter.grad = None
        self._is_first_step &= not self._spent
        self._aliased = []
        self._spent = {}
        self._follow(optimizer)

    def _step(self, optimizer: torch.optim.Optimizer, parameter: Tensor) -> None:
        parameter.grad = self._waiting.pop(parameter).to(parameter.device)
        # A double shares the state, and hides the other parameters from hooks and from other threads.
        double = object.__new__(type(optimizer))
        group = optimizer.param_groups[self._groups[parameter]]
        vars(double).update(vars(optimizer), param_groups=[group | {"params": [parameter]}])
        with torch.no_grad(), _compat.autocast_disabled():
            inspect.unwrap(type(optimizer).step)(double)


def _options_of(optimizer: torch.optim.Optimizer) -> list[Any]:
    options = (value for group in optimizer.param_groups for name, value in group.items() if name != "params")
    return [(id(each), _compat.write_count(each)) if isinstance(each, Tensor) else each for each in options]


def step_in_backward(optimizer: torch.optim.Optimizer) -> SteppingInBackward:
    """Step each parameter during backward and free its gradient, so that the gradients never all exist.

    Keep calling ``optimizer.step()``, the scheduler and ``zero_grad()``. The weights are those of the
    ordinary step. A weight that is still needed, as by a `state_dict`, waits for its step, with a warning.

    The first step parks its gradients in the host's memory until ``optimizer.step()``. So a loop that cannot
    work raises before any weight has changed.

    Args:
        optimizer: any of torch's own but LBFGS.

    Returns:
        A handle, whose ``remove()`` undoes this.

    Raises:
        RuntimeError: with several ranks; and later on accumulation, a skipped step, a loss scaler, clipping,
            any other use of ``.grad``, or a change of a weight or an option between backward and the step.
    """
    if not isinstance(optimizer, torch.optim.Optimizer):
        raise TypeError(f"optimizer must be a torch.optim.Optimizer, got {type(optimizer).__name__}.")
    if not type(optimizer).__module__.startswith("torch.optim.") or isinstance(optimizer, torch.optim.LBFGS):
        raise ValueError(
            f"{type(optimizer).__name__} may not treat each parameter alone. Pass one of torch's optimizers "
            "other than LBFGS, before anything wraps it."
        )
    if os.environ.get("WORLD_SIZE", "1") != "1" or (
        dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1
    ):
        raise RuntimeError(
            "step_in_backward would step before the ranks have averaged their gradients. With several ranks, "
            "shard the gradients instead, as leantrain_fsdp.shard does."
        )
    owners = {_owners[p]() for group in optimizer.param_groups for p in group["params"] if p in _owners} - {
        None
    }
    if any(owner._optimizer() not in (optimizer, None) for owner in owners):
        raise ValueError(
            "Another optimizer steps some of these parameters in backward. Call its remove() first."
        )
    return next((owner for owner in owners if owner._optimizer() is optimizer), None) or SteppingInBackward(
        optimizer
    )


def steps_in_backward(parameter: Tensor) -> bool:
    return parameter in _owners and _owners[parameter]() is not None


@contextmanager
def without_steps() -> Iterator[None]:
    """Free the gradients as a step would, but leave the weights alone."""
    _rehearsals.append(None)
    try:
        yield
    finally:
        _rehearsals.pop()
