"""step_in_backward, beside the ordinary step."""

import copy
import math

import pytest
import torch
import transformers
from torch.nn.utils import clip_grad_norm_
from torch.utils.checkpoint import checkpoint

from leantrain_sac import Policy, apply_policy, limit_memory, measure_peak, plan, step_in_backward
from limited_runs import ids_of, llama, own_loss
from processes import on_ranks
from sac_models import Lambda, stack, step_of

OPTIMIZERS = {
    "AdamW": lambda groups: torch.optim.AdamW(groups, 1e-2),
    "fused": lambda groups: torch.optim.Adam(groups, 1e-2, fused=True),
    "SGD": lambda groups: torch.optim.SGD(groups, 1e-2, momentum=0.9, foreach=True),
}


def run(name, *, early, before=lambda model, blocks: None, resumes_at=None):
    torch.manual_seed(0)
    model, blocks = llama(2, tie_word_embeddings=True)
    before(model, blocks)
    norms, saved = [], None
    for step in range(5):
        if step in (0, resumes_at):
            groups = [[p for p in model.parameters() if p.ndim == ndim] for ndim in (1, 2)]
            optimizer = OPTIMIZERS[name]([{"params": groups[0], "weight_decay": 0}, {"params": groups[1]}])
            scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.7)
            if early:
                handle = step_in_backward(optimizer)
            for each, state in zip((optimizer, scheduler), saved or (), strict=False):
                each.load_state_dict(state)
        own_loss(model, (2, 20 + step)).backward()
        norms.append(clip_grad_norm_(model.parameters(), math.inf).item())
        optimizer.step()
        scheduler.step()
        optimizer.zero_grad()
        saved = copy.deepcopy([optimizer.state_dict(), scheduler.state_dict()])
        if early and step + 1 == resumes_at:
            handle.remove()
    return model.state_dict(), saved[0]["state"], norms


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_weights_state_and_norms_are_those_of_the_ordinary_step(name):
    torch.testing.assert_close(run(name, early=True, resumes_at=3), run(name, early=False), rtol=1e-6, atol=0)


@pytest.mark.parametrize(
    "before",
    [
        lambda model, blocks: apply_policy(blocks, Policy(tiles=4, recompute_output=True)),
        lambda model, blocks: limit_memory(model, blocks, "4GiB"),
    ],
)
def test_with_recomputation(before):
    expected = run("SGD", early=False, before=before)
    torch.testing.assert_close(run("SGD", early=True, before=before), expected, rtol=1e-6, atol=0)


