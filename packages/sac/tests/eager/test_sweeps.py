"""torch's own catalogues of operators and modules, under each preset, against plain autograd."""

import copy
import random
import warnings

import pytest
import torch
from torch import nn
from torch.utils._pytree import tree_leaves, tree_map_only

from leantrain_sac import Policy, apply_policy

PRESETS = {
    "recompute": Policy(),
    "strict": Policy(strict=True),
    "save_gemms": Policy.save_gemms(),
    "save_attention": Policy.save_attention(),
}
PARTS = 16


class Around(nn.Module):
    """Operators before and after, so that the one under test is both replayed from and replayed for."""

    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, args, kwargs):
        args, kwargs = tree_map_only(torch.Tensor, lambda t: t * 1 if t.requires_grad else t, (args, kwargs))
        results = [
            each for each in tree_leaves(self.inner(*args, **kwargs)) if isinstance(each, torch.Tensor)
        ]
        dense = [each.to_dense() for each in results if each.requires_grad]
        return sum((each * 0.5).sin().abs().sum() for each in dense)


def operator_cases():
    from torch.testing._internal.common_methods_invocations import op_db

    def samples(info, function):
        for sample in info.sample_inputs("cpu", torch.float32, requires_grad=True):
            yield function, (sample.input, *sample.args), sample.kwargs

    for info in op_db:
        repeats_itself = info.name != "linalg.lstsq"  # whose last bits change from call to call
        if (
            repeats_itself
            and info.supports_autograd
            and torch.float32 in info.supported_backward_dtypes("cpu")
        ):
            yield info.full_name, lambda info=info: samples(info, info.op)
            if info.inplace_variant is not None:
                yield f"{info.full_name}_", lambda info=info: samples(info, info.inplace_variant)


def module_cases():
    from torch.testing._internal.common_modules import module_db

    def samples(info, training):
        for sample in info.module_inputs_func(info, "cpu", torch.float32, True, training):
            if sample.forward_input is not None and not issubclass(
                info.module_cls, nn.modules.lazy.LazyModuleMixin
            ):
                made, given = sample.constructor_input, sample.forward_input
                yield info.module_cls(*made.args, **made.kwargs).train(training), given.args, given.kwargs

    for info in module_db:
        for training in (True, False)[: 1 + info.train_and_eval_differ]:
            yield f"{info.name} {training=}", lambda info=info, training=training: samples(info, training)


def outcome(inner, inputs, policy, backend):
    def fresh(tensor):
        return tensor.detach().clone().requires_grad_(tensor.requires_grad)

    block = Around(copy.deepcopy(inner) if isinstance(inner, nn.Module) else inner)
    inputs = tree_map_only(torch.Tensor, fresh, inputs)
    if policy is not None:
        apply_policy([block], policy)
    torch.compiler.reset()
    torch.manual_seed(0)
    with torch._inductor.config.patch(fallback_random=True):
        loss = (torch.compile(block, backend=backend) if backend else block)(*inputs)
        torch.rand(3)
        loss.backward()
    tensors = [each for each in (*tree_leaves(inputs), *block.parameters()) if isinstance(each, torch.Tensor)]
    gradients = [None if each.grad is None else each.grad.to_dense() for each in tensors]
    return loss.detach(), gradients, list(block.buffers()), torch.rand(1)


def agrees(actual, expected, tolerance):
    try:
        torch.testing.assert_close(actual, expected, rtol=tolerance, atol=tolerance, equal_nan=True)
    except AssertionError:
        return False
    return True


def sweep(cases, backend, samples):
    """Return how many samples were compared, and those that went wrong."""
    compared, wrong, draw, tolerance = 0, [], random.Random(0), 2e-4 if backend else 0
    for name, make in cases:
        torch.manual_seed(0)
        every = list(make())
        for inner, *inputs in draw.sample(every, min(samples, len(every))):
            try:
                expected = outcome(inner, inputs, None, None)
                # What torch cannot repeat, or compiles to another result, is no reference.
                if not agrees(outcome(inner, inputs, None, backend), expected, tolerance):
                    continue
            except Exception:
                continue
            for preset, policy in PRESETS.items():
                compared += 1
                try:
                    if not agrees(outcome(inner, inputs, policy, backend), expected, tolerance):
                        wrong.append(f"{name} under {preset} differs")
                except Exception as error:
                    wrong.append(f"{name} under {preset} raises {error!r:.300}")
    return compared, wrong


@pytest.fixture(scope="module")
def cases():
    with warnings.catch_warnings(), pytest.MonkeyPatch.context() as patch:
        warnings.simplefilter("ignore")
        patch.setattr(torch.backends, "disable_global_flags", lambda: None)  # which torch's test tools call
        return [*operator_cases(), *module_cases()]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("backend", "count"),
    [(None, 50), ("aot_eager", 3), pytest.param("inductor", 1, marks=pytest.mark.repeat)],
)
def test_a_sample(cases, backend, count):
    chosen = random.Random(1).sample(cases, count) + [case for case in cases if case[0].endswith("rrelu")]
    compared, wrong = sweep(chosen, backend, 1 if backend else 2)
    assert wrong == []
    assert compared >= 2 * count


@pytest.mark.repeat
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("part", range(PARTS))
@pytest.mark.parametrize("backend", [None, "aot_eager"])
def test_all(cases, backend, part):
    compared, wrong = sweep(cases[part::PARTS], backend, 1 if backend else 6)
    assert wrong == []
    assert compared >= 2 * len(cases) // PARTS
