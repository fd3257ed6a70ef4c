"""Check arguments. Each error names the argument and what it should be."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from ._compat import assert_in_graph
from ._precision import autocast_dtype, computed_in

_FLOAT_DTYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
_INDEX_DTYPES = (torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8)


def check_tensor(name: str, value: object, device: torch.device | None = None) -> None:
    if not isinstance(value, Tensor):
        raise TypeError(f"{name} must be a tensor, got {type(value).__name__}.")
    if device is not None and value.device != device:
        raise ValueError(f"{name} is on {value.device} but the head's input is on {device}; move it there.")


def check_head(hidden: Tensor, weight: Tensor, bias: Tensor | None) -> torch.dtype:
    """Check the operands of a linear head, and return the dtype in which `F.linear` would run."""
    check_tensor("hidden", hidden)
    named = [("hidden", hidden), ("weight", weight)] + ([] if bias is None else [("bias", bias)])
    autocast = autocast_dtype(hidden.device)
    dtype = computed_in(hidden, autocast)
    for name, tensor in named:
        check_tensor(name, tensor, hidden.device)
        if tensor.dtype not in _FLOAT_DTYPES:
            raise TypeError(f"{name} must be fp16, bf16, fp32 or fp64, got {tensor.dtype}.")
        if computed_in(tensor, autocast) != dtype:
            raise TypeError(
                f"{name} is {tensor.dtype} but hidden is {hidden.dtype}; cast one of them, or use autocast."
            )
    if weight.ndim != 2 or weight.shape[0] == 0:
        raise ValueError(f"weight must have the shape (classes, width), got {tuple(weight.shape)}.")
    if hidden.ndim == 0 or hidden.shape[-1] != weight.shape[1]:
        raise ValueError(
            f"hidden must have the shape (..., {weight.shape[1]}) to match weight {tuple(weight.shape)}, "
            f"got {tuple(hidden.shape)}."
        )
    if bias is not None and bias.shape != weight.shape[:1]:
        raise ValueError(f"bias must have the shape ({weight.shape[0]},), got {tuple(bias.shape)}.")
    return dtype


def check_target(target: Tensor, token_shape: Sequence[int], device: torch.device) -> None:
    check_tensor("target", target, device)
    if target.dtype not in _INDEX_DTYPES:
        raise TypeError(f"target must hold class indices as integers, got {target.dtype}.")
    if tuple(target.shape) != tuple(token_shape):
        raise ValueError(
            f"target must have one entry for each token, the shape {tuple(token_shape)}, "
            f"got {tuple(target.shape)}. Nothing is shifted here."
        )


def is_outside(target: Tensor, classes: int, ignore_index: int) -> Tensor:
    return ((target < 0) | (target >= classes)) & (target != ignore_index)


def bad_target(value: float, classes: int, ignore_index: int) -> IndexError:
    return IndexError(
        f"target holds {value}, which is neither a class from 0 to {classes - 1} nor ignore_index "
        f"({ignore_index}). Check the tokenizer against the head, and the padding label."
    )


def check_traced_target(target: Tensor, classes: int, ignore_index: int) -> None:
    is_good = ~is_outside(target, classes, ignore_index).any()
    assert_in_graph(is_good, "target holds a value that is neither a class nor ignore_index.")


def check_class_weight(class_weight: Tensor | None, device: torch.device, classes: int | None) -> None:
    if class_weight is None:
        return
    check_tensor("class_weight", class_weight, device)
    if class_weight.ndim != 1 or (classes is not None and class_weight.shape[0] != classes):
        raise ValueError(
            f"class_weight must have the shape ({classes or 'classes'},), got {tuple(class_weight.shape)}."
        )
    if class_weight.requires_grad and torch.is_grad_enabled():
        raise ValueError("class_weight gets no gradient; pass class_weight.detach().")


def check_reduction(reduction: str, denominator: float | Tensor | None) -> None:
    check_choice("reduction", reduction, ("mean", "sum", "none"))
    if denominator is None:
        return
    if reduction != "mean":
        raise ValueError(f"denominator replaces the count of a mean; drop it or reduction={reduction!r}.")
    if not isinstance(denominator, Tensor):
        check_number("denominator", denominator)
    elif denominator.numel() != 1:
        raise ValueError(f"denominator must be one number, got the shape {tuple(denominator.shape)}.")


def check_choice(name: str, value: str, choices: tuple[str, ...]) -> None:
    if value not in choices:
        raise ValueError(f"{name} must be one of {choices}, got {value!r}.")


def check_number(name: str, value: float, *, positive: bool = False, most: float = math.inf) -> None:
    """Require a finite Python number from 0 to `most`; with `positive`, not 0."""
    if not isinstance(value, (int, float)):
        raise TypeError(f"{name} must be a Python number, got {type(value).__name__}.")
    if not (0 <= value <= most and value < math.inf) or (positive and value == 0):
        lower = "above 0" if positive else "at least 0"
        upper = "finite" if most == math.inf else f"at most {most}"
        raise ValueError(f"{name} must be {lower} and {upper}, got {value}.")


def check_chunk_bytes(chunk_bytes: int | None) -> None:
    if chunk_bytes is not None and (not isinstance(chunk_bytes, int) or chunk_bytes < 1024):
        raise ValueError(f"chunk_bytes must be a whole number of bytes, at least 1024, got {chunk_bytes!r}.")
