"""Fine-tune a causal language model, fast and within a memory budget.

python integration-tests/finetune --model NAME --data FILE --output DIR
torchrun --nproc-per-node 2 integration-tests/finetune ...

The packages are imported where they are used, so that --stock runs without them.
"""

import contextlib
import itertools
import math
import sys
import time
from collections.abc import Iterator, Sequence

import datasets
import torch
import torch.distributed as dist
import transformers
from torch.nn import Module

import data
import output
from accelerators import join_the_ranks
from checkpoints import Checkpoints, Interruption
from logs import Log
from memory import PeakMemory, too_little_memory
from models import load, prepare_model, save
from options import RANK, RANKS, Options, notify, parse_options
from prediction import predict
from speedups import Speedups, without_compiling
from summary import summarize

MicroBatches = Sequence[Sequence[data.Example]]  # of all ranks


def shares_of_the_loss(model: Module, batches: MicroBatches, options: Options) -> Iterator[torch.Tensor]:
    """Yield what each of this rank's micro-batches adds to the mean over the tokens of all."""
    # One denominator: a mean of means would favour the short micro-batches.
    targets = [sum(example.targets for example in batch) for batch in batches]
    for index in range(RANK, RANKS * math.ceil(len(batches) / RANKS), RANKS):
        # The ranks run in step, so one without a batch repeats another's, for nothing.
        weight = targets[index] / sum(targets) if index < len(batches) else 0
        batch = data.batch_of(batches[index % len(batches)], options.in_rows, options.device)
        with torch.autocast(options.device.type, torch.bfloat16, enabled=options.bf16):
            loss = model(**batch, use_cache=False).loss
        yield weight * loss


def backward(model: Module, batches: MicroBatches, options: Options) -> torch.Tensor:
    """Compute the gradients of a step, and return this rank's part of its loss."""
    shares = shares_of_the_loss(model, batches, options)
    loss = torch.zeros((), device=options.device)
    for later in reversed(range(math.ceil(len(batches) / RANKS))):
        with contextlib.ExitStack() as stack:
            if RANKS > 1:
                from leantrain_fsdp import no_sync

                stack.enter_context(no_sync(model, later > 0))
            (RANKS * (share := next(shares))).backward()  # gradients are averaged over the ranks
        loss += share.detach()
    return loss


def evaluate(model: Module, batches: MicroBatches, options: Options) -> float:
    with torch.no_grad(), without_compiling():
        loss = sum(shares_of_the_loss(model.eval(), batches, options))
    model.train()
    return finite(over_the_ranks(loss), "The loss of the new weights")


def update(model: Module, optimizer: torch.optim.Optimizer, loss: torch.Tensor) -> dict[str, float]:
    if RANKS > 1:
        from leantrain_fsdp import clip_grad_norm_

        norm = clip_grad_norm_(model, 1.0)
    else:
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    metrics = {"loss": finite(over_the_ranks(loss), "The loss"), "grad_norm": finite(norm, "The gradient")}
    optimizer.step()
    optimizer.zero_grad()
    return metrics


def over_the_ranks(loss: torch.Tensor) -> torch.Tensor:
    if RANKS > 1:
        dist.all_reduce(loss)
    return loss


def finite(value: torch.Tensor, name: str) -> float:
    if not math.isfinite(number := value.item()):
        sys.exit(f"\n{name} is {number}. The run stops, and replaces no model or checkpoint. Lower --lr.")
    return number


