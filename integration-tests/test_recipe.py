"""The recipe's runs, on a small model that is made here."""

import json
import os
import re
import shutil
import signal
import socket
import time

import peft
import pytest
import torch
import transformers
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from devices import IS_SIMULATED, ON_GPU, module
from processes import Program
from recipe_models import PAIRS, byte_tokenizer, json_lines, save_model, start
from repository import ROOT

TORCHRUN = "-m", "torch.distributed.run", "--local-addr=127.0.0.1"
TWO_RANKS = *TORCHRUN, "--standalone", "--nproc-per-node=2"
needs_two_devices = pytest.mark.skipif(ON_GPU and module.device_count() == 1, reason="needs a second GPU")


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = save_model(tmp_path_factory.mktemp("model"))
    (folder / "pairs.jsonl").write_text(json_lines(*PAIRS))
    return folder


@pytest.fixture
def begin(model, tmp_path):
    def begin(name, *options, **environment):
        length = [] if any("--epochs" in option for option in options) else ["--steps=4"]
        common = f"--data={model / 'pairs.jsonl'}", "--lr=1e-2", *length
        return start(model, tmp_path / name, *common, *options, **environment)

    return begin


@pytest.fixture
def run(begin, tmp_path):
    def run(name, *options, **environment):
        result = begin(name, *options, **environment).finish()
        result.folder = tmp_path / name
        return result

    return run


def metrics(folder, name="loss"):
    steps = map(json.loads, (folder / "metrics.jsonl").read_text().splitlines())
    return [step[name] for step in steps if name in step]


def weights(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder).state_dict()


def results_in(folder):
    files = [file for file in folder.rglob("*") if file.is_file() and file.name != "gemm.csv"]
    return {file: file.read_bytes() for file in files if not re.search("unfinished|earlier-", str(file))}


def assert_follows(actual, expected, tolerance=1e-4):
    assert (actual.returncode, expected.returncode) == (0, 0), actual.stderr + expected.stderr
    for name in ("loss", "tokens", "lr", "held_out_loss"):
        assert metrics(actual.folder, name) == pytest.approx(metrics(expected.folder, name), abs=tolerance)


def assert_plain_message(result, message):
    assert result.returncode != 0
    assert message in result.stderr
    assert "Traceback" not in result.stderr


@pytest.mark.repeat(when=lambda: IS_SIMULATED)
@pytest.mark.any_device
def test_compiled_and_tuned_it_follows_stock_and_saves_a_plain_model(run):
    lean, stock = run("lean", "--compile", "--tune"), run("stock", "--stock")
    assert_follows(lean, stock)
    assert metrics(lean.folder)[3] < metrics(lean.folder)[0]
    assert re.search(r"without padding(.|\n)*2 of 2 blocks ran compiled", lean.stdout)
    assert re.search(r"GEMMs .*tuned \d+", lean.stdout) or "no kernels to tune on sim" in lean.stderr
    assert (lean.folder / "training.png").read_bytes().startswith(b"\x89PNG")
    torch.testing.assert_close(weights(lean.folder), weights(stock.folder), atol=2e-3, rtol=0)


@pytest.mark.any_device
def test_lora_with_accumulation_follows_one_large_stock_batch(run, model):
    lean = run("lean", "--lora", "--batch-size=1", "--accumulate=4")
    assert_follows(lean, run("stock", "--lora", "--batch-size=4", "--stock"))
    assert re.search("graphs +none", lean.stdout)  # the run is too short
    assert re.search("GEMMs .* 0 with a faster", lean.stdout) or IS_SIMULATED
    before, after = weights(model), weights(lean.folder)
    changed = {name for name in before if not torch.equal(before[name], after[name])}
    assert changed == {name for name in before if name.endswith("_proj.weight")}


