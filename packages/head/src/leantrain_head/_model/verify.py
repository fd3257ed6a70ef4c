"""Check on one batch that chunking changes nothing but the memory."""

import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .._compat import before_optimizer_steps, compilation_suspended, peak_bytes
from .._precision import autocast_dtype
from .._tiling import MIB
from .._whole import FullLogitsWarning
from .chunking import chunk_head, chunked_part, unchunk_head
from .probe import state_restored

_Batch = Mapping[str, Any] | Sequence[Any] | Callable[[], Any]


@dataclass(frozen=True)
class HeadVerdict:
    """`verify_head` returns this. Print it. It is true if the model is both exact and chunked."""

    loss: float
    reference_loss: float
    gradient_error: float  # This is the relative error of the parameter that is furthest off.
    worst_parameter: str | None
    tolerance: float
    peak_bytes: int
    reference_peak_bytes: int
    fallback: str | None  # This says why the full logits were computed.
    repeatable: bool = True  # This is false if two unchunked steps from one random state differ too.

    @property
    def exact(self) -> bool:
        loss_error = abs(self.loss - self.reference_loss) / max(abs(self.reference_loss), 1.0)
        return loss_error <= self.tolerance and self.gradient_error <= self.tolerance

    @property
    def chunked(self) -> bool:
        return self.fallback is None

    def __bool__(self) -> bool:
        return self.exact and self.chunked

    def __str__(self) -> str:
        headline = "exact" if self.exact else "WRONG"
        if not self.repeatable:
            headline = "unknown (the unchunked model does not repeat itself; try model.eval())"
        headline += " and chunked" if self.chunked else f", not chunked: {self.fallback}"
        return (
            f"{headline}\n"
            f"  loss       {self.loss:.6f}, unchunked {self.reference_loss:.6f}\n"
            f"  gradients  within {self.gradient_error:.1e} ({self.worst_parameter or 'none computed'}), "
            f"tolerance {self.tolerance:.0e}\n"
            f"  peak       {self.peak_bytes / MIB:,.1f} MiB, "
            f"unchunked {self.reference_peak_bytes / MIB:,.1f} MiB"
        )


class _StepResult(NamedTuple):
    loss: float
    gradients: dict[str, Tensor]
    peak_bytes: int


def verify_head(
    model: nn.Module, batch: _Batch, *, head: nn.Module | None = None, tolerance: float | None = None
) -> HeadVerdict:
    """Run one forward and backward pass with and without chunking, and compare.

    The unchunked step has to fit in memory, so use a modest batch.

    Args:
        model: chunked already or not. It is left as it was, with its gradients and the random state.
        batch: the model's keyword arguments, with ``labels``; or a tuple of its positional ones; or a
            function without arguments that returns the loss, and may call backward itself.
        head: as in `chunk_head`, for a model that is not chunked yet.
        tolerance: for relative errors. By default 1e-4, or 5e-2 in half precision.

    Returns:
        A `HeadVerdict`.

    Raises:
        ValueError: the step gives no loss, or calls an optimizer.
    """
    has_labels = isinstance(batch, Mapping) and batch.get("labels") is not None
    if not (
        has_labels or isinstance(batch, tuple | list) or (callable(batch) and not isinstance(batch, Mapping))
    ):
        raise ValueError(
            "batch must be a mapping of the model's keyword arguments, with `labels`; a tuple of its "
            "positional ones; or a function that returns the loss."
        )
    tolerance = _default_tolerance(model) if tolerance is None else tolerance
    was_chunked = chunked_part(model) is not None
    owner = chunked_part(model if was_chunked else chunk_head(model, head=head))
    assert owner is not None
    assert owner._chunking is not None
    original = owner._chunking
    reported: list[str] = []
    try:
        owner._chunking = replace(original, reported=reported)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", FullLogitsWarning)
            step = _step(model, batch)
        owner._chunking = None
        reference = _step(model, batch)
        verdict = _compare(step, reference, tolerance, reported[0] if reported else None)
        if verdict.exact:
            return verdict
        return replace(verdict, repeatable=_compare(_step(model, batch), reference, tolerance, None).exact)
    finally:
        owner._chunking = original
        if not was_chunked:
            unchunk_head(model)


