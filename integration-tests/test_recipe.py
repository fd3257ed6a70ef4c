"""The recipe, on a small model that is made here."""

import json
import os
import re
import signal
import time

import pytest
import tokenizers
import torch
import transformers

from finetune import data
from processes import Program
from repository import ROOT

TEMPLATE = (
    "{% for m in messages %}[{{ m.role }}]{{ m.content }}</s>{% endfor %}"
    "{% if add_generation_prompt %}[assistant]{% endif %}"
)
TORCHRUN = "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"
CHAT = [
    {"role": role, "content": content}
    for role, content in (("user", "hi"), ("assistant", "hello"), ("user", "2+2"), ("assistant", "4"))
]


@pytest.fixture(scope="module")
def tokenizer():
    """One token for each byte."""
    alphabet = ["</s>", *sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())]
    core = tokenizers.Tokenizer(tokenizers.models.BPE({piece: i for i, piece in enumerate(alphabet)}, []))
    core.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = tokenizers.decoders.ByteLevel()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, eos_token="</s>", chat_template=TEMPLATE
    )


@pytest.fixture(scope="module")
def model_folder(tokenizer, tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    config = transformers.LlamaConfig(
        vocab_size=257, hidden_size=16, intermediate_size=24, num_hidden_layers=2, num_attention_heads=4
    )
    torch.manual_seed(0)
    transformers.LlamaForCausalLM(config).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


def start(model, output, *options, **environment):
    options = "--steps=4", "--lr=1e-2", "--model", model, "--output", output, *options
    quick_tuning = {"LEANTRAIN_GEMM_ROTATING_MIB": 0, "LEANTRAIN_GEMM_MAX_TUNING_ITERATIONS": 3}
    return Program(ROOT / "integration-tests/finetune", *options, **quick_tuning, **environment)


def finetune(*arguments, **options):
    return start(*arguments, **options).finish()


def losses(result, output):
    assert result.returncode == 0, result.stderr
    return [json.loads(line)["loss"] for line in (output / "metrics.jsonl").read_text().splitlines()]


def weights(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder).state_dict()


@pytest.fixture
def padded_pairs(tmp_path):
    rows = [{"prompt": "count:" + " " * n, "completion": "123456789" * n} for n in range(1, 9)]
    (tmp_path / "pairs.jsonl").write_text("\n".join(map(json.dumps, rows)))
    return f"--data={tmp_path / 'pairs.jsonl'}"


def test_it_follows_stock_and_saves_a_plain_model(model_folder, padded_pairs, tmp_path):
    lean = finetune(model_folder, tmp_path / "lean", padded_pairs)
    stock = finetune(model_folder, tmp_path / "stock", padded_pairs, "--stock")
    actual, expected = losses(lean, tmp_path / "lean"), losses(stock, tmp_path / "stock")
    assert actual == pytest.approx(expected, abs=1e-4)
    assert actual[3] < actual[0]
    assert "2 of 2 blocks ran compiled, in 1 graph" in lean.stdout
    assert re.search(r"tokens/s(.|\n)*GEMMs +\d+ shapes.*tuned \d+", lean.stdout)
    assert (tmp_path / "lean/training.png").read_bytes().startswith(b"\x89PNG")
    torch.testing.assert_close(weights(tmp_path / "lean"), weights(tmp_path / "stock"), atol=2e-3, rtol=0)


def test_lora_with_accumulation_follows_one_large_stock_batch(model_folder, padded_pairs, tmp_path):
    common = padded_pairs, "--lora"
    lean = finetune(
        model_folder, tmp_path / "lean", *common, "--batch-size=1", "--accumulate=4", "--no-compile"
    )
    stock = finetune(model_folder, tmp_path / "stock", *common, "--batch-size=4", "--stock")
    assert losses(lean, tmp_path / "lean") == pytest.approx(losses(stock, tmp_path / "stock"), abs=1e-4)
    before, after = weights(model_folder), weights(tmp_path / "lean")
    changed = {name for name in before if not torch.equal(before[name], after[name])}
    assert changed == {name for name in before if name.endswith("_proj.weight")}


@pytest.mark.skipif(torch.cuda.device_count() == 1, reason="needs a second GPU")
def test_a_run_resumes_on_two_ranks_and_follows_stock(model_folder, padded_pairs, tmp_path):
    common, lean = (padded_pairs, "--no-compile", "--save-every=2"), tmp_path / "lean"
    stock = finetune(model_folder, tmp_path / "stock", padded_pairs, "--accumulate=4", "--stock")
    assert len(losses(finetune(model_folder, lean, *common, "--accumulate=4", "--steps=2"), lean)) == 2
    resumed = finetune(model_folder, lean, *common, "--accumulate=2", "--resume", launcher=TORCHRUN)
    assert losses(resumed, lean) == pytest.approx(losses(stock, tmp_path / "stock"), abs=1e-4)
    torch.testing.assert_close(weights(lean), weights(tmp_path / "stock"), atol=2e-3, rtol=0)


@pytest.mark.repeat
@pytest.mark.skipif(torch.cuda.device_count() == 1, reason="needs a second GPU")
def test_ranks_with_uneven_shards_reuse_one_plan(model_folder, padded_pairs, tmp_path):
    options = padded_pairs, "--no-compile", "--no-tune", "--steps=1", "--memory-budget=9MiB"
    (leftover := tmp_path / ".saving-killed").mkdir()
    runs = [finetune(model_folder, tmp_path, *options, launcher=TORCHRUN) for _ in range(2)]
    assert [(run.returncode, "Planning for" in run.stderr) for run in runs] == [(0, True), (0, False)]
    assert not leftover.exists()


def test_a_file_named_stop_ends_a_run_with_a_checkpoint(model_folder, padded_pairs, tmp_path):
    (tmp_path / "stop").touch()
    run = finetune(model_folder, tmp_path, padded_pairs, "--no-compile", "--no-tune", "--steps=5")
    assert_plain_message(run, "Stopped after step 1")
    assert (tmp_path / "checkpoint").is_dir()
    assert not (tmp_path / "stop").exists()


def test_a_budget_is_planned_for_once_and_ctrl_c_resumes(model_folder, padded_pairs, tmp_path):
    common = padded_pairs, "--batch-size=8", "--qlora", "--no-compile", "--no-chunk"
    refused = finetune(model_folder, lean := tmp_path / "lean", *common, "--memory-budget=0.5MiB")
    assert_plain_message(refused, "--memory-budget of 0.5 MiB is too small")
    budget = "--memory-budget=" + re.search(r"needs (\S+MiB)", refused.stderr)[1]

    run, metrics = start(model_folder, lean, *common, budget, "--steps=100000"), lean / "metrics.jsonl"
    while run.process.is_alive() and not (metrics.exists() and metrics.read_text().count("\n") >= 2):
        time.sleep(0.01)
    os.kill(run.process.pid, signal.SIGINT)
    assert_plain_message(run.finish(), "add --resume")
    done = len(metrics.read_text().splitlines())
    steps = f"--steps={done + 2}"
    tuned = (lean / "gemm.csv").read_text()

    resumed = finetune(model_folder, lean, *common, budget, steps, "--resume")
    stock = finetune(model_folder, tmp_path / "stock", *common, steps, "--stock")
    assert losses(resumed, lean) == pytest.approx(losses(stock, tmp_path / "stock"), abs=1e-4)
    assert re.search("parts of [12] of 2 blocks.*the plan was reused", resumed.stdout), resumed.stdout
    peak, limit = re.search(r"([\d.]+) MiB of tensors.* budget of ([\d.]+)", resumed.stdout).groups()
    assert 0.8 * float(limit) < float(peak) <= float(limit)
    assert (lean / "gemm.csv").read_text() == tuned
    assert (lean / "adapter_model.safetensors").exists()

    backwards = finetune(model_folder, lean, *common, f"--steps={done}", "--resume")
    assert_plain_message(backwards, f"the checkpoint is of step {done + 2}")
    assert len(metrics.read_text().splitlines()) == done + 2


def assert_plain_message(result, message):
    assert result.returncode != 0
    assert message in result.stderr
    assert "Traceback" not in result.stderr


def test_a_model_that_cannot_be_fetched(tmp_path):
    assert_plain_message(finetune("nobody/nothing", tmp_path), "Could not load 'nobody/nothing'")


@pytest.mark.skipif(torch.cuda.is_available(), reason="a GPU needs no C++ compiler")
def test_a_machine_without_a_compiler(model_folder, tmp_path):
    result = finetune(model_folder, tmp_path, launcher=(), CXX="no-such-compiler")
    assert_plain_message(result, "pass --no-compile")


@pytest.fixture
def load(tokenizer, tmp_path):
    def load(content, name="data.jsonl", max_length=100):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return data.load_examples(tmp_path / name, tokenizer, max_length)

    return load


@pytest.mark.parametrize(
    ("record", "trained"),
    [
        ({"text": "né\u2028e"}, "né\u2028e</s>"),
        ({"prompt": "2+2=", "completion": "4", "id": 7}, "4</s>"),
        ({"messages": CHAT}, "hello</s>4</s>"),
    ],
)
def test_prompts_are_masked(load, tokenizer, record, trained):
    (example,) = load(json.dumps(record, ensure_ascii=False))
    assert tokenizer.decode([label for label in example.labels if label != -100]) == trained


@pytest.mark.parametrize(
    ("template", "trained"),
    [
        (TEMPLATE + "{% if not add_generation_prompt %}</s>{% endif %}", "hello</s>4</s></s>"),
        (
            TEMPLATE.replace("{{ m.c", "{{ '()' if loop.last and m.role == 'assistant' }}{{ m.c"),
            "hello</s>()4</s>",
        ),
    ],
)
def test_templates_that_treat_the_last_turn_differently(load, tokenizer, monkeypatch, template, trained):
    monkeypatch.setattr(tokenizer, "chat_template", template)
    (example,) = load(json.dumps({"messages": CHAT}))
    assert tokenizer.decode([label for label in example.labels if label != -100]) == trained


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\r\n", "\r"])
@pytest.mark.parametrize(
    ("name", "text"), [("a.txt", "é\nb\n\nc d"), ("a.jsonl", '{"text": "é"}\n{"text": "b"}')]
)
def test_ordinary_variants_read_like_the_clean_file(load, name, text, newline, encoding):
    assert len(load(text, name)) == 2
    assert load(f"\n{text}\n\n".replace("\n", newline).encode(encoding), name) == load(text, name)


def test_long_text_goes_on_and_long_completions_are_cut(load, capsys):
    assert [len(example.ids) for example in load("x" * 24, "a.txt", 10)] == [10, 10, 5]
    assert len(load(json.dumps({"prompt": "p", "completion": "x" * 24}), max_length=10)) == 1
    assert "1 of 1 examples were cut" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (b'{"text": "open', "line 2: not JSON"),
        (b"[" * 100_000, "line 2: not JSON"),
        (b'{"txt": "a"}', "line 2: expected an object with"),
        (b'{"text": "\\ud800"}', "line 2: holds half of a surrogate pair"),
        (b'{"messages": [{"role": "user"}]}', "line 2: each message needs"),
        (b'{"messages": [{"role": "user", "content": "a"}]}', "line 2: no message with the role"),
        (b'{"text": "\xe9"}', "line 2: not UTF-8"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_bad_line_is_named(load, line, message):
    with pytest.raises(data.DataError, match=message):
        load(b'{"text": "fine"}\n' + line)


def test_an_empty_or_oversized_file(load, monkeypatch):
    with pytest.raises(data.DataError, match="nothing to train on"):
        load("")
    monkeypatch.setattr(data, "MAX_FILE_BYTES", 3)
    with pytest.raises(data.DataError, match="is over"):
        load("long")