def test_a_job_follows_a_plain_loop_with_transformers_schedule(run, model):
    job = run(
        "job", "--epochs=4", "--batch-size=8", "--warmup=0.25", "--schedule=cosine", "--weight-decay=0.5"
    )
    reference, tokenizer = transformers.AutoModelForCausalLM.from_pretrained(model), byte_tokenizer()
    tokenizer.pad_token = "<s>"
    batch = tokenizer(
        [row["prompt"] + row["completion"] + "</s>" for row in PAIRS], padding=True, return_tensors="pt"
    )
    labels = batch.input_ids.masked_fill(batch.attention_mask == 0, -100)
    for row, pair in zip(labels, PAIRS, strict=True):
        row[: len(pair["prompt"])] = -100
    optimizer, losses = torch.optim.AdamW(reference.parameters(), 1e-2, weight_decay=0.5), []
    schedule = transformers.get_cosine_schedule_with_warmup(optimizer, 1, 4)
    for _ in range(4):
        losses.append(reference(batch.input_ids, batch.attention_mask, labels=labels).loss)
        losses[-1].backward()
        torch.nn.utils.clip_grad_norm_(reference.parameters(), 1.0)
        for step in (optimizer.step, schedule.step, optimizer.zero_grad):
            step()
    assert metrics(job.folder) == pytest.approx([loss.item() for loss in losses], abs=1e-4)


def test_packing_a_held_out_set_and_adapters_alone(run, model):
    options = "--epochs=3", "--pack=90", "--max-length=90", "--holdout=2", "--eval-every=5", "--lora=2"
    options += "--lora-targets", "q_proj", "up_proj", "--lora-alpha=6", "--adapters-only"
    lean = run("lean", *options)
    assert_follows(lean, run("stock", *options, "--stock"))
    assert max(metrics(lean.folder, "tokens")) <= 90
    before, after = map(float, re.search(r"(\S+) before, and (\S+) after", lean.stdout).groups())
    logged = EventAccumulator(str(lean.folder / "tensorboard")).Reload().Scalars("held_out_loss")
    assert [event.step for event in logged[:2]] == [0, 5]
    assert (logged[0].value, logged[-1].value) == pytest.approx((before, after), abs=1e-4)
    assert after < before
    config = peft.AutoPeftModelForCausalLM.from_pretrained(lean.folder).peft_config["default"]
    assert (config.r, config.lora_alpha, config.target_modules) == (2, 6, {"q_proj", "up_proj"})


@pytest.mark.repeat
@pytest.mark.simulated
def test_two_ranks_take_a_device_each_and_follow_stock(run):
    lean = run("lean", "--device=sim", "--memory-budget=50%", "--holdout=1", launcher=TWO_RANKS)
    assert_follows(lean, run("stock", "--device=sim:1", "--holdout=1", "--accumulate=2", "--stock"))


@pytest.mark.repeat
def test_bf16_weights(run):
    lean = run("lean", "--lora", "--bf16-weights")
    assert_follows(lean, run("stock", "--lora", "--bf16-weights", "--stock"), 2e-2)
    assert {weight.dtype for weight in weights(lean.folder).values()} == {torch.bfloat16}


def test_a_model_with_a_state_gets_a_row_for_each_example(run, tmp_path):
    layers = {"layer_types": ["conv", "full_attention"], "num_key_value_heads": 2}
    hybrid = f"--model={save_model(tmp_path / 'hybrid', 'lfm2', **layers)}"
    lean = run("lean", hybrid)
    assert_follows(lean, run("stock", hybrid, "--stock"))
    assert "without padding" in lean.stdout
    assert "unpad_model" not in lean.stderr


JOB = "--epochs=2", "--batch-size=1", "--holdout=1", "--schedule=linear", "--lora", "--save-every=3"


@pytest.mark.repeat
@needs_two_devices
def test_a_run_stops_and_resumes_on_two_nodes_and_follows_stock(run, begin, tmp_path):
    stock = run("stock", *JOB[:-1], "--accumulate=2", "--stock")
    (tmp_path / "lean").mkdir()
    (tmp_path / "lean/stop").touch()
    assert_plain_message(lean := run("lean", *JOB, "--accumulate=2"), "Stopped after step 1")
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        node = *TORCHRUN, "--nnodes=2", "--master-addr=127.0.0.1", f"--master-port={free.getsockname()[1]}"
    devices = [{"CUDA_VISIBLE_DEVICES": rank} if torch.cuda.is_available() else {} for rank in range(2)]
    agents = [
        begin("lean", *JOB, "--resume", launcher=(*node, f"--node-rank={n}"), **devices[n]) for n in range(2)
    ]
    results = [agent.finish() for agent in agents]
    assert [(each.returncode, "whole model" in each.stderr) for each in results] == [(0, False)] * 2, results
    lean.returncode = 0
    assert_follows(lean, stock)  # each epoch's last step leaves a rank without a batch
    torch.testing.assert_close(weights(lean.folder), weights(stock.folder), atol=2e-3, rtol=0)