def _compare(
    step: _StepResult, reference: _StepResult, tolerance: float, fallback: str | None
) -> HeadVerdict:
    errors = _relative_errors(step.gradients, reference.gradients)
    worst = max(errors, key=errors.__getitem__, default=None)
    return HeadVerdict(
        loss=step.loss,
        reference_loss=reference.loss,
        gradient_error=0.0 if worst is None else errors[worst],
        worst_parameter=worst,
        tolerance=tolerance,
        peak_bytes=step.peak_bytes,
        reference_peak_bytes=reference.peak_bytes,
        fallback=fallback,
    )


def _loss_of(model: nn.Module, batch: _Batch) -> Tensor:
    def copied(item: object) -> Any:  # Some models write to their labels.
        return item.clone() if isinstance(item, Tensor) and not item.is_floating_point() else item

    if isinstance(batch, Mapping):
        output = model(**{name: copied(item) for name, item in batch.items()})
    else:
        output = batch() if callable(batch) else model(*map(copied, batch))
    if isinstance(output, Mapping):
        output = output.get("loss")
    candidates = output if isinstance(output, tuple | list) else [getattr(output, "loss", output)]
    losses = [each for each in candidates if isinstance(each, Tensor) and each.numel() == 1]
    if not losses:
        raise ValueError("This step gave no scalar loss. Pass labels, or a function that returns the loss.")
    return losses[0]


def _step(model: nn.Module, batch: _Batch) -> _StepResult:
    parameters = dict(model.named_parameters())
    device = next(iter(parameters.values())).device
    earlier = {name: parameter.grad for name, parameter in parameters.items()}
    losses = []

    def run() -> None:
        loss = _loss_of(model, batch)
        losses.append(loss.item())
        if loss.requires_grad and all(parameter.grad is None for parameter in parameters.values()):
            loss.backward()

    try:
        model.zero_grad(set_to_none=True)
        # Compiled code reports a fallback only while it is traced, and would gain a graph for the reference.
        with (
            state_restored(model, checks_weights=True),
            compilation_suspended(),
            before_optimizer_steps(_refuse),
        ):
            peak = peak_bytes(run, device)
        gradients = {name: p.grad.cpu() for name, p in parameters.items() if p.grad is not None}
    finally:
        for name, parameter in parameters.items():
            parameter.grad = earlier[name]
    return _StepResult(losses[0], gradients, peak)


def _refuse(*_: object) -> None:
    raise ValueError(
        "The step calls an optimizer, which would train the model. Pass only forward and backward."
    )


def _relative_errors(gradients: dict[str, Tensor], expected: dict[str, Tensor]) -> dict[str, float]:
    # On the host, since not every device has fp64.
    norms = {name: gradient.cpu().double().norm().item() for name, gradient in expected.items()}
    # A gradient that is zero in exact arithmetic, like that of a key bias, holds only rounding noise.
    floor = max(1e-3 * max(norms.values(), default=0.0), 1e-30)
    zero = torch.zeros(())
    differences = {
        name: (gradients.get(name, zero).cpu().double() - expected.get(name, zero).cpu().double()).norm()
        for name in expected | gradients
    }
    return {
        name: difference.nan_to_num(torch.inf).item() / max(norms.get(name, 0.0), floor)
        for name, difference in differences.items()
    }


def _default_tolerance(model: nn.Module) -> float:
    half = any(
        autocast_dtype(parameter.device) is not None or parameter.dtype in (torch.float16, torch.bfloat16)
        for parameter in model.parameters()
    )
    return 5e-2 if half else 1e-4
