"""The examples of the docs run, and the links lead somewhere."""

import re

import pytest
import torch
import torch.nn.functional as F
import transformers

from leantrain_compile import compile_model
from repository import ROOT
from small_llama import tokenizer_of

PAGES = [ROOT / "README.md", *ROOT.glob("docs/*.md"), *ROOT.glob("packages/*/README.md")]


def name_of(page):
    return page.relative_to(ROOT).as_posix()


def examples(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


def run_examples(page):
    namespace = {"__name__": "example"}
    for example in examples(page):
        exec(compile(example, name_of(page), "exec"), namespace)
    return namespace


@pytest.mark.parametrize("page", sorted(filter(examples, PAGES)), ids=name_of)
def test_the_examples_run_and_print_what_they_say(page, monkeypatch, capsys, tmp_path, request):
    if not request.config.getoption("thorough"):  # inductor takes twice as long, and has tests of its own
        monkeypatch.setitem(compile_model.__kwdefaults__, "backend", "aot_eager")
    monkeypatch.chdir(tmp_path)
    config = transformers.LlamaConfig(
        vocab_size=1031, hidden_size=16, intermediate_size=24, num_hidden_layers=30, num_attention_heads=4
    )
    download = lambda *_, **__: transformers.LlamaForCausalLM(config).eval()  # noqa: E731
    monkeypatch.setattr(transformers.AutoModelForCausalLM, "from_pretrained", download)
    monkeypatch.setattr(transformers.AutoTokenizer, "from_pretrained", lambda *_, **__: tokenizer_of(1031))
    run_examples(page)
    printed = capsys.readouterr().out
    for promised in re.findall(r"print\(.*\)  # (.*) \.\.\.", page.read_text()):
        assert promised in printed


def test_dpo_and_grpo_equal_their_definitions_on_full_logits():
    page = run_examples(ROOT / "docs/head-losses.md")
    hidden = torch.randn(4, 9, 8, dtype=torch.float64, requires_grad=True)
    weight = torch.randn(50, 8, dtype=torch.float64, requires_grad=True)
    target, rewards = torch.randint(50, (4, 9)), torch.randn(4)
    target[:, :3] = -100
    logprobs = -F.cross_entropy((hidden @ weight.T).mT, target, reduction="none")
    old, reference = (logprobs.detach() * (1 + 0.1 * torch.randn(4, 9)) for _ in range(2))

    margin = (logprobs[:2] - logprobs[2:] - reference[:2] + reference[2:]).sum(1)
    dpo = F.softplus(-0.1 * margin).mean()
    advantage, ratio = (
        (rewards[:, None] - rewards.mean()) / (rewards.std() + 1e-4),
        logprobs.exp() / old.exp(),
    )
    clipped = advantage * torch.where(advantage > 0, ratio.clamp(max=1.2), ratio.clamp(min=0.8))
    divergence = reference.exp() / logprobs.exp() - (reference - logprobs) - 1
    grpo = (0.04 * divergence - clipped)[:, 3:].mean()

    for actual, expected in (
        (page["dpo_loss"](hidden, weight, target, reference), dpo),
        (page["grpo_loss"](hidden, weight, target, old, reference, rewards), grpo),
    ):
        gradients = [
            torch.autograd.grad(loss, (hidden, weight), retain_graph=True) for loss in (actual, expected)
        ]
        torch.testing.assert_close((actual, gradients[0]), (expected, gradients[1]))


@pytest.mark.parametrize("page", sorted(PAGES), ids=name_of)
def test_the_links(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", text).replace(" ", "-").lower() for text in headings]
