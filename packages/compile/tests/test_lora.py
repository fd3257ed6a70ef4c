"""`fuse_lora` gives PEFT's own results and gradients, in fewer passes over the wide tensors."""

import copy
import functools
import pickle

import peft
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.autograd import forward_ad
from torch.utils import checkpoint
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import FlopCounterMode

from devices import DEVICE, IS_SIMULATED
from leantrain_compile import fuse_lora, torch_at_least, unfuse_lora

pytestmark = [pytest.mark.version_sensitive, pytest.mark.any_device]


def adapted(dtype=torch.float32, has_bias=True, **options):
    model = nn.Sequential(nn.Linear(16, 48, has_bias), nn.Tanh(), nn.Linear(48, 16, has_bias)).to(
        DEVICE, dtype
    )
    config = peft.LoraConfig(r=4, lora_alpha=12, target_modules=["0", "2"], **options)
    model = peft.get_peft_model(model, config)
    for name, weight in model.named_parameters():
        if "lora_B" in name:
            nn.init.normal_(weight, std=0.3)
    return model.train()


def outcome(model, x, autocast=False):
    torch.manual_seed(1)
    x = x.detach().requires_grad_()
    with torch.autocast(DEVICE.type, torch.bfloat16, enabled=autocast):
        y = model(x)
    trained = [each for each in model.parameters() if each.requires_grad]
    return y, *torch.autograd.grad(y.float().square().sum(), [x, *trained], allow_unused=True)


def assert_like_peft(model, x, tolerance=1e-5, **options):
    fused = fuse_lora(copy.deepcopy(model))
    for actual, expected in zip(outcome(fused, x, **options), outcome(model, x, **options), strict=True):
        assert (actual is None) == (expected is None)
        if expected is not None:
            assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
            assert (actual - expected).float().norm() <= tolerance * expected.float().norm()


def tokens(*shape, dtype=torch.float32):
    return torch.randn(*shape, 16, dtype=dtype).to(DEVICE)


@given(
    shape=st.lists(st.integers(0, 4), max_size=3),
    has_bias=st.booleans(),
    options=st.sampled_from(
        [{}, {"lora_dropout": 0.3}, {"bias": "all"}, {"use_rslora": True}, {"use_dora": True}]
    ),
)
def test_any_shape_and_kind_of_adapter(shape, has_bias, options):
    assert_like_peft(adapted(has_bias=has_bias, **options), tokens(*shape))


@pytest.mark.parametrize("dropout", [0.0, 0.3])
@pytest.mark.parametrize(
    ("dtype", "autocast"), [(torch.float32, True), (torch.bfloat16, True), (torch.bfloat16, False)]
)
def test_mixed_precision(dtype, autocast, dropout):
    model = adapted(dtype, lora_dropout=dropout)
    assert_like_peft(model, tokens(4, 16, dtype=dtype), tolerance=2e-2, autocast=autocast)


class WideResults(TorchDispatchMode):
    """Counts the tensors as wide as a layer that operators allocate for 10 tokens."""

    count = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **(kwargs or {}))
        is_new = not (op.is_view or "view" in str(op))
        self.count += is_new and result.numel() in (160, 480)
        return result


def test_it_makes_fewer_wide_tensors_with_the_same_flops():
    def counts(model):
        x = tokens(2, 5).requires_grad_()
        upstream = torch.ones_like(x)
        with WideResults() as wide:
            model(x).backward(upstream)
        with FlopCounterMode(display=False) as flops:
            model(x).backward(upstream)
        return wide.count, flops.get_total_flops()

    wide, flops = counts(adapted())
    assert (wide, counts(fuse_lora(adapted()))) == (18, (10, flops))


def test_unless_a_mode_watches_it_adds_in_place():
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        outcome(fuse_lora(adapted()), tokens(2, 5))
    assert sum(event.name == "aten::addmm_" for event in profile.events()) == 4


