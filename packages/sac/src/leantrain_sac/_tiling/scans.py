"""Run the scan of a hybrid's linear attention or state-space layer on a few heads at a time.

Without its GPU kernels, transformers computes such a scan in plain PyTorch, which keeps dozens of tensors as
large as the hidden state. It mixes tokens, but each head or channel stands alone. Which arguments have
heads is guessed from their shapes, and checked on the first tokens of a real call.
"""

import dataclasses
import functools
import inspect
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor, nn

from .._common.prediction import rounds_of
from .ops import ResultKind
from .pieces import WHOLE, Index, Piece, PiecewiseStage, Total, autocasting
from .probe import Effects, agree, examining, leaves_behind, random_tensor
from .registry import Expansion, Tileable, autocast_of, device_to_probe, finding_for, run_as_one_operator
from .replicas import namespace_of
from .trace import Unfit

_TILES_FOR_A_PIECE = 4  # A scan loops in Python, and each piece repeats that loop.
_PROBED_LENGTH = 71
_LEAST_EXPANSION = 8  # A function that makes fewer copies of its input, as a convolution does, stays whole.
_PLAIN = (type(None), bool, int, float, str)


class _Running(threading.local):
    layer: Any = None


_running = _Running()


class TiledScans(Tileable):
    """This mixin marks a layer's calls. The functions that it may call are wrapped, and look for the mark."""

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if not self._tiles or torch.compiler.is_compiling():
            return super().forward(*args, **kwargs)
        before = _running.layer
        try:
            _running.layer = self
            return super().forward(*args, **kwargs)
        finally:
            _running.layer = before

    def _prepare_for_tiles(self) -> None:
        super()._prepare_for_tiles()
        namespace = namespace_of(self)
        for name, function in list(namespace.items()):
            if _is_a_fallback(function) and getattr(function, "_tiles_of", None) != __name__:
                namespace[name] = _wrapped(function)


def may_scan(module: nn.Module) -> bool:
    """Tell whether a layer has a convolution, and comes from a file with fallbacks for kernels."""
    has_a_convolution = any(isinstance(each, nn.Conv1d) for each in module.children())
    return has_a_convolution and any(map(_is_a_fallback, namespace_of(module).values()))


def _is_a_fallback(item: Any) -> bool:
    """Tell whether transformers runs this function in PyTorch, for want of a library with its kernel."""
    for _ in range(3):  # These are our wrapper, that of the Hub's kernels, and transformers' own.
        function = item.forward if isinstance(item, nn.Module) else item
        if not inspect.isfunction(getattr(function, "__func__", function)):
            return False
        around = inspect.getclosurevars(function).nonlocals
        if "torch_function" in around:
            return around.get("implementation") is around["torch_function"]
        item = around.get("function", around.get("func"))
    return False


