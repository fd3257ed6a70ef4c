"""Guess along which dimension of each tensor the rows lie, and take some of them out."""

import itertools
from collections.abc import Iterator, Sequence

from torch import Tensor, nn

from .._compat import is_ordinary
from .trees import Tree

Dims = tuple[int | None, ...]  # A tensor that serves all rows, such as a causal mask, has None.
ONE_ROW = "gets only one row"
_MOST_GUESSES = 8


class Unsplittable(Exception):
    """A holder must not run in groups. The text completes a sentence that begins with its name."""


def guess_the_dims(holder: nn.Module, arguments: Tree) -> list[Dims]:
    """Return the likely dimensions, the likeliest first. A batch as long as it is wide allows several."""
    tensors = arguments.tensors
    if arguments.objects:
        raise Unsplittable(f"gets a {type(arguments.objects[0]).__name__}, which cannot be divided into rows")
    if not all(is_ordinary(tensor) and not tensor.is_nested for tensor in tensors):
        raise Unsplittable("gets a special kind of tensor, which cannot be divided into rows")
    inputs = [tensor for tensor in tensors if tensor.ndim]
    is_length_first = any(vars(module).get("batch_first") is False for module in holder.modules())
    guesses: list[Dims] = []
    # Positions may come first, and a mask may be the largest, but hardly both at once.
    for main in dict.fromkeys([*inputs[:1], *sorted(inputs, key=Tensor.numel)[-1:]]):
        for dim in (1, 0) if is_length_first and main.ndim > 1 else (0,):
            if main.shape[dim] > 1:
                choices = [[dim] if each is main else _choices(each, main, dim) for each in tensors]
                guesses += itertools.islice(itertools.product(*choices), _MOST_GUESSES)
    if not guesses and inputs and len(inputs[0]) == 1:
        raise Unsplittable(ONE_ROW)
    if not guesses:
        raise Unsplittable("gets tensors that have no dimension for the rows in common")
    if count_rows(tensors, guesses[0]) in arguments.lengths_of_lists():
        raise Unsplittable("gets a list that may have an entry for each row. Pass a tensor in its place")
    return list(dict.fromkeys(guesses))


def _choices(tensor: Tensor, main: Tensor, dim: int) -> list[int | None]:
    others = [size for index, size in enumerate(main.shape) if index != dim]
    # Any other tensor may hold things of some rows, as images do, and then a few rows would prove nothing.
    may_serve_all = isinstance(tensor, nn.Parameter) or tensor.ndim == 0 or len(tensor) in (1, *others)
    matching = [index for index, size in enumerate(tensor.shape) if size == main.shape[dim]]
    return list(dict.fromkeys([*[dim] * (dim in matching), *[None] * may_serve_all, *matching]))


def count_rows(tensors: Sequence[Tensor], dims: Dims) -> int:
    return next(tensor.shape[dim] for tensor, dim in zip(tensors, dims, strict=True) if dim is not None)


def rows_of(tensor: Tensor, dim: int | None, rows: range, total: int) -> Tensor:
    """Return a view of some rows. A row may take several places, as where tokens are flattened."""
    if dim is None:
        return tensor
    places = tensor.shape[dim] // total
    return tensor.narrow(dim, rows.start * places, len(rows) * places)


def inputs_for(tensors: Sequence[Tensor], dims: Dims, rows: range, total: int) -> list[Tensor]:
    """Return some rows of each input, cut off from the graph that made it."""
    return [
        rows_of(tensor, dim, rows, total).detach().requires_grad_(tensor.requires_grad)
        for tensor, dim in zip(tensors, dims, strict=True)
    ]


def doubled_dim(of_one_row: Sequence[int], of_two: Sequence[int]) -> int | None:
    """Return the dimension that is twice as long for two rows, if these shapes differ in nothing else."""
    shapes = [(*of_one_row[:dim], 2 * size, *of_one_row[dim + 1 :]) for dim, size in enumerate(of_one_row)]
    return next((dim for dim, shape in enumerate(shapes) if shape == tuple(of_two)), None)


def even_groups(total: int, count: int) -> Iterator[range]:
    """Divide the rows into so many groups, of at most two sizes. The larger ones come first."""
    size, larger = divmod(total, count)
    bounds = [index * size + min(index, larger) for index in range(count + 1)]
    return itertools.starmap(range, itertools.pairwise(bounds))
