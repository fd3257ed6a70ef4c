"""torch's variable-length attention is used only where it is right, faster, and as a trace expects it.

The simulated device gets those operators here, written from their definition.
"""

import copy
import functools

import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.utils._pytree import tree_map_only

from compile_models import answers, assert_same_step, causal_lm, compiled_copy, tokens
from leantrain_compile import unpad_model
from leantrain_compile._tokens import kernels

pytestmark = pytest.mark.simulated


class Operators:
    """Tensors are (tokens, heads, width), after a dimension of 1 for the memory-efficient operators."""

    def __init__(self):
        self.calls = 0
        self.is_like_rocm = False
        self.ignores_the_window = False
        self.aligns_top_left = False

    def forward(self, operator, *arguments, **options):
        self.calls += 1
        given, (out, log_sum, *others) = bind(operator, arguments, options)
        for rows, _, weights, _, _, value in self.examples(given):
            out.flatten(0, -3)[rows] = (weights @ value).transpose(0, 1)
        if self.is_like_rocm:
            log_sum = log_sum.new_zeros(log_sum.shape[0] + 1, *log_sum.shape[1:])
        return out, log_sum, *others

    def backward(self, operator, *arguments, **options):
        given, gradients = bind(operator, arguments, options)
        for rows, keys, weights, query, key, value in self.examples(given):
            upstream = arguments[0].flatten(0, -3)[rows].transpose(0, 1).float()
            of_weights = upstream @ value.mT
            of_scores = (
                weights * (of_weights - (weights * of_weights).sum(-1, keepdim=True)) * scale_of(given)
            )
            parts = of_scores @ key, of_scores.mT @ query, weights.mT @ upstream
            for gradient, part, span in zip(gradients, parts, (rows, keys, keys), strict=False):
                gradient.flatten(0, -3)[span] = (
                    part.unflatten(0, (gradient.shape[-2], -1)).sum(1).transpose(0, 1)
                )
        return gradients

    def examples(self, given):
        bounds = (given.get(f"cum_seq_{side}", given.get(f"cu_seqlens_{side}")).tolist() for side in "qk")
        mask_type = given.get("custom_mask_type", 2 * given.get("is_causal", 0))
        for rows, keys in zip(*(map(slice, each, each[1:]) for each in bounds), strict=True):
            pairs = zip(INPUTS, (rows, keys, keys), strict=True)
            query, key, value = (given[name].flatten(0, -3)[span].transpose(0, 1) for name, span in pairs)
            key, value = (each.repeat_interleave(len(query) // len(key), 0).float() for each in (key, value))
            is_seen = torch.ones(query.shape[1], key.shape[1], dtype=bool, device=query.device)
            earlier = key.shape[1] - query.shape[1] if mask_type == 2 and not self.aligns_top_left else 0
            is_seen = is_seen.tril(earlier) if mask_type else is_seen
            if given.get("window_size_left") is not None and not self.ignores_the_window:
                is_seen = is_seen.triu(earlier - given["window_size_left"])
            scores = (query.float() @ key.mT * scale_of(given)).masked_fill(~is_seen, -torch.inf)
            yield rows, keys, scores.softmax(-1), query.float(), key, value


INPUTS = "query", "key", "value"


def scale_of(given):
    return given.get("scale") or given["query"].shape[-1] ** -0.5


def bind(operator, arguments, options):
    """Returns the arguments by name, and blank results in the layouts that a trace expects."""
    names = [argument.name for argument in operator._schema.arguments]
    with FakeTensorMode() as mode:
        fakes = operator(*tree_map_only(torch.Tensor, mode.from_tensor, arguments), **options)

    def blank(fake):
        return torch.empty_strided(fake.shape, fake.stride(), dtype=fake.dtype, device="sim").zero_()

    return dict(zip(names, arguments, strict=False)) | options, tree_map_only(torch.Tensor, blank, fakes)


@pytest.fixture
def operators(monkeypatch):
    """They win every race, unless `seconds` is raised above 1."""
    operators = Operators()
    operators.seconds = 0
    monkeypatch.setattr(kernels, "_verdicts", {})
    monkeypatch.setattr(
        kernels, "_seconds", lambda step, _: 1 if step.args[0] is kernels.in_rows else operators.seconds
    )
    with torch.library._scoped_library("aten", "IMPL") as library:
        for kind in ("flash", "efficient"):
            for direction in ("forward", "backward"):
                operator = getattr(torch.ops.aten, f"_{kind}_attention_{direction}").default
                library.impl(
                    operator, functools.partial(getattr(operators, direction), operator), "PrivateUse1"
                )
        yield operators


@pytest.mark.parametrize(
    ("trait", "verdict"),
    [
        ({}, "everywhere"),
        ({"is_like_rocm": True}, "eager"),
        ({"seconds": 2}, "nowhere"),
        ({"ignores_the_window": True}, "nowhere"),
        ({"aligns_top_left": True}, "nowhere"),
    ],
)
def test_a_kernel_has_to_be_right_and_faster(operators, trait, verdict):
    vars(operators).update(trait)
    state = torch.sim.get_rng_state()
    assert kernels.judge(torch.device("sim:0"), torch.bfloat16) == verdict
    assert torch.sim.get_rng_state().equal(state)


def test_a_device_without_the_operators_attends_in_rows():
    assert kernels.judge(torch.device("sim:0"), torch.bfloat16) == "nowhere"


@pytest.mark.repeat(when=lambda is_like_rocm: not is_like_rocm)
@pytest.mark.parametrize("is_like_rocm", [False, True])
def test_a_log_sum_of_another_shape_keeps_the_kernel_out_of_graphs(operators, is_like_rocm, monkeypatch):
    monkeypatch.setattr(kernels, "_TOLERANCES", {torch.float32: 1e-2})
    operators.is_like_rocm = is_like_rocm
    reference = causal_lm(head_dim=8, num_hidden_layers=1).train()
    eager = unpad_model(copy.deepcopy(reference))
    compiled = unpad_model(compiled_copy(reference, whole_model=True))
    for model, calls in ((eager, 1), (compiled, 0 if is_like_rocm else 1)):
        for batch in (tokens(padded=True), answers()):
            operators.calls = 0
            assert_same_step(model, reference, batch)
            assert operators.calls == calls


def test_the_race_waits_for_the_device():
    ones, copies = torch.ones(3, device="sim"), []
    assert kernels._seconds(lambda: copies.append(ones.to("cpu", non_blocking=True)), ones.device) > 0
    assert copies[-1].tolist() == [1, 1, 1]


def test_a_kernel_that_fails_loses_unless_memory_ran_out(operators):
    def fail(*_):
        raise error("The kernel has failed.")

    operators.examples, error = fail, RuntimeError
    assert kernels.judge(torch.device("sim:0"), torch.bfloat16) == "nowhere"
    error = torch.OutOfMemoryError
    with pytest.raises(error):
        kernels.judge(torch.device("sim:0"), torch.bfloat16)