def _wrapped(function: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(function, updated=())
    def scan(*args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling() or (layer := _running.layer) is None:
            return function(*args, **kwargs)
        try:
            _running.layer = None
            return _in_pieces(layer, function, dict(enumerate(args)) | kwargs)
        finally:
            _running.layer = layer

    vars(scan)["_tiles_of"] = __name__
    return scan


class _Finding(NamedTuple):
    result: ResultKind
    axes: tuple[int | None, ...]  # Each tensor has its heads, or groups of them, along this dimension.
    form: "_Form"
    reached: tuple[bool, ...]
    expansion: Expansion


@dataclasses.dataclass
class _Stage(PiecewiseStage):
    """Its first tensor is (rows, length, heads, width) or (rows, channels, length)."""

    function: Callable[..., Any]
    constants: dict[int | str, Any]
    places: list[int | str]  # The tensors are the arguments with these numbers or names.
    axes: tuple[int | None, ...]
    most_pieces: int
    autocast: torch.dtype | None

    def pieces(self, tensors: Sequence[Tensor], needs: Sequence[bool]) -> Iterator[Piece]:
        sizes = [each.shape[axis] for each, axis in zip(tensors, self.axes, strict=True) if axis is not None]
        counts = (n for n in range(self.most_pieces, 0, -1) if sizes[0] % n == 0)
        count = next(n for n in counts if all(size % n == 0 or n % size == 0 for size in sizes))
        for number in rounds_of(range(count), tensors[0].device):
            reads: list[Index] = []
            for each, axis in zip(tensors, self.axes, strict=True):
                size = 1 if axis is None else each.shape[axis]
                heads = slice(number * size // count, -(-(number + 1) * size // count))
                reads.append(WHOLE if axis is None else (*[slice(None)] * axis, heads))
            yield Piece(self.run, reads, reads[0])

    def total_for(self, position: int, tensor: Tensor) -> Total:
        axis = self.axes[position]
        return Total(tensor, tensor.shape, overlaps=axis is None or tensor.shape[axis] < self.most_pieces)

    def call(self, *tensors: Tensor) -> Any:
        return _call(self.function, self.constants | dict(zip(self.places, tensors, strict=True)))

    def run(self, *tensors: Tensor) -> Tensor:
        return _packed(self.call(*tensors))

    def shape_of_the_result(self, inputs: Tensor, piece: Tensor) -> tuple[int, ...]:
        axis = inputs.ndim - 2
        return *piece.shape[:axis], inputs.shape[axis], piece.shape[-1]


class _Form(NamedTuple):
    """Describes what a scan returns: its tokens alone, or in a tuple with its last state or with None."""

    is_a_tuple: bool
    dtype: torch.dtype
    state: tuple[tuple[int, ...], torch.dtype] | None  # The shape is that of one row.

    @classmethod
    def of(cls, results: Any, main: Tensor) -> "_Form":
        tokens, *others = results if isinstance(results, tuple) else [results]
        if not isinstance(tokens, Tensor) or tokens.shape[:-1] != main.shape[:-1] or len(others) > 1:
            raise Unfit("returns something else than its tokens")
        state = next(iter(others), None)
        return cls(bool(others), tokens.dtype, None if state is None else (state.shape[1:], state.dtype))

    def unpacked(self, packed: Tensor, length: int) -> Any:
        if self.state is None:
            return (packed, None) if self.is_a_tuple else packed
        axis = 1 if packed.ndim == 4 else 2
        tokens, state = packed.split([length, packed.shape[axis] - length], axis)
        state = state.transpose(1, 2) if packed.ndim == 4 else state
        shape, dtype = self.state
        return tokens.to(self.dtype), state.reshape(len(state), *shape).to(dtype).clone(
            memory_format=torch.contiguous_format
        )


def _packed(results: Any) -> Tensor:
    """An operator of ours has one result. So the last state, which a cache asks for, follows the tokens."""
    tokens, state = results if isinstance(results, tuple) else (results, None)
    if state is None:
        return cast(Tensor, tokens)
    if tokens.ndim == 3:
        return torch.cat([tokens, state], 2)
    return torch.cat([tokens, state.reshape(*state.shape[:2], -1, tokens.shape[-1]).transpose(1, 2)], 1)


def _call(function: Callable[..., Any], given: dict[Any, Any]) -> Any:
    args = [given[place] for place in sorted(place for place in given if isinstance(place, int))]
    return function(*args, **{place: item for place, item in given.items() if isinstance(place, str)})


def _in_pieces(layer: Any, function: Callable[..., Any], given: dict[Any, Any]) -> Any:
    places = [place for place, item in given.items() if isinstance(item, Tensor)]
    places.sort(key=lambda place: (-given[place].ndim, -given[place].numel()))
    tensors = [given[place] for place in places]
    constants = {place: item for place, item in given.items() if place not in places}
    is_plain = all(
        isinstance(each, _PLAIN)
        for item in constants.values()
        for each in (item if type(item) in (tuple, list) else [item])
    )
    if not (is_plain and tensors and tensors[0].ndim in (3, 4) and _length_of(tensors[0]) > _PROBED_LENGTH):
        return _call(function, given)
    main = tensors[0]
    stage = _Stage(
        function, constants, places, (), max(2, layer._tiles // _TILES_FOR_A_PIECE), autocast_of(main.device)
    )
    cuts = [_first_tokens(each, main) for each in tensors]
    kinds = tuple(
        (each.shape[len(cut) :], len(cut), each.dtype, each.requires_grad)
        for each, cut in zip(tensors, cuts, strict=True)
    )
    device = device_to_probe(main.device)
    situation = (
        function,
        repr(constants),
        tuple(places),
        kinds,
        main.shape[1] * (main.ndim == 3),
        stage.autocast,
        device,
        stage.most_pieces,
    )

    def examine() -> _Finding:
        short = [_for_a_probe(each, cut) for each, cut in zip(tensors, cuts, strict=True)]
        short = [torch.empty_like(each, device="meta") for each in short] if device.type == "meta" else short
        return _examine(
            stage, [each.requires_grad_(kind[3]) for each, kind in zip(short, kinds, strict=True)]
        )

    if (finding := finding_for(layer, situation, lambda: examining(examine), keeps_a_fit=True)) is None:
        return _call(function, given)
    if finding.form.state is not None and not torch.is_grad_enabled():
        return _call(function, given)  # This is the prompt of a generation.
    stage.axes = finding.axes
    main, *others = (
        each if flag else each.detach() for each, flag in zip(tensors, finding.reached, strict=True)
    )
    width, dtype, is_light = finding.result
    result = main.shape[-1] if main.ndim == 3 else width, dtype, is_light
    values = run_as_one_operator(layer, "", result, main, others, stage)
    return finding.form.unpacked(values, _length_of(main))


def _for_a_probe(tensor: Tensor, cut: tuple[slice, ...]) -> Tensor:
    """The real values are in the range that the scan expects, but those of padding are zeros."""
    short = tensor.detach()[cut]
    if not cut or not short.is_floating_point():
        return short
    return short + random_tensor(short.shape, short.dtype, short.device, short.numel()).sigmoid() / 8


def _length_of(main: Tensor) -> int:
    return main.shape[1 if main.ndim == 4 else 2]


def _first_tokens(tensor: Tensor, main: Tensor) -> tuple[slice, ...]:
    """Return the index of a tensor's first row and tokens, if it has any."""
    axis = 1 if main.ndim == 4 or tensor.ndim == 2 else 2
    if tensor.ndim <= axis or tensor.shape[axis] != _length_of(main) or len(tensor) not in (1, len(main)):
        return ()
    return slice(1), *[slice(None)] * (axis - 1), slice(_PROBED_LENGTH)


def _examine(stage: _Stage, tensors: list[Tensor]) -> _Finding:
    main = tensors[0]
    with Effects() as effects, autocasting(main.device, stage.autocast):
        results = stage.call(*tensors)
    form = _Form.of(results, main)
    expected = _packed(results)
    if sum(effects.sizes) < _LEAST_EXPANSION * main.nbytes:
        raise Unfit("makes too little beside its result to gain from tiles")
    leaves = leaves_behind([expected])
    if leaves - set(tensors):
        raise Unfit("trains a tensor that is not its own")
    axis = main.ndim - 2
    heads = main.shape[axis]

    def axis_of(tensor: Tensor, *, has_groups: bool) -> int | None:
        if tensor.ndim > axis and tensor.shape[:axis] == main.shape[:axis] and tensor.ndim > 2:
            return (
                axis
                if tensor.shape[axis] == heads or (has_groups and heads % tensor.shape[axis] == 0)
                else None
            )
        return 0 if tensor.shape[:1] == (heads,) else None

    for has_groups in (main.ndim == 4, main.ndim != 4):
        axes = tuple(axis_of(each, has_groups=has_groups) for each in tensors)
        attempt = dataclasses.replace(stage, axes=axes)
        if expected.is_meta or agree(functools.partial(attempt.forward, tensors), expected, stage.autocast):
            # The probe's tokens fill a scan's chunks badly, so this errs on the high side.
            expansion = Expansion(2 * sum(effects.sizes) / main.nbytes, 0)
            result = expected.shape[-1], expected.dtype, False
            reached = tuple(each in leaves for each in tensors)
            return _Finding(result, axes, form, reached, expansion)
    raise Unfit("mixes its heads")
