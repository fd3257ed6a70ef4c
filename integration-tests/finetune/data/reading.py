"""Find the files of a data set, and stream their rows.

`datasets` streams the lines of JSON and CSV files, but does not parse them: it would give each column one
type, and so make a number of "007" and a time of "2024-01-01".
"""

import codecs
import csv
import glob
import hashlib
import itertools
import json
import re
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple

import datasets
import fsspec

FORMATS = {
    "json": (".json", ".jsonl", ".ndjson"),
    "csv": (".csv", ".tsv", ".tab"),
    "text": (".txt", ".text", ".md"),
    "parquet": (".parquet", ".pq"),
    "arrow": (".arrow",),
}
MOST_ROW_CHARACTERS = 2**28
PIECE = 2**18  # characters of text that are tokenized at once. A tokenizer takes 100 bytes for each.
_COMPRESSIONS = {".gz": "gzip", ".bz2": "bz2", ".xz": "xz", ".zst": "zstd"}
_KNOWN_COLUMNS = {"text", "prompt", "completion", "messages", "conversations", "instruction", "output"}

datasets.config.HF_UPDATE_DOWNLOAD_COUNTS = False  # else reading a local file sends a request
codecs.register_error("to_nul", lambda error: ("\0", error.end))  # so that the line can be named
csv.field_size_limit(MOST_ROW_CHARACTERS)


class DataError(ValueError):
    pass


class Row(NamedTuple):
    place: str
    fields: Any
    goes_on: bool = False  # it is a piece of a long text, and not the last


class File(NamedTuple):
    path: str  # or an address on the Hub, which names its revision
    format: str
    encoding: str
    start: str

    def fingerprint(self) -> str:
        digest = hashlib.sha256(self.format.encode())
        if not Path(self.path).is_file():
            return self.path + self.format
        with Path(self.path).open("rb") as file:
            while block := file.read(2**20):
                digest.update(block)
        return digest.hexdigest()

    def rows(self) -> Iterator[Row]:
        try:
            if self.format in ("parquet", "arrow"):
                table = _stream(self.format, self.path)
                yield from (
                    Row(f"{self.path}, row {n}", _without_nulls(row)) for n, row in enumerate(table, 1)
                )
            elif self.format == "json" and self.start.lstrip().startswith("["):
                yield from _array(self)
            else:
                yield from {"json": _json_lines, "csv": _table, "text": _paragraphs}[self.format](self)
        except DataError:
            raise
        except Exception as error:  # each decompressor and reader has its own kinds
            raise _unreadable(self.path, self.format, error) from None

    def lines(self) -> Iterator[str]:
        options = {"encoding": self.encoding, "encoding_errors": "to_nul", "keep_linebreaks": True}
        batches = _stream("text", self.path, chunksize=2**20, **options).with_format("arrow").iter(1000)
        lines = (line for batch in batches for line in batch["text"].to_pylist())
        return (_checked(line, f"{self.path}, line {number}") for number, line in enumerate(lines, 1))


def find_files(source: str, split: str, subset: str | None, format: str | None) -> list[File]:
    path = Path(source)
    if path.is_file():
        return [_sniffed(source, format)]
    if saved := [folder for folder in (path / split, path) if (folder / "state.json").is_file()]:
        return [_sniffed(str(file), format) for file in sorted(saved[0].glob("data-*.arrow"))]
    is_a_name = re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", source) and not _format_of(source)
    if not (path.is_dir() or is_a_name):
        raise DataError(
            f"{source} is not a file. Pass --data files, a folder, or a data set's name on the Hub."
        )
    try:
        splits = datasets.load_dataset_builder(source, subset).config.data_files
    except Exception as error:
        kind = (
            "a folder without usable data" if path.is_dir() else "no file, nor a data set that the Hub gave"
        )
        remedy = "Check the name and --subset, or pass the files themselves"
        raise DataError(f"{source} is {kind}. {remedy}.\n({_first_line(error)})") from None
    if split not in splits:
        raise DataError(
            f"{source} has no split {split!r}. Pass --split one of: {', '.join(map(str, splits))}."
        )
    chosen = {Path(file).resolve() for files in splits.values() for file in files}
    others = [file for file in path.rglob("*") if _format_of(file.name) and file.resolve() not in chosen]
    if others := [
        file
        for file in others
        if not re.search(r"(?i)^(readme|dataset_info)|(^|/)\.", str(file.relative_to(path)))
    ]:
        print(
            f"{source}: {len(others)} files are in no split and are not read, such as {others[0]}.",
            file=sys.stderr,
        )
    return [_sniffed(file, format) for file in splits[split]]


def _sniffed(path: str, format: str | None) -> File:
    """Tell a file's format by its name, unless its start shows that it is no plain text."""
    try:
        with _open(path, "rb") as file:
            head = file.read(2**16)
    except Exception as error:
        raise _unreadable(path, "a compressed file" if _compression_of(path) else "a file", error) from None
    encoding = "utf-16" if head.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig"
    start, named = head.decode(encoding, "replace"), _format_of(path)
    if format is None and named in (None, "text"):
        header = {name.strip(' "').lower() for name in re.split(r"[,;\t]", _first_line(start))}
        keys = set(re.findall(r'"(\w+)"\s*:', start)) if re.match(r'[\s\[]*\{\s*"', start) else set()
        if head.startswith(b"PAR1"):
            format = "parquet"
        elif keys & _KNOWN_COLUMNS or (keys and named is None):
            format = "json"
        elif len(header) > 1 and header & _KNOWN_COLUMNS and all(map(str.isidentifier, filter(None, header))):
            format = "csv"
        if format and named:
            print(
                f"Reading {path} as {format}. To train on it as it is, pass --format text.", file=sys.stderr
            )
    if (format := format or named or "text") not in ("parquet", "arrow") and "\0" in start:
        raise DataError(
            f"{path} holds NUL bytes, so it is not UTF-8 text. Save it as UTF-8. Unpack an archive, save a "
            f"spreadsheet as CSV, and name a compressed file by its kind: {', '.join(_COMPRESSIONS)}."
        )
    return File(path, format, encoding, start)