@pytest.mark.repeat
@needs_two_devices
@pytest.mark.parametrize("mode", ["fsdp2", "traced", "fsdp1"])
@pytest.mark.parametrize(
    "options", [("--lora", "--bf16-weights"), ("--lora",), ("--compile", "--memory-budget=9MiB")]
)
def test_each_mode_of_sharding_follows_stock(run, mode, options):
    if mode == "fsdp1" and "--bf16-weights" in options:
        pytest.skip("FSDP1 needs one dtype")
    common = "--holdout=1", *(option for option in options if "lora" in option or "bf16" in option)
    lean = run("lean", *common, *options, f"--shard={mode}", "--save-every=2", launcher=TWO_RANKS)
    assert_follows(
        lean,
        run("stock", *common, "--accumulate=2", "--stock"),
        2e-2 if "--bf16-weights" in options else 1e-4,
    )


@pytest.mark.parametrize("number", [signal.SIGTERM, pytest.param(signal.SIGINT, marks=pytest.mark.repeat)])
def test_a_signal_leaves_a_checkpoint_from_which_the_run_equals_an_unbroken_one(run, begin, tmp_path, number):
    options, log = (
        ("--lora", "--lora-dropout=0.3", "--pack", "--max-length=40"),
        tmp_path / "broken/metrics.jsonl",
    )
    running = begin("broken", *options, "--steps=100000", "--no-compile", "--no-tune")
    while running.process.is_alive() and not (log.exists() and log.read_text().count("\n") >= 2):
        time.sleep(0.01)
    os.kill(running.process.pid, number)
    assert_plain_message(stopped := running.finish(), "add --resume")
    assert stopped.returncode == 128 + number
    steps = f"--steps={len(metrics(log.parent)) + 3}"
    resumed, unbroken = run("broken", *options, steps, "--resume"), run("unbroken", *options, steps)
    assert_follows(resumed, unbroken, 1e-6)
    torch.testing.assert_close(weights(resumed.folder), weights(unbroken.folder))


def test_a_checkpoint_of_the_first_release_resumes_in_its_own_order(model, tmp_path):
    shutil.copytree(ROOT / "integration-tests/released/recipe", tmp_path, dirs_exist_ok=True)
    options = f"--data={model / 'pairs.jsonl'}", "--lora=1", "--batch-size=3", "--resume"
    start(model, tmp_path, *options, "--steps=7").output()  # at the checkpoint's rate
    assert metrics(tmp_path) == pytest.approx(metrics(tmp_path / "unbroken"), abs=1e-4)
    assert_plain_message(start(model, tmp_path, *options, "--steps=6").finish(), "checkpoint is of step 7")


def test_a_new_rate_takes_effect_and_a_diverged_run_replaces_nothing(run):
    good = run("a", "--save-every=1", "--steps=1")
    before = results_in(good.folder)
    diverged = run("a", "--resume", "--steps=2", "--lr=1e39")
    assert_plain_message(diverged, "is nan. The run stops")
    assert "--lr was 0.01, and is now 1e+39" in diverged.stderr
    assert_plain_message(run("a", "--lr=1e39"), "The run stops")
    assert results_in(good.folder) == before
    assert run("a", "--resume", "--steps=3").returncode == 0
    assert metrics(good.folder, "step") == [1, 2, 3]
    assert not (good.folder / "unfinished").exists()


@pytest.mark.repeat
def test_too_small_a_budget_names_one_in_which_the_run_fits(run):
    options = "--batch-size=8", "--qlora", "--no-chunk", "--holdout=1"
    assert_plain_message(refused := run("lean", *options, "--memory-budget=0.5MiB"), "is too small")
    assert not (refused.folder / "metrics.jsonl").exists()
    lean = run("lean", *options, "--memory-budget=" + re.search(r"run needs (\S+MiB)", refused.stderr)[1])
    assert_follows(lean, run("stock", *options, "--stock"))
    peak, limit = map(
        float, re.search(r"a peak of ([\d.]+) MiB, of a budget of ([\d.]+)", lean.stdout).groups()
    )
    assert 0.8 * limit < peak <= limit
    assert (lean.folder / "adapter_model.safetensors").exists()