@pytest.mark.skipif(not torch_at_least("2.5"), reason="torch has no selective checkpoints")
def test_under_a_selective_checkpoint_that_caches_the_products():
    products = [torch.ops.aten.mm.default, torch.ops.aten.addmm.default]
    contexts = functools.partial(checkpoint.create_selective_checkpoint_contexts, products)
    model, x = adapted(), tokens(2, 5)
    fused = fuse_lora(copy.deepcopy(model))
    fused.forward = functools.partial(
        checkpoint.checkpoint, fused.forward, use_reentrant=False, context_fn=contexts
    )
    torch.testing.assert_close(outcome(fused, x), outcome(model, x), rtol=1e-4, atol=1e-4)


def test_narrow_adapters_do_not_round_the_result_of_a_wide_layer():
    model, x = adapted(), tokens(5)
    for name, weight in model.named_parameters():
        if "lora_" in name:
            weight.data = (weight * 1e-3).bfloat16()
    torch.testing.assert_close(fuse_lora(copy.deepcopy(model))(x), model(x))


def test_under_autocast_backward_keeps_no_copy_of_a_16_bit_input():
    def storages(model):
        saved = []
        with (
            torch.autocast(DEVICE.type, torch.bfloat16),
            torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t),
        ):
            model(tokens(10, dtype=torch.bfloat16).requires_grad_())
        return len({each.untyped_storage().data_ptr() for each in saved if each.numel() == 480})

    assert (storages(adapted(torch.bfloat16)), storages(fuse_lora(adapted(torch.bfloat16)))) == (2, 1)


def test_adapters_that_are_switched_off_merged_or_several():
    model, x = adapted(), tokens(3)
    fused = fuse_lora(copy.deepcopy(model))
    with model.disable_adapter(), fused.disable_adapter():
        assert torch.equal(fused(x), model(x))
    fused.merge_adapter()
    torch.testing.assert_close(fused(x), model(x))
    model.add_adapter("other", peft.LoraConfig(r=2, target_modules=["0"], init_lora_weights=False))
    for active in (["other"], ["default", "other"]):
        model.base_model.set_adapter(active)
        assert_like_peft(model, x)


@pytest.mark.parametrize("path", ["base_layer", "lora_A.default", "lora_B.default"])
def test_a_hook_inside_the_layer_still_acts(path):
    model = adapted()
    model.base_model.model[0].get_submodule(path).register_forward_hook(lambda _, args, out: 2 * out)
    assert_like_peft(model, tokens(2, 3))


@pytest.mark.skipif(
    IS_SIMULATED, reason="the simulated device crashes in forward mode, also without adapters"
)
def test_second_and_forward_derivatives():
    def derivatives(model):
        trained = [each for each in model.parameters() if each.requires_grad]
        first = torch.autograd.grad(model(x).square().sum(), [x, *trained], create_graph=True)
        second = torch.autograd.grad(sum(each.square().sum() for each in first), [x, *trained])
        with forward_ad.dual_level():
            tangent = forward_ad.unpack_dual(model(forward_ad.make_dual(x, x.detach()))).tangent
        batched = torch.autograd.functional.jacobian(model, x, vectorize=True)
        return second, tangent, batched, torch.func.jacrev(model)(x)

    model, x = adapted(torch.float64), tokens(3, dtype=torch.float64).requires_grad_()
    torch.testing.assert_close(derivatives(fuse_lora(copy.deepcopy(model))), derivatives(model))


def test_it_survives_pickling_and_comes_off():
    model, x = adapted().base_model.model, tokens(3)
    names, kind = list(model.state_dict()), type(model[0])
    copied = pickle.loads(pickle.dumps(fuse_lora(fuse_lora(model))))
    assert "AdaptedLinear" in type(copied(x).grad_fn.next_functions[0][0]).__name__
    assert list(copied.state_dict()) == names
    assert type(unfuse_lora(copied)[0]) is kind


def test_a_model_without_adapters_is_refused():
    with pytest.raises(ValueError, match="get_peft_model first"):
        fuse_lora(nn.Linear(2, 2))
