"""Tokenize all rows once, into a table that `datasets` keeps in its cache and maps into memory."""

import functools
import hashlib
import itertools
import re
import sys
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import datasets
import numpy as np
from transformers import PreTrainedTokenizerBase as Tokenizer

from .chats import Template
from .layouts import Chat, Text, recognise
from .reading import PIECE, DataError, Row, find_files

IGNORED = -100
_FEATURES = datasets.Features(
    ids=datasets.List(datasets.Value("int32")),
    trained=datasets.List(datasets.Value("bool")),
    length=datasets.Value("int32"),  # 0 where there are only notes
    notes=datasets.Value("string"),
)


class Example(NamedTuple):
    ids: list[int]
    labels: list[int]

    @property
    def targets(self) -> int:
        return len(self.labels) - 1 - self.labels[1:].count(IGNORED)


class Examples(Sequence[Example]):
    def __init__(self, table: datasets.Dataset, rows: np.ndarray) -> None:
        self._table, self._rows = table, rows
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
            raise DataError(
                f"--holdout {amount:g} leaves none of the {len(self)} examples to train on. Lower it."
            )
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
        totals = (
            f"{len(self):,} examples of {self.lengths.sum():,} tokens. Only [[what is marked]] is trained on."
        )
        return "\n".join([*shown, f"--- {totals}", self.notes() or "None was cut or left out."])

    def notes(self) -> str:
        counts = Counter()
        for entry in self._table.data["notes"].value_counts().to_pylist():
            counts.update(dict.fromkeys(entry["values"].splitlines(), entry["counts"]))
        total = counts.pop("row", 0)
        return "\n".join(f"{count} of {total} examples {note}." for note, count in counts.items())


def load_examples(
    source: str | Path | Sequence[str] | None,
    tokenizer: Tokenizer,
    max_length: int,
    *,
    columns: Mapping[str, str] | None = None,
    split: str = "train",
    subset: str | None = None,
    format: str | None = None,
) -> Examples:
    """`source` is files, folders or names on the Hub. Without one, it is Python's language reference."""
    sources = [str(source)] if isinstance(source, str | Path) else list(source or ())
    files = [file for each in sources for file in find_files(each, split, subset, format)]
    rows = itertools.chain.from_iterable(file.rows() for file in files) if sources else _language_reference()
    encoder = _Encoder(tokenizer, max_length, columns or {})
    decisive = (
        [file.fingerprint() for file in files] or sys.version,
        max_length,
        columns,
        _identity(tokenizer),
    )
    code = b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py")))
    key = hashlib.sha256(repr(decisive).encode() + code).hexdigest()[:32]
    try:
        table = datasets.Dataset.from_generator(lambda: encoder.encode(rows), _FEATURES, fingerprint=key)
    except datasets.exceptions.DatasetGenerationError as error:
        raise error.__cause__ from None
    examples = Examples(table, np.flatnonzero(table.data["length"].to_numpy()))
    if not examples:
        raise DataError(
            f"{', '.join(sources) or 'The text'} has nothing to train on within --max-length {max_length}."
        )
    return examples


def _language_reference() -> Iterator[Row]:
    from pydoc_data.topics import topics  # ships with Python

    return (Row(name, {"text": text}) for name, text in sorted(topics.items()))


def _identity(tokenizer: Tokenizer) -> Any:
    core = (
        tokenizer.backend_tokenizer.to_str() if tokenizer.is_fast else sorted(tokenizer.get_vocab().items())
    )
    return type(tokenizer).__name__, core, tokenizer.chat_template, tokenizer.special_tokens_map


class _Piece(NamedTuple):
    """Holds what is tokenized as one: a row's text, or a part of a long one."""

    text: Text
    notes: list[str]
    goes_on: bool


