"""Deferred logits must be indistinguishable from real ones."""

import copy
import io
import warnings

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

from head_reference import Allocations, assert_matches, gemm_flops, problem
from leantrain_head import FullLogitsWarning, linear_logits

pytestmark = pytest.mark.version_sensitive
reads_values = pytest.mark.filterwarnings("ignore::leantrain_head.FullLogitsWarning")


def deferred(hidden, weight, bias=None):
    return linear_logits(hidden, weight, bias, chunk_bytes=8192)


def loss_of(logits):
    flat = logits.reshape(-1, logits.size(-1))
    return F.cross_entropy(flat, torch.arange(len(flat)) % flat.shape[-1])


def scaled_in_place(logits):
    logits = logits.clone()
    logits /= 3
    return logits.mul_(0.5).tanh_() * 3


FUSED = {
    "scale": lambda x: 0.5 * x * 3 / 2,
    "negative scale": lambda x: x * -1.5,
    "tensor scale": lambda x: x / torch.tensor(2.0),
    "cap": lambda x: torch.tanh(x / 2.0) * 2.0,
    "in place": scaled_in_place,
    "casts": lambda x: x.double().float().to(x.device).type_as(x).contiguous(),
    "shift": lambda x: x[..., :-1, :].contiguous(),
    "transposed": lambda x: x.transpose(0, -2).contiguous(),
    "flatten": lambda x: x.flatten(0, -2).unsqueeze(0),
    "fewer classes": lambda x: x[..., : x.shape[-1] - 2],
    "mask": lambda x: x[torch.arange(x.shape[:-1].numel()).view(x.shape[:-1]) % 7 != 3][None],
}
GENERAL = {
    "per class": lambda x: x + torch.linspace(0, 1, x.shape[-1]).to(x.dtype),
    "per token": lambda x: torch.linspace(1, 2, x.shape[-2])[:, None].to(x.dtype) * x,
    "clamp": lambda x: x.clamp(min=-1, max=2),
    "ruled out": lambda x: x.masked_fill(torch.arange(x.shape[-1]) == 5, -30.0),
    "used twice": lambda x: x / (1 + x.abs()),
    "straight through": lambda x: x + (x.relu() - x).detach(),
    "log-softmax": lambda x: -F.log_softmax(x, dim=-1),
    "reversed": lambda x: 1 - x,
}
OPERATIONS = FUSED | GENERAL


@pytest.mark.slow
@settings(max_examples=80)
@given(st.lists(st.sampled_from(sorted(OPERATIONS)), max_size=4))
def test_any_chain_of_row_wise_operations_is_exact_and_chunked(names):
    def through(project):
        def run(*args):
            logits = project(*args)
            for name in names:
                logits = OPERATIONS[name](logits)
            return loss_of(logits)

        return run

    torch.manual_seed(0)
    hidden, weight, _, bias = problem((2, 20), 4, 129)
    assert_matches(through(deferred), through(F.linear), hidden, weight, bias, tolerance=1e-4)
    with Allocations() as allocations:
        through(deferred)(hidden, weight, bias).backward()
    assert max(allocations.sizes) <= 8192 / 4


@pytest.mark.parametrize("name", FUSED)
def test_scales_caps_and_selections_take_three_gemms(name):
    hidden, weight, _, bias = problem((2, 20))
    flops = gemm_flops(lambda: loss_of(FUSED[name](linear_logits(hidden, weight, bias))).backward())
    assert flops == 3 * 2 * 16 * FUSED[name](F.linear(hidden, weight)).numel()


@pytest.mark.parametrize(
    "reduce",
    [
        lambda x: x.logsumexp(dim=-1),
        lambda x: torch.sum(x, 2, True),
        lambda x: x.softmax(-1).amax(-1),
        lambda x: x.log_softmax(-1).gather(-1, torch.arange(80).view(2, 20, 2)),
        lambda x: F.nll_loss(x.flatten(0, 1).log_softmax(1), torch.arange(40), reduction="none"),
        lambda x: x.mean(-1) * x.argmax(-1),
    ],
)
def test_reductions_over_classes_are_chunked(reduce):
    hidden, weight, _, bias = problem((2, 20))
    assert_matches(lambda *a: reduce(deferred(*a)), lambda *a: reduce(F.linear(*a)), hidden, weight, bias)


def test_learned_constants_get_their_gradients():
    def run(project):
        return lambda h, w, scale, shift: (
            loss_of(project(h, w) * scale.exp()) + loss_of(project(h, w) + shift)
        )

    hidden, weight, _, bias = problem()
    assert_matches(run(deferred), run(F.linear), hidden, weight, torch.tensor(0.3, requires_grad=True), bias)


class Doubled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, logits):
        return logits * 1.0

    @staticmethod
    def backward(ctx, upstream):
        return 2 * upstream


def write_through_a_view(logits):
    flat, copied = logits.view(-1, logits.shape[-1]), logits * 2
    logits[:, 1:][..., 7] = -5.0
    return loss_of(flat) + loss_of(copied)


