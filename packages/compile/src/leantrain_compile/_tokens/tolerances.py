"""Tell rounding from a real difference."""

from torch import Tensor


def tolerances_for(tensor: Tensor) -> tuple[float, float]:
    """Return how far results may be apart: from other kernels, and from the same ones beside other tokens."""
    return (0.1, 1e-2) if tensor.element_size() == 2 else (3e-3, 1e-5)


def distance(actual: Tensor, expected: Tensor) -> float:
    return float((actual.float() - expected.float()).norm() / expected.float().norm().clamp(min=1e-30))
