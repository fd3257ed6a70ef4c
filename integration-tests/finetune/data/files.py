"""Find the files of a data set, and open them. A file's name, or --format, tells its format."""

import hashlib
import re
import sys
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple

import datasets
import fsspec
from fsspec.implementations.local import LocalFileSystem

FORMATS = {
    "json": (".json", ".jsonl", ".ndjson"),
    "csv": (".csv", ".tsv", ".tab"),
    "text": (".txt", ".text", ".md"),
    "parquet": (".parquet", ".pq"),
    "arrow": (".arrow",),
}
COMPRESSIONS = {".gz": "gzip", ".bz2": "bz2", ".xz": "xz", ".zst": "zstd"}

datasets.config.HF_UPDATE_DOWNLOAD_COUNTS = False  # else looking at a local folder sends a request


class DataError(ValueError):
    pass


class File(NamedTuple):
    path: str  # or an address on the Hub, which names its revision
    given_format: str | None

    @property
    def format(self) -> str:
        return self.given_format or _format_of(self.path) or "text"

    @property
    def suffix(self) -> str:
        return _suffix_of(self.path)

    def binary(self) -> Any:
        # fsspec would take "::" in a local name for a chain of addresses.
        system, path = (
            (LocalFileSystem(), self.path) if Path(self.path).is_file() else fsspec.url_to_fs(self.path)
        )
        return fsspec.core.OpenFile(system, path, "rb", COMPRESSIONS.get(PurePosixPath(path).suffix.lower()))

    def fingerprint(self) -> str:
        digest = hashlib.sha256(f"{self.given_format} {self.suffix}".encode())
        if not Path(self.path).is_file():
            return digest.hexdigest() + self.path
        with Path(self.path).open("rb") as file:
            while block := file.read(2**20):
                digest.update(block)
        return digest.hexdigest()


def find_files(source: str, split: str, subset: str | None, format: str | None) -> list[File]:
    return [File(path, format) for path in _paths(source, split, subset)]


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


def first_line(text: object) -> str:
    return next(iter(str(text).strip().splitlines()), "")


def _suffix_of(path: str) -> str:
    name = PurePosixPath(path.lower())
    return (name.with_suffix("") if name.suffix in COMPRESSIONS else name).suffix


def _format_of(path: str) -> str | None:
    return next((format for format, suffixes in FORMATS.items() if _suffix_of(path) in suffixes), None)
