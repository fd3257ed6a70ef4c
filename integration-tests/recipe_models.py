"""A tokenizer and a model for the recipe's tests, and a way to run the recipe."""

import itertools
import json

import tokenizers
import torch
import transformers

from processes import Program
from repository import ROOT

TEMPLATE = (
    "{% for m in messages %}[{{ m.role }}]{{ m.content }}</s>{% endfor %}"
    "{% if add_generation_prompt %}[assistant]{% endif %}"
)
PAIRS = [{"prompt": "count:" + " " * n, "completion": "123456789" * n} for n in range(1, 9)]


def byte_tokenizer(template=TEMPLATE, frame=None):
    """One token for each byte. `frame` is what the tokenizer puts around a text."""
    alphabet = ["</s>", *sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet()), "<s>"]
    core = tokenizers.Tokenizer(tokenizers.models.BPE({piece: i for i, piece in enumerate(alphabet)}, []))
    core.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = tokenizers.decoders.ByteLevel()
    if frame:
        specials = [("<s>", 257), ("</s>", 0)]
        core.post_processor = tokenizers.processors.TemplateProcessing(frame, special_tokens=specials)
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, bos_token="<s>", eos_token="</s>", chat_template=template
    )


def save_model(folder, kind="llama", **options):
    sizes = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2, "num_attention_heads": 4}
    config = transformers.AutoConfig.for_model(kind, vocab_size=258, **sizes | options)
    torch.manual_seed(0)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    byte_tokenizer().save_pretrained(folder)
    return folder


def json_lines(*rows):
    return "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)


def start(model, output, *options, **environment):
    quick_tuning = {"LEANTRAIN_GEMM_ROTATING_MIB": 0, "LEANTRAIN_GEMM_MAX_TUNING_ITERATIONS": 3}
    environment |= quick_tuning | {"HF_DATASETS_CACHE": model / "cache"}
    return Program(
        ROOT / "integration-tests/finetune", "--model", model, "--output", output, *options, **environment
    )


def marked(examples, tokenizer=None):
    """Each example's text, with «» around what is trained on."""
    decode = (tokenizer or byte_tokenizer()).decode

    def text(example):
        runs = itertools.groupby(zip(*example, strict=True), lambda pair: pair[1] != -100)
        return "".join(
            ("«{}»" if trained else "{}").format(decode([t for t, _ in run])) for trained, run in runs
        )

    return list(map(text, examples))
