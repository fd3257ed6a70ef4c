"""Take a snapshot of all that a forward pass may change in a model, and put it back."""

import random
import sys
import warnings
from collections import deque
from collections.abc import Callable, Collection
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

# Larger weights are not copied. A forward pass writes to few, such as a scale that it initialises.
_MOST_COPIED_ELEMENTS = 2**16
_CONTAINERS = (dict, list, set, deque)
_PACKAGE = __name__.rsplit(".", 2)[0]


class Snapshot:
    """Holds the modules' attributes, the containers, tensors and simple objects in them, and random state.

    Args:
        ignored: attributes of modules that keep their later values.
        checks_weights: warn of a write to a weight that was not copied.
    """

    def __init__(
        self, model: nn.Module, ignored: Collection[str] = (), *, checks_weights: bool = True
    ) -> None:
        self._seen: dict[int, object] = {}
        self._modules: list[tuple[dict[str, tuple[Tensor, Tensor]], list[Callable[[], object]]]] = []
        for path, module in model.named_modules():
            # torch's wrappers and lazy modules set themselves up once, and must stay so.
            is_lazy = any(map(nn.parameter.is_lazy, module.parameters(recurse=False)))
            if not is_lazy and not type(module).__module__.startswith("torch.distributed.fsdp.fully_sharded"):
                self._undo: list[Callable[[], object]] = [
                    partial(_restore_module, module, dict(vars(module)), ignored)
                ]
                for value in (value for name, value in vars(module).items() if name not in ignored):
                    self._visit(value, enters_objects=True)
                weights = module.named_parameters(path, recurse=False) if checks_weights else ()
                sums = {name: (weight, _norm(weight)) for name, weight in weights if _is_uncopied(weight)}
                self._modules.append((sums, self._undo))
        self._undo = []
        self._undo.append(partial(random.setstate, random.getstate()))
        if numpy := sys.modules.get("numpy.random"):
            self._undo.append(partial(numpy.set_state, numpy.get_state()))
        self._undo.append(partial(torch.set_rng_state, torch.get_rng_state()))
        for device in {parameter.device for parameter in model.parameters()}:
            if device.type not in ("cpu", "meta"):
                backend = getattr(torch, device.type)
                self._undo.append(partial(backend.set_rng_state, backend.get_rng_state(device), device))

    def restore(self) -> None:
        for norms, undos in (*self._modules, ({}, self._undo)):
            changed = [name for name, (weight, norm) in norms.items() if not _norm(weight).equal(norm)]
            if changed:  # The module then keeps its flags too, which may say that it has been initialised.
                warnings.warn(
                    f"The measured step wrote to {changed[0]}, which is too large to be put back. Run one "
                    "real step first, or load the weights again.",
                    stacklevel=2,
                )
                undos.clear()
                norms.clear()
            for undo in undos:
                undo()

    def _visit(self, item: Any, *, enters_objects: bool) -> None:
        if isinstance(item, int | float | str | None | nn.Module) or id(item) in self._seen:
            return
        self._seen[id(item)] = item
        if isinstance(item, (*_CONTAINERS, tuple)):
            if not isinstance(item, tuple):
                self._undo.append(partial(refill, item, content_of(item)))
            for part in item.values() if isinstance(item, dict) else item:
                self._visit(part, enters_objects=enters_objects)
        elif isinstance(item, Tensor):
            self._visit_tensor(item)
        elif isinstance(item, torch.Generator):
            self._undo.append(partial(item.set_state, item.get_state()))
        elif isinstance(item, random.Random) and not isinstance(item, random.SystemRandom):
            self._undo.append(partial(item.setstate, item.getstate()))
        elif hasattr(type(item), "bit_generator"):  # NumPy's
            self._undo.append(partial(setattr, item.bit_generator, "state", item.bit_generator.state))
        elif type(item).__name__ == "ndarray" and item.flags.writeable:
            self._undo.append(partial(item.__setitem__, Ellipsis, item.copy()))
        elif enters_objects and _is_simple_object(item):
            self._visit(vars(item), enters_objects=False)

    def _visit_tensor(self, tensor: Tensor) -> None:
        is_weight = isinstance(tensor, nn.Parameter)
        if type(tensor) is not nn.Parameter and is_weight and not hasattr(tensor, "to_local"):
            # A quantised weight may be packed anew on first use, together with its attributes.
            self._visit(vars(tensor), enters_objects=True)
            if type(tensor.data) is Tensor:
                self._undo.append(partial(setattr, tensor, "data", tensor.data))
            return
        part = local_part(tensor)
        if _has_values(part) and not (is_weight and part.numel() > _MOST_COPIED_ELEMENTS):
            self._undo.append(partial(_restore_values, tensor, part, part.to("cpu", copy=True)))


def _restore_module(module: nn.Module, attributes: dict[str, Any], ignored: Collection[str]) -> None:
    later = {name: value for name, value in vars(module).items() if name in ignored}
    refill(vars(module), {name: each for name, each in attributes.items() if name not in ignored} | later)


def _has_values(part: Tensor) -> bool:
    is_dense = type(part) is Tensor and part.layout is torch.strided and not (part.is_meta or part.is_nested)
    return is_dense and (part.untyped_storage().nbytes() > 0 or not part.numel())  # FSDP frees storages


def _is_uncopied(weight: Tensor) -> bool:
    part = local_part(weight)
    return (
        _has_values(part)
        and part.is_floating_point()
        and part.numel() > _MOST_COPIED_ELEMENTS
        and part.itemsize > 1
    )


def _norm(weight: Tensor) -> Tensor:
    """Return the norms of some pieces of a weight, which show nearly any write."""
    part = local_part(weight)
    pieces = part.chunk(8) if _has_values(part) else ()
    sums = [
        torch.linalg.vector_norm(piece, 1, dtype=torch.promote_types(piece.dtype, torch.float32))
        for piece in pieces
    ]
    return torch.stack(sums).nan_to_num().cpu() if sums else torch.zeros(0, device="cpu")


def _is_simple_object(item: Any) -> bool:
    home = type(item).__module__
    is_machinery = home.partition(".")[0] in ("torch", *sys.stdlib_module_names) and home != "types"
    is_ours = "leantrain" in home or home.startswith(f"{_PACKAGE}.")
    return hasattr(item, "__dict__") and not (isinstance(item, type) or is_machinery or is_ours)


def _restore_values(tensor: Tensor, part: Tensor, values: Tensor) -> None:
    """`part` is an alias of the tensor as it was. Its `.data` may since have been swapped or resized."""
    if not _has_values(part):
        return
    if type(tensor) in (Tensor, nn.Parameter) and not (
        tensor.device == part.device and tensor.is_set_to(part)
    ):
        tensor.data = part
    if not part.cpu().equal(values):
        part.data.copy_(values)


def content_of(container: Any) -> Any:
    return dict(container) if isinstance(container, dict) else list(container)


def refill(container: Any, content: Any) -> None:
    """Give a container its earlier content. One that still has it is not touched."""
    now, then = ([*each, *each.values()] if isinstance(each, dict) else each for each in (container, content))
    if len(now) == len(then) and all(new is old for new, old in zip(now, then, strict=True)):
        return
    container.clear()
    if isinstance(container, dict):
        for key, value in content.items():
            container[key] = value
    else:
        (container.update if isinstance(container, set) else container.extend)(content)


def local_part(tensor: Any) -> Tensor:
    """Return this rank's part of a tensor, outside autograd."""
    part: Tensor = tensor.detach().to_local() if hasattr(tensor, "to_local") else tensor.detach()
    return part
