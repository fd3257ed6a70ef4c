"""Fine-tune a causal language model, fast and within a memory budget.

python integration-tests/finetune --model NAME --data FILE --output DIR
torchrun --nproc-per-node 2 integration-tests/finetune ...

The packages are imported where they are used, so that --stock runs without them.
"""

import contextlib
import itertools
import json
import os
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist
import transformers
from tqdm import tqdm

from checkpoints import Checkpoints, Interruption
from data import IGNORED, Batch, DataError, Example, batches, largest_batch, load_examples
from memory import PeakMemory
from models import load, plain_model, save
from options import RANK, RANKS, Options, parse_options
from summary import summarize


def prepare_model(options: Options) -> torch.nn.Module:
    """The order matters: adapters, the chunked head, compilation, and then sharding. A plan comes last."""
    model = plain_model(options).to(options.device)
    if options.stock:
        return model

    import leantrain_gemm
    from leantrain_compile import MissingCompilerError, compile_model, find_blocks
    from leantrain_fsdp import shard
    from leantrain_head import chunk_head

    if not options.no_chunk:
        chunk_head(model)
    if not options.no_compile:
        try:
            compile_model(
                model,
                options={"fallback_random": True},  # eager mode's dropout, so that a run follows --stock
                whole_model=False if RANKS > 1 or options.memory_budget else None,
            )
        except MissingCompilerError as error:
            sys.exit(f"{error}\nThis recipe also runs without one: pass --no-compile.")
    if not options.no_tune:
        leantrain_gemm.settings.tune = False  # `train` tunes between steps, when the activations are free
        leantrain_gemm.settings.withdraw = True
        try:
            leantrain_gemm.enable(options.output / "gemm.csv")
        except ValueError as error:
            sys.exit(str(error))
    return shard(model, find_blocks(model), mode=options.shard) if RANKS > 1 else model


def backward(model: torch.nn.Module, all_batches: list[Batch], options: Options) -> torch.Tensor:
    """`all_batches` holds the micro-batches of every rank. Returns this rank's share of the loss."""
    # One denominator for the whole step: a mean of means would favour the short micro-batches.
    targets = [int((batch["labels"][:, 1:] != IGNORED).sum()) for batch in all_batches]
    loss = torch.zeros((), device=options.device)
    for index in range(RANK, len(all_batches), RANKS):
        batch = {name: tensor.to(options.device) for name, tensor in all_batches[index].items()}
        with contextlib.ExitStack() as stack:
            if RANKS > 1:
                from leantrain_fsdp import no_sync

                stack.enter_context(no_sync(model, index + RANKS < len(all_batches)))
            with torch.autocast(options.device.type, torch.bfloat16, enabled=options.bf16):
                share = model(**batch, use_cache=False).loss * (targets[index] / sum(targets))
            (share * RANKS).backward()  # gradients are averaged over the ranks
        loss += share.detach()
    return loss


def update(model: torch.nn.Module, optimizer: torch.optim.Optimizer, loss: torch.Tensor) -> float:
    if RANKS > 1:
        from leantrain_fsdp import clip_grad_norm_

        clip_grad_norm_(model, 1.0)
        dist.all_reduce(loss)
    else:
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    optimizer.zero_grad()
    return loss.item()


def train(model: torch.nn.Module, examples: list[Example], options: Options) -> None:
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(trained, lr=options.lr, fused=True)
    checkpoints, interruption = (
        Checkpoints(model, optimizer, options),
        None if options.stock else Interruption(options.output / "stop"),
    )
    history, done, batches_read = checkpoints.load() if options.resume else checkpoints.start_anew()
    stream = itertools.islice(batches(examples, options.batch_size, options.seed), batches_read, None)

    remaining = range(done + 1, options.steps + 1)
    progress = tqdm(remaining, total=options.steps, initial=done, unit="step", disable=RANK > 0)
    with Path(os.devnull if RANK > 0 else options.output / "metrics.jsonl").open("w", buffering=1) as log:
        log.writelines(history)
        for step in progress:
            all_batches = [next(stream) for _ in range(options.accumulate * RANKS)]
            tokens = sum(int(batch["attention_mask"].sum()) for batch in all_batches)
            torch.manual_seed(
                options.seed + batches_read + len(all_batches) + RANK
            )  # the same after resuming
            start = time.perf_counter()
            with PeakMemory(options.device) as memory:
                try:
                    share = backward(model, all_batches, options)
                except Exception:
                    if RANKS > 1 or not (interruption and interruption.seen):
                        raise
                    optimizer.zero_grad()  # Ctrl-C also ends the C++ compiler, and with it this step
                    stop(checkpoints, step - 1, batches_read, progress)
                loss = update(model, optimizer, share)
            batches_read += len(all_batches)
            speed = tokens / (time.perf_counter() - start)
            metrics = {"loss": loss, "tokens_per_second": round(speed, 1), "peak_mib": memory.mib}
            log.write(json.dumps({"step": step, "tokens": tokens, **metrics}) + "\n")
            progress.set_postfix(metrics, refresh=False)
            if interruption and interruption.on_any_rank(options.device):
                stop(checkpoints, step, batches_read, progress)
            if not options.no_tune and step < options.steps:
                from leantrain_gemm import tune_pending

                tune_pending(seconds=60)  # the other ranks wait in their next collective
            if options.save_every and step % options.save_every == 0 and step < options.steps:
                checkpoints.save(step, batches_read)
    if options.save_every or options.resume:  # so that no checkpoint is older than the saved model
        checkpoints.save(options.steps, batches_read)


def stop(checkpoints: Checkpoints, step: int, batches_read: int, progress: tqdm) -> None:
    progress.n = step
    progress.close()
    checkpoints.save(step, batches_read)
    if RANK == 0:
        print(f"Stopped after step {step}. To go on, add --resume to the same command.", file=sys.stderr)
    sys.exit(130)


def main() -> None:
    options = parse_options()
    transformers.logging.disable_progress_bar()
    tokenizer = load(transformers.AutoTokenizer, options.model)
    try:
        examples = load_examples(options.data, tokenizer, options.max_length)
        options.output.mkdir(parents=True, exist_ok=True)
    except (DataError, OSError) as error:
        sys.exit(str(error))
    if RANKS > 1:
        on_gpus = options.device.type == "cuda"
        torch.cuda.set_device(options.device if on_gpus else -1)
        dist.init_process_group("nccl" if on_gpus else "gloo")

    model, fit = prepare_model(options), None
    if options.memory_budget:
        from budget import fit_budget

        # A second micro-batch meets the gradients of the first.
        largest = [largest_batch(examples, options.batch_size)] * (min(options.accumulate, 2) * RANKS)
        length = largest[0]["input_ids"].shape[1]
        fit = fit_budget(model, lambda: backward(model, largest, options), length, options)
    train(model, examples, options)

    if RANK == 0:
        summarize(model, fit, options)
    if RANKS > 1:
        from leantrain_fsdp import full_state_dict

        state = full_state_dict(model)
        dist.destroy_process_group()
        if RANK > 0:
            return
        (model := plain_model(options)).load_state_dict(state)
    save(model, tokenizer, options)
    print(f"Saved the {'adapters' if options.qlora else 'model'} and metrics.jsonl to {options.output}")


if __name__ == "__main__":
    try:
        main()
    except KeyboardInterrupt:
        print("\nStopped, without a new checkpoint.", file=sys.stderr)
        sys.exit(130)
