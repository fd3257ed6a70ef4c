"""Plans are held to the peak that an independent measurement finds."""

import copy
import random

import pytest
import torch
import torch.utils.checkpoint
import transformers
from torch import nn

from leantrain_sac import BudgetError, Policy, PolicyWarning, apply_policy, measure_peak, plan, remove_policy
from leantrain_sac._blocks.block import attachment_of
from leantrain_sac._eager.call_log import CallLog
from limited_runs import mixture, own_loss
from sac_models import Lambda, Residual, Router, backward_ops, outcome, stack, step_of


def peak_of(model, step):
    """From the profiler's own running total, which `measure_peak` does not read."""
    model.zero_grad()
    with torch.profiler.profile(profile_memory=True) as profile:
        step()
    events = profile.profiler.kineto_results.events()
    changes = sorted((event.start_ns(), event.nbytes()) for event in events if event.name() == "[memory]")
    return int(torch.tensor([size for _, size in changes]).cumsum(0).max())


@pytest.mark.version_sensitive
def test_measure_peak():
    def step():
        first = torch.ones(1000)
        del first
        return torch.ones(300), torch.ones(400), torch.ones(500)

    assert measure_peak(step, "cpu") == 4800


def deep():
    return stack(8, 32, dropout=0.1)


def shared():
    return nn.Sequential(*[Residual(32), Residual(32)] * 4)


def mixed():
    return nn.Sequential(*(kind(32) for kind in [Residual, Router] * 3))


@pytest.mark.parametrize("make", [pytest.param(deep, marks=pytest.mark.version_sensitive), shared, mixed])
def test_a_sweep_of_budgets(make):
    model, x = make(), torch.randn(1024, 32)
    step, expected = step_of(model, x), outcome(copy.deepcopy(model), x)
    plain, added = peak_of(model, step), []
    floor = peak_of(apply_policy(model, Policy()), step)
    for share in (0, 0.2, 0.5, 0.8, 1.01):
        budget = int(floor + share * (plain - floor))
        found = plan(model, model, step, budget)
        found.apply(model)
        assert found.measured_peak <= budget
        assert peak_of(model, step) <= budget
        assert found.predicted_peak == pytest.approx(found.measured_peak, rel=0.05)
        torch.testing.assert_close(outcome(model, x), expected, rtol=0, atol=0)
        added.append(sum(backward_ops(model, x).values()))
    assert added[0] > added[2] > added[4]
    assert all(block.policy is None for block in found.blocks)


def test_runs_of_blocks_go_below_whole_block_checkpointing():
    model, x = (
        nn.Sequential(*(Lambda(lambda x, weight: x + (x @ weight).tanh()) for _ in range(25))),
        torch.randn(2048, 16),
    )
    step, expected = step_of(model, x), outcome(copy.deepcopy(model), x)
    budget = int(0.6 * peak_of(apply_policy(model, Policy()), step))
    found = plan(model, model, step, budget)
    assert any(block.policy is not None and block.policy.recompute_output for block in found.blocks)
    kept = [block.kept_bytes for block in found.blocks]
    assert min(kept) == 0 < max(kept)  # blocks inside a run keep nothing, and none less
    assert peak_of(found.apply(model), step) <= budget
    assert found.predicted_peak == pytest.approx(found.measured_peak, rel=0.05)
    torch.testing.assert_close(outcome(model, x), expected, rtol=0, atol=0)


def test_an_impossible_budget_names_the_smallest_and_what_fills_it():
    model, x = deep(), torch.randn(8, 64, 32)
    with pytest.raises(
        BudgetError, match=r"too small.*smallest that fits.*kept by blocks.*gradients"
    ) as error:
        plan(model, model, step_of(model, x), "10 KiB")
    assert type(model[0]) is Residual
    found = plan(model, model, step_of(model, x), error.value.smallest)
    assert peak_of(found.apply(model), step_of(model, x)) <= error.value.smallest


def test_gradients_that_exist_need_no_budget():
    model, x = stack(6, 128), torch.randn(32, 128)
    step = step_of(model, x)
    with pytest.raises(BudgetError):
        plan(model, model, step, "1MiB")
    step()
    before = copy.deepcopy([parameter.grad for parameter in model.parameters()])
    found = plan(model, model, step, "1MiB")
    torch.testing.assert_close([parameter.grad for parameter in model.parameters()], before, rtol=0, atol=0)
    found.apply(model)
    assert measure_peak(step, "cpu") <= 2**20


