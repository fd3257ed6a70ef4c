"""Wrote the files of this folder, with the packages of commit ca9562f on torch 2.13 and transformers 5.27.

report.json is from that commit's `integration-tests/hardware host --device cpu`. Later code must read them as
they are, so never run this again over them.
"""

import copy
import sys
from pathlib import Path

import torch
import transformers

from leantrain_compile import unpad_model
from leantrain_head import chunk_head
from leantrain_sac import Policy, apply_policy, measure_peak, plan

if __name__ == "__main__":
    if Path("plain.pt").exists():
        sys.exit("Run this in an empty folder.")
    torch.manual_seed(0)
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 1, "vocab_size": 64}
    plain = transformers.LlamaForCausalLM(transformers.LlamaConfig(num_hidden_layers=2, **sizes))
    mask = (torch.arange(40) < torch.tensor([[40], [9], [20]])).long()
    ids = torch.randint(64, mask.shape)
    batch = {"input_ids": ids, "attention_mask": mask, "labels": ids.masked_fill(mask == 0, -100)}
    lean = chunk_head(unpad_model(copy.deepcopy(plain)))
    apply_policy(lean.model.layers, Policy.save_gemms())
    lean(**batch).loss.backward()
    lean.zero_grad()
    for name, value in {"plain": plain, "lean": lean, "batch": batch}.items():
        torch.save(value, f"{name}.pt")

    def step() -> None:
        plain(**batch, use_cache=False).loss.backward()

    plan(plain, plain.model.layers, step, measure_peak(step) * 9 // 10).save("plan.json")
