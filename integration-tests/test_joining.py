"""The packages stack on one module in any order, copy and pickle there, and come off in any order."""

import contextlib
import copy
import inspect
import itertools
import pickle

import accelerate.hooks
import pytest
import torch
from torch import nn

from fsdp_models import FSDP1, FSDP2, TRACED, assert_same_gradients
from leantrain_compile import compile_model, compile_report, uncompile_model
from leantrain_fsdp import shard
from leantrain_head import chunk_head, unchunk_head
from leantrain_sac import Policy, apply_policy, policy_report, remove_policy
from processes import on_ranks
from released_models import LanguageModel, batch

pytestmark = pytest.mark.version_sensitive

# Each acts on the root, and has its undoing.
TRANSFORMS = {
    "head": (lambda model: chunk_head(model, chunk_bytes=2**14), unchunk_head),
    "sac": (lambda model: apply_policy([model], Policy()), lambda model: remove_policy([model])),
    "compile": (lambda model: compile_model(model, whole_model=True, backend="aot_eager"), uncompile_model),
}


def orders(*lengths):
    """But for the one that is refused."""
    every = (order for length in lengths for order in itertools.permutations(TRANSFORMS, length))
    return [order for order in every if ("compile", "head") not in itertools.combinations(order, 2)]


def with_transforms(model, order):
    for name in order:
        TRANSFORMS[name][0](model)
    return model


def at_work(model, root=None):
    """The names of the transforms that act in a step."""
    root, found = model if root is None else root, set()
    with contextlib.suppress(ValueError):  # there is no policy
        rows = policy_report(model, [root], lambda: model(*batch())[0].backward()).blocks[0]
        found |= {"sac" for row in rows if row.op == "aten.tanh" and not row.saved}
    if type(model(*batch())[1]) is not torch.Tensor:
        found.add("head")
    with contextlib.suppress(ValueError):  # nothing is compiled
        found |= {"compile" for _ in compile_report(model).compiled_blocks}
    return found


def gradients(model):
    return torch.autograd.grad(model(*batch())[0], list(model.parameters()))


def assert_has(model, reference, names):
    torch.testing.assert_close(gradients(model), gradients(reference))
    assert at_work(model) == set(names)
    assert inspect.signature(model.forward) == inspect.signature(reference.forward)
    assert (type(model).__name__, type(model).__module__) == ("LanguageModel", "released_models")


def traces_of(model):
    def attributes(module):
        return {name for name, value in vars(module).items() if value is not None}

    return [(type(module), attributes(module), len(module._forward_pre_hooks)) for module in model.modules()]


@pytest.mark.repeat(when=lambda order: len(order) == 3 and order != ("head", "sac", "compile"))
@pytest.mark.parametrize("order", orders(2, 3), ids="-".join)
def test_they_come_off_in_any_order(order):
    reference = LanguageModel()
    for undoing in itertools.permutations(order):
        model = with_transforms(copy.deepcopy(reference), order)
        for done, name in enumerate(undoing, 1):
            TRANSFORMS[name][1](model)
            left = [other for other in order if other not in undoing[:done]]
            assert traces_of(model) == traces_of(with_transforms(copy.deepcopy(reference), left))
            if "compile" not in left or undoing == order:  # each compiled model costs a graph
                assert_has(model, reference, left)


@pytest.mark.repeat(when=lambda order, duplicate: (duplicate is copy.deepcopy) == (order[0] < order[1]))
@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
@pytest.mark.parametrize("order", orders(2), ids="-".join)
def test_a_copy_has_both_and_loses_them_alone(order, duplicate):
    reference = LanguageModel()
    original = with_transforms(copy.deepcopy(reference), order)
    before, model = traces_of(original), duplicate(original)
    assert traces_of(model) == before
    assert_has(model, reference, order)
    for name in order:
        TRANSFORMS[name][1](model)
    assert (traces_of(model), traces_of(original)) == (traces_of(reference), before)
    assert all(parameter.grad is None for parameter in original.parameters())


def test_undoing_what_was_never_done_leaves_the_others():
    reference = LanguageModel()
    for done, undone in itertools.permutations(TRANSFORMS, 2):
        before = traces_of(model := with_transforms(copy.deepcopy(reference), [done]))
        TRANSFORMS[undone][1](model)
        assert traces_of(model) == before


def test_chunking_a_model_that_is_compiled_whole_is_refused():
    before = traces_of(model := with_transforms(LanguageModel(), ["sac", "compile"]))
    with pytest.raises(RuntimeError, match="Call chunk_head first"):
        chunk_head(model)
    assert traces_of(model) == before


@pytest.mark.parametrize("chunk_first", [False, True])
def test_a_policy_on_the_projection_that_head_has_joined(chunk_first):
    reference = LanguageModel()
    model = with_transforms(copy.deepcopy(reference), ["head"] * chunk_first)
    apply_policy([model.head], Policy())
    model = pickle.loads(pickle.dumps(with_transforms(model, ["head"])))
    assert_has(model, reference, ["head"])
    remove_policy([model.head])
    assert_has(model, reference, ["head"])
    assert type(unchunk_head(model).head) is nn.Linear


@pytest.mark.parametrize("name", ["head", "sac"])
def test_beneath_a_class_of_torchs_a_mixin_stays_and_does_nothing(name):
    reference = LanguageModel()
    model = with_transforms(copy.deepcopy(reference), ["sac", "head"])
    model.register_buffer("scale", torch.ones(1))
    nn.utils.parametrize.register_parametrization(model, "scale", nn.Identity())
    TRANSFORMS[name][1](model)
    assert at_work(model) == {"head", "sac"} - {name}
    assert at_work(with_transforms(model, [name])) == {"head", "sac"}
    nn.utils.parametrize.remove_parametrizations(model, "scale")
    assert type(remove_policy([unchunk_head(model)])[0]) is LanguageModel


@pytest.mark.parametrize("name", ["head", "sac"])
def test_accelerates_hook_follows_the_class(name):
    reference = LanguageModel()
    model = with_transforms(copy.deepcopy(reference), ["sac", "head"])
    accelerate.hooks.add_hook_to_module(model, accelerate.hooks.AlignDevicesHook("cpu"))
    TRANSFORMS[name][1](model)
    torch.testing.assert_close(gradients(model), gradients(reference))
    assert (type(model(*batch())[1]) is torch.Tensor) == (name == "head")


@pytest.mark.repeat(when=lambda mode: mode != "fsdp2")
@pytest.mark.parametrize("mode", [FSDP2, TRACED, FSDP1])
@on_ranks()
def test_they_come_off_a_sharded_module_and_sharding_stays(mode):
    for order in itertools.permutations(("head", "sac", "fsdp")):
        model = root = copy.deepcopy(reference := LanguageModel())
        for name in order:
            if name == "fsdp":
                model = shard(root, root.blocks if mode == "traced" else [], mode=mode)
            else:
                TRANSFORMS[name][0](root)
        left = [name for name in order if name != "fsdp"]
        for _ in range(3):
            assert at_work(model, root) == set(left), (order, left)
            for each in (model, reference):
                each(*batch())[0].backward()
            assert_same_gradients(model, reference, 1e-4)
            if left:
                TRANSFORMS[left.pop(0)][1](root)


@pytest.mark.parametrize("mode", [FSDP2, FSDP1])
@on_ranks()
def test_a_policy_around_modules_that_free_their_weights_is_refused(mode):
    root = with_transforms(LanguageModel(), ["sac"])
    model = shard(root, root.blocks, mode=mode)
    with pytest.raises(RuntimeError, match="contains sharded modules, give the policy to those"):
        model(*batch())[0].backward()
