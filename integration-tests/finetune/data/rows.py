"""Stream a file's rows.

JSON and CSV are parsed by Python's own modules. `datasets` would give each column one type, and so make a
number of "007" and a time of "2024-01-01".
"""

import itertools
import json
import re
from collections.abc import Collection, Iterator
from typing import Any

import datasets
import pyarrow
import pyarrow.parquet

from .files import DataError, File, first_line
from .lines import Row, lines_of
from .tables import is_a_table, rows_of_a_table

MOST_IN_AN_ARRAY = 2**31  # characters of a file that is one JSON array, which is read whole
PIECE = 2**17  # characters of text that are tokenized as one. A tokenizer takes 100 bytes for each.


def rows_of(file: File, known: Collection[str]) -> Iterator[Row]:
    """`known` has the names, in lower case, of the columns that are looked for."""
    try:
        if file.format == "json":
            yield from _json(file)
        elif file.format == "csv":
            yield from rows_of_a_table(file, known)
        elif file.format == "text":
            _refuse_records(file, known)
            yield from _paragraphs(file)
        else:
            yield from _columns(file)
    except DataError:
        raise
    except Exception as error:  # each decompressor and reader has its own kinds
        problem = f"cannot be read as {file.format} ({first_line(error)})"
        raise DataError(f"{file.path} {problem}. Fetch or export it again.") from None


def _columns(file: File) -> Iterator[Row]:
    with file.binary() as stream:
        if file.format == "parquet":
            batches = pyarrow.parquet.ParquetFile(stream).iter_batches(256)
        else:
            if (
                stream.read(8) != b"ARROW1\0\0"
            ):  # A file in Arrow's other form has the same stream after that.
                stream.seek(0)
            batches = pyarrow.ipc.open_stream(stream)
        # `datasets` decodes the columns that it has stored as JSON.
        tables = (datasets.Dataset(pyarrow.Table.from_batches([each]), fingerprint="0") for each in batches)
        for number, fields in enumerate(itertools.chain.from_iterable(tables), 1):
            yield Row(f"{file.path}, row {number}", _without_nulls(fields))


def _json(file: File) -> Iterator[Row]:
    if next(filter(str.strip, lines_of(file, MOST_IN_AN_ARRAY)), "").lstrip().startswith("["):
        yield from _array(file)
        return
    for number, line in enumerate(lines_of(file), 1):
        if line.strip():
            place = f"{file.path}, line {number}"
            yield Row(
                place, parse_json(line, f"{place}: ", "Each line must be one object, or the file one array.")
            )


def _array(file: File) -> Iterator[Row]:
    lines = []
    size = 0
    for line in lines_of(file, MOST_IN_AN_ARRAY):
        lines.append(line)
        if (size := size + len(line)) > MOST_IN_AN_ARRAY:
            raise DataError(
                f"{file.path}: an array of over {MOST_IN_AN_ARRAY:,} characters. Save it as JSON lines."
            )
    for number, fields in enumerate(parse_json("".join(lines), f"{file.path}: ", "Correct the array."), 1):
        yield Row(f"{file.path}, row {number}", fields)


def _refuse_records(file: File, known: Collection[str]) -> None:
    """Stop at records in a file whose name says text. Its user knows which is meant."""
    if file.given_format:
        return
    lines = [line[:PIECE] for line in itertools.islice(itertools.dropwhile(str.isspace, lines_of(file)), 20)]
    is_json = re.match(r'[\s\[]*\{\s*"[^"\n]+"\s*:', "".join(lines))
    if is_json or is_a_table(lines, known):
        kind, format = ("JSON", "json") if is_json else ("a table", "csv")
        raise DataError(
            f"{file.path} looks like {kind}, but its name says text. Pass --format {format} to read its "
            "rows, or --format text to train on it as it is."
        )


def _paragraphs(file: File) -> Iterator[Row]:
    lines = []
    size = 0
    for number, line in enumerate(itertools.chain(lines_of(file), [""]), 1):
        is_blank = not line.strip()
        if lines and (is_blank or size > PIECE * (2 if line[0].isspace() else 1)):  # spaces join a break
            text = "".join(lines).strip("\n") if is_blank else "".join(lines)
            yield Row(f"{file.path}, line {number - len(lines)}", {"text": text}, goes_on=not is_blank)
            lines = []
            size = 0
        if not is_blank:
            lines.append(line)
            size += len(line)


def _without_nulls(value: Any) -> Any:
    """Drop the keys that a table has added, to give all rows the same."""
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    return list(map(_without_nulls, value)) if isinstance(value, list) else value


def parse_json(text: str, subject: str, remedy: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise DataError(f"{subject}not JSON ({_json_fault(error)}). {remedy}") from None


def _json_fault(error: Exception) -> str:
    if isinstance(error, json.JSONDecodeError):
        return error.msg + f", line {error.lineno}" * ("\n" in error.doc.strip()) + f", column {error.colno}"
    return "it nests too deeply" if isinstance(error, RecursionError) else str(error).partition(":")[0]
