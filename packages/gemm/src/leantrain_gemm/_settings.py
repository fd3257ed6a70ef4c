"""Hold the settings. Each is an attribute and an environment variable, and the variable wins."""

import logging
import math
import os
from collections.abc import Callable
from typing import Any, Generic, TypeVar

_Value = TypeVar("_Value")
_SWITCHES = {"1": True, "true": True, "on": True, "yes": True}
_SWITCHES |= {"0": False, "false": False, "off": False, "no": False}

MIB = 2**20
logger = logging.getLogger(__package__)


class GemmWarning(UserWarning):
    """Results could not be used or stored, a kernel failed its check, or some kernels cannot run."""


def _switch(value: object) -> bool:
    if str(value).lower() not in _SWITCHES:
        raise ValueError("1 or 0, true or false")
    return _SWITCHES[str(value).lower()]


def _amount(value: object) -> float:
    try:
        amount = float(str(value))
    except ValueError:
        amount = math.nan
    if not 0 <= amount < math.inf:
        raise ValueError("a number from 0")
    return amount


def _count(value: Any) -> int:
    if not (str(value).isascii() and str(value).isdigit()):
        raise ValueError("a whole number from 0")
    return int(value)


def _amount_or_automatic(value: object) -> float | None:
    return None if str(value).lower() in ("none", "auto", "-1") else _amount(value)  # -1 is TunableOp's


def _text(value: object) -> str:
    if not isinstance(value, str | os.PathLike):
        raise ValueError("text")
    return str(os.fspath(value))


class _Setting(Generic[_Value]):
    def __init__(self, default: _Value, parse: Callable[[Any], _Value], tunableop: str = "") -> None:
        self._default = default
        self._parse = parse
        self._tunableop = tunableop

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name
        self._variables = [f"LEANTRAIN_GEMM_{name.upper()}"]
        if self._tunableop:
            self._variables.append(f"PYTORCH_TUNABLEOP_{self._tunableop}")

    def __get__(self, settings: "Settings | None", owner: type) -> _Value:
        for variable in self._variables if settings else ():
            if text := os.environ.get(variable, "").strip():
                return self._checked(variable, text)
        value: _Value = vars(settings).get(self._name, self._default) if settings else self._default
        return value

    def __set__(self, settings: "Settings", value: _Value) -> None:
        vars(settings)[self._name] = self._checked(f"settings.{self._name}", value)

    def __delete__(self, settings: "Settings") -> None:
        vars(settings).pop(self._name, None)

    def _checked(self, name: str, value: object) -> _Value:
        try:
            return self._parse(value)
        except ValueError as error:
            raise ValueError(f"{name} must be {error}, got {value!r}.") from None


class Settings:
    """Read, assign or delete an attribute. ``LEANTRAIN_GEMM_<NAME>`` wins over it.

    A name in capitals below is TunableOp's variable after ``PYTORCH_TUNABLEOP_``, which comes second. Where
    two limits form a pair, 0 leaves the other in charge.

    Attributes:
        enabled: when off, `tuning` and `enable` do nothing. On by default.
        file: the results file, where none is passed. By default ``gemm_results.csv``.
        tune: measure shapes that the file lacks. When off, they run torch's kernel until `tune_pending`.
        withdraw: step aside while the faster kernels save less than intercepting costs. On by default. A step
            ends with a backward pass, a call of `tune_pending` or an entry into `tuning`. After 400 of those
            it looks at one more step, and tunes the shapes that occur in it. Turn this off to have every
            product tuned, as before capturing a CUDA graph.
        record: when `tune` is off, write new shapes to the file, to be tuned offline. Off by default.
        max_tuning_ms: for each kernel on each shape; 1000 (``MAX_TUNING_DURATION_MS``).
        max_tuning_iterations: likewise; 100 (``MAX_TUNING_ITERATIONS``). Under about 15, or 45 on a GPU, no
            kernel can win.
        max_warmup_ms: of untimed calls, after those of the check; 0 (``MAX_WARMUP_DURATION_MS``).
        max_warmup_iterations: likewise; 0 (``MAX_WARMUP_ITERATIONS``).
        rotating_mib: operands rotate through this much memory. None, the default, is the last-level cache,
            and 0 is off (``ROTATING_BUFFER_SIZE``).
        flush_icache: on ROCm, flush the instruction cache before each timed call. On by default
            (``ICACHE_FLUSH_ENABLED``).
        check: compare each kernel's result with torch's, and each exact shape's first with fp64. On by
            default.
        min_gain: the share by which a kernel must beat torch's; 0.03.
        bucketing: a result also serves shapes of about its size. On by default.
        exclude: patterns of kernels' names to leave out, such as ``triton.*,openblas``.
        workspace_mib: the most that a kernel may use beside its result; 32. It also sizes the workspace of
            cuBLASLt or hipBLASLt unless ``CUBLASLT_WORKSPACE_SIZE`` or ``HIPBLASLT_WORKSPACE_SIZE`` is set,
            though the default never shrinks that.
        scratch_mib: the most that tuning may allocate; 1024.
        packed_mib: room for packed copies of frozen weights, on a CPU in eager mode; 0.
        verbose: send this package's log to the standard error stream. Off by default.
    """

    enabled = _Setting(True, _switch)
    file = _Setting("gemm_results.csv", _text)
    tune = _Setting(True, _switch)
    withdraw = _Setting(True, _switch)
    record = _Setting(False, _switch)
    max_tuning_ms = _Setting(1000.0, _amount, "MAX_TUNING_DURATION_MS")
    max_tuning_iterations = _Setting(100, _count, "MAX_TUNING_ITERATIONS")
    max_warmup_ms = _Setting(0.0, _amount, "MAX_WARMUP_DURATION_MS")
    max_warmup_iterations = _Setting(0, _count, "MAX_WARMUP_ITERATIONS")
    rotating_mib = _Setting[float | None](None, _amount_or_automatic, "ROTATING_BUFFER_SIZE")
    flush_icache = _Setting(True, _switch, "ICACHE_FLUSH_ENABLED")
    check = _Setting(True, _switch)
    min_gain = _Setting(0.03, _amount)
    bucketing = _Setting(True, _switch)
    exclude = _Setting("", _text)
    workspace_mib = _Setting(32.0, _amount)
    scratch_mib = _Setting(1024.0, _amount)
    packed_mib = _Setting(0.0, _amount)
    verbose = _Setting(False, _switch)

    def __setattr__(self, name: str, value: object) -> None:
        if name not in _NAMES:
            raise AttributeError(f"There is no setting named {name!r}. There are: {', '.join(_NAMES)}.")
        super().__setattr__(name, value)
        announce_change()

    def __delattr__(self, name: str) -> None:
        super().__delattr__(name)
        announce_change()

    def __repr__(self) -> str:
        return f"Settings({', '.join(f'{name}={getattr(self, name)!r}' for name in _NAMES)})"


_NAMES = [name for name, value in vars(Settings).items() if isinstance(value, _Setting)]
settings = Settings()
listeners: list[Callable[[], None]] = []


def announce_change() -> None:
    """Tell the listeners that the choices they remember may no longer hold."""
    for listener in listeners:
        listener()
