"""What training loops do, in any order, against one process."""

import copy
import random

import pytest
import torch
import torch.distributed as dist
from torch import nn

from fsdp_models import (
    FSDP1,
    MODES,
    TRACED,
    Model,
    assert_same_gradients,
    assert_same_weights,
    assert_trains_alike,
    backward_in_one_process,
    batch,
    each_mode,
    local_loss,
    pair,
)
from leantrain_fsdp import clip_grad_norm_, load_checkpoint, no_sync, save_checkpoint, shard
from processes import on_ranks


class Branching(nn.Module):
    def __init__(self):
        super().__init__()
        self.mix, self.side, self.gate = nn.Linear(7, 7), nn.Linear(7, 7), nn.Linear(7, 1)

    def forward(self, x, branches):
        y = self.mix(x)
        return x + (y + self.side(x) * self.gate(x) if branches else y).tanh()


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.spare = nn.Linear(7, 7), nn.Linear(7, 7)
        self.blocks = nn.ModuleList(Branching() for _ in range(3))

    def forward(self, x, branches):
        x = self.first(x) + (self.spare(x) if branches[-1] else 0)
        for block, branch in zip(self.blocks, branches, strict=False):
            x = block(x, branch)
        return x.square().mean()


class Loop:
    """Does each thing to a sharded model and to a plain one, which gets the batches of all `SEATS`."""

    SEATS = 4

    def __init__(self, mode, draw, folder, compiled=False):
        self.draw, self.folder, self.compiled, self.log = draw, folder, compiled, []
        self.plain = Net()
        self.reference = self.optimizer_for(self.plain)
        self.build(mode)

    def optimizer_for(self, model):
        return torch.optim.AdamW(model.parameters(), 0.02, eps=1e-3, weight_decay=0.5)

    def build(self, mode):
        self.net, reshards = Net(), self.draw.random() < 0.7
        self.log.append((mode, reshards))
        for block in self.net.blocks if self.compiled else ():
            block.compile(backend="aot_eager")
        self.model = shard(self.net, self.net.blocks, mode=mode, reshard_after_forward=reshards)
        self.optimizer = self.optimizer_for(self.model)

    def losses(self):
        shares = [self.draw.choice((0, 0, 0.3, 1)) for _ in range(4)]
        generator = torch.Generator().manual_seed(self.draw.randrange(1000))
        batches = [
            (torch.randn(3, 7, generator=generator), [self.draw.random() < share for share in shares])
            for _ in range(dist.get_world_size())
        ]
        return self.model(*batches[dist.get_rank()]), sum(self.plain(*each) for each in batches) / len(
            batches
        )

    def backward(self, syncs=True, zeroes_first=False):
        self.log.append(("backward", syncs, zeroes_first))
        with no_sync(self.model, enabled=not syncs):
            losses = self.losses()
            if zeroes_first:
                self.zero_grad()
            for loss in losses:
                loss.backward()

    def accumulate(self):
        for _ in range(self.draw.randrange(3)):
            self.backward(syncs=self.draw.random() < 0.3)

    def zero_grad(self):
        to_none, by_model = self.draw.random() < 0.75, self.draw.random() < 0.5
        self.log.append(("zero_grad", to_none, by_model))
        for each in (self.model, self.plain) if by_model else (self.optimizer, self.reference):
            each.zero_grad(set_to_none=to_none)

    def train(self):
        self.accumulate()
        self.backward(zeroes_first=self.draw.random() < 0.2)
        if self.draw.random() < 0.2:
            self.evaluate()
        if self.draw.random() < 0.3:
            expected = nn.utils.clip_grad_norm_(self.plain.parameters(), 0.5)
            torch.testing.assert_close(clip_grad_norm_(self.model, 0.5), expected, rtol=1e-3, atol=1e-5)
        self.optimizer.step()
        self.reference.step()
        self.zero_grad()

    def skip(self):
        self.accumulate()
        self.zero_grad()

    def evaluate(self):
        self.log.append("evaluate")
        with torch.no_grad():
            self.losses()

    def freeze(self):
        paths = ["spare", "blocks.0", "blocks.1", "blocks.2.side", "blocks.1.gate"]
        frozen = self.draw.sample(paths, self.draw.randrange(3))
        for net in (self.net, self.plain):
            net.zero_grad()
            net.requires_grad_(True)
            for path in frozen:
                net.get_submodule(path).requires_grad_(False)
        self.log.append(frozen)

    def resume(self):
        """In any mode, and with the ranks arranged in another way."""
        save_checkpoint(self.folder, self.model, self.optimizer)
        self.build(self.draw.choice([each.values[0] for each in MODES if not each.marks[0].args[0]]))
        load_checkpoint(self.folder, self.model, self.optimizer)
        self.plain.requires_grad_(True).zero_grad()


