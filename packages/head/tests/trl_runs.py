"""Small real trainers, and the comparison of a run under `chunk_trainer` with the unmodified one."""

import copy
import tempfile
import warnings

import pytest
import tokenizers
import torch
import transformers

from head_reference import Allocations
from leantrain_head import chunk_trainer
from tiny_models import CLASSES, tiny

CHUNK_BYTES = 16 * CLASSES * 4
QUIET = {"report_to": [], "disable_tqdm": True, "use_cpu": True, "save_strategy": "no", "logging_steps": 1}
# Adam would turn the rounding of a gradient near zero into a whole step.
SHORT = {
    "max_steps": 2,
    "per_device_train_batch_size": 4,
    "learning_rate": 0.05,
    "optim": "sgd",
    "bf16": False,
}
TIMES = ("runtime", "per_second", "time", "flos", "mfu")


def tokenizer():
    words = ["<pad>", "<start>", "<end>", *map(str, range(3, CLASSES))]
    core = tokenizers.Tokenizer(tokenizers.models.WordLevel({word: i for i, word in enumerate(words)}, "3"))
    core.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=core, eos_token="<end>", pad_token="<pad>")


def rows_for(kind):
    generator = torch.Generator().manual_seed(0)

    def words(count):
        return "".join(
            f" {word}" for word in torch.randint(3, CLASSES, (count,), generator=generator).tolist()
        )

    columns = {"SFT": ["completion"], "DPO": ["chosen", "rejected"], "KTO": ["completion"]}.get(kind, [])
    rows = [{"prompt": words(3 + i), **{name: words(30 - i) for name in columns}} for i in range(8)]
    return [row | {"label": i % 2 == 0} for i, row in enumerate(rows)] if kind == "KTO" else rows


def lengths_and_parity(completion_ids, **_):
    return [float(sum(ids) % 7) for ids in completion_ids]


def build(kind, model=None, *, lora=None, base=None, arguments=None, **options):
    """`kind` is "SFT", "DPO" and so on. `base` may subclass its trainer, and `options` go into its config."""
    trl, datasets = map(pytest.importorskip, ("trl", "datasets"))
    torch.manual_seed(0)
    model, arguments = copy.deepcopy(model) if model else tiny(), dict(arguments or {})
    if lora is not None:
        import peft

        arguments["peft_config"] = peft.LoraConfig(
            r=4, init_lora_weights=False, task_type="CAUSAL_LM", **lora
        )
    elif kind in ("DPO", "KTO"):
        arguments["ref_model"] = copy.deepcopy(model)
        arguments["ref_model"].get_input_embeddings().weight.data.add_(0.1)
    if kind in ("GRPO", "RLOO"):
        arguments["reward_funcs"] = lengths_and_parity
        options = {"num_generations": 2, "max_completion_length": 20, "beta": 0.0, **options}
    data = datasets.Dataset.from_list(rows_for(kind))
    args = getattr(trl, f"{kind}Config")(tempfile.mkdtemp(), **QUIET | SHORT | options)
    trainer = getattr(trl, f"{kind}Trainer")
    return (base(trainer) if base else trainer)(
        model, args=args, train_dataset=data, eval_dataset=data, processing_class=tokenizer(), **arguments
    )


def train(trainer):
    """Return the weights, all that was logged, and the most elements of any one tensor."""
    with Allocations() as allocations:
        trainer.train()
        trainer.evaluate()
    logs = [
        {name: value for name, value in log.items() if not any(word in name for word in TIMES)}
        for log in trainer.state.log_history
    ]
    return trainer.model.state_dict(), logs, max(allocations.sizes)


def assert_same_run(make, *, change=None, tolerance=2e-4, chunked=True):
    """`make` builds a trainer. `change` does more to the one that is chunked."""
    reference = make()
    before = copy.deepcopy(reference.model.state_dict())
    *expected, largest = train(reference)
    assert any(not before[name].equal(weight) for name, weight in expected[0].items())
    trainer = make()
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "chunk_head does nothing|The full logits|TRL takes the head")
        (change or (lambda each: chunk_trainer(each, chunk_bytes=CHUNK_BYTES)))(trainer)
        *actual, ours = train(trainer)
    torch.testing.assert_close(actual, expected, rtol=tolerance, atol=tolerance / 4)
    assert (ours < largest / 2) == chunked, (ours, largest)
    return trainer