def scale_after_taking_a_view(logits):
    last = logits[:, -1]
    logits *= 2
    return last


def hooked(logits):
    logits.register_hook(lambda gradient: gradient * 3)
    return loss_of(logits)


@reads_values
@pytest.mark.parametrize(
    "use",
    [
        lambda x: x.sum(),
        lambda x: x.mT,
        lambda x: x[..., 3],
        lambda x: x.cumsum(1),
        lambda x: x.log_softmax(1),
        lambda x: x.view(2, -1),
        lambda x: torch.cat([x, x * 2]),
        lambda x: x - x[:, :1],
        lambda x: F.cross_entropy(x.transpose(1, 2), torch.ones(2, 20, dtype=torch.long)),
        lambda x: F.cross_entropy(x[0], x[1].softmax(-1)),
        lambda x: loss_of(Doubled.apply(x)),
        write_through_a_view,
        scale_after_taking_a_view,
        hooked,
    ],
)
def test_any_other_use_computes_the_values(use):
    hidden, weight, _, _ = problem((2, 20))
    assert_matches(lambda *a: use(deferred(*a)), lambda *a: use(F.linear(*a)), hidden, weight)


def saved_and_loaded(logits):
    file = io.BytesIO()
    torch.save(logits, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


@pytest.mark.parametrize(
    "read",
    [
        lambda x: torch.tensor(x.tolist()),
        lambda x: torch.from_numpy(x.numpy()),
        lambda x: torch.as_tensor(x, dtype=torch.float64).float(),
        lambda x: torch.empty(x.shape).copy_(x),
        lambda x: torch.stack(list(x)),
        lambda x: x.data,
        copy.deepcopy,
        saved_and_loaded,
    ],
)
def test_every_way_of_reading_gives_the_values(read):
    hidden, weight, _, _ = problem()
    with torch.no_grad():
        torch.testing.assert_close(read(deferred(hidden, weight)), F.linear(hidden, weight))


def test_metadata_computes_nothing():
    hidden, weight, _, _ = problem((2, 20))
    logits = deferred(hidden, weight)

    def inspect():
        assert (logits.shape, logits.dtype, logits.device) == ((2, 20, 129), torch.float32, hidden.device)
        assert (len(logits), logits.ndim, logits.size(-1), logits.requires_grad) == (2, 3, 129, True)
        assert not logits.detach().requires_grad

    assert gemm_flops(inspect) == 0


def test_values_are_computed_once_and_the_reason_is_given_once():
    logits = deferred(*problem()[:2])
    with pytest.warns(FullLogitsWarning, match="`cumsum`"):
        logits.cumsum(0)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert gemm_flops(lambda: logits.cumsum(0)) == 0


@reads_values
def test_grad_and_autocast_modes_are_those_of_the_forward():
    hidden, weight, _, _ = problem()
    with torch.autocast("cpu", torch.bfloat16):
        logits, expected = deferred(hidden, weight), F.linear(hidden, weight)
    with torch.no_grad():
        torch.testing.assert_close(logits, expected)
        frozen = deferred(hidden, weight)
    assert logits.sum().requires_grad
    assert not loss_of(frozen).requires_grad
    assert not frozen.sum().requires_grad


@pytest.mark.parametrize(
    "change",
    [
        lambda h, w: torch.optim.SGD([w], lr=1e-3).step(),
        lambda h, w: torch.optim.AdamW([w], fused=True).step(),
        lambda h, w: w.data.neg_(),
        lambda h, w: w.data.copy_(w.data.flip(0)),
        lambda h, w: setattr(w, "data", w.data.double()),
        lambda h, w: w.untyped_storage().resize_(0),
        lambda h, w: h.data[3, 3].add_(1e-6),
    ],
    ids=["sgd", "fused adam", "through data", "rows swapped", "cast", "freed", "hidden"],
)
@pytest.mark.parametrize("read", [loss_of, torch.Tensor.tolist, lambda x: x[1:].argmax(-1)])
def test_stale_logits_raise(change, read):
    hidden, weight, _, _ = problem()
    logits = deferred(hidden, weight)
    loss_of(logits).backward()
    change(hidden, weight)
    with pytest.raises(RuntimeError, match="before the optimizer step"):
        read(logits)


def test_values_read_in_time_stay_readable():
    hidden, weight, _, _ = problem()
    with torch.no_grad():
        logits, expected = deferred(hidden, weight), F.linear(hidden, weight)
        logits.sum()
        weight += 1
    torch.testing.assert_close(logits, expected)


@pytest.mark.parametrize("name", ["cap", "clamp"])
def test_a_compiled_loss_takes_deferred_logits(name):
    compiled = torch.compile(lambda logits: loss_of(OPERATIONS[name](logits)), backend="aot_eager")
    hidden, weight, _, bias = problem((2, 20))
    reference = lambda *a: loss_of(OPERATIONS[name](F.linear(*a)))  # noqa: E731
    assert_matches(lambda *a: compiled(deferred(*a)), reference, hidden, weight, bias)
