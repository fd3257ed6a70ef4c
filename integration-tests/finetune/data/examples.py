"""Tokenize all rows once, into a table that `datasets` keeps in its cache and maps into memory."""

import hashlib
import itertools
import re
import sys
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import datasets
import numpy as np
from transformers import PreTrainedTokenizerBase as Tokenizer

from .files import DataError, find_files
from .layouts import known_names
from .lines import Row
from .rows import rows_of
from .tokens import ENTRY, ROW, Encoder

IGNORED = -100


class Example(NamedTuple):
    ids: list[int]
    labels: list[int]

    @property
    def targets(self) -> int:
        return len(self.labels) - 1 - self.labels[1:].count(IGNORED)


class Examples(Sequence[Example]):
    def __init__(self, table: datasets.Dataset, rows: np.ndarray) -> None:
        self._table = table
        self._rows = rows
        self.lengths = table.data["length"].to_numpy()[rows]

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, index: int) -> Example:
        row = self._table[int(self._rows[index])]
        return Example(row["ids"], np.where(row["trained"], row["ids"], IGNORED).tolist())

    def hold_out(self, amount: float, seed: int) -> tuple["Examples", "Examples"]:
        """Return the examples to train on, and a random share or number of them that is held out."""
        count = max(1, round(amount * len(self))) if 0 < amount < 1 else int(amount)
        if count >= len(self):
            raise DataError(f"--holdout {amount:g} leaves none of the {len(self)} examples. Lower it.")
        held = np.random.default_rng(abs(seed)).choice(len(self), count, replace=False)
        return Examples(self._table, np.delete(self._rows, held)), Examples(self._table, self._rows[held])

    def preview(self, tokenizer: Tokenizer, count: int) -> str:
        shown = []
        for number, example in enumerate(itertools.islice(self, count), 1):
            runs = itertools.groupby(zip(*example, strict=True), lambda pair: pair[1] != IGNORED)
            texts = [(trained, tokenizer.decode([token for token, _ in run])) for trained, run in runs]
            marked = "".join(f"[[{text}]]" if trained else text for trained, text in texts)
            marked = re.sub(r"[\0-\x08\x0b-\x1f\x7f-\x9f]", lambda found: ascii(found[0])[1:-1], marked)
            shown.append(f"--- Example {number}, of {len(example.ids)} tokens\n{marked}")
        totals = f"{len(self):,} examples of {self.lengths.sum():,} tokens. [[This]] is trained on."
        return "\n".join([*shown, f"--- {totals}", self.notes() or "None was cut or left out."])

    def notes(self) -> str:
        counts = Counter()
        for entry in self._table.data["notes"].value_counts().to_pylist():
            counts.update(dict.fromkeys(entry["values"].splitlines(), entry["counts"]))
        total = counts.pop(ROW, 0)
        return "\n".join(f"{count} of {total} examples {note}." for note, count in counts.items())


def load_examples(
    source: str | Path | Sequence[str] | None,
    tokenizer: Tokenizer,
    max_length: int,
    *,
    columns: Mapping[str, str] | None = None,
    ignore: Sequence[str] = (),
    split: str = "train",
    subset: str | None = None,
    format: str | None = None,
) -> Examples:
    """`source` is files, folders or names on the Hub. Without one, it is Python's language reference."""
    sources = [str(source)] if isinstance(source, str | Path) else list(source or ())
    files = [file for each in sources for file in find_files(each, split, subset, format)]
    known = known_names(columns or {})
    rows = (row for file in files for row in rows_of(file, known)) if sources else _language_reference()
    contents = [file.fingerprint() for file in files] if sources else sys.version
    code = [path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py"))]
    key = hashlib.sha256(
        repr((contents, code, max_length, columns, ignore, _identity(tokenizer))).encode()
    ).hexdigest()
    entries = Encoder(tokenizer, max_length, columns or {}, ignore).entries(rows)
    try:
        # Opening the table touches a few pages of each of its batches, so there are few.
        options = {"fingerprint": key[:32], "writer_batch_size": 1 + 2**21 // max_length}
        table = datasets.Dataset.from_generator(lambda: entries, ENTRY, **options)
    except datasets.exceptions.DatasetGenerationError as error:
        raise error.__cause__ from None
    if not (examples := Examples(table, np.flatnonzero(table.data["length"].to_numpy()))):
        name = ", ".join(sources) or "The text"
        raise DataError(f"{name} has nothing to train on. {examples.notes()}".strip())
    return examples


def _language_reference() -> Iterator[Row]:
    from pydoc_data.topics import topics  # ships with Python

    return (Row(name, {"text": text}) for name, text in sorted(topics.items()))


def _identity(tokenizer: Tokenizer) -> Any:
    core = tokenizer.backend_tokenizer.to_str() if tokenizer.is_fast else tokenizer.get_vocab()
    return type(tokenizer).__name__, core, tokenizer.chat_template, tokenizer.special_tokens_map
