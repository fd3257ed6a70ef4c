"""Read rows of text as people and spreadsheets save them, and write them so that none is ever lost."""

import codecs
import csv
import errno
import io
import os
import re
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from .._common.atomic_write import write_atomically
from .._settings import MIB

MOST_BYTES = 64 * MIB
_MOST_SECONDS_LOCKED = 10
# What a spreadsheet would run is written behind an apostrophe, whichever separator it splits at. Negative
# numbers and the start of TunableOp's BLAS log are harmless, and stay as torch writes them.
_CELL_START = r"""(?:^|[,;\t])[ "]*"""
_FORMULA = r"'*(?:[=+@]|-(?![\d.]+(?:,|$)| \{ function: \w+,))"
PathLike = str | os.PathLike[str]


class Row(NamedTuple):
    number: int  # This is the number of its line.
    cells: list[str]  # The cells have no spaces around them, and empty ones at the end are left out.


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
    for number, stored in enumerate(text.splitlines(), 1):
        line = re.sub(f"({_CELL_START})'(?={_FORMULA})", r"\1", stored)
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
    as_text = (
        re.sub(f"({_CELL_START})(?={_FORMULA})", r"\1'", " ".join(line.splitlines())) for line in lines
    )
    return write_atomically(path, "".join(f"{line}\n" for line in as_text).encode())


@contextmanager
def locked(path: Path) -> Iterator[None]:
    """Lock a file against other processes. The system releases the lock of one that is killed."""
    if sys.platform == "win32":
        yield
        return
    import fcntl

    deadline = time.monotonic() + _MOST_SECONDS_LOCKED
    while time.monotonic() < deadline:
        with path.open("a") as file:
            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                time.sleep(0.005)
                continue
            except OSError as error:  # Lustre without its `flock` option has no locks. Writing stays atomic.
                if error.errno not in (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP):
                    raise
            # Otherwise the lock's holder has replaced the file.
            if os.path.samestat(os.fstat(file.fileno()), path.stat()):
                yield
                return
    raise TimeoutError(errno.ETIMEDOUT, "Another process keeps it locked", str(path))
