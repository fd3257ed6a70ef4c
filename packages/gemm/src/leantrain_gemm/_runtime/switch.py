"""Turn tuning on and off.

Each `tuning` or `enable` is a *request* for one file's router. The latest request holds, for all threads.
"""

import logging
import math
import os
import sys
import threading
import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import torch

from .. import _compat
from .._candidates import packed_weights
from .._candidates.candidate import thread
from .._formats.rows import PathLike
from .._settings import MIB, GemmWarning, Settings, listeners, logger, settings
from .._tuning.report import TuningReport
from .._tuning.tuner import Tuner
from .interception import Interception
from .routing import Router
from .withdrawal import Withdrawal

_MOST_FILES = 16  # So many stay loaded.

_lock = threading.RLock()
_routers: dict[Path, Router] = {}  # The one that was used last comes last.
_requests: dict[object, Router] = {}  # The last one holds.
_interception = Interception()
_withdrawal = Withdrawal()
_installed = ExitStack()
_settings_seen = ""
_ENABLE = "enable"


@contextmanager
def tuning(path: PathLike | None = None) -> Iterator[None]:
    """Return a context in which matrix products run their best known kernel, and new shapes are tuned.

    This holds for all threads, so put `backward` inside too. It is cheap to enter on every step. One result
    serves all sizes within a power of two, such as 513 to 1,024 tokens.

    It serves ``mm``, ``addmm``, ``bmm`` and ``baddbmm`` on dense floating-point tensors, and so linear
    layers, also in inductor's graphs; and ``_scaled_mm`` with a scale for each tensor or row. Fused
    attention, convolutions and inductor's templates do not call these. Nothing is tuned during the capture of
    a CUDA graph, or under deterministic algorithms. These kernels compete with torch's ``default``:

    - On a CPU: ``onednn``; ``openblas``, from NumPy's Linux wheels; ``transposed``, ``relaid-a`` and
      ``relaid-b``, which are torch's on other layouts; ``upcast``, ``upcast-onednn`` and ``upcast-openblas``,
      which compute in fp32; and ``packed``, on a stored copy of a frozen weight.
    - On a GPU: ``cublas`` and ``cublaslt``, or ``rocblas`` and ``hipblaslt``; ``tunableop``, on CUDA from
      torch 2.14; and 13 or 14 configurations of ``triton.tiled``, ``triton.split`` and ``triton.persistent``.
      Where torch's settings forbid split-K, the kernels that use it stay out.

    Args:
        path: the results file; by default ``settings.file``. ``LEANTRAIN_GEMM_FILE`` wins over both.

    Raises:
        ValueError: the file or a setting is bad. Later faults give a `GemmWarning`, and torch's kernel runs.
    """
    _request(request := object(), path)
    try:
        yield
    finally:
        _end_request(request)


def enable(path: PathLike | None = None) -> None:
    """Do what `tuning` does with this `path`, until `disable` is called."""
    _request(_ENABLE, path)


def disable() -> None:
    """Undo `enable`, and free the packed weights."""
    _end_request(_ENABLE)
    packed_weights.release()


def tune_pending(*, seconds: float = math.inf) -> None:
    """Tune the shapes that ran while ``settings.tune`` was off.

    Between two steps the activations are free, so tuning there does not add to a step's peak.

    Args:
        seconds: begin no further shape after so long. The rest wait for the next call, and meanwhile other
            ranks do not run into their time-out.
    """
    deadline = time.monotonic() + seconds
    with _lock:
        for router in () if os.getenv("LEANTRAIN_GEMM_TUNE") and not settings.tune else _routers.values():
            if router.tuner.tune_pending(deadline):
                router.forget()
                _withdrawal.start_over()
        _review()


def tuning_report() -> TuningReport:
    """Return the `TuningReport` of this process, for the results file that it used last."""
    with _lock:
        return TuningReport.of([*_routers.values()][-1].tuner.usages.values() if _routers else ())


def _request(request: object, path: PathLike | None) -> None:
    with _lock:
        if _forget_routes not in listeners:
            listeners.extend((_forget_routes, _install))
            if sys.platform != "win32":
                os.register_at_fork(after_in_child=_after_a_fork)
        if _all_settings() != _settings_seen:  # A variable may have changed; a bad one raises here.
            _forget_routes()
        if not settings.enabled:
            return
        if not _interception.is_registered() and _compat.is_intercepted():
            message = "Another copy of this package is tuning. It is paused until this one stops."
            warnings.warn(message, GemmWarning, stacklevel=3)
        router = _router_for(settings.file if path is None or os.getenv("LEANTRAIN_GEMM_FILE") else path)
        _requests.pop(request, None)
        _requests[request] = router
        _review()
        _install()


def _after_a_fork() -> None:
    global _lock
    _lock = threading.RLock()
    for router in (*_routers.values(), *_requests.values()):
        router.tuner.after_a_fork()


def _review() -> None:
    if _requests and _may_withdraw():
        _withdrawal.review([*_requests.values()][-1])
    _intercept()


def _run_and_review(run_backward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Take a backward pass for the end of a step. The dispatcher may change here, outside all kernels."""
    result = run_backward(*args, **kwargs)
    _review_unasked()
    return result


@_compat.never_compiled
def _review_unasked() -> None:
    if _compat.is_in_backward() or thread.in_kernel or torch.compiler.is_compiling():
        return
    with _lock:
        # Coming back changes the dispatcher, which could crash a product in another thread.
        if _interception.is_registered() or not _interception.another_thread_may_multiply():
            _review()


_after_backward = _compat.AroundBackward(_run_and_review)


def _may_withdraw() -> bool:
    return settings.withdraw and not settings.record  # A recording must not miss a shape.


def _intercept() -> None:
    is_resting = _withdrawal.is_resting() and _may_withdraw()
    _interception.send_to([*_requests.values()][-1] if _requests and not is_resting else None)


def _all_settings() -> str:
    return f"{settings!r} {[_compat.allows_split_k(dtype) for dtype in (torch.float16, torch.bfloat16)]}"


def _end_request(request: object) -> None:
    with _lock:
        if _requests.pop(request, None) is not None:
            _install()


def _router_for(name: PathLike) -> Router:
    path = Path(name).absolute()
    if path not in _routers and path.is_dir():
        raise ValueError(f"{path} is a folder. Name a file for the results, such as {path / 'gemm.csv'}.")
    router = _routers.get(path) or Router(Tuner(path))
    if router.tuner.refresh():
        router.forget()
        _withdrawal.start_over()
    _routers.pop(path, None)
    _routers[path] = router
    if len(_routers) > _MOST_FILES:
        del _routers[next(iter(_routers))]
    return router


def _install() -> None:
    _installed.close()
    _intercept()
    if not _requests:
        return
    _after_backward.install()
    _installed.callback(_after_backward.remove)
    if torch.cuda.is_available():
        is_chosen = settings.workspace_mib != Settings.workspace_mib
        _installed.enter_context(
            _compat.blas_workspace(int(settings.workspace_mib * MIB), may_shrink=is_chosen)
        )
    _installed.enter_context(log_shown())


@contextmanager
def log_shown() -> Iterator[None]:
    if not settings.verbose:
        yield
        return
    handler = logging.StreamHandler(sys.stderr)
    level = logger.level
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    try:
        yield
    finally:
        logger.removeHandler(handler)
        logger.setLevel(level)


def _forget_routes() -> None:
    global _settings_seen
    _settings_seen = _all_settings()
    _withdrawal.start_over()
    for router in (*_routers.values(), *_requests.values()):
        router.forget()
    packed_weights.trim()
