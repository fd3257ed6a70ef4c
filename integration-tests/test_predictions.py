"""Predictions of steps that use several packages: `predict_peak`, `dry_run`, and the recipe's --dry-run."""

import re

import peft
import pytest
import torch
import transformers

from fsdp_models import FSDP2
from leantrain_compile import find_blocks
from leantrain_fsdp import dry_run, shard
from leantrain_head import chunk_head
from leantrain_sac import (
    BudgetError,
    Policy,
    apply_policy,
    limit_memory,
    measure_peak,
    memory_report,
    predict_peak,
)
from limited_runs import HERE, other_tensors
from recipe_models import start

SIZES = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 4}
SIZES |= {"num_key_value_heads": 2, "vocab_size": 6000, "use_cache": False}


def lean_model(config, device, policy):
    with torch.device(device):
        model = transformers.AutoModelForCausalLM.from_config(config)
        model = peft.get_peft_model(model, peft.LoraConfig(target_modules=["q_proj", "o_proj"]))
    apply_policy(find_blocks(model), policy)
    return chunk_head(model.train(), chunk_bytes=2**21)


def step_of(model, device, length=512):
    def step():
        model(input_ids=ids, attention_mask=torch.ones_like(ids), labels=ids).loss.backward()
        model.zero_grad()

    ids = torch.randint(6000, (1, length), device=device)
    return step


@pytest.mark.any_device
def test_a_mixture_with_adapters_and_a_chunked_head():
    config = transformers.MixtralConfig(**SIZES, num_local_experts=4)
    empty, real = (lean_model(config, device, Policy()).to(device) for device in ("meta", "cpu"))
    actual = measure_peak(step_of(real.to(HERE), HERE))
    assert predict_peak(empty, step_of(empty, "meta")) == pytest.approx(actual, rel=0.1)


@pytest.mark.repeat(when=lambda device, **_: device == "cpu")
@pytest.mark.parametrize("mode", [FSDP2])
@pytest.mark.parametrize(("device", "kind", "tiles"), [("meta", "mixtral", 0), ("cpu", "llama", 2)])
def test_a_dry_run_takes_the_same_models(device, kind, tiles, mode):
    def build():
        model = lean_model(config, device, Policy(tiles=tiles))
        return step_of(shard(model, find_blocks(model), mode=mode), device, 1024)

    config = transformers.AutoConfig.for_model(kind, **SIZES, num_local_experts=4)
    real = lean_model(config, "cpu", Policy(tiles=tiles))
    step_of(real, "cpu", 16)()
    weights = sum(each.nbytes for each in real.parameters())
    actual = measure_peak(step_of(real, "cpu", 1024))
    # A rank holds an eighth of the weights, the units that it has gathered, and their buffers.
    assert actual < dry_run(build, 8).peak_bytes < 1.1 * (actual + 1.75 * weights)


@pytest.mark.repeat
def test_the_recipe_predicts_from_a_config_what_fits(tmp_path):
    def run(rows, length):
        model = chunk_head(
            transformers.AutoModelForCausalLM.from_config(config), chunk_bytes=1 + budget // 16
        )
        weights = sum(each.nbytes for each in model.parameters())
        limit_memory(model, budget=other_tensors() - weights + budget)
        optimizer = torch.optim.AdamW(model.parameters(), fused=True)
        for _ in range(3):
            model(ids := torch.randint(6000, (rows, length)), labels=ids).loss.backward()
            optimizer.step()
            optimizer.zero_grad()
        return memory_report(model)

    config, budget = transformers.LlamaConfig(**SIZES), 18 * 2**20
    config.save_pretrained(tmp_path)
    options = "--dry-run", "--device=cpu", f"--memory-budget={budget}", "--max-length=64"
    result = start(tmp_path, tmp_path / "output", *options).finish()
    assert result.returncode == 0, result.stderr
    assert not (tmp_path / "output").exists()
    assert re.match(r"A prediction for cpu.*weights +3\.2 MiB.*optimizer +6\.4 MiB", result.stdout, re.S)
    longest = int(re.search(r"sequence that fits: ([\d,]+)", result.stdout)[1].replace(",", ""))
    rows = int(re.search(r"no recomputation: (\d+) x 64", result.stdout)[1])
    assert run(1, int(0.9 * longest)).peak <= budget
    with pytest.raises(BudgetError):
        run(1, int(1.3 * longest))
    assert any(row.plain == 2 for row in run(rows - 1, 64).rows)
    assert not any(row.plain == 2 for row in run(rows + 2, 64).rows)
