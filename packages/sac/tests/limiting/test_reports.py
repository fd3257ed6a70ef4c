"""The one-line call, and what reports and errors say."""

import peft
import pytest
import torch
import transformers

from leantrain_sac import BudgetError, PolicyWarning, limit_memory, memory_report, remove_policy
from limited_runs import (
    RAGGED,
    budget_between,
    ids_of,
    llama,
    lora,
    other_tensors,
    own_loss,
    own_model,
    train,
)


def test_the_blocks_are_found_and_the_model_undoes_it():
    model, blocks = llama()
    kinds = [type(module) for module in model.modules()]
    own_loss(limit_memory(model), (2, 9)).backward()
    assert [row.plain for row in memory_report(model).rows] == [len(blocks)]
    assert [type(module) for module in remove_policy(model).modules()] == kinds
    with pytest.raises(ValueError, match="no repeated blocks"):
        limit_memory(torch.nn.Linear(2, 2))
    with pytest.raises(TypeError, match="budget='20GiB'"):
        limit_memory(model, "20GiB")


@pytest.mark.repeat(when=lambda share, accumulate: (share, accumulate) not in [(0.6, 4), (50, 1)])
@pytest.mark.any_device
@pytest.mark.parametrize(("share", "accumulate"), [(0.3, 1), (0.6, 4), (50, 1), (50, 4)])
def test_the_peak_is_the_runs_and_plain_trainings_stands_beside_it(share, accumulate):
    shapes = [(2, length) for length in (80, 100, 120, 120, 60, 120, 120, 120)]
    plain = max(train(llama, shapes, accumulate=accumulate).peaks)
    budget, _ = budget_between(share, llama, shapes, accumulate=accumulate)
    others = other_tensors()
    outcome = train(llama, shapes, budget, accumulate=accumulate)
    report = memory_report(outcome.model)
    assert report.peak - others == pytest.approx(max(outcome.peaks), rel=0.03)
    assert report.plain_peak - others == pytest.approx(plain, rel=0.05)
    assert report.peak == sum(report.contents.values()) <= report.budget
    assert (0 < report.recomputed_share < 1) if share < 1 else report.recomputed_share == 0


def test_the_text_and_the_drawing(tmp_path):
    report = memory_report(train(llama, RAGGED[:4], 2**30).model)
    assert "2 x 20  1       4" in str(report)
    assert "recomputed 0% of" in str(report)
    pytest.importorskip("matplotlib")
    report.draw(tmp_path / "run.png")
    assert (tmp_path / "run.png").read_bytes().startswith(b"\x89PNG")


def test_images_are_shown_as_their_tokens():
    sizes = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 16}
    model = transformers.ViTModel(transformers.ViTConfig(image_size=32, patch_size=8, **sizes))
    limit_memory(model)(torch.randn(3, 3, 32, 32)).last_hidden_state.sum().backward()
    assert [row.shape for row in memory_report(model).rows] == [(3, 17)]


def test_a_model_that_is_compiled_whole_says_so_in_its_report():
    model = limit_memory(own_model()[0])
    with pytest.warns(PolicyWarning, match="whole model is compiled"):
        own_loss(torch.compile(model, backend="eager"), (2, 9)).backward()
    assert "whole model is compiled" in str(memory_report(model))


def test_errors_advise_only_what_is_not_in_use():
    def adapted():
        model, blocks = llama()
        return peft.get_peft_model(model, peft.LoraConfig(r=4, target_modules=["q_proj"])), blocks

    weights = sum(parameter.nbytes for parameter in adapted()[0].parameters())
    with pytest.raises(BudgetError, match="too small for any batch") as error:
        train(adapted, [(1, 2)], weights + 1000)
    assert not any(word in str(error.value) for word in ("LoRA", "less state"))
    del error
    with pytest.raises(BudgetError, match="smaller batch") as error:
        train(own_model, [(8, 200)], 2**20)
    assert not any(word in str(error.value) for word in ("accumulat", "chunk_head"))


def test_a_limit_comes_off_through_any_module_that_holds_its_blocks():
    wrapped = peft.get_peft_model(limit_memory(llama()[0]), peft.LoraConfig(target_modules=["q_proj"]))
    merged = limit_memory(lora()[0]).merge_and_unload()
    for model in (wrapped, merged, torch.nn.Sequential(limit_memory(llama()[0]))):
        with pytest.raises(ValueError, match="no memory limit"):
            memory_report(remove_policy(model))


def test_a_row_has_the_shape_of_the_tokens_and_not_of_their_mask():
    model = limit_memory(llama()[0])
    mask = torch.ones(2, 1, 9, 9, dtype=torch.bool).tril()
    model(ids_of((2, 9)), attention_mask=mask).logits.sum().backward()
    assert str(memory_report(model)).splitlines()[-1].startswith("2 x 9 ")
