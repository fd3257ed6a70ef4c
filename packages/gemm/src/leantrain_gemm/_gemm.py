"""Describe one matrix product as a kernel receives it.

A `Gemm` holds the tensors of one call. A *kernel* is a function that writes its result, and the *default* is
torch's own.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from ._compat import SCALED_MM, overload


class Gemm(NamedTuple):
    """A kernel writes ``alpha * a @ b + beta * addend`` to `out`.

    `a` and `b` are matrices, or batches of them, and each is row-major or column-major, perhaps with
    padding. `out` is row-major. `addend` broadcasts to its shape, and may be `out` itself. For fp8 operands,
    the product is also multiplied by the two `scales`.
    """

    a: Tensor
    b: Tensor
    out: Tensor
    addend: Tensor | None = None
    alpha: float = 1
    beta: float = 1
    scales: tuple[Tensor, Tensor] | None = None
    fast_accumulation: bool = False

    def store(self, product: Tensor) -> None:
        """Finish the work, given ``a @ b``. This may overwrite `product`."""
        for scale in self.scales or ():
            product = product.mul_(scale)
        if self.alpha != 1:
            product = product.mul_(self.alpha)
        if self.addend is None:
            self.out.copy_(product)
        else:
            torch.add(product, self.addend, alpha=self.beta, out=self.out)


Kernel = Callable[[Gemm], object]
DEFAULT = "default"  # This is the name of torch's own kernel.


def run_default(gemm: Gemm) -> None:
    """Run torch's own kernel."""
    a, b, out, addend, alpha, beta, scales, fast = gemm
    if scales is not None:
        overload(f"{SCALED_MM}.out")(a, b, *scales, addend, None, out.dtype, fast, out=out)
    elif addend is None and alpha == 1:
        (torch.mm if a.dim() == 2 else torch.bmm)(a, b, out=out)
    else:
        add = torch.addmm if a.dim() == 2 else torch.baddbmm
        addend, beta = (out, 0) if addend is None else (addend, beta)
        add(addend, a, b, alpha=alpha, beta=beta, out=out)
