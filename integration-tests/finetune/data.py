"""From a file of text or JSON Lines to padded batches, with the prompts masked."""

import codecs
import json
import os
import random
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import jinja2
import torch
from torch.nn.utils.rnn import pad_sequence
from transformers import PreTrainedTokenizerBase as Tokenizer

IGNORED = -100
MAX_FILE_BYTES = 2**28  # the file is read and tokenized in memory

Batch = dict[str, torch.Tensor]


class DataError(ValueError):
    pass


class Example(NamedTuple):
    ids: list[int]
    labels: list[int]


def load_examples(path: Path | None, tokenizer: Tokenizer, max_length: int) -> list[Example]:
    if path is None:
        from pydoc_data.topics import topics  # ships with Python

        whole = [_from_text(text, tokenizer) for _, text in sorted(topics.items())]
    elif _is_json_lines(path, text := _read(path)):
        whole = list(_from_json_lines(path, text, tokenizer))
    else:
        whole = [
            _from_text(part.strip("\n"), tokenizer) for part in re.split(r"\n\s*\n", text) if part.strip()
        ]

    examples, cut = [], 0
    for ids, labels in whole:
        # Text goes on in further examples. A completion would lose its prompt there, so it is cut.
        starts = range(0, len(ids), max_length) if ids == labels else [0]
        cut += len(starts) * max_length < len(ids)
        pieces = (Example(ids[at : at + max_length], labels[at : at + max_length]) for at in starts)
        examples += [piece for piece in pieces if any(label != IGNORED for label in piece.labels[1:])]
    if not examples:
        raise DataError(f"{path or 'The text'} has nothing to train on within --max-length {max_length}.")
    if cut:
        outcome = f"were cut to --max-length {max_length}, or left out where the prompt alone fills it"
        print(f"{cut} of {len(whole)} examples {outcome}.", file=sys.stderr)
    return examples


def batches(examples: list[Example], size: int, seed: int) -> Iterator[Batch]:
    """Endless, and shuffled anew for each pass."""
    shuffler, queue = random.Random(seed), []
    while True:
        while len(queue) < size:
            queue += shuffler.sample(examples, len(examples))
        yield _batch_of([queue.pop() for _ in range(size)])


def largest_batch(examples: list[Example], size: int) -> Batch:
    """No batch needs more memory: it is as long as any, has a padding mask, and trains on every token."""
    longest = max((example.ids for example in examples), key=len)
    shorter = longest[:-1] if any(len(example.ids) < len(longest) for example in examples) else longest
    return _batch_of([Example(ids, ids) for ids in [longest, *[shorter] * (size - 1)]])


def _batch_of(examples: list[Example]) -> Batch:
    return {
        "input_ids": _padded([example.ids for example in examples], 0),
        "attention_mask": _padded([[1] * len(example.ids) for example in examples], 0),
        "labels": _padded([example.labels for example in examples], IGNORED),
    }


def _padded(rows: list[list[int]], filler: int) -> torch.Tensor:
    return pad_sequence([torch.tensor(row) for row in rows], batch_first=True, padding_value=filler)


def _read(path: Path) -> str:
    if not path.is_file():
        raise DataError(f"{path} is not a file. Pass --data a file of text or JSON Lines.")
    if path.stat().st_size > MAX_FILE_BYTES:
        raise DataError(f"{path} is over {MAX_FILE_BYTES >> 20} MiB. Pass --data a part of it.")
    content = path.read_bytes()
    utf16 = content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        text = content.decode("utf-16" if utf16 else "utf-8-sig")
    except UnicodeDecodeError as error:
        line = content.count(b"\n", 0, error.start) + 1
        raise DataError(f"{path}, line {line}: not UTF-8 text. Save the file as UTF-8.") from None
    if "\0" in text:
        raise DataError(f"{path} holds NUL bytes, so it is not UTF-8 text. Save the file as UTF-8.")
    return re.sub(r"\r\n?", "\n", text)


def _is_json_lines(path: Path, text: str) -> bool:
    suffix = path.suffix.lower()
    looks_so = suffix != ".txt" and re.match(r'[\s\[]*\{\s*"', text) is not None
    return looks_so or suffix in (".jsonl", ".ndjson", ".json")


