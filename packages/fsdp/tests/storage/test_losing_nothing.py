"""All that optimizers and schedulers store comes back, and damage never does."""

import collections
import copy
import errno
import os
import random

import numpy as np
import pytest
import torch
import transformers
from torch import nn, optim
from torch.optim import lr_scheduler

from fsdp_models import Model, assert_same_weights, batch, each_mode, local_loss, pair
from leantrain_fsdp import full_state_dict, load_checkpoint, save_checkpoint
from leantrain_fsdp._storage import checksums
from processes import on_ranks


class Factored(optim.Optimizer):
    """Like Adafactor, which torch cannot run on shards, it keeps a sum over each weight's rows."""

    def __init__(self, parameters):
        super().__init__(parameters, {})

    def step(self, closure):
        closure()
        for parameter in self.param_groups[0]["params"]:
            if parameter.grad is not None:
                state = self.state[parameter]
                squares = parameter.grad.square()
                state["sums"] = state.get("sums", 0) + (squares.sum(0) if squares.ndim > 1 else squares)
                parameter.data -= 0.01 * parameter.grad / (state["sums"].sqrt() + 1)


OPTIMIZERS = {
    "factored": Factored,
    **{name: kind for name, kind in vars(optim).items() if isinstance(kind, type) and name != "Optimizer"},
    "SGD": lambda parameters: optim.SGD(parameters, 0.1, momentum=0.9),
    "a tensor as the rate": lambda parameters: optim.Adam(parameters, torch.tensor(0.01), amsgrad=True),
    "transformers' Adafactor": lambda parameters: transformers.Adafactor(parameters, weight_decay=0.1),
}
SCHEDULERS = {
    "OneCycleLR": lambda optimizer: lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=9),
    "CyclicLR": lambda optimizer: lr_scheduler.CyclicLR(optimizer, 0.01, 0.1, 2),
    "MultiStepLR": lambda optimizer: lr_scheduler.MultiStepLR(optimizer, [1, 4]),
    "NumPy's": lambda optimizer: lr_scheduler.LambdaLR(optimizer, lambda step: np.cos(step / 9)),
    "transformers'": lambda optimizer: transformers.get_cosine_schedule_with_warmup(optimizer, 2, 9),
}


def layers(dtype=torch.float32, sparse=False):
    if sparse:
        return nn.Embedding(4, 5, sparse=True, dtype=dtype)
    return nn.Sequential(nn.Embedding(4, 5), nn.Linear(5, 3, bias=False)).to(dtype)


def train(model, optimizer, scheduler=None, loss=lambda model: model(torch.arange(4)).sin().sum()):
    @torch.enable_grad()
    def closure():
        optimizer.zero_grad()
        (value := loss(model)).backward()
        return value

    for _ in range(3):
        optimizer.step(closure)
        if scheduler:
            scheduler.step()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_each_optimizer_goes_on_with_the_same_bits(name, dtype, tmp_path):
    models = [layers(dtype, sparse=name == "SparseAdam") for _ in range(3)]
    undisturbed = copy.deepcopy(models[0])
    runs = [(model, OPTIMIZERS[name](model.parameters())) for model in (*models, undisturbed)]
    save_checkpoint(tmp_path, *runs[0])
    load_checkpoint(tmp_path, *runs[1])
    train(*runs[1])
    save_checkpoint(tmp_path, *runs[1])
    load_checkpoint(tmp_path, *runs[2])
    train(*runs[2])
    train(*runs[3]), train(*runs[3])
    torch.testing.assert_close(
        models[2].state_dict(), undisturbed.state_dict(), rtol=0, atol=0, equal_nan=True
    )


@pytest.mark.version_sensitive
@pytest.mark.parametrize("name", SCHEDULERS)
def test_each_scheduler_goes_on(name, tmp_path):
    models = layers(), layers()
    optimizers = [optim.AdamW(model.parameters()) for model in models]
    train(models[0], optimizers[0], first := SCHEDULERS[name](optimizers[0]))
    save_checkpoint(tmp_path, models[0], optimizers[0], first.state_dict())
    load_checkpoint(tmp_path, models[1], optimizers[1])
    assert optimizers[1].state_dict()["param_groups"] == optimizers[0].state_dict()["param_groups"]
    second = SCHEDULERS[name](optimizers[1])
    second.load_state_dict(load_checkpoint(tmp_path, models[1], optimizers[1]))
    for run in zip(models, optimizers, (first, second), strict=True):
        train(*run)
    torch.testing.assert_close(models[1].state_dict(), models[0].state_dict(), rtol=0, atol=0)


