"""Tokenize rows in batches, and cut them into the entries of the table of examples."""

import functools
import itertools
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from datasets import Features, List, Value
from transformers import PreTrainedTokenizerBase as Tokenizer

from .chats import Template
from .files import DataError
from .layouts import LEFT_OUT, Chat, Text, recognise
from .lines import Row
from .rows import PIECE

# An entry of length 0 has only notes. Each row gives one entry the note ROW.
ENTRY = Features(
    ids=List(Value("int32")), trained=List(Value("bool")), length=Value("int32"), notes=Value("string")
)
ROW = "row"


class _Piece(NamedTuple):
    """Holds what is tokenized as one: a row's text, or a part of a long one."""

    text: Text
    notes: list[str]
    goes_on: bool


class Encoder:
    def __init__(
        self, tokenizer: Tokenizer, max_length: int, columns: Mapping[str, str], ignored: Sequence[str]
    ) -> None:
        self._ignored = {name.lower() for name in ignored}
        self._tokenizer = tokenizer
        self._max_length = max_length
        self._columns = columns
        bare, framed = (tokenizer("a", add_special_tokens=each)["input_ids"] for each in (False, True))
        start = next(n for n in range(len(framed) + 1) if framed[n : n + len(bare)] == bare)
        self._opening = framed[:start]
        self._closing = framed[start + len(bare) :]
        if tokenizer.eos_token_id not in (None, *self._closing[-1:]):
            self._closing.append(tokenizer.eos_token_id)

    @functools.cached_property
    def _template(self) -> Template:
        return Template(self._tokenizer)

    @functools.cached_property
    def _ends(self) -> tuple[str, ...]:
        """Return the tokens after which a text needs no other end, since a template has put them there."""
        try:
            ends = self._tokenizer.get_added_vocab().keys() & self._template.ends
        except DataError:
            ends = set()
        return tuple(filter(None, (self._tokenizer.eos_token, *ends)))

    def entries(self, rows: Iterable[Row]) -> Iterator[dict[str, Any]]:
        yield _entry()  # a table needs one
        rest = None
        size = self._max_length  # of a text that goes on
        for (text, notes, goes_on), tokens, ends in self._tokenized(self._pieces(rows)):
            has_opening = text.is_framed or tokens[: len(self._opening)] == self._opening
            has_closing = text.is_framed or goes_on or text.text.rstrip().endswith(self._ends)
            opening = rest if rest is not None else [] if has_opening else self._opening
            ids = opening + tokens + ([] if has_closing else self._closing)
            if text.spans is None:  # text goes on in further examples
                done = len(ids) - len(ids) % size if goes_on else len(ids)
                entries = [_entry(ids[at : at + size]) for at in range(0, done, size)] or [_entry()]
            else:  # a completion would lose its prompt there
                inside = np.searchsorted(np.ravel(text.spans), ends[:size]) % 2 == 1
                trained = [False] * len(opening) + inside.tolist() + [True] * len(self._closing)
                entries = [_entry(ids[:size], trained[: min(size, len(ids))])]
            if not entries[0]["length"] and rest is None and LEFT_OUT not in notes:
                notes = [*notes, f"were left out, with nothing to train on within --max-length {size}"]
            elif text.spans is not None and len(ids) > size:
                notes = [*notes, f"were cut to --max-length {size}"]
            entries[0]["notes"] = "" if goes_on else "\n".join([ROW, *dict.fromkeys(notes)])
            rest = ids[done:] if goes_on else None
            yield from entries

    def _pieces(self, rows: Iterable[Row]) -> Iterator[_Piece]:
        for row in rows:
            try:
                text = self._text_of(row, notes := [])
            except DataError as error:
                raise DataError(f"{row.place}: {error}") from None
            except RecursionError:
                raise DataError(f"{row.place}: it nests too deeply. Correct or remove it.") from None
            # No token has so many characters, so the rest would be cut anyway.
            parts = (
                _divided(text.text) if text.spans is None else [text.text[: PIECE + 256 * self._max_length]]
            )
            for number, part in enumerate(parts, 1):
                yield _Piece(text._replace(text=part), notes, row.goes_on or number < len(parts))

    def _text_of(self, row: Row, notes: list[str]) -> Text:
        text = recognise(row, self._columns, self._ignored, self._tokenizer.chat_template is not None, notes)
        text = self._template.text_of(text, notes) if isinstance(text, Chat) else text
        if not text.text.isascii() and re.search("[\ud800-\udfff]", text.text):
            raise DataError("holds half of a surrogate pair, as from a cut emoji. Remove that escape.")
        if text.spans is not None and not self._tokenizer.is_fast:
            raise DataError('this tokenizer gives no offsets, so prompts cannot be masked. Use "text".')
        return text

    def _tokenized(self, pieces: Iterable[_Piece]) -> Iterator[tuple[_Piece, list[int], list[int]]]:
        """Yield each piece with its tokens, and with the character at which each token ends."""
        for batch in _in_batches(pieces):
            encoded = self._tokenizer(
                [piece.text.text for piece in batch],
                add_special_tokens=False,
                return_offsets_mapping=any(piece.text.spans is not None for piece in batch),
                return_attention_mask=False,
                verbose=False,
            )
            offsets = encoded.get("offset_mapping", itertools.repeat(()))
            for piece, ids, places in zip(batch, encoded["input_ids"], offsets, strict=False):
                yield piece, ids, [end for _, end in places]


def _in_batches(pieces: Iterable[_Piece]) -> Iterator[list[_Piece]]:
    batch = []
    size = 0
    for piece in pieces:
        if size > PIECE or len(batch) == 1000:
            yield batch
            batch = []
            size = 0
        batch.append(piece)
        size += len(piece.text.text)
    if batch:
        yield batch


def _divided(text: str) -> list[str]:
    """Divide a long text before spaces between words, where tokenizers begin a token anyway."""
    starts = [0]
    space = re.compile(r"(?<=\w) \w")
    while len(text) - starts[-1] > 2 * PIECE:
        found = space.search(text, starts[-1] + PIECE, starts[-1] + 2 * PIECE)
        starts.append(found.start() if found else starts[-1] + 2 * PIECE)
    return [text[start:end] for start, end in itertools.pairwise([*starts, len(text)])]


def _entry(ids: Sequence[int] = (), trained: list[bool] | None = None) -> dict[str, Any]:
    trained = [True] * len(ids) if trained is None else trained
    if not any(trained[1:]):  # nothing predicts the first token
        ids = []
        trained = []
    return {"ids": ids, "trained": trained, "length": len(ids), "notes": ""}
