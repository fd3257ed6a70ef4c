"""What programs call and what users stored with earlier releases keep working. released/ has its files."""

import copy
import inspect
import io
import json
import pickle
import pkgutil
import warnings

import pytest
import torch

import leantrain_gemm
from head_reference import gemm_flops
from leantrain_compile import compile_report, load_compile_cache, repad_model, uncompile_model, unpad_model
from leantrain_fsdp import load_checkpoint
from leantrain_gemm.__main__ import main
from leantrain_head import linear_cross_entropy, unchunk_head
from leantrain_sac import Plan, Policy, Rule, policy_report, remove_policy
from released_models import LanguageModel, batch, train_one_step
from repository import ROOT, run_python

FILES = ROOT / "integration-tests/released"
NAMES = json.loads((FILES / "names.json").read_text())


def stored(name):
    return torch.load(FILES / f"{name}.pt", weights_only=False)


def gradients(model):
    return torch.autograd.grad(model(*batch())[0], list(model.parameters()))


def is_stored(value):
    if inspect.isclass(value):
        return not issubclass(value, Warning)
    return value.__module__.endswith("_losses")


def test_the_source_of_every_public_name_can_be_read():
    for value in map(pkgutil.resolve_name, NAMES):
        if inspect.isclass(value) or inspect.isfunction(value):
            assert value.__name__ in inspect.getsource(value)


def test_every_name_stays_with_its_parameters_and_where_pickles_look_for_it():
    for name, released in NAMES.items():
        value = pkgutil.resolve_name(name)
        # Pickles hold instances of classes. Of functions, only a loss may be among a model's attributes.
        if "module" in released and is_stored(value):
            assert pickle.Unpickler(io.BytesIO()).find_class(released["module"], value.__name__) is value
        if "parameters" in released:
            now = [p.replace(annotation=p.empty) for p in inspect.signature(value).parameters.values()]
            described = {f"{p.kind.name} {p}".split(" at 0x")[0]: p for p in now}
            assert [text for text in described if text in released["parameters"]] == released["parameters"]
            added = [p for text, p in described.items() if text not in released["parameters"]]
            assert all(p.kind is p.KEYWORD_ONLY and p.default is not p.empty for p in added), name


@pytest.mark.version_sensitive
@pytest.mark.parametrize("name", ["head", "sac", "compile", "planned", "all"])
def test_a_pickled_model_trains_with_its_transforms_and_can_be_rid_of_them(name):
    if name in ("compile", "all") and torch.__version__ < "2.5":
        pytest.skip("torch 2.4 misreads the marks that a later Dynamo left on these parameters")
    model, reference = stored(name), stored("plain")
    for each in (model, copy.deepcopy(model)):
        torch.testing.assert_close(gradients(each), gradients(reference))
    assert (type(model(*batch())[1]) is not torch.Tensor) == (name in ("head", "planned", "all"))
    if name in ("sac", "planned", "all"):
        rows = policy_report(model, model.blocks, lambda: model(*batch())[0].backward()).blocks[0]
        assert ("aten.tanh", False) in [(row.op, row.saved) for row in rows]
    if name in ("compile", "all"):
        assert len(compile_report(model).compiled_blocks) == 3
    remove_policy(uncompile_model(unchunk_head(model)).blocks)
    assert [type(module) for module in model.modules()] == [type(module) for module in reference.modules()]


@pytest.mark.parametrize("first", [copy.deepcopy, unpad_model, lambda model: model])
def test_a_pickled_model_without_padding_still_skips_it_and_can_be_rid_of_that(first):
    def outputs(model):
        output = model.train()(**batch)
        return output.loss, torch.autograd.grad(output.loss, list(model.parameters()))

    model, reference, batch = first(stored("ca9562f/lean")), stored("ca9562f/plain"), stored("ca9562f/batch")
    for _ in range(2):
        torch.testing.assert_close(outputs(model), outputs(reference))
        assert gemm_flops(lambda: model.model(**batch)) < 0.8 * gemm_flops(lambda: reference.model(**batch))
    for each in (model, stored("ca9562f/lean")):
        remove_policy(unchunk_head(repad_model(each)).model.layers)
        assert [type(part) for part in each.modules()] == [type(part) for part in reference.modules()]
        torch.testing.assert_close(outputs(each), outputs(reference), rtol=0, atol=0)


def test_a_plan_of_version_2():
    found = Plan.load(FILES / "ca9562f/plan.json")
    assert json.loads((FILES / "ca9562f/plan.json").read_text())["version"] == 2
    assert any(entry.policy for entry in found.blocks)
    found.apply(stored("ca9562f/plain").model.layers)


def test_a_pickle_loads_before_any_package_is_imported():
    program = "import torch; print(torch.load('released/all.pt', weights_only=False)._chunking.chunk_bytes)"
    assert run_python(FILES.parent, "-c", program).split() == ["16384"]


def test_pickled_reports():
    results = stored("results")
    assert results["plan"] == Plan.load(FILES / "plan.json")
    assert results["loss"] is linear_cross_entropy
    assert results["verdict"].exact
    assert "aten.tanh" in str(results["policy report"])
    assert "3 of 3 blocks ran compiled" in str(results["compile report"])
    assert "1 x all_gather" in str(results["trace report"])
    assert isinstance(results["tuning report"], leantrain_gemm.TuningReport)
    assert "float32 nt 64x32x4 bias" in str(results["tuning report"])


def test_a_policy_loads_as_an_allowed_class():
    with torch.serialization.safe_globals([Policy, Rule]):
        assert torch.load(FILES / "policy.pt", weights_only=True) == Policy(must_save=["aten.mm"])


def test_a_plan():
    found, model = Plan.load(FILES / "plan.json"), stored("plain")
    assert [entry.policy for entry in found.blocks] == [Policy(), Policy(), None]
    assert (found.budget, found.measured_peak) == (73368, 68984)
    found.apply(model.blocks)
    assert list(policy_report(model, model.blocks, lambda: model(*batch())[0].backward()).blocks) == [0, 1]


def test_a_checkpoint_resumes():
    expected, resumed = (
        (m, torch.optim.AdamW(m.parameters(), 0.01)) for m in (stored("plain"), LanguageModel())
    )
    train_one_step(*expected)
    assert load_checkpoint(FILES / "checkpoint", *resumed) == {"step": 1}
    for run in (expected, resumed):
        train_one_step(*run)
    torch.testing.assert_close(resumed[0].state_dict(), expected[0].state_dict())


def test_tuning_results_open_whole(tmp_path):
    main(["merge", str(FILES / "gemm.csv"), "-o", str(tmp_path / "merged.csv")])
    assert (tmp_path / "merged.csv").read_text() == (FILES / "gemm.csv").read_text()


def test_a_compile_cache_loads_or_says_that_it_is_cold(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        loaded = load_compile_cache(FILES / "compile.cache", trust=True)
    assert loaded == (torch.__version__ == "2.13.0+cpu")
    assert any(tmp_path.iterdir()) if loaded else "the start is cold" in str(caught[-1].message)
