"""The examples of the docs run, and the links lead somewhere."""

import ast
import importlib
import inspect
import re

import pytest
import torch
import torch.nn.functional as F
import transformers

from leantrain_compile import compile_model
from processes import Program
from recipe_models import save_model, start
from repository import ROOT, SOURCES, modules_of
from small_llama import tokenizer_of

PAGES = [ROOT / "README.md", *ROOT.glob("docs/*.md"), *ROOT.glob("packages/*/README.md")]
ON_RANKS = ROOT / "docs/several-gpus.md"


def name_of(page):
    return page.relative_to(ROOT).as_posix()


def examples(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


def run_examples(page):
    namespace = {"__name__": "example"}
    for example in examples(page):
        exec(compile(example, name_of(page), "exec"), namespace)
    return namespace


def assert_prints_as_shown(page, printed):
    """Figures may differ, since the tests have smaller models than the pages."""

    def words(text):
        return " ".join(re.sub(r"[\d.,%]*\d%?|\b[KMG]i?B\b|\(estimated\)", " ", text).split())

    text = page.read_text()
    promises = re.findall(r"print\(.*\)  # (.*) \.\.\.", text)
    assert [each for each in promises if each not in printed] == []
    for shown in re.findall(r"^```\n\n```text\n(.*)", text, re.MULTILINE):
        assert words(shown.partition(":")[0])[:40] in words(printed)


@pytest.mark.parametrize("page", sorted(set(filter(examples, PAGES)) - {ON_RANKS}), ids=name_of)
def test_the_examples_run_and_print_what_they_say(page, monkeypatch, capsys, tmp_path, request):
    if not request.config.getoption("thorough"):  # inductor takes twice as long, and has tests of its own
        monkeypatch.setitem(compile_model.__kwdefaults__, "backend", "aot_eager")
    monkeypatch.chdir(tmp_path)
    config = transformers.LlamaConfig(
        vocab_size=1031, hidden_size=16, intermediate_size=24, num_hidden_layers=12, num_attention_heads=4
    )
    download = lambda *_, **__: transformers.LlamaForCausalLM(config).eval()  # noqa: E731
    monkeypatch.setattr(transformers.AutoModelForCausalLM, "from_pretrained", download)
    monkeypatch.setattr(transformers.AutoTokenizer, "from_pretrained", lambda *_, **__: tokenizer_of(1031))
    run_examples(page)
    assert_prints_as_shown(page, capsys.readouterr().out)


def test_the_example_for_several_ranks(tmp_path):
    script = f"import os\nos.chdir({str(tmp_path)!r})\n{examples(ON_RANKS)[0]}"
    torchrun = ["-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"]
    assert_prints_as_shown(ON_RANKS, Program(script, launcher=torchrun, CUDA_VISIBLE_DEVICES="").output())


def test_the_example_of_the_recipe(tmp_path):
    page = ROOT / "docs/recipe.md"
    options = re.search(r"python integration-tests/finetune (.*)", page.read_text())[1].split()
    printed = start(save_model(tmp_path / "model"), tmp_path / "output", *options).output()
    assert_prints_as_shown(page, printed)


@pytest.mark.parametrize("package", SOURCES)
def test_each_public_function_explains_its_arguments(package):
    module = importlib.import_module(package)
    for function in filter(inspect.isfunction, map(vars(module).get, module.__all__)):
        parameters = inspect.signature(function).parameters.values()
        names = [each.name for each in parameters if each.kind is not each.VAR_KEYWORD]
        assert [name for name in names if not re.search(rf"\b{name}\b", function.__doc__)] == [], function


def literal_pieces(node):
    parts = [each.value for each in ast.walk(node) if isinstance(each, ast.Constant)]
    return [each for each in parts if isinstance(each, str)]


def test_the_page_of_messages_quotes_the_source_and_has_every_warning():
    rows = re.findall(r"^\| (`.*?) \|", (ROOT / "docs/troubleshooting.md").read_text(), re.MULTILINE)
    quotes = [piece.strip() for row in rows for each in row.split("`")[1::2] for piece in each.split("…")]
    trees = [ast.parse(file.read_text()) for package in SOURCES for file in modules_of(package)]
    source = "\n".join(piece for tree in trees for piece in literal_pieces(tree))
    assert [quote for quote in quotes if " " in quote and quote not in source] == []
    phrases = [quote for quote in quotes if len(quote) > 8]
    for node in (node for tree in trees for node in ast.walk(tree)):
        if isinstance(node, ast.Call) and ast.unparse(node.func).endswith("warn") and node.args:
            message = "".join(literal_pieces(node.args[0]))
            assert len(message) < 40 or any(phrase in message for phrase in phrases), message


def test_dpo_and_grpo_equal_their_definitions_on_full_logits():
    page = {}
    exec(next(each for each in examples(ROOT / "docs/preferences.md") if "def dpo_loss" in each), page)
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
