"""plan and limit_memory take tiles where the budget demands them, and only there."""

import dataclasses
import json

import pytest
import torch
import transformers

from leantrain_sac import (
    BudgetError,
    Plan,
    Policy,
    apply_policy,
    measure_peak,
    memory_report,
    plan,
    remove_policy,
)
from limited_runs import ids_of, llama, other_tensors, train

pytestmark = pytest.mark.filterwarnings("error::leantrain_sac.PolicyWarning")


def narrow_head():
    return llama(2, num_attention_heads=1)


def on_hidden_states(model, shape):
    """As with a chunked head, the loss takes little."""
    return model(ids_of(shape), logits_to_keep=8).logits.square().mean()


@pytest.mark.repeat
def test_the_smallest_plan_needs_no_more_than_tiles_by_hand_that_keep_attention():
    """Gemma's last block has a lower peak if it keeps that result than if it keeps nothing."""
    config = transformers.Gemma3TextConfig(
        vocab_size=64, hidden_size=32, intermediate_size=112, num_hidden_layers=2, num_attention_heads=4,
        num_key_value_heads=4, head_dim=8, use_cache=False,
    )  # fmt: skip
    model = transformers.Gemma3ForCausalLM(config).train()
    blocks = model.model.layers

    def step():
        model.zero_grad()
        model(torch.zeros(16, 128, dtype=torch.long), logits_to_keep=1).logits.sum().backward()

    with pytest.raises(BudgetError) as error:
        plan(model, blocks, step, 1000)
    peaks = []
    for last in (Policy(), Policy.save_attention()):
        apply_policy(blocks[:1], Policy(tiles=16))
        apply_policy(blocks[1:], dataclasses.replace(last, tiles=16))
        model.zero_grad()
        peaks.append(measure_peak(step))
    assert error.value.smallest <= 1.001 * peaks[1] < 0.98 * peaks[0]


@pytest.mark.parametrize("compiled", [False, True])
def test_a_plan_goes_far_below_the_floor(compiled, tmp_path):
    model, blocks = narrow_head()
    # Its rows meet, so groups of them cannot take the tiles' place.
    model.model.embed_tokens.register_forward_pre_hook(lambda _, args: args[0].roll(1, 0))
    runs = []

    def step():
        runs.append(None)
        on_hidden_states(model, (16, 64)).backward()

    def peak_and_gradients():
        model.zero_grad()
        return measure_peak(step), [parameter.grad for parameter in model.parameters()]

    expected = peak_and_gradients()[1]
    floor = (apply_policy(blocks, Policy()), peak_and_gradients())[1][0]
    for block in remove_policy(blocks) if compiled else ():
        block.compile(backend="aot_eager")
    model.zero_grad()
    with pytest.raises(BudgetError) as error:
        plan(model, blocks, step, 1000)
    assert error.value.smallest < (0.6 if compiled else 0.45) * floor
    runs.clear()
    found = plan(model, blocks, step, error.value.smallest)
    assert len(runs) <= 10
    assert "tiles=16" in str(found)
    found.save(path := tmp_path / "plan.json")
    assert json.loads(path.read_text())["version"] == 2
    Plan.load(path).apply(blocks)
    peak_and_gradients()
    peak, actual = peak_and_gradients()
    assert peak <= error.value.smallest
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-6)
    if not compiled:
        pytest.importorskip("matplotlib")
        assert "2 tiled" in found.draw().axes[0].get_title()
        model.zero_grad()
        assert not any(each.policy and each.policy.tiles for each in plan(model, blocks, step, floor).blocks)


SHAPES = [(4, 1024), (4, 900), (4, 900), (5, 760), (1, 100), (1, 1024), (1, 1024), (1, 1024), (4, 1024)]


def test_a_limit_tiles_the_long_batches_from_the_first_step():
    options = {"loss": on_hidden_states, "optimizer": torch.optim.SGD}
    floor = train(narrow_head, SHAPES, "floor", **options)
    outcome = train(narrow_head, SHAPES, budget := max(floor.peaks) * 6 // 10, **options)
    assert max(outcome.peaks) <= budget
    assert outcome.losses == pytest.approx(floor.losses, rel=1e-5)
    rows = memory_report(outcome.model).rows
    assert all(row.tiled == 2 for row in rows if row.shape == (4, 1024))
    assert any(row.tiled == 0 for row in rows if row.shape == (1, 1024))


def test_the_least_budget_of_a_limit_counts_tiles():
    options = {"loss": on_hidden_states, "optimizer": torch.optim.SGD}
    floor = train(narrow_head, SHAPES[:1], "floor", **options).peaks[0]
    with pytest.raises(BudgetError) as error:
        train(narrow_head, SHAPES[:1], floor // 10, **options)
    assert error.value.smallest - other_tensors() < 0.6 * floor