@pytest.mark.repeat(when=lambda name, **_: name in ("SGD", "NAdam"))
@pytest.mark.parametrize("name", ["SGD", "Adagrad", "NAdam", "factored"])
@each_mode
@on_ranks()
def test_sharded_optimizers_go_on(mode, name, tmp_path):
    (first, reference), (second, _) = pair(mode), pair(mode)
    optimizers = [OPTIMIZERS[name](model.parameters()) for model in (first, second)]
    options = {"loss": lambda model: local_loss(model, batch())}
    train(first, optimizers[0], **options)
    save_checkpoint(tmp_path, first, optimizers[0])
    load_checkpoint(tmp_path, second, optimizers[1])
    train(first, optimizers[0], **options), train(second, optimizers[1], **options)
    if state := full_state_dict(first):
        reference.load_state_dict(state)
    assert_same_weights(second, reference)


def test_a_frozen_parameter_keeps_its_state(tmp_path):
    models = layers(), layers()
    optimizers = [optim.AdamW(model.parameters()) for model in models]
    train(models[0], optimizers[0])
    save_checkpoint(tmp_path, models[0].requires_grad_(False), optimizers[0])
    load_checkpoint(tmp_path, models[1].requires_grad_(False), optimizers[1])
    torch.testing.assert_close(*(optimizer.state_dict()["state"] for optimizer in optimizers))
    assert not models[1][0].weight.requires_grad


def test_another_kind_of_optimizer_is_refused_and_nothing_changes(tmp_path):
    save_checkpoint(tmp_path, saved := layers(), optim.SGD(saved.parameters()))
    before = copy.deepcopy(model := layers())
    with pytest.raises(ValueError, match="another kind of optimizer, which had no betas"):
        load_checkpoint(tmp_path, model, optim.Adam(model.parameters()))
    torch.testing.assert_close(model.state_dict(), before.state_dict(), rtol=0, atol=0)


def test_groups_that_were_merged_are_refused(tmp_path):
    model = layers()
    save_checkpoint(tmp_path, model, optim.SGD([{"params": [each]} for each in model.parameters()]))
    with pytest.raises(ValueError, match="parameter groups are not those"):
        load_checkpoint(tmp_path, model, optim.SGD(model.parameters()))


class WithExtraState(nn.Linear):
    notes = None

    def get_extra_state(self):
        return self.notes

    def set_extra_state(self, notes):
        self.notes = notes


@pytest.mark.parametrize("value", [{}, {"n": 3, "by step": {1: [0.5]}, "none": {}}, [1, {}], "text"], ids=str)
def test_any_plain_value_comes_back_from_a_module_a_group_and_extra(value, tmp_path):
    saved, model = WithExtraState(2, 2), WithExtraState(2, 2)
    saved.notes = value
    save_checkpoint(tmp_path, saved, optim.SGD([{"params": saved.parameters(), "notes": value}]), value)
    extra = load_checkpoint(tmp_path, model, optimizer := optim.SGD(model.parameters()))
    assert extra == model.notes == optimizer.param_groups[0]["notes"] == value


def test_subclasses_in_extra_come_back_as_their_bases(tmp_path):
    extra = {"torch": torch.__version__, np.int64(5): collections.defaultdict(list, a=[np.float64(1)])}
    save_checkpoint(tmp_path, model := layers(), extra=extra)
    assert load_checkpoint(tmp_path, model) == {"torch": str(torch.__version__), 5: {"a": [1.0]}}