def test_the_gradients_never_all_exist_and_a_plan_leaves_the_weights():
    model, x = stack(12, 64), torch.randn(4, 64)
    optimizer, step = torch.optim.SGD(model.parameters(), 0.1), step_of(model, x)
    assert step_in_backward(optimizer) is step_in_backward(optimizer)
    step()
    optimizer.step()
    weights = copy.deepcopy(model.state_dict())
    size = sum(weight.nbytes for weight in weights.values())
    assert plan(model, model, step, size // 4).measured_peak <= size / 4
    torch.testing.assert_close(model.state_dict(), weights, rtol=0, atol=0)
    assert measure_peak(step) < size / 4


def accumulates(step, model, optimizer):
    step()
    step()


def clips(step, model, optimizer):
    step()
    clip_grad_norm_(model.parameters(), 1e6)


def scales(step, model, optimizer):
    scaler = torch.amp.GradScaler("cpu")
    scaler.scale(model(torch.ones(16)).sum()).backward()
    scaler.step(optimizer)


def skips(step, model, optimizer):
    step()
    optimizer.zero_grad()
    step()


def sets_the_rate_late(step, model, optimizer):
    step()
    optimizer.param_groups[0]["weight_decay"] = 1
    optimizer.step()


def clips_by_hand(step, model, optimizer):
    step()
    norm = torch.stack([p.grad.norm() for p in model.parameters()]).norm()
    next(model.parameters()).grad.mul_(norm.clamp(min=1).reciprocal())


def clips_in_a_hook(step, model, optimizer):
    optimizer.register_step_pre_hook(lambda *_: None)
    step()


def decays_by_hand(step, model, optimizer):
    step()
    with torch.no_grad():
        next(model.parameters()).mul_(1)
    optimizer.step()


def edits(step, model, optimizer):
    step()
    torch.nn.utils.clip_grad_value_(model.parameters(), 1)


@pytest.mark.parametrize(
    ("loop", "cause"),
    [
        (accumulates, "accumulate"),
        (clips, "max_grad_norm=0"),
        (scales, "loss scaler"),
        (skips, "skip"),
        (sets_the_rate_late, "learning rate"),
        (edits, "has spent"),
        (clips_by_hand, "has spent"),
        (clips_in_a_hook, "would see no gradients"),
        (decays_by_hand, "weight was changed"),
    ],
)
def test_what_cannot_be_exact_is_refused_before_a_weight_changes(loop, cause):
    model = stack()
    optimizer, weights = torch.optim.SGD(model.parameters(), 0.1), copy.deepcopy(model.state_dict())
    step_in_backward(optimizer)
    with pytest.raises(RuntimeError, match=cause):
        loop(step_of(model, torch.randn(4, 16)), model, optimizer)
    torch.testing.assert_close(model.state_dict(), weights, rtol=0, atol=0)


def test_under_trainer_and_its_default_clipping(tmp_path):
    def train(early, **options):
        torch.manual_seed(0)
        model = llama(2)[0]
        optimizer = torch.optim.AdamW(model.parameters(), 1e-2)
        rows = [dict.fromkeys(("input_ids", "labels"), ids_of((1, length))[0]) for length in (9, 12, 7)]
        quiet = {"report_to": [], "disable_tqdm": True, "use_cpu": True, "logging_steps": 1}
        args = transformers.TrainingArguments(
            tmp_path, per_device_train_batch_size=1, max_steps=3, **quiet, **options
        )
        if early:
            step_in_backward(optimizer)
        trainer = transformers.Trainer(model, args, train_dataset=rows, optimizers=(optimizer, None))
        trainer.train()
        return model.state_dict(), [log.get("grad_norm", 0) for log in trainer.state.log_history]

    torch.testing.assert_close(train(True, max_grad_norm=0), train(False, max_grad_norm=0), rtol=1e-6, atol=0)
    with pytest.raises(RuntimeError, match="max_grad_norm=0"):
        train(True)


def detached(first, last, x):
    return last((first(x) @ last.weight.detach()).tanh())


def detached_in_a_checkpoint(first, last, x):
    return last(checkpoint(lambda x: (first(x) @ last.weight.data).tanh(), x, use_reentrant=False))


def detached_under_a_policy(first, last, x):
    block = Lambda(lambda x, _: (x @ last.weight.detach()).tanh(), 8)
    return last(apply_policy([block], Policy())[0](first(x)))


def through_data(first, last, x):
    """An alias comes and goes meanwhile, and must not hide the one that backward has."""
    vars(last)["kept"] = None if hasattr(last, "kept") else last.state_dict()
    return last((first(x) @ last.weight.data).tanh())


def twice(first, last, x):
    return last(first(last(x).tanh()))


def in_an_earlier_backward(first, last, x):
    other = (first(x) @ last.weight.detach()).tanh()
    last(x).square().mean().backward()
    return other


def read_after_backward(first, last, x):
    last(x).square().mean().backward()
    with torch.no_grad():
        x = last(x)
    return first(x)


@pytest.mark.version_sensitive
@pytest.mark.filterwarnings("ignore:.* weights are read between")
@pytest.mark.parametrize("name", ["AdamW", "fused"])
@pytest.mark.parametrize(
    "forward",
    [
        detached,
        detached_in_a_checkpoint,
        detached_under_a_policy,
        through_data,
        twice,
        in_an_earlier_backward,
        read_after_backward,
    ],
)
def test_a_weight_that_is_needed_again_is_not_stepped_before(forward, name):
    def train(early):
        torch.manual_seed(0)
        layers = torch.nn.ModuleList(torch.nn.Linear(8, 8) for _ in range(2))
        optimizer = OPTIMIZERS[name](layers.parameters())
        if early:
            step_in_backward(optimizer)
        for _ in range(4):
            forward(*layers, torch.randn(4, 8)).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()
        assert {type(each) for each in layers.parameters()} == {torch.nn.Parameter}
        return layers.state_dict()

    torch.testing.assert_close(train(True), train(False), rtol=0, atol=0)


def test_a_read_that_the_first_step_did_not_show_raises():
    optimizer = torch.optim.SGD((model := stack()).parameters(), 0.1)
    step_in_backward(optimizer)
    optimizer.step(step_of(model, x := torch.randn(4, 16)))
    step_of(model, x)()
    with pytest.raises(RuntimeError, match="was read after step_in_backward had stepped it"):
        model(x)


def test_a_step_with_a_closure():
    models = [stack()]
    models.append(copy.deepcopy(models[0]))
    for early, model in enumerate(models):
        optimizer = torch.optim.AdamW(model.parameters())
        if early:
            step_in_backward(optimizer)
        for _ in range(3):
            optimizer.zero_grad()
            optimizer.step(closure=step_of(model, torch.ones(4, 16).cumsum(1)))
    torch.testing.assert_close(*[model.state_dict() for model in models], rtol=0, atol=0)


def test_an_optimizer_that_couples_parameters_is_refused():
    with pytest.raises(ValueError, match="LBFGS"):
        step_in_backward(torch.optim.LBFGS(stack().parameters()))


@on_ranks()
def test_several_ranks_are_refused():
    with pytest.raises(RuntimeError, match="averaged"):
        step_in_backward(torch.optim.SGD(stack().parameters()))
