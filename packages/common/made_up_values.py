"""Give a step without values the few that it reads, such as a mask's sum or the experts of a token.

Whatever follows from Python's numbers, or from a real tensor, is computed when it is read. Any other input
holds ones, so all tokens count and none is padding. A router sends the same number of tokens to each expert.
"""

import functools
import math
from collections.abc import Callable
from typing import Any
from weakref import WeakKeyDictionary, WeakSet

import torch
from torch import Tensor, UntypedStorage

from .torch_internals import GROUPED_MM, TO_COPY, is_ordinary, schema_of, tree_map_only, without_modes

aten = torch.ops.aten
_ROUTERS = (aten.topk, aten.sort, aten.max, aten.min, aten.argmax, aten.argmin)
_MOST_ELEMENTS = 2**27
_Value = Callable[[], Tensor]


class MadeUpValues:
    """Stands between a dispatch mode and the operators on meta or fake tensors.

    Args:
        run: calls an operator that needs no values.
    """

    def __init__(self, run: Callable[[Any, Any, dict[str, Any]], Any]) -> None:
        self._run = run
        self._drawn: WeakSet[UntypedStorage] = WeakSet()
        self._storages: WeakKeyDictionary[UntypedStorage, _Value] = WeakKeyDictionary()

    def call(self, op: Any, args: Any, kwargs: dict[str, Any], inputs: list[Tensor]) -> Any:
        """Call an operator. `inputs` are the tensors among its arguments."""
        if op is aten.index.Tensor:
            args = args[0], [place for index in args[1] for place in self._places_of(index)]
        elif _reads(op, args, kwargs) and any(map(_is_empty, inputs)):
            return self._read(op, args, kwargs, next(filter(_is_empty, inputs)))
        if str(op) == GROUPED_MM:
            return _grouped_product(*args, **kwargs)
        result = self._run(op, args, kwargs)
        if not op.is_view and op.overloadpacket is not aten.set_:
            self._note(op, args, kwargs, inputs, result)
        return result

    def _note(self, op: Any, args: Any, kwargs: dict[str, Any], inputs: list[Tensor], result: object) -> None:
        """Remember how to compute the results, unless they are real numbers that follow from unknown ones."""
        is_known = all(map(self._is_known, inputs))
        # New weights must stay unknown, or one read would compute the whole model.
        is_random = torch.Tag.nondeterministic_seeded in op.tags or "empty" in op.__name__
        for index, output in enumerate(result if isinstance(result, list | tuple) else [result]):
            if not (isinstance(output, Tensor) and _is_empty(output)):
                continue
            storage = output.untyped_storage()
            if output.is_floating_point() and (is_random or not is_known):
                self._storages.pop(storage, None)
                if is_random:
                    self._drawn.add(storage)
                continue
            is_written = any(storage is each.untyped_storage() for each in inputs if _is_empty(each))
            if is_written and not (schema_of(op).is_mutable and torch.Tag.inplace_view not in op.tags):
                continue
            if op.overloadpacket in _ROUTERS and not is_known:
                named = (
                    dict(zip((each.name for each in schema_of(op).arguments), args, strict=False)) | kwargs
                )
                choices = args[0].shape[-1 if named.get("dim") is None else named["dim"]]
                self._storages[storage] = functools.partial(_in_turns, output.numel(), choices)
            else:
                arguments = tree_map_only(Tensor, lambda each: _Later(self._value_of(each)), (args, kwargs))
                before = self._whole_of(output) if is_written else None
                value = functools.partial(_computed, op, arguments, index, _layout_of(output), before)
                self._storages[storage] = functools.cache(value)

    def _is_known(self, tensor: Tensor) -> bool:
        is_real_number = tensor.is_floating_point() or tensor.is_complex()
        return not (is_real_number and _is_empty(tensor)) or tensor.untyped_storage() in self._storages

    def _whole_of(self, tensor: Tensor) -> _Value:
        size = tensor.untyped_storage().nbytes() // tensor.itemsize
        return self._storages.get(tensor.untyped_storage()) or functools.partial(
            _full, 1, (size,), tensor.dtype
        )

    def _value_of(self, tensor: Tensor) -> _Value:
        if not _is_empty(tensor):
            return lambda: tensor
        if (whole := self._storages.get(tensor.untyped_storage())) is None:
            # Sampling by rejection ends only if it finds its numbers near their mean.
            filler = int(tensor.untyped_storage() not in self._drawn)
            return functools.partial(_full, filler, tuple(tensor.shape), tensor.dtype)
        dtype, *view = _layout_of(tensor)
        return lambda: whole().view(dtype).as_strided(*view)

    def _read(self, op: Any, args: Any, kwargs: dict[str, Any], like: Tensor) -> Any:
        arguments = tree_map_only(Tensor, lambda each: _Later(self._value_of(each)), (args, kwargs))
        with without_modes():
            result = _on_the_cpu(op, arguments)
        if op in (TO_COPY, aten.copy_.default):
            return result
        return tree_map_only(Tensor, lambda each: self._with_the_value(each, like), result)

    def _with_the_value(self, value: Tensor, like: Tensor) -> Tensor:
        tensor = like.new_empty(value.shape, dtype=value.dtype)
        self._storages[tensor.untyped_storage()] = lambda: value.contiguous().view(-1)
        return tensor

    def _places_of(self, index: Tensor | None) -> Any:
        if index is None or index.dtype not in (torch.bool, torch.uint8):
            return [index]
        return self.call(aten.nonzero.default, (index,), {}, [index]).unbind(1)