def test_adapters_never_meet_a_model_that_they_were_not_made_for(run, tmp_path):
    tied = f"--model={save_model(tmp_path / 'tied', tie_word_embeddings=True)}"
    assert_plain_message(run("a", tied, "--lora", "--lora-targets=embed_tokens"), "Pass --adapters-only")
    merged = run("a", "--lora", "--lora-alpha=64", "--save-every=4")
    assert_plain_message(run("a", "--lora", "--resume"), "trained with --lora-alpha 64")
    assert "has moved to" in run("a", "--lora", "--lora-alpha=64", "--resume", "--adapters-only").stderr
    assert not (merged.folder / "model.safetensors").exists()
    assert_plain_message(run("b", f"--model={merged.folder}"), "--model holds adapters")


def test_a_preview_needs_no_weights(tmp_path):
    byte_tokenizer().save_pretrained(tmp_path)
    (tmp_path / "a.csv").write_text("q,a\n2+2,4\x1b")
    options = f"--data={tmp_path / 'a.csv'}", "--columns", "instruction=q", "output=a", "--preview"
    assert "[user]2+2</s>[assistant][[4\\x1b</s>]]" in start(tmp_path, tmp_path / "out", *options).output()
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--lr=-1", "--lr: must be a number from 0"),
        ("--warmup=nan", "--warmup: must be"),
        ("--pack=10", "--pack must be at least --max-length"),
        ("--model=nobody/nothing", "Could not load 'nobody/nothing'"),
        ("--lora --lora-targets q_proj qq", "no layer qq. It has down_proj"),
    ],
)
def test_bad_options(run, options, message):
    assert_plain_message(result := run("a", *options.split()), message)
    assert len(result.stderr.splitlines()) == 1 or not message.startswith("--")


SPENDING = """
import sys, argparse, pathlib, torch, leantrain_compile, leantrain_gemm
sys.path.insert(0, sys.argv[1])
from speedups import Speedups

leantrain_compile.compile_model = lambda *_, **__: print("compile", end=" ")
leantrain_gemm.tune_pending = lambda seconds: print(round(seconds), end=" ")
folder = pathlib.Path(sys.argv[2])
for steps in (10, 20, 40):
    options = argparse.Namespace(compile=None, tune=None, memory_budget="auto", output=folder)
    speedups = Speedups(torch.nn.Identity(), options)
    for step in range(5):
        speedups.before_a_step(steps - step)
        speedups.note(99 if step == 0 else 5)
    print("|", end=" ")
"""


def test_only_a_long_run_is_tuned_and_only_a_longer_one_compiled(tmp_path):
    spent = Program(SPENDING, ROOT / "integration-tests/finetune", tmp_path).output()
    assert spent == "| 8 8 | compile 18 18 | "


@pytest.mark.repeat
@pytest.mark.skipif(ON_GPU, reason="a GPU needs no C++ compiler")
def test_a_machine_without_a_compiler(run):
    assert_plain_message(run("a", "--compile", launcher=(), CXX="no-such-compiler"), "pass --no-compile")


def test_a_common_system_prompt_is_computed_once_in_each_batch(model, tmp_path):
    system = {"role": "system", "content": "Answer with one word, and never explain yourself."}
    chats = [
        {
            "messages": [
                system,
                {"role": "user", "content": f"{n} + 1?"},
                {"role": "assistant", "content": str(n + 1)},
            ]
        }
        for n in range(8)
    ]
    (data := tmp_path / "chats.jsonl").write_text(json_lines(*chats))
    result = start(model, tmp_path / "run", f"--data={data}", "--steps=3", "--batch-size=8").finish()
    real, computed = re.search(r"([\d,]+) real, ([\d,]+) computed", result.stdout).groups()
    assert 2 * int(computed.replace(",", "")) < int(real.replace(",", ""))
