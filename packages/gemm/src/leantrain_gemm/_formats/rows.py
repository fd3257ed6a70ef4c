"""Read rows of text as people and spreadsheets save them, and write them so that none is ever lost."""

import codecs
import csv
import errno
import io
import os
import re
import sys
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from .._settings import MIB

MOST_BYTES = 64 * MIB
PathLike = str | os.PathLike[str]


class Row(NamedTuple):
    number: int  # of its line
    cells: list[str]  # without spaces around them, and without empty ones at the end


def read_rows(path: PathLike) -> list[Row]:
    """Read the rows of a file that are not empty. Each line may use commas, semicolons or tabs."""
    with Path(path).open("rb") as file:
        content = file.read(MOST_BYTES + 1)
    if len(content) > MOST_BYTES:
        raise ValueError(f"{path} is larger than {MOST_BYTES // MIB} MiB. Split it.")
    is_wide = content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    text = content.decode("utf-16" if is_wide else "utf-8-sig", errors="replace")
    if "\0" in text:
        raise ValueError(f"{path} is not text. Save it as CSV, in UTF-8.")
    rows = []
    for number, line in enumerate(text.splitlines(), 1):
        separator = re.search(r"[,;\t]", line)
        try:
            cells = next(
                csv.reader([line], delimiter=separator[0] if separator else ",", skipinitialspace=True)
            )
        except csv.Error as error:
            raise ValueError(f"{path}, line {number}: {error}.") from None
        cells = [cell.strip() for cell in cells]
        while cells and not cells[-1]:
            cells.pop()
        if cells and cells != ["sep="]:
            rows.append(Row(number, cells))
    return rows


def as_line(cells: list[object]) -> str:
    line = io.StringIO()
    csv.writer(line, lineterminator="").writerow(cells)
    return line.getvalue()


def write_lines(path: PathLike, lines: list[str]) -> os.stat_result:
    """Write a file atomically, and return its status before another process can replace it."""
    target = Path(path).resolve()
    target.parent.mkdir(parents=True, exist_ok=True)
    staging = target.with_name(f".{target.name}.{uuid.uuid4().hex}")
    try:
        with staging.open("x", encoding="utf-8", newline="\n") as file:
            file.write("".join(f"{line}\n" for line in lines))
            file.flush()
            os.fsync(file.fileno())
        if target.exists():
            staging.chmod(target.stat().st_mode)
        status = staging.stat()
        staging.replace(target)
        return status
    finally:
        staging.unlink(missing_ok=True)


@contextmanager
def locked(path: Path) -> Iterator[None]:
    """Lock a file against other processes. The system releases the lock of one that is killed."""
    if sys.platform == "win32":
        yield
        return
    import fcntl

    while True:
        with path.open("a") as file:
            try:
                fcntl.flock(file, fcntl.LOCK_EX)
            except OSError as error:  # as on Lustre without its `flock` option. Writing stays atomic.
                if error.errno not in (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP):
                    raise
            if os.path.samestat(os.fstat(file.fileno()), path.stat()):  # else its holder has replaced it
                yield
                return