class _Later:
    def __init__(self, value: _Value) -> None:
        self.value = value


def _is_empty(tensor: Tensor) -> bool:
    """Tell whether a tensor lacks its values. The storage of a fake one is on the meta device too."""
    is_dense = tensor.layout is torch.strided and (is_ordinary(tensor) or tensor.is_meta)
    return is_dense and tensor.untyped_storage().device.type == "meta"


def _reads(op: Any, args: Any, kwargs: dict[str, Any]) -> bool:
    if op is TO_COPY:
        return bool(args[0].is_meta and (kwargs.get("device") or args[0].device).type != "meta")
    if op is aten.copy_.default:
        return not _is_empty(args[0])
    return torch.Tag.data_dependent_output in op.tags or torch.Tag.dynamic_output_shape in op.tags


def _layout_of(tensor: Tensor) -> tuple[Any, ...]:
    return tensor.dtype, tuple(tensor.shape), tensor.stride(), tensor.storage_offset()


def _full(filler: int, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    return torch.full((), filler, dtype=dtype, device="cpu").expand(shape)


def _in_turns(count: int, choices: int) -> Tensor:
    return torch.arange(count, device="cpu") % choices


def _on_the_cpu(op: Any, arguments: Any, written: Tensor | None = None) -> Any:
    args, kwargs = tree_map_only(_Later, lambda each: each.value(), arguments)
    if "device" in kwargs:
        kwargs = kwargs | {"device": torch.device("cpu"), "pin_memory": False}
    if written is not None:
        args, kwargs = (
            (args, kwargs | {"out": written}) if "out" in kwargs else ((written, *args[1:]), kwargs)
        )
    if op.overloadpacket is aten.histc:  # A CPU counts only real numbers.
        return op(args[0].float(), *args[1:], **kwargs).to(args[0].dtype)
    with torch.autocast("cpu", enabled=False):
        return op(*args, **kwargs)


def _computed(op: Any, arguments: Any, index: int, layout: tuple[Any, ...], before: _Value | None) -> Tensor:
    """Return all of a storage after an operator has made it, or has written to it."""
    dtype, shape, strides, offset = layout
    if math.prod(shape) > _MOST_ELEMENTS:
        raise ValueError(
            f"The step reads a value that follows from a tensor of the shape {list(shape)}, which is "
            "too large to make up. Predict a shorter batch, or pass no attention mask."
        )
    if before is not None:
        whole = before().clone(memory_format=torch.contiguous_format)
        _on_the_cpu(op, arguments, whole.view(dtype).as_strided(shape, strides, offset))
        return whole
    result = _on_the_cpu(op, arguments)
    output = torch.empty_strided(shape, strides, dtype=dtype, device="cpu")
    output.copy_(result[index] if isinstance(result, list | tuple) else result)
    return output.as_strided((output.untyped_storage().nbytes() // dtype.itemsize,), (1,))


def _grouped_product(left: Tensor, right: Tensor, offs: Tensor | None = None, *_: Any, **__: Any) -> Tensor:
    """torch works out this shape only for bfloat16, though a real device multiplies any dtype."""
    groups = [len(offs if left.ndim == 2 and offs is not None else left)] if left.ndim == right.ndim else []
    return left.new_empty(*groups, left.shape[-2], right.shape[-1])
