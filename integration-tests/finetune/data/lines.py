"""Read a text file's lines."""

import io
import json
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from .files import COMPRESSIONS, DataError, File

MOST_CHARACTERS = 2**28  # of a line
_NO_TEXT = re.compile("[\0\udc80-\udcff]")


class Row(NamedTuple):
    place: str
    fields: Any
    goes_on: bool = False  # it is a piece of a long text, and not the last
    is_all_text: bool = False  # Its format has no other way to hold a list.


def lines_of(file: File, most: int | None = None) -> Iterator[str]:
    most = most or MOST_CHARACTERS
    with file.binary() as head, file.binary() as stream:
        # Bytes that cannot be decoded become surrogates, so that their line can be named.
        text = io.TextIOWrapper(stream, json.detect_encoding(head.read(4)), "surrogateescape")
        for number, line in enumerate(iter(lambda: text.readline(most + 1), ""), 1):
            if _NO_TEXT.search(line):
                raise DataError(
                    f"{file.path}, line {number}: not UTF-8 text. Save the file as UTF-8. Unpack an archive, "
                    "save a spreadsheet as CSV, pass --format, or name a compressed file by its kind: "
                    f"{', '.join(COMPRESSIONS)}."
                )
            if len(line) > most:
                raise DataError(
                    f"{file.path}, line {number}: over {most:,} characters. Divide it into several."
                )
            yield line
