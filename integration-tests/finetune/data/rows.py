"""Stream a file's rows.

`datasets` streams the lines of JSON and CSV files, but does not parse them: it would give each column one
type, and so make a number of "007" and a time of "2024-01-01".
"""

import codecs
import contextlib
import csv
import glob
import itertools
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import datasets

from .files import DataError, File, opened, unreadable

MOST_CHARACTERS = 2**28  # of a row
PIECE = 2**17  # characters of text that are tokenized as one. A tokenizer takes 100 bytes for each.
_QUOTING = 'Put a value that holds a separator, a quote or a line break in quotes, and double each " in it.'

codecs.register_error("to_nul", lambda error: ("\0", error.end))  # so that the line can be named
csv.field_size_limit(MOST_CHARACTERS)


class Row(NamedTuple):
    place: str
    fields: Any
    goes_on: bool = False  # it is a piece of a long text, and not the last


def rows_of(file: File) -> Iterator[Row]:
    json_reader = _array if file.first_line.startswith("[") else _json_lines
    try:
        yield from {"json": json_reader, "csv": _csv, "text": _paragraphs}.get(file.format, _table)(file)
    except DataError:
        raise
    except Exception as error:  # each decompressor and reader has its own kinds
        raise unreadable(file.path, file.format, error) from None


def _table(file: File) -> Iterator[Row]:
    options = {"batch_size": 256} if file.format == "parquet" else {}
    for number, fields in enumerate(_stream(file.format, file.path, **options), 1):
        yield Row(f"{file.path}, row {number}", _without_nulls(fields))


def _json_lines(file: File) -> Iterator[Row]:
    for number, line in enumerate(_lines(file), 1):
        if line.strip():
            place, remedy = (
                f"{file.path}, line {number}",
                "Each line must be one object, or the file one array.",
            )
            yield Row(place, parse_json(line, f"{place}: ", remedy))


def _array(file: File) -> Iterator[Row]:
    """Decode one element at a time, since an array is often one line."""
    with opened(file.path, "rt", encoding=file.encoding, errors="to_nul") as stream:
        text, at, number, decoder = "", 0, 1, json.JSONDecoder()
        while True:
            place = f"{file.path}, row {number}"
            try:
                if (lead := re.compile(r"\s*\[\s*" if number == 1 else r"\s*,\s*").match(text, at)) is None:
                    raise ValueError("expected a comma, or the array's end")
                fields, at = decoder.raw_decode(text, lead.end())
            except (ValueError, RecursionError) as error:
                # What the buffer has cut off fails near its end, or in a string that never closes.
                is_cut = len(text) - getattr(error, "pos", at) < PIECE or "Unterminated" in str(error)
                more = stream.read(max(PIECE, len(text) - at)) if is_cut else ""
                text, at = text[at:] + more, 0
                if not more and re.fullmatch(r"\s*(\[\s*)?\]\s*", text):
                    return
                if not more or len(text) > MOST_CHARACTERS:
                    _check(text, place)
                    fault = getattr(error, "msg", None) or _json_fault(error)
                    raise DataError(f"{place}: not JSON ({fault}). Correct it in the array.") from None
            else:
                yield Row(place, fields)
                number += 1


def _csv(file: File) -> Iterator[Row]:
    separator = max(",;\t", key=file.first_line.count)
    is_spaced = f"{separator} " in file.first_line
    reader = csv.reader(_lines(file), delimiter=separator, skipinitialspace=is_spaced, strict=True)
    header, line = None, 1
    try:
        for cells in reader:
            place, line = f"{file.path}, line {line}", reader.line_num + 1
            if not "".join(cells).strip() or (header is None and cells[0].startswith("sep=")):  # Excel's
                continue
            if header is None:
                header = [name.strip() for name in cells]
                if len(set(names := [name.lower() for name in header if name])) < len(names):
                    raise DataError(f"{place}: two columns have one name. Rename one of them.")
            elif any(cell and not name for name, cell in itertools.zip_longest(header[1:], cells[1:])):
                remedy = f"Delete any rows above the header. {_QUOTING}"
                raise DataError(f"{place}: more values than the header has names, {header}. {remedy}")
            else:
                yield Row(
                    place,
                    {name: _value_of(cell) for name, cell in itertools.zip_longest(header, cells) if name},
                )
    except csv.Error as error:
        raise DataError(f"{file.path}, line {line}: not CSV ({error}). {_QUOTING}") from None


def _value_of(cell: str | None) -> Any:
    """Return a cell's text, or the messages that it holds as JSON."""
    if cell and re.match(r'\s*\[\s*\{\s*"(role|content|from|value)"', cell):
        with contextlib.suppress(ValueError):
            return json.loads(cell)
    return cell or None


def _paragraphs(file: File) -> Iterator[Row]:
    lines, size = [], 0
    for number, line in enumerate(itertools.chain(_lines(file), [""]), 1):
        is_blank = not line.strip()
        if lines and (is_blank or size > PIECE * (2 if line[0].isspace() else 1)):  # spaces join a break
            text = "".join(lines).strip("\n") if is_blank else "".join(lines)
            yield Row(f"{file.path}, line {number - len(lines)}", {"text": text}, goes_on=not is_blank)
            lines, size = [], 0
        if not is_blank:
            lines.append(line)
            size += len(line)


def _lines(file: File) -> Iterator[str]:
    options = {"encoding": file.encoding, "encoding_errors": "to_nul", "keep_linebreaks": True}
    batches = _stream("text", file.path, chunksize=2**20, **options).with_format("arrow").iter(100)
    for number, line in enumerate((line for batch in batches for line in batch["text"].to_pylist()), 1):
        _check(line, f"{file.path}, line {number}")
        yield line


def _stream(builder: str, path: str, **options: Any) -> datasets.IterableDataset:
    pattern = glob.escape(str(Path(path).absolute())) if Path(path).is_file() else path
    return datasets.load_dataset(builder, data_files=pattern, split="train", streaming=True, **options)


def _check(text: str, place: str) -> None:
    if "\0" in text:
        raise DataError(f"{place}: not UTF-8 text. Save the file as UTF-8.")
    if len(text) > MOST_CHARACTERS:
        raise DataError(f"{place}: over {MOST_CHARACTERS:,} characters. Divide it into several.")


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
        return f"{error.msg}, column {error.colno}"
    return "it nests too deeply" if isinstance(error, RecursionError) else str(error).partition(":")[0]