def run_a_random_loop(mode, seed, folder, compiled=False):
    draw = random.Random(seed)
    loop = Loop(mode, draw, folder, compiled)
    for action in draw.choices(["train", "skip", "evaluate", "freeze", "resume"], [6, 3, 1, 2, 1], k=12):
        loop.log.append(action)
        try:
            getattr(loop, action)()
            if action == "train":
                loop.train()
        except Exception as error:
            raise AssertionError(f"seed {seed}: {loop.log}") from error
    try:
        assert_same_weights(loop.model, loop.plain, 2e-4)
    except AssertionError as error:
        raise AssertionError(f"seed {seed}: {loop.log}") from error


@pytest.mark.slow
@pytest.mark.version_sensitive
@pytest.mark.parametrize(
    "seeds", [(0, 1, 30, 55), pytest.param(range(4, 60), marks=pytest.mark.repeat)], ids=str
)
@each_mode
@on_ranks()
def test_random_loops(mode, seeds, tmp_path):
    for seed in seeds:
        run_a_random_loop(mode, seed, tmp_path)


@pytest.mark.repeat
@each_mode
@on_ranks()
def test_a_random_loop_with_compiled_blocks(mode, tmp_path):
    run_a_random_loop(mode, 1, tmp_path, compiled=True)


@pytest.mark.parametrize("mode", [TRACED])
@on_ranks()
def test_a_whole_graph_leaves_alone_what_no_rank_uses(mode):
    net, plain, x = Net(), Net(), torch.ones(2, 7)
    model = torch.compile(shard(net, net.blocks[:1], mode=mode), backend="aot_eager", fullgraph=True)
    for each in (model, plain):
        optimizer = torch.optim.AdamW(each.parameters(), 0.1, eps=1e-3)
        each(x, [False]).backward()
        optimizer.step()
        assert len(optimizer.state) == 4
    assert_same_weights(net, plain)


@each_mode
@on_ranks()
def test_a_step_with_a_closure_leaves_alone_what_no_rank_uses(mode):
    net, plain = Net(), Net()
    for each in (model := shard(net, net.blocks, mode=mode), plain):
        optimizer = torch.optim.SGD(each.parameters(), 0.1, weight_decay=1)
        optimizer.step(lambda each=each: each(torch.ones(2, 7), [False] * 4).backward())
    assert_same_weights(model, plain)


@each_mode
@on_ranks()
def test_zeroing_some_of_the_held_back_gradients(mode):
    net, plain = Net(), Net()
    model = shard(net, net.blocks, mode=mode)
    for each, inner in ((model, net), (plain, plain)):
        with no_sync(model):
            each(torch.ones(2, 7), [True] * 4).backward()
        inner.blocks[1].side.zero_grad()
        each(torch.ones(3, 7) / 2, [True] * 4).backward()
    assert_same_gradients(model, plain)


@on_ranks()
def test_flat_pieces_are_refused_to_an_optimizer_that_needs_whole_weights():
    model, reference = pair("fsdp1")
    with pytest.raises(RuntimeError, match="Adafactor takes statistics of whole weights"):
        torch.optim.Adafactor(model.parameters()).step(lambda: local_loss(model, batch()).backward())
    assert_same_weights(model, reference, 0)


def zero_by_hand(model, way):
    for gradient in [each.grad for each in model.parameters() if each.grad is not None]:
        (gradient.data if way == "data" else gradient.detach()).zero_()


@pytest.mark.version_sensitive
@pytest.mark.parametrize("way", ["data", "detach"])
@each_mode
@on_ranks()
def test_zeroing_held_back_gradients_by_hand(mode, way):
    net, plain = Net(), Net()
    model = shard(net, net.blocks, mode=mode)
    for each in (model, plain):
        optimizer = torch.optim.SGD(each.parameters(), 0.1)
        for step in range(3):  # From the second on, the gradients are zeros already.
            with no_sync(model):
                each(torch.ones(2, 7) * step, [True] * 4).backward()
            zero_by_hand(each, way)
            each(torch.ones(3, 7) / 2, [True] * 4).backward()
            optimizer.step()
            zero_by_hand(each, way)
    assert_same_weights(model, plain)


