"""A step of TRL's SFT and DPO trainers, as they are and under chunk_trainer. Prints a Markdown table."""

import argparse
import copy
import tempfile

import datasets
import tokenizers
import torch
import transformers
import trl

from leantrain_head import chunk_trainer
from measure import Step, hardware, peak_mib, print_table, time_side_by_side

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
CLASSES, SEQUENCES = 49152, 4


def trainer_of(kind: str, width: int, length: int, lora: bool) -> transformers.Trainer:
    """A Llama of two layers. Each sequence is a quarter prompt, and a DPO pair counts as two."""
    torch.manual_seed(0)
    config = transformers.LlamaConfig(
        vocab_size=CLASSES, hidden_size=width, intermediate_size=3 * width, num_hidden_layers=2,
        num_attention_heads=width // 32, tie_word_embeddings=True,
    )  # fmt: skip
    model = transformers.LlamaForCausalLM(config)
    core = tokenizers.Tokenizer(tokenizers.models.WordLevel({f"w{i}": i for i in range(CLASSES)}, "w0"))
    core.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=core, eos_token="w2", pad_token="w1")

    def words(count: int) -> str:
        return "".join(f" w{word}" for word in torch.randint(3, CLASSES, (count,)).tolist()) + " "

    answers = ["completion"] if kind == "SFT" else ["chosen", "rejected"]
    rows = [
        {"prompt": words(length // 4), **{name: words(length * 3 // 4 - 1) for name in answers}}
        for _ in range(SEQUENCES // len(answers))
    ]
    others = {"ref_model": copy.deepcopy(model)} if kind == "DPO" else {}
    if lora:
        import peft

        others = {"peft_config": peft.LoraConfig(task_type="CAUSAL_LM")}
    args = getattr(trl, f"{kind}Config")(
        tempfile.mkdtemp(), per_device_train_batch_size=len(rows), report_to=[], max_length=length,
        bf16=DEVICE.type == "cuda", use_cpu=DEVICE.type == "cpu",
        max_steps=1, save_strategy="no", disable_tqdm=True,
    )  # fmt: skip
    data = datasets.Dataset.from_list(rows)
    return getattr(trl, f"{kind}Trainer")(
        model, args=args, train_dataset=data, processing_class=tokenizer, **others
    )


def step_of(trainer: transformers.Trainer) -> Step:
    trainer.remove_callback(transformers.PrinterCallback)
    trainer.train()  # which prepares the model
    batch = next(iter(trainer.get_train_dataloader()))

    def step() -> None:
        trainer.training_step(trainer.model_wrapped, dict(batch), None)
        trainer.model.zero_grad()

    return step


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--width", type=int, default=128)
    parser.add_argument("--length", type=int, default=256)
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    datasets.disable_progress_bars()
    print(f"{SEQUENCES} x {arguments.length} tokens, width {arguments.width}; {hardware(DEVICE)}.\n")
    rows = [("", "TRL, MiB", "`chunk_trainer`, MiB", "ratio", "TRL, ms", "`chunk_trainer`, ms", "ratio")]
    for kind, lora in (("SFT", False), ("SFT", True), ("DPO", False), ("DPO", True)):
        theirs, ours = (trainer_of(kind, arguments.width, arguments.length, lora) for _ in range(2))
        steps = {"theirs": step_of(theirs), "ours": step_of(chunk_trainer(ours))}
        slow, fast = time_side_by_side(steps, arguments.rounds, DEVICE).values()
        large, small = (peak_mib(step, DEVICE) for step in steps.values())
        memory = f"{large:,.0f}", f"{small:,.0f}", f"{small / large:.2f}"
        rows.append((kind + " with LoRA" * lora, *memory, slow, fast, f"{fast.median / slow.median:.2f}"))
    print_table(*rows)


if __name__ == "__main__":
    main()
