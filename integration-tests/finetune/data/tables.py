"""Read tables whose values commas, semicolons or tabs separate. All values are text."""

import csv
import itertools
import re
import sys
from collections.abc import Collection, Iterator

from .files import DataError, File
from .lines import MOST_CHARACTERS, Row, lines_of

_SEPARATORS = ",;\t"
_QUOTING = 'Put a value that holds a separator, a quote or a line break in quotes, and double each " in it.'

csv.field_size_limit(MOST_CHARACTERS)


def rows_of_a_table(file: File, known: Collection[str]) -> Iterator[Row]:
    """`known` has the names, in lower case, of the columns that are looked for."""
    first = next(filter(str.strip, lines_of(file)), "")
    separator = _separator_of(first, "\t" if file.suffix in (".tsv", ".tab") else ",", known)
    may_be_unquoted = separator == "\t" and file.given_format is None
    quoting = csv.QUOTE_NONE if may_be_unquoted and _quotes_are_text(file) else csv.QUOTE_MINIMAL
    header = None
    for line, cells, lines in _records(file, separator, quoting, is_spaced=f"{separator} " in first):
        place = f"{file.path}, line {line}"
        if header is None:
            header = [name.strip() for name in cells]
            if len(set(names := [name.lower() for name in header if name])) < len(names):
                raise DataError(f"{place}: two columns have one name. Rename one of them.")
        elif any(cell and not name for name, cell in itertools.zip_longest(header[1:], cells[1:])):
            remedy = f"Delete any rows above the header. {_QUOTING}"
            raise DataError(f"{place}: more values than the header has names, {header}. {remedy}")
        elif may_be_unquoted and _look_like_rows(lines, len(header)):
            raise DataError(
                f"{place}: a quote joins {len(lines)} lines that each look like a row. If they are one, pass "
                f"--format csv. If not: {_QUOTING}"
            )
        else:
            fields = {name: cell or None for name, cell in itertools.zip_longest(header, cells) if name}
            yield Row(place, fields, is_all_text=True)


def _separator_of(first_line: str, named: str, known: Collection[str]) -> str:
    """Take the one that the file's name says, unless only another divides the header into known names."""
    if stated := re.match(r'"?sep=(.)', first_line):  # as Excel writes it
        return stated[1]

    def merit(separator: str) -> tuple[int, int]:
        names = _names_in(first_line, separator)
        count = sum(name in known for name in names)
        return count, 0 if count else len(names)

    return max(named + _SEPARATORS, key=merit)


def _names_in(line: str, separator: str) -> list[str]:
    return [name.strip().strip('"').lower() for name in line.split(separator)]


def _records(
    file: File, separator: str, quoting: int, is_spaced: bool = False
) -> Iterator[tuple[int, list[str], list[str]]]:
    """Yield the number of each record's first line, its values, and its lines."""
    lines: list[str] = []
    noted = (lines.append(line) or line for line in lines_of(file))
    reader = csv.reader(noted, delimiter=separator, quoting=quoting, skipinitialspace=is_spaced, strict=True)
    number = 1
    is_first = True
    try:
        for cells in reader:
            if "".join(cells).strip() and not (is_first and cells[0].startswith("sep=")):
                is_first = False
                yield number, cells, lines[:]
            number = reader.line_num + 1
            lines.clear()
    except csv.Error as error:
        raise DataError(f"{file.path}, line {number}: not CSV ({error}). {_QUOTING}") from None


def _quotes_are_text(file: File) -> bool:
    """Tell whether tabs alone give a whole table, and no spreadsheet would have quoted it so.

    Spreadsheets and pandas quote between tabs as in CSV. Databases and scripts write quotes as they are.
    """
    widths = set()
    is_unescaped = False
    for _, cells, _ in _records(file, "\t", csv.QUOTE_NONE):
        widths.add(len(cells))
        is_unescaped |= any('"' in cell and not _is_quoted(cell) for cell in cells)
    # In a single column, any value over several lines would look like that.
    is_text = is_unescaped and len(widths) == 1 and (widths != {1} or _has_a_bare_quote(file))
    if is_text:
        print(
            f"Each line of {file.path} is a row, and its quotes are text. To undo them, pass --format csv.",
            file=sys.stderr,
        )
    return is_text


def _is_quoted(cell: str) -> bool:
    return len(cell) > 1 and cell[0] == cell[-1] == '"' and '"' not in cell[1:-1].replace('""', "")


def _has_a_bare_quote(file: File) -> bool:
    try:
        return any(
            '"' in lines[0] and lines[0][0] != '"' for *_, lines in _records(file, "\t", csv.QUOTE_MINIMAL)
        )
    except DataError:
        return True


def _look_like_rows(lines: list[str], width: int) -> bool:
    rows = [line.split("\t") for line in lines if line.strip()]
    has_tabs_inside = sum(len(row) - 1 for row in rows) >= width
    return len(rows) > 1 and has_tabs_inside and all(row[0] and 1 < len(row) <= width for row in rows)


def is_a_table(lines: list[str], known: Collection[str]) -> bool:
    """Tell whether the first lines of a text are a header and rows, perhaps under a title."""
    for start, separator in itertools.product(range(min(5, len(lines) - 1)), _SEPARATORS + "|"):
        names = _names_in(lines[start], separator)
        rows = lines[start + 1 :]
        if len(names) < 2 or not all(re.fullmatch(r"[\w ./#():-]{0,30}", name) for name in names):
            continue
        if any(name in known for name in names) and separator in rows[0]:
            return True
        is_tight = separator == "\t" or f"{separator} " not in lines[start]
        widths = {len(row) for row in csv.reader(rows, delimiter=separator) if row}
        if start == 0 and all(names[1:]) and is_tight and separator in rows[0] and widths == {len(names)}:
            return True
    return False