class _Encoder:
    def __init__(self, tokenizer: Tokenizer, max_length: int, columns: Mapping[str, str]) -> None:
        self._tokenizer, self._max_length, self._columns = tokenizer, max_length, columns
        bare, framed = (tokenizer("a", add_special_tokens=each)["input_ids"] for each in (False, True))
        start = next(n for n in range(len(framed) + 1) if framed[n : n + len(bare)] == bare)
        self._opening, self._closing = framed[:start], framed[start + len(bare) :]
        self._closing += [tokenizer.eos_token_id] * (
            tokenizer.eos_token_id not in (None, *self._closing[-1:])
        )

    @functools.cached_property
    def _template(self) -> Template:
        return Template(self._tokenizer)

    @functools.cached_property
    def _ends(self) -> tuple[str, ...]:
        """Return the tokens after which a text needs no other end, since a template has put them there."""
        try:
            ends = [end for end in self._template.ends if end in self._tokenizer.get_added_vocab()]
        except DataError:
            ends = []
        return tuple(filter(None, (self._tokenizer.eos_token, *ends)))

    def encode(self, rows: Iterable[Row]) -> Iterator[dict[str, Any]]:
        yield _entry()  # a table needs a row
        ids, is_open, size = [], False, self._max_length
        for piece, tokens, ends in self._tokenized(self._pieces(rows)):
            text = piece.text
            has_opening = is_open or text.is_framed or tokens[: len(self._opening)] == self._opening
            has_closing = piece.goes_on or text.is_framed or text.text.rstrip().endswith(self._ends)
            opening, closing = self._opening * (not has_opening), self._closing * (not has_closing)
            ids, is_open = [*ids, *opening, *tokens, *closing], piece.goes_on
            notes = [] if is_open else ["row", *dict.fromkeys(piece.notes)]
            if text.spans is None:  # text goes on in further examples
                done = len(ids) - len(ids) % size if is_open else len(ids)
                entries = [_entry(ids[at : at + size]) for at in range(0, done, size)]
                notes += ["were left out, as they are empty"] * (
                    len(ids) < 2 and not is_open and not has_opening
                )
                ids = ids[done:]
            else:  # a completion would lose its prompt there
                inside = np.searchsorted(np.ravel(text.spans), ends) % 2 == 1
                trained = [*[False] * len(opening), *inside.tolist(), *[True] * len(closing)]
                entries = [_entry(ids[:size], trained[:size])]
                if not entries[0]["length"]:
                    notes.append(f"were left out, with nothing to train on within --max-length {size}")
                elif len(ids) > size:
                    notes.append(f"were cut to --max-length {size}")
                ids = []
            first, *others = entries or [_entry()]
            yield first | {"notes": "\n".join(notes)}
            yield from others

    def _pieces(self, rows: Iterable[Row]) -> Iterator[_Piece]:
        for row in rows:
            try:
                notes = []
                text = recognise(row.fields, self._columns, self._tokenizer.chat_template is not None, notes)
                text = self._template.text_of(text, notes) if isinstance(text, Chat) else text
                if not text.text.isascii() and re.search("[\ud800-\udfff]", text.text):
                    raise DataError(
                        "holds half of a surrogate pair, as from a cut emoji. Remove that escape."
                    )
                if text.spans is not None and not self._tokenizer.is_fast:
                    raise DataError(
                        'this tokenizer gives no offsets, so prompts cannot be masked. Use "text".'
                    )
            except DataError as error:
                raise DataError(f"{row.place}: {error}") from None
            except RecursionError:
                raise DataError(f"{row.place}: it nests too deeply. Correct or remove it.") from None
            if text.spans is not None:  # no token has so many characters, so the rest would be cut anyway
                yield _Piece(text._replace(text=text.text[: PIECE + 256 * self._max_length]), notes, False)
                continue
            parts = _divided(text.text)
            for number, part in enumerate(parts, 1):
                yield _Piece(Text(part), notes, row.goes_on or number < len(parts))

    def _tokenized(self, pieces: Iterable[_Piece]) -> Iterator[tuple[_Piece, list[int], list[int]]]:
        """Yield each piece with its tokens, and with the character at which each token ends."""
        batch, size = [], 0
        for piece in itertools.chain(pieces, [None]):
            if batch and (piece is None or size > 4 * PIECE or len(batch) == 1000):
                masks = any(each.text.spans is not None for each in batch)
                options = {"return_offsets_mapping": masks, "return_attention_mask": False, "verbose": False}
                encoded = self._tokenizer(
                    [each.text.text for each in batch], add_special_tokens=False, **options
                )
                for n, each in enumerate(batch):
                    yield (
                        each,
                        encoded["input_ids"][n],
                        [end for _, end in encoded["offset_mapping"][n]] if masks else [],
                    )
                batch, size = [], 0
            if piece is not None:
                batch.append(piece)
                size += len(piece.text.text)


def _divided(text: str) -> list[str]:
    """Divide a long text before spaces between words, where tokenizers begin a token anyway."""
    starts, space = [0], re.compile(r"(?<=\w) \w")
    while len(text) - starts[-1] > 2 * PIECE:
        found = space.search(text, starts[-1] + PIECE, starts[-1] + 2 * PIECE)
        starts.append(found.start() if found else starts[-1] + 2 * PIECE)
    return [text[start:end] for start, end in itertools.pairwise([*starts, len(text)])]


def _entry(ids: Sequence[int] = (), trained: list[bool] | None = None) -> dict[str, Any]:
    trained = [True] * len(ids) if trained is None else trained
    if not any(trained[1:]):  # nothing predicts the first token
        ids, trained = [], []
    return {"ids": ids, "trained": trained, "length": len(ids), "notes": ""}
