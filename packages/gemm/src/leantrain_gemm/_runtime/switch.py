"""Turn tuning on and off.

Each `tuning` or `enable` is a *request* for one file's router. The latest request holds, for all threads.
"""

import logging
import os
import sys
import threading
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

import torch

from .. import _compat
from .._candidates import packed_weights
from .._formats.rows import PathLike
from .._settings import MIB, GemmWarning, listeners, logger, settings
from .._tuning.report import TuningReport
from .._tuning.tuner import Tuner
from .routing import Router

_MOST_FILES = 16  # that stay loaded

_lock = threading.RLock()
_routers: dict[Path, Router] = {}  # the one that was used last comes last
_requests: dict[object, Router] = {}  # the last one holds
_installed = ExitStack()
_settings_seen = ""
_ENABLE = "enable"


@contextmanager
def tuning(path: PathLike | None = None) -> Iterator[None]:
    """Inside, matrix products run the best kernel that is known, and new shapes are tuned and saved.

    This holds for all threads, so put `backward` inside too. It is cheap to enter on every step.

    Args:
        path: the results file; by default ``settings.file``. ``LEANTRAIN_GEMM_FILE`` wins over both.
    """
    _request(request := object(), path)
    try:
        yield
    finally:
        _withdraw(request)


def enable(path: PathLike | None = None) -> None:
    """Do what `tuning` does, until `disable` is called."""
    _request(_ENABLE, path)


def disable() -> None:
    """Undo `enable`, and free the packed weights."""
    _withdraw(_ENABLE)
    packed_weights.release()


def tune_pending() -> None:
    """Tune the shapes that ran while ``settings.tune`` was off.

    Between two steps the activations are free, so tuning there does not add to a step's peak.
    """
    with _lock:
        for router in () if os.getenv("LEANTRAIN_GEMM_TUNE") and not settings.tune else _routers.values():
            if router.tuner.tune_pending():
                router.forget()


def tuning_report() -> TuningReport:
    """Report what this process has tuned and run with the results file that it used last."""
    with _lock:
        return TuningReport.of([*_routers.values()][-1].tuner.usages.values() if _routers else ())


def _request(request: object, path: PathLike | None) -> None:
    with _lock:
        if _forget_routes not in listeners:
            listeners.extend((_forget_routes, _install))
        if repr(settings) != _settings_seen:  # a variable may have changed; a bad one raises here
            _forget_routes()
        if not settings.enabled:
            return
        if not _requests and _compat.is_intercepted():
            message = "Another copy of this package is tuning. It is paused until this one stops."
            warnings.warn(message, GemmWarning, stacklevel=3)
        router = _router_for(settings.file if path is None or os.getenv("LEANTRAIN_GEMM_FILE") else path)
        _requests.pop(request, None)
        _requests[request] = router
        _install()


def _withdraw(request: object) -> None:
    with _lock:
        if _requests.pop(request, None) is not None:
            _install()


def _router_for(name: PathLike) -> Router:
    path = Path(name).absolute()
    if path.is_dir():
        raise ValueError(f"{path} is a folder. Name a file for the results, such as {path / 'gemm.csv'}.")
    router = _routers.get(path) or Router(Tuner(path))
    if router.tuner.refresh():
        router.forget()
    _routers.pop(path, None)
    _routers[path] = router
    if len(_routers) > _MOST_FILES:
        del _routers[next(iter(_routers))]
    return router


def _install() -> None:
    _installed.close()
    if not _requests:
        return
    _installed.enter_context(_compat.kernels_registered([*_requests.values()][-1].kernels))
    if torch.cuda.is_available():
        _installed.enter_context(_compat.blas_workspace(int(settings.workspace_mib * MIB)))
    _installed.enter_context(log_shown())


@contextmanager
def log_shown() -> Iterator[None]:
    if not settings.verbose:
        yield
        return
    handler, level = logging.StreamHandler(sys.stderr), logger.level
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    try:
        yield
    finally:
        logger.removeHandler(handler)
        logger.setLevel(level)


def _forget_routes() -> None:
    global _settings_seen
    _settings_seen = repr(settings)
    for router in (*_routers.values(), *_requests.values()):
        router.forget()
    packed_weights.trim()
