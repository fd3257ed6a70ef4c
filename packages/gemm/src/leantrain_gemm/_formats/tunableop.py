"""Read and write the files of PyTorch's TunableOp.

An *entry* is a product with the vendor's *solution* for it, and *validators* name the versions that it holds
for. Their sizes are column-major, so their m is our n. The types of a scaled product are in the order of
torch's operands.
"""

import re
from dataclasses import dataclass, field
from typing import NamedTuple

from .._problem import FP8_DTYPES, Problem, in_order, is_valid
from .rows import PathLike, Row, read_rows, write_lines

_OP = re.compile(r"(Gemm|GemmStridedBatched|GemmAndBias|ScaledGemm)TunableOp_(.+)_[NTC]{2}")
_PARAMS = re.compile(r"([nt])([nt])_(\d+)_(\d+)_(\d+)(?:_B_(\d+))?(?:_ld_\d+_\d+_\d+)?(_[a-z].*)?")
_TYPES = {"double": "float64", "float": "float32", "BFloat16": "bfloat16", "Half": "float16"}
_TYPES |= {name.capitalize(): name for name in FP8_DTYPES}
_TYPE = re.compile("|".join(sorted([*_TYPES, "tf32"], key=len, reverse=True)))


class TunableOpEntry(NamedTuple):
    """Holds one GEMM row. In a file of untuned shapes it has no solution."""

    op: str
    params: str
    solution: str | None = None
    milliseconds: float | None = None
    remark: str = ""  # This is whatever follows, such as the BLAS log.

    @property
    def problem(self) -> Problem | None:
        """Return the row's product, or None if it is not tuned here, as with complex numbers or wildcards."""
        op = _OP.fullmatch(self.op)
        params = _PARAMS.fullmatch(self.params)
        if op is None or params is None or "_".join(types := _TYPE.findall(op[2])) != op[2]:
            return None
        right, left, n, m, k, batch, suffix = params.groups("")
        flags = {"tf32": types == ["tf32"], "bias": op[1] == "GemmAndBias"}
        if op[1] == "ScaledGemm":
            flags["rowwise" if "_rw_1" in suffix else "tensorwise"] = True
            flags["bias"] = "_bias_" in suffix and "_bias_None" not in suffix
        dtype = ":".join(_TYPES.get(name, "float32") for name in types)
        sizes = int(batch or 0), int(m), int(n), int(k)
        problem = Problem(dtype, left + right, *sizes, in_order([flag for flag in flags if flags[flag]]))
        return problem if is_valid(problem) else None

    def __str__(self) -> str:
        time = "" if self.milliseconds is None else repr(self.milliseconds).removesuffix(".0")
        return ",".join(filter(None, (self.op, self.params, self.solution, time, self.remark)))


def entry_for(
    problem: Problem, solution: str | None = None, milliseconds: float | None = None
) -> TunableOpEntry:
    """Return the row under which torch 2.7 and later look up these dense operands."""
    names = {ours: theirs for theirs, ours in _TYPES.items()}
    types = ["tf32"] if "tf32" in problem.flags else [names[name] for name in problem.dtype.split(":")]
    (batch, m, n, k) = problem.sizes
    (left, right) = list(problem.layout)
    bias = "bias" in problem.flags
    leading = f"ld_{n if right == 'n' else k}_{k if left == 'n' else m}_{n}"
    params = f"{right}{left}_{n}_{m}_{k}{f'_B_{batch}' if batch else ''}_{leading}"
    kind = "GemmStridedBatched" if batch else "GemmAndBias" if bias else "Gemm"
    if problem.is_scaled:
        kind = "ScaledGemm"
        params += f"_rw_{int('rowwise' in problem.flags)}_bias_{types[2] if bias else None}"
    op = "_".join((f"{kind}TunableOp", *types, (right + left).upper()))
    return TunableOpEntry(op, params, solution, milliseconds)


@dataclass
class TunableOpFile:
    """Holds a file of results or of untuned shapes.

    `unknown` holds the lines that are neither kind of row.
    """

    validators: dict[str, str] = field(default_factory=dict)
    entries: list[TunableOpEntry] = field(default_factory=list)
    unknown: list[str] = field(default_factory=list)

    def write(self, path: PathLike) -> None:
        """Write the file atomically, in the form that torch reads."""
        validators = [f"Validator,{key},{value}" for key, value in self.validators.items()]
        write_lines(path, [*validators, *map(str, self.entries), *self.unknown])


def read_tunableop(path: PathLike) -> TunableOpFile:
    """Return the `TunableOpFile` at `path`, also after a spreadsheet or Windows has saved it.

    Raises:
        ValueError: it is no such file, or has a bad line.
    """
    return parse_tunableop(path, read_rows(path))


def parse_tunableop(path: PathLike, rows: list[Row]) -> TunableOpFile:
    file = TunableOpFile()
    for row in rows:
        first, *rest = row.cells
        if first.lower() == "validator" and len(rest) >= 2:
            if file.validators.setdefault(rest[0], rest[1]) != rest[1]:
                raise ValueError(
                    f"{path}, line {row.number}: {rest[0]} is both {file.validators[rest[0]]} and {rest[1]}. "
                    "Keep the results of each version in a file of their own."
                )
        elif _OP.fullmatch(first) and rest:
            file.entries.append(_entry(path, row))
        else:
            file.unknown.append(",".join(row.cells))
    if rows and not (file.validators or file.entries):
        raise ValueError(
            f"{path} is not a file of TunableOp: no line starts with Validator or a GEMM's name."
        )
    return file


def _entry(path: PathLike, row: Row) -> TunableOpEntry:
    op, params, *rest = row.cells
    # The BLAS log has commas of its own, and no quotes.
    start = next((index for index, cell in enumerate(rest) if cell.startswith(("- {", "BLAS_PARAMS"))), 2)
    (solution, time, *_) = (*rest[:start], "", "")
    remark = ", ".join(rest[start:])
    try:
        return TunableOpEntry(
            op, params, solution or None, float(time.replace(",", ".")) if time else None, remark
        )
    except ValueError:
        raise ValueError(
            f"{path}, line {row.number}: {time!r} is not a time in milliseconds. Correct or delete it."
        ) from None
