"""Groups of rows give the whole batch's results, whatever autograd is asked for."""

import copy
import pickle

import pytest
import torch
import torch.distributed as dist
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from devices import DEVICE
from grouped_runs import gradients_of, in_batch_negatives, in_groups, rows_seen_by
from leantrain_sac import Policy, measure_peak, remove_policy, step_in_backward
from processes import on_ranks
from sac_models import stack

pytestmark = [pytest.mark.filterwarnings("error::leantrain_sac.PolicyWarning"), pytest.mark.version_sensitive]


class Encoder(nn.Module):
    def __init__(self, width=16, dropout=0.0):
        super().__init__()
        self.embedding = nn.Embedding(50, width)
        self.blocks = nn.ModuleList(stack(2, width, dropout=dropout))

    def forward(self, ids, shift=None):
        hidden = self.embedding(ids) if shift is None else self.embedding(ids) + shift
        for block in self.blocks:
            hidden = block(hidden).cumsum(1) / 4
        return hidden.mean(1)


def with_a_twin(rows, policy=None, model=None, **options):
    model = model or Encoder()
    plain = copy.deepcopy(model)
    in_groups(model, model.blocks, rows, policy, **options)
    return model, plain


def pairs(model, ids):
    return in_batch_negatives(model(ids), model(ids.flip(1)))


def test_any_number_of_rows_in_groups_of_any_size():
    model, plain = with_a_twin(3, model=Encoder().double())
    seen = rows_seen_by(model.blocks[0])

    @settings(max_examples=15)
    @given(st.integers(1, 13), st.integers(1, 13), st.booleans())
    def check(rows, length, is_shift_shared):
        ids = torch.randint(50, (rows, length))
        shift = torch.randn(1 if is_shift_shared else rows, length, 16, dtype=torch.float64).requires_grad_()
        results = []
        for each in (model, plain):
            loss = in_batch_negatives(each(ids, shift), each(ids.flip(1), shift=shift))
            results.append((gradients_of(each, loss), shift.grad))
            shift.grad = None
        torch.testing.assert_close(*results)
        assert max(seen) <= 3

    check()


@pytest.mark.any_device
@pytest.mark.parametrize("policy", [None, Policy()])
def test_the_replay_draws_the_masks_of_the_first_run(policy):
    model, plain = with_a_twin(4, policy, Encoder(dropout=0.3).to(DEVICE))
    ids = torch.randint(50, (8, 5), device=DEVICE)
    results = []
    for embed in (model, lambda ids: torch.cat([plain(group) for group in ids.split(4)])):
        torch.manual_seed(1)
        with torch.autocast(DEVICE.type, torch.bfloat16, cache_enabled=False):
            loss = pairs(embed, ids)
        results.append((gradients_of(embed if embed is model else plain, loss), torch.rand(3, device=DEVICE)))
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-5)


def test_hooks_see_one_whole_gradient_and_accumulation_needs_no_second_copy():
    model, plain = with_a_twin(2, model=Encoder(128))
    ids = torch.randint(50, (6, 2))
    calls = []
    model.embedding.weight.register_hook(calls.append)
    model.blocks[0].down.weight.register_post_accumulate_grad_hook(
        lambda each: calls.append(each.grad.clone())
    )
    peaks = [measure_peak(lambda: pairs(model, ids).backward()) for _ in range(2)]
    once = gradients_of(plain, pairs(plain, ids))[1]
    down, embedding = once["blocks.0.down.weight"], once["embedding.weight"]
    torch.testing.assert_close(sorted(calls, key=len), [embedding, embedding, down, 2 * down])
    gradients = sum(each.nbytes for each in once.values())
    assert peaks[0] < 1.6 * gradients
    assert peaks[1] < 0.6 * gradients


