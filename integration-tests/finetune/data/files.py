"""Find the files of a data set, and tell their formats."""

import codecs
import hashlib
import re
import sys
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
_COMPRESSIONS = {".gz": "gzip", ".bz2": "bz2", ".xz": "xz", ".zst": "zstd"}
_KNOWN_COLUMNS = {"text", "prompt", "completion", "messages", "conversations", "instruction", "output"}

datasets.config.HF_UPDATE_DOWNLOAD_COUNTS = False  # else reading a local file sends a request


class DataError(ValueError):
    pass


class File(NamedTuple):
    path: str  # or an address on the Hub, which names its revision
    format: str
    encoding: str
    first_line: str

    def fingerprint(self) -> str:
        if not Path(self.path).is_file():
            return self.format + self.path
        with Path(self.path).open("rb") as file:
            digest = hashlib.sha256()
            while block := file.read(2**20):
                digest.update(block)
        return self.format + digest.hexdigest()


def find_files(source: str, split: str, subset: str | None, format: str | None) -> list[File]:
    return [_identified(path, format) for path in _paths(source, split, subset)]


def _paths(source: str, split: str, subset: str | None) -> list[str]:
    path = Path(source)
    if (path.is_file() or (path / "state.json").is_file()) and (split != "train" or subset):
        raise DataError(f"{source} has no splits or subsets. Leave out --split and --subset.")
    if path.is_file():
        return [source]
    for saved in (path / split, path):  # by save_to_disk
        if (saved / "state.json").is_file():
            return sorted(map(str, saved.glob("data-*.arrow")))
    if not path.is_dir() and (_format_of(source) or not re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", source)):
        raise DataError(f"{source} is not a file. Pass --data files, a folder, or a name on the Hub.")
    try:
        splits = datasets.load_dataset_builder(source, subset).config.data_files
    except Exception as error:
        kind = "a folder without usable data" if path.is_dir() else "no file, and the Hub did not give it"
        remedy = "Check the name and --subset, or pass the files themselves"
        raise DataError(f"{source} is {kind}. {remedy}. ({first_line(error)})") from None
    if split not in splits:
        remedy = f"Pass --split one of {', '.join(map(str, splits))}, or pass the files themselves"
        raise DataError(f"{source} has no split {split!r}. {remedy}.")
    chosen = {Path(file).resolve() for files in splits.values() for file in files}
    if others := [str(name) for name in splits if name != split]:
        print(f"Reading the split {split} of {source}, and not {' or '.join(others)}.", file=sys.stderr)
    for file in path.rglob("*"):
        is_about_the_data = re.search(r"(?i)^(readme|dataset_info)|(^|/)\.", str(file.relative_to(path)))
        if _format_of(file.name) and file.resolve() not in chosen and not is_about_the_data:
            print(f"{file} is not read. To train on it too, name it after --data.", file=sys.stderr)
    return splits[split]


def _identified(path: str, format: str | None) -> File:
    try:
        with opened(path, "rb") as file:
            head = file.read(2**16)
    except Exception as error:
        raise unreadable(path, _compression_of(path) or "a file", error) from None
    encoding = "utf-16" if head.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig"
    start, named = head.decode(encoding, "replace"), _format_of(path)
    if format is None and named in (None, "text"):
        format = _format_by_content(start, is_named_text=named == "text")
        if format and named:
            print(
                f"Reading {path} as {format}. To train on it as it is, pass --format text.", file=sys.stderr
            )
    if (format := format or named or "text") not in ("parquet", "arrow") and "\0" in start:
        raise DataError(
            f"{path} holds NUL bytes, so it is not UTF-8 text. Save it as UTF-8. Unpack an archive, save a "
            f"spreadsheet as CSV, and name a compressed file by its kind: {', '.join(_COMPRESSIONS)}."
        )
    return File(path, format, encoding, first_line(start))


def _format_by_content(start: str, is_named_text: bool) -> str | None:
    """Recognise records that would otherwise be trained on as raw text."""
    keys = set(re.findall(r'"(\w+)"\s*:', start)) if re.match(r'[\s\[]*\{\s*"', start) else set()
    header = {name.strip('"').lower() for name in re.split(r"[,;\t]", first_line(start))} - {""}
    if start.startswith("PAR1\x15"):
        return "parquet"
    if keys & _KNOWN_COLUMNS or (keys and not is_named_text):
        return "json"
    return (
        "csv" if len(header) > 1 and header & _KNOWN_COLUMNS and all(map(str.isidentifier, header)) else None
    )


def opened(path: str, mode: str, **options: Any) -> Any:
    return fsspec.core.OpenFile(*fsspec.url_to_fs(path), mode, _compression_of(path), **options)


def unreadable(path: str, kind: str, error: Exception) -> DataError:
    return DataError(f"{path} cannot be read as {kind} ({first_line(error)}). Fetch or export it again.")


def first_line(text: object) -> str:
    return next(iter(str(text).strip().splitlines()), "")


def _compression_of(path: str) -> str | None:
    return _COMPRESSIONS.get(PurePosixPath(path).suffix.lower())


def _format_of(path: str) -> str | None:
    name = PurePosixPath(path.lower())
    suffix = (name.with_suffix("") if _compression_of(path) else name).suffix
    return next((format for format, suffixes in FORMATS.items() if suffix in suffixes), None)