def train(
    model: Module, examples: data.Examples, held_out: MicroBatches, folders: output.Folders, options: Options
) -> Speedups:
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(trained, fused=True)
    checkpoints = Checkpoints(model, optimizer, examples, folders, options)
    interruption = Interruption(options)
    history, done, batches_read = checkpoints.load() if options.resume else ([], 0, 0)

    def remaining_steps(skipped: int = batches_read) -> Iterator[data.Step]:
        steps = data.plan_steps(examples.lengths, options, options.accumulate * RANKS, skipped)
        return steps if options.epochs else itertools.islice(steps, options.steps - done)

    last = done + sum(1 for _ in remaining_steps()) if options.epochs else options.steps
    warmup = math.ceil(options.warmup * last if options.warmup < 1 else options.warmup)
    kind = options.schedule.replace("constant", "constant_with_warmup")
    (schedule,) = transformers.get_scheduler(kind, optimizer, warmup, last).lr_lambdas

    speedups = Speedups(model, options)
    if options.rehearses(last - done):  # so that too little memory shows now, and not at step 2,000
        largest = data.largest_batch(examples.lengths, remaining_steps(), options.in_rows)
        count = min(options.accumulate, 2) * RANKS  # a second micro-batch meets the first one's gradients
        with interruption.saving_if_it_breaks_the_step(checkpoints, done, batches_read):
            backward(model, [largest] * count, options)
        optimizer.zero_grad()
    first = {"held_out_loss_before": evaluate(model, held_out, options)} if held_out and not done else {}
    log = Log(history, done, last, folders.own)

    for step, indices in enumerate(remaining_steps(), done + 1):
        batches = [[examples[index] for index in batch] for batch in indices]
        rate = options.lr * schedule(step - 1)
        optimizer.param_groups[0].update(lr=rate, weight_decay=options.weight_decay)
        speedups.before_a_step(last - step + 1)
        torch.manual_seed(options.seed + batches_read + len(batches) + RANK)  # the same after resuming
        start = time.perf_counter()
        with PeakMemory(options.device) as memory:
            with interruption.saving_if_it_breaks_the_step(checkpoints, step - 1, batches_read):
                loss = backward(model, batches, options)
            metrics = update(model, optimizer, loss)
        seconds = time.perf_counter() - start
        tokens = sum(len(e.ids) for batch in batches for e in batch)
        speedups.note(seconds)
        batches_read += len(batches)

        metrics |= {"tokens_per_second": round(tokens / seconds, 1), "peak_mib": memory.mib, "lr": rate}
        if held_out and (step == last or step % options.eval_every == 0):
            metrics["held_out_loss"] = evaluate(model, held_out, options)
        log.write({"step": step, "tokens": tokens, **metrics, **(first if step == 1 else {})})
        stops = interruption.on_any_rank()
        # No checkpoint may be older than the saved model.
        saves = stops or step % options.save_every == 0 or (step == last and options.keeps_checkpoints)
        if (saves or step == last) and "held_out_loss" not in metrics:
            evaluate(model, [batches[0][:1]], options)  # which stops the run if the last update has diverged
        if saves:
            checkpoints.save(step, batches_read)
        if stops:
            log.close()
            interruption.exit(step)
    log.close()
    return speedups


def main(options: Options) -> None:
    transformers.logging.disable_progress_bar()
    if RANK > 0 or not sys.stderr.isatty():
        datasets.disable_progress_bars()
    if options.dry_run:
        print(predict(options))
        return
    if RANK == 0:
        output.change_places(options.output)
    tokenizer = load(transformers.AutoTokenizer, options.model)
    reading = {name: getattr(options, name) for name in ("columns", "ignore", "split", "subset", "format")}
    examples = data.load_examples(options.data, tokenizer, options.max_length, **reading)
    if options.preview:
        print(examples.preview(tokenizer, options.preview))
        return
    notify(*examples.notes().splitlines())
    examples, held = examples.hold_out(options.holdout, options.seed)
    options.output.mkdir(parents=True, exist_ok=True)
    if RANKS > 1:
        join_the_ranks(options.device)

    with too_little_memory(options):
        model = prepare_model(options, int(examples.lengths.max()))
        folders = output.begin(options)
        speedups = train(model, examples, data.InBatches(held, options), folders, options)
    try:
        summarize(model, speedups, folders.own, options)
    finally:
        save(model, tokenizer, folders, options)


if __name__ == "__main__":
    try:
        main(parse_options())
    except (data.DataError, OSError) as error:
        sys.exit(str(error))
    except KeyboardInterrupt:
        print("\nStopped, without a new checkpoint.", file=sys.stderr)
        sys.exit(130)
