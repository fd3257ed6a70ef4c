"""Say what each torch operation does to deferred logits.

A *rule* gets an `Operation` in which each deferred tensor is replaced by its source. It returns new sources,
or a tensor that it computed in chunks, or None if all values are needed.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._chunked.chunks import map_chunks
from .._chunked.formula import Formula, slice_classes
from .._compat import runs_while_tracing
from .._loss.objectives import head_cross_entropy
from .._precision import accumulation_dtype, autocast_dtype
from .checksum import Checksum
from .source import LogitsSource


class Operation(NamedTuple):
    name: str
    function: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    def argument(self, position: int, name: str, default: object = None) -> Any:
        return self.args[position] if position < len(self.args) else self.kwargs.get(name, default)


_ELEMENTWISE = (
    *(
        "add",
        "sub",
        "mul",
        "div",
        "neg",
        "pow",
        "rsub",
        "rdiv",
        "abs",
        "square",
        "sqrt",
        "rsqrt",
        "exp",
        "log",
    ),
    *("tanh", "sigmoid", "softsign", "softplus", "relu", "hardtanh", "clamp", "clamp_min", "clamp_max"),
    *("minimum", "maximum", "masked_fill", "where", "nan_to_num", "clone"),
)
_CASTS = ("to", "type", "type_as", "float", "double", "half", "bfloat16")
_RESHAPES = ("view", "view_as", "reshape", "reshape_as", "flatten", "unflatten", "squeeze", "unsqueeze")
_REDUCTIONS = ("logsumexp", "sum", "nansum", "mean", "amax", "amin", "argmax", "argmin")
_SYNONYMS = {
    "radd": "add",
    "rmul": "mul",
    "multiply": "mul",
    "subtract": "sub",
    "clip": "clamp",
    "negative": "neg",
    "truediv": "div",
    "true_divide": "div",
    "divide": "div",
    "rtruediv": "rdiv",
    "iadd": "add_",
    "isub": "sub_",
    "imul": "mul_",
    "idiv": "div_",
    "itruediv": "div_",
}
_IN_PLACE: dict[str, Callable[..., Tensor]] = {
    "add_": torch.add,
    "sub_": torch.sub,
    "mul_": torch.mul,
    "div_": torch.div,
    "tanh_": torch.tanh,
}
_Outcome = LogitsSource | list[LogitsSource] | Tensor | tuple[Tensor, ...] | None


@runs_while_tracing
def operation_name(function: Any) -> str:
    """Return one name for a function, its method and its operator. Reading a property is ``".property"``."""
    name: str = getattr(function, "__name__", "")
    if name == "__get__":
        descriptor = function.__self__
        return f".{getattr(descriptor, 'fget', descriptor).__name__}"
    name = name[2:-2] if name.startswith("__") else name
    return _SYNONYMS.get(name, name)


def apply_rule(op: Operation) -> _Outcome:
    if (
        any([isinstance(value, LogitsSource) for value in op.kwargs.values()])
        or op.kwargs.get("out") is not None
    ):
        return None
    if op.name in _ELEMENTWISE:
        return _elementwise(op)
    if op.name in ("stack", "cat", "concat", "concatenate") and op.args:
        return _join(op.args[0], op)
    if not op.args or not isinstance(op.args[0], LogitsSource):
        return None
    rule = _RULES.get(op.name)
    return None if rule is None else rule(op.args[0], op)


def _derive(source: LogitsSource, formula: Formula) -> LogitsSource:
    return LogitsSource(formula, source.checksums, source.head_pass)


def _combine(sources: list[LogitsSource], formula: Formula) -> LogitsSource:
    checksums: list[Checksum] = []
    for each in sources:
        checksums += [new for new in each.checksums if not any([new is known for known in checksums])]
    return LogitsSource(formula, checksums, sources[0].head_pass)


def _elementwise(op: Operation) -> LogitsSource | None:
    sources = [arg for arg in op.args if isinstance(arg, LogitsSource)]
    if not sources or op.kwargs.get("inplace") or any([isinstance(v, Tensor) for v in op.kwargs.values()]):
        return None
    shape = sources[0].formula.shape
    args: list[Any] = []
    for arg in op.args:
        if isinstance(arg, LogitsSource):
            if arg.formula.shape != shape:
                return None
            args.append(arg.formula)
        elif isinstance(arg, Tensor):
            operand = _operand(arg, shape)
            if operand is None:
                return None
            args.append(operand)
        else:
            args.append(arg)
    return _combine(sources, Formula.call(op.name, op.function, args, op.kwargs))


def _operand(tensor: Tensor, shape: tuple[int, ...]) -> Formula | Tensor | None:
    """Take in a tensor with a value for all logits, for each class or for each token.

    Anything larger is full-size already.
    """
    # Each is copied, since it is read again later, when plain PyTorch would long be done with it.
    if tensor.ndim == 0:
        return tensor.clone()
    if tensor.ndim > len(shape):
        return None
    if all([size == 1 for size in tensor.shape[:-1]]):
        return tensor.reshape(-1).clone()
    fits = all([size in (1, full) for size, full in zip(tensor.shape[::-1], shape[::-1], strict=False)])
    return Formula.of(tensor.clone().expand(*shape[:-1], 1)) if fits and tensor.shape[-1] == 1 else None


def _in_place(source: LogitsSource, op: Operation) -> LogitsSource | None:
    """Record a write by a number. With no new tensor for autograd, it just extends the formula."""
    if op.kwargs or not all([isinstance(arg, (int, float)) for arg in op.args[1:]]):
        return None
    if source.formula.requires_grad and not torch.is_grad_enabled():
        return None
    if source.aliased and torch.compiler.is_compiling():
        return None
    formula = Formula.call(op.name[:-1], _IN_PLACE[op.name], [source.formula, *op.args[1:]])
    source.write(formula if source.formula.requires_grad else formula.detach(), op.function, op.args[1:])
    return source


def _cast(source: LogitsSource, op: Operation) -> LogitsSource | None:
    formula = source.formula
    others = [arg.formula.sample(0) if isinstance(arg, LogitsSource) else arg for arg in op.args[1:]]
    sample = op.function(formula.sample(0), *others, **op.kwargs)
    if not isinstance(sample, Tensor) or not sample.is_floating_point():
        return None
    if sample.dtype == formula.dtype and sample.device == formula.device and not op.kwargs.get("copy"):
        return source
    return _derive(source, Formula.call("cast", _to, [formula, sample.device, sample.dtype]))


def _to(tensor: Tensor, device: torch.device, dtype: torch.dtype) -> Tensor:
    return tensor.to(device, dtype)


def _detach(source: LogitsSource, op: Operation) -> LogitsSource:
    return _as_view(_derive(source, source.formula.detach()), source, Tensor.detach, ())


def _contiguous(source: LogitsSource, op: Operation) -> LogitsSource:
    return source if source.contiguous else _derive(source, source.formula)


def _as_view(
    view: LogitsSource, base: LogitsSource, function: Callable[..., Tensor], args: tuple[Any, ...]
) -> LogitsSource:
    view.base = base
    view.view = (function, args)
    view.contiguous = base.contiguous
    view.writes = base.writes
    view.writes_known = base.writes_known
    view.aliased = True
    base.aliased = True
    return view


def _reshape(source: LogitsSource, op: Operation) -> LogitsSource | None:
    formula = source.formula
    if isinstance(op.argument(1, "dtype"), torch.dtype):
        return None
    args = [_shaped_like(arg.formula) if isinstance(arg, LogitsSource) else arg for arg in op.args]
    shape = tuple(op.function(*args, **op.kwargs).shape)
    if not shape or shape[-1] != formula.classes:
        return None
    inputs = [tensor.reshape((*shape[:-1], tensor.shape[-1])) for tensor in formula.inputs]
    result = _derive(source, formula.with_inputs(inputs))
    copies = op.name in ("reshape", "reshape_as", "flatten") and not source.contiguous
    return result if copies else _as_view(result, source, torch.reshape, (shape,))


def _transpose(source: LogitsSource, op: Operation) -> LogitsSource | None:
    formula = source.formula
    ndim = len(formula.shape)
    dims = (op.argument(1, "dim0") % ndim, op.argument(2, "dim1") % ndim)
    if ndim - 1 in dims:
        return None
    result = _derive(source, formula.with_inputs([tensor.transpose(*dims) for tensor in formula.inputs]))
    _as_view(result, source, torch.transpose, dims).contiguous = False
    return result


def _shaped_like(formula: Formula) -> Tensor:
    return torch.zeros((), device=formula.device).expand(formula.shape)


def _index(source: LogitsSource, op: Operation) -> LogitsSource | None:
    formula = source.formula
    index = op.args[1] if isinstance(op.args[1], tuple) else (op.args[1],)
    basic = [item is None or item is Ellipsis or isinstance(item, (int, slice)) for item in index]
    if not index or not all(
        [plain or isinstance(item, (Tensor, list)) for plain, item in zip(basic, index, strict=True)]
    ):
        return None
    dimensions = sum([_dimensions_indexed(item) for item in index])
    if dimensions == len(formula.shape) or any([item is Ellipsis for item in index[:-1]]):
        tokens = index[:-1]
        classes = index[-1]
    else:
        tokens = index
        classes = slice(None)
    if not isinstance(classes, slice):
        return None
    formula = formula.with_inputs([tensor[(*tokens, slice(None))] for tensor in formula.inputs])
    if not (classes.start is None and classes.stop is None and classes.step is None):
        formula = Formula.call(
            "slice_classes", slice_classes, [formula, classes.start, classes.stop, classes.step]
        )
    result = _derive(source, formula)
    if all(basic):
        _as_view(result, source, _getitem, (index,)).contiguous = False
    return result


def _select(source: LogitsSource, op: Operation) -> LogitsSource | None:
    """Do `select`, `index_select` and `narrow` along the tokens, as indexing."""
    dim = op.argument(1, "dim")
    ndim = len(source.formula.shape)
    item = op.argument(2, "start" if op.name == "narrow" else "index")
    if not isinstance(dim, int) or not -ndim <= dim < ndim or dim % ndim == ndim - 1:
        return None
    if op.name == "narrow":
        start = item % source.formula.shape[dim] if item < 0 else item
        item = slice(
            start, start + op.function(_shaped_like(source.formula), *op.args[1:], **op.kwargs).shape[dim]
        )
    item = item.reshape(-1) if op.name == "index_select" else item
    return _index(source, Operation("getitem", _getitem, (source, (*[slice(None)] * (dim % ndim), item)), {}))


def _split(source: LogitsSource, op: Operation) -> list[LogitsSource] | None:
    """Cut along the tokens, as `unbind`, `split`, `chunk` and `tensor_split` do."""
    shape = source.formula.shape
    unbinds = op.name == "unbind"
    dim = op.argument(1 if unbinds else 2, "dim", 0)
    if not isinstance(dim, int) or not -len(shape) <= dim < len(shape) or dim % len(shape) == len(shape) - 1:
        return None
    dim = dim % len(shape)
    start = 0
    parts = []
    for piece in op.function(_shaped_like(source.formula), *op.args[1:], **op.kwargs):
        end = start + (1 if unbinds else piece.shape[dim])
        index = (*[slice(None)] * dim, start if unbinds else slice(start, end))
        parts.append(_index(source, Operation("getitem", _getitem, (source, index), {})))
        start = end
    return [part for part in parts if part is not None] if start == shape[dim] else None


def _join(sources: object, op: Operation) -> LogitsSource | None:
    """Put together along the tokens what one formula gives on several inputs, as `stack` and `cat` do."""
    if not isinstance(sources, list) or not all([isinstance(each, LogitsSource) for each in sources]):
        return None
    first = sources[0].formula
    dim = op.argument(1, "dim", op.kwargs.get("axis", 0))
    ndim = len(first.shape) + (op.name == "stack")
    if not isinstance(dim, int) or not -ndim <= dim < ndim or dim % ndim == ndim - 1:
        return None
    kinds = [[(tensor.shape[-1], tensor.dtype) for tensor in each.formula.inputs] for each in sources]
    if not all(
        [
            first.root.is_like(each.formula.root) and kind == kinds[0]
            for each, kind in zip(sources, kinds, strict=True)
        ]
    ):
        return None
    head_pass = sources[0].head_pass
    others = [each.head_pass for each in sources if each.head_pass is not head_pass]
    if any([other.backward_hooks or other.for_loss for other in others]):
        return None
    inputs = [
        op.function([each.formula.inputs[i] for each in sources], dim) for i in range(len(first.inputs))
    ]
    return _combine(sources, first.with_inputs(inputs))


def _dimensions_indexed(item: object) -> int:
    if isinstance(item, list):
        return _dimensions_indexed(torch.tensor(item))
    if isinstance(item, Tensor):
        return item.ndim if item.dtype in (torch.bool, torch.uint8) else 1
    return 0 if item is None or item is Ellipsis or isinstance(item, bool) else 1


def _getitem(tensor: Tensor, index: Any) -> Tensor:
    return tensor[index]


def _along_classes(source: LogitsSource, op: Operation) -> bool:
    dim = op.argument(1, "dim")
    return isinstance(dim, int) and dim in (-1, len(source.formula.shape) - 1)


def _softmax(source: LogitsSource, op: Operation) -> LogitsSource | None:
    if not _along_classes(source, op):
        return None
    function = torch.softmax if op.name == "softmax" else torch.log_softmax
    formula = Formula.call(op.name, function, [source.formula, -1], {"dtype": op.argument(2, "dtype")})
    return _derive(source, formula)


def _reduce(source: LogitsSource, op: Operation) -> Tensor | None:
    # Summing the head's own output, or a view of it, counts as reading it, which keeps it readable later.
    is_a_copy = source.base is None and len(source.earlier_hooks) > 0
    if op.name in ("sum", "nansum", "mean") and is_a_copy and len(op.args) == 1 and not op.kwargs:
        with torch.set_grad_enabled(torch.is_grad_enabled() and source.formula.requires_grad):
            return _reduce_all(source, getattr(torch, op.name))
    if not _along_classes(source, op):
        return None
    function = getattr(torch, op.name)
    dtype = {"dtype": op.kwargs["dtype"]} if "dtype" in op.kwargs else {}
    result = map_chunks(
        lambda logits: function(logits, -1, **dtype), [source.checked_formula()], source.head_pass.chunk_bytes
    )
    return (result.unsqueeze(-1) if op.argument(2, "keepdim") else result).clone()


def _reduce_all(source: LogitsSource, function: Callable[..., Tensor]) -> Tensor:
    formula = source.checked_formula()
    wide = accumulation_dtype(formula.dtype)
    rows = map_chunks(
        lambda logits: function(logits, -1, dtype=wide), [formula], source.head_pass.chunk_bytes
    )
    return function(rows).to(formula.dtype)


def _best(source: LogitsSource, op: Operation) -> Any:
    """Find the classes of `max`, `min` or `topk` along the vocabulary, and then gather their logits."""
    position = 2 if op.name == "topk" else 1
    dim = op.argument(position, "dim", -1 if op.name == "topk" else None)
    if not isinstance(dim, int) or dim not in (-1, len(source.formula.shape) - 1):
        return None
    if op.name == "topk":
        options = {name: op.argument(at, name, True) for at, name in ((3, "largest"), (4, "sorted"))}
        options["k"] = op.argument(1, "k")
    else:
        options = {"keepdim": True}
    find = getattr(torch, op.name)
    formula = source.checked_formula().detach()
    indices = map_chunks(
        lambda logits: find(logits, dim=-1, **options)[1], [formula], source.head_pass.chunk_bytes
    )
    values = _gather(source, Operation("gather", torch.gather, (source, -1, indices), {}))
    assert values is not None
    if op.name != "topk" and not op.argument(2, "keepdim"):
        values = values.squeeze(-1)
        indices = indices.squeeze(-1)
    return getattr(torch.return_types, op.name)((source.hand_out(values), indices))


def _gather(source: LogitsSource, op: Operation) -> Tensor | None:
    index = op.argument(2, "index")
    if not _along_classes(source, op) or tuple(index.shape[:-1]) != source.formula.shape[:-1]:
        return None
    formulas = [source.checked_formula(), Formula.of(index)]
    return map_chunks(
        lambda logits, at: logits.gather(-1, at), formulas, source.head_pass.chunk_bytes
    ).clone()


def _cross_entropy(source: LogitsSource, op: Operation) -> Tensor | None:
    formula = source.checked_formula()
    target = op.argument(1, "target")
    if op.name == "nll_loss":
        if formula.root.name != "log_softmax":
            return None
        formula = formula.before_last_step()
    legacy = op.argument(3, "size_average") is not None or op.argument(5, "reduce") is not None
    if legacy or len(formula.shape) != 2 or not isinstance(target, Tensor) or target.is_floating_point():
        return None
    loss = head_cross_entropy(
        formula,
        target,
        class_weight=op.argument(2, "weight"),
        ignore_index=op.argument(4, "ignore_index", -100),
        reduction=op.argument(6, "reduction", "mean"),
        label_smoothing=op.argument(7, "label_smoothing", 0.0),
        **source.loss_options(),
    )
    return loss.clone() if autocast_dtype(formula.device) is not None else loss.to(formula.dtype, copy=True)


_RULES: dict[str, Callable[[LogitsSource, Operation], _Outcome]] = {
    **dict.fromkeys(_IN_PLACE, _in_place),
    **dict.fromkeys(_CASTS, _cast),
    **dict.fromkeys(_RESHAPES, _reshape),
    **dict.fromkeys(_REDUCTIONS, _reduce),
    "contiguous": _contiguous,
    "detach": _detach,
    **dict.fromkeys(("unbind", "split", "chunk", "tensor_split"), _split),
    "getitem": _index,
    **dict.fromkeys(("select", "index_select", "narrow"), _select),
    "softmax": _softmax,
    "log_softmax": _softmax,
    "gather": _gather,
    **dict.fromkeys(("max", "min", "topk"), _best),
    "transpose": _transpose,
    "cross_entropy": _cross_entropy,
    "nll_loss": _cross_entropy,
}