@pytest.mark.repeat(when=lambda kind: kind in ("SGD", "NAdam"))
@pytest.mark.version_sensitive
@pytest.mark.parametrize("kind", ["AdamW", "fused", "SGD", "NAdam"])
@on_ranks()
def test_flat_parameters_leave_alone_what_no_rank_uses(kind, tmp_path):
    def build(is_sharded):
        net = Net()
        model = shard(net, net.blocks, mode="fsdp1", use_orig_params=False) if is_sharded else net
        options = {"SGD": {"momentum": 0.9}, "fused": {"fused": True, "eps": 1e-3}}.get(kind, {"eps": 1e-3})
        optimizer = getattr(torch.optim, kind.replace("fused", "AdamW"))
        return model, optimizer(model.parameters(), 0.02, weight_decay=0.5, **options)

    (model, optimizer), (plain, reference), draw = build(True), build(False), random.Random(0)
    for step in range(9):
        for syncs in (False, True)[step % 2 :]:
            uses = [[draw.random() < 0.25 for _ in range(4)] for _ in range(2)]
            with no_sync(model, not syncs):
                model(torch.ones(2, 7) * step, uses[dist.get_rank()]).backward()
            (sum(plain(torch.ones(2, 7) * step, each) for each in uses) / 2).backward()
        for each in (optimizer, reference):
            each.step()
            each.zero_grad()
        assert_same_weights(model, plain)
        if step == 4:
            save_checkpoint(tmp_path, model, optimizer)
            model, optimizer = build(True)
            load_checkpoint(tmp_path, model, optimizer)
            load_checkpoint(tmp_path, *(unsharded := build(False)))
            torch.testing.assert_close(*(each.state_dict()["state"] for each in (unsharded[1], reference)))


@each_mode
@on_ranks()
def test_gradients_that_are_held_back_cannot_be_used(mode):
    model, reference = pair(mode)
    optimizer = torch.optim.SGD(model.parameters(), 1.0)
    with no_sync(model):
        (local_loss(model, batch()) * torch.nan).backward()
    for use in (optimizer.step, lambda: clip_grad_norm_(model, 1.0)):
        with pytest.raises(RuntimeError, match="still held back by no_sync"):
            use()
    optimizer.zero_grad()
    assert_trains_alike(model, reference)


@pytest.mark.version_sensitive
@each_mode
@on_ranks()
def test_unfreezing_in_mixed_precision(mode):
    plain = Model()
    plain.blocks[0].requires_grad_(False)
    model, reference = pair(mode, plain, param_dtype=torch.bfloat16)
    for step in range(2):
        local_loss(model, batch(step=step)).backward()
        backward_in_one_process(reference, step=step)
        assert_same_gradients(model, reference, 5e-2)
        assert step or not copy.deepcopy(reference.blocks[0]).gate.weight.requires_grad
        model.requires_grad_(True), reference.requires_grad_(True)


class Viewing(nn.Linear):
    def forward(self, x, table):
        return super().forward(x.tanh()).view(x.shape)


def add_in_place(blocks, x, table):
    for block in blocks:
        x = block(x, table)
        x += 1
    return x


@pytest.mark.version_sensitive
@each_mode
@on_ranks()
def test_an_output_that_is_a_view_may_be_edited(mode):
    model = Model(depth=0)
    model.blocks.extend([Viewing(15, 15), Viewing(15, 15)])
    model.call = add_in_place
    assert_trains_alike(*pair(mode, model), steps=2)


def two_losses(model, ids):
    losses = model(ids)
    losses[:3].sum().backward(retain_graph=True)
    return losses[3:].square().mean()


@pytest.mark.version_sensitive
@pytest.mark.parametrize("options", [{}, {"param_dtype": torch.bfloat16}], ids=["fp32", "bf16"])
@each_mode
@on_ranks()
def test_a_retained_graph(mode, options):
    model, reference = pair(mode, **options)
    two_losses(model, batch()).backward()
    for rank in range(2):
        two_losses(reference, batch(rank)).backward()
    for parameter in reference.parameters():
        parameter.grad /= 2
    assert_same_gradients(model, reference, 0.5 if options else 1e-4)


def abandon_a_pass(model, ids):
    model(ids.flip(0))
    return model(ids).mean()


def backward_in_reverse(model, ids):
    first, second = model(ids).mean(), model(ids.flip(0)).mean()
    (second / (1 if hasattr(model, "is_sharded") else 2)).backward()
    return first


