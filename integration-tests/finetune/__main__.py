"""Fine-tune a causal language model, compiled and without full logits.

python integration-tests/finetune --model NAME --data FILE --output DIR
torchrun --nproc-per-node 2 integration-tests/finetune ...
"""

import argparse
import contextlib
import itertools
import json
import os
import sys
import tempfile
import time
from pathlib import Path

import torch
import torch.distributed as dist
import transformers
from tqdm import tqdm

from data import Batch, DataError, Example, batches, load_examples
from memory import PeakMemory

RANK, RANKS = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        "finetune",
        description=__doc__.splitlines()[0],
        formatter_class=argparse.ArgumentDefaultsHelpFormatter,
    )
    add = parser.add_argument
    add(
        "--model",
        default="HuggingFaceTB/SmolLM2-135M-Instruct",
        help="a name on the Hugging Face Hub, or a folder",
    )
    add("--data", type=Path, help="plain text or JSON Lines; without it, the Python language reference")
    add("--output", type=Path, default=Path("output"), help="where the model and metrics.jsonl go")
    add("--steps", type=positive, default=20, help="optimizer steps")
    add("--batch-size", type=positive, default=2, help="examples in a micro-batch")
    add("--accumulate", type=positive, default=1, help="micro-batches in a step")
    add("--max-length", type=positive, default=384, help="tokens in an example")
    add(
        "--lora",
        type=positive,
        nargs="?",
        const=8,
        metavar="RANK",
        help="train adapters, of rank 8 if not given",
    )
    add("--lr", type=float, help="the learning rate; without it 2e-5, or 2e-4 with --lora")
    add("--bf16", action="store_true", help="autocast to bfloat16; the weights stay fp32")
    add("--device", type=device_named, default=best_device(), help="such as cpu or cuda:1")
    add("--seed", type=int, default=0, help="of the data order and the adapters")
    add("--no-compile", action="store_true", help="for a machine without a C++ compiler")
    add("--stock", action="store_true", help="train the same batches without leantrain")
    add("--shard", choices=("fsdp2", "traced", "fsdp1"), default="fsdp2", help="the mode under torchrun")
    add("--save-every", type=positive, metavar="STEPS", help="keep a checkpoint in the output folder")
    add("--resume", action="store_true", help="go on from that checkpoint")
    arguments = parser.parse_args()
    if arguments.stock and (RANKS > 1 or arguments.save_every or arguments.resume):
        parser.error("--stock runs in one process, and without checkpoints")
    return arguments


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be at least 1, got {text}")
    return int(text)


def device_named(name: str) -> torch.device:
    try:
        return torch.empty(0, device=name).device
    except (RuntimeError, AssertionError) as error:
        raise argparse.ArgumentTypeError(
            f"{name} is not available here: {str(error).splitlines()[0]}"
        ) from None


def best_device() -> str:
    return f"cuda:{os.environ.get('LOCAL_RANK', 0)}" if torch.cuda.is_available() else "cpu"


def load(auto_class: type, name: str):
    try:
        return auto_class.from_pretrained(name)
    except (OSError, ValueError) as error:
        sys.exit(
            f"Could not load {name!r}. Check the name, and that you can reach the Hugging Face Hub. "
            "Without a network, pass --model a folder that save_pretrained wrote.\n"
            f"({str(error).splitlines()[0]})"
        )


def plain_model(arguments: argparse.Namespace) -> torch.nn.Module:
    model = load(transformers.AutoModelForCausalLM, arguments.model).to(torch.float32).train()
    torch.manual_seed(arguments.seed)
    if not arguments.lora:
        return model
    import peft

    config = peft.LoraConfig(r=arguments.lora, lora_alpha=2 * arguments.lora, target_modules="all-linear")
    return peft.get_peft_model(model, config)


def prepare_model(arguments: argparse.Namespace) -> torch.nn.Module:
    """The order matters: adapters, the chunked head, compilation, and then sharding."""
    model = plain_model(arguments).to(arguments.device)
    if arguments.stock:
        return model

    from leantrain_compile import MissingCompilerError, compile_model, find_blocks
    from leantrain_fsdp import shard
    from leantrain_head import chunk_head

    chunk_head(model)
    if not arguments.no_compile:
        try:
            # The random numbers of eager mode, so that a model with dropout follows --stock too.
            compile_model(model, options={"fallback_random": True}, whole_model=False if RANKS > 1 else None)
        except MissingCompilerError as error:
            sys.exit(f"{error}\nThis recipe also runs without one: pass --no-compile.")
    return shard(model, find_blocks(model), mode=arguments.shard) if RANKS > 1 else model


