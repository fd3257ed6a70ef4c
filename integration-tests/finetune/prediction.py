"""Predict from a model's config what a run takes, and which batches fit its budget. No weight is loaded."""

import itertools
import math
import sys
from collections.abc import Callable

import psutil
import torch
import transformers
from torch.nn import Module

from models import blocks_of, empty_model, load
from options import Options

_USABLE = 0.9  # of a device, as limit_memory has it
_MARGIN = 1.02  # which limit_memory adds to its own predictions
_TILES = 16
_MOST_TOKENS = 2**23
_MOST_TRIALS = 8
_CLOSE_ENOUGH = 0.02


def predict(options: Options) -> str:
    config = load(transformers.AutoConfig, options.model)
    model = empty_model(config, options)
    budget = _budget_of(options)
    weights = sum(map(_bytes_of, itertools.chain(model.parameters(), model.buffers())))
    gradients = sum(parameter.nbytes for parameter in model.parameters() if parameter.requires_grad)
    lines = [
        f"A prediction for {options.device.type}, from the model's config alone. Nothing was measured.",
        f"{'budget':<14}{_size(budget):>12}",
        f"{'weights':<14}{_size(weights):>12}",
        f"{'gradients':<14}{_size(gradients):>12}",
        f"{'optimizer':<14}{_size(2 * gradients):>12}  (AdamW)",
    ]
    step = _Step(model, options, gradients)
    room = (budget - weights - 2 * gradients) / _MARGIN
    rows = 1 if options.pack else options.batch_size
    length = options.pack or options.max_length
    activations = step.peak(rows, length) - gradients
    lines.append(
        f"{'activations':<14}{_size(activations):>12}  ({rows} x {length:,} tokens, with nothing recomputed)"
    )
    if gradients >= room:
        return "\n".join([*lines, "No batch fits. Raise --memory-budget, or use --lora or --qlora."])

    batch = _largest(lambda count: step.peak(count, length), room, rows, _MOST_TOKENS // length)
    text = config.get_text_config()
    hidden = text.hidden_size * model.get_input_embeddings().weight.itemsize
    is_rotary = hasattr(text, "rope_parameters") or hasattr(text, "rope_theta")
    positions = getattr(text, "max_position_embeddings", None) or _MOST_TOKENS
    on_the_host = step.take_every_saving() * hidden
    guess = int((room - gradients) / (12 * hidden))
    longest = _largest(
        lambda count: step.peak(1, count), room, guess, _MOST_TOKENS if is_rotary else positions
    )
    remarks = [f"which offloads {_size(on_the_host * longest)} to the host"] * bool(on_the_host and longest)
    remarks += [f"though the model has only {positions:,} positions"] * (longest > positions)
    return "\n".join(
        [
            *lines,
            f"The longest sequence that fits: {', '.join([f'{longest:,} tokens', *remarks])}.",
            f"The largest batch that needs no recomputation: {batch:,} x {length:,} tokens.",
        ]
    )


class _Step:
    """Predicts the peak of a step above the weights and the optimizer's state."""

    def __init__(self, model: Module, options: Options, gradients: int) -> None:
        self._model = model
        self._options = options
        self._earlier = gradients if options.accumulate > 1 else 0
        self._peaks: dict[tuple[int, int], int] = {}

    def peak(self, rows: int, length: int) -> int:
        from leantrain_sac import predict_peak

        def step() -> None:
            with torch.autocast(self._options.device.type, torch.bfloat16, enabled=self._options.bf16):
                loss = self._model(input_ids=ids, labels=ids, use_cache=False).loss
            loss.backward()

        if (rows, length) not in self._peaks:
            ids = torch.empty(rows, length, dtype=torch.int64, device="meta")
            for parameter in self._model.parameters():
                parameter.grad = (
                    torch.empty_like(parameter) if self._earlier and parameter.requires_grad else None
                )
            self._peaks[rows, length] = self._earlier + predict_peak(self._model, step, self._options.device)
        return self._peaks[rows, length]

    def take_every_saving(self) -> int:
        """Do what limit_memory does for the longest batches. Return how many blocks offload their input."""
        from leantrain_sac import Policy, apply_policy

        blocks = blocks_of(self._model)
        offloads = self._options.device.type not in ("cpu", "mps")
        # Each run of blocks is one shorter than the one before, which gives all of them the same peak.
        longest = math.ceil((math.sqrt(8 * len(blocks) + 1) - 1) / 2)
        ends = {len(blocks), *itertools.accumulate(range(longest, 0, -1))}
        for count, block in enumerate(blocks, 1):
            apply_policy(
                block,
                Policy(tiles=_TILES, offload=offloads, recompute_output=not offloads and count not in ends),
            )
        self._peaks.clear()
        return offloads * len(blocks)


def _largest(peak_of: Callable[[int], int], room: float, guess: int, most: int) -> int:
    """Return the largest size that was found to fit, or 0. Each trial takes seconds, so there are few."""
    fits, too_large = 0, most + 1
    trials: list[tuple[int, int]] = []
    for _ in range(_MOST_TRIALS):
        size = min(max(guess, fits + 1), too_large - 1)
        trials.append((size, peak := peak_of(size)))
        fits, too_large = (size, too_large) if peak <= room else (fits, size)
        guess = _extrapolated(trials, (1 - _CLOSE_ENOUGH / 4) * room)
        if fits + 1 == too_large or (
            (1 - _CLOSE_ENOUGH) * room <= peak <= room and guess <= fits * (1 + _CLOSE_ENOUGH)
        ):
            break
        guess = guess if fits <= guess < too_large else min(4 * fits or too_large, (fits + too_large) // 2)
    return fits


def _extrapolated(trials: list[tuple[int, int]], peak: float) -> int:
    """Follow the power of the size through the last two trials, which suits a square of scores too."""
    size, found = trials[-1]
    power = 1.0
    if len(trials) > 1 and found != trials[-2][1]:
        power = math.log(found / trials[-2][1]) / math.log(size / trials[-2][0])
    return int(size * (peak / found) ** (1 / min(2, max(power, 0.25))))


def _budget_of(options: Options) -> int:
    budget = options.memory_budget
    if isinstance(budget, int):
        return budget
    if options.device.type == "cpu":
        free, total = psutil.virtual_memory().available, psutil.virtual_memory().total
    else:
        try:
            free, total = torch.get_device_module(options.device.type).mem_get_info(options.device)
        except (AssertionError, AttributeError, RuntimeError):
            sys.exit(f"The memory of {options.device} is unknown here. Pass --memory-budget, such as 22GiB.")
    return int(min(_USABLE * free, total * float(budget[:-1]) / 100 if budget.endswith("%") else total))


def _bytes_of(tensor: torch.Tensor) -> int:
    if hasattr(tensor, "bnb_quantized"):  # Each block of 4-bit numbers has a scale in fp32.
        return tensor.numel() // 2 + 4 * math.ceil(tensor.numel() / tensor.blocksize)
    return tensor.nbytes


def _size(size: float) -> str:
    return f"{size / 2**30:,.2f} GiB" if size >= 2**30 else f"{size / 2**20:,.1f} MiB"
