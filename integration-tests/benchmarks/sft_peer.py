"""Train the recipe's examples with TRL's SFTTrainer, and write the recipe's metrics."""

import argparse
import json
import sys
import time
from pathlib import Path

import datasets
import peft
import torch
import transformers
import trl

sys.path.append(str(Path(__file__).parents[1]))
from finetune import data

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SETTINGS = {
    "padded": {},
    "grouped by length": {"train_sampling_strategy": "group_by_length"},
    "padding_free": {"padding_free": True, "max_length": None},
    "packing": {"packing": True, "max_length": 1024, "per_device_train_batch_size": 1},
    "grouped by length, compiled": {"train_sampling_strategy": "group_by_length", "torch_compile": True},
}


class Metrics(transformers.TrainerCallback):
    def __init__(self, path: Path) -> None:
        self.path, self.start, self.seconds, self.tokens = path, 0.0, 0.0, 0

    def on_step_begin(self, *_: object, **__: object) -> None:
        self.start = time.perf_counter()

    def on_step_end(self, *_: object, **__: object) -> None:
        self.seconds = time.perf_counter() - self.start

    def on_log(self, *_: object, logs: dict[str, float], **__: object) -> None:
        if "loss" in logs:
            tokens, self.tokens = logs["num_tokens"] - self.tokens, logs["num_tokens"]
            with self.path.open("a") as file:
                print(json.dumps({"tokens": tokens, "tokens_per_second": tokens / self.seconds}), file=file)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("setting", choices=SETTINGS)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--steps", type=int, required=True)
    parser.add_argument("--output", type=Path, required=True)
    options = parser.parse_args()
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    rows = [
        {"input_ids": ids, "labels": labels}
        for ids, labels in data.load_examples(options.data, tokenizer, 384)
    ]
    # In the recipe's precision, and without the checkpointing that TRL has by default.
    common = {"bf16": False, "gradient_checkpointing": False, "per_device_train_batch_size": 8}
    common |= {"max_steps": options.steps, "learning_rate": 2e-4, "logging_steps": 1, "save_strategy": "no"}
    trainer = trl.SFTTrainer(
        transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32),
        trl.SFTConfig(options.output, report_to="none", **common | SETTINGS[options.setting]),
        train_dataset=datasets.Dataset.from_list(rows),
        processing_class=tokenizer,
        peft_config=peft.LoraConfig(r=8, lora_alpha=16, target_modules="all-linear"),
        callbacks=[Metrics(options.output / "metrics.jsonl")],
    )
    trainer.train()
    trainer.save_model()


if __name__ == "__main__":
    main()