def _json_lines(file: File) -> Iterator[Row]:
    for number, line in enumerate(file.lines(), 1):
        if line.strip():
            place = f"{file.path}, line {number}"
            yield Row(
                place,
                parse_json(line, f"{place}: ", "Each line must be one whole object, or the file one array."),
            )


def parse_json(text: str, subject: str, remedy: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise DataError(f"{subject}not JSON ({_json_fault(error)}). {remedy}") from None


def _array(file: File) -> Iterator[Row]:
    """Decode one element at a time, since an array is often one line."""
    with _open(file.path, "rt", encoding=file.encoding, errors="to_nul") as stream:
        text, at, decoder = "", 0, json.JSONDecoder()
        for number in itertools.count(1):
            place, lead = f"{file.path}, row {number}", re.compile(r"\s*\[\s*" if number == 1 else r"\s*,\s*")
            while True:
                try:
                    if (found := lead.match(text, at)) is None:
                        raise ValueError("expected a comma, or the array's end")
                    fields, at = decoder.raw_decode(text, found.end())
                    break
                except (ValueError, RecursionError) as error:
                    # What is cut off at the buffer's end fails there, or in a string that never closes.
                    is_cut = len(text) - getattr(error, "pos", at) < PIECE or "Unterminated" in str(error)
                    more = stream.read(max(PIECE, len(text) - at)) if is_cut else ""
                    text, at = text[at:] + more, 0
                    if not more and re.fullmatch(r"\s*(\[\s*)?\]\s*", text):
                        return
                    if not more or len(text) > MOST_ROW_CHARACTERS:
                        _checked(text[:PIECE], place)
                        fault = getattr(error, "msg", None) or _json_fault(error)
                        raise DataError(f"{place}: not JSON ({fault}). Correct it in the array.") from None
            yield Row(place, fields)


def _table(file: File) -> Iterator[Row]:
    reader = csv.reader(file.lines(), delimiter=max(",;\t", key=_first_line(file.start).count), strict=True)
    header, line = None, 1
    remedy = 'Put a value that holds a separator, a quote or a line break in quotes, and double each " in it.'
    try:
        for cells in reader:
            place, line = f"{file.path}, line {line}", reader.line_num + 1
            if not "".join(cells).strip():
                continue
            if header is None:
                header = [name.strip() for name in cells]
                if len(set(names := [name.lower() for name in header if name])) < len(names):
                    raise DataError(f"{place}: two columns have one name. Rename one of them.")
            elif len(cells) > len(header) and "".join(cells[len(header) :]):
                raise DataError(
                    f"{place}: {len(cells)} values under the {len(header)} names {header}. {remedy}"
                )
            else:
                yield Row(
                    place,
                    dict.fromkeys(header)
                    | {name: cell or None for name, cell in zip(header, cells, strict=False)},
                )
    except csv.Error as error:
        raise DataError(f"{file.path}, line {line}: not CSV ({error}). {remedy}") from None


def _paragraphs(file: File) -> Iterator[Row]:
    lines, size = [], 0
    for number, line in enumerate(itertools.chain(file.lines(), [""]), 1):
        is_blank = not line.strip()
        if lines and (is_blank or (size > PIECE and not line[0].isspace())):
            text = "".join(lines)
            yield Row(
                f"{file.path}, line {number - len(lines)}",
                {"text": text.strip("\n") if is_blank else text},
                not is_blank,
            )
            lines, size = [], 0
        if not is_blank:
            lines.append(line)
            size += len(line)


def _checked(text: str, place: str) -> str:
    if "\0" in text:
        raise DataError(f"{place}: not UTF-8 text. Save the file as UTF-8.")
    if len(text) > MOST_ROW_CHARACTERS:
        raise DataError(f"{place}: over {MOST_ROW_CHARACTERS:,} characters. Divide it into several lines.")
    return text


def _stream(builder: str, path: str, **options: Any) -> Iterable[Any]:
    pattern = glob.escape(str(Path(path).absolute())) if Path(path).is_file() else path
    options |= {"batch_size": 256} if builder == "parquet" else {}
    return datasets.load_dataset(builder, data_files=pattern, split="train", streaming=True, **options)


def _open(path: str, mode: str, **options: Any) -> Any:
    return fsspec.core.OpenFile(*fsspec.url_to_fs(path), mode, _compression_of(path), **options)


def _without_nulls(value: Any) -> Any:
    """Drop the keys that a table has added, to give all rows the same."""
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    return list(map(_without_nulls, value)) if isinstance(value, list) else value


def _compression_of(path: str) -> str | None:
    return _COMPRESSIONS.get(PurePosixPath(path).suffix.lower())


def _format_of(path: str) -> str | None:
    name = PurePosixPath(path.lower())
    suffix = (name.with_suffix("") if _compression_of(path) else name).suffix
    return next((format for format, suffixes in FORMATS.items() if suffix in suffixes), None)


def _json_fault(error: Exception) -> str:
    if isinstance(error, json.JSONDecodeError):
        return f"{error.msg}, column {error.colno}"
    return "it nests too deeply" if isinstance(error, RecursionError) else str(error).partition(":")[0]


def _unreadable(path: str, kind: str, error: Exception) -> DataError:
    return DataError(f"{path} cannot be read as {kind} ({_first_line(error)}). Fetch or export it again.")


def _first_line(text: object) -> str:
    return next(iter(str(text).strip().splitlines()), "")