def _from_json_lines(path: Path, text: str, tokenizer: Tokenizer) -> Iterator[Example]:
    # Not splitlines(), which also splits at characters that JSON allows inside a string.
    for number, line in enumerate(text.split("\n"), 1):
        try:
            if line.strip():
                yield _from_record(json.loads(line), tokenizer)
        except json.JSONDecodeError as error:
            problem = f"not JSON ({error.msg} at column {error.colno}). Each line must be one whole object."
            raise DataError(f"{path}, line {number}: {problem}") from None
        except RecursionError:
            raise DataError(
                f"{path}, line {number}: not JSON that can be read; it nests too deeply."
            ) from None
        except (DataError, jinja2.TemplateError) as error:
            raise DataError(f"{path}, line {number}: {error}") from None


def _from_record(record: Any, tokenizer: Tokenizer) -> Example:
    match record:
        case {"messages": list(messages)}:
            return _from_messages(messages, tokenizer)
        case {"prompt": str(prompt), "completion": str(completion)}:
            return _from_text(prompt + completion, tokenizer, prompt)
        case {"text": str(text)}:
            return _from_text(text, tokenizer)
    raise DataError('expected an object with "text", with "prompt" and "completion", or with "messages".')


def _from_text(text: str, tokenizer: Tokenizer, prompt: str = "") -> Example:
    ids, labels = _encode(
        text, [(len(prompt), len(text))] if prompt else None, tokenizer, special_tokens=True
    )
    end = [] if tokenizer.eos_token_id in (None, *ids[-1:]) else [tokenizer.eos_token_id]
    return Example(ids + end, labels + end)


def _from_messages(messages: list[Any], tokenizer: Tokenizer) -> Example:
    if not all(
        isinstance(m, dict) and isinstance(m.get("role"), str) and isinstance(m.get("content"), str)
        for m in messages
    ):
        raise DataError('each message needs a "role" and a "content", both strings.')
    replies = [index for index, message in enumerate(messages) if message["role"] == "assistant" and index]
    if not replies:
        raise DataError(
            'no message with the role "assistant" follows another, so there is nothing to train on.'
        )
    if tokenizer.chat_template is None:
        raise DataError(
            'this model has no chat template. Use an instruct model, or "prompt" and "completion".'
        )

    def render(count: int, prompting: bool = False) -> str:
        return tokenizer.apply_chat_template(
            messages[:count], tokenize=False, add_generation_prompt=prompting
        )

    # Templates may end a chat with an extra token, or dress its last turn, so prefixes need not agree.
    text, spans = render(len(messages)), []
    for index in replies:
        reply = messages[index]["content"].strip()
        start = _shared_length(text, render(index, prompting=True))
        found = text.find(reply, start)
        if found < 0:
            raise DataError(
                "this model's chat template changes the assistant's replies, so they cannot be located. "
                'Use "prompt" and "completion".'
            )
        end = found + len(reply)
        closing = render(index + 1).rpartition(reply)[2] if reply else render(index + 1)[start:]
        spans.append((start, end + _shared_length(text[end:], closing)))
    return _encode(text, spans, tokenizer, special_tokens=False)


def _shared_length(first: str, second: str) -> int:
    return len(os.path.commonprefix([first, second]))  # noqa: RUF071 (these are not paths)


def _encode(
    text: str, spans: list[tuple[int, int]] | None, tokenizer: Tokenizer, special_tokens: bool
) -> Example:
    """Tokens that end in one of the character `spans` are trained on; with None, all are."""
    if re.search("[\ud800-\udfff]", text):
        raise DataError("holds half of a surrogate pair, as from a cut emoji. Remove that escape.")
    encoded = tokenizer(
        text, add_special_tokens=special_tokens, return_offsets_mapping=bool(spans), verbose=False
    )
    ids = encoded["input_ids"]
    if spans is None:
        return Example(ids, ids)
    if "offset_mapping" not in encoded:
        raise DataError('this tokenizer gives no offsets, so prompts cannot be masked. Use "text".')
    labels = [
        token if any(low < end <= high for low, high in spans) else IGNORED
        for token, (_, end) in zip(ids, encoded["offset_mapping"], strict=True)
    ]
    return Example(ids, labels)