def train_step(
    model: torch.nn.Module,
    optimizer: torch.optim.Optimizer,
    all_batches: list[Batch],
    arguments: argparse.Namespace,
) -> float:
    """`all_batches` holds the micro-batches of every rank."""
    clip, no_sync = (
        lambda: torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0),
        lambda _: contextlib.nullcontext(),
    )
    if RANKS > 1:
        import leantrain_fsdp as fsdp

        clip, no_sync = lambda: fsdp.clip_grad_norm_(model, 1.0), lambda enabled: fsdp.no_sync(model, enabled)
    # One denominator for the whole step: a mean of means would favour the short micro-batches.
    targets = [int((batch["labels"][:, 1:] != -100).sum()) for batch in all_batches]
    device, loss = arguments.device, torch.zeros((), device=arguments.device)
    for index in range(RANK, len(all_batches), RANKS):
        batch = {name: tensor.to(device) for name, tensor in all_batches[index].items()}
        with no_sync(index + RANKS < len(all_batches)):
            with torch.autocast(device.type, torch.bfloat16, enabled=arguments.bf16):
                share = model(**batch, use_cache=False).loss * (targets[index] / sum(targets))
            (share * RANKS).backward()  # gradients are averaged over the ranks
        loss += share.detach()
    clip()
    optimizer.step()
    optimizer.zero_grad()
    if RANKS > 1:
        dist.all_reduce(loss)
    return loss.item()


def train(model: torch.nn.Module, examples: list[Example], arguments: argparse.Namespace) -> None:
    trainable = [parameter for parameter in model.parameters() if parameter.requires_grad]
    learning_rate = arguments.lr if arguments.lr is not None else 2e-4 if arguments.lora else 2e-5
    optimizer = torch.optim.AdamW(trainable, lr=learning_rate, fused=True)
    checkpoint, stream = (
        arguments.output / "checkpoint",
        batches(examples, arguments.batch_size, arguments.seed),
    )
    history, done, batches_read = resume(checkpoint, model, optimizer) if arguments.resume else ([], 0, 0)
    stream = itertools.islice(stream, batches_read, None)

    progress = tqdm(range(done + 1, arguments.steps + 1), unit="step", disable=RANK > 0)
    with Path(os.devnull if RANK > 0 else arguments.output / "metrics.jsonl").open("w", buffering=1) as log:
        log.writelines(history)
        for step in progress:
            all_batches = [next(stream) for _ in range(arguments.accumulate * RANKS)]
            batches_read += len(all_batches)
            tokens = sum(int(batch["attention_mask"].sum()) for batch in all_batches)
            torch.manual_seed(arguments.seed + batches_read + RANK)  # the same dropout after resuming
            start = time.perf_counter()
            with PeakMemory(arguments.device) as memory:
                loss = train_step(model, optimizer, all_batches, arguments)
            speed = tokens / (time.perf_counter() - start)
            metrics = {"loss": loss, "tokens_per_second": round(speed, 1), "peak_mib": memory.mib}
            log.write(json.dumps({"step": step, "tokens": tokens, **metrics}) + "\n")
            progress.set_postfix(metrics, refresh=False)
            if arguments.save_every and (step % arguments.save_every == 0 or step == arguments.steps):
                from leantrain_fsdp import save_checkpoint

                save_checkpoint(checkpoint, model, optimizer, {"step": step, "batches": batches_read})


def resume(
    checkpoint: Path, model: torch.nn.Module, optimizer: torch.optim.Optimizer
) -> tuple[list[str], int, int]:
    """The metrics up to the checkpoint, its step, and how many batches it has seen."""
    from leantrain_fsdp import load_checkpoint

    try:
        lines = checkpoint.with_name("metrics.jsonl").read_text().splitlines(keepends=True)
        position = load_checkpoint(checkpoint, model, optimizer)
    except (ValueError, OSError) as error:
        sys.exit(f"Cannot resume: {error}\nResuming needs the --output of a run with --save-every.")
    return lines[: position["step"]], position["step"], position["batches"]


def main() -> None:
    arguments = parse_arguments()
    transformers.logging.disable_progress_bar()
    tokenizer = load(transformers.AutoTokenizer, arguments.model)
    try:
        examples = load_examples(arguments.data, tokenizer, arguments.max_length)
        arguments.output.mkdir(parents=True, exist_ok=True)
    except (DataError, OSError) as error:
        sys.exit(str(error))
    if RANKS > 1:
        on_gpus = arguments.device.type == "cuda"
        torch.cuda.set_device(arguments.device if on_gpus else -1)
        dist.init_process_group("nccl" if on_gpus else "gloo")
    model = prepare_model(arguments)
    train(model, examples, arguments)

    if RANK == 0 and not (arguments.stock or arguments.no_compile):
        from leantrain_compile import compile_report

        print(compile_report(model))
    if RANKS > 1:
        from leantrain_fsdp import full_state_dict

        state = full_state_dict(model)
        dist.destroy_process_group()
        if RANK > 0:
            return
        (model := plain_model(arguments)).load_state_dict(state)
    save(model.merge_and_unload() if arguments.lora else model, tokenizer, arguments.output)
    print(f"Saved the model and metrics.jsonl to {arguments.output}")


def save(
    model: transformers.PreTrainedModel, tokenizer: transformers.PreTrainedTokenizerBase, folder: Path
) -> None:
    """Written aside and then moved, so that a failure leaves an earlier model in the folder whole."""
    with tempfile.TemporaryDirectory(dir=folder, prefix=".saving-") as staging:
        model.save_pretrained(staging)
        tokenizer.save_pretrained(staging)
        for file in Path(staging).iterdir():
            file.replace(folder / file.name)


if __name__ == "__main__":
    main()
