"""Steps of TRL's DPO and GRPO trainers with LoRA, as they are and under `unpad_trainer`. Prints Markdown.

Every prompt is four times as long as its answers, and nothing is padded, so only shared prefixes are saved.
Stock runs at its fastest: without checkpointing, and in bf16 only on a GPU. No GEMM is tuned.
"""

import argparse
import copy
import statistics
import tempfile
import time

import datasets
import peft
import tokenizers
import torch
import transformers
import trl

from leantrain_compile import padding_report, unpad_model, unpad_trainer
from leantrain_head import chunk_trainer

ON_GPU = torch.cuda.is_available()
NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
SHAPES = {
    "135M": {"vocab_size": 49152, "hidden_size": 576, "intermediate_size": 1536, "num_hidden_layers": 30,
             "num_attention_heads": 9, "num_key_value_heads": 3, "tie_word_embeddings": True},
    "1B": {"vocab_size": 128256, "hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16,
           "num_attention_heads": 32, "num_key_value_heads": 8, "tie_word_embeddings": True},
    "toy": {"vocab_size": 256, "hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2,
            "num_attention_heads": 2},
}  # fmt: skip
SETUPS = {
    "stock TRL": lambda trainer: trainer,
    "`unpad_trainer`": unpad_trainer,
    "`unpad_trainer` and `chunk_trainer`": lambda trainer: chunk_trainer(unpad_trainer(trainer)),
}
ANSWERS = 8
MICRO_BATCHES = 2  # GRPO shuffles the answers to two prompts over these.


def now():
    if ON_GPU:
        torch.cuda.synchronize()
    return time.perf_counter()


def trainer_of(kind, model, options):
    torch.manual_seed(0)
    classes = model.config.vocab_size
    names = ["<unknown>", "<pad>", "<end>", *map(str, range(3, classes))]
    core = tokenizers.Tokenizer(
        tokenizers.models.WordLevel({name: i for i, name in enumerate(names)}, names[0])
    )
    core.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, eos_token="<end>", pad_token="<pad>"
    )

    def words(count):
        return "".join(f" {word}" for word in torch.randint(3, classes, (count,)).tolist()) + " "

    length = options.answer
    others = {"peft_config": peft.LoraConfig(r=16, target_modules="all-linear", task_type="CAUSAL_LM")}
    if kind == "DPO":
        rows = [
            {"prompt": words(4 * length), "chosen": words(length - 1), "rejected": words(length - 1)}
            for _ in range(options.pairs)
        ]
        settings = {"per_device_train_batch_size": options.pairs, "max_length": 5 * length}
    else:
        rows = [{"prompt": words(4 * length)} for _ in range(MICRO_BATCHES)]
        settings = {"per_device_train_batch_size": ANSWERS, "gradient_accumulation_steps": MICRO_BATCHES}
        settings |= {"num_generations": ANSWERS, "max_completion_length": length}
        settings |= {"generation_kwargs": {"min_new_tokens": length}}
        others["reward_funcs"] = parity
    args = getattr(trl, f"{kind}Config")(
        tempfile.mkdtemp(), **settings, gradient_checkpointing=False, bf16=ON_GPU, use_cpu=not ON_GPU,
        max_steps=1, report_to=[], save_strategy="no", disable_tqdm=True,
    )  # fmt: skip
    data = datasets.Dataset.from_list(rows)
    make = getattr(trl, f"{kind}Trainer")
    return make(copy.deepcopy(model), args=args, train_dataset=data, processing_class=tokenizer, **others)


def parity(completion_ids, **_):
    return [float(sum(ids) % 2) for ids in completion_ids]


def step_of(trainer):
    """Return what runs an optimizer step, and gives its seconds without generation and with it."""
    trainer.remove_callback(transformers.PrinterCallback)
    trainer.train()  # This prepares the model, and warms it up.
    batch = next(iter(trainer.get_train_dataloader()))
    generating = []
    if generate := getattr(trainer, "_generate", None):

        def timed(*arguments):
            start = now()
            results = generate(*arguments)
            generating.append(now() - start)
            return results

        trainer._generate = timed

    def step():
        generating.clear()
        start = now()
        for _ in range(trainer.args.gradient_accumulation_steps):
            trainer.training_step(trainer.model_wrapped, copy.copy(batch), None)
        trainer.optimizer.step()
        trainer.model.zero_grad()
        seconds = now() - start
        return seconds - sum(generating), seconds

    return step


def side_by_side(steps, rounds):
    times = {name: [] for name in steps}
    for index in range(rounds):
        for name in list(steps)[:: -1 if index % 2 else 1]:
            times[name].append(steps[name]())
    return times


def spread(values):
    values = list(values)
    return f"{statistics.median(values):.2f} ({min(values):.2f} to {max(values):.2f})"


def compare(kind, model, options):
    trainers = {name: change(trainer_of(kind, model, options)) for name, change in SETUPS.items()}
    times = side_by_side({name: step_of(trainer) for name, trainer in trainers.items()}, options.rounds)
    parts = ["step"] if kind == "DPO" else ["update", "whole step"]
    print(f"\n| {kind} | tokens computed |", *(f"{part}, s | {part}, speed-up |" for part in parts))
    print("| --- | --- |" + " --- | --- |" * len(parts))
    stock = times["stock TRL"]
    for name, trainer in trainers.items():
        report = None if name == "stock TRL" else padding_report(trainer.model)
        cells = [name, f"{report.computed / report.received if report else 1:.2f}"]
        for part in range(len(parts)):
            cells.append(spread(each[part] for each in times[name]))
            cells.append(spread(a[part] / b[part] for a, b in zip(stock, times[name], strict=True)))
        print("|", " | ".join(cells), "|", flush=True)


def with_nothing_to_share(model, options):
    """Time what looking for prefixes costs, on one model whose option changes between steps."""
    device = "cuda" if ON_GPU else "cpu"
    model = peft.get_peft_model(copy.deepcopy(model), peft.LoraConfig(r=16, target_modules="all-linear"))
    model = unpad_model(model.to(device).train())
    ids = torch.randint(model.config.vocab_size, (8, options.answer), device=device)
    mask = (
        torch.arange(options.answer, device=device)
        < torch.linspace(2, options.answer, 8, device=device)[:, None]
    )

    def step(shares):
        unpad_model(model, share_prefixes=shares)
        start = now()
        with torch.autocast(device, torch.bfloat16, enabled=ON_GPU):
            loss = model(ids, attention_mask=mask.long(), labels=ids.where(mask, -100)).loss
        loss.backward()
        return now() - start

    step(True)
    off, on = side_by_side(
        {False: lambda: step(False), True: lambda: step(True)}, 5 * options.rounds
    ).values()
    ratios = (a / b for a, b in zip(on, off, strict=True))
    print(
        f"\nWith nothing to share, a step takes {spread(ratios)} times as long as without `share_prefixes`."
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parts = ("DPO", "GRPO", "unshared")
    parser.add_argument("--only", nargs="+", choices=parts, default=parts)
    parser.add_argument("--shape", choices=SHAPES, help=f"use random weights of this size, and not {NAME}")
    parser.add_argument("--answer", type=int, default=64, help="the tokens of an answer")
    parser.add_argument("--pairs", type=int, default=4, help="in a step of DPO")
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    datasets.disable_progress_bars()
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    if options.shape:
        model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**SHAPES[options.shape]))
    else:
        model = transformers.AutoModelForCausalLM.from_pretrained(NAME, dtype="float32")
    for part in options.only:
        if part == "unshared":
            with_nothing_to_share(model, options)
        else:
            compare(part, model, options)


if __name__ == "__main__":
    main()