def test_grad_a_kept_graph_and_a_second_derivative():
    def run(model):
        shift = torch.ones(5, 3, 16, dtype=torch.float64, requires_grad=True)
        loss = in_batch_negatives(embedded := model(ids, shift), embedded.sin())
        (of_the_input,) = torch.autograd.grad(loss, shift, retain_graph=True)
        of_the_weights = torch.autograd.grad(loss, list(model.parameters()), retain_graph=True)
        assert all(each.grad is None for each in model.parameters())
        slopes = torch.autograd.grad(loss, [shift, model.embedding.weight], create_graph=True)
        penalised = loss + sum(slope.square().sum() for slope in slopes)
        return of_the_input, of_the_weights, gradients_of(model, penalised)

    ids = torch.randint(50, (5, 3))
    torch.testing.assert_close(*map(run, with_a_twin(2, model=Encoder().double())))


def test_backward_sees_the_modules_as_forward_did():
    def run(model):
        torch.manual_seed(1)
        loss = pairs(model.eval(), ids)
        model.train().embedding.requires_grad_(True)
        model.blocks[0].register_forward_hook(lambda module, args, output: 2 * output)
        return gradients_of(model, loss)

    ids = torch.randint(50, (6, 3))
    model = Encoder(dropout=0.5)
    model.embedding.requires_grad_(False)
    model, plain = with_a_twin(2, model=model)
    torch.testing.assert_close(run(model), run(plain))
    assert model.training


def test_a_write_before_backward_raises():
    model, _ = with_a_twin(2)
    for written in ("ids", "weight"):
        loss = pairs(model, ids := torch.randint(50, (6, 3)))
        (ids if written == "ids" else model.blocks[0].down.weight.detach()).zero_()
        with pytest.raises(RuntimeError, match=r"modified (in place|by an inplace)"):
            loss.backward()


def test_sums_in_fp32_keep_the_precision_of_16_bit_gradients():
    def error(model):
        gradients = gradients_of(model, model(ids).float().sum())[1]
        return (gradients["blocks.0.down.weight"] - exact).norm() / exact.norm()

    ids = torch.randint(50, (1, 2)).expand(128, 2)
    narrow, plain = with_a_twin(1, model=Encoder().bfloat16())
    wide, _ = with_a_twin(1, model=copy.deepcopy(plain), sums_in_fp32=True)
    exact = gradients_of(plain.double(), plain(ids).sum())[1]["blocks.0.down.weight"]
    assert error(wide) < min(0.02, error(narrow) / 2)


def test_the_step_in_backward_gets_whole_gradients():
    models = with_a_twin(2)
    ids = torch.randint(50, (6, 3))
    optimizers = [torch.optim.SGD(each.parameters(), 0.1) for each in models]
    handle = step_in_backward(optimizers[0])
    for model, optimizer in 3 * list(zip(models, optimizers, strict=True)):
        pairs(model, ids).backward()
        optimizer.step()
        optimizer.zero_grad()
    handle.remove()
    torch.testing.assert_close(*(each.state_dict() for each in models))


def test_a_copy_keeps_its_groups_and_they_come_off():
    model, plain = with_a_twin(2)
    ids = torch.randint(50, (6, 3))
    expected = gradients_of(plain, pairs(plain, ids))
    for each in (copy.deepcopy(model), pickle.loads(pickle.dumps(model)), model):
        seen = rows_seen_by(each.blocks[0])
        torch.testing.assert_close(gradients_of(each, pairs(each, ids)), expected)
        assert max(seen) == 2
        remove_policy(each.blocks)
        assert type(each) is Encoder
        assert vars(each).keys() == vars(plain).keys()


@on_ranks()
def test_ddp_reduces_once_though_the_ranks_have_unlike_groups():
    for options in ({}, {"find_unused_parameters": True, "gradient_as_bucket_view": True}):
        torch.manual_seed(0)
        models = with_a_twin(3)
        ids = torch.randint(50, (3 + 7 * dist.get_rank(), 4))
        for model in models:
            wrapped = nn.parallel.DistributedDataParallel(model, **options)
            for _ in range(2):
                with wrapped.no_sync():
                    pairs(wrapped, ids[:, :2]).backward()
                pairs(wrapped, ids).backward()
        torch.testing.assert_close(*([p.grad for p in each.parameters()] for each in models))