@pytest.mark.version_sensitive
@pytest.mark.parametrize("use_orig_params", [True, False])
@on_ranks()
def test_fsdp1_resumes_beside_a_parameter_that_was_never_used(use_orig_params, tmp_path):
    runs, options = [], {"loss": lambda model: local_loss(model, batch())}
    for _ in range(2):
        (plain := Model()).blocks[0].unused = nn.Linear(2, 2)
        plain.blocks[1].first = nn.Parameter(torch.ones(3))  # FSDP1 goes by a unit's first parameter.
        model, reference = pair("fsdp1", plain, use_orig_params=use_orig_params)
        runs.append((model, optim.AdamW(model.parameters())))
    train(*runs[0], **options)
    save_checkpoint(tmp_path, *runs[0])
    load_checkpoint(tmp_path, *runs[1])
    train(*runs[0], **options), train(*runs[1], **options)
    if state := full_state_dict(runs[0][0]):
        reference.load_state_dict(state)
    assert_same_weights(runs[1][0], reference)


def test_what_would_not_load_does_not_save(tmp_path):
    optimizer = optim.SGD([{"params": (model := layers()).parameters(), "rule": print}])
    with pytest.raises(TypeError, match=r"optimizer\['param_groups'\]\[0\]\['rule'\].*running code"):
        save_checkpoint(tmp_path, model, optimizer)
    with pytest.raises(TypeError, match=r"extra\[0\] is of the type object"):
        save_checkpoint(tmp_path, model, extra=[object()])
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("count", [100, pytest.param(500, marks=pytest.mark.repeat)])
def test_no_flipped_bit_or_truncation_loads(count, tmp_path):
    train(saved := layers(), optimizer := optim.AdamW(saved.parameters()))
    save_checkpoint(tmp_path, saved, optimizer, extra := {"step": 12345, 7: (0.5,)})
    files, draw = sorted(path for path in tmp_path.rglob("*") if path.is_file()), random.Random(0)
    refused = 0
    for _ in range(count):
        content = bytearray(good := (path := draw.choice(files)).read_bytes())
        place = draw.randrange(len(good))
        content[place] ^= 1 << draw.randrange(8)
        path.write_bytes(content if draw.random() < 0.8 else good[:place])
        expected = copy.deepcopy(model := layers())
        try:
            assert load_checkpoint(tmp_path, model, optim.AdamW(model.parameters())) == extra
            expected = saved  # only white space in the manifest has changed
        except ValueError:
            refused += 1
        torch.testing.assert_close(model.state_dict(), expected.state_dict(), rtol=0, atol=0)
        path.write_bytes(good)
    assert refused > 0.95 * count


def test_a_checksum_sees_moved_words_and_flips_that_cancel(tmp_path, monkeypatch):
    monkeypatch.setattr(checksums, "_PIECES_A_RUN", 2)
    words, piece = np.arange(checksums._PIECE // 8 * 5 + 3), checksums._PIECE // 8
    variants = [words, words[:-1], np.append(words, 0)]
    for first, second in ((0, 1), (0, checksums._COLUMNS), (0, piece), (1, 2 * piece + 1), (0, -1)):
        (swapped := words.copy())[[first, second]] = words[[second, first]]
        (flipped := words.copy())[[first, second]] ^= np.int64(-(2**63))
        variants += [swapped, flipped]
    for index, variant in enumerate(variants):
        variant.tofile(tmp_path / str(index))
    assert len(set(checksums.checksums_of(tmp_path, map(str, range(len(variants)))).values())) == len(
        variants
    )


@on_ranks()
def test_damage_in_one_ranks_file_raises_on_all(tmp_path):
    model, reference = pair("fsdp1")
    save_checkpoint(tmp_path, pair("fsdp1")[0])
    if torch.distributed.get_rank() == 0:
        path = next(tmp_path.glob("*/__1_*"))
        path.write_bytes(path.read_bytes()[:-999].ljust(path.stat().st_size, b"\0"))
    with pytest.raises(ValueError, match=r"__1_0\.distcp differs from its checksum"):
        load_checkpoint(tmp_path, model)
    assert_same_weights(model, reference, 0)


def test_a_failed_save_raises_its_cause_and_leaves_the_last_one_alone(tmp_path, monkeypatch):
    def full(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    save_checkpoint(tmp_path, Model(), extra=1)
    before = sorted(tmp_path.rglob("*"))
    (tmp_path / f"shards-{'0' * 32}").mkdir()  # as a killed save leaves it
    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", full)
        with pytest.raises(OSError, match="No space"):
            save_checkpoint(tmp_path, Model(), extra=2)
    assert sorted(tmp_path.rglob("*")) == before
    assert load_checkpoint(tmp_path, Model()) == 1
