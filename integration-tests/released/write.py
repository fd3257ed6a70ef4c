"""Wrote the files of this folder, with the packages of commit 430ba42 on torch 2.13.

Later code must read them as they are, so never run this again over them.
"""

import importlib
import inspect
import json
import sys
from pathlib import Path

import torch

from leantrain_compile import compile_loss, compile_model, compile_report, save_compile_cache
from leantrain_fsdp import Collective, TraceReport, save_checkpoint
from leantrain_gemm import tuning, tuning_report
from leantrain_head import chunk_head, linear_cross_entropy, verify_head
from leantrain_sac import Plan, Policy, Rule, apply_policy, measure_peak, plan, policy_report
from released_models import LanguageModel, batch, train_one_step


def seeded() -> LanguageModel:
    torch.manual_seed(0)
    return LanguageModel()


def head(model):
    return chunk_head(model, chunk_bytes=2**14)


def sac(model):
    apply_policy(model.blocks, Policy(must_save=[Rule("aten.addmm", module="0")]))
    return model


def compiled(model):
    return compile_model(model, backend="aot_eager", whole_model=False, strict=True)


def write_models():
    models = {
        "plain": seeded(),
        "head": head(seeded()),
        "sac": sac(seeded()),
        "compile": compiled(seeded()),
        "planned": head(seeded()),
        "all": compiled(sac(head(seeded()))),
    }

    def step_of(name):
        return lambda: models[name](*batch())[0].backward()

    planned = models["planned"]
    found = plan(planned, planned.blocks, step_of("planned"), measure_peak(step_of("planned")) - 12_000)
    found.apply(planned.blocks)
    found.save("plan.json")
    for name, model in models.items():
        step_of(name)()  # a model is saved after it has trained
        model.zero_grad()
        torch.save(model, f"{name}.pt")
    return {
        "plan": Plan.load("plan.json"),
        "policy report": policy_report(models["sac"], models["sac"].blocks, step_of("sac")),
        "compile report": compile_report(models["all"]),
        "verdict": verify_head(seeded(), dict(zip(("ids", "labels"), batch(), strict=True))),
        "loss": linear_cross_entropy,
        "trace report": TraceReport(1, [], 0, 0, [Collective("all_gather", 64, "forward")]),
    }


def write_checkpoint():
    optimizer = torch.optim.AdamW((model := seeded()).parameters(), 0.01)
    train_one_step(model, optimizer)
    save_checkpoint("checkpoint", model, optimizer, {"step": 1})


def write_tuning_results():
    with tuning("gemm.csv"):
        seeded()(*batch())[0].backward()
    return {"tuning report": tuning_report()}


def write_compile_cache():
    compile_loss(torch.relu, dynamic=False)(torch.ones(8))
    save_compile_cache("compile.cache")


def write_names():
    """Each public name: where pickles look for it, and the signatures of it and its methods."""
    names = {}
    for package in (f"leantrain_{name}" for name in ("compile", "fsdp", "gemm", "head", "sac")):
        module = importlib.import_module(package)
        for name in module.__all__:
            value = getattr(module, name)
            members = vars(value) if inspect.isclass(value) else {}
            parts = {"": value} | {f".{key}": getattr(value, key) for key in members if key[0] != "_"}
            for suffix, part in parts.items():
                entry = names[f"{package}.{name}{suffix}"] = {}
                if not suffix and hasattr(part, "__qualname__"):
                    entry["module"] = part.__module__
                if callable(part) and not (inspect.isclass(part) and issubclass(part, Exception)):
                    bare = [
                        p.replace(annotation=p.empty) for p in inspect.signature(part).parameters.values()
                    ]
                    entry["parameters"] = [f"{p.kind.name} {p}".split(" at 0x")[0] for p in bare]
    lines = (f"{json.dumps(name)}: {json.dumps(entry)}" for name, entry in names.items())
    Path("names.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    if Path("names.json").exists():
        sys.exit("Run this in an empty folder.")
    torch.save(write_models() | write_tuning_results(), "results.pt")
    write_checkpoint()
    write_compile_cache()
    write_names()
