"""Fine-tune a causal language model, compiled and without full logits.

python integration-tests/finetune --model NAME --data FILE --output DIR
"""

import argparse
import json
import sys
import tempfile
import time
from pathlib import Path

import torch
import transformers
from tqdm import tqdm

from data import Batch, DataError, batches, load_examples
from memory import PeakMemory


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
    return parser.parse_args()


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
    return "cuda" if torch.cuda.is_available() else "cpu"


def load(auto_class: type, name: str):
    try:
        return auto_class.from_pretrained(name)
    except (OSError, ValueError) as error:
        sys.exit(
            f"Could not load {name!r}. Check the name, and that you can reach the Hugging Face Hub. "
            "Without a network, pass --model a folder that save_pretrained wrote.\n"
            f"({str(error).splitlines()[0]})"
        )


def prepare_model(arguments: argparse.Namespace) -> torch.nn.Module:
    """The order matters: adapters, then the chunked head, then compilation."""
    model = (
        load(transformers.AutoModelForCausalLM, arguments.model).to(arguments.device, torch.float32).train()
    )
    torch.manual_seed(arguments.seed)
    if arguments.lora:
        import peft

        model = peft.get_peft_model(
            model,
            peft.LoraConfig(r=arguments.lora, lora_alpha=2 * arguments.lora, target_modules="all-linear"),
        )
    if arguments.stock:
        return model

    from leantrain_compile import MissingCompilerError, compile_model
    from leantrain_head import chunk_head

    chunk_head(model)
    if not arguments.no_compile:
        try:
            # The random numbers of eager mode, so that a model with dropout follows --stock too.
            compile_model(model, options={"fallback_random": True})
        except MissingCompilerError as error:
            sys.exit(f"{error}\nThis recipe also runs without one: pass --no-compile.")
    return model


def train_step(
    model: torch.nn.Module, optimizer: torch.optim.Optimizer, micro_batches: list[Batch], bf16: bool
) -> float:
    # One denominator for the whole step: a mean of means would favour the short micro-batches.
    targets = [int((batch["labels"][:, 1:] != -100).sum()) for batch in micro_batches]
    loss = torch.zeros((), device=model.device)
    for batch, count in zip(micro_batches, targets, strict=True):
        with torch.autocast(model.device.type, torch.bfloat16, enabled=bf16):
            mean = model(
                **{name: tensor.to(model.device) for name, tensor in batch.items()}, use_cache=False
            ).loss
        share = mean * (count / sum(targets))
        share.backward()
        loss += share.detach()
    torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    optimizer.zero_grad()
    return loss.item()


def main() -> None:
    arguments = parse_arguments()
    transformers.logging.disable_progress_bar()
    tokenizer = load(transformers.AutoTokenizer, arguments.model)
    try:
        examples = load_examples(arguments.data, tokenizer, arguments.max_length)
        arguments.output.mkdir(parents=True, exist_ok=True)
    except (DataError, OSError) as error:
        sys.exit(str(error))
    model = prepare_model(arguments)
    trainable = [parameter for parameter in model.parameters() if parameter.requires_grad]
    learning_rate = arguments.lr if arguments.lr is not None else 2e-4 if arguments.lora else 2e-5
    optimizer = torch.optim.AdamW(trainable, lr=learning_rate, fused=True)
    stream = batches(examples, arguments.batch_size, arguments.seed)

    progress = tqdm(range(1, arguments.steps + 1), unit="step")
    with (arguments.output / "metrics.jsonl").open("w", buffering=1) as log:
        for step in progress:
            micro_batches = [next(stream) for _ in range(arguments.accumulate)]
            tokens = sum(int(batch["attention_mask"].sum()) for batch in micro_batches)
            start = time.perf_counter()
            with PeakMemory(arguments.device) as memory:
                loss = train_step(model, optimizer, micro_batches, arguments.bf16)
            speed = tokens / (time.perf_counter() - start)
            metrics = {"loss": loss, "tokens_per_second": round(speed, 1), "peak_mib": memory.mib}
            log.write(json.dumps({"step": step, "tokens": tokens, **metrics}) + "\n")
            progress.set_postfix(metrics, refresh=False)

    if not (arguments.stock or arguments.no_compile):
        from leantrain_compile import compile_report

        print(compile_report(model))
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
