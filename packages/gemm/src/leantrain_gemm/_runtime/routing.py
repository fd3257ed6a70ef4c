"""Send torch's products to the chosen kernels. This runs on every call, so a repeated one costs little.

A *route* is the kernel for one exact set of shapes, strides and dtypes. A *router* holds those of one file.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import _compat
from .._candidates.candidate import Candidate, plain_torch, thread
from .._candidates.registry import has_candidates
from .._compat import SCALED_MM, autocast_disabled, float32_precision
from .._gemm import Gemm, Kernel
from .._problem import Problem, layout_of, problem_of
from .._settings import GemmWarning, settings
from .._tuning.check import spot_check
from .._tuning.tuner import ResultUsage, Tuner

_MOST_ROUTES = 2**14
_REALS = (int, float)


class _Route(NamedTuple):
    kernel: Kernel | None  # None is torch's own
    usage: ResultUsage | None
    name: str = ""


class Router:
    """Finds and remembers the route of each call.

    The methods that take tensors return None to leave a call to torch.
    """

    def __init__(self, tuner: Tuner) -> None:
        self.tuner = tuner
        self.calls = 0
        self.forget()

    def forget(self) -> None:
        self._routes: dict[object, _Route] = {}
        self._may_pack = settings.packed_mib > 0

    def _add(
        self,
        rank: int,
        addend: Tensor,
        a: Tensor,
        b: Tensor,
        *,
        beta: Any = 1,
        alpha: Any = 1,
        out: Any = None,
    ) -> Tensor | None:
        if type(alpha) not in _REALS or type(beta) not in _REALS or alpha == 0:
            return None
        if out is not None and addend is not out and _share_memory(addend, out):
            if not addend.is_set_to(out):
                return None
            addend = out
        return self._route(rank, a, b, out, addend, alpha, beta)

    def _add_in_place(
        self, rank: int, total: Tensor, a: Tensor, b: Tensor, **scalars: object
    ) -> Tensor | None:
        return self._add(rank, total, a, b, out=total, **scalars)

    def _scale(
        self,
        a: Tensor,
        b: Tensor,
        scale_a: Tensor,
        scale_b: Tensor,
        bias: Tensor | None = None,
        scale_result: Tensor | None = None,
        out_dtype: torch.dtype | None = None,
        use_fast_accum: bool = False,
        *,
        out: Tensor | None = None,
    ) -> Tensor | None:
        if scale_result is not None or out_dtype is None or (out is not None and out.dtype != out_dtype):
            return None
        return self._route(2, a, b, out, bias, 1, 1, (scale_a, scale_b), use_fast_accum, out_dtype)

    def _route(
        self,
        rank: int,
        a: Tensor,
        b: Tensor,
        out: Tensor | None = None,
        addend: Tensor | None = None,
        alpha: float = 1,
        beta: float = 1,
        scales: tuple[Tensor, Tensor] | None = None,
        fast: bool = False,
        out_dtype: torch.dtype | None = None,
    ) -> Tensor | None:
        if thread.in_kernel or (out is not None and (_share_memory(out, a) or _share_memory(out, b))):
            return None
        if torch.are_deterministic_algorithms_enabled():
            self.tuner.warn("torch's deterministic mode is on, so its own kernels run and nothing is tuned.")
            return None
        self.calls += 1
        if out is not None and scales is None and _is_transposed(out, rank, a, b):
            return self._route_transposed(rank, a, b, out, addend, alpha, beta)
        dtype = a.dtype
        shape = a.shape
        other = b.shape
        precision = float32_precision(a.is_cuda) if dtype is torch.float32 else ""
        frozen = self._may_pack and a.is_cpu and _compat.is_frozen_weight(b)
        key: tuple[Any, ...] = (
            *(rank, precision, frozen, torch.get_num_threads()),
            *(shape, a.stride(), dtype, a.get_device(), other, b.stride(), b.dtype, b.get_device()),
        )
        if out is not None:
            key += ("out", *_described(out))
        if addend is not None:
            key += (addend is out, beta == 0, *_described(addend))
        if scales is not None:
            key += (fast, out_dtype, *map(_described, scales))
        route = self._routes.get(key)
        if route is not None:
            if route.usage is not None:
                route.usage.calls += 1
            if route.kernel is None:
                return None
        elif not len(shape) == len(other) == rank:
            return None
        if out is None:
            out = a.new_empty((*shape[:-1], other[-1]), dtype=out_dtype)
        gemm = Gemm(a, b, out, addend, alpha, beta, scales, fast)
        if route is None:
            try:
                with plain_torch():
                    return self._first_call(key, gemm, precision, "frozen" if frozen else "")
            except GemmWarning:  # The user has made this warning an error.
                raise
            except Exception as error:
                self._routes[key] = _Route(None, None)
                self.tuner.warn(
                    f"Tuning failed ({type(error).__name__}: {error}), so torch's own kernel runs."
                )
                return None
        thread.in_kernel = True  # `plain_torch`, without the cost of a generator
        try:
            with autocast_disabled():
                route.kernel(gemm if beta else gemm._replace(addend=None))  # type: ignore[misc]
        except Exception as error:
            self._give_up(key, route, gemm, error)
            return None
        finally:
            thread.in_kernel = False
        return out

    def _give_up(self, key: object, route: _Route, gemm: Gemm, error: Exception) -> None:
        """Leave a call to torch after its kernel, which had worked before, has raised."""
        self._routes[key] = _Route(None, None)
        fault = f"The kernel {route.name} failed ({type(error).__name__}: {error})"
        if gemm.addend is gemm.out and gemm.beta:
            raise RuntimeError(f"{fault}, and may have spoilt the tensor that it added to. Repeat the step.")
        self.tuner.warn(f"{fault}, so torch's own runs instead.")

    def _route_transposed(
        self, rank: int, a: Tensor, b: Tensor, out: Tensor, addend: Tensor | None, alpha: float, beta: float
    ) -> Tensor | None:
        """Route a column-major result. Kernels write rows, so they get ``out.mT = b.mT @ a.mT``."""
        flipped = out.mT
        if addend is out:
            addend = flipped
        elif addend is not None:
            addend = torch.atleast_2d(addend).mT
        return None if self._route(rank, b.mT, a.mT, flipped, addend, alpha, beta) is None else out

    def _first_call(self, key: object, gemm: Gemm, *flags: str) -> Tensor | None:
        if gemm.a.is_cuda and torch.cuda.is_current_stream_capturing():
            return None
        if len(self._routes) >= _MOST_ROUTES:
            self._routes.clear()
        if not has_candidates(gemm.a.device):
            self._routes[key] = _Route(None, None)
            self.tuner.warn(
                f"There are no kernels to tune on {gemm.a.device.type}, so torch's own run. Offer some with "
                "register_candidate."
            )
            return None
        problem = problem_of(gemm, *flags)
        if problem is not None and not gemm.beta:  # With a beta of 0, even a NaN in the addend is ignored.
            problem = problem_of(gemm := gemm._replace(addend=None), *flags)
        if problem is None:
            self._routes[key] = _Route(None, None)
            return None
        candidate, usage = self.tuner.choose(problem, gemm.a.device, tune=settings.tune)
        usage.calls += 1
        if candidate is None or not self._run_checked(candidate, gemm, problem, usage):
            self._routes[key] = _Route(None, usage)
            return None
        self._routes[key] = _Route(candidate.kernel, usage, candidate.name)
        return gemm.out

    def _run_checked(self, candidate: Candidate, gemm: Gemm, problem: Problem, usage: ResultUsage) -> bool:
        """Run a kernel, and tell whether a spot check passed.

        Tuning saw another length, perhaps, and no padding.
        """
        is_right = spot_check(gemm, problem) if settings.check else lambda: True
        before = gemm.out.clone() if gemm.addend is gemm.out else None
        is_done = False
        try:
            candidate.kernel(gemm)
            is_done = is_right()
            fault = f"gave a wrong result for {problem}"
        except torch.OutOfMemoryError:  # That is no fault of the kernel.
            raise
        except Exception as error:
            fault = f"failed for {problem} ({type(error).__name__}: {error})"
        finally:
            if before is not None and not is_done:
                gemm.out.copy_(before)
        if not is_done:
            self.tuner.reject(usage, candidate.name, fault)
            self._routes.clear()
        return is_done


def intercepts() -> dict[str, tuple[Any, ...]]:
    """Map the name of each operator to the router's method for it, and that method's first arguments."""
    found: dict[str, tuple[Any, ...]] = {}
    for rank, plain, adding in ((2, "mm", "addmm"), (3, "bmm", "baddbmm")):
        found[plain] = found[f"{plain}.out"] = Router._route, rank
        found[adding] = found[f"{adding}.out"] = Router._add, rank
        found[f"{adding}_"] = Router._add_in_place, rank
    if _compat.has_scaled_mm():
        found[SCALED_MM] = found[f"{SCALED_MM}.out"] = (Router._scale,)
    return found


def _is_transposed(out: Tensor, rank: int, a: Tensor, b: Tensor) -> bool:
    return out.dim() == a.dim() == b.dim() == rank and out.stride(-1) != 1 and layout_of(out) == "t"


def _described(tensor: Tensor) -> tuple[Any, ...]:
    return tensor.shape, tensor.stride(), tensor.dtype, tensor.get_device()


def _share_memory(first: Tensor, second: Tensor) -> bool:
    return first.untyped_storage() is second.untyped_storage()