def two_passes(model, ids):
    return model(ids).mean() + model(ids.flip(0)).mean()


def in_reentrant_checkpoints(blocks, x, table):
    for block in blocks:
        x = torch.utils.checkpoint.checkpoint(block, x, table, use_reentrant=True)
    return x


@pytest.mark.repeat(
    when=lambda mode, loss, **_: mode == "traced" or (mode == "fsdp2" and loss is not two_passes)
)
@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("loss", [abandon_a_pass, backward_in_reverse, two_passes])
@each_mode
@on_ranks()
def test_several_passes_in_mixed_precision(mode, loss, reentrant):
    plain = Model(depth=2)
    plain.call = in_reentrant_checkpoints if reentrant else plain.call
    model, reference = pair(mode, plain, param_dtype=torch.bfloat16)
    model.is_sharded = True
    loss(model, batch()).backward()
    backward_in_one_process(reference, loss)
    assert_same_gradients(model, reference, 3e-2)


@each_mode
@on_ranks()
def test_a_block_that_a_micro_batch_skips(mode):
    net, plain = Net(), Net()
    model = shard(net, net.blocks, mode=mode, param_dtype=torch.bfloat16)
    for each in (model, plain):
        for skipped_step, depths in ((False, (1, 2)), (True, (3,)), (False, (1,))):
            for index, depth in enumerate(depths):
                with no_sync(model, enabled=skipped_step or index < len(depths) - 1):
                    each(torch.ones(2, 7), [True] * depth).backward()
            if not skipped_step:
                torch.optim.SGD(each.parameters(), 0.1, weight_decay=1).step()
            each.zero_grad()
    assert_same_weights(model, plain, 1e-2)


@on_ranks()
def test_fsdp1_refuses_replicas_without_shards():
    with pytest.raises(ValueError, match="would not average"):
        pair("fsdp1", mesh=(2, 1))


@each_mode
@on_ranks()
def test_zeros_for_a_skipped_step_do_not_give_an_unused_parameter_a_gradient(mode):
    net, plain = Net(), Net()
    for each in (model := shard(net, net.blocks, mode=mode), plain):
        with no_sync(model):
            each(torch.ones(2, 7), [False, True, False, False]).backward()
        each.zero_grad(set_to_none=False)
        each(torch.ones(2, 7), [False] * 4).backward()
        torch.optim.SGD(each.parameters(), 0.1, weight_decay=1).step()
    assert_same_weights(model, plain)


@pytest.mark.parametrize("mode", MODES[:2])
@on_ranks()
def test_parameters_that_are_replaced_after_sharding_train(mode):
    model, reference = pair(mode, Model(depth=1))
    model.blocks.load_state_dict(model.blocks.state_dict(), assign=True)
    with no_sync(model):
        local_loss(model, batch()).backward()
    model.zero_grad()
    assert_trains_alike(model, reference)


class Rotating(nn.Linear):
    def forward(self, x, angles):
        return super().forward(x), angles


@each_mode
@on_ranks()
def test_inputs_need_not_be_cast(mode):
    angles = torch.arange(1001.0, 1005.0)
    model = shard(Rotating(4, 4), [], mode=mode, param_dtype=torch.bfloat16, cast_inputs=False)
    result, seen = model(torch.ones(4).bfloat16(), angles)
    assert result.dtype == torch.bfloat16
    assert torch.equal(seen, angles)
    with pytest.raises(ValueError, match="already sharded"):
        shard(model, [], mode=mode, param_dtype=torch.bfloat16)


@each_mode
@on_ranks()
def test_an_optimizer_from_before_sharding_is_refused(mode):
    net = Model()
    early = torch.optim.Adagrad(net.parameters())
    local_loss(shard(net, net.blocks, mode=mode), batch()).backward()
    with pytest.raises(RuntimeError, match=r"Make the optimizer after shard\(\)"):
        early.step()


@pytest.mark.parametrize("mode", [FSDP1])
@on_ranks()
def test_but_one_without_state_trains_where_the_parameters_stay(mode):
    net = Model()
    reference, early = copy.deepcopy(net), torch.optim.SGD(net.parameters(), 1.0)
    local_loss(model := shard(net, net.blocks, mode=mode), batch()).backward()
    backward_in_one_process(reference)
    early.step(), torch.optim.SGD(reference.parameters(), 1.0).step()
    assert_same_weights(model, reference)
