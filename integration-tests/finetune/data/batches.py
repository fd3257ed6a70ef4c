"""Decide which examples each step trains on, and make tensors of them."""

import itertools
import math
import random
from argparse import Namespace as Options
from array import array
from collections.abc import Iterable, Iterator, Sequence

import numpy as np
import torch
from torch.nn.utils.rnn import pad_sequence

from .examples import IGNORED, Example, Examples

_MOST_BATCHES_SEEN = 100_000  # in search of the largest

Batch = dict[str, torch.Tensor]
Step = list[list[int]]  # the examples of each micro-batch, of all ranks


def plan_steps(lengths: np.ndarray, options: Options, size: int, skipped: int = 0) -> Iterator[Step]:
    """Yield steps of `size` micro-batches, after `skipped` micro-batches. Without epochs there is no end."""
    shuffler = random.Random(options.seed)
    count = len(lengths)
    if not options.epochs:
        order = _endless(count, 1 if options.pack else options.batch_size, shuffler)
        yield from _groups(itertools.islice(_batches(order, lengths, options), skipped, None), size)
        return
    numbers = itertools.count()
    for epoch in range(math.ceil(options.epochs)):
        order = _shuffled(count, shuffler)
        batches = _batches(order, lengths, options)
        if (share := options.epochs - epoch) < 1:  # in whole steps, so that a resumed run can complete it
            steps = math.ceil(share * math.ceil(sum(1 for _ in _batches(order, lengths, options)) / size))
            batches = itertools.islice(batches, steps * size)
        yield from _groups((batch for batch in batches if next(numbers) >= skipped), size)


class InBatches(Sequence[list[Example]]):
    """Has all examples once, for an evaluation. A batch is read only when it is asked for."""

    def __init__(self, examples: Examples, options: Options) -> None:
        self._examples = examples
        self._batches = list(_batches(range(len(examples)), examples.lengths, options))

    def __len__(self) -> int:
        return len(self._batches)

    def __getitem__(self, index: int) -> list[Example]:
        return [self._examples[each] for each in self._batches[index]]


def _batches(order: Iterable[int], lengths: np.ndarray, options: Options) -> Iterator[list[int]]:
    return _packed(order, lengths, options.pack) if options.pack else _groups(order, options.batch_size)


def _groups(items: Iterable, size: int) -> Iterator[list]:
    items = iter(items)
    while group := list(itertools.islice(items, size)):
        yield group


def _shuffled(count: int, shuffler: random.Random) -> array:
    """Return what `shuffler.sample` gives, from its end, in a fifth of its memory."""
    shuffler.shuffle(order := array("q", range(count)))
    shuffler.randrange(1)  # as `sample` does for the last
    return order


def _endless(count: int, size: int, shuffler: random.Random) -> Iterator[int]:
    """Shuffle anew for each pass. Checkpoints of every version count on this order."""
    queue = array("q")
    while True:
        while len(queue) < size:
            queue += _shuffled(count, shuffler)[::-1]
        yield from [queue.pop() for _ in range(size)]


def _packed(order: Iterable[int], lengths: np.ndarray, tokens: int) -> Iterator[list[int]]:
    """Fill each batch with the first examples that fit. None is divided."""
    order = iter(order)
    waiting = []
    lookahead = min(max(256, tokens // 8), 2**16)
    while waiting := waiting + list(itertools.islice(order, lookahead - len(waiting))):
        batch = []
        others = []
        room = tokens
        for index, length in zip(waiting, lengths[waiting].tolist(), strict=True):
            (batch if length <= room else others).append(index)
            room -= length if length <= room else 0
        waiting = others
        yield batch


def largest_batch(lengths: np.ndarray, steps: Iterable[Step], is_padded: bool) -> list[Example]:
    """Make up a micro-batch that has as many examples and tokens as any, and as long an example."""
    batches = itertools.islice(itertools.chain.from_iterable(steps), _MOST_BATCHES_SEEN)
    sizes = [(len(batch), lengths[batch].sum(), lengths[batch].max()) for batch in batches]
    count, tokens, longest = map(int, np.max(sizes, axis=0))
    other = longest - 1 if is_padded else min(longest, -(-(tokens - longest) // max(1, count - 1)))
    # The examples begin differently, so that they share no prefix.
    sizes = (longest, *[max(2, other)] * (count - 1))
    ids = [[(index // 7**n if n < 6 else n) % 7 for n in range(size)] for index, size in enumerate(sizes)]
    return [Example(each, each) for each in ids]


def batch_of(examples: Sequence[Example], is_padded: bool, device: torch.device) -> Batch:
    ids = [torch.tensor(example.ids) for example in examples]
    # Nothing predicts an example's first token.
    labels = [torch.tensor([IGNORED, *example.labels[1:]]) for example in examples]
    if is_padded:
        rows = {"input_ids": ids, "attention_mask": list(map(torch.ones_like, ids)), "labels": labels}
        batch = {
            name: pad_sequence(parts, True, IGNORED * (name == "labels")) for name, parts in rows.items()
        }
    else:
        rows = {"input_ids": ids, "position_ids": [torch.arange(len(each)) for each in ids], "labels": labels}
        batch = {name: torch.cat(parts)[None] for name, parts in rows.items()}
    batch = {name: tensor.to(device, non_blocking=True) for name, tensor in batch.items()}
    bounds = torch.tensor([0, *itertools.accumulate(map(len, ids))])  # on the host, where they are read
    return batch if is_padded else batch | {"cu_seq_lens_q": bounds}