def test_planning_never_runs_the_unplanned_step_and_runs_at_most_six():
    model, x, peaks = deep(), torch.randn(1024, 32), []
    plain = peak_of(model, step_of(model, x))

    def step():
        peaks.append([block._attachment is None for block in model])
        step_of(model, x)()

    plan(model, model, step, plain // 3)
    assert len(peaks) <= 6
    assert max(map(sum, peaks)) <= 2


def test_planning_leaves_everything_as_it_was():
    model = nn.Sequential(*(nn.Sequential(Residual(dropout=0.2), nn.BatchNorm1d(16)) for _ in range(3)))
    step_of(model, torch.randn(64, 16))()
    apply_policy(model[0:1], Policy.save_gemms())

    def state():
        gradients = [parameter.grad.clone() for parameter in model.parameters()]
        return copy.deepcopy(model.state_dict()), gradients, torch.get_rng_state(), random.getstate()[1]

    before, classes = state(), [type(block) for block in model]
    plan(model, model, lambda: step_of(model, torch.randn(64, 16) * random.random())(), "150 kB")
    torch.testing.assert_close(state(), before, rtol=0, atol=0)
    assert [type(block) for block in model] == classes


@pytest.mark.filterwarnings("error::leantrain_sac.PolicyWarning")
def test_a_larger_batch_gets_a_warning():
    model = stack()
    plan(model, model, step_of(model, torch.randn(64, 16)), "1GiB").apply(model)
    model(torch.randn(32, 16))
    with torch.no_grad():
        model(torch.randn(128, 16))
    with pytest.warns(PolicyWarning, match="2.00 times as large"):
        model(torch.randn(128, 16))
    remove_policy(model)(torch.randn(128, 16))


def test_bad_steps_and_budgets():
    model, x = stack(), torch.randn(8, 16)
    optimizer, weights = torch.optim.SGD(model.parameters(), 1.0), copy.deepcopy(model.state_dict())
    for step, budget, message in (
        (lambda: model(x), "1GiB", "No backward pass"),
        (lambda: (step_of(model, x)(), optimizer.step()), "1GiB", "calls an optimizer"),
        (step_of(model, x), 0.5, "number of bytes"),
        (step_of(model, x), "six", "number of bytes"),
    ):
        with pytest.raises(ValueError, match=message):
            plan(model, model, step, budget)
    with pytest.raises(ValueError, match="contains all of the blocks"):
        plan(model, stack(), step_of(model, x), "1GiB")
    torch.testing.assert_close(model.state_dict(), weights)
    assert type(model[0]) is Residual


@pytest.mark.repeat(when=lambda whole: not whole)
@pytest.mark.parametrize("whole", [False, pytest.param(True, marks=pytest.mark.version_sensitive)])
def test_a_compiled_step(whole):
    model, x = stack(6, 32), torch.randn(1024, 32, requires_grad=True)
    expected, backend = outcome(copy.deepcopy(model), x), "aot_eager" if whole else "inductor"
    run = torch.compile(model, backend=backend, fullgraph=True) if whole else model
    for block in [] if whole else model:
        block.compile(backend=backend, fullgraph=True)

    def step():
        x.grad = None
        step_of(run, x)()

    step()
    budget = int(0.6 * peak_of(model, step))
    found = plan(model, model, step, budget)
    assert 0.85 * budget < peak_of(found.apply(model), step) <= budget
    assert found.predicted_peak == pytest.approx(found.measured_peak, rel=0.05)
    torch.testing.assert_close(outcome(model, x, run), expected)


class Chain(nn.Linear):
    def forward(self, x):
        return super().forward(x).sin().sin().sin().sin().sin().sin() @ self.weight


def test_a_compiled_plan_learns_what_each_policy_keeps():
    """Inductor keeps one tensor for this chain, whereas the eager profile shows six."""
    model = nn.Sequential(*(Chain(32, 32) for _ in range(12)))
    step = step_of(model, torch.randn(2048, 32, requires_grad=True))
    for block in model:
        block.compile(fullgraph=True, dynamic=False)
    step()
    budget = int(0.75 * peak_of(model, step))
    found = plan(model, model, step, budget)
    assert 0.9 * budget < found.measured_peak <= budget
    assert max(entry.kept_bytes for entry in found.blocks) < 4 * 2048 * 32 * 4  # eager mode keeps 8
    assert found.predicted_peak == pytest.approx(found.measured_peak, rel=0.05)


class Convolutions(nn.ModuleList):
    def forward(self, x):
        for layer in self:
            x = layer(x).relu()
        return x


@pytest.mark.repeat
@pytest.mark.slow
def test_a_compiled_plan_for_convolutions_uses_its_budget():
    """Inductor keeps copies in another layout, which the eager profile does not show."""
    model = nn.Sequential(*(Convolutions(nn.Conv2d(16, 16, 3, padding=1) for _ in "abc") for _ in range(6)))
    step = step_of(model, torch.randn(8, 16, 32, 32, requires_grad=True))
    for block in model:
        block.compile(fullgraph=True, dynamic=False)
    step()
    budget = int(0.75 * peak_of(model, step))
    assert 0.85 * budget < plan(model, model, step, budget).measured_peak <= budget


def test_blocks_inside_a_checkpoint_of_torch():
    """Its replay leaves a block by raising."""
    model, x = stack(4, 32), torch.randn(64, 32, requires_grad=True)

    def step():
        hidden = x
        for block in model:
            hidden = torch.utils.checkpoint.checkpoint(block, hidden, use_reentrant=False)
        hidden.sum().backward()

    assert 0 < plan(model, model, step, "1MiB").measured_peak < 2**20


def test_a_step_that_finds_its_gradients_needs_no_room_for_them():
    model = stack(6, 256)
    step = step_of(model, torch.randn(16, 256))
    with pytest.raises(ValueError, match="no gradients"):
        plan(model, model, step, "1GiB", gradients_allocated=True)
    step()
    found = plan(model, model, step, "1GiB", gradients_allocated=True)
    assert found.measured_peak == measure_peak(step) < plan(model, model, step, "1GiB").measured_peak


SMALL = {"vocab_size": 97, "hidden_size": 32, "num_hidden_layers": 4, "num_attention_heads": 4}


@pytest.mark.parametrize(
    ("kind", "options", "path"),
    [
        ("llama", {"intermediate_size": 96}, "model.layers"),
        ("gpt2", {}, "transformer.h"),
        ("mixtral", {"intermediate_size": 48, "num_key_value_heads": 2}, "model.layers"),
    ],
)
def test_stock_transformers_models(kind, options, path):
    model = transformers.AutoModelForCausalLM.from_config(
        transformers.AutoConfig.for_model(kind, **SMALL, **options)
    )
    ids, blocks = torch.randint(97, (4, 64)), model.get_submodule(path)

    def step():
        model(ids, labels=ids, use_cache=False).loss.backward()

    def gradients():
        torch.manual_seed(1)
        return peak_of(model, step), [parameter.grad for parameter in model.parameters()]

    plain, expected = gradients()
    found = plan(model, blocks, step, plain * 6 // 10)
    found.apply(blocks)
    peak, actual = gradients()
    assert peak <= 0.6 * plain
    assert found.predicted_peak == pytest.approx(peak, rel=0.05)
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


@pytest.mark.filterwarnings("error::leantrain_sac.PolicyWarning")
@pytest.mark.parametrize("from_a_file", [False, True])
def test_a_plan_warns_of_another_split_and_of_accumulation(from_a_file, tmp_path):
    model, x = stack(), torch.randn(4, 32, 16)
    (found := plan(model, model, step_of(model, x), 2**30)).save(tmp_path / "plan.json")
    (type(found).load(tmp_path / "plan.json") if from_a_file else found).apply(model)
    with pytest.warns(PolicyWarning, match=r"shape \[4, 32, 16\], and got one that is longer"):
        model(x.view(1, 128, 16))
    step_of(model, x[:2])()
    with pytest.warns(PolicyWarning, match="found those of an earlier pass"):
        model(x)
    plan(model, model, lambda: [step_of(model, x)() for _ in range(2)], 2**30).apply(model)
    model(x)


def test_a_trial_that_runs_out_of_memory_gives_a_smaller_plan():
    def step():
        if sum(attachment_of(block) is None for block in model) > 4:  # which keep everything
            raise torch.OutOfMemoryError
        step_of(model, x)()

    model, x = stack(8), torch.randn(256, 16)
    found = plan(model, model, step, 2**30)
    assert sum(entry.policy is None for entry in found.blocks) <= 4
    assert any(entry.policy != Policy() for entry in found.blocks)


def test_the_smallest_budget_of_a_mixture_depends_on_no_timing(monkeypatch):
    draw = random.Random(0)
    monkeypatch.setattr(CallLog, "timings", lambda log: [(each, draw.random()) for each in log._signatures])
    (model, blocks), smallest = mixture(), set()

    def step():
        own_loss(model, (2, 60)).backward()

    for _ in range(3):
        with pytest.raises(BudgetError) as error:
            plan(model, blocks, step, 1000)
        smallest.add(error.value.smallest)
    (budget,) = smallest
    assert plan(model, blocks, step, budget).measured_peak <= budget
